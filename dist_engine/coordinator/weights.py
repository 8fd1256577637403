"""Keeps all replicas on the same weights."""

from dataclasses import dataclass

from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import ModelFiles
from dist_engine.errors import Refusal
from dist_engine.protocol import FIRST_VERSION, Ready


@dataclass(eq=False)
class WeightVersion:
    """The weights that the engine started with, or those of an update."""

    name: str
    files: ModelFiles | None  # None if they came from memory, or are dummies
    checksums: dict[int, str | None]  # by shard
    digest: bytes = b""  # an update's, from which the cache's keys derive


class ServedWeights:
    """The current version. The first one's checksums are set by the first rank to load each shard.

    Ranks at the same place in their replicas, or in their expert groups, hold the same shard.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._num_shards = config.ep_replicas * config.settings.replica_size
        files = None if config.settings.load_format == "dummy" else config.files
        self._first = WeightVersion(FIRST_VERSION, files, {})
        self.current = self._first
        self._source = repr(config.files.name)
        drafter = config.speculation.files if config.speculation else None
        if drafter and drafter != config.files:
            self._source += f" or of its drafter {drafter.name!r}"

    @property
    def is_updated(self) -> bool:
        return self.current is not self._first

    def check(self, loaded: dict[int, Ready]) -> None:
        """Raises `Refusal` if any of these ranks has loaded other weights, unless an update will replace those."""
        if self.is_updated:
            return
        for rank, ready in sorted(loaded.items()):
            shard = rank % self._num_shards
            served = self._first.checksums.setdefault(shard, ready.weights_checksum)
            if ready.weights_checksum != served:
                raise Refusal(
                    f"Rank {rank} on {ready.host} loaded other weights than the engine serves: their checksum is "
                    f"{ready.weights_checksum}, and not {served}. The weights of {self._source} have changed, or "
                    "that host's copy differs.",
                    "Put the served weights back. To serve new ones, give them to every host and update the engine.",
                )
