"""A rank's life, from its start to its place in the step loop."""

import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from dist_engine import __version__
from dist_engine.attention.checker.choice import SelectedBackend, by_rank, choose_backend
from dist_engine.attention.checker.requirements import Requirements
from dist_engine.attention.checker.stages import check_backend
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.attention.registry import Candidates
from dist_engine.cache.keys import engine_seed
from dist_engine.cache.layout import CacheLayout, group_capacities
from dist_engine.config.engine import EngineConfig
from dist_engine.config.file_stamps import unchanged
from dist_engine.config.files import ModelFiles
from dist_engine.executors.network import check_interfaces
from dist_engine.host_memory import free_host_memory
from dist_engine.kv_events.source import EventSource
from dist_engine.models.drafter_loader import drafter_bytes, has_drafter
from dist_engine.models.loader import weight_bytes
from dist_engine.models.prefetch import PrefetchShare
from dist_engine.parallel.exchange_trials import prepare_exchange
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.parallel.transports import Transport, bounded_polls, prepare_groups
from dist_engine.parallel.workload import CollectiveWorkload
from dist_engine.protocol import Checked, LoadWeights, Progress, Ready
from dist_engine.replica.collector import owns_process, tune_gc
from dist_engine.replica.host_store import HostStore
from dist_engine.replica.link import Link
from dist_engine.replica.loop import EngineCore, follow
from dist_engine.replica.rendezvous import LinkStore
from dist_engine.replica.weight_calls import WeightCalls
from dist_engine.replica.weights_digest import weights_digest
from dist_engine.scheduler.images import ImageScheduler
from dist_engine.scheduler.policy import ChunkLimit
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.scheduler.speculation import Speculator, StepTimes
from dist_engine.store.client import StoreClient
from dist_engine.structured.manager import StructuredOutputManager
from dist_engine.worker.device import Device
from dist_engine.worker.memory import longest_request, weights_too_large
from dist_engine.worker.worker import Worker, prove_kernels

# A step takes no further prompts once it would last this long, if it has the tokens to keep the GPU busy.
_STEP_SECONDS = 0.04
_EFFICIENT_TOKENS = 2048


LoadFunction = Callable[[Worker, Callable[[float], None], PrefetchShare], None]


class ProvenRank(NamedTuple):
    """What a rank has before it reads a weight."""

    device: Device
    attention: SelectedBackend
    groups: Groups
    transports: list[Transport]
    notes: list[str]  # for the start-up log
    rendezvous: LinkStore  # the groups call it, and do not keep it alive


@torch.inference_mode()
def main(link: Link, payload: bytes, cleanup: ExitStack) -> None:
    """Run a rank. `cleanup` is undone only once an error has been reported, since closing an NCCL group can block."""
    config = msgspec.msgpack.decode(payload, type=EngineConfig)
    device = open_device(link, config)
    proven = prove(link, config, device, cleanup)
    host_store = HostStore.open(link, config, device.torch, cleanup) if config.store else None
    serve(link, config, proven, host_store=host_store)


def open_device(link: Link, config: EngineConfig) -> Device:
    check_interfaces(config.device)
    # Ranks that start together on one device share what is free on it.
    device_key = f"{link.address.ip} {link.address.gpu}"
    ranks_on_device = link.gather(device_key, str).count(device_key)
    return Device(config, link.rank, link.address.gpu, ranks_on_device)


def prove(link: Link, config: EngineConfig, device: Device, cleanup: ExitStack) -> ProvenRank:
    """Check all that needs no weights: the attention backend, the memory, the collectives and the kernels."""
    rank = ParallelRank.of(config, link.rank)
    ip = link.address.ip
    selected = _check_attention(link, config, device)
    weights = weight_bytes(config, rank) + drafter_bytes(config, rank)
    budget = min(device.budget(), device.free())
    if weights > budget:
        raise weights_too_large(config, weights, budget)

    link.announce("connecting its groups")
    rendezvous = LinkStore(link)
    groups = Groups.connect(config, rank, rendezvous, ip)
    cleanup.callback(groups.close)
    workload = CollectiveWorkload.of(config, rank, device.torch)
    transports = prepare_groups(config, groups, workload, ip, link.announce)
    exchange_notes = prepare_exchange(groups.dp, workload, link.announce)
    kernel_notes = prove_kernels(config, groups, device.torch)
    notes = [*config.notes, *selected.notes, *kernel_notes, *map(str, transports), *exchange_notes]
    return ProvenRank(
        device=device, attention=selected, groups=groups, transports=transports, notes=notes, rendezvous=rendezvous
    )


