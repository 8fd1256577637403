"""Where programs written for vLLM look for these."""

from dist_engine.engine.params import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
