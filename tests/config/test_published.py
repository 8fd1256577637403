"""Published config files and launch lines, from the folder that MODEL_CONFIG_DIR names.

It has a folder for each model, named OWNER--MODEL. The launch lines are in launch-lines.txt beside it.
Newer models and their launch lines can lie in the same form under `next`, also beside it.
"""

import json
import os
import shlex
from pathlib import Path

import pytest
import torch

from dist_engine.cli.main import run
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.models.loader import weight_bytes
from dist_engine.parallel.layout import ParallelRank

FOLDER = Path(os.environ["MODEL_CONFIG_DIR"]) if "MODEL_CONFIG_DIR" in os.environ else None
FOLDERS = [folder for folder in (FOLDER.parent / "next" / "configs", FOLDER) if folder.is_dir()] if FOLDER else []
MODELS = {path.name: path for folder in FOLDERS for path in sorted(folder.iterdir())}
LINES = [line for folder in FOLDERS for line in (folder.parent / "launch-lines.txt").read_text().splitlines()]
SERVED_LINES = [line for line in LINES if not line.startswith("#")]
IN_16_BITS = {"quantization_config": None}


def count_text_parameters(folder):
    from transformers import AutoConfig, AutoModel

    saved = json.loads((folder / "config.json").read_text())
    saved = {key: value for key, value in saved.items() if key not in ("auto_map", "quantization_config")}
    if saved["model_type"] == "kimi_k2":
        saved["model_type"] = "deepseek_v3"
    config = AutoConfig.for_model(**saved)
    text = config.get_text_config()
    with torch.device("meta"):
        model = AutoModel.from_config(text)
    routing_tables = sum(buffer.numel() for name, buffer in model.named_buffers() if name.endswith("tid2eid"))
    body = model.num_parameters() + routing_tables
    return body + (0 if config.tie_word_embeddings else text.vocab_size * text.hidden_size)


@pytest.mark.parametrize("model", MODELS)
def test_a_model_has_as_many_weights_as_in_transformers(model):
    config = resolve(
        Settings(model=str(MODELS[model]), hf_overrides=IN_16_BITS, dtype="float32", max_model_len=2), "cpu"
    )
    count = weight_bytes(config, ParallelRank(0)) / 4
    if config.model.ngrams:
        gate_padding = (2 * 48 * 4 + 8) * 10240  # each of 96 blocks has 4 rows of zeros, and the output head 8
        count += config.model.host_table_bytes / 2 - gate_padding
    assert count == pytest.approx(count_text_parameters(MODELS[model]), rel=1e-6)


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize("line", SERVED_LINES, ids=lambda line: line[:60])
def test_a_launch_line_passes_check(line, capsys):
    model, *flags = shlex.split(line)
    command = ["check", str(MODELS[model]), "--device", "cpu", "--json"]
    assert run(command + flags) == 0 and json.loads(capsys.readouterr().out)["ok"]


# The share of a 16-bit copy's bytes that each holds: that of its format, and more for the layers that it leaves out.
QUANTIZED = {
    "MiniMaxAI--MiniMax-M2.7": (0.5, 0.53),
    "Qwen--Qwen3-235B-A22B-FP8": (0.5, 0.53),
    "Qwen--Qwen3-32B-FP8": (0.52, 0.55),
    "deepseek-ai--DeepSeek-R1": (0.5, 0.53),
    "deepseek-ai--DeepSeek-V4-Flash": (4.25 / 16, 0.29),
    "deepseek-ai--DeepSeek-V4-Pro": (4.25 / 16, 0.29),
    "moonshotai--Kimi-K2-Instruct": (0.5, 0.53),
    "moonshotai--Kimi-K2.5": (4.5 / 16, 0.3),
    "nvidia--Gemma-4-31B-IT-NVFP4": (0.49, 0.53),  # its attention is in 16 bits
    "nvidia--Llama-3.1-70B-Instruct-FP8": (0.5, 0.53),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": (0.5, 0.53),
    "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": (4.5 / 16, 0.32),
    "nvidia--Qwen3-235B-A22B-NVFP4": (4.5 / 16, 0.3),
    "nvidia--Qwen3.6-27B-NVFP4": (0.36, 0.42),  # its attention is in FP8
    "openai--gpt-oss-120b": (4.25 / 16, 0.29),
    "zai-org--GLM-5.3-Flash": (0.5, 0.53),
}


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize("model", [each for each in MODELS if each in QUANTIZED])
def test_a_quantized_model_passes_check_and_is_planned_in_its_formats(model, capsys):
    def planned(**overrides):
        settings = Settings(model=str(MODELS[model]), hf_overrides=overrides, dtype="bfloat16", max_model_len=2)
        return weight_bytes(resolve(settings, "cpu"), ParallelRank(0))

    assert QUANTIZED[model][0] < planned() / planned(**IN_16_BITS) < QUANTIZED[model][1]
    assert run(["check", str(MODELS[model]), "--device", "cpu", "--json"]) == 0
    assert "Weights are" in capsys.readouterr().out