def serve(
    link: Link,
    config: EngineConfig,
    proven: ProvenRank,
    load: LoadFunction = Worker.load,
    host_store: HostStore | None = None,
) -> None:
    """Wait for the coordinator's go-ahead, load the model, allocate the cache, and run steps for ever."""
    rank = ParallelRank.of(config, link.rank)
    groups = proven.groups
    link.send(Checked(proven.attention.name, proven.notes))
    go_ahead = link.receive()
    assert isinstance(go_ahead, LoadWeights)

    worker, digest = _load_worker(link, config, proven, load)
    slabs = _prepare_cache(link, config, worker)
    ready = _ready_message(link, config, proven, worker, slabs)
    ready.key_seed = _key_seed(config, proven, digest)
    speculator = _speculator(config, worker) if config.speculation and rank.in_last_stage else None
    link.join_replica(rank.replica_ranks, rank.tp)
    store = None
    if host_store:
        ready.store = host_store.info
        store = host_store.connect_leader(link) if rank.is_leader else None
        worker.runner.copier = host_store.start_copier(link, worker.runner.memory)
        host_store.memory.pin_in_background()
    if owns_process():
        tune_gc()
    weight_calls = WeightCalls(link, config, worker, proven.device.torch)
    link.send(ready)
    with bounded_polls(groups, config.settings.stall_timeout):
        if rank.is_leader:
            scheduler = _scheduler(config, slabs, worker.tokens_per_second, speculator, ready.key_seed, store)
            grammars = StructuredOutputManager(config.model.vocab_size)
            events = EventSource(CacheLayout.of(config), scheduler.cache_groups, store) if config.kv_events else None
            weight_calls.set_digest = partial(_set_digest, config, proven, scheduler)
            EngineCore(link, scheduler, worker, groups.leaders, grammars, config.pp, events, weight_calls).run()
        follow(link, worker, weight_calls, samples=rank.in_last_stage)


def _load_worker(link: Link, config: EngineConfig, proven: ProvenRank, load: LoadFunction) -> tuple[Worker, bytes]:
    """Return the worker with its weights, and their digest if the keys need one."""
    rank = ParallelRank.of(config, link.rank)
    needs_digest = config.store is not None and config.store.outlives_engine
    checkpoints = [config.files]
    if (has_drafter(config, rank) or needs_digest) and config.speculation and config.speculation.files:
        checkpoints.append(config.speculation.files)
    for files in checkpoints:
        _fetch_weights(link, config, files)

    def weight_files() -> list[Path]:
        return [path for files in checkpoints for path in files.weights(config.settings.load_format)]

    with unchanged(weight_files):
        report = link.announce("loading weights")
        worker = Worker(config, rank, proven.groups, proven.device, proven.attention.backend)
        # No collective may wait for another host's download. This also makes the ranks' watches on the files overlap.
        share = _share_files(link, config, rank)
        load(worker, report, share)
        digest = weights_digest(link, weight_files()) if needs_digest else b""
    return worker, digest


def _share_files(link: Link, config: EngineConfig, rank: ParallelRank) -> PrefetchShare:
    """Wait for all ranks, and return this one's place among those of its host and pipeline stage."""
    place = f"{link.address.ip} {rank.stage}"
    places = link.gather((link.rank, place), tuple[int, str])
    neighbours = [other for other, other_place in places if other_place == place]
    # A host that has only some of the experts reads nothing ahead: whole files would be mostly other hosts' experts.
    has_some_experts = config.settings.enable_expert_parallel and len(neighbours) < config.ep_size
    window = 0 if has_some_experts else free_host_memory() // 4
    return PrefetchShare(neighbours.index(link.rank), len(neighbours), window)


