"""vLLM's settings that are not ours: those with another name here, those that change nothing, and those we lack."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from dist_engine.config.options import flag
from dist_engine.errors import Refusal

_ALWAYS = "that is always on"
_OWN_GRAPHS = "nothing is compiled with torch.compile; --enforce-eager turns CUDA graphs off"
_ONE_FRONT = "one process serves the API"
_USE_RAY = "For replicas on several hosts, use --data-parallel-size with --distributed-executor-backend ray."
_ON_RAY = "To span hosts, use --distributed-executor-backend ray."
_MERGE = "Merge the adapter into the model, and serve that."
_TEXT = "Only text models are supported."
_PROXY = "Put a proxy in front of the server for that."

# Switches that change nothing, and why.
IDLE_SWITCHES = {
    "async_scheduling": "steps always overlap",
    "enable_chunked_prefill": "prefill is always chunked; --max-num-batched-tokens sets the size",
    "disable_log_requests": "prompts are logged only with --enable-log-requests",
    "disable_custom_all_reduce": "collectives always go through NCCL",
    "disable_cascade_attn": "there is no cascade attention",
    "disable_frontend_multiprocessing": _ONE_FRONT,
    "enable_prompt_tokens_details": _ALWAYS,
    "use_tqdm_on_load": "loading always shows its progress",
    "use_v2_block_manager": "there is one block manager",
    "language_model_only": "only text models are supported",
}
# Flags with a value that changes nothing, and why.
IDLE_FLAGS = {
    "swap_space": "a preempted request is recomputed, never swapped",
    "compilation_config": _OWN_GRAPHS,
    "optimization_level": _OWN_GRAPHS,
    "cudagraph_capture_sizes": "graph sizes follow from --max-num-seqs",
    "max_cudagraph_capture_size": "graph sizes follow from --max-num-seqs",
    "max_seq_len_to_capture": "graphs serve every length",
    "guided_decoding_backend": "structured output runs on llguidance",
    "api_server_count": _ONE_FRONT,
    "max_parallel_loading_workers": "each rank reads only its own slices",
    "safetensors_load_strategy": "each rank reads only its own slices",
    "prefix_caching_hash_algo": "blocks are always named by SHA-256",
    "all2all_backend": "experts always exchange tokens through NCCL",
    "chat_template_content_format": "content parts always reach the template as one text",
    "max_log_len": "a logged prompt is cut at 1,000 characters",
}
# Flags of which only some values describe what happens here: those values, and what to do about the others.
LIMITED = {
    "pipeline_parallel_size": (("1",), "Multiply --tensor-parallel-size by it: any size works, and across hosts too."),
    "prefill_context_parallel_size": (("1",), "Use --decode-context-parallel-size."),
    "nnodes": (("1",), _ON_RAY),
    "node_rank": (("0",), _ON_RAY),
    "config_format": (("auto", "hf"), "Use a checkpoint that has a config.json."),
    "model_impl": (("auto", "vllm"), "Only the built-in architectures run."),
    "runner": (("auto", "generate"), "Only text generation is supported."),
    "task": (("auto", "generate"), "Only text generation is supported."),
    "convert": (("auto", "none"), "Only text generation is supported."),
    "scheduling_policy": (("fcfs",), "Requests run in the order of their arrival."),
    "logprobs_mode": (("raw_logprobs",), "Log-probabilities are those before temperature and penalties."),
    "cpu_offload_gb": (("0", "0.0"), "Use more GPUs with --tensor-parallel-size."),
    "num_scheduler_steps": (("1",), "Drop it: steps always overlap."),
    "stream_interval": (("1",), "Drop it: tokens are joined only for a reader that lags."),
}
# What we lack, and the nearest thing that works.
LACKING = {
    **dict.fromkeys(("enable_lora", "lora_modules", "max_loras", "max_lora_rank", "max_cpu_loras"), _MERGE),
    **dict.fromkeys(("limit_mm_per_prompt", "mm_processor_kwargs", "allowed_local_media_path"), _TEXT),
    **dict.fromkeys(("master_addr", "master_port", "headless"), _ON_RAY),
    **{f"data_parallel_{name}": _USE_RAY for name in ("size_local", "rank", "start_rank", "address", "rpc_port")},
    **{f"data_parallel_{name}_lb": _USE_RAY for name in ("hybrid", "external")},
    **dict.fromkeys(("middleware", "uds", "ssl_ca_certs", "ssl_cert_reqs", "otlp_traces_endpoint"), _PROXY),
    "speculative_config": "Drop it: the output has the same distribution without speculation.",
    "kv_transfer_config": "Drop it: each replica runs both prefill and decode, and routing follows the prefix cache.",
    "kv_events_config": "Drop it: the built-in routing between replicas follows the prefix cache.",
    "enable_eplb": "Drop it: --enable-expert-parallel deals the experts evenly, and does not move them.",
    "enable_dbo": "Drop it: --enable-expert-parallel works without it.",
    "calculate_kv_scales": "Drop it: an FP8 cache uses the checkpoint's scales, or else 1.",
    "enable_sleep_mode": "Close the engine to free its memory.",
    "enable_prompt_embeds": "Send text or token ids.",
    "logits_processors": "Use logit_bias, allowed_token_ids or structured_outputs in the request.",
    "tool_parser_plugin": "Use a built-in --tool-call-parser, if one reads the model's format.",
    "trust_request_chat_template": "Set the template with --chat-template.",
    "rope_scaling": """Use --hf-overrides '{"rope_scaling": ...}'.""",
    "rope_theta": """Use --hf-overrides '{"rope_theta": ...}'.""",
    "hf_token": "Set HF_TOKEN.",
    "tokenizer_revision": "Use --revision, or give --tokenizer a folder.",
}
RENAMED = ("attention_config", "data_parallel_backend", "structured_outputs_config")
SHORT = {"pipeline_parallel_size": "-pp", "compilation_config": "-cc", "optimization_level": "-O"}
SHORT |= {"data_parallel_size_local": "-dpl", "data_parallel_backend": "-dpb"}


def translate(values: Mapping[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """Our settings for these. `note` gets a line for each one that changes nothing. All that we lack is refused."""
    ours: dict[str, Any] = {}
    problems = []
    for name, value in values.items():
        if name in LACKING:
            problems += [f"{flag(name)} is not supported. {LACKING[name]}"] * (value not in (None, False))
        elif name in LIMITED and value is not None and str(value).lower() not in LIMITED[name][0]:
            problems.append(f"{flag(name)} {value} is not supported. {LIMITED[name][1]}")
        elif name in LIMITED or name in IDLE_SWITCHES or name in IDLE_FLAGS:
            why = IDLE_SWITCHES.get(name) or IDLE_FLAGS.get(name) or "it is what the engine does anyway"
            note(f"{flag(name)} changes nothing here: {why}")
        elif name in RENAMED:
            ours |= _renamed(name, value, note) if value is not None else {}
        else:
            ours.setdefault(name, value)
    if problems:
        raise Refusal("\n".join(problems))
    return ours


def _renamed(name: str, value: Any, note: Callable[[str], None]) -> dict[str, Any]:
    if name == "data_parallel_backend":
        return {} if value == "mp" else {"distributed_executor_backend": value}
    with suppress(msgspec.DecodeError):
        value = msgspec.json.decode(value) if isinstance(value, str) else value
    known = {"backend"} if name == "attention_config" else {"backend", "reasoning_parser"}
    if not isinstance(value, Mapping) or value.keys() - known:
        raise Refusal(f"{flag(name)} {value} is not supported.", f"It can set only: {', '.join(sorted(known))}.")
    if name == "attention_config":
        return {"attention_backend": value["backend"]} if value else {}
    if "backend" in value:
        note(f"{flag(name)}.backend changes nothing here: {IDLE_FLAGS['guided_decoding_backend']}")
    return {key: value[key] for key in value.keys() - {"backend"}}
