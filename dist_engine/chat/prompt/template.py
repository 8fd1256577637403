"""A chat template, and the prompt that it gives for a conversation that is fitted to it."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from dist_engine.chat.formats import HERMES, THINK, ReasoningFormat, ToolFormat
from dist_engine.chat.messages import Message
from dist_engine.chat.prompt.deadline import call_before
from dist_engine.chat.prompt.fitting import fit
from dist_engine.chat.prompt.probing import Prober, Render, TemplateTraits
from dist_engine.errors import InvalidRequest, quote

Json = Mapping[str, Any]
_ROLES = {"system", "user", "assistant", "tool"}
_MAX_OTHER_ROLES = 16
# Some templates go through all messages for each message, and would take hours on a long conversation.
MAX_RENDER_SECONDS = 10.0  # of CPU time
# Timing starts a thread, and with so few messages even those templates are quick.
_MAX_UNTIMED_MESSAGES = 256


class _RenderAttempt(NamedTuple):
    messages: list[Message]
    tools: Sequence[Json] | None


class Template:
    """A chat template, with what probing has found out about it.

    Many templates treat messages differently when there are tools, so that case is another `Template`.
    """

    def __init__(self, render: Render, source: str, with_tools: bool) -> None:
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
        """Fit a conversation to the template, and render it. `calls` and `reasoning` are the model's, if known."""
        self._check_roles(messages)
        if variables.get("documents") and not self.traits.writes_documents:
            messages = _with_instructions(messages, "# Documents\n\n" + _json_lines(variables["documents"]))

        errors = []
        attempts = self._attempts(messages, tools, calls)
        deadline = time.thread_time() + MAX_RENDER_SECONDS
        for attempt in attempts:
            fitted = fit(attempt.messages, self.traits.needs, calls or HERMES, reasoning or THINK)
            render = partial(self._render, fitted, tools=attempt.tools, **variables)
            try:
                return call_before(deadline, render) if len(fitted) > _MAX_UNTIMED_MESSAGES else render()
            except TimeoutError:
                limit = f"more than {MAX_RENDER_SECONDS:g} s for {len(messages)} messages"
                raise InvalidRequest(f"The chat template needs {limit}. Send fewer.", "messages") from None
            except Exception as error:  # a template can raise anything, and does so to reject a conversation
                errors.append(quote(error))
        raise InvalidRequest(f"The chat template rejected the messages. {errors[0]:.500}", "messages")

    def _attempts(
        self, messages: list[Message], tools: Sequence[Json] | None, calls: ToolFormat | None
    ) -> list[_RenderAttempt]:
        """The ways to show the tools to the model, the best first."""
        if not tools:
            return [_RenderAttempt(messages, tools)]
        attempts = []
        if self.traits.writes_tools:
            attempts.append(_RenderAttempt(messages, tools))
            # A template that spells out schemas can fail on a valid one, which no probe foresees.
            attempts.append(_RenderAttempt(messages, [_with_defaults(tool) for tool in tools]))
        attempts.append(_RenderAttempt(_with_instructions(messages, _tools_as_text(tools, calls)), tools=None))
        return attempts

    def _check_roles(self, messages: list[Message]) -> None:
        """Refuse a role that the template would silently leave out."""
        other_roles = sorted({message.role for message in messages} - _ROLES)
        for role in other_roles[:_MAX_OTHER_ROLES]:
            if not Prober(self._render, self._with_tools).keeps(role):
                raise InvalidRequest(f"The chat template has no place for the role {role!r:.60}.", "messages")
        if len(other_roles) > _MAX_OTHER_ROLES:
            message = f"The messages have more than {_MAX_OTHER_ROLES} roles that are not OpenAI's."
            raise InvalidRequest(message, "messages")


def _json_lines(values: Sequence[Any]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False, default=str) for value in values)


def _with_defaults(tool: Json) -> Json:
    """The tool with the fields that OpenAI lets a client leave out."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}


def _tools_as_text(tools: Sequence[Json], form: ToolFormat | None) -> str:
    """Instructions that describe the tools, for a template that does not."""
    functions = [tool.get("function", tool) for tool in tools]
    text = "# Tools\n\nYou can call these functions:\n" + _json_lines(functions)
    if form:
        example = form.write([("NAME", {"KEY": "VALUE"})])
        text += f"\n\nWrite a call like this:\n{example}"
    return text


def _with_instructions(messages: list[Message], text: str) -> list[Message]:
    """Append a text to the first system message, which is added if there is none."""
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    return [Message("system", text), *messages]
