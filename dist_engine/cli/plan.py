"""dist-engine plan"""

import math
import shlex
from argparse import Namespace
from dataclasses import asdict

from dist_engine.cli.flags import Parser, add_model, add_options, build, given_values
from dist_engine.cli.printing import print_json, print_table
from dist_engine.config.engine import resolve
from dist_engine.config.options import flag
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

_SETTINGS = (
    *("revision", "download_dir", "hf_overrides", "dtype", "quantization", "max_model_len", "disable_sliding_window"),
    *("block_size", "kv_cache_dtype", "gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens"),
)
_GIB = 2**30


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL --gpus N --gpu-memory GIB [flags]"
    add_model(parser)
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="How many GPUs to use.")
    parser.add_argument("--gpu-memory", type=float, required=True, metavar="GIB", help="Memory of each, in GiB.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    add_options(parser, [Settings], only=_SETTINGS)


def run(arguments: Namespace) -> int:
    if not (1 <= arguments.gpus <= 65536 and 0 < arguments.gpu_memory < math.inf):
        raise Refusal("--gpus must be from 1 to 65536, and --gpu-memory above 0.")
    values = given_values(arguments)
    config = resolve(build(Settings, values), "cuda")
    from dist_engine.preflight.plan import plan_layouts, recommend

    plans = plan_layouts(config, arguments.gpus, arguments.gpu_memory * _GIB)
    if (advice := recommend(plans)) is None:
        longest = max(plan.kv_cache_tokens for plan in plans)
        raise Refusal(
            f"No layout on {arguments.gpus} GPUs of {arguments.gpu_memory:g} GiB holds the weights, at least "
            f"{min(plan.weight_bytes for plan in plans) / _GIB:.1f} GiB on each, and a request of "
            f"{config.max_model_len:,} tokens.",
            "Use more GPUs" + (f", or --max-model-len {longest} or less." if longest else "."),
        )
    (best, reason), fitting = advice, [plan for plan in plans if plan.fits]
    given = [_spelled(name, values[name]) for name in _SETTINGS if name in values]
    command = " ".join(filter(None, ["dist-engine serve", shlex.quote(values["model"]), best.flags, *given]))
    if arguments.json:
        print_json({"layouts": list(map(asdict, fitting)), "recommended": best, "command": command, "reason": reason})
        return 0
    header = ["Layout", "Weights, GiB/GPU", "KV cache, GiB/GPU", "Tokens/replica", "Tokens in all", "Sent, KiB/token"]
    rows = [
        [
            f"-tp {plan.tp} -dcp {plan.dcp} -dp {plan.dp}" + " experts shared" * plan.expert_parallel,
            *(f"{size / _GIB:.1f}" for size in (plan.weight_bytes, plan.kv_cache_bytes)),
            *(f"{count:,}" for count in (plan.kv_cache_tokens, plan.total_tokens)),
            f"{plan.sent_bytes_per_token / 1024:,.0f}",
        ]
        for plan in fitting
    ]
    print_table(header, rows, numbers=True)
    print(f"\nRecommended:\n\n  {command}\n\n{reason}")
    return 0


def _spelled(name: str, value: str | bool) -> str:
    return flag(name) * value if isinstance(value, bool) else f"{flag(name)} {shlex.quote(value)}"
