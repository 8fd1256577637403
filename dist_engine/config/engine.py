"""Resolves the settings against the model and the machine, or refuses with every reason at once."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, cast, get_args

from msgspec import Struct, structs

from dist_engine.config.eplb import EplbConfig, read_eplb
from dist_engine.config.families import describe, read_family
from dist_engine.config.families.common import Family
from dist_engine.config.files import ModelFiles
from dist_engine.config.hosts import host_problems
from dist_engine.config.kv_events import KVEventsConfig, read_kv_events
from dist_engine.config.lora import LoraConfig, read_lora
from dist_engine.config.model import ModelSpec
from dist_engine.config.options import flag
from dist_engine.config.quantization import CONVERTED_TO_FP8
from dist_engine.config.settings import LONGEST_THAT_FITS, DType, Settings
from dist_engine.config.speculative import Speculation, read_speculation
from dist_engine.config.stages import max_stages, split_layers
from dist_engine.config.store import StoreConfig, read_store
from dist_engine.config.vision import VisionSpec, read_vision
from dist_engine.errors import Refusal

DeviceType = Literal["cpu", "cuda"]

_DEFAULT_TOKEN_BUDGET = {"cuda": 8192, "cpu": 2048}
_DEFAULT_MAX_NUM_SEQS = {"cuda": 512, "cpu": 256}
# A step with more draft tokens is bound by compute, so they would not pay.
_MAX_STEP_DRAFT_TOKENS = 384
_DEFAULT_MAX_DP = 256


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
    store: StoreConfig | None = None
    vision: VisionSpec | None = None
    why_no_images: str | None = None  # if the model is multimodal, and has no `vision`
    kv_events: KVEventsConfig | None = None
    eplb: EplbConfig | None = None
    lora: LoraConfig | None = None
    deterministic: bool = False
    elastic: bool = False  # replicas can be added and removed
    offline: bool = False  # no one sees a token before its batch is done, so steps need not be short

    @property
    def notes(self) -> list[str]:
        """For the start-up log."""
        sections = (self.speculation, self.store, self.kv_events, self.eplb, self.lora)
        notes = [note for section in sections if section for note in section.notes]
        if self.model.ngrams:
            notes.append(self.host_table_note)
        if self.why_no_images:
            notes.insert(0, f"{self.model.architecture} serves text only, since {self.why_no_images}")
        return notes

    @property
    def host_table_note(self) -> str:
        size = self.model.host_table_bytes / 2**30
        return f"The n-gram table takes {size:.1f} GiB of host memory, once on each host that runs its layer."

    @property
    def sizes_steps_by_time(self) -> bool:
        """On a GPU, whether a step stops admitting requests once it is long enough to delay a stream."""
        return not (self.settings.max_num_batched_tokens or self.offline)

    @property
    def tp(self) -> int:
        return self.settings.tensor_parallel_size

    @property
    def dp(self) -> int:
        """The number of replicas at the start. A resize changes no config."""
        return self.settings.data_parallel_size

    @property
    def max_dp(self) -> int:
        """The most replicas that the engine can ever have."""
        if not self.elastic:
            return self.dp
        return self.settings.elastic_ep_max_dp_size or max(self.dp, _DEFAULT_MAX_DP)

    @property
    def max_ranks(self) -> int:
        return self.max_dp * self.settings.replica_size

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
        """The most draft tokens in one step, over all requests."""
        per_request = self.speculation.num_tokens if self.speculation else 0
        return min(per_request * self.max_num_seqs, _MAX_STEP_DRAFT_TOKENS, self.max_num_batched_tokens - 1)

    @property
    def most_sampled(self) -> int:
        """The most positions that a step samples at."""
        return min(self.max_num_seqs + self.most_draft_tokens, self.max_num_batched_tokens)

    @property
    def ep_size(self) -> int:
        return self.settings.ep_size

    @property
    def ep_replicas(self) -> int:
        """The number of replicas in an expert group, which shares one set of experts. It is 1 where none share any."""
        return max(self.ep_size // self.tp, 1)

    @property
    def lockstep(self) -> bool:
        """Whether an expert group has several replicas, which must then step together."""
        return self.ep_replicas > 1

    @property
    def fits_context_to_memory(self) -> bool:
        """Whether `max_model_len` is still only an upper bound, which `limited_to` replaces once memory is known."""
        return self.settings.max_model_len == LONGEST_THAT_FITS

    def limited_to(self, max_model_len: int) -> "EngineConfig":
        settings = replace(self.settings, max_model_len=max_model_len)
        return structs.replace(self, settings=settings, max_model_len=max_model_len)

    def differences_from(self, described: ModelSpec) -> list[str]:
        """Name the fields in which another config.json's model is not this one. Its saved type does not count."""
        other = described.within(self.max_model_len)
        if self.speculation:
            other = self.speculation.applied_to(other)
        served = self.model.within(self.max_model_len)
        ignored = {"dtype", "draft_layers"}
        if served.quantization == CONVERTED_TO_FP8:
            ignored.add("quantization")
        names = [name for name in ModelSpec.__struct_fields__ if name not in ignored]
        return [name for name in names if getattr(other, name) != getattr(served, name)]

    def for_offline(self) -> "EngineConfig":
        """Offline settings. Doubles the token budget for 4-bit MoE on a GPU, to amortize dequantization."""
        token_budget = self.max_num_batched_tokens
        quantization = self.model.quantization
        has_4_bit_experts = self.model.is_moe and quantization and quantization.has_4_bit_weights
        if has_4_bit_experts and self.device == "cuda" and not self.settings.max_num_batched_tokens:
            token_budget *= 2
        return structs.replace(self, offline=True, max_num_batched_tokens=token_budget)

    @property
    def fp8_cache(self) -> bool:
        return self.settings.kv_cache_dtype.startswith("fp8")

    @property
    def device_ids(self) -> tuple[int, ...]:
        """The GPU of each rank, those that a resize can add included."""
        if self.settings.device_ids:
            return self.settings.device_ids[: self.max_ranks]
        return tuple(range(self.max_ranks))

    @property
    def layout(self) -> str:
        """The parallel layout in words, such as "TP 2, DCP 1, DP 4, expert parallel"."""
        parts = [f"TP {self.tp}", f"DCP {self.dcp}"]
        if self.pp > 1:
            parts.append(f"PP {self.pp}")
        parts.append(f"DP {self.dp}")
        if self.settings.enable_expert_parallel:
            num_groups = self.dp // self.ep_replicas
            parts.append("expert parallel" if num_groups == 1 else f"{num_groups} expert groups of EP {self.ep_size}")
        return ", ".join(parts)


