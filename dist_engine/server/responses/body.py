"""The body of a Responses request."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from dist_engine.server.bodies import Body, Generation
from dist_engine.server.decoding import Json


class ReasoningConfig(Struct):
    effort: str | None = None
    summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class PromptCacheOptions(Struct):
    prewarm: bool | None = None  # only cache the prompt, and generate nothing


class Responses(Generation, kw_only=True):
    lacking = (
        *Body.lacking,
        *("previous_response_id", "previous_input_messages", "conversation", "prompt", "background"),
        *("context_management", "enable_response_messages", "top_logprobs"),
    )
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    include_reasoning: bool = True
    text: TextConfig = field(default_factory=TextConfig)
    include: list[str] = field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = field(default_factory=dict)
    prompt_cache_options: PromptCacheOptions = field(default_factory=PromptCacheOptions)
    chat_template_kwargs: Json | None = None
