"""Finds what a template needs, by rendering small conversations and looking for each of their parts in the prompt."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

from dist_engine.chat.messages import Message, ToolCall
from dist_engine.chat.prompt.fitting import Needs, fit

log = logging.getLogger("dist_engine")
# Takes the messages, and the other arguments of a template by name.
Render = Callable[..., str]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_MARKER = "Part0."  # a text to look for in the prompt. `_conversation` numbers its own from 1.
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": _MARKER, "parameters": _PARAMETERS}}]
_ROLES = {"s": "system", "u": "user"}


@dataclass(frozen=True)
class TemplateTraits:
    """What probing has found out about a template."""

    needs: Needs
    writes_tools: bool = True
    writes_documents: bool = True
    has_thinking_switch: bool = False
    efforts: tuple[str, ...] = EFFORTS  # the values of `reasoning_effort` that it does not reject

    def nearest_effort(self, effort: str) -> str:
        """The nearest effort that the template takes, and the higher of two. An unknown word stays as it is."""
        if effort not in EFFORTS:
            return effort

        def distance(candidate: str) -> int:
            return abs(EFFORTS.index(candidate) - EFFORTS.index(effort))

        return min(reversed(self.efforts), key=distance, default=effort)


def _conversation(script: str) -> tuple[list[Message], list[str]]:
    """The messages that a script describes, and the texts in them that must reach the prompt.

    Each word of the script is a message:

        s, u, t   from the system, the user or a tool
        e         an empty one from the assistant
        a, r, c   the assistant's answer, reasoning and call, in any combination: "rcc" reasons and calls twice
        i         gives that message's calls short ids

    So "u c t a" is a question, a call, its result and the answer.
    """
    messages: list[Message] = []
    parts: list[str] = []
    unanswered: list[str] = []

    def part() -> str:
        parts.append(f"Part{len(parts) + 1}.")
        return parts[-1]

    for word in script.split():
        if word in _ROLES:
            messages.append(Message(_ROLES[word], part()))
        elif word == "t":
            call_id = unanswered.pop(0) if unanswered else "call_unknown"
            messages.append(Message("tool", part(), call_id=call_id))
        else:
            calls = []
            for _ in range(word.count("c")):
                value = part()
                call_id = str(len(parts)) if "i" in word else f"call_with_a_long_id_{len(parts)}"
                calls.append(ToolCall(call_id, name="probe", text=f'{{"key": "{value}"}}', arguments={"key": value}))
            unanswered = [call.id for call in calls]
            content = part() if "a" in word else ""
            reasoning = part() if "r" in word else ""
            messages.append(Message("assistant", content=content, reasoning=reasoning, calls=tuple(calls)))
    return messages, parts


def _moves_system(messages: list[Message], prompt: str) -> bool:
    """Whether a later system message is written before what precedes it, which would defeat the prefix cache."""
    return any(
        message.role == "system" and prompt.find(message.content) < prompt.find(previous.content)
        for previous, message in pairwise(messages)
    )


class Prober:
    """Probes one template. Each probe is a script for `_conversation`, with the needs that could repair its prompt."""

    def __init__(self, render: Render, with_tools: bool) -> None:
        self._render = render
        self._tools = _TOOLS if with_tools else None
        self._needs = Needs()
        self._writes_tools = False

    def traits(self, source: str) -> TemplateTraits:
        """Run all probes. `source` is the template's text, if it has one."""
        if not self._is_whole("u a u"):
            log.warning("The chat template rejects or leaves out parts of a plain conversation. It is used as it is.")
            return TemplateTraits(Needs())
        if "<|tool_call_argument_begin|>" in source:  # the model reads the function's name from the id
            self._needs = Needs(ids="numbered")
        elif "[CALL_ID]" in source or "[TOOL_RESULTS]" in source:  # Mistral's models have seen no other ids
            self._needs = Needs(ids="nine characters")
        self._writes_tools = _MARKER in self._prompt("u")
        self._find_turns()
        self._find_calls()
        self._need("s u c t", {"system_in_user": True})
        self._find_reasoning()
        self._need("u cc t s t", {"system_in_results": True})
        self._need("u rc t s rc t s", {"system_in_results": True})

        with_thinking = self._prompt("u", enable_thinking=True, thinking=True)
        without_thinking = self._prompt("u", enable_thinking=False, thinking=False)
        with_document = self._prompt("u", documents=[{"title": "A", "text": _MARKER, "doc_id": 1}])
        return TemplateTraits(
            self._needs,
            writes_tools=self._writes_tools,
            writes_documents=_MARKER in with_document,
            has_thinking_switch=with_thinking != without_thinking,
            efforts=tuple(filter(self._takes_effort, EFFORTS)),
        )

    def keeps(self, role: str) -> bool:
        """Whether a message with a role that OpenAI does not have reaches the prompt, before or after a user's."""
        message = {"role": role, "content": _MARKER}
        user = {"role": "user", "content": "A"}
        return _MARKER in self._try([message, user]) or _MARKER in self._try([user, message])

    def _takes_effort(self, effort: str) -> bool:
        return bool(self._prompt("u", reasoning_effort=effort, enable_thinking=effort != "none"))

    def _find_turns(self) -> None:
        self._need("u u a a u", {"alternation": True})
        self._need("s u a u", {"system_in_user": True})
        self._need("s s u a s u", {"one_system": True})
        self._need("u s", {"one_system": True})
        self._need("a u", {"user_first": True})
        self._need("s", {"some_user": True})
        self._need("u e u", {"some_content": True})

    def _find_calls(self) -> None:
        spellings = [
            {"ids": ids, "text_arguments": text, "null_content": null}
            for ids, text, null in product((self._needs.ids, "nine characters"), (False, True), (False, True))
        ]
        if not self._need("u c", *spellings):
            self._needs = replace(self._needs, calls_in_content=True)
        short_ids = {"ids": "nine characters"}
        named = {"named_results": True}
        self._need("u c t a u", short_ids, named, short_ids | named, {"results_in_user": True})
        self._need("u ci t", short_ids)
        self._need("u cc t t", {"single_calls": True}, {"results_in_user": True})
        self._need(
            "u ac t a u ac t", {"content_apart": True}, {"mixed_calls_in_content": True}, {"calls_in_content": True}
        )
        self._need("u a t u", {"results_follow_calls": True})
        self._need("c t u", {"user_first": True})

    def _find_reasoning(self) -> None:
        if not self._need("u rc t", {"reasoning": "thinking"}, {"reasoning": "content"}):
            log.info("The chat template removes the reasoning from earlier messages.")
        # Some releases of transformers fill in `thinking` themselves, so that only this shows who reads it.
        self._need("u rac t rac t", {"reasoning": "thinking"})

    def _need(self, script: str, *remedies: dict[str, Any]) -> bool:
        """Adopt the first remedy that makes the script's prompt whole, if it needs one. Returns whether it is whole."""
        before = self._needs
        for remedy in ({}, *remedies):
            self._needs = replace(before, **remedy)
            if self._is_whole(script):
                return True
        self._needs = before
        return False

    def _is_whole(self, script: str) -> bool:
        """Whether all parts of the script's conversation reach the prompt, in place and spelled properly."""
        prompt = self._prompt(script, enable_thinking=True, thinking=True)
        # A template that expects text prints an object as Python does, and one that expects an object escapes text.
        misspelled = "{'key': " in prompt or '{\\"key\\"' in prompt
        has_tools = _MARKER in prompt or not self._writes_tools
        messages, parts = _conversation(script)
        has_parts = all(part in prompt for part in parts)
        return has_tools and has_parts and not misspelled and not _moves_system(messages, prompt)

    def _prompt(self, script: str, **variables: Any) -> str:
        messages, _ = _conversation(script)
        return self._try(fit(messages, self._needs), **variables)

    def _try(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """The prompt, or "" if the template rejects the messages."""
        try:
            return self._render(messages, tools=self._tools, add_generation_prompt=True, **variables)
        except Exception:  # a template can raise anything, and does so to reject a conversation
            return ""
