"""The engine's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from dist_engine.config.options import Count, Options, Seconds, option, parse_size, parse_words
from dist_engine.config.quantization import QuantizationName

DType = Literal["float32", "bfloat16", "float16"]
LONGEST_THAT_FITS = -1  # --max-model-len auto
_Index = Annotated[int, Meta(ge=0, lt=2**31)]
_LoraRank = Annotated[int, Meta(ge=1, le=512)]
_Port = Annotated[int, Meta(ge=1, le=65535)]


def _parse_dtype(text: str) -> str:
    return {"half": "float16", "float": "float32"}.get(text, text)


def _parse_length(text: str) -> int | float:
    return LONGEST_THAT_FITS if text.lower() == "auto" else parse_size(text)


def _parse_tokenizer_mode(text: str) -> str:
    return "hf" if text == "glm5_next" else text  # as in vLLM's Python front end


def _parse_load_format(text: str) -> str:
    """vLLM has several loaders for the same files."""
    if text in ("fastsafetensors", "instanttensor", "runai_streamer"):
        return "safetensors"
    return "auto" if text == "hf" else text


def _parse_ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


class WeightTransferConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The part of vLLM's --weight-transfer-config that is supported."""

    backend: Literal["nccl"] = "nccl"


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """What the user asked for. `EngineConfig` holds what that resolves to."""

    model: str
    tokenizer: str | None = option(None, "Model", "Name or folder of the tokenizer. Default: the model's.")
    tokenizer_mode: Literal["auto", "hf", "mistral", "deepseek_v32", "deepseek_v4"] = option(
        "auto",
        "Model",
        "How text and chats become tokens. `hf` uses tokenizer.json and the chat template. `mistral` prefers "
        "tekken.json and Mistral's own chat format. `deepseek_v32` and `deepseek_v4` write chats as those models do. "
        "`auto` is `hf`, but writes Harmony for gpt-oss, and DeepSeek's formats if the model ships no template.",
        parse=_parse_tokenizer_mode,
    )
    revision: str | None = option(None, "Model", "Branch, tag or commit on the hub.")
    download_dir: str | None = option(None, "Model", "Where downloads are kept. Default: the Hugging Face cache.")
    trust_remote_code: bool = option(False, "Model", "Let the checkpoint's own tokenizer code run.")
    hf_overrides: dict[str, Any] | None = option(
        None, "Model", "JSON whose keys replace those of config.json.", parse=msgspec.json.decode
    )
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = option(
        "auto",
        "Model",
        "Which weight files to read. `dummy` reads none and makes random weights. vLLM's `fastsafetensors`, "
        "`instanttensor` and `runai_streamer` mean `safetensors`, and `hf` means `auto`.",
        parse=_parse_load_format,
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto",
        "Model",
        "Type of weights, activations and KV cache. `auto` is the checkpoint's, but bfloat16 for float32 on a GPU.",
        parse=_parse_dtype,
    )
    quantization: QuantizationName | None = option(
        None, "Model", "`fp8` converts a 16-bit checkpoint while loading. A quantized one needs no flag.", "-q"
    )
    max_model_len: Annotated[int, Meta(ge=LONGEST_THAT_FITS, lt=2**31)] | None = option(
        None,
        "Model",
        "Most tokens in a prompt plus its output, as 4096 or 32k. `auto` or -1 is the longest that fits in memory. "
        "Default: the model's.",
        parse=_parse_length,
    )
    disable_sliding_window: bool = option(
        False, "Model", "Attend without a window, and limit the context to the window's length."
    )
    skip_tokenizer_init: bool = option(False, "Model", "Load no tokenizer: token ids in, token ids out.")
    seed: int | None = option(None, "Model", "Seeds the choice of a seed for each request that has none.")
    chat_template: str | None = option(None, "Model", "A Jinja chat template, or its file. Default: the model's.")
    generation_config: str = option(
        "auto", "Model", "Where sampling defaults come from: `auto` is the model, `vllm` is nowhere, or give a folder."
    )
    override_generation_config: dict[str, Any] | None = option(
        None, "Model", "JSON whose keys replace those of the generation config.", parse=msgspec.json.decode
    )
    max_logprobs: Annotated[int, Meta(ge=0)] = option(20, "Model", "Most log-probabilities for one token.")

    tensor_parallel_size: Count = option(
        1, "Layout", "Ranks that split each layer, up to the number of query heads.", "-tp"
    )
    pipeline_parallel_size: Count = option(
        1, "Layout", "Pipeline stages in a replica, each with its own layers and TP ranks.", "-pp"
    )
    data_parallel_size: Count = option(1, "Layout", "Replicas.", "-dp")
    decode_context_parallel_size: Count = option(
        1, "Layout", "Ranks that split one head group's cached tokens. Divides the TP size.", "-dcp"
    )
    cp_kv_cache_interleave_size: Count = option(
        1, "Layout", "Consecutive tokens that stay on one DCP rank. Divides the block size."
    )
    enable_expert_parallel: bool = option(False, "Layout", "Spread whole experts over the replicas' ranks.", "-ep")
    expert_parallel_size: Count | None = option(
        None,
        "Layout",
        "Ranks of a stage that share one set of experts: a multiple of the TP size. Further groups are independent, "
        "and take over each other's requests. Implies --enable-expert-parallel. Default: all, which is TP times DP.",
    )
    enable_elastic_ep: bool = option(
        False,
        "Layout",
        "Let POST /scale_elastic_ep add and remove replicas, or expert groups. $VLLM_SERVER_DEV_MODE=1 also does.",
    )
    elastic_ep_max_dp_size: Count | None = option(
        None, "Layout", "Most replicas that a resize may ask for. Default: 256, or the DP size if that is more."
    )
    enable_eplb: bool = option(
        False, "Layout", "Measure the experts' load while serving, and copy and move them to even out the ranks."
    )
    eplb_config: dict[str, Any] | None = option(
        None,
        "Layout",
        "JSON with `step_interval` (3000), `window_size` (1000) and `num_redundant_experts` (0).",
        parse=msgspec.json.decode,
    )
    distributed_executor_backend: Literal["auto", "mp", "ray", "inline", "uni"] = option(
        "auto",
        "Layout",
        "`mp` runs ranks as local processes, `ray` on Ray, and `inline` (or `uni`) as threads. "
        "`auto` is `ray` inside a placement group, or on a cluster when local GPUs are too few, and else `mp`.",
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Layout", "`auto` takes GPUs if there are any.")
    device_ids: tuple[Annotated[int, Meta(ge=0)], ...] | None = option(
        None,
        "Layout",
        "A GPU for each rank on this host, as 0,1. Ranks that name the same GPU share it. "
        "Further ids are for the ranks that a resize adds.",
        parse=_parse_ids,
    )

    nnodes: Count = option(1, "Hosts", "Hosts that share the ranks equally, with no Ray.", "-n")
    node_rank: _Index = option(0, "Hosts", "This host's number, from 0.", "-r")
    headless: bool = option(
        False, "Hosts", "Serve no API, and only run ranks for the head. All hosts need $DIST_ENGINE_CLUSTER_SECRET."
    )
    master_addr: str | None = option(None, "Hosts", "Name or address of the head. Default: 127.0.0.1.")
    master_port: _Port | None = option(
        None, "Hosts", "Port on which hosts join the head. Default: 29501 with --nnodes, and else 29550."
    )
    data_parallel_size_local: _Index | None = option(
        None, "Hosts", "Replicas on this host. A head can have 0. Default: all from the start rank on.", "-dpl"
    )
    data_parallel_start_rank: _Index | None = option(None, "Hosts", "This host's first replica. Default: 0.", "-dpr")
    data_parallel_address: str | None = option(None, "Hosts", "The same as --master-addr, and wins over it.", "-dpa")
    data_parallel_rpc_port: _Port | None = option(None, "Hosts", "The same as --master-port, and wins over it.", "-dpp")

    block_size: Annotated[int, Meta(ge=1, le=4096)] = option(16, "Cache and batching", "Tokens in a rank's block.")
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"] = option(
        "auto",
        "Cache and batching",
        "`auto` is --dtype, which a 16-bit type must equal. `fp8` holds twice the tokens of 16 bits.",
    )
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = option(
        0.92, "Cache and batching", "Share of a GPU's memory that the engine may use."
    )
    kv_cache_memory_bytes: Annotated[int, Meta(ge=1)] | None = option(
        None, "Cache and batching", "Size of each rank's KV cache, as 4G, in place of the default.", parse=parse_size
    )
    num_gpu_blocks_override: Count | None = option(
        None, "Cache and batching", "Blocks in each rank's KV cache, on a CPU too, in place of the default."
    )
    enable_prefix_caching: bool = option(True, "Cache and batching", "Reuse the blocks of a shared prefix.")
    kv_offloading_size: Annotated[float, Meta(ge=0, le=2**30)] | None = option(
        None, "Cache and batching", "GiB of host memory, for all ranks together, that keep what the GPUs' caches evict."
    )
    kv_transfer_config: dict[str, Any] | None = option(
        None,
        "Cache and batching",
        "JSON with a `kv_connector` and its `kv_connector_extra_config`. "
        "OffloadingConnector and SimpleCPUOffloadConnector keep the cache in host memory and on disk. "
        "NixlConnector, with a `kv_role`, runs prefill and decode on separate servers.",
        parse=msgspec.json.decode,
    )
    kv_events_config: dict[str, Any] | None = option(
        None,
        "Cache and batching",
        "Publish what each replica caches, prompts included, for a router. JSON with `enable_kv_cache_events`, "
        "`publisher`, `endpoint`, `replay_endpoint`, `topic`, `buffer_steps` and `hwm`.",
        parse=msgspec.json.decode,
    )
    max_num_seqs: Count | None = option(
        None, "Cache and batching", "Most running requests in a replica. Default: 512 on a GPU, 256 on a CPU."
    )
    max_num_batched_tokens: Count | None = option(
        None,
        "Cache and batching",
        "Most tokens in a step. Default: 2048 on a CPU, and on a GPU 8192, "
        "where a server's step also admits no further request once it would last 40 ms. "
        "LLM and generate take 16384 for 4-bit experts.",
        parse=parse_size,
    )
    long_prefill_token_threshold: _Index = option(
        0, "Cache and batching", "Most tokens of one prompt in a step. 0 is no limit.", parse=parse_size
    )
    long_prefill_token_threshold_adaptive: bool = option(
        False,
        "Cache and batching",
        "Raise that limit to an even share of a step, among the running and the waiting requests.",
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs",
        "Cache and batching",
        "With `priority`, a request with a lower `priority` goes first, and preempts others for a row or for blocks.",
    )

    speculative_config: dict[str, Any] | None = option(
        None,
        "Speculative decoding",
        "JSON with a `method` (mtp, eagle3, draft_model or ngram), the drafter's `model` and `revision`, "
        "`num_speculative_tokens`, and for ngram `prompt_lookup_min` and `prompt_lookup_max`.",
        "-sc",
        parse=msgspec.json.decode,
    )
    spec_method: str | None = option(None, "Speculative decoding", "The same as --speculative-config.method.")
    spec_model: str | None = option(None, "Speculative decoding", "The same as --speculative-config.model.")
    spec_tokens: Count | None = option(
        None, "Speculative decoding", "The same as --speculative-config.num_speculative_tokens: the longest draft."
    )

    enable_lora: bool = option(False, "LoRA", "Let requests name an adapter.")
    lora_modules: tuple[str | dict[str, Any], ...] = option(
        (), "LoRA", "Adapters to serve, each as NAME=PATH or as JSON with `name` and `path`.", parse=lambda word: [word]
    )
    max_loras: Count = option(1, "LoRA", "Slots on a GPU, which is the most adapters in one step.")
    max_lora_rank: _LoraRank = option(16, "LoRA", "Highest rank of an adapter.")
    max_expert_lora_rank: _LoraRank | None = option(
        None, "LoRA", "Highest rank of an adapter on routed experts. Default: --max-lora-rank."
    )
    max_cpu_loras: Count | None = option(
        None, "LoRA", "Adapters that a replica keeps in host memory. Default: four for each slot."
    )
    lora_target_modules: tuple[str, ...] = option(
        (), "LoRA", "The only modules that get slots, as `q_proj v_proj`. Default: all.", parse=parse_words
    )

    logprobs_mode: Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"] = option(
        "raw_logprobs",
        "Reinforcement learning",
        "What a sampled token's `logprobs` hold. `processed` is after biases, penalties, temperature, top-k and top-p.",
    )
    enable_return_routed_experts: bool = option(
        False, "Reinforcement learning", "Give each choice `routed_experts`: the experts of each token in each layer."
    )
    enable_sleep_mode: bool = option(
        False, "Reinforcement learning", "Let `sleep` free the memory of the weights and the KV cache."
    )
    weight_transfer_config: WeightTransferConfig | None = option(
        None,
        "Reinforcement learning",
        '`{"backend": "nccl"}` lets a trainer broadcast new weights. Its routes need $VLLM_SERVER_DEV_MODE=1.',
        parse=msgspec.json.decode,
    )

    attention_backend: str | None = option(
        None,
        "Execution",
        "auto, TORCH, TRITON, FLASH_ATTN, FLASHINFER, a plugin's name or module:Class. "
        "Default: $VLLM_ATTENTION_BACKEND, or else auto.",
    )
    deterministic: bool = option(
        False,
        "Execution",
        "Give a request the same tokens and log-probabilities, bit for bit, in any batch and at TP 1, 2, 4 or 8. "
        "$VLLM_BATCH_INVARIANT=1 also sets it.",
    )
    enforce_eager: bool = option(False, "Execution", "Use no CUDA graphs.")
    disable_custom_all_reduce: bool = option(
        False, "Execution", "Send every collective through NCCL, and none through peer memory."
    )
    disable_cascade_attn: bool = option(
        False, "Execution", "Have each request read a prefix that it shares with others by itself."
    )
    startup_timeout: Seconds = option(600.0, "Execution", "Seconds that start-up may go without progress.")
    stall_timeout: Seconds = option(
        300.0, "Execution", "Seconds that a replica may owe a step, or the answer to a ping, before it is restarted."
    )
    max_restarts: Annotated[int, Meta(ge=0)] = option(
        5,
        "Execution",
        "Restarts of a replica that may fail in a row before it is reported down and retried slowly. "
        "The engine ends when all are down. 0 restarts none.",
    )
    recovery_timeout: Seconds = option(
        600.0, "Execution", "Seconds that each request may wait while no replica is ready."
    )

    language_model_only: bool = option(False, "Images", "Serve only text, and load no vision tower.")
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None,
        "Images",
        'JSON such as {"image": 4}: the most images in a request, by default 999. Video and audio take only 0.',
        parse=msgspec.json.decode,
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, "Images", "JSON that changes how images are resized, such as `max_pixels`.", parse=msgspec.json.decode
    )
    trust_request_mm_kwargs: bool = option(False, "Images", "Let HTTP requests bring their own mm_processor_kwargs.")
    mm_processor_cache_gb: Annotated[float, Meta(ge=0, le=2**20)] = option(
        1.0, "Images", "GiB of resized images that each API process keeps."
    )
    allowed_local_media_path: str | None = option(None, "Images", "The folder from which file: URLs may be read.")
    allowed_media_domains: tuple[str, ...] = option(
        (),
        "Images",
        "The only hosts from which images are fetched. Default: any with a public address.",
        parse=parse_words,
    )

    @classmethod
    def problems(cls, values: Mapping[str, Any]) -> list[str]:
        problems = super().problems(values)
        valid, _ = cls.read(values)
        if valid.get("max_model_len") == 0:
            problems.append("--max-model-len cannot be 0. Give a number of tokens, or auto.")
        return problems

    @property
    def runs_ranks_as_threads(self) -> bool:
        return self.distributed_executor_backend in ("inline", "uni")

    @property
    def replica_size(self) -> int:
        """The number of ranks in one replica."""
        return self.pipeline_parallel_size * self.tensor_parallel_size

    @property
    def ep_size(self) -> int:
        """The number of ranks that one layer's experts are dealt over. It is 1 without expert parallelism."""
        if not self.enable_expert_parallel:
            return 1
        return self.expert_parallel_size or self.tensor_parallel_size * self.data_parallel_size

    @property
    def ranks(self) -> int:
        """The number of ranks in all replicas, on all hosts."""
        return self.data_parallel_size * self.replica_size
