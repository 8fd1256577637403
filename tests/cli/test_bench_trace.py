"""`bench --trace`. Expected prefixes are worked out from the hash ids, by comparing every pair of requests."""

import json
import random
import tarfile
import threading
import time
from itertools import combinations

import pytest

from dist_engine.cli.bench_trace import read_trace
from dist_engine.cli.main import run
from dist_engine.errors import Refusal
from tests.support.mock_server import TEMPLATE, MockServer
from tests.support.servers import Server

BLOCK = 64
CHAT = ("--endpoint", "/v1/chat/completions")


def request(hash_ids, rest=7, out=3, **fields):
    return {"type": "n", "in": len(hash_ids) * BLOCK + rest, "out": out, "hash_ids": list(hash_ids), **fields}


def subagent(*requests, **fields):
    return {"type": "subagent", "requests": list(requests), **fields}


def conversation(*requests, **fields):
    return {"id": "c", "block_size": BLOCK, "hash_id_scope": "local", "requests": list(requests), **fields}


def branching_requests(seed, count=8):
    """Each request extends some prefix of an earlier one, as after an edit or a compaction."""
    rng = random.Random(seed)
    requests = [request([1, 2, 3])]
    for index in range(1, count):
        earlier = rng.choice(requests)["hash_ids"]
        kept = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        added = range(100 * index, 100 * index + rng.randint(0 if kept else 1, 4))
        requests.append(request([*kept, *added], rest=rng.randint(1, BLOCK - 1), out=rng.randint(1, 9)))
    return requests


def shared(first, second):
    """The length of the common prefix."""
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


def predicted_hits(requests):
    """For each request, the tokens of its longest prefix in common with an earlier one."""
    hits = []
    for index, later in enumerate(requests):
        blocks = [shared(earlier["hash_ids"], later["hash_ids"]) for earlier in requests[:index]]
        hits.append(max(blocks, default=0) * BLOCK)
    return hits


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Replays conversations. Gives the JSON result, with the exit `status` and the printed `text`."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def replay(server, conversations, *flags):
        trace = tmp_path / "trace.json"
        trace.write_text(json.dumps(conversations))
        output = tmp_path / "result.json"
        status = run(list(map(str, ["bench", server.url, "--trace", trace, "--output-json", output, *flags])))
        return json.loads(output.read_text()) | {"status": status, "text": "".join(capsys.readouterr())}

    return replay


@pytest.fixture(scope="module")
def real_server(tiny):
    with Server(tiny("llama", max_position_embeddings=2048), "--api-key", "secret", key="secret") as running:
        yield running


@pytest.mark.slow
def test_a_real_server_hits_its_cache_as_the_hashes_predict(real_server, bench):
    main = branching_requests(seed=1)
    inner = [request([9001, 9002]), request([9001, 9002, 9003])]
    other = branching_requests(seed=2)
    trace = [conversation(*main[:4], subagent(*inner), *main[4:]), conversation(*other)]
    everything = main + inner + other
    wanted = sum(predicted_hits(main + inner)) + sum(predicted_hits(other))
    for _ in range(2):  # a second run finds nothing of the first
        result = bench(real_server, trace, "--api-key", "secret")
        assert result["cached_tokens"] == result["reusable_tokens"] == wanted > 0
    assert result["completed"] == len(everything)
    assert result["input_tokens"] == sum(turn["in"] for turn in everything)
    assert result["output_tokens"] == sum(turn["out"] for turn in everything)
    assert 0 < result["ttft_ms"]["p50"] <= result["ttft_ms"]["p99"] <= result["e2e_ms"]["p99"]
    assert f"Cache hits: {wanted / result['input_tokens']:.1%}" in result["text"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), CHAT])