def resolve(settings: Settings, device: DeviceType) -> EngineConfig:
    """Read the model's config, and fill in every default. Raises one `Refusal` that lists all problems."""
    if settings.expert_parallel_size:
        settings = replace(settings, enable_expert_parallel=True)
    layout_problems = [*_layout_problems(settings), *host_problems(settings)]
    try:
        files, adapter = ModelFiles(settings.model, settings.revision, settings.download_dir).pinned_with_adapter()
        saved = files.read_config()
        model = describe(saved, settings.hf_overrides)
    except Refusal as refusal:
        raise Refusal("\n".join([str(refusal), *layout_problems])) from None
    is_quantized = model.quantization and model.quantization.formats
    if settings.quantization == "fp8" and not is_quantized:
        model = structs.replace(model, quantization=CONVERTED_TO_FP8)
    max_model_len = _max_model_len(settings, model)
    dtype = _dtype(settings, model, device)

    problems = [*_model_problems(settings, model, dtype), *layout_problems]
    try:
        speculation = read_speculation(settings, files, model, max_model_len)
    except Refusal as refusal:
        problems.append(str(refusal))
    try:
        store = read_store(settings)
    except Refusal as refusal:
        problems.append(str(refusal))
    try:
        kv_events = read_kv_events(settings.kv_events_config, settings.data_parallel_size)
    except Refusal as refusal:
        problems.append(str(refusal))
    try:
        eplb = read_eplb(settings, model)
    except Refusal as refusal:
        problems.append(str(refusal))
    try:
        lora = read_lora(settings, adapter)
    except Refusal as refusal:
        problems.append(str(refusal))
    deterministic = settings.deterministic or os.environ.get("VLLM_BATCH_INVARIANT", "").strip() == "1"
    family, _ = read_family(saved, settings.hf_overrides or {})
    problems += _family_problems(family, model, deterministic, has_lora=bool(settings.enable_lora or adapter))
    try:
        vision, why_no_images = read_vision(settings, files, saved, max_model_len, deterministic)
    except Refusal as refusal:
        problems.append(str(refusal))
    if problems:
        raise Refusal("\n".join(problems))

    model = model.within(max_model_len)
    if speculation:
        model = speculation.applied_to(model)
    token_budget = settings.max_num_batched_tokens or _DEFAULT_TOKEN_BUDGET[device]
    max_num_seqs = settings.max_num_seqs or _DEFAULT_MAX_NUM_SEQS[device]
    max_num_seqs = min(max_num_seqs, token_budget)
    if vision and vision.bidirectional != "none":  # an image must fit whole into the half that long prompts are sure of
        token_budget = max(token_budget, 2 * (vision.max_tokens + max_num_seqs))
    return EngineConfig(
        settings=settings,
        files=files,
        model=model,
        device=device,
        dtype=dtype,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=token_budget,
        attention_backend=settings.attention_backend or os.environ.get("VLLM_ATTENTION_BACKEND") or "auto",
        speculation=speculation,
        kv_events=kv_events,
        eplb=eplb,
        lora=lora,
        store=store,
        vision=vision,
        why_no_images=why_no_images,
        deterministic=deterministic,
        elastic=settings.enable_elastic_ep or os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
    )


