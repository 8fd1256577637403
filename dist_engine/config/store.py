"""Reads --kv-offloading-size and --kv-transfer-config into the settings of the store."""

import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from dist_engine.config.settings import Settings
from dist_engine.config.transfer import CONNECTOR_NAMES, NixlOptions, Role, TransferConfig
from dist_engine.errors import Refusal

T = TypeVar("T")
_Bytes = Annotated[float, Meta(ge=1, le=2**60)]  # published configs write 1e9
# Where a miss on the GPU can be filled from: the host's memory, its disk, or another server.
Tier = Literal["cpu", "disk", "peer"]

# The tokens in one entry of the store. No layout changes it, so that each can read what another wrote.
PAGE_TOKENS = 16
# The disk tier's default size, as a multiple of the memory's.
_DISK_PER_MEMORY = 8
# The default size under NixlConnector, whose store need hold only the prompts that are on their way.
_TRANSFER_BYTES_PER_RANK = 4 << 30
_OFFLOAD_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_KEYS_HINT = "docs/store.md and docs/prefill-decode.md list the keys."
_OUR_CONNECTORS = (
    "Use OffloadingConnector or --kv-offloading-size for a cache in host memory and on disk, "
    "and NixlConnector for prefill and decode on separate servers."
)


class StoreConfig(Struct, frozen=True, kw_only=True):
    """Sizes are for all hosts together. Each host takes the share of its ranks."""

    memory_bytes: int
    disk_folder: str | None = None
    disk_bytes: int = 0
    transfer: TransferConfig | None = None
    notes: tuple[str, ...] = ()

    @property
    def tiers(self) -> list[Tier]:
        tiers: list[Tier] = ["cpu", "disk"] if self.disk_folder else ["cpu"]
        return [*tiers, "peer"] if self.transfer and self.transfer.fetches else tiers

    @property
    def outlives_engine(self) -> bool:
        """Whether another engine can read the entries, whose keys must then cover the weights."""
        return self.disk_folder is not None or self.transfer is not None


class _Connector(Struct, forbid_unknown_fields=True):
    kv_connector: str
    kv_role: Role = "kv_both"
    kv_connector_extra_config: dict[str, Any] = {}
    kv_connector_module_path: str | None = None
    kv_load_failure_policy: Literal["recompute"] = "recompute"
    engine_id: str | None = None
    kv_buffer_device: str | None = None
    kv_buffer_size: float | None = None


class _MultiOptions(Struct, forbid_unknown_fields=True):
    connectors: list[dict[str, Any]]


class _DiskTier(Struct, forbid_unknown_fields=True):
    type: Literal["fs"]
    root_dir: Annotated[str, Meta(min_length=1)]
    max_bytes: _Bytes | None = None
    n_read_threads: int | None = None
    n_write_threads: int | None = None


class _OffloadOptions(Struct, forbid_unknown_fields=True):
    cpu_bytes_to_use: _Bytes | None = None
    cpu_bytes_to_use_per_rank: _Bytes | None = None
    spec_name: Literal["CPUOffloadingSpec", "TieringOffloadingSpec"] = "CPUOffloadingSpec"
    secondary_tiers: Annotated[list[_DiskTier], Meta(max_length=1)] = []
    block_size: int | None = None
    eviction_policy: str | None = None
    store_threshold: int | None = None
    lazy_offload: bool | None = None


# vLLM's tuning of its own store. No result depends on these.
_IGNORED = (
    *("block_size", "eviction_policy", "store_threshold", "lazy_offload", "n_read_threads", "n_write_threads"),
    *("kv_buffer_device", "kv_buffer_size", "num_threads", "kv_lease_duration"),
    *("enforce_handshake_compat", "enable_cross_layers_blocks"),
)


