"""What `plan` says of the layouts: which to take, what can take it down, and how large a store it needs."""

import math
from dataclasses import dataclass

from dist_engine.config.engine import EngineConfig
from dist_engine.preflight.plan import Estimate
from dist_engine.preflight.speed import Hardware
from dist_engine.store.entries import bytes_per_token, whole_forms
from dist_engine.worker.memory import GIB

# A request that runs alone should get a token this often, or else nearly as often as under the fastest layout.
_GOOD_TOKEN_SECONDS = 0.030
_NEARLY_FASTEST = 1.5
# The estimates cannot tell throughputs apart that are this close.
_EQUAL_THROUGHPUT = 0.9
_STORE_PER_CACHE = 3  # in tokens


@dataclass(frozen=True)
class Recommendation:
    layout: Estimate
    reason: str


@dataclass(frozen=True)
class StoreAdvice:
    gib: int  # for --kv-offloading-size
    tokens: int


def recommend(estimates: list[Estimate]) -> Recommendation | None:
    """Return the best of the layouts, or None if none fits."""
    fitting = [layout for layout in estimates if layout.fits]
    if not fitting:
        return None
    if len(fitting) == 1:
        return Recommendation(fitting[0], "It is the only layout that fits.")
    most_tokens = max(layout.total_tokens for layout in fitting)
    roomy = [layout for layout in fitting if 3 * layout.total_tokens >= most_tokens]
    slowest_allowed = max(_GOOD_TOKEN_SECONDS, _NEARLY_FASTEST * min(layout.token_seconds for layout in roomy))
    responsive = [layout for layout in roomy if layout.token_seconds <= slowest_allowed]
    most_throughput = max(layout.throughput for layout in responsive)
    finalists = [layout for layout in responsive if layout.throughput >= _EQUAL_THROUGHPUT * most_throughput]
    best = min(finalists, key=lambda layout: (not layout.failover, layout.token_seconds))
    reason = (
        f"Of the layouts that cache at least a third of the roomiest's {most_tokens:,} tokens and take up to "
        f"{slowest_allowed * 1000:.0f} ms for a token, "
    )
    if len(finalists) == 1:
        return Recommendation(best, f"{reason}it has the highest throughput.")
    among = " with failover" if best.failover else ""
    reason += f"{len(finalists)} are within a tenth of the highest throughput. It is the quickest of those{among}."
    return Recommendation(best, reason)


def single_points_of_failure(best: Estimate, estimates: list[Estimate], hardware: Hardware) -> list[str]:
    """Name each part whose failure stops all requests."""
    points = ["The front process and its node: the requests in flight are lost. Run two servers behind a balancer."]
    if not best.failover:
        return [*points, _any_gpu(best, estimates)]
    group_gpus = hardware.gpus // best.num_groups
    for node in range(1, hardware.gpus // hardware.gpus_per_node):
        first_gpu = node * hardware.gpus_per_node
        last_gpu = first_gpu + hardware.gpus_per_node - 1
        if last_gpu // group_gpus - first_gpu // group_gpus + 1 == best.num_groups:
            points.append(f"Node {node}: every replica needs it, so all requests wait for its return.")
    return points


def _any_gpu(best: Estimate, estimates: list[Estimate]) -> str:
    why = "the replicas share their experts and restart together" if best.dp > 1 else "there is one replica"
    lost = f"Every GPU: {why}, so all requests wait for a restart."
    alternative = recommend([layout for layout in estimates if layout.failover])
    if alternative is None:
        return f"{lost} No layout with failover fits these GPUs and flags."
    other = alternative.layout
    return (
        f"{lost} For failover, use {other.flags}, which gives {other.throughput / best.throughput:.0%} of the "
        f"throughput and caches {other.total_tokens:,} tokens."
    )


def advise_store(config: EngineConfig, layout: Estimate) -> StoreAdvice:
    """A store repeats what the GPUs cache, so it gains only by being several times as large."""
    token_bytes = bytes_per_token(whole_forms(config))
    gib = math.ceil(_STORE_PER_CACHE * layout.total_tokens * token_bytes / GIB)
    return StoreAdvice(gib, int(gib * GIB / token_bytes))
