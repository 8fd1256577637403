"""What --resume makes of the files that it finds. test_generate.py has it with a running engine."""

import json
import resource
from pathlib import Path

import pytest

from dist_engine.cli import results
from dist_engine.cli.main import run
from dist_engine.errors import EngineFailure, Refusal

pytestmark = pytest.mark.usefixtures("model_m")
OUT = Path("out")


def result(line, **fields):
    answer = {"id": f"for {line}", "model": "m", "choices": []} | fields
    return results.encode(answer, results.digest(line.encode(), {})) + b"\n"


def as_released(custom_id):
    response = {"status_code": 200, "body": {"model": "m", "choices": []}}
    return json.dumps({"id": custom_id, "custom_id": custom_id, "response": response, "error": None}).encode() + b"\n"


def earlier(*lines, defaults=None):
    numbered = dict(enumerate(map(str.encode, lines), start=1))
    digests = {number: results.digest(line, defaults or {}) for number, line in numbered.items()}
    return results.read_earlier(OUT, numbered, digests, "m")


def kept(*lines):
    return {number: json.loads(each)["id"] for number, each in earlier(*lines).kept.items()}


def test_a_last_line_torn_anywhere_runs_again():
    last = result("2", text="西")
    for size in range(len(last) - 1):
        OUT.write_bytes(result("1") + last[:size])
        Path("out.partial").write_bytes(result("1") + result("3") + last[:size])
        assert kept("1", "2", "3") == {1: "for 1", 3: "for 3"}


def test_failed_changed_and_new_lines_run_and_moved_ones_do_not():
    OUT.write_bytes(result("1") + result("2", error={"message": "no"}) + result("3") + result("4"))
    assert kept("new", "4", "1", "2", "3 changed", "1") == {2: "for 4", 3: "for 1"}


def test_a_finished_run_needs_no_engine_and_a_result_whose_line_is_gone_is_set_aside():
    OUT.write_bytes(result("1") + result("2") + result("3"))
    Path("in").write_text("3\n\n1\n")
    assert run("generate m -i in -o out --resume".split()) == 0  # m has no weights
    assert (OUT.read_bytes(), Path("out.outdated").read_bytes()) == (result("3") + result("1"), result("2"))


def test_results_without_a_digest_are_matched_by_position_and_custom_id():
    first, second = (json.dumps({"custom_id": name, "body": {}}) for name in "ab")
    OUT.write_bytes(as_released("a") + b'{"error": {"line": 2}}\n{"id": "c", "model": "m", "choices": []}\n{"id"')
    assert kept(first, "{broken", '"text"', second) == {1: "a", 3: "c"}
    for changed in ([second, "{broken", '"text"'], [first, "{broken"]):
        with pytest.raises(Refusal, match="does not answer"):
            earlier(*changed)


@pytest.mark.parametrize(
    ("content", "flags", "said"),
    [
        (b"my notes\n", "", "line 1 is no result"),
        (b'{"prompt": "a"}\n', "", "line 1 is no result"),
        (b'{"id\n' + result("1"), "", "line 1 is no result"),
        (result("other"), "", "None of its results"),
        (result("1"), "--max-tokens 5", "None of its results"),
        (result("1", model="other"), "", "of the model other, not m"),
        (result("1"), "-o -", "needs an --input-file, and an --output-file"),
    ],
)
def test_a_file_of_something_else_is_refused_and_left_alone(content, flags, said):
    OUT.write_bytes(content)
    Path("in").write_text("1\n")
    with pytest.raises(Refusal, match=said):
        run(f"generate m -i in -o out --resume {flags}".split())
    assert OUT.read_bytes() == content


def test_a_disk_that_fills_while_resuming_loses_nothing():
    OUT.write_bytes(content := result("1") + result("2"))
    numbered = earlier("2", "1")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with OUT.open("ab") as output, pytest.raises(EngineFailure, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) - 1, limits[1]))
        try:
            results.ResultWriter(output.fileno(), "out", [1, 2]).start_file(OUT, numbered)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert OUT.read_bytes() == content and not list(Path().glob("out.*"))
