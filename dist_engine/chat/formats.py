"""How each model writes its tool calls and its reasoning. The parser and the grammar both follow these."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from dist_engine.chat.json_text import escape

_HOLE = re.compile(r"\$[a-z_]+")
_WORD_BOUNDARY = re.compile(r"\s+|(?<=[>\]])|(?=<)")
_REGEX_SPECIAL = re.compile(r"[\\.^$*+?()\[\]{}|]")
_NAME = re.compile(r'[^<>"{\[\n]*')
_NAME_BEFORE_BRACKET = re.compile(r'[^<>"{(\[\n]*')


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A reply's calls are `opening`, then each `call` with `separator` between them, then `closing`.

    The text is exactly what the model's template writes. The parser is lenient about the white space in it.
    """

    opening: str = ""
    call: str  # with holes for $name and $arguments
    separator: str | None = ""  # None if a reply has only one call
    closing: str = ""
    # Each argument, with holes for $key, $value and perhaps $is_string. Without it, the arguments are a JSON object.
    parameter: str = ""
    quote: str = ""  # Gemma 4's: it stands around strings, which have no escapes. Keys are then bare.
    name: str = "$name"  # how the name is written, perhaps with the call's $index
    id_tag: str = ""  # a tag that may follow the name, with an id after it
    untagged: bool = False  # a call can be bare JSON, anywhere in the text
    end_tokens: tuple[str, ...] = ()  # the tokens with which the model ends a reply that calls
    variants: tuple["ToolFormat", ...] = ()  # the formats of other models that share the parser's name
    # What models at times write in place of the opening and the closing. These are read, and never forced.
    stray_openings: tuple[str, ...] = ()
    stray_closings: tuple[str, ...] = ()

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object, which holds the name."""
        return self.call.startswith("{")

    @property
    def is_numbered(self) -> bool:
        """Whether the name stands in an id, with the call's index."""
        return "$index" in self.name

    @property
    def name_pattern(self) -> re.Pattern[str]:
        """What a function's name can be, where it stands in markup."""
        return _NAME_BEFORE_BRACKET if self.quote else _NAME

    @property
    def spellings(self) -> tuple["ToolFormat", ...]:
        """This format and its variants."""
        return (self, *self.variants)

    @property
    def markup(self) -> str:
        """All of the fixed text, in every spelling."""
        return " ".join(
            form.opening + form.call + form.closing + form.parameter + form.quote + form.id_tag
            for form in self.spellings
        )

    def head(self, name: str) -> str:
        """A call up to its arguments, with a hole for any $index."""
        if self.is_object:
            name = escape(name)
        before_arguments = self.call.partition("$arguments")[0]
        return fill(before_arguments, name=fill(self.name, name=name))

    @property
    def tail(self) -> str:
        """A call after its arguments."""
        return self.call.partition("$arguments")[2]

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """Write calls, each a name and arguments, as the model would have."""
        written = []
        for index, (name, arguments) in enumerate(calls):
            head = fill(self.head(name), index=str(index))
            written.append(head + self._write_arguments(arguments) + self.tail)
        separator = self.separator or ""
        return self.opening + separator.join(written) + self.closing

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        if not self.parameter:
            return self.write_value(arguments)
        return "".join(self._write_parameter(key, value) for key, value in arguments.items())

    def _write_parameter(self, key: str, value: Any) -> str:
        if isinstance(value, str):
            return fill(self.parameter, key=key, is_string="true", value=value)
        return fill(self.parameter, key=key, is_string="false", value=self.write_value(value))

    def write_value(self, value: Any) -> str:
        """Write a value as JSON, or in Gemma 4's way if the format has a `quote`."""
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self.write_value(member)}" for key, member in value.items()) + "}"
        if self.quote and isinstance(value, list):
            return "[" + ",".join(map(self.write_value, value)) + "]"
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning stands between two tags at the start of a reply. The first spelling of each is the usual one."""

    openings: tuple[str, ...]
    closings: tuple[str, ...]
    implied: bool = False  # the model always reasons first, and at times leaves out the opening tag
    # The model may reason anywhere, even when it is told not to, and at times writes only the closing tag.
    anywhere: bool = False
    stray_openings: tuple[str, ...] = ()  # what is left of the opening tag, at the start of a reply

    @property
    def markup(self) -> str:
        return " ".join(self.openings + self.closings)

    @property
    def empty(self) -> str:
        """Reasoning that is closed as soon as it is opened."""
        return self.openings[0] + self.closings[0]


def fill(pattern: str, **values: str) -> str:
    """Replace the holes of a pattern, such as $name, with the values of that name. Other holes stay."""

    def value_of(hole: re.Match[str]) -> str:
        return values.get(hole[0].removeprefix("$"), hole[0])

    return _HOLE.sub(value_of, pattern)


@cache
def between_holes(pattern: str) -> tuple[str, ...]:
    """The fixed texts before, between and after the holes of a pattern."""
    return tuple(_HOLE.split(pattern))


@cache
def words(markup: str) -> tuple[str, ...]:
    """The parts of some markup between which white space may stand."""
    return tuple(filter(None, _WORD_BOUNDARY.split(markup)))


def any_of(texts: Iterable[str]) -> str:
    """A regular expression that matches the longest of some texts. With no texts it never matches."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


