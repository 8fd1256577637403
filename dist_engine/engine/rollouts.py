"""The caller's side of pausing, sleeping and updating the weights. Each method returns once the engine has done it."""

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, get_args

from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import ModelFiles
from dist_engine.coordinator.coordinator import Coordinator
from dist_engine.coordinator.operations import Operation
from dist_engine.coordinator.rollouts import PauseMode
from dist_engine.errors import EngineFailure, InvalidRequest
from dist_engine.weight_commands import MEMORY_TAGS, TensorSpec, TrainerGroup

Result = TypeVar("Result")
# A folder, or tensors by their names, or pairs of a name and a tensor.
WeightSource = str | PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
_MAX_VERSION_NAME = 256


class RolloutControl:
    """Thread-safe."""

    def __init__(self, config: EngineConfig, coordinator: Coordinator, wait: Callable[[Future[Any]], Any]) -> None:
        """`wait` returns a future's result, unless the engine ends first."""
        self._config = config
        self._coordinator = coordinator
        self._rollouts = coordinator.rollouts
        self._updates = coordinator.rollouts.updates
        self._wait = wait
        self._updating = threading.Lock()  # since an update from tensors is many operations
        self._trainer: TrainerGroup | None = None
        self._last_specs: dict[int, list[TensorSpec]] = {}  # by the trainer's rank that sent them

    def _run(self, operation: Operation[Result]) -> Result:
        return self._wait(self._coordinator.operate(operation))

    def check_serving(self) -> None:
        """Raise if the engine would refuse a request."""
        refusal = self._rollouts.gate.refusal
        if refusal:
            raise EngineFailure(refusal)

    # Pausing and sleeping.

    def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        _check_mode(mode)
        self._run(self._rollouts.pause(mode, clear_cache))

    def resume(self) -> None:
        self._run(self._rollouts.resume())

    def is_paused(self) -> bool:
        return self._rollouts.gate.is_paused

    def sleep(self, level: int, mode: PauseMode) -> None:
        _check_mode(mode)
        if level not in (0, 1, 2):
            raise InvalidRequest(f"level is {level!r:.60}, and must be 0, 1 or 2.", "level")
        if level and not self._config.settings.enable_sleep_mode:
            raise InvalidRequest(f"Sleep at level {level} needs an engine that started with --enable-sleep-mode.")
        self._run(self._rollouts.sleep(level, mode))

    def wake_up(self, tags: Iterable[Any] | None) -> bool:
        wanted = MEMORY_TAGS if tags is None else frozenset(tags) - {"scheduling"}  # vLLM's tag for level 0
        if not wanted <= MEMORY_TAGS:
            raise InvalidRequest('tags is a list that can hold "weights" and "kv_cache".', "tags")
        return self._run(self._rollouts.wake_up(wanted))

    def is_sleeping(self) -> bool:
        return self._rollouts.gate.is_sleeping

    # Updates.

    def weight_version(self) -> str:
        return self._coordinator.fleet.weights.current.name

    def rename_version(self, name: str) -> None:
        _check_name(name)
        self._run(self._updates.rename(name))

    def update_weights(self, source: WeightSource, name: str | None) -> str:
        """Return the new version's name."""
        _check_name(name)
        with self._updating:
            if isinstance(source, str | PathLike):
                return self._run(self._updates.update_from_folder(_folder(source), name))
            return self._update_from_tensors(source, name)

    def _update_from_tensors(self, source: Any, name: str | None) -> str:
        from dist_engine.engine.tensor_sender import TensorSender  # only now does this process need torch

        sender = TensorSender(source)
        updates = self._updates
        try:
            self._run(updates.start_update())
            self._run(updates.expect(sender.specs, is_whole=True))
            sender.send(
                write=lambda chunk: self._run(updates.write(chunk)),
                can_read_shared=lambda handle, contents: self._run(updates.can_read_shared(handle, contents)),
            )
        except BaseException:
            with suppress(EngineFailure):  # the engine has ended
                self._run(updates.cancel_update())
            raise
        return self._run(updates.finish_update(name))

    # vLLM's protocol for a trainer that broadcasts.

    def join_trainer(self, group: TrainerGroup | None) -> None:
        self._check_transfers()
        if group and bool(group.nccl_unique_id_b64) == bool(group.master_address and group.master_port):
            raise InvalidRequest("Give master_address and master_port, or else nccl_unique_id_b64.", "init_info")
        self._run(self._updates.join_trainer(group))
        self._trainer = group
        self._last_specs.clear()

    def start_update(self) -> None:
        self._check_transfers()
        self._run(self._updates.start_update())

    def receive_broadcast(self, specs: list[TensorSpec], source_rank: int) -> None:
        """No `specs` stand for those that this rank of the trainer sent last."""
        self._check_transfers()
        if self._trainer is None:
            raise InvalidRequest("The engine is in no trainer's group. Post to /init_weight_transfer_engine first.")
        if not 0 <= source_rank < self._trainer.rank_offset:
            raise InvalidRequest(f"src must be a rank of the trainer, below {self._trainer.rank_offset}.", "src")
        self._last_specs[source_rank] = specs or self._last_specs.get(source_rank, [])
        self._run(self._updates.receive_broadcast(self._last_specs[source_rank], source_rank))

    def finish_update(self, name: str | None) -> str:
        self._check_transfers()
        _check_name(name)
        return self._run(self._updates.finish_update(name))

    def _check_transfers(self) -> None:
        if self._config.settings.weight_transfer_config is None:
            raise InvalidRequest("""This needs a server with --weight-transfer-config '{"backend": "nccl"}'.""")


def _folder(path: str | PathLike[str]) -> ModelFiles:
    """The path is made absolute, so that it is never taken for a name on the hub."""
    if "\0" in str(path) or not str(path):
        raise InvalidRequest(f"{str(path)!r:.300} is not a folder.", "weight_dir")
    return ModelFiles(str(Path(path).absolute()))


def _check_mode(mode: str) -> None:
    if mode not in get_args(PauseMode):
        raise InvalidRequest(f"mode is {mode!r:.60}, and must be abort, wait or keep.", "mode")


def _check_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and name.isprintable() and len(name) <= _MAX_VERSION_NAME):
        raise InvalidRequest(f"A version's name is text of up to {_MAX_VERSION_NAME} characters.", "weight_version")
