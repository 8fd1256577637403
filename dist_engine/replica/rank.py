"""A rank's life, from its start to its place in the step loop."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import closing

import msgspec
import torch

from dist_engine.attention.checker.choice import Choice, choose_backend
from dist_engine.attention.checker.requirements import Requirements
from dist_engine.attention.checker.stages import check_backend
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.config.engine import EngineConfig
from dist_engine.executors.channels import Link
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import Place, TokenLayout
from dist_engine.parallel.selftest import prove_collectives
from dist_engine.protocol import Checked, LoadWeights, Progress, Ready
from dist_engine.replica.leader import Leader
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.worker.device import Device
from dist_engine.worker.memory import weights_too_large
from dist_engine.worker.worker import Worker, weight_bytes

_REPORT_SECONDS = 0.1


@torch.inference_mode()
def main(link: Link, payload: bytes) -> None:
    config = msgspec.msgpack.decode(payload, type=EngineConfig)
    place, device = Place.of(config, link.rank), Device(config, link.rank)
    choice = _check_attention(link, config, device)
    if (weights := weight_bytes(config, place)) > (budget := min(device.budget(), device.free())):
        raise weights_too_large(config, weights, budget)
    _phase(link, "testing collectives")
    with closing(Groups.connect(config, place, link.store_path)) as groups:
        for name, group in (("TP", groups.tp), ("DCP", groups.dcp), ("DP", groups.dp)):
            prove_collectives(name, group, device.torch)
        link.send(Checked(choice.name, choice.notes))
        go_ahead = link.receive()
        assert isinstance(go_ahead, LoadWeights)
        worker = Worker(config, place, groups, device, choice.backend, _phase(link, "loading weights"))
        blocks = _prepare_cache(link, config, worker)
        link.send(
            Ready(
                pid=os.getpid(),
                host=socket.gethostname(),
                device=str(device.torch),
                kv_cache_tokens=blocks * TokenLayout.of(config).span,
                kv_cache_bytes=blocks * worker.cache_spec.block_bytes,
                graphs=len(worker.graphs.sizes) if worker.graphs else 0,
            )
        )
        if place.tp_rank == 0:
            link.lead(place.tp_ranks[1:])
            Leader(link, _scheduler(config, blocks), worker, groups.leaders).run()
        for plan in link.follow():
            worker.launch(plan)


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


def _check_attention(link: Link, config: EngineConfig, device: Device) -> Choice:
    def examine(name: str, variant: EngineConfig) -> tuple[AttentionBackend | None, dict[int, Verdict]]:
        _phase(link, f"checking attention backend {name}")
        backend, verdict = check_backend(name, Requirements.of(variant, link.rank, device.torch))
        return backend, dict(enumerate(link.gather(verdict, Verdict)))

    return choose_backend(config, examine)


def _prepare_cache(link: Link, config: EngineConfig, worker: Worker) -> int:
    # Ranks can share a device, so each measures only once all have finished the stage before.
    link.gather(True, bool)
    _phase(link, "sizing the KV cache")
    worker.profile()
    link.gather(True, bool)
    blocks = min(link.gather(worker.most_blocks(), int))
    worker.allocate_cache(blocks, _phase(link, "capturing CUDA graphs" if worker.graphs else "allocating the KV cache"))
    return blocks


def _scheduler(config: EngineConfig, blocks: int) -> Scheduler:
    return Scheduler(
        TokenLayout.of(config),
        blocks,
        max_running=config.max_num_seqs,
        token_budget=config.max_num_batched_tokens,
        prefix_caching=config.settings.enable_prefix_caching,
        long_rope_after=config.model.rope.long_after,
    )
