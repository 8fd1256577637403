"""Estimates a layout's speed from the bytes that a step reads, its FLOPs, what it sends, and a cost for each layer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec import structs

from dist_engine.attention.planners import dcp_bytes_per_token
from dist_engine.cache.retention import State
from dist_engine.cache.spec import CacheGroup, cache_groups
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import AttentionSpec, MoESpec, PoolingSpec
from dist_engine.models.loader import build_model
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank, ceil_div

# These five are fitted to an H100's times. They stand for launches, and for kernels too small to fill the GPU.
_LAYER_SECONDS = 17e-6
_MOE_SECONDS = 12e-6  # more, in a layer with experts
_BATCH_FACTOR = 2.0  # on both, for more than one token, which fewer kernels are fused for
_QUANTIZED_BANDWIDTH_SHARE = 0.85  # weights of under 16 bits are unpacked as they are read
_EXPERT_FLOPS_SHARE = 0.5  # experts' GEMMs are narrow, and their tokens are gathered and summed
# FP8 weights multiply this much faster than 16-bit ones. 4-bit ones are multiplied in 16 bits.
_FP8_SPEEDUP = 1.5
# These three are assumed: the engine has not run on several GPUs.
_LINK_LATENCY = 6e-6
_NETWORK_LATENCY = 20e-6
_PIPELINE_EFFICIENCY = 0.85  # stages are never quite even


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The GPUs to plan for. Speeds are those reached in practice by one GPU, and bandwidths are in bytes a second."""

    gpus: int
    gpus_per_node: int
    gpu_bytes: float
    memory_bandwidth: float
    flops: float  # in 16 bits
    link_bandwidth: float  # to the GPUs of its node
    network_bandwidth: float

    def collective_seconds(self, num_bytes: float, num_gpus: int) -> float:
        """Return the time for a GPU to send these bytes, in a collective among so many consecutive GPUs."""
        is_within_node = self.gpus == self.gpus_per_node or self.gpus_per_node % num_gpus == 0
        if is_within_node:
            return _LINK_LATENCY + num_bytes / self.link_bandwidth
        return _NETWORK_LATENCY + num_bytes / self.network_bandwidth


class Workload(NamedTuple):
    """The tokens of a typical request."""

    input_len: int
    output_len: int


class Speed(NamedTuple):
    token_seconds: float  # between the tokens of a request that runs alone
    batch_size: int  # of a full replica
    throughput: float  # output tokens a second from all replicas when full, with the time for their prompts


class WeightSizes(NamedTuple):
    """Some of a rank's weights."""

    num_weights: float
    bytes: float

    @property
    def bits(self) -> float:
        return 8 * self.bytes / self.num_weights if self.num_weights else 16


class RankWeights(NamedTuple):
    """What the first rank would multiply by, if it held every layer. Embedding tables are only looked up."""

    dense: WeightSizes
    experts: WeightSizes
    head: WeightSizes

    @classmethod
    def of(cls, config: EngineConfig) -> "RankWeights":
        """`config` has one stage."""
        model = config.model
        config = structs.replace(config, vision=None)
        weights = build_model(config, ParallelRank.of(config, 0), Groups(), torch.device("meta")).context.weights
        itemsize = weights.dtype.itemsize
        vocab_shard = ceil_div(model.vocab_size, config.tp)
        head = vocab_shard * model.hidden_size
        tables = vocab_shard * model.num_layers * model.per_layer_input_size
        if not model.tied_embeddings:
            tables += head
        dense_count = weights.count - weights.expert_count - head - tables
        dense_bytes = weights.bytes - weights.expert_bytes - (head + tables) * itemsize
        return cls(
            dense=WeightSizes(dense_count, dense_bytes),
            experts=WeightSizes(weights.expert_count, weights.expert_bytes),
            head=WeightSizes(head, head * itemsize),
        )


