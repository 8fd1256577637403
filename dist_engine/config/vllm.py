"""The flags of vLLM 0.35, and some earlier ones, that are no setting here. Each is ignored, refused or renamed."""

from typing import Literal, NamedTuple, cast

# How many words follow a flag: none, one, one or more, and one at most.
Arity = Literal["switch", "one", "many", "optional"]


class ForeignFlag(NamedTuple):
    """What happens to one of vLLM's flags."""

    arity: Arity
    ignored: bool  # accepted whatever its value, since no result depends on it
    text: str  # why it changes nothing, or else the nearest thing that works
    unless: tuple[str, ...] = ()  # the values of a refused flag that describe what happens here anyway


FOREIGN: dict[str, ForeignFlag] = {}


def _ignore(why: str, **names_by_arity: str) -> None:
    """Accept these flags, with a note. Each keyword is an `Arity`, and its value lists the flags that have it."""
    _add(names_by_arity, ignored=True, text=why, unless=())


def _refuse(hint: str, unless: tuple[str, ...] = (), **names_by_arity: str) -> None:
    """Refuse these flags, except for the values in `unless`, an empty value, and a switch that is off."""
    _add(names_by_arity, ignored=False, text=hint, unless=unless)


def _add(names_by_arity: dict[str, str], ignored: bool, text: str, unless: tuple[str, ...]) -> None:
    for arity, names in names_by_arity.items():
        for name in names.split():
            FOREIGN[name.replace("-", "_")] = ForeignFlag(cast(Arity, arity), ignored, text, unless)


# Another name for a setting of ours.
ALIASES = {
    "dcp_kv_cache_interleave_size": "cp_kv_cache_interleave_size",
    "device_memory_utilization": "gpu_memory_utilization",
    "max_num_queued_reqs": "max_queued_requests",
    "data_parallel_backend": "distributed_executor_backend",
}
# Ignored switches that are refused when they are turned off, since that asks for something to be withheld.
CANNOT_BE_OFF = {
    "enable_prompt_tokens_details": "Usage always has cached_tokens. To keep clients from probing each other's "
    "prompts, give each its own --api-key or cache_salt.",
}
# JSON flags, and the setting or ignored flag that each of their keys stands for. Other keys are refused.
NESTED = {
    "attention_config": {"backend": "attention_backend"},
    "structured_outputs_config": {"backend": "guided_decoding_backend", "reasoning_parser": "reasoning_parser"},
}
# The short forms of these flags.
SHORT = {
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm",
    "data_parallel_rank": "-dpn",
    "diffusion_config": "-dc",
    "optimization_level": "-O",
    "prefill_context_parallel_size": "-pcp",
    "speculative_config": "-sc",
}

