"""The one definition of the engine's settings: flags, `LLM` arguments and the flag reference come from it."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

from dist_engine.errors import Refusal

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]
DType = Literal["float32", "bfloat16", "float16"]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_size(text: str) -> int:
    """Read 4096, 32k or 32K. As in vLLM, a lower-case suffix is decimal and an upper-case one binary."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    if not match:
        return int(text)
    number, suffix = match.groups()
    return round(float(number) * (1000 if suffix.islower() else 1024) ** ("kmg".index(suffix.lower()) + 1))


def _parse_dtype(text: str) -> str:
    return {"half": "float16", "float": "float32"}.get(text, text)


def _parse_ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def _setting(default: Any, group: str, help: str, short: str = "", parse: Callable[[str], Any] | None = None) -> Any:
    return field(default=default, metadata={"group": group, "help": help, "short": short, "parse": parse})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. `EngineConfig` holds what that resolves to."""

    model: str
    tokenizer: str | None = _setting(None, "Model", "Name or folder of the tokenizer. Default: the model's.")
    revision: str | None = _setting(None, "Model", "Branch, tag or commit on the hub.")
    download_dir: str | None = _setting(None, "Model", "Where downloads are kept. Default: the Hugging Face cache.")
    trust_remote_code: bool = _setting(False, "Model", "Let the checkpoint's own tokenizer code run.")
    hf_overrides: dict[str, Any] | None = _setting(
        None, "Model", "JSON whose keys replace those of config.json.", parse=msgspec.json.decode
    )
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = _setting(
        "auto", "Model", "Which weight files to read. `dummy` reads none and draws random weights."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto",
        "Model",
        "Type of weights, activations and KV cache. `auto` is the checkpoint's, but bfloat16 for float32 on a GPU.",
        parse=_parse_dtype,
    )
    max_model_len: Count | None = _setting(
        None,
        "Model",
        "Most tokens in a prompt plus its output, as 4096 or 32k. Default: the model's.",
        parse=parse_size,
    )
    disable_sliding_window: bool = _setting(
        False, "Model", "Attend without a window, and limit the context to the window's length."
    )
    skip_tokenizer_init: bool = _setting(False, "Model", "Load no tokenizer: token ids in, token ids out.")
    seed: int | None = _setting(None, "Model", "Seeds the choice of a seed for each request that has none.")
    max_logprobs: Annotated[int, Meta(ge=0)] = _setting(20, "Model", "Most log-probabilities for one token.")

    tensor_parallel_size: Count = _setting(1, "Layout", "Ranks in a replica, up to the number of query heads.", "-tp")
    data_parallel_size: Count = _setting(1, "Layout", "Replicas.", "-dp")
    decode_context_parallel_size: Count = _setting(
        1, "Layout", "Ranks that share out one head group's cached tokens. Divides the TP size.", "-dcp"
    )
    cp_kv_cache_interleave_size: Count = _setting(
        1, "Layout", "Consecutive tokens that stay on one DCP rank. Divides the block size."
    )
    enable_expert_parallel: bool = _setting(False, "Layout", "Spread the experts over all ranks of all replicas.")
    distributed_executor_backend: Literal["mp", "inline", "uni"] = _setting(
        "mp", "Layout", "`mp` runs each rank as a process, `inline` (or `uni`) as a thread of the caller."
    )
    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "Layout", "`auto` takes GPUs if there are any.")
    device_ids: tuple[Annotated[int, Meta(ge=0)], ...] | None = _setting(
        None, "Layout", "One GPU for each rank, as 0,1. Ranks that name the same GPU share it.", parse=_parse_ids
    )

    block_size: Annotated[int, Meta(ge=1, le=4096)] = _setting(16, "Cache and batching", "Tokens in a rank's block.")
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = _setting(
        0.92, "Cache and batching", "Share of a GPU's memory that the engine may use."
    )
    kv_cache_memory_bytes: Annotated[int, Meta(ge=1)] | None = _setting(
        None, "Cache and batching", "Size of each rank's KV cache, as 4G, in place of the default.", parse=parse_size
    )
    num_gpu_blocks_override: Count | None = _setting(
        None, "Cache and batching", "Blocks in each rank's KV cache, on a CPU too, in place of the default."
    )
    enable_prefix_caching: bool = _setting(True, "Cache and batching", "Reuse the blocks of a shared prefix.")
    max_num_seqs: Count | None = _setting(
        None, "Cache and batching", "Most running requests in a replica. Default: 512 on a GPU, 256 on a CPU."
    )
    max_num_batched_tokens: Count | None = _setting(
        None, "Cache and batching", "Most tokens in a step. Default: 8192 on a GPU, 2048 on a CPU.", parse=parse_size
    )

    attention_backend: str | None = _setting(
        None,
        "Execution",
        "auto, TORCH, TRITON, FLASH_ATTN, FLASHINFER, a plugin's name or module:Class. "
        "Default: $VLLM_ATTENTION_BACKEND, or else auto.",
    )
    enforce_eager: bool = _setting(False, "Execution", "Use no CUDA graphs.")
    startup_timeout: Seconds = _setting(600.0, "Execution", "Seconds that start-up may go without progress.")
    stall_timeout: Seconds = _setting(300.0, "Execution", "Seconds that a busy replica may go without a step.")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Settings":
        """Check names, types and ranges. None stands for the default, and text is parsed as a flag's is."""
        known, types = {item.name: item for item in fields(cls)}, get_type_hints(cls, include_extras=True)
        checked = {}
        for name, value in values.items():
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                raise Refusal(f"There is no setting {name!r}.", f"Did you mean {close[0]!r}?" if close else "")
            if value is None and name != "model":
                continue
            if isinstance(value, os.PathLike) or name == "dtype":
                value = str(value).removeprefix("torch.") if name == "dtype" else os.fspath(value)
            parse = known[name].metadata.get("parse")
            try:
                parsed = parse(value) if parse and isinstance(value, str) else value
                checked[name] = msgspec.convert(parsed, types[name], strict=False)
            except (ValueError, msgspec.MsgspecError) as error:
                hint = known[name].metadata.get("help", "")
                raise Refusal(f"{flag(name)} cannot be {value!r}: {error}.", hint) from None
        return cls(**checked)

    def spelled(self, name: str) -> str:
        """A setting as it would be typed, for messages."""
        return f"{flag(name)} {getattr(self, name)}"
