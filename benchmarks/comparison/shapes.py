"""The model shapes of the published figures, and the settings with which each row was measured."""

from dataclasses import dataclass, field, replace
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    """A published model's sizes. `config` holds only what differs from transformers' defaults for `model_type`."""

    architecture: str
    model_type: str
    config: Json
    quantization: Json | None = None  # config.json's `quantization_config`
    mtp_head: bool = False
    unquantized: str = "in_proj_[ab]"  # under FP8, a pattern for the projections that keep 16 bits


@dataclass(frozen=True)
class Row:
    """A row of the published tables: a shape, its workloads, and the settings that are not the engines' defaults."""

    shape: Shape
    workloads: tuple[str, ...] = ("single", "batch32", "mixed", "prefill", "long")
    options: Json = field(default_factory=dict)
    vllm_options: Json = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


def _rope(theta: float) -> Json:
    return {"rope_type": "default", "rope_theta": theta}


def _deepseek_yarn(mscale: float) -> Json:
    return {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": mscale,
        "mscale_all_dim": mscale,
    }


_INT4: Json = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128},
        }
    },
}
_MXFP4: Json = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.embed_tokens",
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "lm_head",
    ],
}
_BLOCK_FP8: Json = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MODELOPT_FP8: Json = {"quant_method": "modelopt", "quant_algo": "FP8"}

