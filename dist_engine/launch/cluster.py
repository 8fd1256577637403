"""Starts an engine's ranks: launches them, waits for their checks and their weights, and logs each phase."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dist_engine import __version__
from dist_engine.config.engine import EngineConfig
from dist_engine.config.file_stamps import unchanged
from dist_engine.config.settings import Settings
from dist_engine.config.store import StoreConfig
from dist_engine.console import ProgressBar, log, start_log
from dist_engine.coordinator.coordinator import Coordinator
from dist_engine.errors import EngineError, counted
from dist_engine.kv_events.publisher import Publishers
from dist_engine.launch.machine import set_up
from dist_engine.protocol import Output, Ready, StoreInfo, Vocabulary
from dist_engine.store.peer.requirements import check_requirements


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """An engine's ranks, once they are ready."""

    config: EngineConfig  # with the context length that is in force
    coordinator: Coordinator
    attention_backend: str
    kv_cache_tokens: int  # in each replica


def start_cluster(
    settings: Settings,
    cleanup: ExitStack,
    *,
    offline: bool,
    load_vocabulary: Callable[[EngineConfig], Vocabulary | None],
    on_outputs: Callable[[list[Output]], None],
    on_failure: Callable[[EngineError], None],
) -> Cluster:
    """Start the ranks, and return when they are ready. Closing `cleanup` ends them.

    `load_vocabulary` takes seconds, so it is called while the ranks load their weights. The other two callbacks are
    called on the coordinator's thread.
    """
    start_log()
    log.info("dist-engine %s", __version__)
    started = time.monotonic()
    check_requirements(settings)
    config, executor = set_up(settings, cleanup)
    if offline:
        config = config.for_offline()
    publishers = None
    if config.kv_events:
        publishers = Publishers(config.kv_events)
        cleanup.callback(publishers.close)
        publishers.open(config.dp)
    coordinator = Coordinator(config, executor, on_outputs, on_failure, publishers=publishers)
    cleanup.callback(coordinator.close)
    _log_layout(config)

    startup = coordinator.fleet.first_startup
    with unchanged(partial(_config_files, config)):  # or new weights could be read with the old config
        attention_backend = _check_attention(config, coordinator)
        if executor.shares_files:  # download once, and here, where no deadline runs
            config.files.weights(config.settings.load_format)
        coordinator.load()
        with ProgressBar() as bar:
            bar.show("loading weights", 0)  # the ranks may be done with that before the vocabulary is read
            vocabulary = load_vocabulary(config)
            coordinator.await_ready(
                lambda: bar.show(startup.shown_progress.phase, startup.shown_progress.done), vocabulary
            )
        if config.fits_context_to_memory:
            # The length is fixed from here on: a replica that restarted with less could not take over every request.
            config = config.limited_to(min(ready.max_model_len for ready in startup.ready.values()))
            coordinator.restart_with(config)

    ready = startup.first_ready
    _log_cache(ready, config.max_model_len)
    if config.store and ready.store:
        _log_store(config.store, ready.store)
        if config.store.disk_folder:
            cleanup.callback(coordinator.flush_store)
    log.info("Engine ready in %.1f s, with %s CUDA graphs", time.monotonic() - started, ready.graphs or "no")
    return Cluster(
        config=config,
        coordinator=coordinator,
        attention_backend=attention_backend,
        kv_cache_tokens=ready.kv_cache_tokens,
    )


def _config_files(config: EngineConfig) -> list[Path]:
    """The configs of the model and its drafter, where those are folders. A commit on the hub cannot change."""
    checkpoints = [config.files]
    if config.speculation and config.speculation.files:
        checkpoints.append(config.speculation.files)
    paths = [Path(files.name, name) for files in checkpoints for name in ("config.json", "hf_quant_config.json")]
    return [path for path in paths if path.is_file()]


def _check_attention(config: EngineConfig, coordinator: Coordinator) -> str:
    """Launch the ranks, and wait until each has checked its attention backend. Returns the backend's name."""
    log.info("Starting the ranks and checking attention backend %s", config.attention_backend)
    coordinator.check()
    startup = coordinator.fleet.first_startup
    notes = [note for checked in startup.checked.values() for note in checked.notes]
    for note in dict.fromkeys(notes):  # once each, however many ranks made it
        log.info("%s", note)
    backend = startup.checked[startup.ranks[0]].backend
    log.info("Attention backend: %s, which passed every check on every rank", backend)
    return backend


def _log_layout(config: EngineConfig) -> None:
    settings = config.settings
    log.info("Model %s (%s) in %s on %s", settings.model, config.model.architecture, config.dtype, config.device)
    log.info("Layout: %s, on %s", config.layout, counted(settings.ranks, "rank"))
    if config.kv_events:
        log.info("KV events go to %s. Whoever receives them can read every prompt", config.kv_events.endpoint)
    if config.pp > 1:
        log.info("Layers in each stage: %s", ", ".join(str(len(layers)) for layers in config.stages))
    if config.dcp > 1 and config.tp <= config.model.num_kv_heads:
        log.info(
            "Plain TP would cache no copies of this model's %d KV heads, so DCP can only even out their split",
            config.model.num_kv_heads,
        )


def _log_cache(ready: Ready, max_model_len: int) -> None:
    tokens = ready.kv_cache_tokens
    log.info(
        f"KV cache: {tokens:,} tokens in each replica, {ready.kv_cache_bytes / 2**30:.2f} GiB on a rank. "
        f"That is {tokens / max_model_len:.1f} requests of {max_model_len:,} tokens"
    )
    if len(ready.kv_cache_groups) > 1 or ready.kv_cache_groups[0].window:
        log.info("Full of those, it holds %s", ", and ".join(map(str, ready.kv_cache_groups)))


def _log_store(config: StoreConfig, first_host: StoreInfo) -> None:
    log.info(f"Store: {first_host.memory_bytes / 2**30:.2f} GiB on the first host, for {first_host.tokens:,} tokens")
    if config.disk_folder:
        log.info("Behind it, up to %.2f GiB in %s", config.disk_bytes / 2**30, config.disk_folder)
