"""Each family at a published model's widths, since tiny checkpoints miss the tiles that real sizes take.

A model has a few layers of random weights, and at most about 2 billion parameters, so that a test needs under 20 GB.
Where the published count of experts or tokens would break that limit, a comment gives it.
"""

import random

import pytest
import torch

from tests.support.checkpoints import random_model
from tests.support.engines import generate, start_on_gpu

pytestmark = pytest.mark.gpu

S, F, L = "sliding_attention", "full_attention", "linear_attention"
DECODED = 64
# Several run alone, since one router's near-tie that flips in 16 bits can move the mean of one request.
ALONE, BATCH = (2500, *range(1100, 1800, 100)), (2100, 1500, 1030, 700, 300, 129, 17, 1)
# Some 30 requests on this history spare even MLA enough reading that they share it.
HISTORY, TURNS = 4800, (3, 16, 70, 140, 200, 600)


def shape(family, vocab, hidden, width, heads, layers, **keys):
    """`heads` is those of the queries, those of the keys, and their size. `layers` is a count or their types."""
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": width, "max_position_embeddings": 131072}
    sizes |= dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=False))
    if not isinstance(layers, int):
        sizes["layer_types"], layers = layers, len(layers)
    # A random head that is tied would only ever predict the last token again.
    return family, sizes | {"num_hidden_layers": layers, "tie_word_embeddings": False} | keys


GEMMA4 = {"global_head_dim": 512, "final_logit_softcapping": 30.0}
GEMMA4_LARGE = GEMMA4 | {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
# Published with an original context of 16,384, past which the queries grow.
MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 128.0, "original_max_position_embeddings": 1024}
MINISTRAL3_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
KIMI_ROPE = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 32.0, "original_max_position_embeddings": 4096}
KIMI_ROPE |= {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}

