import signal
import subprocess
import sys

import pytest

from tests.support.processes import environment, is_running, wait_until
from tests.support.servers import Server


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["Starting the ranks", "Serving on"])
def test_more_signals_do_not_cut_a_servers_clean_up_short(tiny, phase):
    with Server(tiny(), wait=False) as server:
        server.await_log(phase)
        wait_until(server.descendants)
        ranks = server.descendants()
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: server.process.send_signal(signal.SIGTERM) or server.process.poll() is not None, pause=0.01)
        assert server.process.returncode == 0 and "Traceback" not in server.log
        assert not any(map(is_running, ranks))


def test_a_signal_inside_exec_leaves_the_exit_status_to_the_command(tmp_path):
    """Imports that build dataclasses or named tuples run `exec`, so this is where a signal often lands at start-up."""
    (tmp_path / "program.py").write_text(
        "import signal\n"
        "from dist_engine.cli.signals import StopSignals\n"
        "StopSignals()\n"
        "try:\n"
        "    exec('signal.raise_signal(signal.SIGINT)')\n"
        "except KeyboardInterrupt:\n"
        "    print('stopped')\n"
    )
    command = [sys.executable, "-m", "program"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "stopped\n")
