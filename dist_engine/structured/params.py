"""The structured output that a caller asks for."""

from dataclasses import dataclass
from typing import Any


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Exactly one of the first five constrains the output."""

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
