"""`dist-engine check --distributed`: proves a whole layout on its real devices and hosts."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from msgspec import structs

from dist_engine.cli.flags import given_values
from dist_engine.cli.printing import print_json, print_table
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

if TYPE_CHECKING:
    from dist_engine.preflight.distributed import LayoutReport
    from dist_engine.replica.report import CollectiveTiming, LinkTiming, RankReport

# Shorter than a server's, which has weights to load.
_DEADLINES = {"startup_timeout": 120.0, "stall_timeout": 60.0}
_SPEED_TITLES = ("Latency, µs", "GB/s")


def run(arguments: Namespace) -> int:
    from dist_engine.launch.machine import run_headless
    from dist_engine.preflight.distributed import LayoutReport, check_layout, without_weights

    try:
        settings = Settings.of(_DEADLINES | given_values(arguments) | {"max_restarts": 0})
        if settings.headless:  # the head gives the verdict
            run_headless(without_weights(settings), rejoin=False)
            return 0
        with redirect_stdout(sys.stderr):  # Ray prints its news of lost nodes there
            report = check_layout(settings)
    except Refusal as refusal:
        report = LayoutReport(refusal=str(refusal))
    if arguments.json:
        print_json(_as_data(report))
    else:
        _print(report)
    if report.refusal:
        raise Refusal(report.refusal)
    return 0


def _as_data(report: "LayoutReport") -> dict[str, Any]:
    config = report.config
    return {
        "ok": report.refusal is None,
        "backend": report.backend,
        "refusal": report.refusal,
        "dtype": config and config.dtype,
        "layout": config and {"tp": config.tp, "dcp": config.dcp, "pp": config.pp, "dp": config.dp},
        "ranks": [
            {name: value for name, value in structs.asdict(rank).items() if name not in ("collectives", "links")}
            for rank in report.ranks
        ],
        "collectives": report.collectives,
        "links": report.links,
        "model": {"layers": report.layers, "graphs": report.graphs, "replicas": report.comparisons},
        "notes": report.notes,
        "warnings": report.warnings,
    }


def _print(report: "LayoutReport") -> None:
    config = report.config
    if config is None:
        return
    print(f"{config.settings.model} in {config.dtype}, with {config.layout}")
    _print_section(["Rank", "Host", "Address", "Device", "GEMM, TFLOP/s"], [_rank_row(rank) for rank in report.ranks])
    collective_rows = [
        [timing.group, _listed(timing.ranks), timing.operation, timing.transport, *_speeds(timing)]
        for timing in report.collectives
    ]
    _print_section(["Group", "Ranks", "Collective", "One token goes by", *_SPEED_TITLES], collective_rows)
    link_rows = [[link.group, _listed(link.ranks), *_speeds(link)] for link in report.links]
    _print_section(["Link in group", "Ranks", *_SPEED_TITLES], link_rows)

    print()
    for note in report.notes:
        print(note)
    how = "in CUDA graphs" if report.graphs else "eagerly"
    for comparison in report.comparisons:
        print(
            f"Replica {comparison.replica} ran {report.layers} layers {how}. Its gap from one rank's result is "
            f"{comparison.prefill_gap:.1e} in prefill and {comparison.decode_gap:.1e} in decode, "
            f"where {comparison.limit:g} is allowed."
        )
    for warning in report.warnings:
        print(f"Slow: {warning}")
    print("" if report.refusal else f"\nThe layout passed, with attention backend {report.backend}.", flush=True)


def _print_section(header: list[str], rows: list[list[str]]) -> None:
    if rows:
        print()
        print_table(header, rows)


def _rank_row(rank: "RankReport") -> list[str]:
    device = f"{rank.device or '-'} {rank.device_name or ''}".strip()
    teraflops = f"{rank.gemm_flops / 1e12:.3g}" if rank.gemm_flops else "-"
    return [str(rank.rank), rank.host, rank.address, device, teraflops]


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks))


def _speeds(timing: "CollectiveTiming | LinkTiming") -> list[str]:
    return [f"{timing.latency_seconds * 1e6:,.1f}", f"{timing.bytes_per_second / 1e9:.3g}"]
