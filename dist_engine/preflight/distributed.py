"""`check --distributed`: starts the real ranks with no weights, and judges what they report."""

import math
import queue
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from msgspec import Struct, msgpack, structs

from dist_engine.config.engine import EngineConfig
from dist_engine.config.settings import Settings
from dist_engine.config.shortened import REQUESTS, shortened
from dist_engine.console import ProgressBar, log
from dist_engine.coordinator.coordinator import Coordinator
from dist_engine.coordinator.requests import TrackedRequest
from dist_engine.errors import EngineError, EngineFailure, Refusal, counted
from dist_engine.executors.base import Program
from dist_engine.launch.machine import set_up
from dist_engine.protocol import Output
from dist_engine.replica.report import REFERENCE_KEY, CollectiveTiming, LinkTiming, RankReport, Scores, requests_for

_ENTRY = "dist_engine.replica.entry:check"
# The limits on the mean gap in log-probability, as a share of how much those vary. Unrelated results have about 1.
_FLOAT32_GAP = 2e-3
_ROUNDED_GAP = 0.1  # with 16-bit activations or an FP8 cache
# A rank or a link is slow below this share of the speed of the fastest like it.
_SLOW_RANK = 1 / 2
_SLOW_LINK = 1 / 4
# In bytes a second. PCIe, InfiniBand and RoCE are all faster, and NCCL over TCP sockets seldom is.
_SLOW_GPU_LINK = 4e9
_SILENCE_HINT = (
    "If one rank is named, look at its host and its device. If all of a group's are, suspect the links between them, "
    "which NCCL_DEBUG=INFO shows. For ranks that are only slow, raise --startup-timeout or --stall-timeout."
)
# What the coordinator delivers: a step's outputs, or the error that has ended it.
_Inbox = queue.SimpleQueue[list[Output] | EngineError]


class ReplicaComparison(Struct):
    """How far one replica's log-probabilities are from those of a single rank."""

    replica: int
    prefill_gap: float
    decode_gap: float
    limit: float


