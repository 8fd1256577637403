"""Reads --kv-events-config."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from dist_engine.errors import Refusal

FLAG = "--kv-events-config"
_TCP = re.compile(r"(tcp://[^\s/]+):([0-9]{1,5})")
_IPC = re.compile(r"ipc://[^*\0]+")
_MAX_PORT = 65535
_Limit = Annotated[int, Meta(ge=0, lt=2**30)]


class KVEventsConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """vLLM's fields, with its defaults. The endpoints are those of replica 0."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: _Limit = 10_000  # the batches that are kept for replay
    hwm: _Limit = 100_000  # the batches that can wait for one subscriber. 0 is no limit.
    max_queue_size: _Limit | None = None  # always met, since a batch goes straight to its socket

    @property
    def binds(self) -> bool:
        """Whether subscribers connect to `endpoint`. If not, the publisher connects to one there, as in vLLM."""
        return "*" in self.endpoint or "::" in self.endpoint or self.endpoint.startswith("ipc://")

    @property
    def notes(self) -> list[str]:
        if self.max_queue_size is None:
            return []
        return [f"{FLAG}.max_queue_size changes nothing here: batches wait only for subscribers, within `hwm`"]


def replica_endpoint(endpoint: str, replica: int) -> str:
    """Return a replica's own endpoint. Its number is added to the port, or to the end of a socket file's name."""
    tcp = _TCP.fullmatch(endpoint)
    if tcp:
        return f"{tcp[1]}:{int(tcp[2]) + replica}"
    return f"{endpoint}_dp{replica}" if replica else endpoint


def read_kv_events(given: dict[str, Any] | None, num_replicas: int) -> KVEventsConfig | None:
    """Return what the flag's JSON asks for, or None if that is no events."""
    try:
        config = msgspec.convert(given or {}, KVEventsConfig)
    except msgspec.ValidationError as error:
        fields = ", ".join(KVEventsConfig.__struct_fields__)
        raise Refusal(f"{FLAG} is not valid: {error}. Its fields are: {fields}.") from None
    if not config.enable_kv_cache_events or config.publisher == "null":
        return None
    check_endpoints(config, num_replicas)
    return config


def check_endpoints(config: KVEventsConfig, num_replicas: int) -> None:
    """Refuse unless each of so many replicas has valid endpoints of its own."""
    problems = list(_endpoint_problems(config, num_replicas))
    if problems:
        raise Refusal("\n".join(problems))


def _endpoint_problems(config: KVEventsConfig, num_replicas: int) -> Iterator[str]:
    highest_port = _MAX_PORT - (num_replicas - 1)
    for name, endpoint in (("endpoint", config.endpoint), ("replay_endpoint", config.replay_endpoint)):
        if endpoint is None or _IPC.fullmatch(endpoint):
            continue
        port = _port(endpoint)
        if port is None or not 1 <= port <= highest_port:
            yield (
                f"{FLAG}.{name} cannot be {endpoint!r:.200}. "
                f"Use tcp://HOST:PORT, with a port from 1 to {highest_port}, or ipc://PATH."
            )
    if config.binds and config.replay_endpoint and _overlap(config.endpoint, config.replay_endpoint, num_replicas):
        yield (
            f"{FLAG}.endpoint {config.endpoint} and replay_endpoint {config.replay_endpoint} overlap, since each "
            f"replica adds its number to both ports. Use ports that are at least {num_replicas} apart, or two paths."
        )


def _port(endpoint: str) -> int | None:
    tcp = _TCP.fullmatch(endpoint)
    return int(tcp[2]) if tcp else None


def _overlap(first: str, second: str, num_replicas: int) -> bool:
    first_port = _port(first)
    second_port = _port(second)
    if first_port is None or second_port is None:
        return first == second
    return abs(first_port - second_port) < num_replicas
