"""Writes the grammar of a *constrained* reply: any reasoning, and then either calls or a structured answer."""

import json
from collections.abc import Mapping

from dist_engine.chat.formats import HARMONY_ANSWERS, ToolFormat, fill
from dist_engine.chat.grammars.arguments import ROOT_REFERENCE, argument_rules, root_definition
from dist_engine.chat.grammars.builder import Grammar, LarkBuilder
from dist_engine.chat.grammars.calls import any_call, further_calls
from dist_engine.chat.reasoning import ReplyStart
from dist_engine.chat.reply import ReplyFormat
from dist_engine.chat.tools import Tool

# A model may start its reasoning, or what follows it, on a new line.
_LINE_BREAKS = '"\\n"? "\\n"?'


def constrained_grammar(
    reply: ReplyFormat, start: ReplyStart, tag_tokens: Mapping[str, int], has_answer: bool
) -> Grammar:
    """The grammar of a whole reply. Without `has_answer`, the reply must call. `tag_tokens` are `LarkBuilder`'s."""
    lark = LarkBuilder(tag_tokens)
    calls = _calls(lark, reply.calls, reply, has_answer) if reply.calls else ""
    needs_header = reply.is_harmony and (start.is_reasoning or not start.prefill)
    header = lark.either(map(lark.text, HARMONY_ANSWERS)) if needs_header else ""
    answer = f"{header} @answer" if has_answer else ""
    body = lark.either(filter(None, (calls, answer)))

    gap = "" if reply.is_harmony else _LINE_BREAKS
    if reply.reasoning and start.may_reason:
        rest_of_reasoning = f"{lark.text_until(reply.reasoning.closings[0])} {gap}"
        if start.is_reasoning:
            body = f"{rest_of_reasoning} {body}"
        else:
            opening = lark.text(reply.reasoning.openings[0])
            body = f"({gap} {opening} {rest_of_reasoning})? {body}"
    if calls and gap and not start.is_reasoning:
        body = f"{body} | {gap} {calls}"
    return lark.finish(body, has_answer)


def _calls(lark: LarkBuilder, form: ToolFormat, reply: ReplyFormat, has_answer: bool) -> str:
    """All of a reply's calls, in any of the format's spellings."""
    arguments = argument_rules(lark, form, reply.tools.values())
    options = []
    for spelling in form.spellings:
        starts_like_answer = has_answer and spelling.is_object and not spelling.opening
        if starts_like_answer:
            call = lark.either(_call_as_schema(lark, spelling, tool) for tool in reply.tools.values())
        else:
            call = any_call(lark, spelling, arguments)
        more = further_calls(lark, spelling, call, reply.parallel_calls)
        options.append(f"{lark.text(spelling.opening)} {call} {more} {lark.text(spelling.closing)}")
    return lark.either(options)


def _call_as_schema(lark: LarkBuilder, form: ToolFormat, tool: Tool) -> str:
    """A whole call as one JSON schema.

    A bare call can begin like a JSON answer, and llguidance follows both only if both are schemas.
    """
    name_key, arguments_key = json.loads(fill(form.call, arguments="{}"))
    schema = {
        "type": "object",
        "properties": {name_key: {"const": tool.name}, arguments_key: {"$ref": ROOT_REFERENCE}},
        "required": [name_key, arguments_key],
        "additionalProperties": False,
    }
    return lark.json(schema | root_definition(tool), tool)
