"""Times dist-engine or vLLM on a row of the published tables. Run it from the repository's root.

python -m benchmarks.against_vllm weights ROW MODEL             writes a checkpoint with random weights
python -m benchmarks.against_vllm offline ROW MODEL FILE.json   times `LLM`, and adds the figures to the file
python -m benchmarks.against_vllm online ROW MODEL FILE.json    the same for the server
python -m benchmarks.against_vllm limit ROW MODEL [FILE.json]   the bandwidth's limit on decode, and the share reached
python -m benchmarks.against_vllm compare OURS.json VLLM.json
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.comparison import report, workloads
from benchmarks.comparison.report import Figures
from benchmarks.comparison.shapes import ROWS
from benchmarks.serving import serving

COMMAND_MODULES = {"dist_engine": "dist_engine", "vllm": "vllm.entrypoints.cli.main"}
KERNEL_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # no workload has top-k or top-p, so vLLM need not build it
}


def write_weights(args: argparse.Namespace) -> None:
    # Imported here, so that `offline` counts the import of torch as part of the start-up.
    from benchmarks.comparison.adapters import write_adapters
    from benchmarks.comparison.weights import write_checkpoint

    row = ROWS[args.row]
    write_checkpoint(row.shape, args.model)
    if row.options.get("enable_lora"):
        write_adapters(args.model, workloads.adapter_folders(args.model, row.options), row.options["max_lora_rank"])


def time_offline(args: argparse.Namespace) -> None:
    figures = _earlier_figures(args)
    with _environment(args):
        started = time.perf_counter()
        engine = workloads.Engine(args.engine, str(args.model), _engine_options(args))
        workloads.FIRST_TOKEN.run(engine, "first")
        _record(figures, args.file, "startup", time.perf_counter() - started)

        figures.logprobs = workloads.top_logprobs(engine)
        workloads.WARM_UP.run(engine, "warm")
        for name in args.only or ROWS[args.row].workloads:
            _record(figures, args.file, name, workloads.WORKLOADS[name].seconds(engine, seed=name))


def time_online(args: argparse.Namespace) -> None:
    figures = _earlier_figures(args)
    command = [sys.executable, "-m", COMMAND_MODULES[args.engine], "serve", str(args.model)]
    options = _engine_options(args) | {"served_model_name": workloads.SERVED_NAME}
    flags = [_flag(name, value) for name, value in options.items()]
    with _environment(args), serving(command + flags) as (url, _):
        times = asyncio.run(workloads.STREAMS.seconds(url))
    for name, seconds in times.items():
        _record(figures, args.file, name, seconds)


def print_limits(args: argparse.Namespace) -> None:
    from benchmarks.comparison import limits  # which imports torch

    measured = Figures.read(args.file).seconds if args.file else {}
    print(limits.table(limits.decode_limits(args.model, ROWS[args.row].options), measured))


def compare(args: argparse.Namespace) -> None:
    ours = Figures.read(args.ours)
    theirs = Figures.read(args.theirs)
    print(report.table(ours, theirs))
    if ours.logprobs and theirs.logprobs:
        print(report.agreement(ours, theirs))
    if args.chart:
        args.chart.write_text(report.chart(report.speedups(ours, theirs)))


def _engine_options(args: argparse.Namespace) -> dict[str, Any]:
    row = ROWS[args.row]
    options = {"max_model_len": 32768} | row.options
    if args.engine == "vllm":
        options |= row.vllm_options
    return options | args.options


def _flag(name: str, value: Any) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


@contextmanager
def _environment(args: argparse.Namespace) -> Iterator[None]:
    """Sets the row's variables, and points the kernel caches at a folder that is empty at first."""
    os.environ.update(ENVIRONMENT | ROWS[args.row].environment)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not args.keep_caches:
            os.environ.update({name: f"{folder}/{name}" for name in KERNEL_CACHES})
        yield


def _earlier_figures(args: argparse.Namespace) -> Figures:
    if not args.file.exists():
        return Figures(args.engine)
    figures = Figures.read(args.file)
    if figures.engine != args.engine:
        raise SystemExit(f"{args.file} holds the figures of {figures.engine}. Name another file for {args.engine}.")
    return figures


def _record(figures: Figures, file: Path, name: str, seconds: float) -> None:
    """Saves each figure at once, so that a run that is cut short keeps what it has measured."""
    figures.seconds[name] = seconds
    figures.write(file)
    print(f"{name:8} {seconds:9.4f} s", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    weights = commands.add_parser("weights")
    weights.set_defaults(action=write_weights)
    offline = commands.add_parser("offline")
    offline.set_defaults(action=time_offline)
    online = commands.add_parser("online")
    online.set_defaults(action=time_online)
    limit = commands.add_parser("limit")
    limit.set_defaults(action=print_limits)
    for command in (weights, offline, online, limit):
        command.add_argument("row", choices=ROWS)
        command.add_argument("model", type=Path, help="The checkpoint's folder.")
    for command in (offline, online):
        command.add_argument("file", type=Path)
        command.add_argument("--engine", choices=COMMAND_MODULES, default="dist_engine")
        command.add_argument("--options", type=json.loads, default={}, help="More arguments of LLM, as JSON.")
        command.add_argument("--keep-caches", action="store_true", help="Reuse compiled kernels, to start sooner.")
    limit.add_argument("file", type=Path, nargs="?", help="The figures that `offline` wrote.")
    offline.add_argument("--only", nargs="+", choices=workloads.WORKLOADS, help="In place of the row's workloads.")

    comparison = commands.add_parser("compare")
    comparison.set_defaults(action=compare)
    comparison.add_argument("ours", type=Path)
    comparison.add_argument("theirs", type=Path)
    comparison.add_argument("--chart", type=Path, help="An SVG file to write.")

    args = parser.parse_args(argv)
    args.action(args)


if __name__ == "__main__":
    main()
