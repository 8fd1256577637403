import json
import os
import re
import shlex
from pathlib import Path

import pytest

from dist_engine.cli.main import run
from dist_engine.errors import Refusal
from tests.support.processes import ROOT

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


def by_layout(plan, pp=1):
    """Those with one expert group, or none."""
    layouts = [each for each in plan["layouts"] if each["pp"] == pp]
    layouts = [each for each in layouts if not (each["expert_parallel"] and each["failover"])]
    return {(each["tp"], each["dcp"], each["dp"], each["expert_parallel"]): each for each in layouts}


def test_the_figures_follow_from_the_models_published_sizes(command):
    layouts = by_layout(command(LLAMA_70B, "plan", "--gpus 8 --gpu-memory 80 --json"))
    assert set(layouts) == {(2, 1, 4, False), (4, 1, 2, False), (8, 1, 1, False)}
    whole = layouts[8, 1, 1, False]
    assert whole["weight_bytes"] == pytest.approx(70.55e9 * 2 / 8, rel=0.01)
    assert whole["kv_cache_bytes"] == whole["kv_cache_tokens"] * 80 * 2 * 128 * 2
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
    assert flags == ["--tensor-parallel-size", "4", "--max-model-len", "4k"] and printed.startswith("Recommended")
    assert command(LLAMA_70B, "check", " ".join([*flags, "--json", "--attention-backend", "TORCH"]))["ok"]


def test_a_stage_holds_its_own_layers_weights_and_cache(command):
    staged = by_layout(command(LLAMA_70B, "plan", "--gpus 4 --gpu-memory 80 --json"), pp=4)[1, 1, 1, False]
    layer, embedding = 855.65e6 * 2, 128256 * 8192 * 2
    # The first stage has the embedding and 20 or 21 of the 80 layers.
    assert 20 * layer + embedding <= staged["weight_bytes"] <= 21.001 * layer + embedding
    assert staged["kv_cache_bytes"] / staged["kv_cache_tokens"] / (2 * 8 * 128 * 2) in (20, 21)


@pytest.mark.parametrize(
    ("nodes", "flags"),
    [
        ("", "--tensor-parallel-size 4"),
        ("--gpus-per-node 8", "--tensor-parallel-size 4"),
        (
            "--gpus-per-node 2 --network-bandwidth 3",
            "--tensor-parallel-size 2 --pipeline-parallel-size 2 --nnodes 2 --master-addr FIRST_NODE",
        ),
    ],
)
def test_tp_stays_within_a_node_and_stages_cross_a_slow_network(command, nodes, flags):
    plan = command(LLAMA_70B, "plan", f"--gpus 4 --gpu-memory 48 {nodes} --json")
    assert plan["command"].split(maxsplit=3)[3] == flags
    assert command(LLAMA_70B, "check", f"{flags} --json --attention-backend TORCH")["ok"]


@pytest.mark.parametrize(
    ("gpus", "said"),
    [
        ("--gpus 4 --gpu-memory 48", "Every GPU: there is one replica.* No layout with failover fits"),
        ("--gpus 4 --gpu-memory 80", "Every GPU.* use --tensor-parallel-size 2 --data-parallel-size 2,"),
        ("--gpus 8 --gpu-memory 80", None),
    ],
)
def test_a_recommendation_that_gives_up_failover_says_so_and_names_the_alternative(command, gpus, said):
    printed = command(LLAMA_70B, "plan", gpus)
    assert re.search(said, printed) if said else "Every GPU" not in printed and "--data-parallel-size 2" in printed
    assert "The front process" in printed


def test_a_drafter_takes_room_and_its_heads_limit_tp(command, tmp_path):
    small = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "tie_word_embeddings": True}
    (tmp_path / "drafter").mkdir()
    drafter = LLAMA_70B | small | {"num_attention_heads": 2, "num_key_value_heads": 2}
    (tmp_path / "drafter/config.json").write_text(json.dumps(drafter))
    flags = "--gpus 4 --gpu-memory 80 --json"
    plain = by_layout(command(LLAMA_70B, "plan", flags))[2, 1, 2, False]
    plan = command(LLAMA_70B, "plan", f"{flags} --spec-model {tmp_path}/drafter --spec-tokens 3")
    assert {each["tp"] for each in plan["layouts"]} == {1, 2} and "--spec-tokens 3" in plan["command"]
    added = by_layout(plan)[2, 1, 2, False]["weight_bytes"] - plain["weight_bytes"]
    assert added == pytest.approx(128256 * 256 + 2 * (4 * 256 * 256 + 3 * 256 * 512), rel=0.01)  # half, of 2 bytes


@pytest.mark.parametrize("size", [3, 0, -2])
def test_nodes_must_be_whole(command, size):
    with pytest.raises(Refusal, match=f"--gpus-per-node {size} does not divide --gpus 4"):
        command(LLAMA_70B, "plan", f"--gpus 4 --gpu-memory 80 --gpus-per-node {size}")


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
    assert not layouts[1, 1, 8, True]["failover"]


@pytest.mark.parametrize(
    ("config", "flags"), [(R1, "-tp 8 -dcp 8"), (R1, "-dp 8 --enable-expert-parallel"), (KIMI_K2, "-tp 16 -dcp 16")]
)
def test_the_largest_mla_models_pass_check(command, config, flags):
    assert command(config, "check", f"{flags} --json")["ok"]


