"""Resolves the settings against the model and the machine, or refuses with every reason at once."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, cast, get_args

from msgspec import Struct, structs

from dist_engine.config.families import describe
from dist_engine.config.files import ModelFiles
from dist_engine.config.hosts import host_problems
from dist_engine.config.model import ModelSpec
from dist_engine.config.quantization import CONVERTED_TO_FP8
from dist_engine.config.settings import LONGEST_THAT_FITS, DType, Settings
from dist_engine.config.speculative import Speculation, read_speculation
from dist_engine.config.stages import legal_cuts, split_layers
from dist_engine.errors import Refusal

DeviceType = Literal["cpu", "cuda"]


class EngineConfig(Struct, frozen=True, kw_only=True):
    """All that a rank needs to know. Where a name is also in `settings`, this is the value in force."""

    settings: Settings
    files: ModelFiles
    model: ModelSpec
    device: DeviceType
    dtype: DType
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    attention_backend: str
    speculation: Speculation | None = None
    deterministic: bool = False
    offline: bool = False  # no one sees a token before its batch is done, so steps need not be short

    @property
    def notes(self) -> list[str]:
        """For the start-up log."""
        return [*self.model.notes, *(self.speculation.notes if self.speculation else ())]

    @property
    def sizes_steps_by_time(self) -> bool:
        """On a GPU, whether a step stops admitting requests once it is long enough to delay a stream."""
        return not (self.settings.max_num_batched_tokens or self.offline)

    @property
    def tp(self) -> int:
        return self.settings.tensor_parallel_size

    @property
    def dp(self) -> int:
        return self.settings.data_parallel_size

    @property
    def pp(self) -> int:
        return self.settings.pipeline_parallel_size

    @property
    def stages(self) -> list[range]:
        """Each pipeline stage's layers."""
        return split_layers(self.model, self.pp)

    @property
    def dcp(self) -> int:
        return self.settings.decode_context_parallel_size

    @property
    def most_draft_tokens(self) -> int:
        """In one step, over all requests. A step that would have more is bound by compute, so they would not pay."""
        each = self.speculation.num_tokens if self.speculation else 0
        return min(each * self.max_num_seqs, 384, self.max_num_batched_tokens - 1)

    @property
    def most_sampled(self) -> int:
        """The most positions that a step samples at."""
        return min(self.max_num_seqs + self.most_draft_tokens, self.max_num_batched_tokens)

    @property
    def lockstep(self) -> bool:
        """Whether expert parallelism spans several replicas, which must then step together."""
        return self.settings.enable_expert_parallel and self.dp > 1

    @property
    def fits_context_to_memory(self) -> bool:
        """Whether `max_model_len` is still only an upper bound, which `limited_to` replaces once memory is known."""
        return self.settings.max_model_len == LONGEST_THAT_FITS

    def limited_to(self, max_model_len: int) -> "EngineConfig":
        settings = replace(self.settings, max_model_len=max_model_len)
        return structs.replace(self, settings=settings, max_model_len=max_model_len)

    def for_offline(self) -> "EngineConfig":
        """Offline settings. Doubles the token budget for 4-bit MoE on a GPU, to amortize dequantization."""
        tokens, quantization = self.max_num_batched_tokens, self.model.quantization
        packed = self.model.is_moe and quantization and quantization.has_4_bit_weights
        if packed and self.device == "cuda" and not self.settings.max_num_batched_tokens:
            tokens *= 2
        return structs.replace(self, offline=True, max_num_batched_tokens=tokens)

    @property
    def fp8_cache(self) -> bool:
        return self.settings.kv_cache_dtype.startswith("fp8")

    @property
    def device_ids(self) -> tuple[int, ...]:
        return (self.settings.device_ids or tuple(range(self.settings.ranks)))[: self.settings.ranks]

    @property
    def layout(self) -> str:
        stages, experts = f"PP {self.pp}, " * (self.pp > 1), ", expert parallel" * self.settings.enable_expert_parallel
        return f"TP {self.tp}, DCP {self.dcp}, {stages}DP {self.dp}{experts}"


