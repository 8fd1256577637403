"""What --resume makes of the files that it finds. test_generate.py has it with a running engine."""

import json
import os
import random
import resource
import shutil
from pathlib import Path

import pytest

from dist_engine.cli import results
from dist_engine.cli.main import run
from dist_engine.errors import EngineFailure, Refusal

pytestmark = pytest.mark.usefixtures("model_m")
OUT = Path("out")
RESUME = "generate m -i in -o out --resume".split()  # m has no weights, so no line can run
SAVED = Path(__file__).parent / "saved_results"


def result(line, **fields):
    answer = {"id": f"for {line}", "model": "m", "choices": []} | fields
    return results.encode(answer, results.digest(line.encode(), {})) + b"\n"


def without_digest(custom_id):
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
    assert run(RESUME) == 0
    assert (OUT.read_bytes(), Path("out.outdated").read_bytes()) == (result("3") + result("1"), result("2"))


def test_results_without_a_digest_are_matched_by_position_and_custom_id():
    first, second = (json.dumps({"custom_id": name, "body": {}}) for name in "ab")
    OUT.write_bytes(without_digest("a") + b'{"error": {"line": 2}}\n{"id": "c", "model": "m", "choices": []}\n{"id"')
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


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_results_that_each_version_wrote_are_kept_whole(version, encoding):
    saved = (SAVED / f"version-{version}.jsonl").read_text("utf-8")
    OUT.write_text(saved, encoding)
    shutil.copy(SAVED / "requests.jsonl", "in")
    assert run([*RESUME, "--max-tokens", "2"]) == 0

    before = [json.loads(line) for line in saved.split("\n")[:-1]]
    digests = [json.loads(line)["input_digest"] for line in (SAVED / "version-2.jsonl").read_bytes().splitlines()]
    after = [json.loads(line) for line in OUT.read_bytes().splitlines()]
    assert after == [old | {"input_digest": digest} for old, digest in zip(before, digests, strict=True)]


@pytest.mark.parametrize("holder", ["out", "out.partial", "out.draft"])
@pytest.mark.parametrize("flags", ["-i in -o out", "-i in -o link", "-p a -o out"])
def test_earlier_results_are_not_replaced_unasked(holder, flags):
    Path(holder).write_bytes(result("1"))
    Path("in").write_text("1\n")
    Path("link").symlink_to("out")
    with pytest.raises(Refusal, match="(?s)--resume.*--overwrite"):
        run(f"generate m {flags}".split())
    assert Path(holder).read_bytes() == result("1")


def test_overwrite_changes_nothing_if_the_engine_cannot_start():
    OUT.write_bytes(result("1"))
    Path("out.partial").write_bytes(result("3"))
    with pytest.raises(Refusal, match="safetensors"):
        run("generate m -p a -o out --overwrite --device cpu".split())
    assert (OUT.read_bytes(), Path("out.partial").read_bytes()) == (result("1"), result("3"))


@pytest.mark.parametrize("name", ["out", "out.partial", "out.draft", "out.outdated"])
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_never_written_under_any_name(name, link):
    Path("in").write_text("1\n")
    link("in", name)
    with pytest.raises(Refusal, match="is the input file"):
        run(RESUME)


def files():
    return {path.name: path.read_bytes() for path in Path().glob("out*")}


def states_during_resume(monkeypatch):
    """Runs --resume, and returns the files as a kill would leave them: around each change, and within each write."""
    states = []
    whole_write = os.write

    def watched(change):
        def call(*arguments):
            states.append(files())
            outcome = change(*arguments)
            states.append(files())
            return outcome

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", watched(lambda file, data: whole_write(file, data[:3000])))
        for name in ("truncate", "ftruncate", "rename", "replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        assert run(RESUME) == 0
    return [state for state, before in zip(states, [None, *states], strict=False) if state != before]


def large_result(line):
    return result(line, text="x" * 4000)


@pytest.mark.parametrize("edit", ["none", "first line removed", "shuffled"])
def test_resume_needs_no_second_copy(edit, monkeypatch):
    lines = [str(number) for number in range(60)]
    OUT.write_bytes(b"".join(map(large_result, lines)))
    size = OUT.stat().st_size
    if edit == "first line removed":
        del lines[0]
    elif edit == "shuffled":
        random.Random(0).shuffle(lines)
    Path("in").write_text("\n".join(lines))
    states = states_during_resume(monkeypatch)
    assert max(sum(map(len, state.values())) for state in states) < 1.2 * size
    assert OUT.read_bytes() == b"".join(map(large_result, lines))


def test_resume_that_is_killed_at_any_point_loses_nothing(monkeypatch):
    failed = result("3", error={"message": "no"})
    OUT.write_bytes(b"".join([*map(large_result, "12"), failed, *map(large_result, "45678"), b'{"id']))
    Path("out.partial").write_bytes(b"".join([*map(large_result, "2937"), b'{"id']))
    Path("in").write_text("\n".join("1937528"))
    states = states_during_resume(monkeypatch)
    assert len(states) > 30

    for state in states:
        for path in Path().glob("out*"):
            path.unlink()
        for name, content in state.items():
            Path(name).write_bytes(content)
        assert run(RESUME) == 0
        assert sorted(files()) == ["out", "out.outdated"]
        assert OUT.read_bytes() == b"".join(map(large_result, "1937528"))
        assert set(Path("out.outdated").read_bytes().splitlines(keepends=True)) >= set(map(large_result, "46"))


def test_a_disk_that_fills_while_resuming_loses_nothing():
    OUT.write_bytes(content := result("1") + result("2"))
    Path("in").write_text("2\n1\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(EngineFailure, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) - 2, limits[1]))
        try:
            run(RESUME)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert OUT.read_bytes() == content
    assert run(RESUME) == 0
    assert files() == {"out": result("2") + result("1")}