@cache
def call_tags(form: ToolFormat) -> tuple[str, ...]:
    """The tags with which calls can begin: that of the opening, and that of a call whose opening is left out."""
    tags = []
    for spelling in form.spellings:
        for start in (spelling.opening, between_holes(spelling.call)[0]):
            if start:
                tags.append(words(start)[0])
    # The start of bare JSON is no tag.
    return tuple(tag for tag in dict.fromkeys(tags) if not tag.startswith("{") and tag != "[")


def object_head_pattern(name: str) -> str:
    """A regular expression for a call that is a JSON object, up to and including its name."""
    space = "[ \\n]*"
    declared_type = f'"type"{space}:{space}"function"{space},{space}'
    quoted_name = _REGEX_SPECIAL.sub(r"\\\g<0>", json.dumps(name, ensure_ascii=False))
    return f'\\{{{space}({declared_type})?"name"{space}:{space}{quoted_name}'


_OBJECT = '{"name": "$name", "arguments": $arguments}'
# For forced calls when no parser is named.
JSON_LIST = ToolFormat(opening="[", call=_OBJECT, separator=", ", closing="]", untagged=True)
ARGUMENTS_ONLY = ToolFormat(call="$arguments", separator=None)

HERMES = ToolFormat(
    opening="<tool_call>\n", call=_OBJECT, separator="\n</tool_call>\n<tool_call>\n", closing="\n</tool_call>"
)
_BARE_LLAMA = ToolFormat(
    call='{"name": "$name", "parameters": $arguments}', separator="; ", untagged=True, end_tokens=("<|eom_id|>",)
)
_LLAMA = replace(_BARE_LLAMA, variants=(replace(_BARE_LLAMA, opening="<|python_tag|>"),))
_QWEN3_CODER = replace(
    HERMES, call="<function=$name>\n$arguments</function>", parameter="<parameter=$key>\n$value\n</parameter>\n"
)
_DEEPSEEK_V31 = ToolFormat(
    opening="<｜tool▁calls▁begin｜>",
    call="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V32 = ToolFormat(
    opening="<｜DSML｜function_calls>\n",
    call='<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>',
    parameter='<｜DSML｜parameter name="$key" string="$is_string">$value</｜DSML｜parameter>\n',
    separator="\n",
    closing="\n</｜DSML｜function_calls>",
    stray_openings=("<｜DSML｜tool_calls>",),
    stray_closings=("</｜DSML｜tool_calls>",),
)
DEEPSEEK_V4 = replace(
    DEEPSEEK_V32,
    opening="<｜DSML｜tool_calls>\n",
    closing="\n</｜DSML｜tool_calls>",
    stray_openings=("<｜DSML｜function_calls>", "<｜DSML｜toolcalls>", "<｜DSML｜tool>"),
    stray_closings=("</｜DSML｜function_calls>", "</｜DSML｜toolcalls>", "</｜DSML｜tool>"),
)
_GLM47 = ToolFormat(
    call="<tool_call>$name$arguments</tool_call>",
    parameter="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
    end_tokens=("<|observation|>",),
)
KIMI_K2 = ToolFormat(
    opening="<|tool_calls_section_begin|>",
    call="<|tool_call_begin|>$name<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    name="functions.$name:$index",
    closing="<|tool_calls_section_end|>",
    stray_openings=("<|tool_call_section_begin|>",),
    stray_closings=("<|tool_call_section_end|>",),
)
# Harmony's calls and reasoning are messages, whose headers can be in any order. These are the usual ones.
HARMONY = ToolFormat(
    call="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
    separator=None,
    end_tokens=("<|call|>", "<|return|>"),
    variants=(ToolFormat(call=" to=functions.$name<|channel|>commentary json<|message|>$arguments", separator=None),),
)
HARMONY_REASONING = ReasoningFormat(("<|channel|>analysis<|message|>",), ("<|end|><|start|>assistant",))
HARMONY_ANSWERS = ("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>")
HARMONY_PREAMBLE = "<|channel|>commentary<|message|>"  # heads what the model tells the user before a call
THINK = ReasoningFormat(("<think>",), ("</think>",))

TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": HERMES,
    "granite4": HERMES,
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "qwen3_coder": _QWEN3_CODER,
    "qwen3_xml": _QWEN3_CODER,
    "deepseek_v3": replace(
        _DEEPSEEK_V31,
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "deepseek_v31": _DEEPSEEK_V31,
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": DEEPSEEK_V4,
    "glm45": replace(
        _GLM47,
        call="<tool_call>$name\n$arguments</tool_call>",
        parameter="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
        separator="\n",
    ),
    "glm47": _GLM47,
    "kimi_k2": KIMI_K2,
    "minimax_m2": ToolFormat(
        opening="<minimax:tool_call>\n",
        call='<invoke name="$name">\n$arguments</invoke>',
        parameter='<parameter name="$key">$value</parameter>\n',
        separator="\n",
        closing="\n</minimax:tool_call>",
    ),
    "mistral": ToolFormat(
        call="[TOOL_CALLS]$name[ARGS]$arguments",
        id_tag="[CALL_ID]",
        variants=(replace(JSON_LIST, opening="[TOOL_CALLS][", untagged=False),),
    ),
    "gemma4": ToolFormat(
        call="<|tool_call>call:$name$arguments<tool_call|>", quote='<|"|>', end_tokens=("<|tool_response>",)
    ),
    "granite": replace(JSON_LIST, opening="<|tool_call|>[", variants=(replace(JSON_LIST, opening="<tool_call>["),)),
    "openai": HARMONY,
}

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    **dict.fromkeys(("qwen3", "deepseek_v3", "glm45", "glm47", "kimi_k2", "minimax_m2", "nemotron_v3"), THINK),
    "deepseek_v4": THINK,
    "deepseek_r1": replace(THINK, implied=True),
    "mistral": ReasoningFormat(("[THINK]",), ("[/THINK]",)),
    "gemma4": ReasoningFormat(
        openings=("<|channel>thought\n", "<|channel>thought", "<|channel>"),
        closings=("<channel|>",),
        anywhere=True,
        stray_openings=("thought\n",),
    ),
    "granite": ReasoningFormat(
        ("Here is my thought process:", "Here's my thought process:"), ("Here is my response:", "Here's my response:")
    ),
    "openai_gptoss": HARMONY_REASONING,
}
