"""NixlConnector's settings: a server's part in prefill and decode on separate servers."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Role = Literal["kv_both", "kv_producer", "kv_consumer"]

# Variables, as in vLLM, since each host has its own.
SIDE_CHANNEL_HOST = "VLLM_NIXL_SIDE_CHANNEL_HOST"
SIDE_CHANNEL_PORT = "VLLM_NIXL_SIDE_CHANNEL_PORT"
CONNECTOR_NAMES = ("NixlConnector", "NixlPullConnector")


class TransferConfig(Struct, frozen=True):
    role: Role
    backends: tuple[str, ...]  # NIXL's

    @property
    def lends(self) -> bool:
        return self.role != "kv_consumer"

    @property
    def fetches(self) -> bool:
        return self.role != "kv_producer"


class NixlOptions(Struct, forbid_unknown_fields=True):
    """The connector's `kv_connector_extra_config`."""

    backends: Annotated[tuple[str, ...], Meta(min_length=1)] = ("UCX",)
    # These tune vLLM's transfers, and change nothing here.
    num_threads: int | None = None
    kv_lease_duration: float | None = None
    enforce_handshake_compat: bool | None = None
    enable_cross_layers_blocks: bool | None = None
