"""benchmarks/against_vllm.py, with shapes and workloads that are small enough for a CPU."""

import json
import os
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from benchmarks import against_vllm
from benchmarks.comparison import workloads
from benchmarks.comparison.shapes import ROWS
from benchmarks.comparison.weights import build_config
from benchmarks.comparison.workloads import Batch, Conversations, Streams

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
SMALL_HYBRID = SMALL | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
SMALL_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}


SMALL_EXPERTS = {"n_routed_experts": 24, "moe_intermediate_size": 512}
SMALL_NEMOTRON = SMALL_EXPERTS | {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3, "moe_latent_size": 128}
SMALL_NEMOTRON |= {"mamba_num_heads": 2, "n_groups": 1}
SMALL_GLM = SMALL_EXPERTS | {"num_hidden_layers": 4, "mlp_layer_types": ["dense"] * 3 + ["sparse"]}
SMALL_GLM |= {"linear_num_heads": 1, "q_lora_rank": 128}
SMALL_QWEN4_EXP = {"num_experts": 24, "moe_intermediate_size": 512, "ple_layer_ids": [1], "ngram_vocab_size_base": 2000}
SMALL_DEEPSEEK_V4 = {"hidden_size": 128, "num_attention_heads": 2, "vocab_size": 512, "n_routed_experts": 8}
SMALL_DEEPSEEK_V4 |= {"num_hidden_layers": 4, "moe_intermediate_size": 128, "q_lora_rank": 128, "o_lora_rank": 128}


def shrunken(shape):
    if shape.model_type == "nemotron_h":
        return replace(shape, config=shape.config | SMALL | SMALL_NEMOTRON)
    if shape.model_type == "deepseek_v4":
        return replace(shape, config=shape.config | SMALL_DEEPSEEK_V4)
    if shape.model_type == "glm5_next":
        text = shape.config["text_config"] | SMALL | SMALL_GLM
        return replace(shape, config={"text_config": text, "vision_config": SMALL_TOWER})
    if shape.model_type.startswith("qwen3_5") or shape.model_type == "qwen4_exp":
        text = shape.config["text_config"] | SMALL_HYBRID | (SMALL_QWEN4_EXP if shape.model_type == "qwen4_exp" else {})
        return replace(shape, config={"text_config": text, "vision_config": SMALL_TOWER})
    return replace(shape, config=shape.config | SMALL)


@pytest.fixture
def small(monkeypatch):
    for name, row in ROWS.items():
        monkeypatch.setitem(ROWS, name, replace(row, shape=shrunken(row.shape)))
    monkeypatch.setattr(workloads, "PROMPT_VOCABULARY", 512)
    monkeypatch.setattr(workloads, "AGREEMENT", Batch(requests=2, prompt=(5, 20), output=2))
    monkeypatch.setattr(workloads, "WARM_UP", Batch(requests=2, prompt=8, output=2))
    monkeypatch.setattr(workloads, "STREAMS", Streams(2, requests_per_client=2, prompt=8, output=4, warm_up_clients=1))
    monkeypatch.setitem(workloads.WORKLOADS, "mixed", Batch(requests=3, prompt=(4, 20), output=(2, 6), temperature=0.6))
    monkeypatch.setitem(workloads.WORKLOADS, "agents", Conversations(2, 32, own_context=8, prompt=4, output=3, turns=2))
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def test_a_row_is_measured_from_its_weights_to_its_comparison(small, tmp_path, capsys):
    row = "qwen2.5-7b-int4"
    model, ours, theirs = str(tmp_path / "model"), tmp_path / "ours.json", tmp_path / "theirs.json"
    options = ["--options", '{"max_model_len": 128}']
    against_vllm.main(["weights", row, model])
    against_vllm.main(["offline", row, model, str(ours), "--only", "mixed", "agents", *options])
    against_vllm.main(["online", row, model, str(ours), *options])

    figures = json.loads(ours.read_text())
    assert list(figures["seconds"]) == ["startup", "mixed", "agents", "online", "ttft", "per_tok"]
    assert [len(top) for top in figures["logprobs"]] == [20, 20]

    twice_as_slow = {"engine": "vllm", "seconds": {"agents": 2 * figures["seconds"]["agents"]}}
    theirs.write_text(json.dumps(figures | twice_as_slow))
    capsys.readouterr()
    against_vllm.main(["compare", str(ours), str(theirs)])
    *_, last_row, agreement = capsys.readouterr().out.splitlines()
    assert last_row.startswith("| agents |") and last_row.endswith("| 2.00 |")
    assert "100%" in agreement