def test_a_trace_is_shrunk_to_a_real_servers_context_and_keeps_its_hit_rate(real_server, bench, flags):
    """The tokenizer makes five tokens of a word, which the chat's prompts must allow for."""
    requests = [request(range(blocks), out=200) for blocks in (1000, 1200, 1500, 1600)]
    result = bench(real_server, [conversation(*requests)], "--api-key", "secret", *flags)
    assert (result["completed"], result["shrunk_conversations"], result["max_context"]) == (4, 1, 2047)
    assert result["input_tokens"] > 0.95 * 2047 * 5300 / 1600
    assert result["cache_hit_rate"] == pytest.approx(3700 / 5300, abs=0.015)
    assert result["reusable_rate"] == pytest.approx(3700 / 5300, abs=0.015)


@pytest.mark.parametrize(
    ("quirks", "flags", "added", "prompt_format"),
    [({}, (), 0, "token_ids"), ({"takes_ids": False}, (), 0, "words"), ({}, CHAT, len(TEMPLATE), "words")],
)
def test_every_pair_of_prompts_shares_what_its_hashes_share(bench, quirks, flags, added, prompt_format):
    requests = branching_requests(seed=0, count=25)
    with MockServer(**quirks) as server:
        result = bench(server, [conversation(*requests)], "--seed", 0, *flags)
    assert result["prompt_format"] == prompt_format
    assert result["reusable_tokens"] == sum(predicted_hits(requests))
    pairs = list(zip(requests, server.turns, strict=True))
    for recorded, sent in pairs:
        assert (len(sent.tokens), sent.max_tokens) == (added + recorded["in"], recorded["out"])
    for (first, first_sent), (second, second_sent) in combinations(pairs, 2):
        wanted = added + BLOCK * shared(first["hash_ids"], second["hash_ids"])
        assert wanted <= shared(first_sent.tokens, second_sent.tokens) <= wanted + 3  # some symbols agree by chance


