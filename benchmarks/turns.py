"""The host's CPU time for one turn of a long conversation: 300 new tokens after 100,000, in 800 messages.

    python benchmarks/turns.py [--chat-template FILE] [--only front|step-loop]

The front process is measured with its helper processes, over HTTP, behind a model that costs almost nothing. The step
loop is measured in this process, as all that a leader does for a request apart from running the model.
"""

import argparse
import inspect
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.request import Request, urlopen

import psutil
import torch
from front import SMALL_MODEL
from msgspec import msgpack
from serving import serving
from transformers import AutoTokenizer

from dist_engine.cache.layout import CacheLayout
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.parallel.layout import ParallelRank
from dist_engine.protocol import NewRequest, Prompt, Sampling, Submit
from dist_engine.replica.collector import tune_gc
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.step import StepResult
from dist_engine.worker.cache_memory import CacheMemory
from dist_engine.worker.input_batch import InputBatch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_MODEL_LEN = 131_072
HISTORY_TOKENS = 100_000
HISTORY_MESSAGES = 800
NEW_TOKENS = 300
NUM_TURNS = 40
TEMPLATE_TOKENS = 5  # around each message
LONG_MODEL = SMALL_MODEL | {"max_position_embeddings": MAX_MODEL_LEN}
# A CPU would take minutes to attend to the whole history. The front process does not know of the window.
WINDOW = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 16}

Messages = list[dict[str, str]]


def conversations() -> Iterator[Messages]:
    """The history, and then that of each turn. The text is source code, as a coding agent's is."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    source = "".join(map(inspect.getsource, (argparse, inspect, statistics, random, psutil, torch.nn.functional)))
    tokens = iter(tokenizer.backend_tokenizer.encode(source).ids)

    def exchange(num_tokens: int) -> Messages:
        length = num_tokens // 2 - TEMPLATE_TOKENS
        return [
            {"role": role, "content": tokenizer.decode([next(tokens) for _ in range(length)])}
            for role in ("assistant", "user")
        ]

    messages = [{"role": "user", "content": "Read this code."}]
    for _ in range(HISTORY_MESSAGES // 2):
        messages += exchange(2 * HISTORY_TOKENS // HISTORY_MESSAGES)
    for _ in range(1 + NUM_TURNS):
        yield messages
        messages = messages + exchange(NEW_TOKENS)


def as_text(messages: Messages) -> str:
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in messages)


BODIES: dict[str, Callable[[Messages], dict[str, Any]]] = {
    "/v1/chat/completions": lambda messages: {"messages": messages, "max_tokens": 1},
    "/v1/responses": lambda messages: {"input": messages, "max_output_tokens": 1},
    "/v1/messages": lambda messages: {"messages": messages, "max_tokens": 1},
    "/v1/completions": lambda messages: {"prompt": as_text(messages), "max_tokens": 1},
}


def front_seconds(pid: int) -> float:
    """The CPU time so far of the front process and its helpers, without the ranks."""
    front = psutil.Process(pid)
    helpers = [child for child in front.children() if "process_pool" in " ".join(child.cmdline())]
    times = [process.cpu_times() for process in (front, *helpers)]
    return sum(spent.user + spent.system for spent in times)


def post(url: str, body: dict[str, Any]) -> dict[str, Any]:
    request = Request(url, json.dumps({"model": MODEL, **body}).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as response:
        return json.load(response)


def measure_front(chat_template: str | None) -> None:
    history, *turns = conversations()
    command = [sys.executable, "-m", "dist_engine", "serve", MODEL, "--device", "cpu", "--load-format", "dummy"]
    command += ["--hf-overrides", json.dumps(LONG_MODEL | WINDOW), "--disable-uvicorn-access-log"]
    if chat_template:
        command += ["--chat-template", chat_template]
    with serving(command) as (url, pid):
        for route, body_of in BODIES.items():
            salt = {"cache_salt": route}  # so that no route finds what another has left
            usage = post(url + route, body_of(history) | salt)["usage"]
            wait_until_idle(pid)
            before = front_seconds(pid)
            for messages in turns:
                post(url + route, body_of(messages) | salt)
            milliseconds = (front_seconds(pid) - before) / NUM_TURNS * 1e3
            num_tokens = usage.get("prompt_tokens") or usage["input_tokens"]
            print(f"front, {route}: {milliseconds:.1f} ms a turn, after {num_tokens:,} tokens")


def wait_until_idle(pid: int) -> None:
    """Wait for helpers that are still starting."""
    while True:
        before = front_seconds(pid)
        time.sleep(1)
        if front_seconds(pid) - before < 0.02:
            return


def measure_step_loop() -> None:
    config = resolve(Settings.of({"model": MODEL, "load_format": "dummy", "hf_overrides": LONG_MODEL}), "cpu")
    layout = CacheLayout.of(config)
    num_slabs = 2 * layout.tokens.blocks_for(MAX_MODEL_LEN)
    device = torch.device("cpu")
    memory = CacheMemory(config, ParallelRank.of(config, 0))
    memory.allocate(num_slabs, device)
    inputs = InputBatch(config, memory, device)
    scheduler = Scheduler(layout, num_slabs, config.max_num_seqs, token_budget=8192)
    tune_gc()  # as a rank does
    torch.set_num_threads(1)  # or the time would include spinning for other threads

    def serve(message: bytes) -> None:
        (request,) = msgpack.decode(message, type=Submit).requests
        scheduler.add(request)
        while scheduler.has_requests:
            step = scheduler.schedule()
            msgpack.encode(step)  # for the followers
            inputs.update(step)
            scheduler.finish(StepResult([[0]] * len(step.sampled)))

    def converse(seed: int) -> list[float]:
        """The seconds of a new history, and then of each turn."""
        tokens = random.Random(seed).choices(range(config.model.vocab_size), k=MAX_MODEL_LEN)
        seconds = []
        for turn in range(1 + NUM_TURNS):
            prompt = Prompt.of(tokens[: HISTORY_TOKENS + turn * NEW_TOKENS])
            message = msgpack.encode(Submit([NewRequest(turn, prompt, Sampling(max_tokens=1))]))
            started = time.thread_time()
            serve(message)
            seconds.append(time.thread_time() - started)
        return seconds

    converse(seed=0)  # so that the heap has grown, as that of a rank which has been serving
    history, *turns = converse(seed=1)
    print(f"step loop: {statistics.median(turns) * 1e3:.2f} ms a turn, and {history * 1e3:.1f} for the history")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat-template", help="a file to use in place of the model's template")
    parser.add_argument("--only", choices=("front", "step-loop"))
    arguments = parser.parse_args()
    if arguments.only != "step-loop":
        measure_front(arguments.chat_template)
    if arguments.only != "front":
        measure_step_loop()


if __name__ == "__main__":
    main()
