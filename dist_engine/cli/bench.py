"""`dist-engine bench`: measures an OpenAI-compatible server."""

import math
import os
import sys
from argparse import BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

import msgspec

from dist_engine.cli.flags import FlagParser
from dist_engine.cli.printing import print_json, print_table
from dist_engine.config.options import flag
from dist_engine.errors import Refusal, quote

_TIMES = {"ttft_ms": "To the first token", "itl_ms": "Between tokens", "e2e_ms": "Whole request"}
_RANDOM_FLAGS = ("input_len", "output_len")
_TRACE_FLAGS = ("num_conversations", "max_context", "think_time_scale", "max_think_time")
_POSITIVE_FLAGS = (*_RANDOM_FLAGS, "num_prompts", "max_concurrency", "request_rate", "num_conversations", "max_context")


def add_flags(parser: FlagParser) -> None:
    parser.usage = "%(prog)s [URL] [flags]"
    add = parser.add_argument
    add("target", nargs="?", metavar="URL", help="The same as --base-url.")
    add("--base-url", "--url", default="http://127.0.0.1:8000", metavar="URL", help="Default: %(default)s.")
    add("--endpoint", default="/v1/completions", choices=["/v1/completions", "/v1/chat/completions"])
    add("--model", help="Default: the first that the server lists.")
    add("--api-key", metavar="KEY", help="Default: $OPENAI_API_KEY.")
    add("--num-prompts", type=int, metavar="N", help="Requests to send. Default: 100, or all of a trace.")
    add("--input-len", "--random-input-len", type=int, metavar="N", help="Words in a prompt. Default: 256.")
    add("--output-len", "--random-output-len", type=int, metavar="N", help="Tokens. Default: 128.")
    add(
        "--max-concurrency",
        "--concurrency",
        type=int,
        metavar="N",
        help="Most requests, or conversations of a trace, at a time. Default: all.",
    )
    add(
        "--request-rate",
        "--rate",
        type=float,
        default=math.inf,
        metavar="N",
        help="Poisson arrivals each second, of requests or of a trace's conversations.",
    )
    add("--ignore-eos", action=BooleanOptionalAction, default=True, help="Ask for replies of full length. Default: on.")
    add("--seed", type=int, help="For the same prompts as in an earlier run. Default: new ones.")
    add("--json", action="store_true", help="Print JSON in place of the table.")
    add("--output-json", metavar="FILE", help="Also write the JSON here.")

    add = parser.add_argument_group("Replaying a trace").add_argument
    add("--trace", metavar="PATH", help="Replay the conversations in a JSON file, a folder or a tar archive.")
    add("--num-conversations", type=int, metavar="N", help="The trace repeats if it has fewer. Default: all.")
    add(
        "--max-context",
        type=int,
        metavar="N",
        help="Shrink each longer conversation to this many tokens. Default and most: the server's context.",
    )
    add("--think-time-scale", type=float, metavar="X", help="Multiplies each pause. 0 for none. Default: 1.")
    add("--max-think-time", type=float, metavar="SECONDS", help="Cuts each pause, before it is scaled. Default: 60.")


def run(arguments: Namespace) -> int:
    _check_flags(arguments)
    result = _measure(arguments)
    if arguments.json:
        print_json(result)
    else:
        _print(result)
    if arguments.output_json:
        try:
            Path(arguments.output_json).write_bytes(msgspec.json.encode(result) + b"\n")
        except OSError as error:
            raise Refusal(f"--output-json cannot be written. {quote(error)}") from None
    if result["failed"]:
        print(f"{result['failed']} requests failed. The first: {result['first_error']}", file=sys.stderr)
        return 1
    return 0


def _check_flags(arguments: Namespace) -> None:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    for name, value in given.items():
        if name in _POSITIVE_FLAGS and not value > 0:  # negated, so that NaN is refused too
            raise Refusal(f"{flag(name)} must be above 0.")
        if name in _RANDOM_FLAGS and "trace" in given:
            raise Refusal(f"{flag(name)} does not go with --trace, which has its own lengths.", "See --max-context.")
        if name in _TRACE_FLAGS and "trace" not in given:
            raise Refusal(f"{flag(name)} needs --trace.")
    if given.get("trace") == "":  # as from an unset variable. It would mean the current folder.
        raise Refusal("--trace is empty. Give a file, a folder or a tar archive.")
    if not 0 <= given.get("think_time_scale", 0) < math.inf:
        raise Refusal("--think-time-scale must be finite, and 0 or above.")
    if not given.get("max_think_time", 0) >= 0:
        raise Refusal("--max-think-time must be 0 or above.")


def _measure(arguments: Namespace) -> dict[str, Any]:
    from dist_engine.cli.bench_client import BenchTarget
    from dist_engine.cli.bench_random import RandomWorkload, measure
    from dist_engine.cli.bench_replay import TraceWorkload, replay

    url = arguments.base_url if arguments.target in (None, "serve") else arguments.target  # as in `vllm bench serve`
    target = BenchTarget(
        url=url.rstrip("/").removesuffix("/v1"),
        key=arguments.api_key or os.environ.get("OPENAI_API_KEY"),
        endpoint=arguments.endpoint,
        model=arguments.model,
        ignore_eos=arguments.ignore_eos,
    )
    if arguments.trace is None:
        random_workload = RandomWorkload(
            num_prompts=arguments.num_prompts or 100,
            input_len=arguments.input_len or 256,
            output_len=arguments.output_len or 128,
            max_concurrency=arguments.max_concurrency,
            request_rate=arguments.request_rate,
            seed=arguments.seed,
        )
        return measure(target, random_workload)
    trace_workload = TraceWorkload(
        trace=Path(arguments.trace).expanduser(),
        think_time_scale=1.0 if arguments.think_time_scale is None else arguments.think_time_scale,
        max_think_time=60.0 if arguments.max_think_time is None else arguments.max_think_time,
        num_conversations=arguments.num_conversations,
        num_prompts=arguments.num_prompts,
        max_context=arguments.max_context,
        max_concurrency=arguments.max_concurrency,
        request_rate=arguments.request_rate,
        seed=arguments.seed,
    )
    return replay(target, trace_workload)


def _print(result: dict[str, Any]) -> None:
    num_prompts = result["completed"] + result["failed"]
    print(f"{result['completed']} of {num_prompts} requests in {result['seconds']:.2f} s")
    rates = [f"{rate:,.1f} {name.replace('_', ' ')}/s" for name, rate in result["per_second"].items()]
    print(", ".join(rates))
    if result.get("reusable_rate") is not None:
        print(_cache_hits(result))
    print()
    rows = []
    for name, title in _TIMES.items():
        if result[name]:
            rows.append([title, *(f"{milliseconds:,.1f}" for milliseconds in result[name].values())])
    print_table(["Milliseconds", "mean", "p50", "p90", "p99"], rows, numbers=True)


def _cache_hits(result: dict[str, Any]) -> str:
    reusable = f"The trace allows {result['reusable_rate']:.1%}."
    if result["cached_tokens"] is None:
        return f"Cache hits: not reported (vLLM needs --enable-prompt-tokens-details). {reusable}"
    return f"Cache hits: {result['cache_hit_rate']:.1%} of {result['input_tokens']:,} input tokens. {reusable}"