@pytest.mark.parametrize("max_context", [2, 40, 1000])
def test_shrinking_keeps_proportions_even_where_a_block_is_under_a_token(bench, max_context):
    first = request(range(100), rest=0, out=1600)  # 8,000 tokens in all
    edited = request([*range(50), 999, *range(51, 100)], rest=0, out=0)
    with MockServer() as server:
        bench(server, [conversation(first, edited)], "--max-context", max_context, "--seed", 0)
    first_sent, edited_sent = server.turns
    assert len(first_sent.tokens) == len(edited_sent.tokens) == int(0.8 * max_context)
    assert (first_sent.max_tokens, edited_sent.max_tokens) == (max(max_context // 5, 1), 1)
    assert shared(first_sent.tokens, edited_sent.tokens) == int(0.4 * max_context)


@pytest.mark.parametrize("flags", [(), CHAT, ("--max-context", 10**6), ("--model", "m")])
def test_only_conversations_past_the_servers_context_are_shrunk(bench, flags):
    with MockServer(context=500) as server:
        trace = [conversation(request([1], out=5)), conversation(request(range(99)))]
        result = bench(server, trace, "--max-concurrency", 1, *flags)
    assert (result["completed"], result["shrunk_conversations"]) == (2, 1)
    assert server.turns[0].max_tokens == 5
    assert len(server.turns[1].tokens) > 480


def test_a_context_that_is_not_listed_needs_the_flag(bench):
    trace = [conversation(request([1]), request(range(99)))]
    with MockServer(context=500, lists_context=False) as server:
        result = bench(server, trace)
        assert (result["status"], result["completed"], result["failed"]) == (1, 1, 1)
        assert "--max-context" in result["text"]
        assert bench(server, trace, "--max-context", 400)["completed"] == 2
        with pytest.raises(Refusal, match="no room"):
            bench(server, trace, "--max-context", 6, *CHAT)


@pytest.mark.parametrize(("scope", "wanted"), [("local", 0), ("global", BLOCK)])
def test_conversations_share_blocks_only_by_global_ids_and_repeats_share_none(bench, scope, wanted):
    short = conversation(request([1, 2, 3], rest=0, out=2), hash_id_scope=scope)
    long = conversation(request([1, 2, 4, 5, 6], rest=0, out=64), hash_id_scope=scope)
    with MockServer() as server:
        flags = ("--num-conversations", 3, "--max-concurrency", 1, "--max-context", 3 * BLOCK, "--seed", 0)
        result = bench(server, [short, long], *flags)
    first, second, repeat = (turn.tokens for turn in server.turns)
    assert shared(first, second) == result["reusable_tokens"] == wanted
    assert len(repeat) == len(first)
    assert shared(first, repeat) == 0


def test_a_seed_repeats_the_prompts(bench):
    prompts = []
    for flags in (("--seed", -1), ("--seed", -1), (), ()):
        with MockServer() as server:
            bench(server, [conversation(request([1]))] * 2, "--num-conversations", 1, *flags)
        (turn,) = server.turns
        prompts.append(tuple(turn.tokens))
    assert prompts[0] == prompts[1]
    assert len(set(prompts)) == 3


def test_subagents_run_side_by_side_and_their_parent_waits(bench):
    both_running = threading.Barrier(2, timeout=30)

    def meet(sent):
        if sent.max_tokens in (3, 4):
            both_running.wait()

    nested = subagent(request([7], out=4), subagent(request([8], out=5)))
    trace = conversation(request([1], out=2), subagent(request([7], out=3)), nested, request([1, 2], out=6))
    with MockServer(before_reply=meet) as server:
        result = bench(server, [trace], "--max-concurrency", 1)
    assert [turn.max_tokens for turn in server.turns] in ([2, 3, 4, 5, 6], [2, 4, 3, 5, 6])
    assert (result["failed"], result["reusable_tokens"]) == (0, 2 * BLOCK)


@pytest.mark.parametrize(
    ("requests", "wanted"),
    [
        ([request([], t=0, api_time=4), request([], t=10, think_time=5.5)], 5.5),
        ([request([], t=0, api_time=4), request([], t=10)], 6),
        ([request([], t=0), request([], t=0, think_time=3)], 3),
        ([request([]), request([])], 0),
        ([request([], t=50), request([], t=60, think_time=45)], 10),  # counted from an earlier request's end
        ([subagent(duration_ms=90e3), subagent(duration_ms=70e3), request([], think_time=100)], 10),
    ],
)
def test_the_pause_before_a_request(tmp_path, requests, wanted):
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(conversation(*requests)))
    assert read_trace(path)[0].turns()[-1].think_seconds == wanted


def test_think_time_is_cut_and_scaled_and_starts_at_the_reply(bench):
    """Uncut or unscaled, the pause would outlast the test's time limit."""
    trace = [conversation(request([1]), request([1], think_time=1e9))]
    with MockServer(before_reply=lambda sent: time.sleep(0.1)) as server:
        bench(server, trace, "--max-think-time", 2000, "--think-time-scale", 1e-4)
    assert server.turns[1].started - server.turns[0].started >= 0.29


def test_num_prompts_ends_the_run_without_waiting_out_a_pause(bench):
    sleeper = conversation(request([1]), request([1], think_time=1e9))
    busy = conversation(*[request([1], think_time=0.02)] * 9)
    with MockServer() as server:
        flags = ("--num-prompts", 5, "--max-think-time", "inf", "--max-concurrency", 2)
        result = bench(server, [sleeper, busy, busy], *flags)
    assert (len(server.turns), result["completed"], result["conversations"]) == (5, 5, 2)


@pytest.mark.parametrize("usage", [True, False])
def test_hits_that_are_not_reported_are_unknown_and_not_zero(bench, usage):
    with MockServer(usage=usage) as server:
        result = bench(server, [conversation(request([1]), request([1, 2]))])
    assert (result["status"], result["cached_tokens"], result["cache_hit_rate"]) == (0, None, None)
    assert (result["input_tokens"], result["output_tokens"], result["reusable_tokens"]) == (3 * BLOCK + 14, 6, BLOCK)
    assert "Cache hits: not reported" in result["text"]


@pytest.mark.parametrize("fault", ["status", "event", "cut"])
def test_a_conversation_goes_on_after_a_failure_whose_blocks_are_not_expected_back(bench, fault):
    trace = [conversation(request([1]), request([1, 2], out=9), request([1, 2, 3]))]
    with MockServer(before_reply=lambda sent: fault if sent.max_tokens == 9 else None) as server:
        result = bench(server, trace)
    assert (result["status"], result["completed"], result["failed"]) == (1, 2, 1)
    assert (result["input_tokens"], result["reusable_tokens"]) == (4 * BLOCK + 14, BLOCK)
    assert result["first_error"] in result["text"]


def test_a_failed_probe_is_repeated_and_a_run_of_only_failures_is_reported(bench):
    faults = iter(["status", None, "cut", None, "status"])
    with MockServer(before_reply=lambda sent: next(faults)) as server:
        result = bench(server, [conversation(request([1]))])
    assert (result["prompt_format"], result["failed"], result["reusable_rate"]) == ("token_ids", 1, None)


def test_a_missing_key_is_refused_before_the_replay(bench, monkeypatch):
    trace = [conversation(request([1]))]
    with MockServer(key="secret") as server:
        for flags in ((), ("--model", "m")):
            with pytest.raises(Refusal, match=r"(?s)401.*--api-key"):
                bench(server, trace, *flags)
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        assert bench(server, trace)["completed"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-context", "9"], "--max-context needs --trace"),
        (["--trace", "t", "--output-len", "9"], "--output-len does not go with --trace"),
        (["--trace", "t", "--num-conversations", "0"], "above 0"),
        (["--trace", "t", "--think-time-scale", "nan"], "--think-time-scale must be"),
        (["--trace", "t", "--max-think-time=-1"], "--max-think-time must be"),
        (["--trace", ""], "--trace is empty"),
        (["--trace", "absent.json"], "absent.json cannot be read"),
    ],
)
def test_bad_flags_are_refused_by_name(flags, message):
    with MockServer() as server, pytest.raises(Refusal, match=message):
        run(["bench", server.url, *flags])


