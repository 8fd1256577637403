"""Proves at start-up, bit for bit, that all but attention is batch-invariant here, and says what holds.

`invariance_probes` has the operations. Each runs on one batch, on ever fewer of its tokens, and in its variants.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.errors import Refusal
from dist_engine.kernels import invariant
from dist_engine.kernels.precompile import precompiling
from dist_engine.kernels.proof import Proof, count_differences
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.layout import INVARIANT_TP_SIZES
from dist_engine.worker.invariance_probes import InvarianceProbe, InvarianceProbes

# Rounding to bfloat16 errs by about a tenth of this.
_TOLERANCE = 0.03
_REMEDY = "Drop --deterministic and VLLM_BATCH_INVARIANT, or use another device or other versions of torch and Triton."


def prove_invariance(config: EngineConfig, groups: Groups, device: torch.device) -> list[str]:
    """Refuse unless every probe passes. Returns the lines for the start-up log. All ranks take part."""
    problems: list[str] = []
    for name, group in (("TP", groups.tp), ("DP", groups.dp)):
        if not _sums_exactly(group, device):
            problems.append(f"the {name} ranks' sums are not exact")
    maker = InvarianceProbes(config, device)
    probes = list(maker)
    if device.type == "cuda":
        with precompiling(device):
            for probe in probes:
                _run(probe, maker.batch_sizes)
    for probe in probes:
        for proof in _proofs(probe, maker.batch_sizes, report=problems.append):
            if not proof.check():  # its other failures would follow from this one
                break
    if problems:
        raise Refusal(f"--deterministic cannot keep its promise on {device}: {'; '.join(problems)}.", _REMEDY)
    return list(_notes(config))


def _sums_exactly(group: Group, device: torch.device) -> bool:
    """Whether a group's reductions of fixed-point numbers are exact. Every rank must run both."""
    random = torch.Generator().manual_seed(0)
    values = 100 * torch.randn(group.size, group.size, 512, generator=random).double()
    terms = invariant.fixed_point(values).to(device)  # each rank's
    wanted = terms.sum(dim=0)
    scattered = group.reduce_scatter(terms[group.rank].clone())
    scatters_exactly = scattered.equal(wanted[group.rank])
    reduced = group.all_reduce(terms[group.rank].clone())
    return scatters_exactly and reduced.equal(wanted)


def _run(probe: InvarianceProbe, batch_sizes: tuple[int, ...]) -> list[tuple[str, Tensor]]:
    """A probe's results on the last tokens of its inputs, each with how it was computed. The whole batch is first."""
    results = []
    for size in batch_sizes:
        inputs = [x[-size:].clone() for x in probe.inputs]
        results.append((f"in a batch of {size}", probe.kernel(*inputs)))
        if size in (batch_sizes[1], batch_sizes[-1]):
            for how, variant in probe.variants.items():
                results.append((f"{how}, in a batch of {size}", variant(*inputs)))
    return results


def _proofs(probe: InvarianceProbe, batch_sizes: tuple[int, ...], report: Callable[[str], None]) -> Iterator[Proof]:
    """The whole batch must be near the reference, and every other result must equal its last rows."""
    (_, whole), *others = _run(probe, batch_sizes)
    float_inputs = [x.float() if x.is_floating_point() else x for x in probe.inputs]
    yield Proof(
        name=probe.name,
        run=lambda: whole,
        reference=lambda: probe.reference(*float_inputs),
        tolerance=_TOLERANCE,
        if_wrong="is off its reference by {error:.0%}",
        fallback=report,
    )

    def same_bits(how: str, seen: Tensor) -> Proof:
        return Proof(
            name=probe.name,
            run=lambda: seen,
            reference=lambda: whole[-len(seen) :],
            measure=count_differences,
            tolerance=0,
            if_wrong=f"gives other bits {how} than in a batch of {batch_sizes[0]}",
            fallback=report,
        )

    for how, seen in others:
        yield same_bits(how, seen)


def _notes(config: EngineConfig) -> Iterator[str]:
    yield f"Deterministic: a request has the same bits in any batch, with any replicas and stages, {_layouts(config)}"
    if config.model.quantization:
        yield "Deterministic: quantized weights are multiplied weight-only"
    switch = config.model.long_rope_after
    if switch and switch < config.max_model_len:
        yield f"Deterministic: past {switch} tokens this model's RoPE changes, and with it a prompt's earlier scores"


def _layouts(config: EngineConfig) -> str:
    """The layouts that give the same bits as this one, in words."""
    if config.dcp > 1:
        return f"only at TP {config.tp} with DCP {config.dcp}, at this interleave and block size"
    if config.tp not in INVARIANT_TP_SIZES:
        return f"only at TP {config.tp} with DCP {config.dcp}"
    *smaller, largest = INVARIANT_TP_SIZES
    layouts = f"at TP {', '.join(map(str, smaller))} or {largest} without DCP"
    if config.settings.load_format == "dummy":
        layouts += " (but --load-format dummy draws other weights for each TP size)"
    return layouts
