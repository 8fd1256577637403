"""Keeps all replicas on the weights that the engine started with."""

from dist_engine.config.engine import EngineConfig
from dist_engine.errors import Refusal
from dist_engine.protocol import Ready


class ServedWeights:
    """The checksum of each shard, as set by the first rank to load it.

    Ranks at the same place in their replicas, or in their expert groups, hold the same shard.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._num_shards = config.ep_replicas * config.settings.replica_size
        self._checksums: dict[int, str | None] = {}
        self._source = repr(config.files.name)
        drafter = config.speculation.files if config.speculation else None
        if drafter and drafter != config.files:
            self._source += f" or of its drafter {drafter.name!r}"

    def check(self, loaded: dict[int, Ready]) -> None:
        """Raises `Refusal` if any of these ranks has loaded other weights."""
        for rank, ready in sorted(loaded.items()):
            shard = rank % self._num_shards
            served = self._checksums.setdefault(shard, ready.weights_checksum)
            if ready.weights_checksum != served:
                raise Refusal(
                    f"Rank {rank} on {ready.host} loaded other weights than the engine serves: their checksum is "
                    f"{ready.weights_checksum}, and not {served}. The weights of {self._source} have changed, or "
                    "that host's copy differs.",
                    "Put the served weights back. To serve new ones, give them to every host and restart the engine.",
                )
