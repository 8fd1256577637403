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
from dist_engine.errors import EngineError, EngineFailure, Refusal
from dist_engine.executors.base import Program
from dist_engine.launch.machine import set_up
from dist_engine.protocol import Output
from dist_engine.replica.report import REFERENCE_KEY, CollectiveTiming, LinkTiming, RankReport, Scores, requests_for

_ENTRY = "dist_engine.replica.entry:check"
# The mean gap in log-probability, as a share of how much those vary. Unrelated results have about 1.
_FLOAT32_GAP, _ROUNDED_GAP = 2e-3, 0.1
# Beside the fastest of its kind.
_SLOW_RANK, _SLOW_LINK = 1 / 2, 1 / 4
# In bytes a second. PCIe, InfiniBand and RoCE are all faster, and NCCL over TCP sockets seldom is.
_SLOW_GPU_LINK = 4e9
_SILENCE_HINT = (
    "If one rank is named, look at its host and its device. If all of a group's are, suspect the links between them, "
    "which NCCL_DEBUG=INFO shows. For ranks that are only slow, raise --startup-timeout or --stall-timeout."
)


class Comparison(Struct):
    """Of one replica with one rank."""

    replica: int
    prefill_gap: float
    decode_gap: float
    limit: float


@dataclass
class Findings:
    """As far as the check got."""

    config: EngineConfig | None = None
    backend: str | None = None
    ranks: list[RankReport] = field(default_factory=list)
    layers: int = 0
    graphs: int = 0
    comparisons: list[Comparison] = field(default_factory=list)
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
    """Hosts that join each other would otherwise compare their weight files."""
    return replace(settings, load_format="dummy")


def check_layout(settings: Settings) -> Findings:
    findings = Findings()
    try:
        with ExitStack() as cleanup:
            _run(settings, findings, cleanup)
    except Refusal as refusal:
        findings.refusal = str(refusal)
    except EngineFailure as failure:
        findings.refusal = str(Refusal(str(failure), _SILENCE_HINT))
    findings.warnings = [*_slow_ranks(findings.ranks), *_slow_links(findings)]
    return findings