def test_a_row_with_adapters_writes_them_and_gives_them_to_its_requests(small, tmp_path):
    model = str(tmp_path / "model")
    against_vllm.main(["weights", "qwen2.5-7b.lora", model])
    logprobs = []
    for row in ("qwen2.5-7b.lora", "qwen2.5-7b"):
        figures = tmp_path / f"{row}.json"
        options = '{"max_model_len": 128, "distributed_executor_backend": "inline"}'
        against_vllm.main(["offline", row, model, str(figures), "--only", "mixed", "--options", options])
        logprobs.append(json.loads(figures.read_text())["logprobs"])
    assert logprobs[0][0].keys() != logprobs[1][0].keys()


@pytest.mark.parametrize(
    ("row", "cache_bytes"),
    [  # float32 states, and 256 tokens in bfloat16
        ("nemotron3-nano-13l", 4 * 2 * 64 * 128 + 512 * 2 * 2 * 128),
        ("nemotron3-super-rank", 4 * 2 * 64 * 128 + 512 * 2 * 2 * 128),
        ("glm5.3-flash-rank", 4 * 3 * 128 * 128 + 512 * (512 + 2 * 128)),
        ("qwen3.8-flash-next-rank", 4 * 128 * 128 + 512 * (2 * 2 * 256 + 128 + 64)),
    ],
)
def test_a_hybrid_row_serves_and_its_limit_counts_its_checkpoints_bytes(small, tmp_path, capsys, row, cache_bytes):
    model, figures = tmp_path / "model", tmp_path / "figures.json"
    against_vllm.main(["weights", row, str(model)])
    options = '{"max_model_len": 128, "distributed_executor_backend": "inline"}'
    against_vllm.main(["offline", row, str(model), str(figures), "--only", "mixed", "--options", options])

    saved = load_file(model / "model.safetensors")
    assert ("backbone.embeddings.weight" in saved) == row.startswith("nemotron")  # the name that vLLM reads
    layers = {name: tensor.nbytes for name, tensor in saved.items() if ".layers." in name and "embed" not in name}
    experts = sum(size for name, size in layers.items() if ".experts." in name)
    config = build_config(ROWS[row].shape).get_text_config()
    unchosen = 1 - config.num_experts_per_tok / SMALL_EXPERTS["n_routed_experts"]

    def seconds(requests):
        return 256 * (sum(layers.values()) - experts * unchosen**requests + requests * cache_bytes) / 3.08e12

    head = 256 * saved["lm_head.weight"].nbytes / 3.08e12
    figures.write_text(json.dumps({"engine": "dist_engine", "seconds": {"single": 2 * seconds(1) + head}}))
    capsys.readouterr()
    against_vllm.main(["limit", row, str(model), str(figures)])
    single, batch32 = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    # A state's pending updates and convolution inputs are the rest.
    assert [float(single[1]), float(batch32[1])] == pytest.approx([seconds(1), seconds(32)], rel=0.04)
    assert float(single[2]) == pytest.approx(head, rel=1e-3)
    assert single[4] in ("50%", "51%")


def test_deepseek_v4s_row_is_in_the_published_form_and_serves(small, tmp_path):
    row, model = "deepseek-v4-flash-rank", tmp_path / "model"
    against_vllm.main(["weights", row, str(model)])
    options = '{"max_model_len": 128, "distributed_executor_backend": "inline"}'
    against_vllm.main(["offline", row, str(model), str(tmp_path / "out.json"), "--only", "mixed", "--options", options])
    against_vllm.main(["limit", row, str(model), str(tmp_path / "out.json")])

    saved = load_file(model / "model.safetensors")
    assert saved["layers.3.ffn.experts.7.w2.weight"].shape == (128, 64)
    assert saved["layers.2.attn.indexer.wq_b.scale"].shape == (64, 1)
    assert saved["layers.0.ffn.gate.tid2eid"].sort().values.diff().min() > 0
    assert json.loads((model / "config.json").read_text())["compress_ratios"][:4] == [0, 0, 4, 128]
