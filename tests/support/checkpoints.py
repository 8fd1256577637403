"""Tiny random checkpoints, and transformers' answers for them."""

import copy
import os
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

# References run transformers' own torch code, and never a kernel that it would fetch from a hub.
os.environ["USE_HUB_KERNELS"] = "0"

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
END = 256
OVERFLOWING = 300

# With smaller weights than these, attention hardly affects the output and a test could not fail.
COMMON = {
    "vocab_size": 301,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DEEPSEEK = _EXPERTS | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "n_routed_experts": 12,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "n_group": 3,
    "topk_group": 2,
}
# With few heads, an indexer's scores would tie at zero.
_SPARSE = _DEEPSEEK | {"q_lora_rank": 24, "index_topk": 12, "index_n_heads": 32, "index_head_dim": 16}
_MROPE = {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
# A rank's value heads can start in the middle of a key head's, and the second layer's output needs the first's state.
_HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_HYBRID |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 8}
_HYBRID |= {"linear_value_head_dim": 12, "head_dim": 32}
_HYBRID_EXPERTS = _HYBRID | _EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 40}
_MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 32.0, "original_max_position_embeddings": 16}
_MINISTRAL3_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "truncate": False}
_GRANITE = {
    "attention_multiplier": 0.25,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_GEMMA = {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 5.0, "pad_token_id": 0}
# A rank's heads can start in the middle of a group, and a stage can hold states alone.
_NEMOTRON = _EXPERTS | {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"]}
_NEMOTRON |= {"mamba_num_heads": 6, "n_groups": 2, "mamba_head_dim": 8, "ssm_state_size": 12, "head_dim": 32}
_NEMOTRON |= {"n_routed_experts": 7, "moe_shared_expert_intermediate_size": 40, "moe_latent_size": 32}
_NEMOTRON |= {"routed_scaling_factor": 1.5, "num_hidden_layers": 5, "chunk_size": 16}
# As published, the last layer is KDA. Prompts outgrow the top k, which is three pools.
_GLM5_NEXT = _SPARSE | {"num_hidden_layers": 3, "qk_rope_head_dim": 0, "index_kpool": 4, "hc_mult": 4}
_GLM5_NEXT |= {"layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"]}
_GLM5_NEXT |= {"mlp_layer_types": ["dense", "sparse", "sparse"], "linear_num_heads": 6, "linear_head_dim": 8}
_MISTRAL4 = _DEEPSEEK | {"q_lora_rank": 24, "n_group": 1, "topk_group": 1, "rope_parameters": _MINISTRAL3_ROPE}
# A layer of each kind. Prompts outgrow the window, the longer pools and the top k. Some layouts split an output group.
_DEEPSEEK_V4 = _EXPERTS | {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8}
_DEEPSEEK_V4 |= {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention", "sliding_attention"]}
_DEEPSEEK_V4 |= {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}}
_DEEPSEEK_V4 |= {"sliding_window": 9, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "compress_rope_theta": 300.0}
_DEEPSEEK_V4 |= {"index_topk": 3, "index_n_heads": 32, "index_head_dim": 16}
_DEEPSEEK_V4 |= {"n_routed_experts": 7, "num_hash_layers": 1}
_DEEPSEEK_V4 |= {"rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 32}}
_DEEPSEEK_V4 |= {"intermediate_size": 32, "moe_intermediate_size": 32}  # two names for one size
# Prompts outgrow the top k, which is three pools. A second stage has the n-grams, whose table is saved in three shards.
_QWEN4_EXP = _HYBRID_EXPERTS | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "qwen_sparse_attention"] * 2,
}
_QWEN4_EXP |= {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 12}
_QWEN4_EXP |= {"indexer_compress_ratio": 4, "hc_lowrank": 10, "output_gate_type": "sigmoid", "ple_layer_ids": [3]}
_QWEN4_EXP |= {"ple_embed_dim": 64, "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 3}
_QWEN4_EXP |= {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
FAMILIES = {
    "qwen4_exp": _QWEN4_EXP,
    "deepseek_v4": _DEEPSEEK_V4,
    "mistral4": _MISTRAL4,
    "glm5_next": _GLM5_NEXT,
    "gemma4_unified": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm4_moe_lite": _DEEPSEEK | {"q_lora_rank": 24, "v_head_dim": 20},
    "qwen2_moe": _EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 40, "mlp_only_layers": [0]},
    "granite": _GRANITE,
    "nemotron_h": _NEMOTRON,
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 15},
    "phi3": {},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": _EXPERTS | {"num_experts": 7, "norm_topk_prob": True, "head_dim": 16, "mlp_only_layers": [0]},
    "granitemoe": _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 24},
    "deepseek_v32": _SPARSE,
    # As in the published sizes, values are as wide as keys. The last layer reuses the picks of the second.
    "glm_moe_dsa": _SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"], "v_head_dim": 20},
    "qwen3_next": _HYBRID_EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_5": _HYBRID | {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}},
    "qwen3_5_moe": _HYBRID_EXPERTS | {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1]}},
    "qwen3_vl": {"head_dim": 16, "rope_parameters": _MROPE},
    "qwen3_vl_moe": _EXPERTS
    | {"num_experts": 7, "moe_intermediate_size": 32, "head_dim": 16, "rope_parameters": _MROPE},
    "kimi_k25": _DEEPSEEK | {"q_lora_rank": 24, "n_group": 1, "topk_group": 1},
    "ministral": {"head_dim": 8, "sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
    "mistral3": {"model_type": "ministral3", "head_dim": 16, "rope_parameters": _MINISTRAL3_ROPE},
    "glm4_moe": _EXPERTS
    | {"n_routed_experts": 7, "routed_scaling_factor": 1.5}
    | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "minimax_m2": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16, "partial_rotary_factor": 0.5},
    # As in the published sizes, an expert's width is the hidden size, so a shape does not tell which way it was saved.
    "gpt_oss": {"intermediate_size": 48, "num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16}
    | {"sliding_window": 9, "rope_parameters": _GPT_OSS_ROPE},
    "granitemoehybrid": _GRANITE
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 2}
    | {"num_local_experts": 0, "shared_intermediate_size": 64},
    "gemma3": _GEMMA | {"query_pre_attn_scalar": 24, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    # Like Gemma 4's large sizes, and then like its small ones.
    "gemma4": _GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 2, "moe_intermediate_size": 24},
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 301},
}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
_QWEN_VISION |= {"num_position_embeddings": 16, "patch_size": 2, "deepstack_visual_indexes": [0]}
_GLM_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
_GLM_VISION |= {"patch_size": 2, "projection_intermediate_size": 16}
# The rest of a multimodal model's config. The keys above, and a test's changes, are its `text_config`.
WRAPPERS = {
    "glm5_next": {"vision_config": _GLM_VISION, "tie_word_embeddings": False},
    "qwen3_5": {"vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"vision_config": _QWEN_VISION},
    "qwen4_exp": {"vision_config": _QWEN_VISION},
    "qwen3_vl": {"vision_config": _QWEN_VISION},
    "qwen3_vl_moe": {"vision_config": _QWEN_VISION},
    "kimi_k25": {"vision_config": _VISION, "projection_hidden_size": 16, "tie_word_embeddings": False},
    "mistral3": {"vision_config": _VISION | {"head_dim": 8}, "tie_word_embeddings": False},
    "gemma4_unified": {"vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}},
    "gemma3": {"vision_config": _VISION},
    "gemma4": {"vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}},
}


@dataclass
class Tiny:
    path: Path
    model: torch.nn.Module

    def prompts(self, *lengths, seed=0):
        rng = random.Random(seed)
        return [rng.choices(range(self.model.config.get_text_config().vocab_size), k=length) for length in lengths]


def auto_class(family):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    is_listed_as_multimodal = family in WRAPPERS or family == "mistral4"
    return AutoModelForImageTextToText if is_listed_as_multimodal else AutoModelForCausalLM


def random_model(family, keys, dtype):
    from transformers import AutoConfig

    torch.manual_seed(0)
    if family in WRAPPERS:
        keys = WRAPPERS[family] | {"text_config": keys, "initializer_range": keys.get("initializer_range", 0.02)}
    config = AutoConfig.for_model(family, **copy.deepcopy(keys))
    return as_reference(auto_class(family).from_config(config, dtype=dtype))


def as_reference(model):
    """Corrects a transformers model. Its two norms inside MLA ignore rms_norm_eps, which vLLM and SGLang obey.

    Some releases also floor Mamba-2's time step, in a prefill only, and let YaRN scale Mistral 4's scores.
    """
    for name, module in model.named_modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.0, float("inf"))
        if type(module).__name__ == "Mistral4Attention":
            module.scaling = module.qk_head_dim**-0.5
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = model.config.get_text_config().rms_norm_eps
    return model.eval()


def save_tiny(path, family, **changes):
    model = random_model(family, COMMON | FAMILIES[family] | changes, torch.float32)
    # transformers starts biases at 0 and norms at 1, where dropping one would go unseen.
    for name, tensor in model.state_dict().items():
        if name.endswith("forget_gate.A_log"):
            tensor.normal_(0.0, 0.2)
        elif name.endswith("forget_gate.dt_bias"):  # which is what makes KDA's decays slow
            tensor.normal_(-4.0, 1.0)
        elif "index_kpool_compress" in name:
            tensor.normal_(0.0, 0.3)
        elif name.endswith("tid2eid"):  # some tokens list an expert twice
            tensor.random_(model.config.n_routed_experts)
        elif ".ple_embedding." in name:  # which is random already, or a constant of the hash
            continue
        elif name.endswith("ple.conv1d.weight"):  # which starts at 0
            tensor.normal_(0.0, 0.3)
        elif name.endswith("A_log"):  # slow decays, or a wrong state would soon be forgotten
            tensor.normal_(-3.0, 1.0)
        elif "norm" in name and "linear_attn" not in name and family.startswith(("qwen3_5", "qwen3_next", "qwen4")):
            tensor.normal_(0.0, 0.2)  # these multiply by 1 + w
        elif name.endswith("k_norm.bias"):
            tensor.normal_(0.0, 0.2)
        elif tensor.ndim == 1 or name.endswith("_bias"):
            tensor.normal_(1.0 if "norm" in name or name.endswith(("scale", "scalar")) else 0.0, 0.2)
        elif name.endswith(("gate.weight", "router.weight")):
            tensor.normal_(0.0, 0.2)
    model.save_pretrained(path)
    save_byte_tokenizer(path)
    return Tiny(path, model)


def overflowing(model, folder, value=1e5):
    """A copy of a tiny checkpoint in which the token `OVERFLOWING` is infinite in float16, and is never sampled."""
    from safetensors.torch import load_file, save_file

    path = shutil.copytree(model.path, folder / "overflowing")
    tensors = load_file(path / "model.safetensors")
    tensors["model.embed_tokens.weight"][OVERFLOWING], tensors["lm_head.weight"][OVERFLOWING] = value, 0
    save_file(tensors, path / "model.safetensors")
    return path


def save_byte_tokenizer(path):
    """One token for each byte, and one to end on. The models have more ids than that."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=CHAT_TEMPLATE).save_pretrained(
        path
    )


@torch.inference_mode()
def reference_logprobs(model, tokens):
    """[tokens, vocabulary], from one float32 forward pass over one sequence, with no cache."""
    inputs = torch.tensor([tokens], device=model.device)
    return model(inputs, use_cache=False).logits[0].float().log_softmax(dim=-1).cpu()
