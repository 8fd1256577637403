"""Writes the grammar of a *guarded* reply: text is free, and a call is held to its tool's schema.

This serves `strict` tools under tool_choice "auto".
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from llguidance import regex_to_lark

from dist_engine.chat.formats import (
    HARMONY_ANSWERS,
    HARMONY_PREAMBLE,
    ReasoningFormat,
    ToolFormat,
    call_tags,
    object_head_pattern,
)
from dist_engine.chat.grammars.arguments import argument_rules
from dist_engine.chat.grammars.builder import ANY_TEXT, Grammar, LarkBuilder, literal
from dist_engine.chat.grammars.calls import any_call, call_head, further_calls
from dist_engine.chat.reasoning import ReplyStart
from dist_engine.chat.reply import ReplyFormat
from dist_engine.chat.tools import Tool


class GuardedGrammarWriter:
    """Writes one grammar. Each tag at which the parser starts to read a call is a *trigger*, which ends free text."""

    def __init__(
        self, reply: ReplyFormat, form: ToolFormat, tag_tokens: Mapping[str, int], special_ids: Collection[int]
    ) -> None:
        """`special_ids` are all tokens that llguidance matches only by id, and `tag_tokens` those in the markup."""
        self._reply = reply
        self._form = form
        self._tag_tokens = tag_tokens
        self._special_ids = special_ids
        self._lark = LarkBuilder(tag_tokens)
        self._free_text = self._lark.terminal(ANY_TEXT)
        self._arguments = argument_rules(self._lark, form, map(_as_enforced, reply.tools.values()))

    def write(self, start: ReplyStart) -> Grammar:
        reasoning = self._reply.reasoning
        if reasoning and self._reply.is_harmony:
            rule = self._harmony(reasoning, start)
        elif reasoning and start.is_reasoning:
            rule = self._from_within_reasoning(reasoning)
        elif reasoning and start.may_reason:
            opening = self._until(reasoning.openings[0], r"/\s*/")
            with_reasoning = f"{opening} {self._from_within_reasoning(reasoning)}"
            without_reasoning = self._text_with_calls(excluded_tags=reasoning.openings[:1])
            rule = f"{with_reasoning} | {without_reasoning}"
        else:
            rule = f"{self._rest_of_prefilled_call()} {self._text_with_calls()}"
        return self._lark.finish(rule, has_answer=False)

    def _text_with_calls(self, excluded_tags: tuple[str, ...] = ()) -> str:
        segments = self._segments(call_tags(self._form), excluded_tags)
        if self._form.untagged:
            segments += [self._untagged_call(name) for name, tool in self._reply.tools.items() if tool.strict]
        return self._lark.rule(f"{self._any_number_of(segments)} {self._free_text}")

    def _from_within_reasoning(self, form: ReasoningFormat) -> str:
        """The rest of the reasoning and of the reply. A model can call, or end, without closing its reasoning."""
        segments = self._segments(self._reply.call_tags_in_reasoning, excluded_tags=form.closings)
        closing = self._lark.either(map(self._until, form.closings))
        reasoning = self._any_number_of(segments)
        return self._lark.rule(f"{reasoning} ({self._free_text} | {closing} {self._text_with_calls()})")

    def _any_number_of(self, segments: list[str]) -> str:
        return f"{self._lark.either(segments)}*" if segments else ""

    def _segments(self, triggers: tuple[str, ...], excluded_tags: tuple[str, ...]) -> list[str]:
        """The kinds of segment: free text that ends with calls, or with a special token that means nothing here."""
        segments = [f"{self._until(tag)} {self._lark.either(self._calls_after(tag))}" for tag in triggers]
        markup = " ".join(triggers + excluded_tags)
        meaningful = {token_id for text, token_id in self._tag_tokens.items() if text in markup}
        if meaningless := set(self._special_ids) - meaningful:
            segments.append(f"{self._free_text} {_any_token(meaningless)}")
        return segments

    def _until(self, tag: str, text: str = ANY_TEXT) -> str:
        """Text, and then a tag. The parser reads text, so the tag also counts if ordinary tokens spell it."""
        lark = self._lark
        spellings = [lark.lazy(f"{text} {literal(tag)}")]
        if any(token in tag for token in self._tag_tokens):
            spellings.append(lark.text_until(tag, text))
        return lark.either(spellings)

    def _calls_after(self, written: str) -> list[str]:
        """Each way to complete calls that start with `written`, with the format's opening or without it."""
        lark = self._lark
        options = []
        for form in self._form.spellings:
            for opening in dict.fromkeys((form.opening, "")):
                first_calls = []
                for name, arguments in self._arguments.items():
                    head = opening + form.head(name)
                    if head.startswith(written):
                        first_calls.append(f"{call_head(lark, head.removeprefix(written))} {arguments}")
                if first_calls:
                    options.append(f"{lark.either(first_calls)} {lark.text(form.tail)} {self._after_first_call(form)}")
        return options

    def _after_first_call(self, form: ToolFormat) -> str:
        """Further calls and the closing tag. In a format with no such tag, each call has its own trigger instead."""
        lark = self._lark
        if not form.closing:
            return ""
        call = any_call(lark, form, self._arguments)
        return f"{further_calls(lark, form, call, self._reply.parallel_calls)} {lark.text(form.closing)}"

    def _untagged_call(self, name: str) -> str:
        """Free text, and then a call in bare JSON. Only a strict tool's name tells that from other JSON."""
        lark = self._lark
        form = self._form
        head_regex = regex_to_lark(object_head_pattern(name), "")
        head = lark.lazy(f"{ANY_TEXT} /{head_regex}/")
        after_name = form.call.partition('$name"')[2]
        before_arguments = after_name.partition("$arguments")[0]
        return f"{head} {lark.text(before_arguments)} {self._arguments[name]} {lark.text(form.tail)}"

    def _rest_of_prefilled_call(self) -> str:
        """The rest of the calls, if a continued message ends with their opening tag to make the model call."""
        written = self._reply.prefill.undecided
        if not written.startswith(call_tags(self._form)):
            return ""
        options = self._calls_after(written)
        return self._lark.either(options) if options else ""

    def _harmony(self, reasoning: ReasoningFormat, start: ReplyStart) -> str:
        """Any number of thoughts and remarks to the user, and then a call or the answer."""
        lark = self._lark
        if start.prefill and not start.is_reasoning:  # the answer has begun
            return self._free_text
        rest_of_message = lark.text_until(reasoning.closings[0])
        header = lark.either(map(lark.text, (reasoning.openings[0], HARMONY_PREAMBLE)))
        answer_header = lark.either(map(lark.text, HARMONY_ANSWERS))
        last_message = lark.either([f"{answer_header} {self._free_text}", *self._calls_after("")])
        open_message = rest_of_message if start.is_reasoning else ""
        return f"{open_message} ({header} {rest_of_message})* {last_message}"


def _as_enforced(tool: Tool) -> Tool:
    """The tool as the grammar enforces it. One that is not strict takes any arguments.

    A strict one is not refused for a keyword that no grammar can enforce, since the model may never call it. The
    finished call is checked for that.
    """
    return replace(tool, strict=False) if tool.strict else Tool(tool.name, {"type": "object"})


def _any_token(token_ids: set[int]) -> str:
    """Any one of some tokens. They are written as ranges, since some vocabularies reserve thousands."""
    firsts = sorted(token_id for token_id in token_ids if token_id - 1 not in token_ids)
    lasts = sorted(token_id for token_id in token_ids if token_id + 1 not in token_ids)
    return "<[" + ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)) + "]>"
