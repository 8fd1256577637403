"""The costly clients of `benchmarks/isolation.py`."""

import signal
from dataclasses import dataclass
from typing import Any

from PIL import Image

from tests.support.images import data_url, file_of, image_part, picture

COMPLETE = "/v1/completions"
CHAT = "/v1/chat/completions"
COUNT_TOKENS = "/v1/messages/count_tokens"
TINY_VOCABULARY = 512
MIB = 1 << 20

Json = dict[str, Any]
Request = tuple[str, Json]  # a route and a body


@dataclass(frozen=True)
class Case:
    """Clients that all start at once."""

    requests: list[Request]
    timeout: float = 6  # seconds, after which a client hangs up
    reads: bool = True  # if not, a client takes the headers and leaves the body unread
    half_sent: tuple[int, ...] = ()  # the sizes of bodies whose last byte never comes
    helper_signal: signal.Signals | None = None  # for every helper process, once the requests are under way
    max_queued: int = 10_000  # the server's --max-queued-requests
    fills_engine: bool = False  # a plain request then waits its turn for the model's steps
    max_gap: float = 0.25  # the longest wait that is allowed for the stream and for /health, in seconds


def _structured(body: Json, **constraint: Any) -> Request:
    return COMPLETE, body | {"structured_outputs": constraint}


def _tool(name: str, parameters: Json) -> Json:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _many_choices(vocab_size: int) -> Json:
    # On a CPU, sampling 128 rows of a large vocabulary is a long step in itself, which would hide any other cost.
    temperature = 1 if vocab_size == TINY_VOCABULARY else 0
    return {"prompt": "a", "n": 128, "max_tokens": 50, "ignore_eos": True, "stream": True, "temperature": temperature}


_HELLO = {"role": "user", "content": "Hello"}
_SHORT_CHAT = {"messages": [_HELLO], "max_tokens": 20, "truncate_prompt_tokens": 100}
_SLOW_TO_CHECK = {"patternProperties": {f"^x{n}y": {"type": "string"} for n in range(5000)}}
_SLOW_MASK = "start: x\nx: x x | /[a-z ]/"


def single_requests(vocab_size: int, letter: int) -> dict[str, Case]:
    """The cases with one client, by name. `letter` is the id of "a".

    "nothing" and "n 128" are the baselines, which cost only the model's own steps.
    """
    many = _many_choices(vocab_size)
    one = many | {"n": 1}
    long = many | {"max_tokens": 4000}
    forced_long = long | {"min_tokens": 4000}  # since a grammar can end a reply in spite of `ignore_eos`
    ids = list(range(vocab_size))
    word = "a" * 15_000_000
    history = [{"role": role, "content": "Hello"} for _ in range(10_000) for role in ("user", "assistant")]
    tools = [_tool(f"f{n}", {"type": "object", "properties": {f"p{n}": {"maxLength": n + 1}}}) for n in range(1000)]
    stops = ["a" * (300 + n) + "b" + "a" * 600 for n in range(64)]
    requests = {
        "n 128": (COMPLETE, many),
        "the first structured request": _structured(one, json_object=True),
        "a costly schema, n 128": _structured(many, json={"type": "integer", "multipleOf": 86400000}),
        "a schema that never compiles": _structured(many, json={"type": "number", "multipleOf": 10000019}),
        "a schema that is slow to check": _structured(one, json=_SLOW_TO_CHECK),
        "a schema that crashes llguidance": _structured(one, json={"properties": dict.fromkeys(range(30_000), True)}),
        "a slow mask": _structured(forced_long | {"n": 1}, grammar=_SLOW_MASK),
        "a slow mask, n 128": _structured(forced_long, grammar=_SLOW_MASK),
        "30,000 choices, n 16": _structured(many | {"n": 16}, choice=[f"word {n}" for n in range(30_000)]),
        "64 long stop strings, n 64": (COMPLETE, long | {"n": 64, "stop": stops, "allowed_token_ids": [letter]}),
        "logprobs 20, n 128, not streamed": (COMPLETE, many | {"logprobs": 20, "stream": False, "max_tokens": 100}),
        "a full logit_bias, n 128": (COMPLETE, many | {"logit_bias": dict.fromkeys(ids, 0.5)}),
        "all allowed_token_ids, n 128": (COMPLETE, many | {"allowed_token_ids": ids}),
        "all but one stop_token_ids, n 128": (COMPLETE, many | {"stop_token_ids": ids[1:], "min_tokens": 50}),
        "a 15 MB word": (COMPLETE, {"prompt": word}),
        "a 15 MB word, truncated": (COMPLETE, {"prompt": word, "truncate_prompt_tokens": 5}),
        "a 15 MB word, /tokenize": ("/tokenize", {"prompt": word}),
        "4 MB of words, /tokenize": ("/tokenize", {"prompt": "word " * 800_000}),
        "a million ids, /detokenize": ("/detokenize", {"tokens": [letter] * 1_000_000}),
        "1,000 tools, one required": (CHAT, _SHORT_CHAT | {"tools": tools, "tool_choice": "required"}),
        "20,000 messages": (CHAT, _SHORT_CHAT | {"messages": history}),
    }
    many_steps = {
        "prompt_logprobs, n 128": many | {"prompt": [letter] * 500, "prompt_logprobs": 20},
        "prompt_logprobs, 8,000 tokens": one | {"prompt": [letter] * 8000, "prompt_logprobs": 20},
        "64 prompts, n 128": many | {"prompt": ["a"] * 64, "max_tokens": 1},
    }
    return {
        "nothing": Case([]),
        **{name: Case([request]) for name, request in requests.items()},
        **{name: Case([(COMPLETE, body)], fills_engine=True) for name, body in many_steps.items()},
        "a reader that stalls, n 128": Case([(COMPLETE, long | {"logprobs": 20})], reads=False),
    }


