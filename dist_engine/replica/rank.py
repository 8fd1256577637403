"""A rank's life, from its start to its place in the step loop."""

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import msgspec
import torch

from dist_engine.attention import registry
from dist_engine.attention.checker.choice import SelectedBackend, choose_backend
from dist_engine.attention.checker.requirements import Requirements
from dist_engine.attention.checker.stages import check_backend
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.config.engine import EngineConfig
from dist_engine.executors.channels import Link
from dist_engine.executors.network import check_interfaces
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank, TokenLayout
from dist_engine.parallel.selftest import prove_collectives
from dist_engine.protocol import Checked, LoadWeights, Progress, Ready
from dist_engine.replica.collector import calm_collector
from dist_engine.replica.grammars import Grammars
from dist_engine.replica.loop import Leader, follow
from dist_engine.replica.store import LinkStore
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.worker.device import Device
from dist_engine.worker.memory import weights_too_large
from dist_engine.worker.worker import Worker, weight_bytes

_REPORT_SECONDS = 0.1
# A step takes no further prompts once it would last this long, if it has the tokens to keep the GPU busy.
_STEP_SECONDS = 0.04
_EFFICIENT_TOKENS = 2048


@torch.inference_mode()
def main(link: Link, payload: bytes) -> None:
    config = msgspec.msgpack.decode(payload, type=EngineConfig)
    place, address = ParallelRank.of(config, link.rank), link.address
    check_interfaces(config.device)
    # Ranks that start together on one device share what is free on it.
    spot = f"{address.ip} {address.gpu}"
    device = Device(config, link.rank, address.gpu, link.gather(spot, str).count(spot))
    choice = _check_attention(link, config, device)
    if (weights := weight_bytes(config, place)) > (budget := min(device.budget(), device.free())):
        raise weights_too_large(config, weights, budget)
    _phase(link, "testing collectives")
    store = LinkStore(link)
    with closing(Groups.connect(config, place, store, address.ip)) as groups:
        for name, group in (("TP", groups.tp), ("DCP", groups.dcp), ("DP", groups.dp)):
            prove_collectives(name, group, device.torch)
        link.send(Checked(choice.name, choice.notes + device.notes()))
        go_ahead = link.receive()
        assert isinstance(go_ahead, LoadWeights)
        _fetch_weights(link, config)
        report = _phase(link, "loading weights")
        worker = Worker(config, place, groups, device, choice.backend)
        link.gather(True, bool)  # no collective may wait for another host's download
        worker.load(report)
        blocks = _prepare_cache(link, config, worker)
        ready = Ready(
            pid=os.getpid(),
            host=socket.gethostname(),
            address=address.ip,
            device=str(device.torch),
            kv_cache_tokens=blocks * TokenLayout.of(config).span,
            kv_cache_bytes=blocks * worker.cache_spec.block_bytes,
            graphs=len(worker.graphs.sizes) if worker.graphs else 0,
        )
        link.join_replica(place.tp_ranks)
        if threading.current_thread() is threading.main_thread():
            calm_collector()
        link.send(ready)
        if place.tp_rank == 0:
            scheduler = _scheduler(config, blocks, worker.tokens_per_second)
            Leader(link, scheduler, worker, groups.leaders, Grammars(config.model.vocab_size)).run()
        follow(link, worker)


def _fetch_weights(link: Link, config: EngineConfig) -> None:
    """On a host that lacks them this is a download, which may outlast the start-up deadline."""
    with ThreadPoolExecutor(1) as pool:
        files = pool.submit(config.files.weights, config.settings.load_format)
        while wait([files], timeout=1).not_done:
            link.send(Progress("downloading weights"))
        files.result()


def _phase(link: Link, name: str) -> Callable[[float], None]:
    """Announce a phase, and return the function that reports how much of it is done."""
    link.send(Progress(name))
    last = time.monotonic()

    def report(done: float) -> None:
        nonlocal last
        if done == 1 or time.monotonic() - last > _REPORT_SECONDS:
            last = time.monotonic()
            link.send(Progress(name, done))

    return report


def _check_attention(link: Link, config: EngineConfig, device: Device) -> SelectedBackend:
    def examine(name: str, variant: EngineConfig) -> tuple[AttentionBackend | None, dict[int, Verdict]]:
        _phase(link, f"checking attention backend {name}")
        backend, verdict = check_backend(name, Requirements.of(variant, link.rank, device.torch))
        return backend, dict(enumerate(link.gather(verdict, Verdict)))

    # Ranks on different kinds of GPU would each try the backends in an order of their own.
    order, *_ = link.gather(registry.auto_order(config.device), list[str])
    return choose_backend(config, examine, order)


def _prepare_cache(link: Link, config: EngineConfig, worker: Worker) -> int:
    # Ranks can share a device, so each measures only once all have finished the stage before.
    link.gather(True, bool)
    _phase(link, "sizing the KV cache")
    worker.profile()
    link.gather(True, bool)
    blocks = min(link.gather(worker.most_blocks(), int))
    worker.allocate_cache(blocks, _phase(link, "capturing CUDA graphs" if worker.graphs else "allocating the KV cache"))
    return blocks


def _scheduler(config: EngineConfig, blocks: int, tokens_per_second: float | None) -> Scheduler:
    enough = None
    if tokens_per_second and not config.settings.max_num_batched_tokens:
        enough = max(int(tokens_per_second * _STEP_SECONDS), _EFFICIENT_TOKENS)
    return Scheduler(
        TokenLayout.of(config),
        blocks,
        max_running=config.max_num_seqs,
        token_budget=config.max_num_batched_tokens,
        prefix_caching=config.settings.enable_prefix_caching,
        long_rope_after=config.model.rope.long_after,
        enough_tokens=enough,
    )