FIRST = conversation(request([1, 2]))
SECOND = conversation(request([2**64 - 1], rest=1))


def lengths_in(path):
    return [turn.input_len for recorded in read_trace(path) for turn in recorded.turns()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps([FIRST, SECOND], indent=2),
        f"{json.dumps(FIRST)}\r\n\r\n{json.dumps(conversation())}\r\n{json.dumps(SECOND)}\r\n",
        json.dumps([FIRST, SECOND]).replace("135", '"135"').replace(": 65", ": 65.0"),
    ],
    ids=["list", "lines", "numbers"],
)
def test_a_file_is_read_as_people_save_it(tmp_path, text, encoding):
    path = tmp_path / "trace.txt"
    path.write_text(text, encoding)
    assert lengths_in(path) == [135, 65]


def test_a_folder_and_its_archive_are_read_in_the_order_of_names(tmp_path):
    folder = tmp_path / "traces"
    folder.mkdir()
    files = {"b.JSON": json.dumps(SECOND), "a.json": json.dumps(FIRST), "._a.json": "\0", "LICENSE": "text"}
    path = tmp_path / "traces.tar.xz"
    with tarfile.open(path, "w:xz") as archive:
        for name, text in files.items():
            (folder / name).write_text(text)
            archive.add(folder / name, f"./traces/{name}")
    assert lengths_in(folder) == lengths_in(path) == [135, 65]
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Refusal, match="traces.tar.xz"):
        read_trace(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no request"),
        ('{"block_size": 64,\n"requests": [}', "line 2 column 14"),
        (json.dumps(FIRST) + '\n\n{"requests": []}', "from line 3.*`block_size`"),
        (conversation(subagent({"in": 5, "out": 1})), r"requests\[0\].requests\[0\]` lacks `hash_ids`"),
        (conversation(request([1], out=-1)), r"requests\[0\].out"),
        (conversation(request([1], think_time=float("nan"))), "think_time"),
        (conversation(request([1, 2, 3]), block_size=512), "3 `hash_ids`, but its 199 tokens fill 0 blocks of 512"),
        (conversation(request([1]), hash_id_scope="team"), "hash_id_scope"),
    ],
)
def test_a_bad_trace_is_refused_with_its_file_and_place(tmp_path, content, message):
    path = tmp_path / "bad.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(Refusal, match=f"bad.json.*{message}"):
        read_trace(path)
