"""Where programs written for vLLM look for `LoRARequest`."""

from dist_engine.engine.params import LoRARequest

__all__ = ["LoRARequest"]