def several_clients(vocab_size: int) -> dict[str, Case]:
    """The cases with several clients at once, by name."""
    one = _many_choices(vocab_size) | {"n": 1, "stream": False}
    forced_long = one | {"max_tokens": 4000, "min_tokens": 4000}

    slow_schemas = [_structured(one, json=_SLOW_TO_CHECK | {"title": str(n)}) for n in range(4)]
    slow_regexes = [_structured(one, regex="a?" * (20_000 + n) + "b") for n in range(2)]
    multiples = [_structured(one, json={"type": "number", "multipleOf": 10000019 + 2 * n}) for n in range(40)]
    masks_and_multiples = [_structured(forced_long, grammar=_SLOW_MASK), *multiples]
    long_counts = [(COUNT_TOKENS, {"messages": [{"role": "user", "content": "1," * (2 * MIB - 200)}]})] * 2

    open_call = '<tool_call>\n{"name": "f", "arguments": {"items": [' + "1, " * 80_000
    continued = _SHORT_CHAT | {
        "messages": [_HELLO, {"role": "assistant", "content": open_call}],
        "tools": [_tool("f", {"type": "object"})],
        "continue_final_message": True,
        "truncate_prompt_tokens": 2,
        "max_tokens": 1,
        "temperature": 0,
        "n": 128,
    }
    open_calls = [(CHAT, continued)] * 4

    arguments = '{"items": [' + "[]," * 5_000_000 + "[]]}"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    called = [_HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done"}]
    many_lists = [(CHAT, _SHORT_CHAT | {"messages": called})] * 2

    everything = slow_schemas + slow_regexes + masks_and_multiples + long_counts + open_calls + many_lists
    costly = {
        "4 slow schemas": (slow_schemas, 6),
        "4 open calls of 240 KB, n 128": (open_calls, 20),
        "2 regexes with a slow mask": (slow_regexes, 6),
        "slow masks and 40 multipleOf schemas": (masks_and_multiples, 30),
        "2 count_tokens of 4 MiB": (long_counts, 20),
        "2 calls with 5,000,000 lists": (many_lists, 6),
        "all at once": (everything, 30),
    }
    cases = {}
    for name, (requests, timeout) in costly.items():
        cases[name] = Case(requests, timeout=timeout, max_gap=0.5)
        cases[f"{name}, hanging up"] = Case(requests, timeout=1, max_gap=0.5)

    busy_helpers = [_structured(one, json={"type": "integer", "multipleOf": 86400000}), *slow_schemas[:1]]
    return cases | {
        "stopped grammar processes": Case(busy_helpers, timeout=60, helper_signal=signal.SIGSTOP, max_gap=0.5),
        "killed grammar processes": Case(busy_helpers, timeout=60, helper_signal=signal.SIGKILL, max_gap=0.5),
        "40 half-sent bodies of 16 MiB": Case([], timeout=30, half_sent=(16 * MIB,) * 40, max_gap=0.5),
        "48 half-sent bodies, a queue of 48": Case([], timeout=30, half_sent=(100,) * 48, max_queued=48, max_gap=0.5),
    }


def with_images(silent_url: str) -> dict[str, Case]:
    """The cases for a model with a tower. Nothing ever answers at `silent_url`."""

    def chat(*urls: str) -> Request:
        return CHAT, {"messages": [{"role": "user", "content": [image_part(url) for url in urls]}], "max_tokens": 1}

    photograph = file_of(picture(1000, 750).resize((8000, 6000)), "JPEG")
    largest = [data_url(file_of(Image.new("P", (12_000, 10_000 - n)), transparency=0)) for n in range(4)]
    costly = {
        "4 photographs of 48 megapixels": [chat(data_url(photograph + bytes(n))) for n in range(4)],
        "4 transparent images of 120 megapixels": [chat(url) for url in largest],
        "999 small images": [chat(*(data_url(picture(8, 8, seed)) for seed in range(999)))],
        "40 broken files": [chat(data_url(photograph[: 100_000 + n])) for n in range(40)],
        "an image of 1,600 megapixels": [chat(data_url(file_of(Image.new("1", (40_000, 40_000)))))],
        "100 slow URLs": [chat(silent_url)] * 100,
    }
    cases = {}
    for name, requests in costly.items():
        cases[name] = Case(requests, timeout=60, max_gap=0.5)
        cases[f"{name}, hanging up"] = Case(requests, timeout=1, max_gap=0.5)
    return cases


def agents_request() -> Request:
    """An ordinary long turn, of 110,000 tokens under SmolLM2's tokenizer. It is only counted, so it needs no step."""
    parameters = {"type": "object", "properties": {"path": {"type": "string", "description": "The file. " * 20}}}
    tools = [{"name": f"tool_{n}", "description": "Does a thing. " * 50, "input_schema": parameters} for n in range(20)]
    result = "def add(first, second):\n    return first + second  # the sum of two numbers\n" * 48
    messages: list[Json] = [{"role": "user", "content": "Fix the bug."}]
    for n in range(100):
        use = {"type": "tool_use", "id": f"call_{n}", "name": "tool_0", "input": {"path": f"file_{n}.py"}}
        answer = {"type": "tool_result", "tool_use_id": f"call_{n}", "content": result}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
    return COUNT_TOKENS, {"messages": messages, "tools": tools}