def resolve(settings: Settings, device: DeviceType) -> EngineConfig:
    layout_problems = [*_layout_problems(settings), *host_problems(settings)]
    try:
        files = ModelFiles(settings.model, settings.revision, settings.download_dir).pinned()
        model = describe(files.read_config(), settings.hf_overrides)
    except Refusal as refusal:
        raise Refusal("\n".join([str(refusal), *layout_problems])) from None
    if settings.quantization == "fp8" and not (model.quantization and model.quantization.formats):
        model = structs.replace(model, quantization=CONVERTED_TO_FP8)
    longest = model.max_len
    if settings.disable_sliding_window:
        longest = min(longest, model.shortest_window or longest)
    max_model_len = longest if settings.max_model_len == LONGEST_THAT_FITS else settings.max_model_len or longest
    on_gpu = device == "cuda"
    dtype = _dtype(settings, model, on_gpu)
    problems = [*_problems(settings, model, longest, dtype), *layout_problems]
    try:
        speculation = read_speculation(settings, files, model, max_model_len)
    except Refusal as refusal:
        problems.append(str(refusal))
    if problems:
        raise Refusal("\n".join(problems))
    model = model.within(max_model_len)

    budget = settings.max_num_batched_tokens or (8192 if on_gpu else 2048)
    return EngineConfig(
        settings=settings,
        files=files,
        model=speculation.beside(model) if speculation else model,
        device=device,
        dtype=dtype,
        max_model_len=max_model_len,
        max_num_seqs=min(settings.max_num_seqs or (512 if on_gpu else 256), budget),
        max_num_batched_tokens=budget,
        attention_backend=settings.attention_backend or os.environ.get("VLLM_ATTENTION_BACKEND") or "auto",
        speculation=speculation,
        deterministic=settings.deterministic or os.environ.get("VLLM_BATCH_INVARIANT", "").strip() == "1",
    )


def _dtype(settings: Settings, model: ModelSpec, on_gpu: bool) -> DType:
    if settings.dtype != "auto":
        return settings.dtype
    if model.dtype not in get_args(DType) or (on_gpu and model.dtype == "float32"):
        return "bfloat16"
    return cast(DType, model.dtype)


def _divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, min(number, 4096) + 1) if number % n == 0)


def _layout_problems(settings: Settings) -> Iterator[str]:
    spelled, tp = settings.spelled, settings.tensor_parallel_size
    if tp % settings.decode_context_parallel_size:
        yield (
            f"{spelled('decode_context_parallel_size')} does not divide {spelled('tensor_parallel_size')}. "
            f"Use one of: {_divisors(tp)}."
        )
    if settings.block_size % settings.cp_kv_cache_interleave_size:
        yield (
            f"{spelled('cp_kv_cache_interleave_size')} does not divide {spelled('block_size')}. "
            f"Use one of: {_divisors(settings.block_size)}."
        )


def _problems(settings: Settings, model: ModelSpec, longest: int, dtype: DType) -> Iterator[str]:
    spelled, tp = settings.spelled, settings.tensor_parallel_size
    if tp > model.num_heads:
        yield (
            f"{spelled('tensor_parallel_size')} is more than the model's {model.num_heads} query heads. "
            f"Use 1 to {model.num_heads}, and --data-parallel-size for more ranks."
        )
    if settings.pipeline_parallel_size > (most := len(legal_cuts(model)) + 1):
        why = ", since those that share a KV cache must stay on one stage" * (most < model.num_layers)
        yield (
            f"{spelled('pipeline_parallel_size')} is more than the {most} stages that the model's {model.num_layers} "
            f"layers can form{why}. Use 1 to {most}."
        )
    if settings.enable_expert_parallel and not model.is_moe:
        yield f"--enable-expert-parallel needs a mixture of experts, and {model.architecture} has none. Drop the flag."
    if settings.quantization and model.quantization is None:
        yield f"{spelled('quantization')} names a format that this checkpoint is not in. Drop it, or use fp8."
    elif settings.quantization and model.quantization and not model.quantization.is_called(settings.quantization):
        yield f"{spelled('quantization')} is not this checkpoint's format, {model.quantization.method}. Drop it."
    if settings.kv_cache_dtype in get_args(DType) and settings.kv_cache_dtype != dtype:
        yield (
            f"{spelled('kv_cache_dtype')} is not the model's type, {dtype}. "
            f"Drop it, or add --dtype {settings.kv_cache_dtype}."
        )
    if (settings.max_model_len or 0) > longest:
        source = "sliding window" if longest < model.max_len else "context"
        remedy = "drop --disable-sliding-window" if longest < model.max_len else "extend its RoPE with --hf-overrides"
        yield (
            f"{spelled('max_model_len')} is more than the model's {source} of {longest} tokens. "
            f"Use {longest} or less, or {remedy}."
        )
