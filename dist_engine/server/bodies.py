"""The request bodies: their shapes and their limits. The engine's validator checks the values."""

import re
from dataclasses import fields
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from dist_engine.engine.params import SamplingParams, StructuredOutputsParams
from dist_engine.errors import InvalidRequest

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_CONTAINERS = 200_000
MAX_PROMPTS = 2048

B = TypeVar("B", bound="Body")
Json = dict[str, Any]
# Fields that would change the result. Other unknown ones, such as `user`, are ignored, as vLLM ignores them.
_LACKING = (
    *("use_beam_search", "suffix", "bad_words", "logits_processors", "prompt_embeds", "kv_transfer_params"),
    *("chat_template", "functions", "function_call", "audio", "priority", "structural_tag"),
)
_OLD_STRUCTURED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_SAMPLING = [item.name for item in fields(SamplingParams) if item.name not in ("logprobs", "structured_outputs")]


class Body(Struct, kw_only=True):
    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    schema: Json | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Structured(Struct, forbid_unknown_fields=True):
    json: Json | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class Generation(Body, kw_only=True):
    """None is the model's default, or else that of `SamplingParams`."""

    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    truncate_prompt_tokens: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Structured | None = None
    cache_salt: str | None = None
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def sampling(self, defaults: Json) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise InvalidRequest("best_of is not supported. Use n, and choose among the results.", "best_of")
        given = {name: value for name in _SAMPLING if (value := getattr(self, name, None)) is not None}
        return SamplingParams(**defaults | given, structured_outputs=self._structured())

    def _structured(self) -> StructuredOutputsParams | None:
        wish = self.response_format
        if wish is None or wish.type == "text":
            given = self.structured_outputs
            return None if given is None else StructuredOutputsParams(**msgspec.structs.asdict(given))
        if self.structured_outputs is not None:
            raise InvalidRequest("Give response_format or structured_outputs, not both.", "response_format")
        if wish.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        if wish.json_schema is None or wish.json_schema.schema is None:
            raise InvalidRequest("response_format needs json_schema.schema.", "response_format")
        return StructuredOutputsParams(json=wish.json_schema.schema)


class Completion(Generation, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True


class Function(Struct):
    name: str
    parameters: Json | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Chat(Generation, kw_only=True):
    messages: list[Json]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    reasoning_effort: str | None = None
    documents: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False


class Tokenize(Body, kw_only=True):
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body, kw_only=True):
    tokens: list[int]


def read_object(data: bytes) -> Any:
    _check_nesting(data)
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"This is not valid JSON: {error}.", _field(error)) from None


def read_body(content: Any, kind: type[B]) -> B:
    if not isinstance(content, dict):
        raise InvalidRequest("The request must be a JSON object.")
    given = {name: value for name, value in content.items() if value is not None}
    for name in _LACKING:
        if given.get(name):
            raise InvalidRequest(f"{name} is not supported.", name)
    if old := {new: given[name] for name, new in _OLD_STRUCTURED.items() if name in given}:
        given.setdefault("structured_outputs", old)
    return convert(given, kind)


def convert(content: Any, kind: Any, name: str | None = None) -> Any:
    try:
        return msgspec.convert(content, kind, strict=False)  # as vLLM does, take 12.0 and "12" for 12
    except (msgspec.ValidationError, OverflowError) as error:
        message = str(error).replace("`$.", "`").replace("`$", f"`{name or ''}")
        raise InvalidRequest(f"{message:.300}", name or _field(error)) from None


def _field(error: Exception) -> str | None:
    found = re.search(r"`\$\.(\w+)|required field `(\w+)`$", str(error))
    return found[1] or found[2] if found else None


def _check_nesting(data: bytes) -> None:
    """Before parsing, which would build millions of objects while no other thread can run."""
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), dtype=np.uint8)
    folded = text[~np.logical_xor.accumulate(text == ord('"'))] | 0x20  # outside strings, with [ ] as { }
    opens = folded[(folded == ord("{")) | (folded == ord("}"))] == ord("{")
    if opens.sum() > MAX_CONTAINERS:
        raise InvalidRequest(f"The request has more than {MAX_CONTAINERS} lists and objects.")
    if np.where(opens[: 2 * MAX_CONTAINERS], 1, -1).cumsum().max(initial=0) > MAX_NESTING:
        raise InvalidRequest(f"The request is nested more than {MAX_NESTING} levels deep.")
