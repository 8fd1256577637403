"""The slower paths that a configuration takes, as lines for the start-up log."""

from dist_engine.attention.backends.split import SplitBackend
from dist_engine.attention.checker.requirements import EXPANDED, KEY_RANGES, Requirements, Use
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.gpu import gpu_of


def kernel_fallbacks(name: str, needs: Requirements) -> list[str]:
    """On one rank, for a backend that has passed there."""
    if needs.device.type == "cpu":
        return []
    gpu, notes = gpu_of(needs.device), []
    if not gpu.has_pdl:
        notes.append("Kernels are launched without PDL, which needs compute capability 9.0 or later.")
    if not gpu.fits_tuned_tiles:
        notes.append(f"Kernels use smaller tiles, to fit {gpu.shared_memory >> 10} KiB of shared memory.")
    if name.partition("+")[0] == "TRITON":
        from dist_engine.attention.backends.triton_kernels import gluon_decode_lacks, gluon_lacks

        for use in needs.uses:
            layer, what, lacks = use.layer, "", list[str]()
            if layer.batch_invariant:  # which has one kernel on every GPU
                continue
            if layer.latent:
                what, lacks = f"Decode with {layer.num_heads} heads of MLA", gluon_decode_lacks(layer, needs.device)
            elif use.prefill:
                what, lacks = f"Prefill with heads of {layer.head_dim}", gluon_lacks(layer, needs.device)
            if lacks:
                notes.append(f"{what} runs TRITON's general kernel. The faster one needs {', and '.join(lacks)}.")
    return list(dict.fromkeys(notes))


def fall_back_from_gluon(backend: AttentionBackend, use: Use, needs: Requirements, failed: Verdict) -> str | None:
    """Has TRITON take its general kernel in a shape of MLA that has failed. None if that would change nothing."""
    if "TRITON" not in failed.backend.split("+") or not (use.layer.latent or use.need == EXPANDED):
        return None
    from dist_engine.attention.backends.triton_backend import TritonBackend
    from dist_engine.attention.backends.triton_kernels import uses_gluon

    if not uses_gluon(use.layer, needs.device):
        return None
    for part in (backend.prefill, backend.decode) if isinstance(backend, SplitBackend) else (backend,):
        if isinstance(part, TritonBackend):
            part.general_only |= {use.layer}
    what = "Expanded MLA prefill" if use.need == EXPANDED else f"Decode with {use.layer.num_heads} heads of MLA"
    seen = failed.failures[0].seen.splitlines()[0]
    return f"{what} runs TRITON's general kernel, since the faster one failed its check. {seen}"


def form_fallbacks(name: str, backend: AttentionBackend, needs: Requirements) -> list[str]:
    """For the forms of attention that the backend does not declare."""
    notes = []
    if needs.uses_for(EXPANDED) and not backend.capabilities.expanded_mla:
        notes.append(f"MLA prefills attend on the latent, since attention backend {name} declares no `expanded_mla`.")
    if needs.uses_for(KEY_RANGES) and not backend.capabilities.key_ranges:
        notes.append(f"Windowed decodes copy a block of keys, since attention backend {name} declares no `key_ranges`.")
    return notes


def graph_fallbacks(name: str, backend: AttentionBackend, config: EngineConfig) -> list[str]:
    if config.device != "cuda" or config.settings.enforce_eager:
        return []
    if not backend.capabilities.graphs:
        return [f"Steps run without CUDA graphs, since attention backend {name} declares none."]
    if config.lockstep:
        return ["Steps with prompts run without CUDA graphs, since the experts are split across DP replicas."]
    return []
