"""A chat template, and the prompt that it gives for a conversation that is fitted to it."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

from dist_engine.chat.formats import HERMES, THINK, ReasoningFormat, ToolFormat
from dist_engine.chat.messages import Message
from dist_engine.chat.prompt.fitting import fit
from dist_engine.chat.prompt.probing import Prober, Render, TemplateTraits
from dist_engine.errors import InvalidRequest, quote

Json = Mapping[str, Any]
_ROLES = {"system", "user", "assistant", "tool"}
_MAX_OTHER_ROLES = 16
# Of CPU time. Some templates go through all messages for each message, and would take hours on a long conversation.
MAX_RENDER_SECONDS = 10.0
# Timing makes a template several times as slow, and with so few messages even those are quick.
_MAX_UNTIMED_MESSAGES = 256


@contextmanager
def _until(deadline: float) -> Iterator[None]:
    """Ends this thread's work at a function call after the deadline, since nothing can interrupt it from outside."""

    def check(*_: Any) -> None:
        if time.thread_time() > deadline:
            raise TimeoutError

    before = sys.gettrace()
    sys.settrace(check)
    try:
        yield
    finally:
        sys.settrace(before)


class Template:
    def __init__(self, render: Render, source: str, with_tools: bool) -> None:
        """Many templates treat messages otherwise when there are tools, so that case is another `Template`."""
        self._render = render
        self._source = source
        self._with_tools = with_tools

    @cached_property
    def traits(self) -> TemplateTraits:
        return Prober(self._render, self._with_tools).traits(self._source)

    def prompt(
        self,
        messages: list[Message],
        tools: Sequence[Json] | None,
        variables: Json,
        calls: ToolFormat | None,
        reasoning: ReasoningFormat | None,
    ) -> str:
        """The formats are the model's, where they are known."""
        self._check_roles(messages)
        if variables.get("documents") and not self.traits.writes_documents:
            messages = _with_instructions(messages, "# Documents\n\n" + _json_lines(variables["documents"]))

        attempts: list[tuple[list[Message], Sequence[Json] | None]] = []
        if not tools or self.traits.writes_tools:
            attempts.append((messages, tools))
        if tools and self.traits.writes_tools:
            # A template that spells out schemas can fail on a valid one, which no probe foresees.
            attempts.append((messages, list(map(_completed, tools))))
        if tools:
            attempts.append((_with_instructions(messages, _describe(tools, calls)), None))

        errors = []
        deadline = time.thread_time() + MAX_RENDER_SECONDS
        for conversation, described in attempts:
            fitted = fit(conversation, self.traits.needs, calls or HERMES, reasoning or THINK)
            try:
                with _until(deadline) if len(fitted) > _MAX_UNTIMED_MESSAGES else nullcontext():
                    return self._render(fitted, tools=described, **variables)
            except TimeoutError:
                limit = f"more than {MAX_RENDER_SECONDS:g} s for {len(messages)} messages"
                raise InvalidRequest(f"The chat template needs {limit}. Send fewer.", "messages") from None
            except Exception as error:  # a template can raise anything, and does so to reject a conversation
                errors.append(quote(error))
        raise InvalidRequest(f"The chat template rejected the messages. {errors[0]:.500}", "messages")

    def _check_roles(self, messages: list[Message]) -> None:
        for n, role in enumerate(sorted({message.role for message in messages} - _ROLES)):
            if n == _MAX_OTHER_ROLES:
                raise InvalidRequest(f"The messages have more than {n} roles that are not OpenAI's.", "messages")
            if not Prober(self._render, self._with_tools).keeps(role):
                raise InvalidRequest(f"The chat template has no place for the role {role!r:.60}.", "messages")


def _json_lines(values: Sequence[Any]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False, default=str) for value in values)


def _completed(tool: Json) -> Json:
    """With the fields that OpenAI lets one leave out."""
    given = {key: value for key, value in tool["function"].items() if value is not None}
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": given | {key: given.get(key, defaults[key]) for key in defaults}}


def _describe(tools: Sequence[Json], form: ToolFormat | None) -> str:
    text = "# Tools\n\nYou can call these functions:\n" + _json_lines([x.get("function", x) for x in tools])
    return f"{text}\n\nWrite a call like this:\n{form.write([('NAME', {'KEY': 'VALUE'})])}" if form else text


def _with_instructions(messages: list[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    return [Message("system", text), *messages]
