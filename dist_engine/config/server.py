"""The settings of the API: how replies are read, and how the HTTP server listens."""

import ipaddress
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from dist_engine.config.options import Count, Options, is_unset, option, parse_words

_CHAT = "Chat and tools"
_HTTP = "HTTP server"
_LOG = "Logging"

# fmt: off
ToolCallParser = Literal[
    "hermes", "llama3_json", "llama4_json", "qwen3_coder", "qwen3_xml", "deepseek_v3", "deepseek_v31", "deepseek_v32",
    "deepseek_v4", "glm45", "glm47", "kimi_k2", "minimax_m2", "mistral", "gemma4", "granite", "granite4", "openai",
]
ReasoningParser = Literal[
    "qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "minimax_m2", "mistral", "gemma4", "granite",
    "deepseek_v4", "nemotron_v3", "openai_gptoss",
]
# fmt: on


def _parse_paths(text: str) -> list[str]:
    return [path.strip() for path in text.split(",") if path.strip()]


@dataclass(frozen=True, kw_only=True)
class ApiSettings(Options):
    """How requests become prompts, and how replies are parsed. `generate` takes these too."""

    served_model_name: tuple[str, ...] = option(
        (), "Model", "Names that requests may use. Replies use the first. Default: the model's.", parse=parse_words
    )
    enable_auto_tool_choice: bool = option(False, _CHAT, "Let the model decide on tool calls. Needs a parser.")
    tool_call_parser: ToolCallParser | None = option(
        None, _CHAT, "The model's format for tool calls. docs/chat.md says which model has which."
    )
    reasoning_parser: ReasoningParser | None = option(
        None, _CHAT, "The model's format for reasoning, which is then split from the content."
    )
    exclude_tools_when_tool_choice_none: bool = option(
        False, _CHAT, "Leave the tools out of the prompt when `tool_choice` is `none`."
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, _CHAT, "JSON of template variables, which a request's own replace.", parse=msgspec.json.decode
    )
    response_role: str = option("assistant", _CHAT, "The role of a reply.")
    max_log_len: Annotated[int, Meta(ge=0)] = option(
        1000, _LOG, "Most characters or token ids of a prompt that `--enable-log-requests` logs."
    )

    @classmethod
    def problems(cls, values: Mapping[str, Any]) -> list[str]:
        problems = super().problems(values)
        valid, _ = cls.read(values)
        if valid.get("enable_auto_tool_choice") and is_unset(values.get("tool_call_parser")):
            names = ", ".join(get_args(ToolCallParser))
            problems.append(f"--enable-auto-tool-choice needs --tool-call-parser with the model's format: {names}.")
        return problems


class LoggingConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The part of vLLM's --logging-config that is supported."""

    formatter: Literal["text", "json"] = "text"
    log_level: Literal["INFO"] = "INFO"


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Options):
    """The HTTP server's own settings."""

    host: str | None = option(None, _HTTP, "Address to listen on. Default: 127.0.0.1, but all in a pod or our image.")
    port: Annotated[int, Meta(ge=0, le=65535)] = option(8000, _HTTP, "Port to listen on. 0 takes a free one.")
    api_key: tuple[str, ...] = option(
        (),
        _HTTP,
        "Keys, of which requests must bear one. Each has its own prefix cache. Default: $VLLM_API_KEY.",
        parse=lambda key: [key],
    )
    ssl_keyfile: str | None = option(None, _HTTP, "Private key for HTTPS.")
    ssl_certfile: str | None = option(None, _HTTP, "Certificate for HTTPS.")
    allowed_origins: tuple[str, ...] = option(
        (),
        _HTTP,
        "Origins whose web pages may call the server, as a JSON list. `*` is all. Default: none.",
        parse=parse_words,
    )
    root_path: str = option("", _HTTP, "The path under which a proxy serves this server.")
    api_server_count: Annotated[int, Meta(ge=1, le=256)] | None = option(
        None,
        _HTTP,
        "Processes that serve the API. Default: one for two replicas, but at most one for four cores, and 16.",
        short="-asc",
    )
    max_queued_requests: Count = option(16384, _HTTP, "Most choices running or waiting. Beyond it, the answer is 429.")
    shutdown_timeout: Annotated[float, Meta(ge=0, le=1e6)] = option(
        30.0, _HTTP, "Seconds that running requests get to finish after SIGTERM."
    )
    enable_log_requests: bool = option(False, _LOG, "Log each request's prompt and settings.")
    disable_log_stats: bool = option(False, _LOG, "Write no periodic line of throughput and cache use.")
    disable_uvicorn_access_log: bool = option(False, _LOG, "Write no line for each HTTP request.")
    disable_access_log_for_endpoints: tuple[str, ...] | None = option(
        None, _LOG, "Paths whose requests get no line, as /health,/v1/models.", parse=_parse_paths
    )
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = option(
        "info", _LOG, "Level of the HTTP server's own log."
    )
    logging_config: LoggingConfig | None = option(
        None, _LOG, "`--logging-config.formatter json` makes each line of the log JSON.", parse=msgspec.json.decode
    )
    otlp_traces_endpoint: str | None = option(
        None, _LOG, "An OpenTelemetry collector, as grpc://HOST:4317, that gets a span for each request."
    )

    @property
    def address(self) -> str:
        """The address to listen on. In a container, or for an empty --host, the default is every interface."""
        if self.host:
            return self.host
        cluster_address = os.environ.get("KUBERNETES_SERVICE_HOST", "")
        in_container = cluster_address or os.environ.get("DIST_ENGINE_IN_IMAGE")
        if not in_container and self.host is None:
            return "127.0.0.1"
        # The kubelet probes a pod in its cluster's address family.
        return "::" if ":" in cluster_address else "0.0.0.0"

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can connect."""
        address = self.address if ":" in self.address else socket.gethostbyname(self.address)
        return ipaddress.ip_address(address).is_loopback

    @property
    def keys(self) -> list[str]:
        """The API keys. An empty --api-key is no key, so it cannot switch the environment's off."""
        keys = [key for key in self.api_key if key]
        if not keys and os.environ.get("VLLM_API_KEY"):
            keys = [os.environ["VLLM_API_KEY"]]
        # A key read from a file ends in a line break, which no header can carry.
        return [key.strip() or key for key in keys]
