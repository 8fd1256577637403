"""The slower paths that a configuration takes, as lines for the start-up log."""

from collections.abc import Iterator

from dist_engine.attention.backends.split import SplitBackend
from dist_engine.attention.checker.requirements import EXPANDED, KEY_RANGES, SHARED_PREFIXES, Requirements, Use
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.gpu import gpu_of


def kernel_fallbacks(name: str, needs: Requirements) -> list[str]:
    """The faster kernels that this rank's GPU cannot run, for a backend that has passed there."""
    if needs.device.type == "cpu":
        return []
    gpu = gpu_of(needs.device)
    notes = []
    if not gpu.has_pdl:
        notes.append("Kernels are launched without PDL, which needs compute capability 9.0 or later.")
    if not gpu.fits_tuned_tiles:
        notes.append(f"Kernels use smaller tiles, to fit {gpu.shared_memory >> 10} KiB of shared memory.")
    if name.partition("+")[0] == "TRITON":
        notes += _general_kernel_notes(needs)
    return list(dict.fromkeys(notes))


def _general_kernel_notes(needs: Requirements) -> Iterator[str]:
    """The shapes in which TRITON cannot use its Gluon kernels, and why."""
    from dist_engine.attention.backends.triton_kernels import gluon_decode_lacks, gluon_lacks

    for use in needs.uses:
        layer = use.layer
        if layer.batch_invariant:  # which has one kernel on every GPU
            continue
        if layer.latent:
            what = f"Decode with {layer.num_heads} heads of MLA"
            lacks = gluon_decode_lacks(layer, needs.device)
        elif use.prefill:
            what = f"Prefill with heads of {layer.head_dim}"
            lacks = gluon_lacks(layer, needs.device)
        else:
            continue
        if lacks:
            yield f"{what} runs TRITON's general kernel. The faster one needs {', and '.join(lacks)}."


def fall_back_from_gluon(backend: AttentionBackend, use: Use, needs: Requirements, failed: Verdict) -> str | None:
    """Make TRITON use its general kernel in a shape of MLA that has failed.

    Returns the line for the log, or None if that would change nothing.
    """
    if "TRITON" not in failed.backend.split("+") or not (use.layer.latent or use.need == EXPANDED):
        return None
    from dist_engine.attention.backends.triton_backend import TritonBackend
    from dist_engine.attention.backends.triton_kernels import uses_gluon

    if not uses_gluon(use.layer, needs.device):
        return None
    parts = [backend.prefill, backend.decode] if isinstance(backend, SplitBackend) else [backend]
    for part in parts:
        if isinstance(part, TritonBackend):
            part.general_only |= {use.layer}
    what = "Expanded MLA prefill" if use.need == EXPANDED else f"Decode with {use.layer.num_heads} heads of MLA"
    seen = failed.failures[0].seen.splitlines()[0]
    return f"{what} runs TRITON's general kernel, since the faster one failed its check. {seen}"


def form_fallbacks(name: str, backend: AttentionBackend, needs: Requirements) -> list[str]:
    """What serves for the forms of attention that the backend does not declare."""
    notes = []
    if needs.uses_for(EXPANDED) and not backend.capabilities.expanded_mla:
        notes.append(f"MLA prefills attend on the latent, since attention backend {name} declares no `expanded_mla`.")
    if needs.uses_for(KEY_RANGES) and not backend.capabilities.key_ranges:
        notes.append(f"Windowed decodes copy a block of keys, since attention backend {name} declares no `key_ranges`.")
    if needs.uses_for(SHARED_PREFIXES) and not backend.capabilities.shared_prefixes:
        notes.append(f"Each decode reads all its keys, since attention backend {name} declares no `shared_prefixes`.")
    return notes


def graph_fallbacks(name: str, backend: AttentionBackend, config: EngineConfig) -> list[str]:
    """The steps that run without CUDA graphs, although the user has not turned those off."""
    if config.device != "cuda" or config.settings.enforce_eager:
        return []
    if not backend.capabilities.graphs:
        return [f"Steps run without CUDA graphs, since attention backend {name} declares none."]
    if config.lockstep:
        return ["Steps with prompts run without CUDA graphs, since the experts are split across DP replicas."]
    return []
