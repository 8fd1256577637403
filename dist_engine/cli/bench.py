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


def add_flags(parser: FlagParser) -> None:
    parser.usage = "%(prog)s [URL] [flags]"
    add = parser.add_argument
    add("target", nargs="?", metavar="URL", help="The same as --base-url.")
    add("--base-url", "--url", default="http://127.0.0.1:8000", metavar="URL", help="Default: %(default)s.")
    add("--endpoint", default="/v1/completions", choices=["/v1/completions", "/v1/chat/completions"])
    add("--model", help="Default: the first that the server lists.")
    add("--api-key", metavar="KEY", help="Default: $OPENAI_API_KEY.")
    add("--num-prompts", type=int, default=100, metavar="N", help="Requests to send. Default: %(default)s.")
    add(
        "--input-len", "--random-input-len", type=int, default=256, metavar="N", help="Words in a prompt. Default: 256."
    )
    add("--output-len", "--random-output-len", type=int, default=128, metavar="N", help="Tokens. Default: 128.")
    add("--max-concurrency", "--concurrency", type=int, metavar="N", help="Most requests at a time. Default: all.")
    add("--request-rate", "--rate", type=float, default=math.inf, metavar="N", help="Poisson arrivals each second.")
    add("--ignore-eos", action=BooleanOptionalAction, default=True, help="Ask for replies of full length. Default: on.")
    add("--seed", type=int, help="For the same prompts as in an earlier run. Default: new ones.")
    add("--json", action="store_true", help="Print JSON in place of the table.")
    add("--output-json", metavar="FILE", help="Also write the JSON here.")


def run(arguments: Namespace) -> int:
    for name in ("num_prompts", "input_len", "output_len", "max_concurrency", "request_rate"):
        value = getattr(arguments, name)
        if value is not None and not value > 0:  # negated, so that NaN is refused too
            raise Refusal(f"{flag(name)} must be above 0.")
    from dist_engine.cli.bench_client import BenchWorkload, measure

    url = arguments.base_url if arguments.target in (None, "serve") else arguments.target  # as in `vllm bench serve`
    workload = BenchWorkload(
        url=url.rstrip("/").removesuffix("/v1"),
        key=arguments.api_key or os.environ.get("OPENAI_API_KEY"),
        endpoint=arguments.endpoint,
        model=arguments.model,
        num_prompts=arguments.num_prompts,
        input_len=arguments.input_len,
        output_len=arguments.output_len,
        max_concurrency=arguments.max_concurrency,
        request_rate=arguments.request_rate,
        ignore_eos=arguments.ignore_eos,
        seed=arguments.seed,
    )
    result = measure(workload)
    if arguments.json:
        print_json(result)
    else:
        _print(result, workload.num_prompts)
    if arguments.output_json:
        try:
            Path(arguments.output_json).write_bytes(msgspec.json.encode(result) + b"\n")
        except OSError as error:
            raise Refusal(f"--output-json cannot be written. {quote(error)}") from None
    if result["failed"]:
        print(f"{result['failed']} requests failed. The first: {result['first_error']}", file=sys.stderr)
        return 1
    return 0


def _print(result: dict[str, Any], num_prompts: int) -> None:
    print(f"{result['completed']} of {num_prompts} requests in {result['seconds']:.2f} s")
    rates = [f"{rate:,.1f} {name.replace('_', ' ')}/s" for name, rate in result["per_second"].items()]
    print(", ".join(rates) + "\n")
    rows = []
    for name, title in _TIMES.items():
        if result[name]:
            rows.append([title, *(f"{milliseconds:,.1f}" for milliseconds in result[name].values())])
    print_table(["Milliseconds", "mean", "p50", "p90", "p99"], rows, numbers=True)