# Models and loading
_refuse("Use --revision, which also pins a tokenizer's own code.", one="code-revision")
_ignore("none of the supported formats is deprecated", switch="allow-deprecated-quantization")
_ignore("loading always shows its progress", switch="use-tqdm-on-load")
_ignore(
    "each rank loads only its own slices, of only the files that the checkpoint's index names",
    switch="enable-ep-weight-filter shuffle-safetensors-files",
    one="""max-parallel-loading-workers safetensors-load-strategy safetensors-prefetch-num-threads
        safetensors-prefetch-block-size pt-load-map-location""",
    many="ignore-patterns",
)
_refuse("Drop it: the one loader takes no options.", one="model-loader-extra-config")
_refuse("Drop it, and use a checkpoint that has a config.json.", unless=("auto", "hf"), one="config-format")
_refuse("Change the keys of the model's own config.json with --hf-overrides.", one="hf-config-path")
_refuse("""Use --hf-overrides '{"rope_scaling": ...}'.""", one="rope-scaling")
_refuse("""Use --hf-overrides '{"rope_theta": ...}'.""", one="rope-theta")
_refuse("Set HF_TOKEN. A token saved by `hf auth login` is used with no flag.", optional="hf-token")
_refuse("Use --revision, or give --tokenizer a folder.", one="tokenizer-revision")
_refuse("Use a quantized checkpoint, or --quantization fp8.", one="quantization-config")
_refuse("Only the built-in architectures run.", unless=("auto", "vllm"), one="model-impl")
_refuse("Only the built-in architectures run.", one="model-class-overrides engram-config diffusion-config")
_refuse("Only text generation is supported.", unless=("auto", "generate"), one="runner task")
_refuse("Only text generation is supported.", unless=("auto", "none"), one="convert")
_refuse("Only text generation is supported.", one="pooler-config io-processor-plugin")
_ignore("there are no pooling models", switch="enable-flash-late-interaction")
_refuse(
    "Merge the adapter into the model, and serve that.",
    switch="enable-tower-connector-lora enable-moe-shared-loras",
    one="default-mm-loras max-lora-cls-labels",
)
_refuse("Drop it: adapters have the model's --dtype.", unless=("auto",), one="lora-dtype")
_ignore(
    "one set of LoRA kernels serves every module, layout and mix of adapters",
    switch="fully-sharded-loras enable-lora-embedding-modules specialize-active-lora enable-mixed-moe-lora-format",
    one="lora-split-k-reduction",
)
_ignore(
    "recurrent states are float32, with one set of kernels and one way to take snapshots",
    switch="enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint use-replayssm",
    one="""mamba-backend mamba-ssu-algorithm mamba-prefill-backend mamba-cache-philox-rounds mamba-cache-dtype
        mamba-ssm-cache-dtype mamba-block-size replayssm-buffer-len gdn-prefill-backend kda-prefill-backend
        kda-decode-backend mamba-cache-mode""",
)
_ignore(
    "it is for architectures that do not run here",
    switch="enable-hc-sp kv-sharing-fast-prefill swa-bounded-replay cohere-is-reasoning-model",
    one="sparse-indexer-topk-backend cohere-format",
)

# Images, audio and video
_refuse(
    "Only text and images are supported, and a server encodes its own images.",
    switch="enable-mm-embeds mm-encoder-only",
    one="""media-io-kwargs video-pruning-rate mm-tensor-refs-config mm-encoder-fp8-scale-save-path ec-events-config
        ec-transfer-config ec-manager-config""",
)
_ignore(
    "this engine moves, encodes and caches images in its own way",
    switch="""skip-mm-profiling interleave-mm-strings mm-device-do-normalize disable-chunked-mm-input
        enable-shm-tensor-arena""",
    one="""mm-processor-cache-type mm-processor-device mm-hasher-algorithm mm-shm-cache-max-object-size-mb
        mm-shm-cache-buffer-name mm-encoder-tp-mode mm-encoder-attn-backend mm-encoder-attn-dtype
        mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin video-pruning-method mm-tensor-ipc
        mm-ipc-gpu-memory-gb encoder-cache-size""",
)

# Parallelism
_ignore("the scheduler spreads the work over the stages by itself", one="pp-microbatch-min-tokens")
_refuse(
    "Drop it. --decode-context-parallel-size splits a long context's KV cache.",
    unless=("1",),
    one="prefill-context-parallel-size",
)
_refuse("Name the head with --master-addr and --master-port.", one="headless-client-handshake-address")
_refuse(
    "The head balances all replicas. Give the other hosts --headless and --data-parallel-start-rank, "
    "or run separate servers behind your balancer.",
    switch="data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb",
    one="""data-parallel-rank data-parallel-supervisor-port dp-supervisor-probe-interval-s
        dp-supervisor-probe-timeout-s dp-supervisor-probe-failure-threshold""",
)
_ignore(
    "--startup-timeout and --stall-timeout bound the waits",
    one="""distributed-timeout-seconds cpu-distributed-timeout-seconds
        data-parallel-coordinator-startup-timeout-seconds""",
)
_ignore("failover and restarts are always on", switch="enable-fault-tolerance")
_refuse("Use --max-restarts, --stall-timeout and --recovery-timeout.", one="fault-tolerance-config watchdog-config")
_ignore(
    "the engine chooses how each collective runs",
    switch="disable-nccl-for-dp-synchronization dcp-q-replicate enable-batch-sharded-sampling",
    one="dcp-comm-backend dp-sync-interval",
)
_ignore("start-up proves the engine's own exchanges of tokens, and logs which of them serves", one="all2all-backend")
_ignore("experts start spread evenly over the ranks, and --enable-eplb moves them", one="expert-placement-strategy")
_ignore(
    "a step is never split into microbatches",
    switch="enable-dbo",
    one="ubatch-size dbo-decode-token-threshold dbo-prefill-token-threshold dbo-schedule",
)
_refuse("Drop it, or start the whole server under numactl.", switch="numa-bind", many="numa-bind-nodes numa-bind-cpus")
_refuse(
    "Drop it: only the attention backend can be a plugin.",
    unless=("auto",),
    one="worker-cls worker-extension-cls scheduler-cls additional-config",
)

