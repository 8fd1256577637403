import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.hosts import ranks_under
from tests.support.processes import free_port, is_running, pids_of, run_command, wait_until
from tests.support.servers import Server, streamed_tokens

LONG = {"max_position_embeddings": 8192}


@pytest.fixture
def scratch():
    """Short enough for the engine to put its sockets in it."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
@pytest.mark.parametrize("phase", ["loading", "streaming"])
def test_a_signal_leaves_nothing_behind(tiny, scratch, phase, number):
    flags, env = ("-tp", 2, "--shutdown-timeout", 1), {"TMPDIR": str(scratch)}
    with Server(tiny(**LONG), *flags, env=env, wait=phase == "streaming") as server:
        if phase == "streaming":
            next(stream := server.complete("a", 8000, stream=True))
        else:
            server.await_log("passed every check")
        started = server.descendants()
        ranks = ranks_under(server.process)
        shared = [each.path for pid in started for each in psutil.Process(pid).memory_maps() if "/dev/shm" in each.path]
        assert len(ranks) == 2 and list(scratch.glob("dist-engine-*"))
        server.process.send_signal(number)
        assert server.process.wait(10) == (-9 if number == signal.SIGKILL else 0)
        wait_until(lambda: not any(map(is_running, started)) and not list(scratch.glob("dist-engine-*")), 10)
        assert not shared and "Traceback" not in server.log
        if phase == "streaming" and number != signal.SIGKILL:
            with pytest.raises(openai.APIError, match="closed"):
                list(stream)


def test_sigterm_to_the_whole_group_lets_streams_finish_and_turns_new_requests_away(tiny):
    with Server(tiny(**LONG), env={"DIST_ENGINE_PORT": "tcp://10.0.0.1:8000"}) as server:
        stream = server.complete("a", 2000, stream=True)
        first = next(stream)
        os.killpg(server.process.pid, signal.SIGTERM)
        wait_until(lambda: server.call("/ready")[0] == 503, pause=0.01)
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 503
        assert len(streamed_tokens([first, *stream])) == 2000
        assert server.process.wait(10) == 0


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["passed every check", "Serving on"])
def test_sigint_and_then_sigterms_end_the_server_cleanly(tiny, scratch, phase):
    with Server(tiny(), env={"TMPDIR": str(scratch)}, wait=False) as server:
        server.await_log(phase)
        server.process.send_signal(signal.SIGINT)
        # Only while there is something to tidy up: in its last moments, Python heeds no handler.
        while server.process.poll() is None and (phase == "Serving on" or list(scratch.glob("dist-engine-*"))):
            server.process.send_signal(signal.SIGTERM)
            time.sleep(0.005)
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log and not list(scratch.glob("dist-engine-*"))


def test_a_taken_port_is_refused_before_any_rank_starts(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run_command("serve", tiny(), "--port", taken.getsockname()[1])
    assert done.returncode == 2
    assert "--port" in done.stderr and "Starting the ranks" not in done.stderr


@pytest.mark.slow
def test_a_rank_stopped_during_start_up_is_named_and_the_port_accepts_nothing_meanwhile(tiny):
    port = free_port()
    with Server(tiny(), "-tp", 2, "--startup-timeout", 8, "--port", port, wait=False) as server:
        ranks = wait_until(
            lambda: [x for x in server.descendants() if "rank=1" in psutil.Process(x).cmdline()], pause=0.01
        )
        os.kill(ranks[0], signal.SIGSTOP)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port))
        assert server.process.wait(60) == 1
        assert "waiting for rank 1 (starting)" in server.log
        assert not is_running(ranks[0])


@pytest.mark.slow
def test_an_interface_that_does_not_exist_is_refused_with_those_that_do(tiny):
    done = run_command("serve", tiny(), "-tp", 2, "--port", 0, "--device", "cpu", env={"GLOO_SOCKET_IFNAME": "nope0"})
    assert done.returncode == 2
    assert "GLOO_SOCKET_IFNAME=nope0" in done.stderr and "lo" in done.stderr.partition("It has:")[2]


@pytest.mark.slow
def test_when_recovery_keeps_failing_the_server_exits_with_the_first_cause(tiny, tmp_path):
    flags = ("--attention-backend", "tests.support.backends:FailsOnceMarked", "--max-restarts", 2)
    with Server(tiny(**LONG), *flags, env={"FAULT_MARK": str(tmp_path / "mark")}) as server:
        next(stream := server.complete("a", 8000, stream=True))
        (tmp_path / "mark").touch()
        os.kill(pids_of(server.status())[0], signal.SIGKILL)
        wait_until(lambda: server.call("/ready")[0] == 503)
        assert server.call("/health")[0] == 200
        with pytest.raises(openai.APIError, match="did not recover"):
            list(stream)
        assert server.process.wait(20) == 1
        assert (
            "The first cause: Rank 0" in server.log
            and "signal 9" in server.log
            and "the library has gone" in server.log
        )


@pytest.mark.slow
def test_vllms_launch_line_works_with_one_word_changed(tiny, tmp_path):
    key, certificate, config = tmp_path / "key", tmp_path / "certificate", tmp_path / "flags.yaml"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=m -addext subjectAltName=IP:127.0.0.1 -keyout"
    subprocess.run([*make.split(), key, "-out", certificate], check=True, capture_output=True)
    config.write_text("max_model_len: 100\nno-enable-prefix-caching: true\nswap-space: 4\n")
    flags = ["--model", tiny().path, "--config", config, "--ssl-keyfile", key, "--ssl-certfile", certificate]
    flags += "--async-scheduling --enable-chunked-prefill --disable-log-stats --disable-uvicorn-access-log".split()
    flags += "--uvicorn-log-level warning --tokenizer-mode auto -pp 1 --attention-config.backend torch".split()
    flags += [
        "--compilation-config",
        '{"level": 3}',
        "--chat-template",
        "{{ messages[0].content }}!",
        "--enable-log-requests",
    ]
    command = (sys.executable, "-m", "dist_engine.entrypoints.openai.api_server")
    with Server(None, *flags, command=command, env={"VLLM_API_KEY": "k"}) as server:

        def post(bearer):
            body = b'{"messages": [{"role": "user", "content": "a\\nb"}], "ignore_eos": true}'
            request = urllib.request.Request(
                f"https://127.0.0.1:{server.port}/v1/chat/completions", body, {"Authorization": bearer}
            )
            return urllib.request.urlopen(request, context=ssl.create_default_context(cafile=certificate)).read()

        assert b'"prompt_tokens":4,"completion_tokens":96' in post("Bearer k")
        with pytest.raises(urllib.error.HTTPError, match="401"):
            post("Bearer x")
        ignored = re.findall(r"--(\S+) changes nothing here", server.log)
        assert ignored == ["swap-space", "async-scheduling", "enable-chunked-prefill", "compilation-config"]
        assert "'a\\nb!'" in server.log and "POST" not in server.log and "Started server" not in server.log
        processes = [psutil.Process(pid) for pid in server.descendants()]

        def is_idle_for_a_second():
            before = [sum(each.cpu_times()[:2]) for each in processes]
            time.sleep(1)
            return [sum(each.cpu_times()[:2]) for each in processes] == pytest.approx(before, abs=0.03)

        wait_until(is_idle_for_a_second, 30)  # once the helper processes have started