def _context_limit(settings: Settings, model: ModelSpec) -> int:
    """The longest request that the model can serve. Without its windows, that is one that would fit in them."""
    if settings.disable_sliding_window and model.shortest_window:
        return min(model.max_len, model.shortest_window)
    return model.max_len


def _max_model_len(settings: Settings, model: ModelSpec) -> int:
    if settings.max_model_len and settings.max_model_len != LONGEST_THAT_FITS:
        return settings.max_model_len
    return _context_limit(settings, model)


def _dtype(settings: Settings, model: ModelSpec, device: DeviceType) -> DType:
    if settings.dtype != "auto":
        return settings.dtype
    if model.dtype not in get_args(DType) or (device == "cuda" and model.dtype == "float32"):
        return "bfloat16"
    return cast(DType, model.dtype)


def _divisors(number: int, times: int = 1) -> str:
    """The divisors up to 4,096, each multiplied by `times`, as a list for a message."""
    return ", ".join(str(n * times) for n in range(1, min(number, 4096) + 1) if number % n == 0)


def _layout_problems(settings: Settings) -> Iterator[str]:
    """What is wrong with the layout, whatever the model."""
    spelled = settings.spelled
    tp = settings.tensor_parallel_size
    if tp % settings.decode_context_parallel_size:
        yield (
            f"{spelled('decode_context_parallel_size')} does not divide {spelled('tensor_parallel_size')}. "
            f"Use one of: {_divisors(tp)}."
        )
    dp = settings.data_parallel_size
    ep_size = settings.expert_parallel_size
    if ep_size and (ep_size % tp or tp * dp % ep_size):
        yield (
            f"{spelled('expert_parallel_size')} does not cut {spelled('data_parallel_size')} with "
            f"{spelled('tensor_parallel_size')} into equal groups of whole replicas. "
            f"Use one of: {_divisors(dp, times=tp)}."
        )
    if (settings.elastic_ep_max_dp_size or dp) < dp:
        yield f"{spelled('elastic_ep_max_dp_size')} is less than {spelled('data_parallel_size')}. Use {dp} or more."
    if settings.enable_elastic_ep and settings.runs_ranks_as_threads:
        yield (
            f"--enable-elastic-ep cannot be used with {spelled('distributed_executor_backend')}, whose ranks are "
            "threads that cannot be ended. Use mp or ray."
        )
    if settings.block_size % settings.cp_kv_cache_interleave_size:
        yield (
            f"{spelled('cp_kv_cache_interleave_size')} does not divide {spelled('block_size')}. "
            f"Use one of: {_divisors(settings.block_size)}."
        )


