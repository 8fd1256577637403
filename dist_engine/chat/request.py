"""A chat request, and the assistant's turn that is prepared from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dist_engine.chat.grammars.builder import Grammar
from dist_engine.chat.parsing.parser import ReplyParser
from dist_engine.chat.reply import ReplyFormat


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """A conversation to continue. The fields mean what they do in OpenAI's and vLLM's chat API."""

    messages: Any
    tools: Sequence[Any] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    structured: bool = False  # the request has a `response_format`, or other structured output
    reasoning_effort: str | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None  # None is true, unless the final message is continued
    continue_final_message: bool = False


@dataclass(frozen=True, kw_only=True)
class Turn:
    """The assistant's next turn: how to generate it, and how to read it. Plain data, which can be pickled."""

    prompt: str
    grammar: Grammar | None  # if None, the request's structured output applies as it is
    keep_special_tokens: bool  # the parser needs tags that `skip_special_tokens` would drop
    stop_token_ids: frozenset[int]
    named_call: bool  # `tool_choice` names the function
    is_reasoning: bool  # the prompt leaves the reply inside its reasoning
    reply: ReplyFormat

    def parser(self) -> ReplyParser:
        """A parser for one choice. It is cheap, since the prefill has been parsed already."""
        return ReplyParser(self.reply)
