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
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Part0.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class TemplateTraits:
    needs: Needs
    writes_tools: bool = True
    writes_documents: bool = True
    has_thinking_switch: bool = False
    efforts: tuple[str, ...] = EFFORTS  # the values of `reasoning_effort` that it does not reject

    def nearest_effort(self, effort: str) -> str:
        if effort not in EFFORTS:
            return effort
        wanted = EFFORTS.index(effort)
        return min(reversed(self.efforts), key=lambda each: abs(EFFORTS.index(each) - wanted), default=effort)


def _conversation(shape: str) -> tuple[list[Message], list[str]]:
    """The messages, and the texts that must reach the prompt.

    Each word is a message: s(ystem), u(ser), t(ool), or the assistant's, which is e(mpty) or has any of an a(nswer),
    r(easoning) and c(alls). The calls' ids are long, unless it has i, which makes them short.
    """
    messages: list[Message] = []
    parts: list[str] = []
    unanswered: list[str] = []

    def part() -> str:
        parts.append(f"Part{len(parts) + 1}.")
        return parts[-1]

    for word in shape.split():
        if word in "su":
            messages.append(Message("system" if word == "s" else "user", part()))
        elif word == "t":
            messages.append(Message("tool", part(), call_id=unanswered.pop(0) if unanswered else "call_unknown"))
        else:
            calls = []
            for _ in range(word.count("c")):
                value = part()
                call_id = str(len(parts)) if "i" in word else f"call_with_a_long_id_{len(parts)}"
                calls.append(ToolCall(call_id, "probe", f'{{"key": "{value}"}}', {"key": value}))
            unanswered = [call.id for call in calls]
            content = part() if "a" in word else ""
            reasoning = part() if "r" in word else ""
            messages.append(Message("assistant", content, reasoning, tuple(calls)))
    return messages, parts


def _moves_system(messages: list[Message], prompt: str) -> bool:
    """Whether a later system message is written before what precedes it, which would defeat the prefix cache."""
    return any(
        message.role == "system" and prompt.find(message.content) < prompt.find(previous.content)
        for previous, message in pairwise(messages)
    )


class Prober:
    def __init__(self, render: Render, with_tools: bool) -> None:
        self._render = render
        self._tools = _TOOLS if with_tools else None
        self._needs = Needs()
        self._writes_tools = False

    def traits(self, source: str) -> TemplateTraits:
        if not self._is_whole("u a u"):
            log.warning("The chat template rejects or leaves out parts of a plain conversation. It is used as it is.")
            return TemplateTraits(Needs())
        if "<|tool_call_argument_begin|>" in source:  # the model reads the function's name from the id
            self._needs = Needs(ids="numbered")
        elif "[CALL_ID]" in source or "[TOOL_RESULTS]" in source:  # Mistral's models have seen no other ids
            self._needs = Needs(ids="nine characters")
        self._writes_tools = "Part0." in self._prompt("u")
        self._find_turns()
        self._find_calls()
        self._need("s u c t", {"system_in_user": True})
        if not self._need("u rc t", {"reasoning": "thinking"}, {"reasoning": "content"}):
            log.info("The chat template removes the reasoning from earlier messages.")
        # Some releases of transformers fill in `thinking` themselves, so that only this shows who reads it.
        self._need("u rac t rac t", {"reasoning": "thinking"})
        self._need("u cc t s t", {"system_in_results": True})
        self._need("u rc t s rc t s", {"system_in_results": True})
        thinking = [self._prompt("u", enable_thinking=on, thinking=on) for on in (True, False)]
        return TemplateTraits(
            self._needs,
            writes_tools=self._writes_tools,
            writes_documents="Part0." in self._prompt("u", documents=[{"title": "A", "text": "Part0.", "doc_id": 1}]),
            has_thinking_switch=thinking[0] != thinking[1],
            efforts=tuple(x for x in EFFORTS if self._prompt("u", reasoning_effort=x, enable_thinking=x != "none")),
        )

    def keeps(self, role: str) -> bool:
        """Whether a message with a role that OpenAI does not have reaches the prompt."""
        return "Part0." in self._try([{"role": role, "content": "Part0."}, {"role": "user", "content": "A"}]) + (
            self._try([{"role": "user", "content": "A"}, {"role": role, "content": "Part0."}])
        )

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

    def _need(self, shape: str, *remedies: dict[str, Any]) -> bool:
        """Adopts the first remedy with which the conversation is whole, if it needs one. Says whether it is whole."""
        before = self._needs
        for remedy in ({}, *remedies):
            self._needs = replace(before, **remedy)
            if self._is_whole(shape):
                return True
        self._needs = before
        return False

    def _is_whole(self, shape: str) -> bool:
        prompt = self._prompt(shape, enable_thinking=True, thinking=True)
        # A template that expects text prints an object as Python does, and one that expects an object escapes text.
        misspelled = "{'key': " in prompt or '{\\"key\\"' in prompt
        has_tools = "Part0." in prompt or not self._writes_tools
        messages, parts = _conversation(shape)
        has_parts = all(part in prompt for part in parts)
        return has_tools and has_parts and not misspelled and not _moves_system(messages, prompt)

    def _prompt(self, shape: str, **variables: Any) -> str:
        return self._try(fit(_conversation(shape)[0], self._needs), **variables)

    def _try(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self._render(messages, tools=self._tools, add_generation_prompt=True, **variables)
        except Exception:  # a template can raise anything, and does so to reject a conversation
            return ""