def _run(settings: Settings, findings: Findings, cleanup: ExitStack) -> None:
    config, executor = set_up(without_weights(settings), cleanup, every_host=True)
    config = structs.replace(config, settings=settings)  # so that the ranks' notes are those of a real start
    news: queue.SimpleQueue[list[Output] | EngineError] = queue.SimpleQueue()
    coordinator, short = Coordinator(config, executor, news.put, news.put), shortened(config)
    cleanup.callback(coordinator.close)
    findings.config, findings.layers = config, short.model.num_layers
    coordinator.fleet.program, startup = Program(_ENTRY, msgpack.encode(config)), coordinator.fleet.first_startup
    log.info(
        "Starting %d rank%s, and proving the backend and the collectives", settings.ranks, "s" * (settings.ranks > 1)
    )
    try:
        coordinator.check()
    finally:
        reports = (startup.published.get(RankReport.key(rank)) for rank in startup.ranks)
        findings.ranks = [msgpack.decode(report, type=RankReport) for report in reports if report]
    findings.backend = startup.checked[0].backend
    findings.notes = list(dict.fromkeys(note for rank in startup.ranks for note in startup.checked[rank].notes))

    log.info("Running %d layers with seeded random weights", findings.layers)
    coordinator.load()
    with ProgressBar() as bar:
        coordinator.await_ready(lambda: bar.show(startup.progress[0].phase, startup.progress[0].done))
    findings.graphs = startup.ready[0].graphs
    outputs = _generate(coordinator, short, news)
    wanted = msgpack.decode(startup.published[REFERENCE_KEY], type=Scores)
    for replica in range(config.dp):
        seen = Scores.of(output for output in outputs if output.request_id // REQUESTS == replica)
        findings.comparisons.append(_compare(config, replica, seen, wanted))
    _refuse_differences(config, findings.comparisons)


def _generate(
    coordinator: Coordinator, short: EngineConfig, news: queue.SimpleQueue[list[Output] | EngineError]
) -> list[Output]:
    """The same requests on every replica. The coordinator's watchdog bounds the wait."""
    tracked = [TrackedRequest(each, n) for n in range(short.dp) for each in requests_for(short, n * REQUESTS)]
    coordinator.submit(tracked)
    outputs: list[Output] = []
    while sum(bool(output.finish_reason) for output in outputs) < len(tracked):
        if isinstance(arrived := news.get(), EngineError):
            raise arrived
        outputs += arrived
    for replica in coordinator.fleet.replicas:
        if replica.last_failure:  # another replica has finished its requests
            raise EngineFailure(replica.last_failure)
    return outputs


def _compare(config: EngineConfig, replica: int, seen: Scores, wanted: Scores) -> Comparison:
    spread = statistics.pstdev(wanted.prefill + wanted.decode) or 1.0

    def gap(ours: list[float], theirs: list[float]) -> float:
        if len(ours) != len(theirs):  # a request has failed, as it does on NaN
            return math.inf
        return sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / max(len(ours), 1) / spread

    decode = gap(seen.decode, wanted.decode) if seen.tokens == wanted.tokens else math.inf
    limit = _FLOAT32_GAP if config.dtype == "float32" and not config.fp8_cache else _ROUNDED_GAP
    return Comparison(replica, gap(seen.prefill, wanted.prefill), decode, limit)


def _refuse_differences(config: EngineConfig, comparisons: list[Comparison]) -> None:
    lines, size = [], config.settings.replica_size
    for each in comparisons:
        gaps = {"prefill": each.prefill_gap, "decode": each.decode_gap}
        if wrong := [f"by {gap:.2g} in {name}" for name, gap in gaps.items() if not gap <= each.limit]:
            first = each.replica * size
            ranks = f"ranks {first} to {first + size - 1}" if size > 1 else f"rank {first}"
            lines.append(
                f"Replica {each.replica} ({ranks}) differs from one rank's result {' and '.join(wrong)}. "
                f"Rounding explains up to {each.limit:g}."
            )
    if lines:
        raise Refusal(
            "\n".join(lines),
            "Each collective passed alone. To find the cause, try --enforce-eager, --disable-custom-all-reduce, "
            "--attention-backend TORCH, and other devices.",
        )


def _slow_ranks(ranks: list[RankReport]) -> Iterator[str]:
    for rank in ranks:
        fastest = max(each.gemm_flops or 0 for each in ranks if each.device_name == rank.device_name)
        if rank.gemm_flops and rank.gemm_flops < _SLOW_RANK * fastest:
            yield (
                f"GEMMs on {rank} are {fastest / rank.gemm_flops:.1f} times slower than on the fastest such device, "
                "and its whole replica waits for it. Look for other processes on it, and for throttling."
            )


def _slow_links(findings: Findings) -> Iterator[str]:
    ranks = {each.rank: each for each in findings.ranks}

    def crosses_hosts(link: LinkTiming) -> bool:
        return ranks[link.ranks[0]].address != ranks[link.ranks[1]].address

    for link in findings.links:
        first, second = (ranks[rank] for rank in link.ranks)
        fastest = max(each.bytes_per_second for each in findings.links if crosses_hosts(each) == crosses_hosts(link))
        what = f"The link between {first} and {second} carries {link.bytes_per_second / 1e9:.3g} GB/s"
        if link.bytes_per_second < _SLOW_LINK * fastest:
            where = "its network interface and cable" if crosses_hosts(link) else "`nvidia-smi topo -m`"
            yield f"{what}, and the fastest like it {fastest / 1e9:.3g}. Look at {where}."
        elif first.device_name and link.group != "pipeline" and link.bytes_per_second < _SLOW_GPU_LINK:
            yield (
                f"{what}, and the {link.group} group uses it in every layer. NCCL_DEBUG=INFO shows whether NCCL "
                "has fallen back on TCP sockets. Pipeline stages need far less."
            )
