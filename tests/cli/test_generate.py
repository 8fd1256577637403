import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from dist_engine.cli.main import run
from dist_engine.cli.results import read_lines
from dist_engine.errors import Refusal
from tests.support.processes import COMMAND, environment, run_command, wait_until

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
LINES = [
    '{"prompt": "slow\u2028西", "max_tokens": 200, "ignore_eos": true}',
    "",
    json.dumps({"custom_id": "x", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}),
    "{broken",
    json.dumps({"custom_id": "y", "url": "/v1/completions", "body": {"prompt": "a", "top_p": 2}}),
    '"just text"',
    json.dumps({"prompt": "a", "structured_outputs": {"regex": "(private"}}),
]


def test_results_come_in_order_and_a_bad_line_stops_no_other(tiny, tmp_path):
    (tmp_path / "in").write_text("\n".join(LINES))
    (tmp_path / "out").write_text("an earlier result\n")
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out", "--overwrite"]
    done = run_command("generate", tiny(), *files, "--max-tokens", 1, "--device", "cpu")
    slow, chat, broken, invalid, text, regex = map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    assert done.returncode == 1 and re.findall(r"Line (\d) failed", done.stderr) == ["4", "5", "7"]
    assert "not valid JSON" in broken["error"]["message"] and "top_p" in invalid["error"]["message"]
    assert regex["error"] and "private" not in done.stderr
    assert [each["usage"]["completion_tokens"] for each in (slow, text)] == [200, 1]
    assert (chat["custom_id"], chat["error"], chat["response"]["body"]["object"]) == ("x", None, "chat.completion")
    assert (broken["error"]["line"], invalid["custom_id"], invalid["response"]["status_code"]) == (4, "y", 400)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "in").write_text("\n".join(LINES) + "\n \n", encoding, newline="\r\n")
    assert read_lines(tmp_path / "in") == [(n, line.encode()) for n, line in enumerate(LINES, start=1) if line]


def test_a_json_array_is_refused_as_such(model_m):
    (model_m / "in").write_text(json.dumps(["a", "b"], indent=1))
    with pytest.raises(Refusal, match="one JSON document, and not JSON Lines"):
        run(["generate", "m", "-i", "m/in"])


FLAGS = ["--device", "cpu", "--distributed-executor-backend", "inline", "--served-model-name", "m", "--max-tokens", "1"]
ENDLESS = {"prompt": "a", "max_tokens": 30000, "ignore_eos": True}


@contextmanager
def generating(model, *flags, **options):
    words = [*COMMAND, "generate", *map(str, [model.path, *FLAGS, *flags])]
    with subprocess.Popen(words, env=environment(), stderr=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def write_lines(path, requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))


def rows(path):
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


@pytest.mark.slow
@pytest.mark.parametrize(
    "signals", [[signal.SIGINT, signal.SIGTERM], [signal.SIGTERM], [signal.SIGKILL]], ids=["both", "term", "kill"]
)
def test_every_finished_result_outlives_a_signal_and_resume_runs_only_the_rest(tiny, tmp_path, signals):
    model, source, output = tiny(max_position_embeddings=32768), tmp_path / "in", tmp_path / "out"
    requests = [{"prompt": [5] * (n % 20 + 1)} for n in range(40)]  # each comes twice
    write_lines(source, [*requests[:5], ENDLESS, *requests[5:]])
    with generating(model, "-i", source, "-o", output, "--resume") as process:
        # Only the long line is left.
        wait_until(lambda: len(rows(output)) + len(rows(tmp_path / "out.partial")) == 40 or process.poll(), 120)
        finished = {json.loads(row)["id"] for row in rows(output) + rows(tmp_path / "out.partial")}
        for number in signals:
            process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    if signals != [signal.SIGKILL]:
        stopped = list(map(json.loads, rows(output)))
        assert process.returncode == 128 + signals[0] and not (tmp_path / "out.partial").exists()
        assert stopped.pop(5)["error"]["line"] == 6 and {result["id"] for result in stopped} == finished
    if len(signals) == 1:
        write_lines(source, [*requests[:5], ENDLESS | {"max_tokens": 3}, *requests[5:]])
        done = run_command("generate", model, *FLAGS, "-i", source, "-o", output, "--resume")
        results = list(map(json.loads, rows(output)))
        assert done.returncode == 0 and results.pop(5)["usage"]["completion_tokens"] == 3
        assert {result["id"] for result in results} == finished and len(finished) == 40
        assert [result["usage"]["prompt_tokens"] for result in results] == [len(each["prompt"]) for each in requests]
        assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.slow
def test_a_second_run_on_an_output_is_refused_until_the_first_has_ended(tiny, tmp_path):
    model, source, output = tiny(max_position_embeddings=32768), tmp_path / "in", tmp_path / "out"
    (tmp_path / "link").symlink_to(output)
    write_lines(source, ["a", ENDLESS])
    write_lines(tmp_path / "short", ["a"])
    output.touch()  # as mktemp leaves it
    second_run = ["generate", model, *FLAGS, "-i", tmp_path / "short", "-o", tmp_path / "link"]
    with generating(model, "-i", source, "-o", output) as process:
        wait_until(lambda: rows(output) or process.poll(), 120)
        written = output.read_bytes()
        for flags in (["--resume"], ["--overwrite"], []):
            refused = run_command(*second_run, *flags)
            assert refused.returncode == 2 and "being written by another run" in refused.stderr
    assert run_command(*second_run, "--resume").returncode == 0
    assert output.read_bytes() == written


@pytest.mark.slow
def test_dev_stdout_adds_to_a_file_that_the_shell_opened_for_appending(tiny, tmp_path):
    write_lines(tmp_path / "in", ["a"])
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("ab") as file, generating(tiny(), "-i", tmp_path / "in", "-o", "/dev/stdout", stdout=file) as process:
        process.communicate()
    first, second = rows(log)
    assert first == b"earlier" and json.loads(second)["object"] == "text_completion"


@pytest.mark.slow
def test_a_reader_that_pauses_costs_no_line(tiny, tmp_path):
    """The first result fills the pipe. The second then gains more tokens than a server holds for a slow client."""
    first = {"prompt": "a", "n": 128, "max_tokens": 8, "logprobs": 20, "ignore_eos": True}
    write_lines(tmp_path / "in", [first, {"prompt": "a", "n": 128, "max_tokens": 540, "ignore_eos": True}])
    model = tiny(max_position_embeddings=32768)
    with generating(model, "-i", tmp_path / "in", stdout=subprocess.PIPE) as process:
        start = os.read(process.stdout.fileno(), 1)
        wait_until_idle(psutil.Process(process.pid))
        rest, _ = process.communicate()
    results = [json.loads(row) for row in (start + rest).splitlines()]
    assert [result.get("usage", {}).get("completion_tokens") for result in results] == [128 * 8, 128 * 540]


def wait_until_idle(process):
    wait_until(lambda: process.cpu_percent(interval=2) < 5, 300)


@pytest.mark.slow
def test_a_full_disk_gets_one_line(tiny):
    done = run_command("generate", tiny(), *FLAGS, "-p", "a", "-o", "/dev/full")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.match("--output-file /dev/full cannot be written.*No space left", done.stderr.splitlines()[-1])