class _Step(NamedTuple):
    """One replica's step. Its requests are all alike."""

    requests: float
    tokens: float  # of all its requests
    context: float  # the keys that a token sees, on average
    busy_replicas: int  # that run such a step, of those that share experts


def share_chosen(moe: MoESpec, tokens: float) -> float:
    """The share of a layer's experts that at least one token goes to, if tokens choose uniformly."""
    return 1 - (1 - moe.active / moe.count) ** tokens


def local_entry_bytes(config: EngineConfig, rank: ParallelRank, group: CacheGroup) -> int:
    """The bytes of one cache entry, in one layer on one rank."""
    return sum(tensor.local_heads(rank) * tensor.row_bytes(config) for tensor in group.spec.tensors)


def entries_read(group: CacheGroup, context: float) -> float:
    """How many of a layer's cache entries a token reads: one state, or the keys that it sees."""
    spec = group.spec
    if isinstance(spec.retention, State):
        return 1
    if isinstance(spec.mixer, PoolingSpec):  # its entries count with the attention that reads them
        return 0
    if isinstance(spec.mixer, AttentionSpec):
        in_window = min(context, spec.mixer.window or context)
        top_k = spec.mixer.top_k or context
        pooling = spec.mixer.pooling
        return in_window + min(context / pooling.size, top_k) if pooling else min(in_window, top_k)
    return context / spec.tokens_per_entry


