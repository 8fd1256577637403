import json
import shlex

import pytest

from dist_engine.cli.main import run
from dist_engine.errors import Refusal

pytestmark = pytest.mark.usefixtures("without_interpreter")
LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
R1 = {"architectures": ["DeepseekV3ForCausalLM"], "hidden_size": 7168, "intermediate_size": 18432, "vocab_size": 129280}
R1 |= {"num_hidden_layers": 61, "num_attention_heads": 128, "n_routed_experts": 256, "num_experts_per_tok": 8}
R1 |= {"moe_intermediate_size": 2048, "max_position_embeddings": 163840, "torch_dtype": "bfloat16"}
R1["rope_scaling"] = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": 1.0}
R1["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
KIMI_K2 = R1 | {"model_type": "kimi_k2", "num_attention_heads": 64, "n_routed_experts": 384, "vocab_size": 163840}
KIMI_K2 |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "auto_map": {"AutoConfig": "own.Config"}}


@pytest.fixture
def command(tmp_path, capsys):
    def run_on(config, name, flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert run([name, str(tmp_path), *flags.split()]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run_on


def by_layout(plan):
    return {(each["tp"], each["dcp"], each["dp"], each["expert_parallel"]): each for each in plan["layouts"]}


def test_the_figures_follow_from_the_models_published_sizes(command):
    layouts = by_layout(command(LLAMA_70B, "plan", "--gpus 8 --gpu-memory 80 --json"))
    assert set(layouts) == {(2, 1, 4, False), (4, 1, 2, False), (8, 1, 1, False)}
    whole = layouts[8, 1, 1, False]
    assert whole["weight_bytes"] == pytest.approx(70.55e9 * 2 / 8, rel=0.01)
    assert whole["kv_cache_bytes"] == whole["kv_cache_tokens"] * 80 * 2 * 128 * 2
    assert whole["sent_bytes_per_token"] == pytest.approx(160 * 2 * 7 / 8 * 8192 * 2, rel=0.06)
    halved = by_layout(command(LLAMA_70B, "plan", "--gpus 8 --gpu-memory 80 --json -q fp8 --kv-cache-dtype fp8"))[
        8, 1, 1, False
    ]
    assert (
        halved["weight_bytes"] < 0.53 * whole["weight_bytes"]
        and halved["kv_cache_tokens"] > 2 * whole["kv_cache_tokens"]
    )


def test_the_recommended_command_passes_check(command):
    printed = command(LLAMA_70B, "plan", "--gpus 4 --gpu-memory 80 --max-model-len 4k")
    _, _, _, *flags = shlex.split(next(line for line in printed.splitlines() if "dist-engine serve" in line))
    assert flags == ["--tensor-parallel-size", "4", "--max-model-len", "4k"] and "communicates the least" in printed
    assert command(LLAMA_70B, "check", " ".join([*flags, "--json", "--attention-backend", "TORCH"]))["ok"]


def test_too_few_gpus_are_refused(command):
    with pytest.raises(Refusal, match="at least 131.* GiB on each"):
        command(LLAMA_70B, "plan", "--gpus 1 --gpu-memory 80")


def test_deepseek_r1_fits_8_gpus_of_141_gib(command):
    layouts = by_layout(command(R1, "plan", "--gpus 8 --gpu-memory 141 --json"))
    assert layouts[8, 8, 1, False]["weight_bytes"] == pytest.approx(671e9 / 8, rel=0.06)
    assert layouts[8, 8, 1, False]["kv_cache_tokens"] == pytest.approx(
        8 * layouts[8, 1, 1, False]["kv_cache_tokens"], rel=0.02
    )
    assert (1, 1, 8, True) in layouts and (1, 1, 8, False) not in layouts


@pytest.mark.parametrize(
    ("config", "flags"), [(R1, "-tp 8 -dcp 8"), (R1, "-dp 8 --enable-expert-parallel"), (KIMI_K2, "-tp 16 -dcp 16")]
)
def test_the_largest_mla_models_pass_check(command, config, flags):
    assert command(config, "check", f"{flags} --json")["ok"]
