"""dist-engine check --distributed"""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from msgspec import structs

from dist_engine.cli.flags import given_values
from dist_engine.cli.printing import print_json, print_table
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

if TYPE_CHECKING:
    from dist_engine.preflight.distributed import Findings

# Shorter than a server's, which has weights to load.
_DEADLINES = {"startup_timeout": 120.0, "stall_timeout": 60.0}


def run(arguments: Namespace) -> int:
    from dist_engine.launch.machine import run_headless
    from dist_engine.preflight.distributed import Findings, check_layout, without_weights

    try:
        settings = Settings.of(_DEADLINES | given_values(arguments) | {"max_restarts": 0})
        if settings.headless:  # the head gives the verdict
            run_headless(without_weights(settings), rejoin=False)
            return 0
        findings = check_layout(settings)
    except Refusal as refusal:
        findings = Findings(refusal=str(refusal))
    print_json(_as_data(findings)) if arguments.json else _print(findings)
    if findings.refusal:
        raise Refusal(findings.refusal)
    return 0


def _as_data(findings: "Findings") -> dict[str, Any]:
    config = findings.config
    return {
        "ok": findings.refusal is None,
        "backend": findings.backend,
        "refusal": findings.refusal,
        "dtype": config and config.dtype,
        "layout": config and {"tp": config.tp, "dcp": config.dcp, "pp": config.pp, "dp": config.dp},
        "ranks": [
            {name: value for name, value in structs.asdict(rank).items() if name not in ("collectives", "links")}
            for rank in findings.ranks
        ],
        "collectives": findings.collectives,
        "links": findings.links,
        "model": {"layers": findings.layers, "graphs": findings.graphs, "replicas": findings.comparisons},
        "notes": findings.notes,
        "warnings": findings.warnings,
    }


def _print(findings: "Findings") -> None:
    if (config := findings.config) is None:
        return
    print(f"{config.settings.model} in {config.dtype}, with {config.layout}")
    ranks = [
        [str(each.rank), each.host, each.address, f"{each.device or '-'} {each.device_name or ''}".strip(), flops]
        for each in findings.ranks
        for flops in [f"{each.gemm_flops / 1e12:.3g}" if each.gemm_flops else "-"]
    ]
    collectives = [
        [each.group, _listed(each.ranks), each.operation, each.transport, *_speeds(each)]
        for each in findings.collectives
    ]
    links = [[each.group, _listed(each.ranks), *_speeds(each)] for each in findings.links]
    speeds = ["Latency, µs", "GB/s"]
    for header, rows in (
        (["Rank", "Host", "Address", "Device", "GEMM, TFLOP/s"], ranks),
        (["Group", "Ranks", "Collective", "One token goes by", *speeds], collectives),
        (["Link in group", "Ranks", *speeds], links),
    ):
        if rows:
            print()
            print_table(header, rows)
    print()
    for note in findings.notes:
        print(note)
    graphs = "in CUDA graphs" if findings.graphs else "eagerly"
    for each in findings.comparisons:
        print(
            f"Replica {each.replica} ran {findings.layers} layers {graphs}. Its gap from one rank's result is "
            f"{each.prefill_gap:.1e} in prefill and {each.decode_gap:.1e} in decode, where {each.limit:g} is allowed."
        )
    for warning in findings.warnings:
        print(f"Slow: {warning}")
    print("" if findings.refusal else f"\nThe layout passed, with attention backend {findings.backend}.", flush=True)


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks))


def _speeds(timing: Any) -> list[str]:
    return [f"{timing.latency_seconds * 1e6:,.1f}", f"{timing.bytes_per_second / 1e9:.3g}"]
