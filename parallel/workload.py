"""The shapes and types in which a model calls the collectives, so that start-up can prove and time just those."""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import AttentionSpec
from dist_engine.kernels.fp8 import BLOCK, has_fp8_gemm
from dist_engine.parallel.layout import ParallelRank, ceil_div
from dist_engine.parallel.peer_memory import Operation

# Some layers give these float32, whatever the model's type.
_ALSO_IN_FLOAT32 = (Operation.ALL_REDUCE, Operation.MERGE)
# The most slots of a CUDA graph, over all replicas. The experts' scratch grows with them.
_MAX_GRAPH_SLOTS = 8192


def round_rows(config: EngineConfig) -> int:
    """The most tokens that a rank's experts get at once. It is that of a step, so the replicas add no memory."""
    step_tokens = min(config.max_num_batched_tokens, config.most_sampled * config.max_model_len)
    return max(step_tokens, config.ep_replicas)


def max_graph_tokens(config: EngineConfig) -> int:
    """The most tokens of one replica in a decode graph."""
    if not config.lockstep:
        return config.most_sampled
    return min(config.most_sampled, max(_MAX_GRAPH_SLOTS // config.ep_replicas, 1))


def may_exchange_fp8(config: EngineConfig, device: torch.device) -> bool:
    """Whether tokens travel in FP8 to experts whose weights are FP8, since their GEMMs would round them anyway."""
    if device.type != "cuda" or config.deterministic or not config.model.quantization:
        return False
    return config.model.routed_size % BLOCK == 0 and has_fp8_gemm(device, getattr(torch, config.dtype))


class HeadShape(NamedTuple):
    """One rank's query heads in an attention layer."""

    heads: int
    key_dim: int
    value_dim: int
    sinks: bool  # the layer has sinks, and so needs the merged LSE too

    @classmethod
    def of(cls, spec: AttentionSpec, rank: ParallelRank) -> "HeadShape":
        group_heads = rank.group_heads(spec.num_heads, spec.num_kv_heads)
        return cls(
            heads=max(ceil_div(len(group_heads.query), rank.dcp), 1),
            key_dim=spec.head_dim,
            value_dim=spec.mla.kv_lora_rank if spec.mla else spec.head_dim,
            sinks=spec.sinks,
        )


@dataclass(frozen=True)
class CollectiveWorkload:
    """The shapes that a model gives the collectives, and how it runs them."""

    hidden: int
    attention: tuple[HeadShape, ...]  # each distinct one. A call uses the first.
    dtype: torch.dtype
    device: torch.device
    graphs: bool
    # For the experts' exchange.
    routed_size: int
    top_k: int
    round_rows: int
    may_exchange_fp8: bool

    @classmethod
    def of(cls, config: EngineConfig, rank: ParallelRank, device: torch.device) -> "CollectiveWorkload":
        layers = config.model.layers + config.model.draft_layers
        shapes = dict.fromkeys(HeadShape.of(layer.attention, rank) for layer in layers if layer.attends)
        return cls(
            hidden=config.model.hidden_size,
            attention=tuple(shapes),
            dtype=getattr(torch, config.dtype),
            device=device,
            graphs=device.type == "cuda" and not config.settings.enforce_eager,
            routed_size=config.model.routed_size,
            top_k=max((layer.moe.active for layer in layers if layer.moe), default=0),
            round_rows=round_rows(config),
            may_exchange_fp8=may_exchange_fp8(config, device),
        )

    def token_bytes(self, operation: Operation) -> int:
        """How many bytes a rank sends to each other rank for one token."""
        shape = self.attention[0]
        if operation is Operation.GATHER_HEADS:
            width = shape.heads * shape.key_dim
        elif operation is Operation.MERGE:
            width = shape.heads * shape.value_dim
        else:
            width = self.hidden
        return width * self.dtype.itemsize

    def variants(self, operation: Operation) -> list["CollectiveWorkload"]:
        """The other shapes and types in which the layers can call an operation. Each is a kernel of its own."""
        shapes = self.attention if operation is Operation.MERGE else self.attention[:1]
        dtypes = [self.dtype]
        if operation in _ALSO_IN_FLOAT32 and self.dtype != torch.float32:
            dtypes.append(torch.float32)
        every = [replace(self, attention=(shape,), dtype=dtype) for shape, dtype in product(shapes, dtypes)]
        return every[1:]  # the first is this workload's own