MODELS = {
    "gpt-oss-20b": shape("gpt_oss", 65536, 2880, 2880, (64, 8, 64), [S, F], num_local_experts=32),  # 201,088 tokens
    "gemma-3-27b": shape(  # 262,208 tokens
        "gemma3_text", 65536, 5376, 21504, (32, 16, 128), [S, S, F], sliding_window=1024, query_pre_attn_scalar=168,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma-4-26B-A4B": shape(  # 262,144 tokens
        "gemma4_text", 65536, 2816, 2112, (16, 8, 256), [S, F], **GEMMA4_LARGE, num_global_key_value_heads=2,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ),
    "gemma-4-31B": shape(  # 262,144 tokens
        "gemma4_text", 65536, 5376, 21504, (32, 16, 256), [S, F], **GEMMA4_LARGE, num_global_key_value_heads=4,
    ),
    "gemma-4-E2B": shape(
        "gemma4_text", 262144, 1536, 6144, (8, 1, 256), [S, S, F, S, F], **GEMMA4, num_kv_shared_layers=2,
        use_double_wide_mlp=True,
    ),
    "GLM-4.5-Air": shape(  # 151,552 tokens and 128 experts. The QK norm is the larger sizes'.
        "glm4_moe", 65536, 4096, 10944, (96, 8, 128), 3, n_routed_experts=32, attention_bias=True, use_qk_norm=True,
    ),
    "GLM-4.7-Flash": shape("glm4_moe_lite", 65536, 2048, 10240, (20, 20), 3),  # 154,880 tokens
    "MiniMax-M2": shape(  # 200,064 tokens and 256 experts
        "minimax_m2", 65536, 3072, 1536, (48, 8, 128), 2, num_local_experts=48, partial_rotary_factor=0.5,
    ),
    "Kimi-K2": shape(  # 163,840 tokens and 384 experts
        "deepseek_v3", 32768, 7168, 18432, (64, 64), 2, n_routed_experts=16, first_k_dense_replace=1, n_group=1,
        topk_group=1, routed_scaling_factor=2.827, rope_parameters=KIMI_ROPE,
    ),
    "DeepSeek-V2-Lite": shape(
        "deepseek_v2", 102400, 2048, 10944, (16, 16), 3, q_lora_rank=None, first_k_dense_replace=1,
        n_routed_experts=64, num_experts_per_tok=6, moe_intermediate_size=1408,
    ),
    "DeepSeek-V3.2": shape(  # 129,280 tokens and 256 experts
        "deepseek_v32", 32768, 7168, 18432, (128, 128), 2, n_routed_experts=16, first_k_dense_replace=1, n_group=1,
        topk_group=1,
    ),
    "DeepSeek-V4-Flash": shape(  # 129,280 tokens, 256 experts and a top k of 512 pools
        "deepseek_v4", 65536, 4096, 2048, (64, 1, 512), 3, compress_ratios=[128, 4, 0], n_routed_experts=16,
        num_hash_layers=1, index_topk=128,
        rope_scaling={"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    ),
    "GLM-5.2": shape(  # 154,880 tokens and 256 experts. Its top k is 2,048, which few of these prompts would pass.
        "glm_moe_dsa", 32768, 6144, 12288, (64, 64), 3, n_routed_experts=16, first_k_dense_replace=2,
        indexer_types=["full", "full", "shared"], index_topk=512,
    ),
    "Ministral-3-8B": shape("ministral3", 131072, 4096, 14336, (32, 8, 128), 3, rope_parameters=MINISTRAL3_ROPE),
    "Mistral-Small-4": shape(  # 131,072 tokens and 128 experts
        "mistral4", 65536, 4096, 12288, (32, 32), 2, n_routed_experts=24, rope_parameters=MINISTRAL3_ROPE,
    ),
    "Qwen3-VL-30B-A3B": shape(
        "qwen3_vl_moe", 151936, 2048, 6144, (32, 4, 128), 2, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "granite-4.0-micro": shape(
        "granitemoehybrid", 100352, 2560, 8192, (40, 8), ["attention"] * 4, shared_intermediate_size=8192,
        num_local_experts=0, position_embedding_type="rope", attention_multiplier=1 / 64, embedding_multiplier=12,
        residual_multiplier=0.22, logits_scaling=10,
    ),
    "GLM-5.3-Flash": shape(  # 154,880 tokens, 288 experts and a top k of 2,048
        "glm5_next", 65536, 4096, 12288, (64, 64), [L, "deepseek_sparse_attention", L], n_routed_experts=16,
        index_kpool=4, mlp_layer_types=["dense", "sparse", "sparse"], pad_token_id=None, index_topk=512,
    ),
    "Nemotron-3-Nano": shape(  # 131,072 tokens and 128 experts
        "nemotron_h", 65536, 2688, 1856, (32, 2, 128), 5, layers_block_type=[L, "moe", L, F, "moe"], mamba_num_heads=64,
        n_routed_experts=32, num_experts_per_tok=6, moe_intermediate_size=1856, routed_scaling_factor=2.5,
        moe_shared_expert_intermediate_size=3712,
    ),
    "Nemotron-3-Super": shape(  # 131,072 tokens and 512 experts
        "nemotron_h", 65536, 4096, 2688, (32, 2, 128), 5, layers_block_type=[L, "moe", L, F, "moe"],
        n_routed_experts=64, num_experts_per_tok=22, moe_intermediate_size=2688, routed_scaling_factor=5.0,
        moe_shared_expert_intermediate_size=5376, moe_latent_size=1024,
        chunk_size=64,  # 128 as published, with which the reference takes over 40 GB
    ),
    "Qwen3.5-9B": shape("qwen3_5_text", 65536, 4096, 12288, (16, 4, 256), [L, L, L, F]),  # 248,320 tokens
    "Qwen3.8-Flash-Next": shape(  # 248,320 tokens, 512 experts, 20 million rows a head and a budget of 2,048
        "qwen4_exp", 65536, 2560, 640, (24, 2, 256), [L, L, "qwen_sparse_attention", L],
        linear_num_value_heads=48,
        output_gate_type="sigmoid", num_experts=48, moe_intermediate_size=640, shared_expert_intermediate_size=640,
        indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=128, indexer_budget=512, indexer_compress_ratio=4,
        ple_layer_ids=[2], ngram_vocab_size_base=100_000, split_ngram_parts=128, eos_token_id=1,
        rope_parameters=QWEN_ROPE,
    ),
}  # fmt: skip


@torch.no_grad()
def build(family, keys, device):
    with torch.device(device):
        model = random_model(family, keys, torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith("forget_gate.dt_bias"):  # which is what makes KDA's decays slow
            tensor.normal_(-4.0, 1.0)
        elif name.endswith("A_log") and family != "glm5_next":  # slow decays, or a wrong state would soon be forgotten
            tensor.normal_(-3.0, 1.0)
        elif name.endswith("tid2eid"):
            tensor.random_(model.config.n_routed_experts)
        elif name.endswith("ple.conv1d.weight"):  # it starts at 0
            tensor.normal_(0.0, 0.2)
        elif not tensor.is_floating_point():  # the n-grams' hash
            continue
        elif tensor.ndim == 1 or name.endswith("_bias"):  # they start at 0 or 1, where dropping one would go unseen
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
        if family == "gemma4_text" and name.endswith("k_norm.weight"):  # it has no other scale on its scores
            tensor.mul_(len(tensor) ** -0.5)
    return model


@torch.no_grad()
def logprobs_by_transformers(model, results):
    """[decoded tokens, 20], of the tokens that the engine reported, and in its order."""
    rows = []
    for result in results:
        choice = result.outputs[0]
        inputs = torch.tensor([result.prompt_token_ids + choice.token_ids[:-1]], device=model.device)
        logits = model(inputs, use_cache=False, logits_to_keep=DECODED).logits[0].float()
        tokens = torch.tensor([list(table)[:20] for table in choice.logprobs], device=model.device)
        rows.append(logits.log_softmax(dim=-1).gather(1, tokens).cpu())
    return torch.cat(rows)


def mean_gaps(model, runs):
    """For each run, the engine's and then transformers' in bfloat16, from transformers in float32."""
    narrow = {name: logprobs_by_transformers(model, results) for name, results in runs.items()}
    model.float().set_experts_implementation("eager")
    for name, results in runs.items():
        tables = (table for result in results for table in result.outputs[0].logprobs)
        ours = torch.tensor([[entry.logprob for entry in table.values()][:20] for table in tables])
        wanted = logprobs_by_transformers(model, results)
        yield name, float((ours - wanted).abs().mean()), float((narrow[name] - wanted).abs().mean())


def run_alone_and_in_a_batch(llm, vocab_size):
    rng, params = random.Random(0), {"max_tokens": DECODED, "logprobs": 20, "temperature": 1.0, "seed": 0}
    alone, batch = ([rng.choices(range(vocab_size), k=length) for length in each] for each in (ALONE, BATCH))
    return {
        "alone": [result for prompt in alone for result in generate(llm, [prompt], **params)],
        "in a batch": generate(llm, batch, **params),
    }


def run_after_a_long_history(llm, vocab_size):
    """Short turns have their keys split. Requests that run together read the history once."""
    rng, params = random.Random(0), {"max_tokens": DECODED, "logprobs": 20, "temperature": 1.0, "seed": 0}
    history = rng.choices(range(vocab_size), k=HISTORY)
    generate(llm, [history], max_tokens=1)
    alone, batch = (
        [history + rng.choices(range(vocab_size), k=length) for length in each] for each in (TURNS, range(1, 200, 7))
    )
    runs = {
        "short turns": [result for prompt in alone for result in generate(llm, [prompt], **params)],
        "on one prefix": generate(llm, batch, **params),
    }
    assert all(result.num_cached_tokens > 4096 for results in runs.values() for result in results)
    return runs


def assert_as_close_as_transformers(name, run, folder, **sizes):
    family, keys = MODELS[name]
    model = build(family, keys, "cuda")
    model.save_pretrained(folder)
    sizes |= {"max_num_batched_tokens": 2048, "num_gpu_blocks_override": 2048}
    try:
        with start_on_gpu(folder, dtype="bfloat16", skip_tokenizer_init=True, **sizes) as llm:
            runs = run(llm, keys["vocab_size"])
        gaps = list(mean_gaps(model, runs))
    finally:
        for file in folder.glob("*.safetensors"):
            file.unlink()
        del model
        torch.cuda.empty_cache()
    print(name, *(f"{run}: {ours:.4f} against {theirs:.4f}." for run, ours, theirs in gaps))
    assert all(ours <= 1.5 * theirs for _, ours, theirs in gaps), gaps


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_is_about_as_close_to_float32_as_in_transformers(name, tmp_path):
    assert_as_close_as_transformers(name, run_alone_and_in_a_batch, tmp_path, max_model_len=4096)


@pytest.mark.parametrize("name", ["Ministral-3-8B", "DeepSeek-V2-Lite", "Qwen3.5-9B"])
def test_split_keys_and_shared_prefixes_are_as_close(name, tmp_path):
    assert_as_close_as_transformers(name, run_after_a_long_history, tmp_path, max_model_len=8192, max_num_seqs=32)


@pytest.mark.parametrize("name", ["Ministral-3-8B", "gpt-oss-20b", "DeepSeek-V2-Lite", "Qwen3.5-9B"])
def test_deterministic_results_are_as_close_and_the_same_alone_and_in_a_batch_on_two_ranks(name, tmp_path):
    (family, keys), rng = MODELS[name], random.Random(0)
    model = build(family, keys, "cuda")
    model.save_pretrained(tmp_path)
    prompts, runs = [rng.choices(range(keys["vocab_size"]), k=length) for length in BATCH], {}
    sizes = {"max_model_len": 4096, "max_num_batched_tokens": 2048, "num_gpu_blocks_override": 2048}
    settings = sizes | {"dtype": "bfloat16", "skip_tokenizer_init": True, "deterministic": True}
    try:
        for run, layout in {"alone": {"max_num_seqs": 1, "enforce_eager": True}, "in a batch": {"tp": 2}}.items():
            with start_on_gpu(tmp_path, **settings | layout) as llm:
                runs[run] = generate(llm, prompts, max_tokens=DECODED, logprobs=20, temperature=1.0, seed=0)
        gaps = list(mean_gaps(model, runs))
    finally:
        for file in tmp_path.glob("*.safetensors"):
            file.unlink()
        del model
        torch.cuda.empty_cache()
    alone, together = ([result.outputs[0].logprobs for result in results] for results in runs.values())
    assert alone == together
    assert all(ours <= 1.5 * theirs for _, ours, theirs in gaps), gaps
