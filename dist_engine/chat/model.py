"""Prepares chat requests for one model: the prompt, the grammar, and what the parser needs. Thread-safe."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist_engine.chat import formats
from dist_engine.chat.formats import HARMONY, HARMONY_ANSWERS, HARMONY_REASONING, ReasoningFormat, ToolFormat
from dist_engine.chat.grammars.constrained import constrained_grammar
from dist_engine.chat.grammars.guarded import GuardedGrammarWriter
from dist_engine.chat.parsing.parser import with_prefill
from dist_engine.chat.prompt.images import ImageTokens
from dist_engine.chat.prompt.renderer import PromptRenderer
from dist_engine.chat.reasoning import start_of_reply
from dist_engine.chat.reply import ReplyFormat
from dist_engine.chat.request import ChatRequest, Turn
from dist_engine.chat.tools import ToolSelection, select_tools
from dist_engine.chat.vocabulary import TagVocabulary
from dist_engine.config.server import ApiSettings
from dist_engine.errors import InvalidRequest, Refusal, quote


class ChatModel:
    """A model's tokenizer and chat template, as chat requests need them. It can be pickled."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None = None,
        tokenizer_mode: str = "auto",
        architecture: str = "",
        image_tokens: ImageTokens | None = None,
    ) -> None:
        """`tokenizer` is transformers', or None. `chat_template` is a template, its file, or None for the model's."""
        self._set_up(tokenizer, _template_source(chat_template), tokenizer_mode, architecture, image_tokens)

    def _set_up(
        self,
        tokenizer: Any,
        source: str | None,
        tokenizer_mode: str,
        architecture: str,
        image_tokens: ImageTokens | None,
    ) -> None:
        self._set_up_arguments = (tokenizer, source, tokenizer_mode, architecture, image_tokens)
        self._vocabulary = TagVocabulary(tokenizer)
        self._renderer = PromptRenderer(tokenizer, self._vocabulary, source, tokenizer_mode, architecture, image_tokens)

    def __getstate__(self) -> tuple[Any, ...]:
        """Leave the caches behind. The template travels as text, since its file may be gone."""
        return self._set_up_arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._set_up(*state)

    def render(self, request: ChatRequest, settings: ApiSettings | None = None) -> str:
        """The request's prompt alone."""
        settings = settings or ApiSettings()
        model_calls, reasoning = self._formats(settings)
        return self._renderer.render(request, settings, model_calls, reasoning).text

    def prepare(self, request: ChatRequest, settings: ApiSettings) -> Turn:
        """Work out the assistant's next turn.

        The reply is *constrained* by a grammar if it must call, or if a structured answer must share it with calls or
        reasoning. It is *guarded* if it may call a strict tool. Otherwise this gives it no grammar.
        """
        selection = select_tools(request.tools, request.tool_choice)
        model_calls, reasoning = self._formats(settings)
        is_harmony = model_calls is HARMONY
        calls = _call_format(selection, model_calls, may_choose=settings.enable_auto_tool_choice or is_harmony)
        prompt = self._renderer.render(request, settings, model_calls, reasoning)
        start = start_of_reply(reasoning, prompt.text, prompt.prefill)
        tag_tokens = self._tag_tokens(calls, start.reasoning, is_harmony)
        reply = ReplyFormat(
            reasoning=start.reasoning,
            calls=calls,
            tools=selection.tools,
            parallel_calls=request.parallel_tool_calls and selection.mode != "named",
        )
        call_tags = formats.call_tags(calls) if calls else ()

        if selection.forced or (request.structured and (calls or start.reasoning)):
            grammar = constrained_grammar(reply, start, tag_tokens, has_answer=not selection.forced)
            # The grammar goes on with open reasoning. After any other prefill it starts a whole reply.
            prefill = start.prefill if start.is_reasoning else ""
            reply = with_prefill(replace(reply, constrained=True), prefill)
        elif calls and any(tool.strict for tool in selection.tools.values()):
            # Reasoning may quote a call, so there only a special token begins one.
            special_call_tags = tuple(tag for tag in call_tags if tag in tag_tokens)
            reply = with_prefill(replace(reply, guarded=True, call_tags_in_reasoning=special_call_tags), start.prefill)
            grammar = GuardedGrammarWriter(reply, calls, tag_tokens, self._vocabulary.tags.values()).write(start)
        else:
            grammar = None
            reply = with_prefill(replace(reply, call_tags_in_reasoning=call_tags), start.prefill)

        end_tokens = model_calls.end_tokens if model_calls and (calls or is_harmony) else ()
        added_ids = self._vocabulary.added_ids
        return Turn(
            prompt=prompt.text,
            grammar=grammar,
            keep_special_tokens=self._vocabulary.any_special(tag_tokens.values()),
            stop_token_ids=frozenset(added_ids[token] for token in end_tokens if token in added_ids),
            named_call=selection.mode == "named",
            is_reasoning=start.is_reasoning,
            reply=replace(reply, tag_spellings=self._tag_spellings(reply)),
        )

    def _formats(self, settings: ApiSettings) -> tuple[ToolFormat | None, ReasoningFormat | None]:
        """The model's formats for calls and for reasoning, where the server's flags or its tokens tell them."""
        calls = formats.TOOL_FORMATS.get(settings.tool_call_parser or "")
        reasoning = formats.REASONING_FORMATS.get(settings.reasoning_parser or "")
        if calls is HARMONY or reasoning is HARMONY_REASONING or self._vocabulary.has_harmony_tokens:
            return HARMONY, HARMONY_REASONING
        return calls, reasoning

    def _tag_tokens(
        self, calls: ToolFormat | None, reasoning: ReasoningFormat | None, is_harmony: bool
    ) -> Mapping[str, int]:
        """The ids of the special tokens in the markup that a reply can hold, by their text."""
        markup = [form.markup for form in (calls, reasoning) if form]
        if is_harmony:
            markup += HARMONY_ANSWERS
        return self._vocabulary.tags_in(" ".join(markup))

    def _tag_spellings(self, reply: ReplyFormat) -> dict[int, str]:
        """The value of `ReplyFormat.tag_spellings`."""
        if reply.reasoning is None:
            return {}
        ends = ("<|end|>",) if reply.is_harmony else reply.reasoning.closings + reply.call_tags_in_reasoning
        return self._vocabulary.spellings_for(ends)


def _template_source(chat_template: str | None) -> str | None:
    """The text of --chat-template, which is that text or the path of its file."""
    if chat_template is None or "{" in chat_template:
        return chat_template
    try:
        return Path(chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise Refusal(f"--chat-template is neither a template nor a readable file. {quote(error)}") from None


def _call_format(selection: ToolSelection, model_format: ToolFormat | None, may_choose: bool) -> ToolFormat | None:
    """The format of this request's calls, or None if it allows none. Without the model's, a forced call is JSON."""
    if selection.mode == "none":
        return None
    if selection.mode == "auto" and not (model_format and may_choose):
        needs = "a server started with --enable-auto-tool-choice and --tool-call-parser"
        raise InvalidRequest(f'tool_choice "auto" needs {needs}. Name a tool, or use "required".', "tool_choice")
    if model_format is None:
        return formats.ARGUMENTS_ONLY if selection.mode == "named" else formats.JSON_LIST
    if not model_format.is_object:  # the name stands in markup, with no escapes
        for name in selection.tools:
            if not (name and model_format.name_pattern.fullmatch(name)):
                raise InvalidRequest(f"This model's format for calls cannot hold the name {name!r:.100}.", "tools")
    return model_format
