"""The expressions for tool calls that both kinds of grammar use."""

from collections.abc import Mapping

from dist_engine.chat.formats import ToolFormat
from dist_engine.chat.grammars.builder import LarkBuilder

_ANY_INDEX = " /[0-9]{1,6}/ "


def any_call(lark: LarkBuilder, form: ToolFormat, arguments: Mapping[str, str]) -> str:
    """One call of any tool. `arguments` holds the expression for each tool's arguments, by its name."""
    heads = lark.either(f"{call_head(lark, form.head(name))} {rule}" for name, rule in arguments.items())
    return lark.rule(f"{heads} {lark.text(form.tail)}")


def further_calls(lark: LarkBuilder, form: ToolFormat, call: str, parallel_calls: bool) -> str:
    """Any number of calls after a first one, if the format and the request allow them."""
    if form.separator is None or not parallel_calls:
        return ""
    return f"({lark.text(form.separator)} {call})*"


def call_head(lark: LarkBuilder, text: str) -> str:
    """A call's text up to its arguments, with any number for its $index."""
    return _ANY_INDEX.join(map(lark.text, text.split("$index")))