class SpeedModel:
    """Times a step through all of a replica's stages, on the first rank of each. It leaves out drafts."""

    def __init__(self, config: EngineConfig, weights: RankWeights, hardware: Hardware) -> None:
        self._config = config
        self._weights = weights
        self._hardware = hardware
        self._rank = ParallelRank.of(config, 0)
        self._hidden_bytes = config.model.hidden_size * getattr(torch, config.dtype).itemsize
        self._moe_layers = [layer.moe for layer in config.model.layers if layer.moe]
        self._cache_groups = cache_groups(config.model)

    def estimate(self, workload: Workload, batch_size: int) -> Speed:
        """`batch_size` is how many such requests a replica can run at once."""
        config = self._config
        context = workload.input_len + workload.output_len / 2
        alone = self._seconds(_Step(requests=1, tokens=1, context=context, busy_replicas=1))

        # Stages work on different requests at once, so a decode step has only one stage's share of them.
        decodes = max(batch_size / config.pp, 1)
        decode = self._seconds(_Step(decodes, decodes, context, config.ep_replicas))
        prompt_tokens = batch_size * workload.input_len
        chunk = min(prompt_tokens, config.max_num_batched_tokens)
        prompts_in_chunk = max(chunk / workload.input_len, 1)
        prefill = self._seconds(_Step(prompts_in_chunk, chunk, workload.input_len / 2, config.ep_replicas))
        batch_seconds = workload.output_len * decode + max(prompt_tokens / chunk / config.pp, 1) * prefill
        if config.pp > 1:
            batch_seconds /= _PIPELINE_EFFICIENCY
        return Speed(alone, batch_size, config.dp * batch_size * workload.output_len / batch_seconds)

    def _seconds(self, step: _Step) -> float:
        weights = self._weights
        seconds = self._gemm_seconds(weights.dense, step.tokens) + self._gemm_seconds(weights.head, step.requests)
        seconds += sum(self._mixer_seconds(group, step) for group in self._cache_groups)
        seconds += self._tp_seconds(step) + self._stage_seconds(step)
        if self._moe_layers:
            seconds += self._expert_seconds(self._moe_layers[0], step)
        fixed = self._config.model.num_layers * _LAYER_SECONDS + len(self._moe_layers) * _MOE_SECONDS
        return seconds + fixed * (_BATCH_FACTOR if step.tokens > 1 else 1)

    def _gemm_seconds(self, weights: WeightSizes, tokens: float, share_read: float = 1) -> float:
        """Return the time to read some of the weights, or to multiply each by so many tokens, whichever is longer."""
        bandwidth = self._hardware.memory_bandwidth * (_QUANTIZED_BANDWIDTH_SHARE if weights.bits < 12 else 1)
        flops = self._hardware.flops * (_FP8_SPEEDUP if 6 < weights.bits < 12 else 1)
        return max(share_read * weights.bytes / bandwidth, 2 * tokens * weights.num_weights / flops)

    def _expert_seconds(self, moe: MoESpec, step: _Step) -> float:
        config = self._config
        tokens = step.tokens * step.busy_replicas
        chance = moe.active / moe.count
        share_read = share_chosen(moe, tokens)
        if config.ep_size > 1:  # a step waits for a rank that has one of the chosen experts
            share_read = max(share_read, min(config.ep_size / moe.count, 1))
        seconds = self._gemm_seconds(self._weights.experts, tokens * chance / _EXPERT_FLOPS_SHARE, share_read)
        if config.lockstep:
            # A token goes once to each other replica's counterpart that has one of its experts, and comes back.
            receivers = (config.ep_replicas - 1) * (1 - (1 - 1 / config.ep_size) ** moe.active)
            sent = step.tokens * receivers * config.model.routed_size * getattr(torch, config.dtype).itemsize
            group_gpus = config.ep_replicas * config.settings.replica_size
            seconds += 2 * len(self._moe_layers) * self._hardware.collective_seconds(sent, group_gpus)
        return seconds

    def _mixer_seconds(self, group: CacheGroup, step: _Step) -> float:
        config = self._config
        spec = group.spec
        entry_bytes = local_entry_bytes(config, self._rank, group)
        if isinstance(spec.retention, State):  # it is read and written
            return len(group.layers) * 2 * step.requests * entry_bytes / self._hardware.memory_bandwidth

        keys = entries_read(group, step.context)
        flops_per_key = 0
        if isinstance(spec.mixer, AttentionSpec):
            flops_per_key = self._attention_flops(spec.mixer, is_prefill=step.tokens > step.requests)
        reading = step.requests * keys / config.dcp * entry_bytes / self._hardware.memory_bandwidth
        seconds = max(reading, step.tokens * keys * flops_per_key / self._hardware.flops)
        if (
            keys and config.dcp > 1
        ):  # a decode moves queries and results, and a prefill gathers keys if those are fewer bytes
            per_peer = min(step.tokens * dcp_bytes_per_token(config, spec.mixer), step.requests * keys * entry_bytes)
            seconds += 2 * self._hardware.collective_seconds((config.dcp - 1) * per_peer / 2, config.dcp)
        return len(group.layers) * seconds

    def _attention_flops(self, spec: AttentionSpec, is_prefill: bool) -> int:
        """Return a rank's FLOPs for one query and one key. MLA's prefill expands the latent to narrower heads."""
        width = spec.head_dim + spec.value_dim
        if spec.mla and is_prefill and not spec.top_k:
            rope_dim = spec.head_dim - spec.mla.kv_lora_rank
            width = spec.mla.nope_dim + rope_dim + spec.mla.value_dim
        return 2 * ceil_div(spec.num_heads, self._config.tp) * width

    def _tp_seconds(self, step: _Step) -> float:
        """An all-reduce after each mixer and feed-forward part.

        In a ring, a rank sends all of a tensor but its own share, twice.
        """
        tp = self._config.tp
        if tp == 1:
            return 0
        sent = 2 * (tp - 1) / tp * step.tokens * self._hidden_bytes
        layers = self._config.model.layers
        all_reduces = sum(layer.has_mixer for layer in layers) + sum(layer.has_feed_forward for layer in layers)
        return all_reduces * self._hardware.collective_seconds(sent, tp)

    def _stage_seconds(self, step: _Step) -> float:
        config = self._config
        sent = step.tokens * self._hidden_bytes / config.tp
        return (config.pp - 1) * self._hardware.collective_seconds(sent, config.settings.replica_size)