def read_store(settings: Settings) -> StoreConfig | None:
    """Return the store that the settings ask for, if any."""
    connectors = list(_connectors(settings.kv_transfer_config))
    if not connectors and not settings.kv_offloading_size:
        return None
    options = _options(_only(connectors, _OFFLOAD_CONNECTORS, "offloading"), _OffloadOptions)
    nixl = _only(connectors, CONNECTOR_NAMES, "NIXL")
    nixl_options = _options(nixl, NixlOptions)
    transfer = TransferConfig(nixl.kv_role, nixl_options.backends) if nixl else None
    _check_compatibility(settings)
    memory_bytes = _memory_bytes(settings, options, transfer)
    notes = tuple(_notes([*connectors, options, nixl_options, *options.secondary_tiers]))
    if not options.secondary_tiers:
        return StoreConfig(memory_bytes=memory_bytes, transfer=transfer, notes=notes)
    (disk,) = options.secondary_tiers
    return StoreConfig(
        memory_bytes=memory_bytes,
        disk_folder=os.path.abspath(os.path.expanduser(disk.root_dir)),
        disk_bytes=int(disk.max_bytes or _DISK_PER_MEMORY * memory_bytes),
        transfer=transfer,
        notes=notes,
    )


def _convert(value: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(f"{where} cannot be used: {error}.", _KEYS_HINT) from None


def _connectors(config: dict[str, Any] | None) -> Iterator[_Connector]:
    """Yield the config's connector, or those that it joins."""
    if not config:
        return
    # The name comes first, since another vendor's connector can have any keys.
    name = config.get("kv_connector")
    is_ours = name in (*_OFFLOAD_CONNECTORS, *CONNECTOR_NAMES, "MultiConnector")
    if name is not None and (not is_ours or config.get("kv_connector_module_path")):
        raise Refusal(f"--kv-transfer-config names {name!r:.80}, which this engine lacks.", _OUR_CONNECTORS)
    connector = _convert(config, _Connector, "--kv-transfer-config")
    if name == "MultiConnector":
        for joined in _options(connector, _MultiOptions).connectors:
            yield from _connectors(joined)
    else:
        yield connector


def _only(connectors: list[_Connector], names: tuple[str, ...], purpose: str) -> _Connector | None:
    found = [connector for connector in connectors if connector.kv_connector in names]
    if len(found) > 1:
        raise Refusal(f"--kv-transfer-config has two connectors for {purpose}, and a host has one store.", "Keep one.")
    return found[0] if found else None


def _options(connector: _Connector | None, kind: type[T]) -> T:
    """Return a connector's extra config, or with no connector the defaults."""
    if connector is None:
        return kind()
    return _convert(connector.kv_connector_extra_config, kind, f"{connector.kv_connector}'s config")


def _memory_bytes(settings: Settings, options: _OffloadOptions, transfer: TransferConfig | None) -> int:
    if settings.kv_offloading_size:
        return int(settings.kv_offloading_size * 2**30)
    if options.cpu_bytes_to_use_per_rank:
        return int(options.cpu_bytes_to_use_per_rank * settings.ranks)
    if options.cpu_bytes_to_use:
        return int(options.cpu_bytes_to_use)
    if transfer:
        return _TRANSFER_BYTES_PER_RANK * settings.ranks
    raise Refusal(
        "--kv-transfer-config asks for offloading, and gives no size.",
        "Add --kv-offloading-size, or cpu_bytes_to_use in its kv_connector_extra_config.",
    )


def _check_compatibility(settings: Settings) -> None:
    if sys.platform != "linux":
        raise Refusal("The store needs Linux.", "Drop --kv-offloading-size and --kv-transfer-config.")
    if not settings.enable_prefix_caching:
        raise Refusal(
            "The store is a tier of the prefix cache, which --no-enable-prefix-caching turns off.", "Drop one."
        )
    if settings.block_size * settings.decode_context_parallel_size % PAGE_TOKENS:
        raise Refusal(
            f"The store keeps pages of {PAGE_TOKENS} tokens, and {settings.spelled('block_size')} holds no whole ones.",
            f"Use a multiple of {PAGE_TOKENS}.",
        )


def _notes(sections: list[Struct]) -> Iterator[str]:
    for section in sections:
        for name in _IGNORED:
            if getattr(section, name, None) is not None:
                yield f"{name} in --kv-transfer-config tunes vLLM's store, and changes nothing here."