# Memory and the KV cache
_ignore("a preempted request is recomputed, never swapped", one="swap-space")
_ignore(
    "the engine allocates and manages its KV cache in one way",
    switch="use-v2-block-manager disable-hybrid-kv-cache-manager enable-extensible-kv-cache enable-cumem-allocator",
)
_ignore(
    "the prefix cache always matches whole blocks, by SHA-256",
    one="prefix-caching-hash-algo prefix-cache-retention-interval prefix-match-unit",
)
_refuse("Drop it: an FP8 cache uses the checkpoint's scales, or else 1.", switch="calculate-kv-scales")
_refuse("--kv-cache-dtype holds for every layer. Drop one of the two.", many="kv-cache-dtype-skip-layers")
_refuse("Use more GPUs with --tensor-parallel-size.", unless=("0", "0.0"), one="cpu-offload-gb offload-group-size")
_ignore(
    "no weights are offloaded",
    one="offload-backend offload-num-in-group offload-prefetch-step",
    many="cpu-offload-params offload-params",
)
_ignore("the engine's own store serves", one="kv-offloading-backend")
_ignore(
    "loads are bounded by the cache's room, and hold up no step",
    one="max-num-inflight-kv-loads max-async-kv-loads-per-step",
)
_refuse(
    "Drop it: each replica runs both prefill and decode, and routing follows the prefix cache.",
    switch="tokens-only enable-scale-out",
)
_refuse(
    "Drop it: --enable-sleep-mode alone frees the weights and the cache, and keeps the rest.",
    switch="sleep-mode-offload-cudagraph enable-nccl-comm-suspend checkpoint-prepare-on-startup",
    one="sleep-mode-backend",
    many="sleep-preserve-parameter-names",
)

# Scheduling
_ignore("steps always overlap, two at a time", switch="async-scheduling", one="async-scheduling-depth")
_ignore("prefill is always chunked; --max-num-batched-tokens sets the size", switch="enable-chunked-prefill")
_ignore(
    "a request is admitted once its prompt fits, and cached prefixes go first when the cache is short",
    switch="scheduler-reserve-full-isl",
    one="watermark prefill-schedule-interval cache-aware-admission-window cache-aware-admission-threshold",
)
_refuse("Use --max-num-batched-tokens.", one="max-num-scheduled-tokens")
_refuse("Use --max-num-seqs.", one="max-num-active-seqs")
_refuse("Limit the queue in requests, with --max-queued-requests.", one="max-num-queued-tokens")
_refuse("Drop it: steps always overlap.", unless=("1",), one="num-scheduler-steps")
_refuse("Drop it: tokens are joined only for a reader that lags.", unless=("1",), one="stream-interval")

# Kernels and graphs
_ignore(
    "nothing is compiled with torch.compile; --enforce-eager turns CUDA graphs off",
    one="compilation-config optimization-level performance-mode",
)
_ignore(
    "graph sizes follow from --max-num-seqs, and graphs serve every length",
    one="max-cudagraph-capture-size max-seq-len-to-capture",
    many="cudagraph-capture-sizes",
)
_ignore(
    "the engine picks its own kernels, but for --attention-backend",
    switch="enable-flashinfer-autotune monokernel jit-monitor-verbose",
    one="kernel-config ir-op-priority moe-backend linear-backend jit-monitor-mode",
)

# Sampling and outputs
_ignore("structured output runs on llguidance", one="guided-decoding-backend")
_refuse(
    "Use logit_bias, allowed_token_ids or structured_outputs in the request.",
    many="logits-processors masked-token-ids",
)
_refuse("Drop it: the sampler has one kind of noise.", switch="use-fp64-gumbel", one="watermark-config")
_refuse("To score given tokens, send them as the prompt, with prompt_logprobs.", switch="enable-trace-replay")
_refuse(
    "A reply holds only text, token ids, log-probabilities and routed experts.",
    switch="return-sampling-mask",
    one="aux-output-config",
)
_refuse("Send text or token ids.", switch="enable-prompt-embeds")