def _family_problems(family: Family, model: ModelSpec, deterministic: bool, has_lora: bool) -> Iterator[str]:
    """The features that this family lacks."""
    if deterministic and family.nondeterministic_part:
        yield f"--deterministic does not support the {family.nondeterministic_part} of {model.architecture}. Drop it."
    if has_lora and not family.supports_lora:
        yield f"LoRA does not support {model.architecture}. Merge the adapter, and drop --enable-lora."


def _model_problems(settings: Settings, model: ModelSpec, dtype: DType) -> Iterator[str]:
    """The settings that this model cannot meet."""
    spelled = settings.spelled
    if settings.tensor_parallel_size > model.num_heads:
        yield (
            f"{spelled('tensor_parallel_size')} is more than the model's {model.num_heads} query heads. "
            f"Use 1 to {model.num_heads}, and --data-parallel-size for more ranks."
        )
    if settings.block_size % model.pool_size:
        yield f"{spelled('block_size')} would split the model's pools of {model.pool_size} keys. Use a multiple."
    for name in ("enable_sleep_mode", "weight_transfer_config"):
        if model.ngrams and getattr(settings, name):
            yield f"{flag(name)} does not support the n-gram table of {model.architecture}, which is shared. Drop it."
    most_stages = max_stages(model)
    if settings.pipeline_parallel_size > most_stages:
        why = ", since those that share a KV cache must stay on one stage" if most_stages < model.num_layers else ""
        if not all(layer.has_mixer for layer in model.layers):
            why = ", since a stage must begin with attention or a recurrence"
        if any(layer.moe and layer.moe.by_token_id for layer in model.layers):
            why = ", since those that route by token id must be in the first"
        yield (
            f"{spelled('pipeline_parallel_size')} is more than the {most_stages} stages that the model's "
            f"{model.num_layers} layers can form{why}. Use 1 to {most_stages}."
        )
    if settings.enable_expert_parallel and not model.is_moe:
        given = "--expert-parallel-size" if settings.expert_parallel_size else "--enable-expert-parallel"
        yield f"{given} needs a mixture of experts, and {model.architecture} has none. Drop the flag."
    if settings.enable_return_routed_experts and not model.is_moe:
        yield f"--enable-return-routed-experts needs experts, and {model.architecture} has none. Drop the flag."
    if settings.enable_return_routed_experts and settings.pipeline_parallel_size > 1:
        yield f"--enable-return-routed-experts cannot be used with {spelled('pipeline_parallel_size')}. Drop one."
    if settings.quantization and model.quantization is None:
        yield f"{spelled('quantization')} names a format that this checkpoint is not in. Drop it, or use fp8."
    elif settings.quantization and model.quantization and not model.quantization.is_called(settings.quantization):
        yield f"{spelled('quantization')} is not this checkpoint's format, {model.quantization.method}. Drop it."
    if settings.kv_cache_dtype in get_args(DType) and settings.kv_cache_dtype != dtype:
        yield (
            f"{spelled('kv_cache_dtype')} is not the model's type, {dtype}. "
            f"Drop it, or add --dtype {settings.kv_cache_dtype}."
        )
    limit = _context_limit(settings, model)
    if (settings.max_model_len or 0) > limit:
        source = "sliding window" if limit < model.max_len else "context"
        remedy = "drop --disable-sliding-window" if limit < model.max_len else "extend its RoPE with --hf-overrides"
        yield (
            f"{spelled('max_model_len')} is more than the model's {source} of {limit} tokens. "
            f"Use {limit} or less, or {remedy}."
        )
