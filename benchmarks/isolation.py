"""Sends each costly request beside a steady stream, and reports the stream's longest gap and /health's.

python -m benchmarks.isolation [part of a case's name ...]

The server is a real one, on the CPU, with a model so small that it outruns the front process. It runs once with
512 token ids, and once with SmolLM2's tokenizer. A client hangs up on a request that is still running after
`PATIENCE` seconds. The first two cases cost nothing but the model's own steps. Exits with 1 if a gap passes `LIMIT`.
"""

import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from tests.support.checkpoints import SMOLLM, save_tiny
from tests.support.processes import wait_until
from tests.support.servers import Server

LIMIT, PATIENCE, CONTEXT = 0.25, 6, 32768
TINY_VOCABULARY = 512
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
STALLED_READER = "a reader that stalls, n 128"


def cases(vocab_size, letter):
    """Each case's route and body. `letter` is the id of "a"."""
    many = {"prompt": "a", "n": 128, "max_tokens": 50, "ignore_eos": True, "stream": True}
    # On a CPU, sampling 128 rows of a large vocabulary is a long step in itself, which would hide any other cost.
    many["temperature"] = 1 if vocab_size == TINY_VOCABULARY else 0
    one, endless = many | {"n": 1}, many | {"max_tokens": 4000}
    ids, word = list(range(vocab_size)), "a" * 15_000_000
    hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20, "truncate_prompt_tokens": 100}
    history = [{"role": role, "content": "Hello"} for _ in range(10_000) for role in ("user", "assistant")]

    def structured(body, **wish):
        return COMPLETE, body | {"structured_outputs": wish}

    def tools(count):
        schemas = ({"type": "object", "properties": {f"p{n}": {"maxLength": n + 1}}} for n in range(count))
        return [{"type": "function", "function": {"name": f"f{n}", "parameters": x}} for n, x in enumerate(schemas)]

    patterns = {f"^x{n}y": {"type": "string"} for n in range(5000)}
    stops = ["a" * (300 + n) + "b" + "a" * 600 for n in range(64)]
    return {
        "nothing": ("/version", None),
        "n 128": (COMPLETE, many),
        "the first structured request": structured(one, json_object=True),
        "a costly schema, n 128": structured(many, json={"type": "integer", "multipleOf": 86400000}),
        "a schema that never compiles": structured(many, json={"type": "number", "multipleOf": 10000019}),
        "a schema that is slow to check": structured(one, json={"patternProperties": patterns}),
        "a schema that crashes llguidance": structured(one, json={"properties": dict.fromkeys(range(30_000), True)}),
        "a slow mask": structured(endless | {"n": 1, "min_tokens": 4000}, grammar="start: x\nx: x x | /[a-z ]/"),
        "a slow mask, n 128": structured(endless | {"min_tokens": 4000}, grammar="start: x\nx: x x | /[a-z ]/"),
        "30,000 choices, n 16": structured(many | {"n": 16}, choice=[f"word {n}" for n in range(30_000)]),
        "64 long stop strings, n 64": (COMPLETE, endless | {"n": 64, "stop": stops, "allowed_token_ids": [letter]}),
        "prompt_logprobs, n 128": (COMPLETE, many | {"prompt": [letter] * 500, "prompt_logprobs": 20}),
        "prompt_logprobs, 8,000 tokens": (COMPLETE, many | {"prompt": [letter] * 8000, "prompt_logprobs": 20, "n": 1}),
        "logprobs 20, n 128, not streamed": (COMPLETE, many | {"logprobs": 20, "stream": False, "max_tokens": 100}),
        "a full logit_bias, n 128": (COMPLETE, many | {"logit_bias": dict.fromkeys(ids, 0.5)}),
        "all allowed_token_ids, n 128": (COMPLETE, many | {"allowed_token_ids": ids}),
        "all but one stop_token_ids, n 128": (COMPLETE, many | {"stop_token_ids": ids[1:], "min_tokens": 50}),
        "64 prompts, n 128": (COMPLETE, many | {"prompt": ["a"] * 64, "max_tokens": 1}),
        "a 15 MB word": (COMPLETE, {"prompt": word}),
        "a 15 MB word, truncated": (COMPLETE, {"prompt": word, "truncate_prompt_tokens": 5}),
        "a 15 MB word, /tokenize": ("/tokenize", {"prompt": word}),
        "4 MB of words, /tokenize": ("/tokenize", {"prompt": "word " * 800_000}),
        "a million ids, /detokenize": ("/detokenize", {"tokens": [letter] * 1_000_000}),
        "1,000 tools, one required": (CHAT, hello | {"tools": tools(1000), "tool_choice": "required"}),
        "20,000 messages": (CHAT, hello | {"messages": history}),
        STALLED_READER: (COMPLETE, endless | {"logprobs": 20}),
    }


def longest_gap(beat, stop):
    longest, last = 0.0, time.monotonic()
    while not stop.is_set():
        beat()
        longest, last = max(longest, time.monotonic() - last), time.monotonic()
    return longest


def send(server, path, data, reads):
    """The status, or "none" if the client hung up before it had one."""
    status, deadline = "none", time.monotonic() + PATIENCE
    with closing(server.open(path, data)) as connection, suppress(TimeoutError):
        connection.sock.settimeout(PATIENCE)
        with connection.getresponse() as response:
            status = response.status
            while reads and time.monotonic() < deadline and response.read1(1 << 20):
                pass
            time.sleep(0 if reads else PATIENCE)
    return status


def measure(server, path, body, reads):
    data, stop = body and json.dumps(body).encode(), threading.Event()
    steady = {"prompt": "a", "max_tokens": CONTEXT - 10, "ignore_eos": True, "stream": True, "temperature": 0}
    with closing(server.open(COMPLETE, steady)) as connection, ThreadPoolExecutor() as pool:
        response = connection.getresponse()

        def read_stream():
            assert response.read1(1 << 20), "the stream ended"

        def ask_health():
            assert server.call("/health")[0] == 200
            time.sleep(0.01)

        read_stream()
        gaps = [pool.submit(longest_gap, beat, stop) for beat in (read_stream, ask_health)]
        try:
            status = send(server, path, data, reads)
            time.sleep(1)  # an abort has costs too
        finally:
            stop.set()
        gaps = [gap.result() for gap in gaps]
        response.close()
    wait_until(lambda: not any(replica["running"] + replica["waiting"] for replica in server.status()["replicas"]))
    return status, gaps


def main(wanted):
    worst = 0.0
    for vocab_size, tokenizer in ((TINY_VOCABULARY, ()), (49152, ("--tokenizer", SMOLLM))):
        print(f"\n{f'{vocab_size} token ids':36} status  stream  /health", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            shape = {"hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": CONTEXT}
            save_tiny(Path(folder), "llama", vocab_size=vocab_size, **shape)
            flags = ("--max-num-batched-tokens", 256, "--max-num-seqs", 160, "--max-queued-requests", 10_000)
            with Server(folder, *flags, *tokenizer, env={"OMP_NUM_THREADS": "1"}) as server:
                letter = server.call("/tokenize", {"prompt": "a"})[1]["tokens"][0]
                for name, (path, body) in cases(vocab_size, letter).items():
                    if not wanted or any(part in name for part in wanted):
                        status, gaps = measure(server, path, body, reads=name != STALLED_READER)
                        print(f"{name:36} {status:>6}  {gaps[0]:6.3f}  {gaps[1]:7.3f}", flush=True)
                        worst = max(worst, *gaps)
    print(f"\nThe longest gap was {worst:.3f} s, and the limit is {LIMIT} s.")
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
