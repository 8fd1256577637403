"""The structured output that a caller asks for."""

from dataclasses import dataclass
from typing import Any

PARAM = "structured_outputs"


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Constrains a reply. Give exactly one of `json`, `regex`, `choice`, `grammar` and `json_object`."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    json_object: bool | None = None
    # These apply to JSON.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False  # for objects whose schema does not say
    whitespace_pattern: str | None = None
    structural_tag: str | None = None  # refused


class StrictResponseFormat(StructuredOutputsParams):
    """OpenAI's `"strict": true`: a keyword of `json` that cannot be enforced is refused at once."""


def param_name(params: StructuredOutputsParams | None) -> str:
    """The request's field that an error about its grammar names. With no `params`, the grammar is that of its tools."""
    if params is None:
        return "tools"
    return "response_format" if isinstance(params, StrictResponseFormat) else PARAM
