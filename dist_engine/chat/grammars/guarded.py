"""Writes the grammar for `strict` tools under tool_choice "auto": text is free, and a call is held to its schema."""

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
from dist_engine.chat.grammars.builder import ANY_TEXT, Grammar, LarkBuilder, literal
from dist_engine.chat.reasoning import ReplyStart
from dist_engine.chat.reply import ReplyFormat
from dist_engine.chat.tools import Tool


class GuardedGrammarWriter:
    """Writes one grammar. Each tag at which the parser starts to read a call is a trigger that ends the free text."""

    def __init__(
        self, reply: ReplyFormat, form: ToolFormat, tag_tokens: Mapping[str, int], special_ids: Collection[int]
    ) -> None:
        """`tag_tokens` are the markup's among `special_ids`, the tokens that llguidance matches only by id."""
        self._reply = reply
        self._form = form
        self._tag_tokens = tag_tokens
        self._special_ids = special_ids
        self._writer = LarkBuilder(tag_tokens)
        self._text = self._writer.terminal(ANY_TEXT)
        self._arguments = self._writer.arguments(form, map(_as_enforced, reply.tools.values()))

    def write(self, start: ReplyStart) -> Grammar:
        reasoning = self._reply.reasoning
        if reasoning and self._reply.is_harmony:
            rule = self._harmony(reasoning, start)
        elif reasoning and start.is_reasoning:
            rule = self._reasoning(reasoning)
        elif reasoning and start.may_reason:
            opening = self._until(reasoning.openings[0], r"/\s*/")
            rule = f"{opening} {self._reasoning(reasoning)} | {self._body(reasoning.openings[0])}"
        else:
            rule = f"{self._rest_of_prefilled_call()} {self._body()}"
        return self._writer.finish(rule, has_answer=False)

    def _body(self, *excluded_tags: str) -> str:
        """Text with calls in it."""
        tags = call_tags(self._form)
        pieces = self._pieces(tags, excluded_tags)
        if self._form.untagged:
            pieces += [self._untagged_call(name) for name, tool in self._reply.tools.items() if tool.strict]
        return self._writer.rule(f"{self._any_number(pieces)} {self._text}")

    def _reasoning(self, form: ReasoningFormat) -> str:
        """Reasoning and the rest of the reply. A model can call, or end, without closing its reasoning."""
        writer = self._writer
        pieces = self._pieces(self._reply.call_tags_in_reasoning, form.closings)
        closing = writer.either(map(self._until, form.closings))
        return writer.rule(f"{self._any_number(pieces)} ({self._text} | {closing} {self._body()})")

    def _any_number(self, pieces: list[str]) -> str:
        return f"{self._writer.either(pieces)}*" if pieces else ""

    def _pieces(self, triggers: tuple[str, ...], excluded_tags: tuple[str, ...]) -> list[str]:
        """The ways in which a run of free text ends: with calls, or with a special token that means nothing here."""
        pieces = [f"{self._until(tag)} {self._writer.either(self._calls_after(tag))}" for tag in triggers]
        markup = " ".join(triggers + excluded_tags)
        taken = {token_id for text, token_id in self._tag_tokens.items() if text in markup}
        if free := set(self._special_ids) - taken:
            pieces.append(f"{self._text} {_any_token(free)}")
        return pieces

    def _until(self, tag: str, text: str = ANY_TEXT) -> str:
        """Text up to and with a tag. The parser reads text, so the tag counts too if ordinary tokens spell it."""
        writer = self._writer
        spellings = [writer.lazy(f"{text} {literal(tag)}")]
        if any(token in tag for token in self._tag_tokens):
            spellings.append(writer.text_until(tag, text))
        return writer.either(spellings)

    def _calls_after(self, written: str) -> list[str]:
        """Each way to go on with calls whose start has been written, with the format's opening or without it."""
        writer = self._writer
        options = []
        for form in self._form.spellings:
            for opening in dict.fromkeys((form.opening, "")):
                first_calls = [
                    f"{writer.head((opening + form.head(name)).removeprefix(written))} {rule}"
                    for name, rule in self._arguments.items()
                    if (opening + form.head(name)).startswith(written)
                ]
                if first_calls:
                    options.append(f"{writer.either(first_calls)} {writer.text(form.tail)} {self._rest_of_list(form)}")
        return options

    def _rest_of_list(self, form: ToolFormat) -> str:
        """What follows a first call. With no closing tag that is free text, where each call has its own trigger."""
        writer = self._writer
        if not form.closing:
            return ""
        return f"{writer.more_calls(form, writer.call(form, self._arguments), self._reply)} {writer.text(form.closing)}"

    def _untagged_call(self, name: str) -> str:
        """A call in bare JSON, which only a strict tool's name tells from other JSON."""
        writer = self._writer
        form = self._form
        head = writer.lazy(f"{ANY_TEXT} /{regex_to_lark(object_head_pattern(name), '')}/")
        before_arguments = form.call.partition('$name"')[2].partition("$arguments")[0]
        return f"{head} {writer.text(before_arguments)} {self._arguments[name]} {writer.text(form.tail)}"

    def _rest_of_prefilled_call(self) -> str:
        """A continued message can end with a call's opening tag, to make the model call."""
        written = self._reply.prefill.undecided
        options = self._calls_after(written) if written.startswith(call_tags(self._form)) else []
        return self._writer.either(options) if options else ""

    def _harmony(self, reasoning: ReasoningFormat, start: ReplyStart) -> str:
        """Thoughts and remarks to the user, and then a call or the answer."""
        writer = self._writer
        if start.prefill and not start.is_reasoning:  # the answer has begun
            return self._text
        rest_of_message = writer.text_until(reasoning.closings[0])
        header = writer.either(map(writer.text, (reasoning.openings[0], HARMONY_PREAMBLE)))
        answer = f"{writer.either(map(writer.text, HARMONY_ANSWERS))} {self._text}"
        last_message = writer.either([answer, *self._calls_after("")])
        return f"{rest_of_message if start.is_reasoning else ''} ({header} {rest_of_message})* {last_message}"


def _as_enforced(tool: Tool) -> Tool:
    """A tool that is not strict takes any arguments.

    A strict one is not refused for a keyword that no grammar can enforce, since the model may never call it. The
    finished call is checked for that.
    """
    return replace(tool, strict=False) if tool.strict else Tool(tool.name, {"type": "object"})


def _any_token(token_ids: set[int]) -> str:
    """As ranges, since some vocabularies reserve thousands of tokens."""
    firsts = sorted(token_id for token_id in token_ids if token_id - 1 not in token_ids)
    lasts = sorted(token_id for token_id in token_ids if token_id + 1 not in token_ids)
    return "<[" + ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)) + "]>"