@dataclass
class LayoutReport:
    """What the check found, as far as it got."""

    config: EngineConfig | None = None
    backend: str | None = None
    ranks: list[RankReport] = field(default_factory=list)
    layers: int = 0
    graphs: int = 0
    comparisons: list[ReplicaComparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None

    @property
    def collectives(self) -> list[CollectiveTiming]:
        return [timing for rank in self.ranks for timing in rank.collectives]

    @property
    def links(self) -> list[LinkTiming]:
        return [link for rank in self.ranks for link in rank.links]


def without_weights(settings: Settings) -> Settings:
    """The settings with no weights to load. Hosts that join each other would otherwise compare their weight files."""
    return replace(settings, load_format="dummy")


def check_layout(settings: Settings) -> LayoutReport:
    """Run the whole check. A failure is in the report, and is not raised."""
    report = LayoutReport()
    try:
        with ExitStack() as cleanup:
            _run(settings, report, cleanup)
    except Refusal as refusal:
        report.refusal = str(refusal)
    except EngineFailure as failure:
        report.refusal = str(Refusal(str(failure), _SILENCE_HINT))
    report.warnings = [*_slow_ranks(report.ranks), *_slow_links(report)]
    return report


def _run(settings: Settings, report: LayoutReport, cleanup: ExitStack) -> None:
    config, executor = set_up(without_weights(settings), cleanup, every_host=True)
    # The ranks' notes must be those of a real start.
    config = structs.replace(config, settings=replace(config.settings, load_format=settings.load_format))
    short = shortened(config)
    inbox = _Inbox()
    coordinator = Coordinator(config, executor, inbox.put, inbox.put)
    cleanup.callback(coordinator.close)
    coordinator.fleet.program = Program(_ENTRY, msgpack.encode(config))
    report.config = config
    report.layers = short.model.num_layers

    log.info("Starting %s, and proving the backend and the collectives", counted(settings.ranks, "rank"))
    _check_ranks(coordinator, report)

    log.info("Running %d layers with seeded random weights", report.layers)
    startup = coordinator.fleet.first_startup
    coordinator.load()
    with ProgressBar() as bar:
        coordinator.await_ready(lambda: bar.show(startup.progress[0].phase, startup.progress[0].done))
    report.graphs = startup.ready[0].graphs
    outputs = _generate(coordinator, short, inbox)
    wanted = msgpack.decode(startup.published[REFERENCE_KEY], type=Scores)
    for replica in range(config.dp):
        seen = Scores.of(output for output in outputs if output.request_id // REQUESTS == replica)
        report.comparisons.append(_compare(config, replica, seen, wanted))
    _refuse_differences(config, report.comparisons)


def _check_ranks(coordinator: Coordinator, report: LayoutReport) -> None:
    """Start the ranks, and wait for their checks. What they have reported is kept even if one fails."""
    startup = coordinator.fleet.first_startup
    try:
        coordinator.check()
    finally:
        published = [startup.published.get(RankReport.key(rank)) for rank in startup.ranks]
        report.ranks = [msgpack.decode(encoded, type=RankReport) for encoded in published if encoded]
    report.backend = startup.checked[0].backend
    notes = [note for rank in startup.ranks for note in startup.checked[rank].notes]
    report.notes = list(dict.fromkeys(notes))


def _generate(coordinator: Coordinator, short: EngineConfig, inbox: _Inbox) -> list[Output]:
    """Run the same requests on every replica. The coordinator's watchdog bounds the wait."""
    tracked = []
    for replica_index in range(short.dp):
        for request in requests_for(short, first_id=replica_index * REQUESTS):
            tracked.append(TrackedRequest(request, wanted_replica=replica_index))
    coordinator.submit(tracked)
    outputs: list[Output] = []
    while sum(1 for output in outputs if output.finish_reason) < len(tracked):
        arrived = inbox.get()
        if isinstance(arrived, EngineError):
            raise arrived
        outputs += arrived
    for replica in coordinator.fleet.replicas:
        if replica.last_failure:  # another replica has finished its requests
            raise EngineFailure(replica.last_failure)
    return outputs


def _compare(config: EngineConfig, replica: int, seen: Scores, wanted: Scores) -> ReplicaComparison:
    spread = statistics.pstdev(wanted.prefill + wanted.decode) or 1.0

    def gap(ours: list[float], theirs: list[float]) -> float:
        if len(ours) != len(theirs):  # a request has failed, as it does on NaN
            return math.inf
        total = sum(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        return total / max(len(ours), 1) / spread

    decode_gap = gap(seen.decode, wanted.decode) if seen.tokens == wanted.tokens else math.inf
    limit = _FLOAT32_GAP if config.dtype == "float32" and not config.fp8_cache else _ROUNDED_GAP
    return ReplicaComparison(
        replica=replica, prefill_gap=gap(seen.prefill, wanted.prefill), decode_gap=decode_gap, limit=limit
    )


def _refuse_differences(config: EngineConfig, comparisons: list[ReplicaComparison]) -> None:
    replica_size = config.settings.replica_size
    lines = []
    for comparison in comparisons:
        gaps = {"prefill": comparison.prefill_gap, "decode": comparison.decode_gap}
        # Negated, so that NaN is wrong too.
        wrong = [f"by {gap:.2g} in {phase}" for phase, gap in gaps.items() if not gap <= comparison.limit]
        if not wrong:
            continue
        first = comparison.replica * replica_size
        ranks = f"ranks {first} to {first + replica_size - 1}" if replica_size > 1 else f"rank {first}"
        lines.append(
            f"Replica {comparison.replica} ({ranks}) differs from one rank's result {' and '.join(wrong)}. "
            f"Rounding explains up to {comparison.limit:g}."
        )
    if lines:
        raise Refusal(
            "\n".join(lines),
            "Each collective passed alone. To find the cause, try --enforce-eager, --disable-custom-all-reduce, "
            "--attention-backend TORCH, and other devices.",
        )


def _slow_ranks(ranks: list[RankReport]) -> Iterator[str]:
    for rank in ranks:
        fastest = max(other.gemm_flops or 0 for other in ranks if other.device_name == rank.device_name)
        if rank.gemm_flops and rank.gemm_flops < _SLOW_RANK * fastest:
            yield (
                f"GEMMs on {rank} are {fastest / rank.gemm_flops:.1f} times slower than on the fastest such device, "
                "and its whole replica waits for it. Look for other processes on it, and for throttling."
            )


def _slow_links(report: LayoutReport) -> Iterator[str]:
    ranks = {rank_report.rank: rank_report for rank_report in report.ranks}

    def crosses_hosts(link: LinkTiming) -> bool:
        return ranks[link.ranks[0]].address != ranks[link.ranks[1]].address

    for link in report.links:
        first, second = (ranks[rank] for rank in link.ranks)
        alike = [other for other in report.links if crosses_hosts(other) == crosses_hosts(link)]
        fastest = max(other.bytes_per_second for other in alike)
        what = f"The link between {first} and {second} carries {link.bytes_per_second / 1e9:.3g} GB/s"
        if link.bytes_per_second < _SLOW_LINK * fastest:
            where = "its network interface and cable" if crosses_hosts(link) else "`nvidia-smi topo -m`"
            yield f"{what}, and the fastest like it {fastest / 1e9:.3g}. Look at {where}."
        elif first.device_name and link.group != "pipeline" and link.bytes_per_second < _SLOW_GPU_LINK:
            yield (
                f"{what}, and the {link.group} group uses it in every layer. NCCL_DEBUG=INFO shows whether NCCL "
                "has fallen back on TCP sockets. Pipeline stages need far less."
            )
