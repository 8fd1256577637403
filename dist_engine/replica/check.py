"""A rank's life under `check --distributed`: start-up's proofs, closer ones, and then a few layers of the model."""

import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

import torch
from msgspec import msgpack, structs

from dist_engine.attention.backends.torch_backend import ReferenceBackend
from dist_engine.cache.layout import CacheLayout
from dist_engine.config.engine import EngineConfig
from dist_engine.config.shortened import REQUESTS, on_one_rank, shortened
from dist_engine.errors import Refusal, quote
from dist_engine.models.prefetch import ALONE, PrefetchShare
from dist_engine.models.seeded import fill_seeded
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.parallel.workload import CollectiveWorkload
from dist_engine.protocol import Output
from dist_engine.replica.link import Link
from dist_engine.replica.measure import measure_gemm, measure_groups
from dist_engine.replica.rank import open_device, prove, serve
from dist_engine.replica.report import REFERENCE_KEY, RankReport, Scores, requests_for
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.worker.cache_memory import CacheMemory
from dist_engine.worker.device import Device
from dist_engine.worker.worker import Worker

_CONNECT_SECONDS = 10.0


@torch.inference_mode()
def main(link: Link, payload: bytes, cleanup: ExitStack) -> None:
    """Run a rank. Its report is published as it grows, so that a refusal comes with what was learnt before it."""
    config = msgpack.decode(payload, type=EngineConfig)
    rank = ParallelRank.of(config, link.rank)
    announce = link.announce
    report = RankReport(link.rank, socket.gethostname(), link.address.ip)

    def publish() -> None:
        link.publish(RankReport.key(link.rank), msgpack.encode(report))

    publish()
    device = open_device(link, config)
    report.device = str(device.torch)
    report.device_name = torch.cuda.get_device_name(device.torch) if device.is_gpu else None
    publish()
    announce("connecting to the other hosts")
    _reach_peers(link, config, rank, report)
    workload = CollectiveWorkload.of(config, rank, device.torch)
    announce("timing a GEMM")
    report.gemm_flops = measure_gemm(report, workload)
    publish()

    proven = prove(link, config, device, cleanup)
    faulty = next((transport for transport in proven.transports if transport.is_faulty), None)
    if faulty:
        raise Refusal(
            f"In the {faulty.group} group of {faulty.ranks}, {faulty.why_unused}.",
            "The engine would start on NCCL, but suspect these GPUs' link. To check the rest, add "
            "--disable-custom-all-reduce.",
        )
    measure_groups(report, proven.groups, workload, announce)
    publish()

    short = structs.replace(shortened(config), store=None)  # the cache of its random weights must reach no store
    if link.rank == 0:
        reference = _run_alone(on_one_rank(short), device, announce)
        link.publish(REFERENCE_KEY, msgpack.encode(reference))
    cache_bytes = _slabs(short) * CacheMemory(short, rank).slab_bytes
    short = structs.replace(short, settings=replace(short.settings, kv_cache_memory_bytes=cache_bytes))
    serve(link, short, proven, _load_seeded)


def _reach_peers(link: Link, config: EngineConfig, rank: ParallelRank, report: RankReport) -> None:
    """Test that this rank can connect to each host that has one of its peers.

    NCCL and gloo would wait without a word for a host that reaches the head, and not its peers.
    """
    reports = link.gather(report, RankReport)
    if all(other.address == report.address for other in reports):
        return
    peers = rank.expert_group_ranks
    first_peer_by_host: dict[str, int] = {}
    for peer in peers:
        if reports[peer].address != report.address:
            first_peer_by_host.setdefault(reports[peer].address, peer)
    timeout = min(_CONNECT_SECONDS, config.settings.startup_timeout / 2)

    def try_to_connect(peer: int) -> str | None:
        """Returns the failure, if there is one."""
        try:
            socket.create_connection((reports[peer].address, ports[peer]), timeout).close()
        except OSError as error:
            return f"{report} cannot connect to {reports[peer]} on port {ports[peer]}: {quote(error)}"
        return None

    family = socket.AF_INET6 if ":" in report.address else socket.AF_INET
    with socket.create_server((report.address, 0), family=family, backlog=len(reports)) as listener:
        ports = link.gather(listener.getsockname()[1], int)
        with ThreadPoolExecutor(max(len(first_peer_by_host), 1)) as pool:
            failures = [failure for failure in pool.map(try_to_connect, first_peer_by_host.values()) if failure]
        failures_by_rank = link.gather(failures, list[str])

    # The ranks of one host all fail alike, so one of them speaks for it.
    failures_by_host = {other.address: lines for other, lines in zip(reports, failures_by_rank, strict=True) if lines}
    if failures_by_host:
        raise Refusal(
            "\n  ".join(["Some hosts cannot reach each other:", *chain(*failures_by_host.values())]),
            "Open all TCP ports between these hosts, in both directions: NCCL and gloo choose theirs at random.",
        )


def _slabs(short: EngineConfig) -> int:
    return (REQUESTS + 1) * CacheLayout.of(short).slabs_for(short.max_model_len, short.max_num_batched_tokens)


def _load_seeded(worker: Worker, report: Callable[[float], None], share: PrefetchShare = ALONE) -> None:
    """Load a shard of random weights that are the same in every layout."""
    weights = worker.runner.model.context.weights
    worker.load(report, share)
    fill_seeded(weights.targets, weights.device)


def _run_alone(config: EngineConfig, device: Device, announce: Callable[[str], Callable[[float], None]]) -> Scores:
    """Run the check's requests with no collective, no graph and the plainest backend, as the reference."""
    report = announce("running a few layers on one rank")
    slabs = _slabs(config)
    scheduler = Scheduler(
        CacheLayout.of(config),
        slabs,
        max_running=config.max_num_seqs,
        token_budget=config.max_num_batched_tokens,
        long_rope_after=config.model.long_rope_after,
    )
    for request in requests_for(config):
        scheduler.add(request)
    outputs: list[Output] = []
    try:
        worker = Worker(config, ParallelRank(0), Groups(), device, ReferenceBackend())
        _load_seeded(worker, report)
        worker.runner.allocate_cache(slabs)
        while scheduler.has_requests:
            step = scheduler.schedule()
            hidden = worker.forward(step)
            result = worker.sample(step, hidden).wait()
            outputs += scheduler.finish(result)
            report(0.0)
    except torch.OutOfMemoryError:
        raise Refusal(
            f"Rank 0 has too little memory to run {config.model.num_layers} whole layers, to compare the layout with. "
            "The backend and the collectives have passed.",
            "Free its device, or check with fewer pipeline stages.",
        ) from None
    for output in outputs:
        if output.error:
            raise Refusal(f"On rank 0 alone, a request failed. {output.error}")
    return Scores.of(outputs)