_QWEN: Json = {"rope_parameters": _rope(1e6), "bos_token_id": 151643, "eos_token_id": 151645}
_QWEN3_5_TEXT: Json = {
    "max_position_embeddings": 262144,
    "rope_parameters": _rope(1e7)
    | {"partial_rotary_factor": 0.25, "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    "mamba_ssm_dtype": "float32",
    "eos_token_id": 248044,
}

QWEN2_5_7B = Shape(
    "Qwen2ForCausalLM",
    "qwen2",
    {
        **_QWEN,
        "num_hidden_layers": 28,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
    },
)
QWEN3_0_6B = Shape(
    "Qwen3ForCausalLM",
    "qwen3",
    {
        **_QWEN,
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
    },
)
# Qwen3-30B-A3B with 12 of its 48 layers.
QWEN3_MOE = Shape(
    "Qwen3MoeForCausalLM",
    "qwen3_moe",
    {**_QWEN, "num_hidden_layers": 12, "head_dim": 128, "norm_topk_prob": True, "max_position_embeddings": 40960},
)
QWEN3_5_9B = Shape(
    "Qwen3_5ForConditionalGeneration",
    "qwen3_5",
    {
        "text_config": {**_QWEN3_5_TEXT, "mtp_num_hidden_layers": 1},
        "vision_config": {"out_hidden_size": 4096, "deepstack_visual_indexes": []},
    },
    mtp_head=True,
)
# Qwen3.5-35B-A3B-FP8 with 16 of its 40 layers.
QWEN3_5_MOE_FP8 = Shape(
    "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe",
    {
        "text_config": {**_QWEN3_5_TEXT, "num_hidden_layers": 16},
        "vision_config": {"out_hidden_size": 2048, "deepstack_visual_indexes": []},
    },
    quantization=_BLOCK_FP8,
)
GPT_OSS_20B = Shape(
    "GptOssForCausalLM",
    "gpt_oss",
    {
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "swiglu_limit": 7.0,
        "eos_token_id": 200002,
        "pad_token_id": 199999,
    },
    quantization=_MXFP4,
)
# The text model of Gemma 4 26B-A4B, with 12 of its 30 layers.
GEMMA4_MOE = Shape(
    "Gemma4ForCausalLM",
    "gemma4_text",
    {
        "num_hidden_layers": 12,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262144,
    },
)
# DeepSeek-V2-Lite with 14 of its 27 layers.
DEEPSEEK_V2_LITE = Shape(
    "DeepseekV2ForCausalLM",
    "deepseek_v2",
    {
        "num_hidden_layers": 14,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "max_position_embeddings": 163840,
        "rope_parameters": _deepseek_yarn(0.707),
        "bos_token_id": 100000,
        "eos_token_id": 100001,
    },
)
# What one GPU computes of DeepSeek-V3 at TP 8, in 10 layers and with no communication.
DEEPSEEK_V3_RANK = Shape(
    "DeepseekV3ForCausalLM",
    "deepseek_v3",
    {
        "num_hidden_layers": 10,
        "intermediate_size": 2304,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 256,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "num_nextn_predict_layers": 0,
        "vocab_size": 40064,
        "max_position_embeddings": 163840,
        "rope_parameters": _deepseek_yarn(1.0),
    },
    quantization=_BLOCK_FP8,
)
# The same of Llama 70B, in 20 layers.
LLAMA_70B_RANK = Shape(
    "LlamaForCausalLM",
    "llama",
    {
        "num_hidden_layers": 20,
        "hidden_size": 8192,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "vocab_size": 40064,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_parameters": _rope(5e5),
        "bos_token_id": 0,
        "eos_token_id": 1,
    },
)
# Nemotron 3 Nano, which runs on one GPU, with 13 of its 52 layers.
NEMOTRON_NANO = Shape(
    "NemotronHForCausalLM",
    "nemotron_h",
    {
        "hybrid_override_pattern": "MEMEM*EMEMEM*",
        "hidden_size": 2688,
        "intermediate_size": 1856,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 262144,
    },
)
# What one GPU computes of Nemotron 3 Super FP8 at TP 4, in 17 of its 88 layers and with no communication.
NEMOTRON_SUPER_RANK = Shape(
    "NemotronHForCausalLM",
    "nemotron_h",
    {
        "hybrid_override_pattern": "MEMEMEM*EMEMEMEM*",
        "intermediate_size": 672,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "mamba_num_heads": 32,
        "n_groups": 2,
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_latent_size": 1024,
        "moe_intermediate_size": 672,
        "moe_shared_expert_intermediate_size": 1344,
        "routed_scaling_factor": 5.0,
        "vocab_size": 40064,
        "max_position_embeddings": 262144,
    },
    quantization=_MODELOPT_FP8,
    unquantized=r"mixer\.[qkvo]_proj|latent_proj",
)
# The same of GLM-5.3-Flash at TP 4, in 8 of its 45 layers. Every fourth has sparse attention, and the others KDA.
GLM5_FLASH_RANK = Shape(
    "Glm5NextForConditionalGeneration",
    "glm5_next",
    {
        "text_config": {
            "num_hidden_layers": 8,
            "mlp_layer_types": ["dense"] + ["sparse"] * 7,
            "intermediate_size": 3072,
            "moe_intermediate_size": 512,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "linear_num_heads": 16,
            "index_kpool": 4,
            "vocab_size": 40064,
            "pad_token_id": None,
            "eos_token_id": 1,
        },
        "vision_config": {"depth": 1, "out_hidden_size": 4096},
    },
    quantization=_BLOCK_FP8,
    unquantized=r"layers\.[012456]\.self_attn|indexer|kv_b_proj|visual",
)
# The same of DeepSeek-V4-Flash at TP 4, in 8 of its 43 layers: two with only a window, and three of each pooling.
DEEPSEEK_V4_FLASH_RANK = Shape(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    {
        "num_hidden_layers": 8,
        "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128],
        "num_hash_layers": 3,
        "num_attention_heads": 16,
        "o_groups": 2,
        "moe_intermediate_size": 512,
        "vocab_size": 40064,
        "qk_rope_head_dim": 64,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
        | {"beta_fast": 32, "beta_slow": 1},
        "topk_method": "noaux_tc",
        "expert_dtype": "fp4",
    },
    quantization=_BLOCK_FP8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"},
)
# The same of Qwen3.8-Flash-Next at TP 4, in 12 of its 48 layers. Every fourth has sparse attention.
QWEN3_8_FLASH_RANK = Shape(
    "Qwen4ExpForConditionalGeneration",
    "qwen4_exp",
    {
        "text_config": {
            **_QWEN3_5_TEXT,
            "num_hidden_layers": 12,
            "hidden_size": 2560,
            "num_attention_heads": 6,
            "num_key_value_heads": 1,
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 12,
            "output_gate_type": "sigmoid",
            "moe_intermediate_size": 160,
            "shared_expert_intermediate_size": 160,
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
            "ple_layer_ids": [2],
            "ngram_vocab_size_base": 500_000,  # a 40th of the published table, and still larger than any cache
            "split_ngram_parts": 128,
            "vocab_size": 62080,
            "eos_token_id": 1,
        },
        "vision_config": {"depth": 1, "out_hidden_size": 2560},
    },
)

_WITH_CONVERSATIONS = (*Row.workloads, "deep", "fanout", "agents")
_SHORT_CONTEXTS = ("single", "batch32", "mixed", "prefill")
# dist-engine loads no vision tower either.
_VLLM_QWEN3_5: Json = {"language_model_only": True, "gdn_prefill_backend": "triton"}

# Offline, the requests of a call take as many adapters as there are slots, in turn.
_LORA = {"enable_lora": True, "max_loras": 8, "max_lora_rank": 16}
ROWS = {
    "qwen2.5-7b": Row(QWEN2_5_7B, _WITH_CONVERSATIONS),
    "qwen2.5-7b.deterministic": Row(QWEN2_5_7B, _SHORT_CONTEXTS, environment={"VLLM_BATCH_INVARIANT": "1"}),
    "qwen2.5-7b.fp8": Row(QWEN2_5_7B, _SHORT_CONTEXTS, options={"quantization": "fp8"}),
    "qwen2.5-7b.lora": Row(QWEN2_5_7B, _SHORT_CONTEXTS, options=_LORA),
    "qwen2.5-7b.lora64": Row(QWEN2_5_7B, _SHORT_CONTEXTS, options=_LORA | {"max_lora_rank": 64}),
    "qwen2.5-7b-int4": Row(replace(QWEN2_5_7B, quantization=_INT4)),
    "qwen3-0.6b": Row(QWEN3_0_6B),
    "qwen3-moe-12l": Row(QWEN3_MOE),
    "qwen3-moe-12l.lora": Row(QWEN3_MOE, _SHORT_CONTEXTS, options=_LORA),
    "qwen3.5-9b": Row(QWEN3_5_9B, vllm_options=_VLLM_QWEN3_5),
    "qwen3.5-9b.mtp": Row(
        QWEN3_5_9B,
        workloads=("single", "batch32", "mixed"),
        options={"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}},
        vllm_options=_VLLM_QWEN3_5,
    ),
    "qwen3.5-moe-16l-fp8": Row(
        QWEN3_5_MOE_FP8, _WITH_CONVERSATIONS, vllm_options=_VLLM_QWEN3_5 | {"enable_prefix_caching": True}
    ),
    "gpt-oss-20b": Row(GPT_OSS_20B),
    "gemma4-moe-12l": Row(GEMMA4_MOE, workloads=("single",)),
    "mla-14l": Row(DEEPSEEK_V2_LITE),
    "deepseek-v3-rank": Row(DEEPSEEK_V3_RANK, _WITH_CONVERSATIONS),
    "nemotron3-nano-13l": Row(NEMOTRON_NANO),
    "nemotron3-super-rank": Row(NEMOTRON_SUPER_RANK),
    "glm5.3-flash-rank": Row(GLM5_FLASH_RANK, options={"language_model_only": True}),
    "qwen3.8-flash-next-rank": Row(QWEN3_8_FLASH_RANK, options={"language_model_only": True}),
    # vLLM takes no other type of cache for this family, and wants this block size.
    "deepseek-v4-flash-rank": Row(
        DEEPSEEK_V4_FLASH_RANK, options={"kv_cache_dtype": "fp8"}, vllm_options={"block_size": 256}
    ),
    "llama-70b-rank": Row(
        LLAMA_70B_RANK,
        workloads=("turn", "history", "single", "batch32", "prefill"),
        options={"max_model_len": 131072},
    ),
}
