"""The request bodies: their shapes and their limits. The engine's validator checks the values."""

from dataclasses import fields
from typing import Any, ClassVar, Literal, TypeVar, get_type_hints

import msgspec
from msgspec import Struct, structs

from dist_engine.engine.params import PYTHON_ONLY, SamplingParams
from dist_engine.errors import InvalidRequest
from dist_engine.server.decoding import Json, convert, without_nulls
from dist_engine.structured.params import StrictResponseFormat, StructuredOutputsParams

MAX_BODY_BYTES = 16 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
MAX_PROMPTS = 2048

B = TypeVar("B", bound="Body")
# vLLM's older fields, and the field of `structured_outputs` that each became.
_OLD_STRUCTURED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
# The one list of sampling fields is `SamplingParams`. Each API has its own form of the two named here.
_NOT_IN_BODIES = PYTHON_ONLY | {"logprobs", "structured_outputs"}
SAMPLING_FIELDS = {name: kind for name, kind in get_type_hints(SamplingParams).items() if name not in _NOT_IN_BODIES}


class Body(Struct, kw_only=True):
    # The fields that are refused: we lack them, and they would change the result. Other unknown ones, such as `user`,
    # are ignored, as vLLM ignores them.
    lacking: ClassVar[tuple[str, ...]] = (
        *("use_beam_search", "suffix", "logits_processors", "prompt_embeds", "chat_template"),
        *("functions", "function_call", "audio", "web_search_options", "moderation", "structural_tag"),
        *("ec_transfer_params", "mm_payload", "vllm_xargs"),
        "guided_whitespace_pattern",
    )
    model: str | None = None


# Every sampling field, made optional. None stands for the model's default, or else that of `SamplingParams`.
_Sampling: Any = msgspec.defstruct(
    "Sampling", [(name, kind | None, None) for name, kind in SAMPLING_FIELDS.items()], bases=(Body,), kw_only=True
)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(_Sampling, Body, kw_only=True):
    """What all four APIs take."""

    structured_outputs: Json | None = None
    cache_salt: str | None = None
    priority: int = 0
    request_id: str | None = None
    stream: bool = False
    kv_transfer_params: Any = None  # one of any shape costs only a transfer


class Choices(Generation, kw_only=True):
    """What completions and chat completions share."""

    best_of: int | None = None
    response_format: ResponseFormat | None = None
    echo: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_weight_versions: bool = False
    return_tokens_as_token_ids: bool = False

    def sampling(self, defaults: Json) -> SamplingParams:
        """The request's sampling parameters. `defaults` fill in the fields that it leaves out."""
        values = structs.asdict(self)
        given = {name: values[name] for name in SAMPLING_FIELDS if values[name] is not None}
        if self.kv_transfer_params:
            given["extra_args"] = given.get("extra_args", {}) | {"kv_transfer_params": self.kv_transfer_params}
        params = SamplingParams(**(defaults | given), structured_outputs=self._structured())
        if self.best_of not in (None, params.n):
            raise InvalidRequest("best_of is not supported. Use n, and choose among the results.", "best_of")
        return params

    def _structured(self) -> StructuredOutputsParams | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None if self.structured_outputs is None else _read_structured(self.structured_outputs)
        if self.structured_outputs is not None:
            raise InvalidRequest("Give response_format or structured_outputs, not both.", "response_format")
        if wanted.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        if wanted.json_schema is None or wanted.json_schema.schema is None:
            raise InvalidRequest("response_format needs json_schema.schema.", "response_format")
        kind = StrictResponseFormat if wanted.json_schema.strict else StructuredOutputsParams
        return kind(json=wanted.json_schema.schema)


def _read_structured(given: Json) -> StructuredOutputsParams:
    known = {field.name for field in fields(StructuredOutputsParams)}
    for name, value in given.items():
        if value and name not in known:
            raise InvalidRequest(f"structured_outputs.{name:.60} is not supported.", "structured_outputs")
    return convert(given, StructuredOutputsParams, "structured_outputs")


class Completion(Choices, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True


class Chat(Choices, kw_only=True):
    messages: list[Json]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    reasoning_effort: str | None = None
    documents: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    return_prompt_text: bool = False


class Tokenize(Body, kw_only=True):
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    reasoning_effort: str | None = None
    documents: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body, kw_only=True):
    tokens: list[int]


def read_body(content: Any, kind: type[B]) -> B:
    """Convert a request's parsed JSON to its route's type of body."""
    if not isinstance(content, dict):
        raise InvalidRequest("The request must be a JSON object.")
    given = without_nulls(content)
    for name, value in given.items():
        if value and name in kind.lacking:
            raise InvalidRequest(f"{name} is not supported.", name)
    structured = {new_name: given[old_name] for old_name, new_name in _OLD_STRUCTURED.items() if old_name in given}
    if structured:
        given.setdefault("structured_outputs", structured)
    return convert(given, kind)


def split_prompts(prompt: str | list[Any]) -> list[Any]:
    """The prompts in a completion's `prompt`, which is text, token ids, or a list of either."""
    is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return [prompt] if is_single else list(prompt)
