"""`dist-engine plan`: recommends a layout for some GPUs, and lists all that fit."""

import math
import shlex
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from dist_engine.cli.flags import FlagParser, add_serve_flags, given_values, typed_values
from dist_engine.cli.printing import print_json, print_table
from dist_engine.config.engine import EngineConfig, resolve
from dist_engine.config.hosts import SECRET
from dist_engine.config.options import flag
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

if TYPE_CHECKING:
    from dist_engine.preflight.plan import Estimate
    from dist_engine.preflight.speed import Hardware, Workload

_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_LAYOUT = (*_SIZES, "decode_context_parallel_size", "enable_expert_parallel", "expert_parallel_size")
_SECRETS = ("api_key", "hf_token")
# By flag: its default, which is an H100 SXM's, its unit and its meaning.
_SPEEDS = {
    "gpu_bandwidth": (3080, "GB/S", "How fast a GPU reads its memory."),
    "gpu_tflops": (650, "TFLOPS", "How fast it multiplies in 16 bits, over a whole prompt."),
    "link_bandwidth": (350, "GB/S", "How fast it sends to the GPUs of its node."),
    "network_bandwidth": (45, "GB/S", "How fast it sends to other nodes."),
}
_INPUT_LEN = 4096
_OUTPUT_LEN = 512
_MAX_LISTED = 15
_GIB = 2**30
_USUAL_NODE = 8  # GPUs


def add_flags(parser: FlagParser) -> None:
    parser.usage = "%(prog)s MODEL --gpus N --gpu-memory GIB [flags] [the flags of serve]"
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="How many GPUs to use.")
    parser.add_argument("--gpu-memory", type=float, required=True, metavar="GIB", help="Memory of each, in GiB.")
    parser.add_argument(
        "--gpus-per-node",
        type=int,
        metavar="N",
        help="GPUs in each host. Default: an equal share for each of --nnodes.",
    )
    for name, (default, unit, meaning) in _SPEEDS.items():
        parser.add_argument(
            flag(name), type=float, default=default, metavar=unit, help=f"{meaning} Default: {default}."
        )
    for name, part, default in (("--input-len", "prompt", _INPUT_LEN), ("--output-len", "reply", _OUTPUT_LEN)):
        meaning = f"The tokens of a typical {part}. Default: {default}, or less in a short context."
        parser.add_argument(name, type=int, metavar="N", help=meaning)
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    add_serve_flags(parser)


def run(arguments: Namespace) -> int:
    values = given_values(arguments)
    settings = Settings.of(values)
    fixed = {name: getattr(settings, name) for name in _LAYOUT if name in values}
    hardware = _hardware(arguments, settings)
    config = resolve(_filling_all_gpus(settings, fixed, hardware.gpus), "cuda")
    workload = _workload(arguments, config.max_model_len)
    from dist_engine.preflight.advice import advise_store, recommend, single_points_of_failure
    from dist_engine.preflight.plan import Planner

    layouts = Planner(config, hardware, workload, fixed).estimates()
    recommendation = recommend(layouts)
    if recommendation is None:
        raise _nothing_fits(arguments, config, layouts, fixed)
    best = recommendation.layout
    fitting = [layout for layout in layouts if layout.fits]
    nodes = hardware.gpus // hardware.gpus_per_node
    needs_host_flags = nodes > settings.nnodes and settings.distributed_executor_backend != "ray"
    command = " ".join(_serve_words(arguments, values["model"], best, nodes if needs_host_flags else 1))
    failure_points = single_points_of_failure(best, layouts, hardware)
    store = None if config.store else advise_store(config, best)
    if arguments.json:
        print_json(
            {
                "recommended": best,
                "command": command,
                "reason": recommendation.reason,
                "workload": workload._asdict(),
                "single_points_of_failure": failure_points,
                "store": store,
                "host_table_bytes": config.model.host_table_bytes,
                "layouts": [asdict(layout) for layout in fitting],
            }
        )
        return 0

    print(f"Recommended:\n\n  {command}\n")
    if needs_host_flags:
        print(f"On each other node, add --headless and its --node-rank. Give all nodes the same {SECRET}.")
    elif nodes == 1 and arguments.gpus_per_node is None and hardware.gpus > _USUAL_NODE:
        print(f"This takes all {hardware.gpus} GPUs to be in one node. If they are not, give --gpus-per-node.")
    print(*_details(config, best, workload), recommendation.reason, sep="\n")
    if store:
        print(
            f"For long conversations, add --kv-offloading-size {store.gib}, or as much of that as the hosts can spare. "
            f"It keeps {store.tokens:,} tokens in host memory."
        )
    print("\nSingle points of failure:", *(f"- {point}" for point in failure_points), "", sep="\n")
    _print_layouts(fitting, best)
    return 0


