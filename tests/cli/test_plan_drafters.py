"""`plan` and `check` with a drafter."""

import json
import shlex
from dataclasses import replace

import pytest

from dist_engine.attention.backends.torch_backend import ReferenceBackend
from dist_engine.cli.main import run
from dist_engine.errors import Refusal

pytestmark = pytest.mark.usefixtures("without_interpreter")
QWEN = {"architectures": ["Qwen3_5ForCausalLM"], "hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 248320}
QWEN |= {"num_hidden_layers": 32, "num_attention_heads": 16, "mtp_num_hidden_layers": 1, "dtype": "bfloat16"}
SMALL = {"architectures": ["MistralForCausalLM"], "hidden_size": 64, "intermediate_size": 64, "vocab_size": 248320}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 100}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, config in {"qwen": QWEN, "small": SMALL}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def run_line(line):
        assert run(shlex.split(line)) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run_line


def test_plan_counts_an_mtp_layer_its_4_bit_head_and_its_keys(command):
    line = "plan qwen --gpus 1 --gpu-memory 80"
    alone, drafted = (command(f"{line} --json {flags}")["recommended"] for flags in ("", "--spec-method mtp"))
    layer = 4096 * (2 * 4096 + (2 * 16 + 2 * 4 + 16) * 256 + 3 * 12288)  # fc, the attention and the MLP
    assert drafted["drafter_bytes"] == pytest.approx(2 * layer + 0.53 * 248320 * 4096, rel=0.03)
    assert drafted["weight_bytes"] == alone["weight_bytes"] + drafted["drafter_bytes"]
    assert [each["kv_cache_groups"][0]["layers"] for each in (alone, drafted)] == [8, 9]


def test_plan_names_the_drafters_memory_and_keeps_dotted_keys_in_its_command(command):
    flags = "--gpus 1 --gpu-memory 80 -sc.model small -sc.num_speculative_tokens 3"
    plan = command(f"plan qwen {flags} --json")
    assert "The drafter takes" in command(f"plan qwen {flags}")
    assert '"model": "small"' in plan["command"]
    assert command(plan["command"].replace("dist-engine serve", "check") + " --json")["ok"]


def test_check_asks_a_backend_for_what_only_the_drafter_needs(command, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "capabilities", replace(ReferenceBackend.capabilities, window=False))
    assert command("check qwen --json")["ok"]
    with pytest.raises(Refusal, match="sliding window"):
        command("check qwen --spec-model small --spec-tokens 3")


def test_check_shows_a_key_that_changes_nothing(command):
    assert "split like its target" in command("check qwen --spec-method mtp -sc.draft_tensor_parallel_size 1")
