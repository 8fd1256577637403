import json

import pytest

from dist_engine.cli.generate import _read_lines
from tests.support.processes import run_command

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
LINES = [
    '{"prompt": "slow\u2028西", "max_tokens": 200, "ignore_eos": true}',
    "",
    json.dumps({"custom_id": "x", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}),
    "{broken",
    json.dumps({"custom_id": "y", "url": "/v1/completions", "body": {"prompt": "a", "top_p": 2}}),
    '"just text"',
]


def test_results_come_in_order_and_a_bad_line_stops_no_other(tiny, tmp_path):
    (tmp_path / "in").write_text("\n".join(LINES))
    (tmp_path / "out").write_text("an earlier result\n")
    done = run_command(
        "generate", tiny(), "-i", tmp_path / "in", "-o", tmp_path / "out", "--max-tokens", 1, "--device", "cpu"
    )
    slow, chat, broken, invalid, text = map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    assert done.returncode == 1 and "Line 4: This is not valid JSON" in done.stderr and "Line 5: top_p" in done.stderr
    assert [each["usage"]["completion_tokens"] for each in (slow, text)] == [200, 1]
    assert (chat["custom_id"], chat["error"], chat["response"]["body"]["object"]) == ("x", None, "chat.completion")
    assert (broken["error"]["line"], invalid["custom_id"], invalid["response"]["status_code"]) == (4, "y", 400)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "in").write_text("\n".join(LINES) + "\n \n", encoding, newline="\r\n")
    assert _read_lines(tmp_path / "in") == [(n, line.encode()) for n, line in enumerate(LINES, start=1) if line]
