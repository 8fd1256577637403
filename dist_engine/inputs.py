"""Where programs written for vLLM look for the kinds of prompt."""

from dist_engine.engine.params import TextPrompt, TokensPrompt

__all__ = ["TextPrompt", "TokensPrompt"]
