"""Serve language models across tensor-, data- and decode-context-parallel workers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dist_engine.engine.async_llm import AsyncLLM
    from dist_engine.engine.llm import LLM
    from dist_engine.engine.outputs import CompletionOutput, Logprob, RequestOutput
    from dist_engine.engine.params import SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

_MODULES = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    "SamplingParams": "params",
    "StructuredOutputsParams": "params",
    "TextPrompt": "params",
    "TokensPrompt": "params",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and the ranks do not pay for the front process's modules.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"dist_engine.engine.{_MODULES[name]}"), name)
