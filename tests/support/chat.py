"""Replies in each model's format, written out by hand, and a way to read one."""

import json
from dataclasses import dataclass, field

from dist_engine.chat.events import Arguments, CallStart, Reasoning, Text
from dist_engine.chat.request import ChatRequest
from dist_engine.config.server import ApiSettings

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"], "additionalProperties": False}
SCHEMA["$defs"] = {"stop": {"enum": ["Xi'an", "西安"]}}
TOOLS = [
    {"type": "function", "function": {"name": "trip", "description": "Plans a trip.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "rest"}},
]
TRIP, REST = ("trip", {"city": "12", "days": 3, "stops": ["西安"]}), ("rest", {})
USER = [{"role": "user", "content": "Hi"}]

_JSON = '{"city": "12", "days": 3, "stops": ["西安"]}'
_OBJECTS = f'{{"name": "trip", "arguments": {_JSON}}}', '{"name": "rest", "arguments": {}}'
# For each parser, a reply that makes the calls TRIP and REST, and the special tokens of its models.
REPLIES = {
    "hermes": (
        "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>".format(*_OBJECTS),
        "<tool_call> </tool_call>",
    ),
    "llama3_json": ("<|python_tag|>{}; {}".format(*_OBJECTS).replace("arguments", "parameters"), "<|python_tag|>"),
    "qwen3_coder": (
        "<tool_call>\n<function=trip>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        '<parameter=stops>\n["西安"]\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=rest>\n</function>\n</tool_call>",
        "<tool_call> </tool_call>",
    ),
    "deepseek_v3": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>trip\n```json\n{_JSON}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>rest\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>trip<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>rest<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
    ),
    "deepseek_v32": (
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="trip">\n'
        '<｜DSML｜parameter name="city" string="true">12</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="stops" string="false">["西安"]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="rest">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
        "｜DSML｜",
    ),
    "deepseek_v4": (
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="trip">\n'
        '<｜DSML｜parameter name="city" string="true">12</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="stops" string="false">["西安"]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="rest">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
        "｜DSML｜",
    ),
    "glm45": (
        "<tool_call>trip\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n"
        '<arg_value>3</arg_value>\n<arg_key>stops</arg_key>\n<arg_value>["西安"]</arg_value>\n</tool_call>\n'
        "<tool_call>rest\n</tool_call>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "glm47": (
        "<tool_call>trip<arg_key>city</arg_key><arg_value>12</arg_value><arg_key>days</arg_key><arg_value>3</arg_value>"
        '<arg_key>stops</arg_key><arg_value>["西安"]</arg_value></tool_call><tool_call>rest</tool_call>',
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "kimi_k2": (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.trip:0<|tool_call_argument_begin|>{_JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.rest:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
    ),
    "minimax_m2": (
        '<minimax:tool_call>\n<invoke name="trip">\n<parameter name="city">12</parameter>\n'
        '<parameter name="days">3</parameter>\n<parameter name="stops">["西安"]</parameter>\n</invoke>\n'
        '<invoke name="rest">\n</invoke>\n</minimax:tool_call>',
        "<minimax:tool_call> </minimax:tool_call>",
    ),
    "mistral": (f"[TOOL_CALLS]trip[ARGS]{_JSON}[TOOL_CALLS]rest[ARGS]{{}}", "[TOOL_CALLS] [ARGS]"),
    "gemma4": (
        '<|tool_call>call:trip{city:<|"|>12<|"|>,days:3,stops:[<|"|>西安<|"|>]}<tool_call|>'
        "<|tool_call>call:rest{}<tool_call|>",
        '<|tool_call> <tool_call|> <|"|>',
    ),
    "granite": ("<|tool_call|>[{}, {}]".format(*_OBJECTS), "<|tool_call|>"),
    # Harmony ends a reply after one call.
    "openai": (
        f"<|channel|>commentary to=functions.trip <|constrain|>json<|message|>{_JSON}",
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
    ),
}


def special_tokens(parser):
    return tuple(REPLIES[parser][1].split())


def calls_in_reply(parser):
    return [TRIP] if parser == "openai" else [TRIP, REST]


def prepare(model, tool_parser=None, reasoning_parser=None, **fields):
    settings = ApiSettings(
        tool_call_parser=tool_parser, enable_auto_tool_choice=bool(tool_parser), reasoning_parser=reasoning_parser
    )
    return model.prepare(ChatRequest(**{"messages": USER, "tools": TOOLS if tool_parser else None} | fields), settings)


@dataclass
class Read:
    reasoning: str = ""
    text: str = ""
    written: list = field(default_factory=list)  # each call's name, and the text of its arguments

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.written]


def read(turn, pieces):
    parser, result, last = turn.parser(), Read(), None
    for n, piece in enumerate(pieces):
        for event in parser.feed(piece, last=n == len(pieces) - 1):
            match event:
                case Text(text):
                    result.text += text
                case Reasoning(text):
                    result.reasoning += text
                case CallStart(index, _, name):
                    assert index == len(result.written)
                    result.written.append([name, ""])
                case Arguments(index, text):
                    assert isinstance(last, CallStart | Arguments) and last.index == index
                    result.written[index][1] += text
            last = event
    assert parser.calls == len(result.written)
    return result


def read_both_ways(turn, text):
    whole = read(turn, [text])
    assert read(turn, [*text, ""]) == whole
    return whole
