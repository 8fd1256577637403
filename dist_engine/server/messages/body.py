"""The body of a Messages request."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from dist_engine.server.bodies import Body, Generation
from dist_engine.server.decoding import Json


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class InputMessage(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Json]
    # Only system messages have these.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class ContextManagement(Struct):
    edits: list[Json] = field(default_factory=list)


class Messages(Generation, kw_only=True):
    lacking = (*Body.lacking, "container", "mcp_servers", "compaction", "thread")
    messages: list[InputMessage]
    system: str | list[Json] = ""
    stop_sequences: list[str] | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None
