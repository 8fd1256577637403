import asyncio
import json
import socket
from contextlib import closing

import aiohttp
import psutil
import pytest

from tests.support.engines import generate, start, tokens_of
from tests.support.processes import pids_of, wait_until
from tests.support.servers import Server


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny(), "--max-queued-requests", 1100, "--disable-uvicorn-access-log") as running:
        yield running


def stream_all(server, prompts, at_a_time, max_tokens):
    async def stream(session, prompt):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        async with session.post("/v1/completions", json=body | {"stream": True, "return_token_ids": True}) as response:
            chunks = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]

    async def run():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=at_a_time)) as session:
            return await asyncio.gather(*(stream(session, prompt) for prompt in prompts))

    return asyncio.run(run())


def test_1000_streams_at_once_get_the_right_tokens(server, tiny):
    prompts = tiny().prompts(*[12] * 50)
    with start(tiny()) as llm:
        wanted = tokens_of(generate(llm, prompts, max_tokens=30))
    assert stream_all(server, prompts * 20, 1000, 30) == wanted * 20


@pytest.mark.slow
def test_memory_is_flat_over_10000_requests(server, tiny):
    pids = [server.process.pid, *pids_of(server.status())]

    def megabytes():
        return [psutil.Process(pid).memory_info().rss / 2**20 for pid in pids]

    stream_all(server, tiny().prompts(*[8] * 2000), 64, 2)
    before = megabytes()
    assert all(len(tokens) == 2 for tokens in stream_all(server, tiny().prompts(*[8] * 10_000, seed=1), 64, 2))
    print(before, megabytes())
    assert max(new - old for new, old in zip(megabytes(), before, strict=True)) < 4


def test_a_full_queue_answers_429_and_then_recovers(server):
    body = {"prompt": ["a"] * 8, "n": 128, "max_tokens": 500, "ignore_eos": True}
    connection = server.open("/v1/completions", body)
    wait_until(lambda: server.metric("vllm:num_requests_waiting") > 500)
    status, reply = server.call("/v1/completions", {"prompt": "a", "n": 100})
    assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
    connection.close()
    wait_until(lambda: server.call("/v1/completions", {"prompt": "a", "n": 100, "max_tokens": 1})[0] == 200)


@pytest.mark.slow
def test_a_client_that_never_reads_is_cut_off_and_holds_up_no_one(server):
    body = json.dumps({"prompt": ["a"] * 4, "n": 50, "max_tokens": 500, "ignore_eos": True, "stream": True}).encode()
    before = server.metric("vllm:generation_tokens_total")
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", server.port))
        reader.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: server.metric("vllm:num_requests_running") >= 200)
        wait_until(lambda: server.complete("a").usage and server.metric("vllm:num_requests_running") < 200, 120)
        assert server.metric("vllm:generation_tokens_total") - before < 200 * 500
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        assert b"tokens behind" in reader.makefile("rb").read()[-500:]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [{"prompt_logprobs": 20}, {"echo": True, "logprobs": 20}, {"return_token_ids": True, "n": 128}],
    ids=["prompt_logprobs", "echo", "token_ids"],
)
def test_a_large_reply_is_written_in_small_slices(server, tiny, fields, stream):
    """Each HTTP chunk is what the event loop wrote without a pause."""
    (prompt,) = tiny().prompts(500)
    body = {"prompt": prompt, "n": 3, "max_tokens": 1, "temperature": 0, "stream": stream} | fields
    with closing(server.open("/v1/completions", body)) as connection:
        response, slices = connection.getresponse(), []
        assert response.chunked
        while size := int(response.fp.readline(), 16):
            slices.append(response.fp.read(size + 2)[:-2])
    assert max(map(len, slices)) < 40_000 < sum(map(len, slices)) / 5
    replies = [json.loads(text) for text in b"".join(slices).split(b"data: ") if text.startswith(b"{")]
    choices = [choice for reply in replies for choice in reply["choices"]]
    assert sorted(choice["index"] for choice in choices) == list(range(body["n"]))
    for choice in choices:
        listed = choice["prompt_logprobs"] or choice["prompt_token_ids"] or choice["logprobs"]["top_logprobs"][:-1]
        assert len(listed) == len(prompt)


def test_a_plain_reply_that_is_sent_in_slices_equals_the_stream(server):
    fields = {"messages": "Hi", "n": 3, "max_tokens": 60, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    plain = server.chat(**fields)
    *chunks, last = server.chat(**fields, stream=True, stream_options={"include_usage": True})
    assert plain.usage.completion_tokens == last.usage.completion_tokens == 180
    for choice in plain.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        streamed = [entry.token for each in own for entry in each.logprobs.content]
        assert streamed == [entry.token for entry in choice.logprobs.content]
