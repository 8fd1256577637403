"""One server, through the openai client wherever that can send the request."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import jsonschema
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from dist_engine import __version__
from dist_engine.server import bodies
from tests.support.checkpoints import END, reference_logprobs
from tests.support.processes import run_command, wait_until
from tests.support.servers import Server, streamed_text, streamed_tokens

VOCABULARY, CONTEXT = 301, 8192
SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Xi'an", "西安"]}},
}
TOOLS = [{"type": "function", "function": {"name": "trip", "parameters": SCHEMA}}]
TOOLS += [{"type": "function", "function": {"name": "rest"}}]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model.path)


@pytest.fixture(scope="module")
def server(model):
    flags = ("-dp", 2, "--max-num-seqs", 8, "--max-num-batched-tokens", 64, "--api-key", "other", "secret")
    with Server(model, *flags, key="secret") as running:
        yield running
        assert "Traceback" not in running.log
        assert not any(replica["restarts"] for replica in running.status()["replicas"])


@contextmanager
def staying_alive(server):
    """A stream that runs meanwhile is unharmed, and the next request succeeds."""
    wanted, stream = server.complete("alive", 40).choices[0].token_ids, server.complete("alive", 40, stream=True)
    yield
    assert streamed_tokens(stream) == wanted
    assert server.complete("alive", 40).choices[0].token_ids == wanted


def refused(server, body, path="/v1/completions", status=400):
    seen, reply = server.call(path, body)
    assert seen == status, reply
    assert reply["error"].keys() == {"message", "type", "param", "code"}
    return reply["error"]["message"]


@pytest.mark.parametrize("wrong", [-1, VOCABULARY, 2**63])
def test_a_token_id_outside_the_vocabulary_is_refused_in_every_field(server, wrong):
    fields = [{"prompt": [1, wrong]}, {"prompt": [[1], [wrong]]}, {"stop_token_ids": [wrong]}]
    fields += [{"allowed_token_ids": [wrong]}, {"logit_bias": {str(wrong): 1}}]
    with staying_alive(server):
        for field in fields:
            with pytest.raises(openai.BadRequestError, match="outside 0 to 300") as caught:
                server.complete(**{"prompt": "a"} | field)
            assert caught.value.param in field
        assert "outside" in refused(server, {"tokens": [wrong]}, "/detokenize")


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
def test_a_number_that_is_not_finite_is_refused_in_every_field(server, number):
    names = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]
    with staying_alive(server):
        for field in [*(f'"{name}": {number}' for name in names), f'"logit_bias": {{"1": {number}}}']:
            refused(server, f'{{"prompt": "a", {field}}}'.encode())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [1] * CONTEXT}, "8192"),
        ({"prompt": "a" * 5_000_000}, "8192"),
        ({"max_tokens": CONTEXT}, "8192"),
        ({"n": 129}, "1 to 128"),
        ({"prompt": ["a"] * 2049}, "2048"),
        ({"prompt": ["a"] * 100, "n": 100}, "limit is 8192"),
        ({"prompt": ["a"] * 8, "n": 128, "structured_outputs": {"choice": ["a" * 20_000]}}, "limit is 16777216"),
        ({"stop": ["a"] * 65}, "64"),
        ({"stop": "a" * 1025}, "1024"),
        ({"logprobs": 21}, "0 to 20"),
        ({"min_tokens": 9}, "min_tokens"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"use_beam_search": True}, "use_beam_search is not supported"),
        ({"prompt": [1] * 8000, "n": 30, "prompt_logprobs": 20}, "limit is 4194304"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"logprob_token_ids": [1], "logprobs": 1}, "logprob_token_ids"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"vllm_xargs": {"a": 1}}, "vllm_xargs"),
        ({"structured_outputs": {"regex": "("}}, "invalid regex"),
        ({"structured_outputs": {"json": {"type": "nothing"}}}, "nothing"),
        ({"structured_outputs": {"json": {"description": "a" * 600_000}}}, "limit is 524288"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_refused_by_name_before_any_stream_starts(server, fields, cause):
    with staying_alive(server), pytest.raises(openai.BadRequestError, match=cause):
        server.complete(**{"prompt": "a"} | fields, stream=True)


def test_bodies_past_the_limits_are_refused(server):
    assert "64 levels" in refused(server, b'{"prompt": "a", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}")
    assert "lists and objects" in refused(server, {"prompt": "a", "x": [[]] * 300_000})
    assert "strings and keys" in refused(server, {"prompt": "a", "logit_bias": dict.fromkeys(range(300_000), 0)})
    assert "2000000 values" in refused(server, {"prompt": [1] * 2_000_001})
    assert "limit is 1048576" in refused(server, {"tokens": [1] * 1_048_577}, "/detokenize")
    assert "limit is 4194304" in refused(server, {"prompt": "a" * 15_000_000}, "/tokenize")
    assert server.call("/v1/completions", {"prompt": "a", "max_tokens": 1, "user": '",' * 2_100_000})[0] == 200
    assert "not valid JSON" in refused(server, b'{"prompt": "\xff"}')
    assert server.call("/v1/completions", {"prompt": '\\"' + "[" * 100, "max_tokens": 1})[0] == 200
    assert server.call("/v1/completions", b"", {"Content-Length": str(bodies.MAX_BODY_BYTES + 1)})[0] == 413
    assert server.call("/v1/completions", iter([b" " * (1 << 20)] * 16 + [b" "]))[0] == 413
    assert "nothing" in refused(server, {"model": "nothing", "prompt": "a"}, status=404)
    refused(server, {}, "/v1/embeddings", 404)
    refused(server, {}, "/reset_prefix_cache", 404)
    refused(server, {"new_data_parallel_size": 1}, "/scale_elastic_ep", 404)


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e-300}, {"top_p": 1e-300}, {"min_p": 1}, {"top_k": 1}, {"top_k": 1, "seed": -(2**63)}],
    ids=str,
)
def test_an_extreme_filter_acts_as_greedy(server, extreme):
    sampled = server.complete("abc", **{"temperature": 1} | extreme)
    assert sampled.choices[0].token_ids == server.complete("abc").choices[0].token_ids


def test_other_extreme_values_act_as_their_limits(server):
    def tokens(**fields):
        return server.complete([5, 6], 30, seed=1, **fields).choices[0].token_ids

    assert tokens(temperature=1, top_k=10**30) == tokens(temperature=1)
    assert len(set(tokens(temperature=1e300))) > 20
    assert len({5, 6, *tokens(repetition_penalty=1e300)}) == 32
    assert tokens(logit_bias={"9": 1e300}) == [9] * 30


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_across_tokens_cuts_stream_and_plain_reply_alike(server, include):
    fields = {"structured_outputs": {"choice": ["one, two, three"]}, "include_stop_str_in_output": include}
    for stop, wanted in ((["three", "wo,"], "one, two," if include else "one, t"), (["three!"], "one, two, three")):
        (plain,) = server.complete("a", 30, stop=stop, skip_special_tokens=True, **fields).choices
        assert plain.text == streamed_text(server.complete("a", 30, stop=stop, stream=True, **fields)) == wanted
        assert (plain.finish_reason, plain.stop_reason) == ("stop", "wo," if len(stop) == 2 else None)


def test_chinese_and_emoji_cut_anywhere_stream_as_they_reply(server):
    text = "西安😀好玩👩‍👩‍👧"
    for count in range(1, 21):
        fields = {"max_tokens": count, "structured_outputs": {"choice": [text]}}
        plain = server.complete("a", **fields).choices[0].text
        assert plain == streamed_text(server.complete("a", stream=True, **fields))
        assert plain == text.encode()[:count].decode(errors="replace")


def test_echo_with_no_new_tokens_scores_the_prompt_even_when_it_is_cached(server, model):
    (prompt,) = model.prompts(100, seed=5)
    wanted = reference_logprobs(model.model, prompt)[range(99), prompt[1:]].tolist()
    for _ in range(2):
        _, reply = server.call("/v1/completions", {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 0})
        scores = reply["choices"][0]["logprobs"]
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        assert scores["token_logprobs"][1:] == pytest.approx(wanted, abs=1e-3)
        assert all(len(table) in (2, 3) for table in scores["top_logprobs"][1:])
        assert reply["usage"]["completion_tokens"] == 0


def test_prompt_logprobs_and_offsets(server, model, tokenizer):
    (choice,) = server.complete("ab西c", 1, prompt_logprobs=1, echo=True, logprobs=0, allowed_token_ids=[70]).choices
    ids, table = tokenizer.encode("ab西c"), choice.prompt_logprobs[1]
    wanted = reference_logprobs(model.model, ids)[0]
    assert table[str(ids[1])]["logprob"] == pytest.approx(float(wanted[ids[1]]), abs=1e-3)
    assert table[str(int(wanted.argmax()))]["rank"] == 1
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 2, 3, 4]
    assert choice.text == "ab西c" + tokenizer.decode([70])


def test_n_choices_for_each_prompt_add_up(server):
    fields = {"prompt": ["one", "three"], "n": 4, "seed": 7, "temperature": 1, "max_tokens": 5}
    plain = server.complete(**fields)
    *chunks, last = server.complete(**fields, stream=True, stream_options={"include_usage": True})
    assert [choice.index for choice in plain.choices] == list(range(8))
    assert len({tuple(choice.token_ids) for choice in plain.choices}) == 8
    for choice in plain.choices:
        own = [chunk for chunk in chunks if chunk.choices[0].index == choice.index]
        assert (streamed_tokens(own), streamed_text(own)) == (choice.token_ids, choice.text)
        assert [chunk.choices[0].finish_reason for chunk in own] == [None] * (len(own) - 1) + ["length"]
    assert last.choices == []
    for usage in (plain.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 40, 48)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_hangs_up_frees_its_blocks(server, model, phase, stream):
    prompt = model.prompts(8000, seed=stream)[0] if phase == "prefill" else [1]
    body = {"prompt": prompt, "n": 20 if phase == "queued" else 1, "max_tokens": CONTEXT - len(prompt)}
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with closing(server.open("/v1/completions", body | {"ignore_eos": True, "stream": stream})):
        wait_until(lambda: server.metric("vllm:num_requests_running"), pause=0.01)
        assert server.metric("vllm:kv_cache_usage_perc") > 0
        assert phase != "queued" or server.metric("vllm:num_requests_waiting") >= 4
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == server.metric("vllm:num_requests_waiting") == 0)
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + body["n"]


def test_the_salt_and_the_replica_header_decide_what_is_cached(server, model):
    def cached(replica, **fields):
        body = {"prompt": model.prompts(70, seed=9)[0], "max_tokens": 1, **fields}
        status, reply = server.call("/v1/completions", body, {"X-data-parallel-rank": replica})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] if status == 200 else status

    assert [cached("0"), cached("0"), cached("1"), cached("1"), cached("2")] == [0, 64, 0, 64, 400]
    assert [cached("0", cache_salt=salt) for salt in "aba"] == [0, 0, 64]


def test_each_key_has_its_own_prefix_cache(server, model):
    def cached(key_header, **fields):
        body = {"prompt": model.prompts(70, seed=10)[0], "max_tokens": 1, **fields}
        _, reply = server.call("/v1/completions", body, {"Authorization": "", "X-data-parallel-rank": "0"} | key_header)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    first, second = {"Authorization": "Bearer secret"}, {"Authorization": "Bearer other"}
    assert [cached(first), cached(first), cached(second), cached({"x-api-key": "other"})] == [0, 64, 0, 64]
    assert [cached(key, cache_salt="same") for key in (first, second, second)] == [0, 0, 64]


def test_a_server_with_a_key_answers_to_any_host_name_but_to_no_foreign_page(server):
    assert server.call("/v1/models", None, {"Host": "llm.example", "Origin": "https://llm.example"})[0] == 200
    assert server.call("/v1/models", None, {"Host": "llm.example", "Origin": "https://page.example"})[0] == 403


def test_token_limits_and_stops(server):
    def first(**fields):
        return server.complete([3, 4, 5], **{"ignore_eos": False} | fields).choices[0]

    ended = first(logit_bias={str(END): 100}, min_tokens=3)
    assert (len(ended.token_ids), ended.token_ids[-1], ended.finish_reason) == (4, END, "stop")
    stopped = first(allowed_token_ids=[70], stop_token_ids=[70])
    assert (stopped.text, stopped.stop_reason) == ("", 70)
    assert first(allowed_token_ids=[70], stop="g", min_tokens=2).text == "gg"
    assert first(allowed_token_ids=[300]).text == ""  # the model has more ids than its tokenizer
    assert first(allowed_token_ids=[END], ignore_eos=True, skip_special_tokens=False, max_tokens=1).text == "<end>"
    assert first(truncate_prompt_tokens=2).prompt_token_ids == [4, 5]
    assert first(**dict.fromkeys(["stop", "n", "seed", "logprobs", "top_p", "echo"])).token_ids == first().token_ids


def test_vllms_newer_fields_are_obeyed(server):
    (choice,) = server.complete([3, 4, 5], truncate_prompt_tokens=2, truncation_side="right").choices
    assert choice.prompt_token_ids == [3, 4]
    detection = {"max_pattern_size": 2, "min_count": 3}
    (choice,) = server.complete("a", allowed_token_ids=[70], repetition_detection=detection).choices
    assert (choice.text, choice.finish_reason) == ("ggg", "repetition")
    assert server.chat(max_tokens=1, return_prompt_text=True).prompt_text == "<|user|>Hi\n<|assistant|>"
    assert server.complete("a", request_id="mine").id == "cmpl-mine"


def test_what_a_grammar_cannot_enforce_is_refused_only_under_strict(server):
    schema = {"type": "array", "uniqueItems": True}

    def response_format(strict):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}}

    def forced_call(strict):
        function = {"name": "tag", "parameters": {"properties": {"tags": schema}}, "strict": strict}
        return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}

    for fields, cause in ((response_format, "uniqueItems"), (forced_call, "tag.*uniqueItems|uniqueItems.*tag")):
        assert server.chat(max_tokens=1, **fields(False)).usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError, match=cause):
            server.chat(max_tokens=1, **fields(True))


def test_numbers_written_as_floats_or_text_are_read_and_text_stays_text(server):
    reply = server.complete(["12", "null"], 3.0, top_k="1", stop="null")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 6)
    assert server.complete("a", structured_outputs={"choice": ["annulled"]}, stop="null").choices[0].text == "an"


def test_chat_builds_its_prompt_and_gives_true_bytes(server, tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    fields = {"structured_outputs": {"choice": ["西"]}, "logprobs": True, "top_logprobs": 3, "return_token_ids": True}
    reply = server.chat([{"role": "user", "content": parts}], max_completion_tokens=3, max_tokens=1, **fields)
    assert tokenizer.decode(reply.prompt_token_ids) == "<|user|>a\nb\n<|assistant|>"
    entries = reply.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == reply.choices[0].message.content == "西"
    assert all(len(entry.top_logprobs) == 3 for entry in entries)
    begun = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "Well"}]
    reply = server.chat(
        begun, continue_final_message=True, add_generation_prompt=False, max_tokens=1, return_token_ids=True
    )
    assert tokenizer.decode(reply.prompt_token_ids).endswith("<|assistant|>Well")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "image_url"),
        ({"messages": []}, "at least one"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"chat_template": "{{ 1 }}"}, "not supported"),
        ({"tools": TOOLS}, "--enable-auto-tool-choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not in tools"),
        ({"top_logprobs": 2}, "logprobs"),
    ],
)
def test_a_bad_chat_is_refused_by_name(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.chat(**fields)


def test_structured_output_follows_its_schema_pattern_or_grammar(server):
    def texts(**fields):
        reply = server.chat(n=4, temperature=1, seed=0, max_tokens=600, **fields)
        assert {choice.finish_reason for choice in reply.choices} == {"stop"}
        return [choice.message.content for choice in reply.choices]

    for text in texts(response_format={"type": "json_schema", "json_schema": {"name": "t", "schema": SCHEMA}}):
        jsonschema.validate(json.loads(text), SCHEMA)
    closers = {str(token): 8 for token in server.call("/tokenize", {"prompt": '}"'})[1]["tokens"]}
    assert all(
        isinstance(json.loads(x), dict) for x in texts(response_format={"type": "json_object"}, logit_bias=closers)
    )
    assert all(re.fullmatch(r"[a-c]{2}/\d", x) for x in texts(structured_outputs={"regex": r"[a-c]{2}/\d"}))
    assert set(texts(guided_choice=["yes", 'n"o'])) <= {"yes", 'n"o'}
    assert set(texts(structured_outputs={"grammar": 'root ::= "x" [01]'})) <= {"x0", "x1"}
    assert server.complete("a", 3, structured_outputs={"regex": "((a{1000}){1000}){1000}"}).choices[0].text == "aaa"


def test_forced_tool_calls_follow_their_schemas(server):
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "trip"}}, "max_tokens": 600}
    (call,) = server.chat(**named).choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    pieces = [
        x.function for chunk in server.chat(**named, stream=True) for x in chunk.choices[0].delta.tool_calls or ()
    ]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("trip", call.function.arguments)
    reply = server.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=8, temperature=9, seed=0)
    calls = [choice.message.tool_calls[0].function for choice in reply.choices if choice.finish_reason == "tool_calls"]
    assert len(calls) == 8 and {call.name for call in calls} == {"trip", "rest"}
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "trip" else {"maxProperties": 0})


def test_the_small_routes(server, tokenizer):
    tokens = server.call("/tokenize", {"prompt": "西安 a"})[1]
    assert (tokens["tokens"], tokens["count"], tokens["max_model_len"]) == (tokenizer.encode("西安 a"), 8, CONTEXT)
    assert server.call("/detokenize", {"tokens": tokens["tokens"]})[1] == {"prompt": "西安 a"}
    chat = server.call("/tokenize", {"messages": [{"role": "user", "content": "a"}]})[1]
    assert tokenizer.decode(chat["tokens"]) == "<|user|>a\n<|assistant|>"
    assert server.call("/version")[1] == {"version": __version__}
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("m", CONTEXT)]
    assert "Chat" in server.call("/openapi.json")[1]["components"]["schemas"]


def test_the_key_covers_every_route_but_the_probes_and_metrics(server):
    routes = server.call("/openapi.json")[1]["paths"]
    for path, methods in {**routes, "/openapi.json": {}, "/docs": {}, "/health/../status": {}}.items():
        status, _ = server.call(path, {} if "post" in methods else None, {"Authorization": "Bearer secre"})
        assert status == (200 if path in ("/health", "/live", "/ready", "/ping", "/metrics", "/load") else 401)
    assert server.call("/status", None, {"Authorization": "bearer other"})[0] == 200


def test_metrics_count_each_replicas_work_under_vllms_names(server):
    def read():
        names = [
            "prompt_tokens_total",
            "generation_tokens_total",
            "prefix_cache_queries_total",
            "request_success_total",
        ]
        names += [
            f"{name}_seconds_count" for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
        ]
        return [server.metric(f"vllm:{name}", engine="1", model_name="m") for name in names]

    before = read()
    server.call(
        "/v1/completions", {"prompt": "private", "max_tokens": 4, "ignore_eos": True}, {"X-data-parallel-rank": "1"}
    )
    assert [new - old for new, old in zip(read(), before, strict=True)] == [7, 4, 7, 1, 1, 3, 1]
    assert server.metric("vllm:cache_config_info", block_size="16") == 2
    assert server.metric("vllm:num_preemptions_total") == 0 <= server.metric("vllm:prefix_cache_hits_total")
    server.await_log(r"generation [\d,.]+ tokens/s.*KV cache use")
    assert "private" not in server.log


def test_health_answers_while_a_huge_prompt_is_tokenized(server):
    with ThreadPoolExecutor() as pool:
        body = {"prompt": "word " * 400_000, "truncate_prompt_tokens": 5, "max_tokens": 1}
        reply, longest = pool.submit(server.call, "/v1/completions", body), 0
        while not reply.done():
            started = time.monotonic()
            assert server.call("/health")[0] == 200
            longest = max(longest, time.monotonic() - started)
    assert reply.result()[1]["usage"]["prompt_tokens"] == 5
    assert 0 < longest < 1


@pytest.mark.parametrize("endpoint", ["/v1/completions", "/v1/chat/completions"])
def test_bench_counts_what_the_server_did(server, endpoint):
    before = server.metric("vllm:generation_tokens_total")
    flags = (
        "--base-url",
        f"{server.url}/v1",
        "--endpoint",
        endpoint,
        "--num-prompts",
        6,
        "--output-len",
        9,
        "--input-len",
        4,
    )
    result = json.loads(run_command("bench", *flags, "--api-key", "secret", "--request-rate", 50, "--json").stdout)
    assert (result["completed"], result["output_tokens"]) == (6, server.metric("vllm:generation_tokens_total") - before)
    assert 0 < result["ttft_ms"]["p50"] <= result["ttft_ms"]["p99"] <= result["e2e_ms"]["p99"]
    assert "Between tokens" in run_command("bench", *flags, "--api-key", "secret", "--max-concurrency", 1).stdout
    assert run_command("bench", *flags).returncode == 2
    assert run_command("bench", *flags, "--model", "m").returncode == 1


ATOMS = st.none() | st.booleans() | st.integers(-3, 12) | st.integers() | st.floats() | st.text(max_size=6)
ATOMS |= st.sampled_from(
    ["\ud800", "auto", "required", "text", "json_object", "function", "user", "object", 2**63, 10**400]
)
KEYS = ["role", "content", "type", "text", "function", "name", "arguments", "parameters", "tool_calls", "json", "regex"]
KEYS += ["choice", "grammar", "json_schema", "schema", "properties", "$ref", "include_usage", "documents", "1"]
VALUES = st.recursive(
    ATOMS, lambda x: st.lists(x, max_size=3) | st.dictionaries(st.sampled_from(KEYS), x, max_size=3), max_leaves=6
)
ROUTES = {"/v1/completions": bodies.Completion, "/v1/chat/completions": bodies.Chat}
ROUTES |= {"/tokenize": bodies.Tokenize, "/detokenize": bodies.Detokenize}


@st.composite
def odd_requests(draw):
    path = draw(st.sampled_from([*ROUTES, *list(ROUTES)[:2] * 2]))
    message = {"role": "user", "content": "a"} | draw(
        st.dictionaries(st.sampled_from(KEYS[:2] + KEYS[8:9]), VALUES, max_size=1)
    )
    body = {"messages": [message]} if "chat" in path else {"prompt": "a", "tokens": [1]}
    body |= draw(st.dictionaries(st.sampled_from(ROUTES[path].__struct_fields__), VALUES, max_size=3))
    if draw(st.integers(0, 3)) == 0:
        body["structured_outputs"] = {draw(st.sampled_from(["json", "regex", "choice", "grammar"])): draw(VALUES)}
    return path, body | ({} if body.get("max_tokens") else {"max_tokens": 2})


def test_no_body_gives_a_500_or_harms_the_engine(server):
    @settings(max_examples=1200)
    @given(odd_requests())
    def answered(request):
        assert server.call(*request)[0] in (200, 400, 404)

    with staying_alive(server):
        answered()
