"""dist-engine plan"""

import math
import shlex
from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from dist_engine.cli.flags import Parser, add_model, add_options, given_values
from dist_engine.cli.printing import print_json, print_table
from dist_engine.config.engine import resolve
from dist_engine.config.hosts import SECRET
from dist_engine.config.options import flag
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

if TYPE_CHECKING:
    from dist_engine.preflight.plan import Estimate

_SETTINGS = (
    *("revision", "download_dir", "hf_overrides", "dtype", "quantization", "max_model_len", "disable_sliding_window"),
    *("block_size", "kv_cache_dtype", "gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens"),
    *("speculative_config", "spec_method", "spec_model", "spec_tokens"),
)
_GIB = 2**30
_USUAL_NODE = 8  # GPUs


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL --gpus N --gpu-memory GIB [flags]"
    add_model(parser)
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="How many GPUs to use.")
    parser.add_argument("--gpu-memory", type=float, required=True, metavar="GIB", help="Memory of each, in GiB.")
    parser.add_argument("--gpus-per-node", type=int, metavar="N", help="GPUs in each host. Default: all are in one.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    add_options(parser, [Settings], only=_SETTINGS)


def run(arguments: Namespace) -> int:
    gpus, per_node = arguments.gpus, _gpus_per_node(arguments)
    values = given_values(arguments)
    config = resolve(Settings.of(values), "cuda")
    from dist_engine.preflight.plan import estimate_layouts, lost_failover, recommend

    layouts = estimate_layouts(config, gpus, arguments.gpu_memory * _GIB)
    if (advice := recommend(layouts, per_node)) is None:
        longest = max(each.max_model_len for each in layouts)
        raise Refusal(
            f"No layout on {gpus} GPUs of {arguments.gpu_memory:g} GiB holds the weights, at least "
            f"{min(each.weight_bytes for each in layouts) / _GIB:.1f} GiB on each, and a request of "
            f"{config.max_model_len:,} tokens.",
            "Use more GPUs" + (f", or --max-model-len {longest} or less." if longest else "."),
        )
    (best, reason), fitting, nodes = advice, [each for each in layouts if each.fits], gpus // per_node
    given = [_spelled(name, values[name]) for name in _SETTINGS if name in values]
    hosts = f"--nnodes {nodes} --master-addr FIRST_NODE" * (nodes > 1)
    command = " ".join(filter(None, ["dist-engine serve", shlex.quote(values["model"]), best.flags, *given, hosts]))
    warning = lost_failover(best, layouts, per_node)
    if arguments.json:
        advised = {"recommended": best, "command": command, "reason": reason, "warning": warning}
        print_json({"layouts": list(map(asdict, fitting))} | advised)
        return 0
    _print_layouts(fitting)
    print(f"\nRecommended:\n\n  {command}\n")
    if nodes > 1:
        print(f"On each other node, add --headless and its --node-rank. Give all nodes the same {SECRET}.")
    elif arguments.gpus_per_node is None and gpus > _USUAL_NODE:
        print(f"This takes all {gpus} GPUs to be in one node. If they are not, give --gpus-per-node.")
    print(reason)
    if config.fits_context_to_memory:
        print(f"Its longest request has {best.max_model_len:,} tokens.")
    if len(best.kv_cache_groups) > 1 or best.kv_cache_groups[0].window:
        print(f"Full of its longest requests, a replica holds {', and '.join(map(str, best.kv_cache_groups))}.")
    if best.drafter_bytes:
        print(f"The drafter takes {best.drafter_bytes / _GIB:.2f} GiB of a GPU's weights, and shares the KV cache.")
    if warning:
        print(warning)
    return 0


def _gpus_per_node(arguments: Namespace) -> int:
    gpus, given = arguments.gpus, arguments.gpus_per_node
    if not (1 <= gpus <= 65536 and 0 < arguments.gpu_memory < math.inf):
        raise Refusal("--gpus must be from 1 to 65536, and --gpu-memory above 0.")
    per_node = gpus if given is None else min(given, gpus)
    if per_node < 1 or gpus % per_node:
        raise Refusal(f"--gpus-per-node {given} does not divide --gpus {gpus} into whole nodes.")
    return per_node


def _print_layouts(layouts: list["Estimate"]) -> None:
    header = ["Layout", "Weights, GiB/GPU", "KV cache, GiB/GPU", "Tokens/replica", "Tokens in all", "Sent, KiB/token"]
    rows = [
        [
            f"-tp {each.tp} -dcp {each.dcp} -pp {each.pp} -dp {each.dp}" + " -ep" * each.expert_parallel,
            *(f"{size / _GIB:.1f}" for size in (each.weight_bytes, each.kv_cache_bytes)),
            *(f"{count:,}" for count in (each.kv_cache_tokens, each.total_tokens)),
            f"{each.sent_bytes_per_token / 1024:,.0f}",
        ]
        for each in layouts
    ]
    print_table(header, rows, numbers=True)


def _spelled(name: str, value: str | bool) -> str:
    return flag(name) * value if isinstance(value, bool) else f"{flag(name)} {shlex.quote(value)}"