# Chat and the API
_ignore("that is always on", switch="enable-prompt-tokens-details enable-request-id-headers")
_ignore("the engine fits content parts to the template", one="chat-template-content-format")
_refuse("Set the template with --chat-template.", switch="trust-request-chat-template")
_refuse("Use a built-in --tool-call-parser, if one reads the model's format.", one="tool-parser-plugin")
_refuse(
    "Use a built-in --reasoning-parser, if one reads the model's format.",
    one="reasoning-parser-plugin reasoning-config",
)
_refuse("Force a call with tool_choice in the request.", unless=("auto",), one="tool-strict-level")
_refuse("Run the tools in the client.", one="tool-server")
_refuse("Send a reasoning_effort that the template knows.", one="reasoning-effort-map")
_refuse(
    "Drop it: disabled thinking turns thinking off where the template can.",
    unless=("auto",),
    one="anthropic-disabled-thinking-effort",
)
_refuse("Set return_tokens_as_token_ids in the request.", switch="return-tokens-as-token-ids")
_refuse("Set stream_options.include_usage in the request.", switch="enable-force-include-usage")
_refuse("Drop it: system_fingerprint is always null.", unless=("none",), one="fingerprint-mode fingerprint-value")
_refuse("Read the tokenizer's files, or use /tokenize.", switch="enable-tokenizer-info-endpoint")
_refuse("Drop it: the limits on a request are fixed.", one="max-tokenize-tokens")

# HTTP
_PROXY = "Put a proxy in front of the server for that."
_ignore(
    "--api-server-count sets how many processes serve the API, and each has its own helpers",
    switch="disable-frontend-multiprocessing",
    one="renderer-num-workers",
)
_ignore("HTTP is not parsed by h11", one="h11-max-incomplete-event-size h11-max-header-count")
_refuse(
    _PROXY,
    switch="allow-credentials enable-ssl-refresh disable-fastapi-docs",
    one="middleware uds ssl-ca-certs ssl-ciphers",
)
_refuse(_PROXY, unless=("0",), one="ssl-cert-reqs")
_refuse(_PROXY, unless=('["*"]',), one="allowed-methods allowed-headers")
_refuse("Raise the idle timeout of the proxy or client.", unless=("0",), one="sse-keep-alive-interval")
_refuse("Read the API's schema at /openapi.json.", switch="enable-offline-docs")
_refuse("Use the HTTP API.", switch="grpc", one="grpc-port")

# Logs and metrics
_ignore("prompts are logged only with --enable-log-requests", switch="disable-log-requests")
_ignore("outputs are never logged", switch="enable-log-deltas")
_ignore("one log line covers all replicas", switch="aggregate-engine-logging")
_ignore("no metric is hidden", one="show-hidden-metrics-for-version")
_refuse(
    "Drop it. --uvicorn-log-level, --disable-log-stats and --enable-log-requests change what is logged.",
    unless=("info",),
    switch="enable-log-outputs log-error-stack enable-logging-iteration-details",
    one="log-level",
)
_refuse(
    "Drop it: what is measured is in /metrics and /status.",
    switch="kv-cache-metrics cudagraph-metrics enable-mfu-metrics enable-per-request-metrics",
    one="kv-cache-metrics-sample custom-histogram-buckets",
)
_refuse("Drop it: the spans of --otlp-traces-endpoint have a request's phases.", many="collect-detailed-traces")
_ignore("/load is always on", switch="enable-server-load-tracking")
_refuse("Drop it: /metrics counts drafts for each replica.", unless=("none",), one="per-request-spec-decode-metrics")
_refuse(
    "Drop it, or start the whole server under a profiler.",
    switch="ray-workers-use-nsight enable-layerwise-nvtx-tracing",
    one="profiler-config",
)
_refuse("Drop it: unknown VLLM_* variables are ignored.", switch="fail-on-environ-validation")