def test_the_advised_store_holds_three_times_the_gpus_tokens(command):
    plan = command(LLAMA_70B, "plan", "--gpus 8 --gpu-memory 80 --json")
    gpu_tokens = plan["recommended"]["dp"] * plan["recommended"]["kv_cache_tokens"]
    token_bytes = 80 * 2 * 8 * 128 * 2
    assert plan["store"]["gib"] == pytest.approx(3 * gpu_tokens * token_bytes / 2**30, abs=1)
    assert plan["store"]["tokens"] == plan["store"]["gib"] * 2**30 // token_bytes
    assert f"--kv-offloading-size {plan['store']['gib']}," in command(LLAMA_70B, "plan", "--gpus 8 --gpu-memory 80")


def test_serves_flags_and_config_file_fix_the_layout_and_reach_the_command(command, tmp_path):
    (tmp_path / "serve.yaml").write_text("tensor-parallel-size: 2\nkv-cache-memory-bytes: 4G\n")
    flags = f"--config {tmp_path}/serve.yaml --api-key hunter2 --no-enable-prefix-caching --served-model-name a b"
    plan = command(LLAMA_70B, "plan", f"--gpus 8 --gpu-memory 80 {flags} --json")
    assert {(each["tp"], each["pp"]) for each in plan["layouts"]} == {(2, 1), (2, 2), (2, 4)}
    assert all(each["kv_cache_bytes"] == pytest.approx(4 * 2**30, rel=0.01) for each in plan["layouts"])
    assert "hunter2" not in plan["command"]
    _, _, _, *words = shlex.split(plan["command"])
    assert set(flags.split()) - set(words) == {"hunter2"}
    assert command(LLAMA_70B, "check", " ".join([*words, "--json", "--attention-backend", "TORCH"]))["ok"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-tp 3", "No layout with --tensor-parallel-size 3 uses all of --gpus 8"),
        ("-tp 2 -pp 1 -dp 2", "No layout with .* uses all of --gpus 8"),
        ("-tp 1 -pp 1", "holds the weights.*\\s*Use more GPUs, or drop the flags that fix the layout"),
        ("--enable-expert-parallel", "needs a mixture of experts"),
        ("--input-len 8192", "together at most 8,192"),
        ("--link-bandwidth 0", "--link-bandwidth must be above 0"),
    ],
)
def test_flags_that_no_layout_can_meet_are_refused(command, flags, said):
    with pytest.raises(Refusal, match=said):
        command(LLAMA_70B, "plan", f"--gpus 8 --gpu-memory 80 {flags}")


def test_a_token_takes_the_time_to_read_the_weights_and_stages_make_it_no_faster(command):
    plan = command(LLAMA_70B, "plan", "--gpus 4 --gpu-memory 80 --gpu-bandwidth 100 --input-len 1 --json")
    reading = (70.55e9 - 128256 * 8192) * 2 / 100e9
    assert by_layout(plan)[4, 1, 1, False]["token_seconds"] == pytest.approx(reading / 4, rel=0.02)
    assert by_layout(plan, pp=4)[1, 1, 1, False]["token_seconds"] == pytest.approx(reading, rel=0.02)


def test_experts_stay_within_a_node_and_a_node_that_all_groups_share_is_named(command):
    few_layers = R1 | {"num_hidden_layers": 8}
    flags = "--gpus 12 --gpu-memory 80 --gpus-per-node 4 -tp 1 -pp 1 --enable-expert-parallel --json"
    assert command(few_layers, "plan", flags)["recommended"]["num_groups"] >= 3
    straddling = command(few_layers, "plan", f"{flags} --expert-parallel-size 6")
    assert "--expert-parallel-size 6" in straddling["command"]
    assert [point.split(":")[0] for point in straddling["single_points_of_failure"][1:]] == ["Node 1"]
    faster = command(few_layers, "plan", f"{flags} --expert-parallel-size 6 --network-bandwidth 350")
    assert faster["recommended"]["throughput"] > 1.2 * straddling["recommended"]["throughput"]


def measured_rows():
    """Yield each shape that is kept beside the published configs, with its times in docs/performance.md."""
    shapes = Path(os.environ.get("MODEL_CONFIG_DIR", ""), "../shapes")
    batches = (ROOT / "docs/performance.md").read_text().partition("### Conversations")[0]
    for name, single, batch32 in re.findall(r"^\| `(\S+)` \| ([\d.]+),.*?\| ([\d.]+),", batches, re.MULTILINE):
        if (shapes / name).is_dir():
            yield pytest.param(shapes / name, {1: float(single), 32: float(batch32)}, id=name)


@pytest.mark.parametrize(("shape", "seconds"), list(measured_rows()))
def test_the_estimate_is_within_a_quarter_of_an_h100s_times(command, shape, seconds):
    config = json.loads((shape / "config.json").read_text())
    flags = "--gpus 1 --gpu-memory 80 --input-len 128 --output-len 256 --max-model-len 4096 --json"
    for requests, measured in seconds.items():
        throughput = command(config, "plan", f"{flags} --max-num-seqs {requests}")["recommended"]["throughput"]
        assert requests * 256 / throughput == pytest.approx(measured, rel=0.25)
