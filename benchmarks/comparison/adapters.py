"""Random LoRA adapters, in PEFT's format, on every projection of a checkpoint."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def write_adapters(model: Path, folders: list[Path], rank: int) -> None:
    shapes = {}
    for path in model.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - not a dict
                if name.endswith("_proj.weight"):
                    shapes[name.removesuffix(".weight")] = file.get_slice(name).get_shape()
    targets = sorted({module.rpartition(".")[2] for module in shapes})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 32, "target_modules": targets}
    torch.manual_seed(0)
    for folder in folders:
        tensors = {}
        for module, (rows, columns) in sorted(shapes.items()):
            tensors[f"base_model.model.{module}.lora_A.weight"] = (0.02 * torch.randn(rank, columns)).bfloat16()
            tensors[f"base_model.model.{module}.lora_B.weight"] = (0.02 * torch.randn(rows, rank)).bfloat16()
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
