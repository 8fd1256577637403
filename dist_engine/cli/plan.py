"""dist-engine plan"""

import math
import shlex
from argparse import Namespace
from dataclasses import asdict

from dist_engine.cli.flags import Parser, add_model, add_options, given_values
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
    config = resolve(Settings.of(values), "cuda")
    from dist_engine.preflight.plan import estimate_layouts, recommend

    layouts = estimate_layouts(config, arguments.gpus, arguments.gpu_memory * _GIB)
    if (advice := recommend(layouts)) is None:
        longest = max(each.max_model_len for each in layouts)
        raise Refusal(
            f"No layout on {arguments.gpus} GPUs of {arguments.gpu_memory:g} GiB holds the weights, at least "
            f"{min(each.weight_bytes for each in layouts) / _GIB:.1f} GiB on each, and a request of "
            f"{config.max_model_len:,} tokens.",
            "Use more GPUs" + (f", or --max-model-len {longest} or less." if longest else "."),
        )
    (best, reason), fitting = advice, [each for each in layouts if each.fits]
    given = [_spelled(name, values[name]) for name in _SETTINGS if name in values]
    command = " ".join(filter(None, ["dist-engine serve", shlex.quote(values["model"]), best.flags, *given]))
    if arguments.json:
        print_json({"layouts": list(map(asdict, fitting)), "recommended": best, "command": command, "reason": reason})
        return 0
    header = ["Layout", "Weights, GiB/GPU", "KV cache, GiB/GPU", "Tokens/replica", "Tokens in all", "Sent, KiB/token"]
    rows = [
        [
            f"-tp {each.tp} -dcp {each.dcp} -dp {each.dp}" + " expert parallel" * each.expert_parallel,
            *(f"{size / _GIB:.1f}" for size in (each.weight_bytes, each.kv_cache_bytes)),
            *(f"{count:,}" for count in (each.kv_cache_tokens, each.total_tokens)),
            f"{each.sent_bytes_per_token / 1024:,.0f}",
        ]
        for each in fitting
    ]
    print_table(header, rows, numbers=True)
    print(f"\nRecommended:\n\n  {command}\n\n{reason}")
    if config.fits_context_to_memory:
        print(f"Its longest request has {best.max_model_len:,} tokens.")
    if len(best.kv_cache_groups) > 1 or best.kv_cache_groups[0].window:
        print(f"Full of its longest requests, a replica holds {', and '.join(map(str, best.kv_cache_groups))}.")
    return 0


def _spelled(name: str, value: str | bool) -> str:
    return flag(name) * value if isinstance(value, bool) else f"{flag(name)} {shlex.quote(value)}"
