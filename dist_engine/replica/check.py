"""A rank's life under `check --distributed`: start-up's proofs, closer ones, and then a few layers of the model."""

import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import torch
from msgspec import msgpack, structs

from dist_engine.attention.backends.torch_backend import ReferenceBackend
from dist_engine.attention.cache import CacheMemory
from dist_engine.config.engine import EngineConfig
from dist_engine.config.shortened import REQUESTS, on_one_rank, shortened
from dist_engine.errors import Refusal, quote
from dist_engine.models.prefetch import ALONE, PrefetchShare
from dist_engine.models.seeded import fill_seeded
from dist_engine.parallel.cache_layout import CacheLayout
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.parallel.trials import CollectiveWorkload
from dist_engine.protocol import Output
from dist_engine.replica.link import Link
from dist_engine.replica.measure import measure_gemm, measure_groups
from dist_engine.replica.rank import open_device, prove, serve
from dist_engine.replica.report import REFERENCE_KEY, RankReport, Scores, requests_for
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.worker.device import Device
from dist_engine.worker.worker import Worker

_CONNECT_SECONDS = 10.0


@torch.inference_mode()
def main(link: Link, payload: bytes, cleanup: ExitStack) -> None:
    """The report is published as it grows, so that a refusal comes with what was learnt before it."""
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
    if faulty := next((each for each in proven.transports if each.is_faulty), None):
        raise Refusal(
            f"In the {faulty.group} group of {faulty.ranks}, {faulty.why_not}.",
            "The engine would start on NCCL, but suspect these GPUs' link. To check the rest, add "
            "--disable-custom-all-reduce.",
        )
    measure_groups(report, proven.groups, workload, announce)
    publish()

    short = shortened(config)
    if link.rank == 0:
        link.publish(REFERENCE_KEY, msgpack.encode(_run_alone(on_one_rank(short), device, announce)))
    cache_bytes = _slabs(short) * CacheMemory(short, rank).slab_bytes
    short = structs.replace(short, settings=replace(short.settings, kv_cache_memory_bytes=cache_bytes))
    serve(link, short, proven, _load_seeded)


def _reach_peers(link: Link, config: EngineConfig, rank: ParallelRank, own: RankReport) -> None:
    """NCCL and gloo would wait without a word for a host that reaches the head, and not its peers."""
    everyone = link.gather(own, RankReport)
    if len({each.address for each in everyone}) == 1:
        return
    peers = sorted({*rank.replica_ranks, *(rank.dp_ranks if config.lockstep else ())}, reverse=True)
    hosts = {everyone[peer].address: peer for peer in peers if everyone[peer].address != own.address}
    timeout = min(_CONNECT_SECONDS, config.settings.startup_timeout / 2)

    def connect(peer: int) -> str:
        try:
            socket.create_connection((everyone[peer].address, ports[peer]), timeout).close()
        except OSError as error:
            return f"{own} cannot connect to {everyone[peer]} on port {ports[peer]}: {quote(error)}"
        return ""

    family = socket.AF_INET6 if ":" in own.address else socket.AF_INET
    with socket.create_server((own.address, 0), family=family, backlog=len(everyone)) as listener:
        ports = link.gather(listener.getsockname()[1], int)
        with ThreadPoolExecutor(max(len(hosts), 1)) as pool:
            failures = link.gather(list(filter(None, pool.map(connect, hosts.values()))), list[str])
    # The ranks of one host all fail alike.
    if lines := {each.address: failed for each, failed in zip(everyone, failures, strict=True) if failed}:
        raise Refusal(
            "\n  ".join(["Some hosts cannot reach each other:", *(line for each in lines.values() for line in each)]),
            "Open all TCP ports between these hosts, in both directions: NCCL and gloo choose theirs at random.",
        )


def _slabs(short: EngineConfig) -> int:
    return (REQUESTS + 1) * CacheLayout.of(short).slabs_for(short.max_model_len, short.max_num_batched_tokens)


def _load_seeded(worker: Worker, report: Callable[[float], None], share: PrefetchShare = ALONE) -> None:
    weights = worker.runner.model.context.weights
    targets = list(weights.targets)
    worker.load(report, share)
    fill_seeded(targets, weights.device)


def _run_alone(config: EngineConfig, device: Device, announce: Callable[[str], Callable[[float], None]]) -> Scores:
    """With no collective, no graph and the plainest backend."""
    report, slabs = announce("running a few layers on one rank"), _slabs(config)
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
            outputs += scheduler.finish(worker.sample(step, worker.forward(step)).wait())
            report(0.0)
    except torch.OutOfMemoryError:
        raise Refusal(
            f"Rank 0 has too little memory to run {config.model.num_layers} whole layers, to compare the layout with. "
            "The backend and the collectives have passed.",
            "Free its device, or check with fewer pipeline stages.",
        ) from None
    if failed := next((output.error for output in outputs if output.error), None):
        raise Refusal(f"On rank 0 alone, a request failed. {failed}")
    return Scores.of(outputs)
