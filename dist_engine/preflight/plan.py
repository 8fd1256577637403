"""Which layouts fit a number of GPUs, worked out by the engine's own layout code with no GPU and no weights."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from dist_engine.attention.contract import LayerShape
from dist_engine.attention.shapes import RankShapes
from dist_engine.cache.layout import CacheLayout, group_capacities
from dist_engine.config.engine import EngineConfig
from dist_engine.config.stages import max_stages
from dist_engine.models.drafter_loader import drafter_bytes
from dist_engine.models.loader import weight_bytes
from dist_engine.parallel.layout import ParallelRank
from dist_engine.preflight.speed import Hardware, RankWeights, Speed, SpeedModel, Workload
from dist_engine.protocol import GroupCapacity
from dist_engine.worker import memory
from dist_engine.worker.cache_memory import CacheMemory

_MIN_DCP_GAIN = 1.05  # a DCP size is listed only if it caches this many times the tokens of a smaller one


@dataclass(frozen=True)
class Estimate:
    """A layout, what it would hold, and how fast it would be."""

    tp: int
    dcp: int
    pp: int
    dp: int
    expert_parallel: bool
    num_groups: int  # of replicas that fail together
    failover: bool  # whether other replicas serve on when one dies
    # These two are for the fullest GPU.
    weight_bytes: int
    kv_cache_bytes: int
    drafter_bytes: int  # among the weights of a GPU in the last stage
    kv_cache_tokens: int  # in each replica
    kv_cache_groups: list[GroupCapacity]
    max_model_len: int  # the longest request that fits, up to the one asked for
    fits: bool
    # These three are as in `Speed`.
    token_seconds: float
    batch_size: int
    throughput: float

    @property
    def total_tokens(self) -> int:
        return self.dp * self.kv_cache_tokens

    @property
    def ep_size(self) -> int:
        return self.tp * self.dp // self.num_groups

    @property
    def flags(self) -> str:
        """The flags of `serve` that choose this layout."""
        sizes = {"tensor": self.tp, "decode-context": self.dcp, "pipeline": self.pp, "data": self.dp}
        words = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
        if self.expert_parallel:
            words.append(f"--expert-parallel-size {self.ep_size}" if self.failover else "--enable-expert-parallel")
        return " ".join(words)


class Planner:
    """`fixed` has the layout settings that the user gave, which every layout must have."""

    def __init__(self, config: EngineConfig, hardware: Hardware, workload: Workload, fixed: Mapping[str, Any]) -> None:
        self._config = config
        self._hardware = hardware
        self._workload = workload
        self._fixed = fixed
        self._rank_weights: dict[tuple[int, int], RankWeights] = {}  # by TP and EP size
        self._weight_bytes: dict[Hashable, int] = {}

    def estimates(self) -> list[Estimate]:
        """Return every layout that uses all the GPUs, but for DCP sizes that hold hardly more than a smaller one."""
        config = self._config
        gpus = self._hardware.gpus
        max_tp = config.model.num_heads
        if config.speculation and config.speculation.model:  # a drafter is split like its target
            max_tp = min(max_tp, config.speculation.model.num_heads)
        estimates: list[Estimate] = []
        for pp in self._allowed("pipeline_parallel_size", _divisors(gpus, max_stages(config.model))):
            for tp in self._allowed("tensor_parallel_size", _divisors(gpus // pp, max_tp)):
                for dp in self._allowed("data_parallel_size", [gpus // (pp * tp)]):
                    sizes = {"pipeline_parallel_size": pp, "tensor_parallel_size": tp, "data_parallel_size": dp}
                    for layout in self._for_each_expert_group(_with_settings(config, **sizes)):
                        estimates += self._for_each_dcp(layout)
        return estimates

    def _allowed(self, setting: str, values: list[Any]) -> list[Any]:
        return [value for value in values if value == self._fixed.get(setting, value)]

    def _for_each_expert_group(self, config: EngineConfig) -> Iterator[EngineConfig]:
        is_asked_for = self._config.settings.enable_expert_parallel
        if not is_asked_for:
            yield config
        if not config.model.is_moe or self._fixed.get("enable_expert_parallel") is False:
            return
        # Within one replica, whole experts take the same memory as slices. So that is listed only on request.
        replica_counts = [count for count in _divisors(config.dp, config.dp) if count > 1 or is_asked_for]
        for ep_size in self._allowed("expert_parallel_size", [config.tp * count for count in replica_counts]):
            yield _with_settings(config, enable_expert_parallel=True, expert_parallel_size=ep_size)

    def _for_each_dcp(self, config: EngineConfig) -> Iterator[Estimate]:
        most_tokens = -1
        for dcp in self._allowed("decode_context_parallel_size", _divisors(config.tp, config.tp)):
            estimate = self.predict(_with_settings(config, decode_context_parallel_size=dcp))
            if estimate.kv_cache_tokens > _MIN_DCP_GAIN * most_tokens:
                yield estimate
                most_tokens = estimate.kv_cache_tokens
            if not estimate.kv_cache_tokens:  # the weights do not fit, and DCP saves none of them
                return

    def predict(self, config: EngineConfig) -> Estimate:
        ranks = _fullest_ranks(config)
        drafters = {rank: drafter_bytes(config, rank) for rank in ranks}
        weights = {rank: self._target_bytes(config, rank) + drafters[rank] for rank in ranks}
        caches = {rank: CacheMemory(config, rank) for rank in ranks}
        slabs = min(self._num_slabs(config, rank, caches[rank], weights[rank]) for rank in ranks)
        longest = memory.longest_request(config, slabs)
        num_groups = config.dp // config.ep_replicas
        speed = self._speed(config, slabs)
        return Estimate(
            tp=config.tp,
            dcp=config.dcp,
            pp=config.pp,
            dp=config.dp,
            expert_parallel=config.settings.enable_expert_parallel,
            num_groups=num_groups,
            failover=num_groups > 1,
            weight_bytes=max(weights.values()),
            kv_cache_bytes=slabs * max(cache.slab_bytes for cache in caches.values()),
            drafter_bytes=max(drafters.values()),
            kv_cache_tokens=CacheLayout.of(config).capacity(slabs, max(longest, 1)),
            kv_cache_groups=group_capacities(config, slabs, max(longest, 1)),
            max_model_len=longest,
            fits=longest > 1 if config.fits_context_to_memory else longest == config.max_model_len,
            **speed._asdict(),
        )

    def _target_bytes(self, config: EngineConfig, rank: ParallelRank) -> int:
        """Count a rank's weights once for all DCP sizes that give it the same heads, since that is slow."""
        attentions = RankShapes.of_each_attention(config, rank)
        heads = tuple((shapes.own.query, shapes.group.kv) for shapes in attentions)
        key = (config.tp, config.pp, config.ep_size, rank.rank, heads)
        if key not in self._weight_bytes:
            self._weight_bytes[key] = weight_bytes(config, rank)
        return self._weight_bytes[key]

    def _num_slabs(self, config: EngineConfig, rank: ParallelRank, cache: CacheMemory, weights: int) -> int:
        """Return the size of a rank's cache. It is 0 if a size that the user has set does not fit."""
        gpu_bytes = self._hardware.gpu_bytes
        taken = weights + memory.estimate_working_bytes(config, rank)
        settings = config.settings
        set_bytes = (settings.num_gpu_blocks_override or 0) * cache.block_bytes or settings.kv_cache_memory_bytes
        if not set_bytes:
            return memory.slabs_in(cache, memory.gpu_budget(config, gpu_bytes) - taken)
        has_room = taken + set_bytes + memory.outside_torch(config) <= gpu_bytes
        return set_bytes // cache.slab_bytes if has_room else 0

    def _speed(self, config: EngineConfig, slabs: int) -> Speed:
        sharding = (config.tp, config.ep_size)
        if sharding not in self._rank_weights:
            self._rank_weights[sharding] = RankWeights.of(_with_settings(config, pipeline_parallel_size=1))
        num_fitting = int(CacheLayout.of(config).num_requests(slabs, sum(self._workload)))
        batch_size = min(max(num_fitting, 1), config.max_num_seqs)
        return SpeedModel(config, self._rank_weights[sharding], self._hardware).estimate(self._workload, batch_size)


def _with_settings(config: EngineConfig, **changes: Any) -> EngineConfig:
    return structs.replace(config, settings=replace(config.settings, **changes))


def _divisors(number: int, largest: int) -> list[int]:
    return [size for size in range(1, min(number, largest) + 1) if number % size == 0]


def _fullest_ranks(config: EngineConfig) -> list[ParallelRank]:
    """The ranks of a replica that could be the first to run out of memory.

    Widths and experts are dealt longest first, so a stage's first rank with each count of heads is its fullest.
    """
    first_of_kind: dict[tuple[int, tuple[LayerShape, ...]], ParallelRank] = {}
    for index in range(config.settings.replica_size):
        rank = ParallelRank.of(config, index)
        layers: list[LayerShape] = []
        for shapes in RankShapes.of_each_attention(config, rank):
            layers += [shapes.own_layer, shapes.group_layer]
        first_of_kind.setdefault((rank.stage, tuple(layers)), rank)
    return list(first_of_kind.values())