def _hardware(arguments: Namespace, settings: Settings) -> "Hardware":
    gpus = arguments.gpus
    if not (1 <= gpus <= 65536 and 0 < arguments.gpu_memory < math.inf):
        raise Refusal("--gpus must be from 1 to 65536, and --gpu-memory above 0.")
    for name in _SPEEDS:
        if not 0 < getattr(arguments, name) < math.inf:
            raise Refusal(f"{flag(name)} must be above 0.")
    given = arguments.gpus_per_node
    per_node = gpus // settings.nnodes if given is None else min(given, gpus)
    if given is not None and (per_node < 1 or gpus % per_node):
        raise Refusal(f"--gpus-per-node {given} does not divide --gpus {gpus} into whole nodes.")
    if settings.nnodes > 1 and settings.nnodes * per_node != gpus:
        raise Refusal(f"{settings.spelled('nnodes')} nodes of {per_node} GPUs do not make --gpus {gpus}.")
    from dist_engine.preflight.speed import Hardware

    return Hardware(
        gpus=gpus,
        gpus_per_node=per_node,
        gpu_bytes=arguments.gpu_memory * _GIB,
        memory_bandwidth=arguments.gpu_bandwidth * 1e9,
        flops=arguments.gpu_tflops * 1e12,
        link_bandwidth=arguments.link_bandwidth * 1e9,
        network_bandwidth=arguments.network_bandwidth * 1e9,
    )


