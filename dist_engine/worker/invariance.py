"""Proves at start-up, bit for bit, that all but attention is batch-invariant here, and says what holds.

Each operation runs on one batch, on ever fewer of its tokens, and in the shards of TP ranks.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import MoESpec
from dist_engine.errors import Refusal
from dist_engine.kernels import activation, experts, gemm, invariant, norm, sampling
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.experts import NO_BIASES
from dist_engine.kernels.fp8 import Matrix, dequantized
from dist_engine.kernels.invariant import Leaves
from dist_engine.kernels.precompile import precompiling
from dist_engine.layers.quantization import Quantization, QuantizationMethod
from dist_engine.layers.quantization.base import Stack
from dist_engine.layers.source import Slice
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.layout import INVARIANT_TP_SIZES

# Counts of tokens, and a square matrix's size, which reach each size of tile on a GPU and leave remainders on the CPU.
_SIZES = {"cuda": ((1100, 600, 200, 100, 48, 24, 1), 2560), "cpu": ((35, 7, 2, 1), 104)}
_SHARDS, _EXPERTS = 4, 4
# Rounding to bfloat16 errs by about a tenth of this.
_TOLERANCE = 0.03
_REMEDY = "Drop --deterministic and VLLM_BATCH_INVARIANT, or use another device or other versions of torch and Triton."


class Probe(NamedTuple):
    """Its functions take `inputs`, which each have a row for each token."""

    name: str
    inputs: tuple[Tensor, ...]
    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]  # which it must be near, in float32
    variants: tuple[tuple[str, Callable[..., Tensor]], ...] = ()  # which must give the kernel's bits


class Probes:
    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        self._config, self._device, self._dtype = config, device, getattr(torch, config.dtype)
        self._random, (self.counts, size) = torch.Generator(device).manual_seed(0), _SIZES[device.type]
        self._x, self._weight = self._randn(self.counts[0], size), self._randn(size, size) * size**-0.5
        self._bias, self._activation = self._randn(size), config.model.activation
        self._cuts = range(0, size + 1, size // (2 * _SHARDS))
        self._shards = [slice(*ends) for ends in pairwise(self._cuts[::2])]

    def __iter__(self) -> Iterator[Probe]:
        model = self._config.model
        yield from (self._column_parallel(), self._row_parallel(), *self._elementwise(), *self._sampler())
        if self._device.type == "cuda":  # where a short leaf takes another kernel
            yield self._row_parallel(invariant.MMA_K)
        yield from map(self._quantized, Quantization(model.quantization).methods)
        if spec := next((layer.moe for layer in model.layers if layer.moe), None):
            yield from (self._router(spec), self._experts())
        if model.mla_prefix:
            yield self._per_head()

    def _randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device=self._device).to(self._dtype)

    def _leaves(self, shard: slice | None = None) -> Leaves:
        return Leaves.of(range(self._cuts[-1])[shard or slice(None)], self._cuts, self._device)

    def _column_parallel(self) -> Probe:
        def in_shards(x: Tensor) -> Tensor:
            weights, biases = (each.unflatten(0, (2, _SHARDS, -1)).transpose(0, 1) for each in (weight, bias))
            shards = zip(weights.flatten(1, 2), biases.flatten(1), strict=True)
            return torch.cat([kernels.invariant_linear(x, *shard, kind) for shard in shards], dim=1)

        weight, bias, kind = self._weight, self._bias, self._activation
        return Probe(
            "a column-parallel linear layer",
            (self._x,),
            lambda x: kernels.invariant_linear(x, weight, bias, kind),
            lambda x: gemm.linear(x, weight.float(), bias.float(), kind),
            (("in TP shards", in_shards),),
        )

    def _row_parallel(self, *more_cuts: int) -> Probe:
        def term(x: Tensor, own: slice = slice(0, None)) -> Tensor:
            bias = None if own.start else self._bias
            weight = self._weight[:, own].contiguous()
            return kernels.invariant_row_parallel_linear(x[:, own], weight, bias, leaves(own))

        def leaves(own: slice) -> Leaves:
            return Leaves.of(range(self._cuts[-1])[own], [*self._cuts, *more_cuts], self._device)

        return Probe(
            "a row-parallel linear layer",
            (self._x,),
            term,
            lambda x: gemm.linear(x, self._weight.float(), self._bias.float()),
            (("in TP shards", lambda x: torch.stack([term(x, own) for own in reversed(self._shards)]).sum(dim=0)),),
        )

    def _quantized(self, method: QuantizationMethod[Matrix]) -> Probe:
        """Its bits are those of 16-bit weights with the same values, and so the same in any shards."""

        def both(x: Tensor, weight: Matrix) -> Tensor:
            inner = kernels.invariant_linear(x, weight)
            return kernels.invariant_row_parallel_linear(inner, weight, None, self._leaves())

        part = Slice("probe", tuple(self._weight.shape))
        stack = Stack([part], 1, self._dtype, None)
        weight = method.create_weight(stack, lambda shape, of: torch.empty(shape, dtype=of, device=self._device))
        method.fill_randomly(weight, part, self._random)
        plain = dequantized(weight, self._dtype)
        return Probe(
            "a quantized linear layer",
            (self._x,),
            partial(both, weight=weight),
            lambda x: x @ plain.T.float() @ plain.T.float(),
            (("with its weights dequantized", partial(both, weight=plain)),),
        )

    def _per_head(self) -> Probe:
        def run(x: Tensor, heads: slice = slice(None)) -> Tensor:
            return kernels.invariant_per_head_linear(x[:, heads], weight[heads], x.new_empty(x[:, heads].shape))

        x, weight = self._randn(len(self._x), 3, 80), self._randn(3, 80, 80)
        in_shards = "in TP shards", lambda x: torch.cat([run(x, slice(1)), run(x, slice(1, 3))], dim=1)
        return Probe(
            "MLA's up-projection", (x,), run, lambda x: (x[:, :, None] @ weight.float())[:, :, 0], (in_shards,)
        )

    def _router(self, spec: MoESpec) -> Probe:
        def weights(select: Callable[..., tuple[Tensor, Tensor]], logits: Tensor) -> Tensor:
            ids, chosen = select(logits, None, spec)
            return torch.zeros_like(logits).scatter_(1, ids.long().clamp(0, spec.count - 1), chosen)

        logits = torch.randn(len(self._x), spec.count, generator=self._random, device=self._device)
        kernel, reference = (partial(weights, f) for f in (kernels.invariant_select_experts, experts.select_experts))
        return Probe("the router", (logits,), kernel, reference)

    def _experts(self) -> Probe:
        def term(
            x: Tensor, ids: Tensor, weights: Tensor, *, held: slice = slice(0, None), own: slice = slice(None)
        ) -> Tensor:
            matrices = gate_up[held].unflatten(1, (2, -1))[:, :, own].flatten(1, 2), down[held, :, own]
            leaves = self._leaves(own)
            return kernels.invariant_experts(x, ids, weights, *matrices, held.start, kind, NO_BIASES, leaves)

        size, kind = len(self._weight), self._activation
        gate_up, down = (self._randn(_EXPERTS, rows, size) * size**-0.5 for rows in (2 * size, size))
        weights, ids = self._randn(len(self._x), _EXPERTS).float().softmax(dim=1).topk(3)
        return Probe(
            "the experts",
            (self._x, ids.int(), weights),
            term,
            partial(experts.fused_experts, gate_up=gate_up.float(), down=down.float(), first=0, activation=kind),
            (
                ("in TP shards", lambda *routed: torch.stack([term(*routed, own=n) for n in self._shards]).sum(dim=0)),
                ("on two ranks", lambda *routed: term(*routed, held=slice(2, 4)) + term(*routed, held=slice(0, 2))),
            ),
        )

    def _elementwise(self) -> Iterator[Probe]:
        x, y = (self._randn(len(self._x), self._config.model.hidden_size) for _ in range(2))
        kernel, reference = (partial(each, weight=y[0], eps=1e-6) for each in (kernels.rms_norm, norm.rms_norm))
        yield Probe("RMSNorm", (x,), kernel, reference)
        add = partial(kernels.add_fixed_point, scale=0.3)
        yield Probe("the residual add", (x, invariant.fixed_point(y)), add, partial(torch.add, alpha=0.3))
        yield Probe("a sigmoid gate", (x, y), kernels.invariant_sigmoid_gate, activation.sigmoid_gate)

    def _sampler(self) -> Iterator[Probe]:
        def in_shards(logits: Tensor, temperatures: Tensor, keys: Tensor) -> Tensor:
            low, high = (kernels.find_winners(logits[:, n : n + 602], temperatures, keys, n) for n in (0, 602))
            return low.where(low[:, :1] >= high[:, :1], high)

        def filtered(logits: Tensor, temperatures: Tensor, keys: Tensor) -> Tensor:
            return kernels.find_winners(logits.float(), temperatures, keys, 0, temperatures - torch.inf)

        logits = self._randn(len(self._x), 1203)
        keys = torch.randint(2**31, (len(logits), 2), generator=self._random, device=self._device).int()
        variants = ("in TP shards", in_shards), ("beside a request with top-k", filtered)
        inputs = logits, logits[:, 0].float().abs() + 0.1, keys
        yield Probe("sampling", inputs, kernels.find_winners, sampling.find_winners, variants)
        yield Probe("log-probabilities", (logits,), invariant.log_softmax, partial(torch.log_softmax, dim=1))


def _comparisons(probe: Probe, counts: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    """Results that must each equal the last rows of the first."""
    for count in counts:
        inputs = [x[-count:].clone() for x in probe.inputs]
        yield f"in a batch of {count}", probe.kernel(*inputs)
        for how, variant in probe.variants if count in (counts[1], counts[-1]) else ():
            yield f"{how}, in a batch of {count}", variant(*inputs)


def _problems(probes: list[Probe], counts: tuple[int, ...]) -> Iterator[str]:
    for probe in probes:
        (_, whole), *others = _comparisons(probe, counts)
        wanted = probe.reference(*(x.float() if x.is_floating_point() else x for x in probe.inputs))
        if not (error := float((whole - wanted).norm() / wanted.norm())) < _TOLERANCE:
            yield f"{probe.name} is off its reference by {error:.0%}"
        elif how := next((how for how, seen in others if not seen.equal(whole[-len(seen) :])), None):
            yield f"{probe.name} gives other bits {how} than in a batch of {counts[0]}"


def _sums_exactly(group: Group, device: torch.device) -> bool:
    random = torch.Generator().manual_seed(0)
    terms = invariant.fixed_point(100 * torch.randn(group.size, group.size, 512, generator=random).double()).to(device)
    wanted, own = terms.sum(dim=0), terms[group.rank]
    return group.reduce_scatter(own.clone()).equal(wanted[group.rank]) & group.all_reduce(own.clone()).equal(wanted)


def prove_invariance(config: EngineConfig, groups: Groups, device: torch.device) -> list[str]:
    """Returns the lines for the start-up log. All ranks take part."""
    named = {"TP": groups.tp, "DP": groups.dp}
    problems = [f"the {name} ranks' sums are not exact" for name, g in named.items() if not _sums_exactly(g, device)]
    made = Probes(config, device)
    probes = list(made)
    if device.type == "cuda":
        with precompiling(device):
            for probe in probes:
                list(_comparisons(probe, made.counts))
    if problems := problems + list(_problems(probes, made.counts)):
        raise Refusal(f"--deterministic cannot keep its promise on {device}: {'; '.join(problems)}.", _REMEDY)
    return list(_notes(config))


def _notes(config: EngineConfig) -> Iterator[str]:
    sizes = f"TP {', '.join(map(str, INVARIANT_TP_SIZES[:-1]))} or {INVARIANT_TP_SIZES[-1]}"
    layouts = f"at {sizes} without DCP"
    if config.dcp > 1 or config.tp not in INVARIANT_TP_SIZES:
        layouts = f"only at TP {config.tp} with DCP {config.dcp}" + ", at this interleave and block size" * (
            config.dcp > 1
        )
    elif config.settings.load_format == "dummy":
        layouts += " (but --load-format dummy draws other weights for each TP size)"
    yield f"Deterministic: a request has the same bits in any batch, with any replicas and stages, {layouts}"
    if config.model.quantization:
        yield "Deterministic: quantized weights are multiplied weight-only"
    if (switch := config.model.long_rope_after) and switch < config.max_model_len:
        yield f"Deterministic: past {switch} tokens this model's RoPE changes, and with it a prompt's earlier scores"
