"""The slower paths that a configuration takes, as lines for the start-up log."""

from dist_engine.attention.checker.requirements import Requirements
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
        from dist_engine.attention.backends.triton_backend import gluon_lacks

        for use in needs.uses:
            if use.prefill and (lacks := gluon_lacks(use.layer, needs.device)):
                general = f"Prefill with heads of {use.layer.head_dim} runs TRITON's general kernel"
                notes.append(f"{general}. The faster one needs {', and '.join(lacks)}.")
    return list(dict.fromkeys(notes))


def graph_fallbacks(name: str, backend: AttentionBackend, config: EngineConfig) -> list[str]:
    if config.device != "cuda" or config.settings.enforce_eager:
        return []
    if not backend.capabilities.graphs:
        return [f"Steps run without CUDA graphs, since attention backend {name} declares none."]
    if config.lockstep:
        return ["Steps with prompts run without CUDA graphs, since the experts are split across DP replicas."]
    return []
