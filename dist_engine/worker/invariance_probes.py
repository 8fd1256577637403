"""The operations that --deterministic proves at start-up, each with random inputs, a reference and its TP shards."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import MoESpec
from dist_engine.kernels import activation, experts, gemm, invariant, norm, sampling
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.experts import NO_BIASES
from dist_engine.kernels.fp8 import Matrix, dequantized
from dist_engine.kernels.invariant import Leaves
from dist_engine.layers.quantization import Quantization, QuantizationMethod
from dist_engine.layers.quantization.base import Stack
from dist_engine.layers.source import Slice

# The batch sizes, and a square matrix's size. They reach each size of tile on a GPU, and leave remainders on the CPU.
_BATCH_SIZES = {"cuda": (1100, 600, 200, 100, 48, 24, 1), "cpu": (35, 7, 2, 1)}
_MATRIX_SIZE = {"cuda": 2560, "cpu": 104}
_NUM_SHARDS = 4
_NUM_EXPERTS = 4
_VOCAB_SIZE = 1203
_VOCAB_SHARD_SIZE = 602
_ALL = slice(0, None)


@dataclass(frozen=True, kw_only=True)
class InvarianceProbe:
    """One operation. Its functions all take `inputs`, which each have a row for each token."""

    name: str
    inputs: tuple[Tensor, ...]
    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]  # in float32. The kernel must be near it.
    # Other ways to compute it, by their description. They must give the kernel's bits.
    variants: dict[str, Callable[..., Tensor]] = field(default_factory=dict)


class InvarianceProbes:
    """Iterates over the probes for the operations that a model uses."""

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        self.batch_sizes = _BATCH_SIZES[device.type]
        self._config = config
        self._device = device
        self._dtype = getattr(torch, config.dtype)
        self._activation = config.model.activation
        self._random = torch.Generator(device).manual_seed(0)

        size = _MATRIX_SIZE[device.type]
        self._x = self._randn(self.batch_sizes[0], size)
        self._weight = self._randn(size, size) * size**-0.5
        self._bias = self._randn(size)
        self._cuts = range(0, size + 1, size // (2 * _NUM_SHARDS))  # two leaves in each shard
        self._shards = [slice(start, stop) for start, stop in pairwise(self._cuts[::2])]

    def __iter__(self) -> Iterator[InvarianceProbe]:
        model = self._config.model
        yield self._column_parallel()
        yield self._row_parallel()
        yield from self._elementwise()
        yield from self._sampler()
        if self._device.type == "cuda":  # where a short leaf takes another kernel
            yield self._row_parallel(invariant.MMA_K)
        for method in Quantization(model.quantization).methods:
            yield self._quantized(method)
        moe_specs = [layer.moe for layer in model.layers if layer.moe]
        if moe_specs:
            yield self._router(moe_specs[0])
            yield self._experts()
        if any(layer.attention.mla for layer in model.layers):
            yield self._per_head()

    def _randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device=self._device).to(self._dtype)

    def _leaves(self, shard: slice = _ALL, more_cuts: tuple[int, ...] = ()) -> Leaves:
        columns = range(self._cuts[-1])[shard]
        return Leaves.of(columns, [*self._cuts, *more_cuts], self._device)

    def _column_parallel(self) -> InvarianceProbe:
        weight = self._weight
        bias = self._bias
        kind = self._activation

        def shards_of(gate_and_up: Tensor) -> Tensor:
            """[shards, rows, ...]: each shard has its rows of the gate, and then those of the up projection."""
            return gate_and_up.unflatten(0, (2, _NUM_SHARDS, -1)).transpose(0, 1).flatten(1, 2)

        def in_shards(x: Tensor) -> Tensor:
            outputs = []
            for shard_weight, shard_bias in zip(shards_of(weight), shards_of(bias), strict=True):
                outputs.append(kernels.invariant_linear(x, shard_weight, shard_bias, kind))
            return torch.cat(outputs, dim=1)

        return InvarianceProbe(
            name="a column-parallel linear layer",
            inputs=(self._x,),
            kernel=lambda x: kernels.invariant_linear(x, weight, bias, kind),
            reference=lambda x: gemm.linear(x, weight.float(), bias.float(), kind),
            variants={"in TP shards": in_shards},
        )

    def _row_parallel(self, *more_cuts: int) -> InvarianceProbe:
        def partial_sum(x: Tensor, shard: slice = _ALL) -> Tensor:
            bias = self._bias if shard.start == 0 else None
            weight = self._weight[:, shard].contiguous()
            return kernels.invariant_row_parallel_linear(x[:, shard], weight, bias, self._leaves(shard, more_cuts))

        def in_shards(x: Tensor) -> Tensor:
            return torch.stack([partial_sum(x, shard) for shard in reversed(self._shards)]).sum(dim=0)

        return InvarianceProbe(
            name="a row-parallel linear layer",
            inputs=(self._x,),
            kernel=partial_sum,
            reference=lambda x: gemm.linear(x, self._weight.float(), self._bias.float()),
            variants={"in TP shards": in_shards},
        )

    def _quantized(self, method: QuantizationMethod[Matrix]) -> InvarianceProbe:
        """It must have the bits of 16-bit weights with the same values. Then it has the same in any shards too."""

        def column_then_row(x: Tensor, weight: Matrix) -> Tensor:
            inner = kernels.invariant_linear(x, weight)
            return kernels.invariant_row_parallel_linear(inner, weight, None, self._leaves())

        def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self._device)

        part = Slice("probe", tuple(self._weight.shape))
        weight = method.create_weight(Stack([part], 1, self._dtype, None), allocate)
        method.fill_randomly(weight, part, self._random)
        plain = dequantized(weight, self._dtype)
        return InvarianceProbe(
            name="a quantized linear layer",
            inputs=(self._x,),
            kernel=partial(column_then_row, weight=weight),
            reference=lambda x: x @ plain.T.float() @ plain.T.float(),
            variants={"with its weights dequantized": partial(column_then_row, weight=plain)},
        )

    def _per_head(self) -> InvarianceProbe:
        inputs = self._randn(len(self._x), 3, 80)  # [tokens, heads, dim]
        weight = self._randn(3, 80, 80)

        def project(x: Tensor, heads: slice = _ALL) -> Tensor:
            out = x.new_empty(x[:, heads].shape)
            return kernels.invariant_per_head_linear(x[:, heads], weight[heads], out)

        def in_shards(x: Tensor) -> Tensor:
            return torch.cat([project(x, slice(0, 1)), project(x, slice(1, 3))], dim=1)

        return InvarianceProbe(
            name="MLA's up-projection",
            inputs=(inputs,),
            kernel=project,
            reference=lambda x: (x[:, :, None] @ weight.float())[:, :, 0],
            variants={"in TP shards": in_shards},
        )

    def _router(self, spec: MoESpec) -> InvarianceProbe:
        def dense_weights(select: Callable[..., tuple[Tensor, Tensor]], logits: Tensor) -> Tensor:
            """[tokens, experts], so that the order of a token's top k does not matter."""
            ids, weights = select(logits, None, spec)
            return torch.zeros_like(logits).scatter_(1, ids.long().clamp(0, spec.count - 1), weights)

        logits = torch.randn(len(self._x), spec.count, generator=self._random, device=self._device)
        return InvarianceProbe(
            name="the router",
            inputs=(logits,),
            kernel=partial(dense_weights, kernels.invariant_select_experts),
            reference=partial(dense_weights, experts.select_experts),
        )

    def _experts(self) -> InvarianceProbe:
        size = len(self._weight)
        kind = self._activation
        gate_up = self._randn(_NUM_EXPERTS, 2 * size, size) * size**-0.5
        down = self._randn(_NUM_EXPERTS, size, size) * size**-0.5
        scores = self._randn(len(self._x), _NUM_EXPERTS).float().softmax(dim=1)
        topk_weights, topk_ids = scores.topk(3)

        def partial_sum(x: Tensor, ids: Tensor, weights: Tensor, *, local: slice = _ALL, shard: slice = _ALL) -> Tensor:
            """The sum on a rank that has the experts `local`, and the columns `shard` of their width."""
            local_gate_up = gate_up[local].unflatten(1, (2, -1))[:, :, shard].flatten(1, 2)
            local_down = down[local, :, shard]
            return kernels.invariant_experts(
                x, ids, weights, local_gate_up, local_down, local.start, kind, NO_BIASES, self._leaves(shard)
            )

        def in_shards(*routed: Tensor) -> Tensor:
            return torch.stack([partial_sum(*routed, shard=shard) for shard in self._shards]).sum(dim=0)

        def on_two_ranks(*routed: Tensor) -> Tensor:
            return partial_sum(*routed, local=slice(2, 4)) + partial_sum(*routed, local=slice(0, 2))

        return InvarianceProbe(
            name="the experts",
            inputs=(self._x, topk_ids.int(), topk_weights),
            kernel=partial_sum,
            reference=partial(
                experts.fused_experts, gate_up=gate_up.float(), down=down.float(), first=0, activation=kind
            ),
            variants={"in TP shards": in_shards, "on two ranks": on_two_ranks},
        )

    def _elementwise(self) -> Iterator[InvarianceProbe]:
        x = self._randn(len(self._x), self._config.model.hidden_size)
        y = self._randn(*x.shape)
        yield InvarianceProbe(
            name="RMSNorm",
            inputs=(x,),
            kernel=partial(kernels.rms_norm, weight=y[0], eps=1e-6),
            reference=partial(norm.rms_norm, weight=y[0], eps=1e-6),
        )
        yield InvarianceProbe(
            name="the residual add",
            inputs=(x, invariant.fixed_point(y)),
            kernel=partial(kernels.add_fixed_point, scale=0.3),
            reference=partial(torch.add, alpha=0.3),
        )
        yield InvarianceProbe(
            name="a sigmoid gate",
            inputs=(x, y),
            kernel=kernels.invariant_sigmoid_gate,
            reference=activation.sigmoid_gate,
        )

    def _sampler(self) -> Iterator[InvarianceProbe]:
        def in_shards(logits: Tensor, temperatures: Tensor, keys: Tensor) -> Tensor:
            first = kernels.find_winners(logits[:, :_VOCAB_SHARD_SIZE], temperatures, keys, 0)
            second = kernels.find_winners(logits[:, _VOCAB_SHARD_SIZE:], temperatures, keys, _VOCAB_SHARD_SIZE)
            return first.where(first[:, :1] >= second[:, :1], second)  # column 0 is the score

        def filtered(logits: Tensor, temperatures: Tensor, keys: Tensor) -> Tensor:
            no_thresholds = torch.full_like(temperatures, -torch.inf)
            return kernels.find_winners(logits.float(), temperatures, keys, 0, no_thresholds)

        logits = self._randn(len(self._x), _VOCAB_SIZE)
        temperatures = logits[:, 0].float().abs() + 0.1
        keys = torch.randint(2**31, (len(logits), 2), generator=self._random, device=self._device).int()
        yield InvarianceProbe(
            name="sampling",
            inputs=(logits, temperatures, keys),
            kernel=kernels.find_winners,
            reference=sampling.find_winners,
            variants={"in TP shards": in_shards, "beside a request with top-k": filtered},
        )
        yield InvarianceProbe(
            name="log-probabilities",
            inputs=(logits,),
            kernel=invariant.log_softmax,
            reference=partial(torch.log_softmax, dim=1),
        )
