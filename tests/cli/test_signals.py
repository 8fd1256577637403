import signal

import pytest

from tests.support.processes import is_running, wait_until
from tests.support.servers import Server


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
