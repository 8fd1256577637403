"""`dist-engine plan`: lists the layouts that fit some GPUs, and recommends one."""

import math
import shlex
from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dist_engine.cli.flags import FlagParser, add_model, add_options, given_values
from dist_engine.cli.printing import print_json, print_table
from dist_engine.config.engine import EngineConfig, resolve
from dist_engine.config.hosts import SECRET
from dist_engine.config.options import flag
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

if TYPE_CHECKING:
    from dist_engine.preflight.plan import Estimate

# Those that decide what fits.
_SETTINGS = (
    "revision",
    "download_dir",
    "hf_overrides",
    "dtype",
    "quantization",
    "max_model_len",
    "disable_sliding_window",
    "block_size",
    "kv_cache_dtype",
    "gpu_memory_utilization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "speculative_config",
    "spec_method",
    "spec_model",
    "spec_tokens",
)
_GIB = 2**30
_USUAL_NODE = 8  # GPUs


def add_flags(parser: FlagParser) -> None:
    parser.usage = "%(prog)s MODEL --gpus N --gpu-memory GIB [flags]"
    add_model(parser)
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="How many GPUs to use.")
    parser.add_argument("--gpu-memory", type=float, required=True, metavar="GIB", help="Memory of each, in GiB.")
    parser.add_argument("--gpus-per-node", type=int, metavar="N", help="GPUs in each host. Default: all are in one.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    add_options(parser, [Settings], only=_SETTINGS)


def run(arguments: Namespace) -> int:
    gpus = arguments.gpus
    per_node = _gpus_per_node(arguments)
    nodes = gpus // per_node
    values = given_values(arguments)
    config = resolve(Settings.of(values), "cuda")
    from dist_engine.preflight.plan import advise_store, estimate_layouts, failover_warning, recommend

    layouts = estimate_layouts(config, gpus, arguments.gpu_memory * _GIB)
    recommendation = recommend(layouts, per_node)
    if recommendation is None:
        raise _nothing_fits(arguments, config, layouts)
    best = recommendation.layout
    fitting = [layout for layout in layouts if layout.fits]
    command = _serve_command(values, best, nodes)
    warning = failover_warning(best, layouts, per_node)
    store = advise_store(config, best)
    if arguments.json:
        print_json(
            {
                "layouts": [asdict(layout) for layout in fitting],
                "recommended": best,
                "command": command,
                "reason": recommendation.reason,
                "warning": warning,
                "store": store,
            }
        )
        return 0

    _print_layouts(fitting)
    print(f"\nRecommended:\n\n  {command}\n")
    if nodes > 1:
        print(f"On each other node, add --headless and its --node-rank. Give all nodes the same {SECRET}.")
    elif arguments.gpus_per_node is None and gpus > _USUAL_NODE:
        print(f"This takes all {gpus} GPUs to be in one node. If they are not, give --gpus-per-node.")
    print(recommendation.reason)
    _print_details(config, best)
    print(
        f"For long conversations, add --kv-offloading-size {store.gib}, or as much of that as the hosts can spare. "
        f"It keeps {store.tokens:,} tokens in host memory."
    )
    if warning:
        print(warning)
    return 0


def _gpus_per_node(arguments: Namespace) -> int:
    """Check the flags that describe the GPUs, and return how many each node has."""
    gpus = arguments.gpus
    given = arguments.gpus_per_node
    if not (1 <= gpus <= 65536 and 0 < arguments.gpu_memory < math.inf):
        raise Refusal("--gpus must be from 1 to 65536, and --gpu-memory above 0.")
    per_node = gpus if given is None else min(given, gpus)
    if per_node < 1 or gpus % per_node:
        raise Refusal(f"--gpus-per-node {given} does not divide --gpus {gpus} into whole nodes.")
    return per_node


def _nothing_fits(arguments: Namespace, config: EngineConfig, layouts: list["Estimate"]) -> Refusal:
    lightest = min(layout.weight_bytes for layout in layouts)
    longest = max(layout.max_model_len for layout in layouts)
    return Refusal(
        f"No layout on {arguments.gpus} GPUs of {arguments.gpu_memory:g} GiB holds the weights, at least "
        f"{lightest / _GIB:.1f} GiB on each, and a request of {config.max_model_len:,} tokens.",
        f"Use more GPUs, or --max-model-len {longest} or less." if longest else "Use more GPUs.",
    )


def _serve_command(values: dict[str, Any], layout: "Estimate", nodes: int) -> str:
    """The command that serves a layout, with the settings that `plan` was given."""
    words = ["dist-engine serve", shlex.quote(values["model"])]
    if layout.flags:
        words.append(layout.flags)
    for name in _SETTINGS:
        value = values.get(name)
        if value is True:
            words.append(flag(name))
        elif isinstance(value, str):
            words.append(f"{flag(name)} {shlex.quote(value)}")
    if nodes > 1:
        words.append(f"--nnodes {nodes} --master-addr FIRST_NODE")
    return " ".join(words)


def _print_layouts(layouts: list["Estimate"]) -> None:
    header = ["Layout", "Weights, GiB/GPU", "KV cache, GiB/GPU", "Tokens/replica", "Tokens in all", "Sent, KiB/token"]
    print_table(header, [_row(layout) for layout in layouts], numbers=True)


def _row(layout: "Estimate") -> list[str]:
    flags = f"-tp {layout.tp} -dcp {layout.dcp} -pp {layout.pp} -dp {layout.dp}"
    if layout.expert_parallel:
        flags += " -ep"
    return [
        flags,
        f"{layout.weight_bytes / _GIB:.1f}",
        f"{layout.kv_cache_bytes / _GIB:.1f}",
        f"{layout.kv_cache_tokens:,}",
        f"{layout.total_tokens:,}",
        f"{layout.sent_bytes_per_token / 1024:,.0f}",
    ]


def _print_details(config: EngineConfig, best: "Estimate") -> None:
    """What the table does not show about the recommended layout."""
    if config.fits_context_to_memory:
        print(f"Its longest request has {best.max_model_len:,} tokens.")
    if len(best.kv_cache_groups) > 1 or best.kv_cache_groups[0].window:
        print(f"Full of its longest requests, a replica holds {', and '.join(map(str, best.kv_cache_groups))}.")
    if best.drafter_bytes:
        print(f"The drafter takes {best.drafter_bytes / _GIB:.2f} GiB of a GPU's weights, and shares the KV cache.")