def _ready_message(link: Link, config: EngineConfig, proven: ProvenRank, worker: Worker, slabs: int) -> Ready:
    longest = longest_request(config, slabs)
    return Ready(
        pid=os.getpid(),
        host=socket.gethostname(),
        address=link.address.ip,
        device=str(proven.device.torch),
        kv_cache_tokens=CacheLayout.of(config).capacity(slabs, longest),
        kv_cache_bytes=slabs * worker.runner.memory.slab_bytes,
        kv_cache_groups=group_capacities(config, slabs, longest),
        max_model_len=longest,
        graphs=worker.runner.num_decode_graphs,
        weights_checksum=worker.updater.checksum,
    )


def _key_seed(config: EngineConfig, proven: ProvenRank, digest: bytes) -> bytes:
    """Return the seed of the prefix cache's keys."""
    platform = [proven.attention.name, f"dist-engine {__version__}", f"torch {torch.__version__}"]
    if config.device == "cuda":
        import triton

        platform += [torch.cuda.get_device_name(proven.device.torch), f"triton {triton.__version__}"]
    return engine_seed(config, platform, digest)


def _set_digest(config: EngineConfig, proven: ProvenRank, scheduler: Scheduler, digest: bytes) -> bytes:
    """Give later requests the keys of other weights, and return their seed."""
    seed = _key_seed(config, proven, digest)
    scheduler.set_key_seed(seed)
    return seed


def _fetch_weights(link: Link, config: EngineConfig, files: ModelFiles) -> None:
    """Download the weights if this host lacks them. Reports progress meanwhile, or start-up would time out."""
    with ThreadPoolExecutor(1) as pool:
        fetched = pool.submit(files.weights, config.settings.load_format)
        while wait([fetched], timeout=1).not_done:
            link.send(Progress("downloading weights"))
        fetched.result()


def _check_attention(link: Link, config: EngineConfig, device: Device) -> SelectedBackend:
    """Choose, with the other ranks, an attention backend that passes its checks on all of them."""

    def examine(name: str, variant: EngineConfig) -> tuple[AttentionBackend | None, dict[int, Verdict]]:
        link.announce(f"checking attention backend {name}")
        backend, verdict = check_backend(name, Requirements.of(variant, link.rank, device.torch))
        return backend, by_rank(link.gather(verdict, Verdict))

    # Ranks with other GPUs or other packages would each try backends of their own.
    candidates_by_rank = link.gather(Candidates.here(config.device), Candidates)
    return choose_backend(config, examine, Candidates.agreed(candidates_by_rank))


def _prepare_cache(link: Link, config: EngineConfig, worker: Worker) -> int:
    """Size and allocate the cache, and capture the graphs. Returns the number of slabs, which all ranks share."""
    # Ranks can share a device, so each measures only once all have finished the stage before.
    link.barrier()
    link.announce("sizing the KV cache")
    worker.profile()
    link.barrier()
    slabs = min(link.gather(worker.most_slabs(), int))
    link.announce("allocating the KV cache")
    worker.allocate_cache(slabs)
    worker.capture_graphs(link.announce)
    worker.reserve_step_memory()
    return slabs


def _speculator(config: EngineConfig, worker: Worker) -> Speculator:
    step_times = map(StepTimes, worker.time_decodes())
    return Speculator(config, *step_times, drafts_share_keys=worker.runner.target.builder.sharing.can_pay)


def _scheduler(
    config: EngineConfig,
    slabs: int,
    tokens_per_second: float | None,
    speculator: Speculator | None,
    key_seed: bytes,
    store: StoreClient | None,
) -> Scheduler:
    settings = config.settings
    enough_tokens = None
    if tokens_per_second:
        enough_tokens = max(int(tokens_per_second * _STEP_SECONDS), _EFFICIENT_TOKENS)
    return Scheduler(
        CacheLayout.of(config),
        slabs,
        max_running=config.max_num_seqs,
        token_budget=config.max_num_batched_tokens,
        prefix_caching=settings.enable_prefix_caching,
        long_rope_after=config.model.long_rope_after,
        enough_tokens=enough_tokens,
        stages=config.pp,
        speculator=speculator,
        key_seed=key_seed,
        chunk_limit=ChunkLimit(settings.long_prefill_token_threshold, settings.long_prefill_token_threshold_adaptive),
        store=store,
        max_loras=config.lora.max_loras if config.lora else 0,
        images=ImageScheduler(config.vision, config.max_num_batched_tokens) if config.vision else None,
    )