def _filling_all_gpus(settings: Settings, fixed: dict[str, Any], gpus: int) -> Settings:
    """Return the settings with some layout on all the GPUs, so that `resolve` can check the rest as `serve` would."""
    tp = fixed.get("tensor_parallel_size", settings.decode_context_parallel_size)
    replica_size = tp * settings.pipeline_parallel_size
    given_ranks = replica_size * settings.data_parallel_size
    is_complete = all(name in fixed for name in _SIZES)
    if gpus % given_ranks or (is_complete and given_ranks != gpus):
        raise Refusal(f"No layout with {_spelled(settings, fixed)} uses all of --gpus {gpus}.")
    return replace(settings, tensor_parallel_size=tp, data_parallel_size=gpus // replica_size)


def _spelled(settings: Settings, fixed: dict[str, Any]) -> str:
    return " ".join(settings.spelled(name) for name in fixed if name != "enable_expert_parallel")


def _workload(arguments: Namespace, max_model_len: int) -> "Workload":
    from dist_engine.preflight.speed import Workload

    output_len = arguments.output_len
    if output_len is None:
        output_len = max(min(_OUTPUT_LEN, max_model_len // 8, max_model_len - (arguments.input_len or 0)), 1)
    input_len = arguments.input_len
    if input_len is None:
        input_len = max(min(_INPUT_LEN, max_model_len - output_len), 1)
    if min(input_len, output_len) < 1 or input_len + output_len > max_model_len:
        raise Refusal(f"--input-len and --output-len must each be 1 or more, and together at most {max_model_len:,}.")
    return Workload(input_len, output_len)


def _nothing_fits(
    arguments: Namespace, config: EngineConfig, layouts: list["Estimate"], fixed: dict[str, Any]
) -> Refusal:
    if not layouts:
        return Refusal(
            f"No layout of this model with {_spelled(config.settings, fixed)} uses all of --gpus {arguments.gpus}."
        )
    lightest = min(layout.weight_bytes for layout in layouts)
    longest = max(layout.max_model_len for layout in layouts)
    remedy = "Use more GPUs, or drop the flags that fix the layout" if fixed else "Use more GPUs"
    return Refusal(
        f"No layout on {arguments.gpus} GPUs of {arguments.gpu_memory:g} GiB holds the weights, at least "
        f"{lightest / _GIB:.1f} GiB on each, and a request of {config.max_model_len:,} tokens.",
        f"{remedy}, or --max-model-len {longest} or less." if longest else f"{remedy}.",
    )


def _serve_words(arguments: Namespace, model: str, layout: "Estimate", nodes: int) -> Iterator[str]:
    """Yield the command that serves a layout, with the flags that `plan` was given. It repeats no secret."""
    yield f"dist-engine serve {shlex.quote(model)}"
    if arguments.config:
        yield f"--config {shlex.quote(arguments.config)}"
    if layout.flags:
        yield layout.flags
    for name, value in typed_values(arguments).items():
        if name in ("model", *_LAYOUT):
            continue
        if isinstance(value, bool):
            yield flag(name if value or name == "hf_token" else f"no_{name}")
        elif name in _SECRETS:
            yield f"{flag(name)} {name.upper()}"
        else:
            yield shlex.join([flag(name), *(value if isinstance(value, list) else [value])])
    if nodes > 1:
        yield f"--nnodes {nodes} --master-addr FIRST_NODE"


def _details(config: EngineConfig, best: "Estimate", workload: "Workload") -> Iterator[str]:
    yield (
        f"With {workload.input_len:,} tokens in and {workload.output_len:,} out, expect about "
        f"{best.token_seconds * 1000:.1f} ms for each token of a lone request, and {best.throughput:,.0f} output "
        f"tokens a second with {best.dp * best.batch_size:,} at once. It caches {best.total_tokens:,} tokens."
    )
    if config.fits_context_to_memory:
        yield f"Its longest request has {best.max_model_len:,} tokens."
    if len(best.kv_cache_groups) > 1 or best.kv_cache_groups[0].window:
        yield f"Full of its longest requests, a replica holds {', and '.join(map(str, best.kv_cache_groups))}."
    if config.model.ngrams:
        yield config.host_table_note
    if best.drafter_bytes:
        yield f"The drafter takes {best.drafter_bytes / _GIB:.2f} GiB of a GPU's weights, and shares the KV cache."
    if config.speculation:
        yield "The speeds leave out what drafts gain."


def _print_layouts(layouts: list["Estimate"], best: "Estimate") -> None:
    header = ["Layout", "ms/token", "Tokens/s", "Tokens cached", "Weights, GiB/GPU", "KV cache, GiB/GPU", "Failover"]
    by_throughput = sorted(layouts, key=lambda layout: -layout.throughput)
    listed = [layout for place, layout in enumerate(by_throughput) if place < _MAX_LISTED or layout is best]
    print_table(header, [_row(layout) for layout in listed], numbers=True)
    if len(listed) < len(layouts):
        print(f"--json also lists the {len(layouts) - len(listed)} with less throughput.")


def _row(layout: "Estimate") -> list[str]:
    flags = f"-tp {layout.tp} -dcp {layout.dcp} -pp {layout.pp} -dp {layout.dp}"
    if layout.expert_parallel:
        flags += f", EP {layout.ep_size}"
    return [
        flags,
        f"{layout.token_seconds * 1000:.1f}",
        f"{layout.throughput:,.0f}",
        f"{layout.total_tokens:,}",
        f"{layout.weight_bytes / _GIB:.1f}",
        f"{layout.kv_cache_bytes / _GIB:.1f}",
        "yes" if layout.failover else "no",
    ]
