"""Adapters that PEFT writes for the tiny checkpoints, and PEFT's own answers for them."""

import copy
import json
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dist_engine import SamplingParams
from dist_engine.lora.request import LoRARequest
from tests.support.checkpoints import reference_logprobs
from tests.support.engines import assert_equal_to_reference

# The language model's linear layers, without a vision tower's.
TEXT_LAYERS = r"(?!.*(visual|vision|projector|norm)).*\.(\w*_?proj\w*|\w+_gate|wq_b|wk)"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ROUTERS = {"gpt_oss": "router.weight", "granitemoe": "router.weight", "gemma4": None}


@dataclass
class Tuned:
    path: Path
    model: torch.nn.Module  # PEFT's, with the adapter apart from the base

    @property
    def request(self):
        return LoRARequest(self.path.name, 1, str(self.path))


def save_adapter(base, path, seed=0, **config):
    """PEFT starts B at zero, where an adapter that does nothing would pass."""
    from peft import LoraConfig, get_peft_model

    with warnings.catch_warnings(action="ignore"):
        defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
        model = get_peft_model(copy.deepcopy(base.model), LoraConfig(**defaults | config)).eval()
        random = torch.Generator().manual_seed(seed)
        for name, tensor in model.named_parameters():
            if "lora_" in name:
                tensor.data.normal_(0.0, 0.1, generator=random)
        model.peft_config["default"].base_model_name_or_path = str(base.path)
        model.save_pretrained(path)
    (prompt,) = base.prompts(9)
    assert (reference_logprobs(model, prompt) - reference_logprobs(base.model, prompt)).abs().max() > 0.05
    return Tuned(path, model)


def three_adapters(base, family, folder, experts=True):
    """One on every layer, one with rsLoRA and patterns, and one on the embedding and the head. Two get slots."""
    parameters = []
    if any(name.endswith(EXPERTS[0]) for name, _ in base.model.named_parameters()):
        router = ROUTERS.get(family, "mlp.gate.weight")
        parameters = [*(EXPERTS if experts else []), *filter(None, [router])]
    modules = TEXT_LAYERS if experts else ["q_proj", "v_proj"]  # PEFT takes an MLP's names to mean the experts too
    patterns = {"rank_pattern": {"o_proj": 8, "gate.weight": 2}, "alpha_pattern": {r"1\.self_attn\.o_proj": 3}}
    patterns |= {"target_modules": r"(?!.*vision).*\.o_proj", "use_rslora": True, "r": 3}
    return [
        save_adapter(base, folder / "all", 1, target_modules=modules, target_parameters=parameters),
        save_adapter(base, folder / "patterns", 2, target_parameters=parameters[1:], **patterns),
        save_adapter(base, folder / "vocabulary", 3, target_modules=["embed_tokens", "lm_head"]),
    ]


def altered(adapter, path, tensors=dict, **config):
    """A copy of an adapter's folder, with a function applied to its tensors and with other keys in its config."""
    shutil.copytree(adapter.path, path)
    save_file(tensors(load_file(path / "adapter_model.safetensors")), path / "adapter_model.safetensors")
    keys = json.loads((path / "adapter_config.json").read_text())
    (path / "adapter_config.json").write_text(json.dumps(keys | config))
    return Tuned(path, adapter.model)


def generate_with(llm, prompts, adapters, **params):
    """Each prompt with its own adapter, or with None."""
    defaults = {"temperature": 0, "max_tokens": 5, "ignore_eos": True, "logprobs": 5}
    return llm.generate(
        [{"prompt_token_ids": ids} for ids in prompts],
        SamplingParams(**defaults | params),
        lora_request=[adapter and adapter.request for adapter in adapters],
        use_tqdm=False,
    )


def assert_mix_equals_peft(llm, base, adapters, **params):
    """Every adapter and the base model in one batch, twice, on a prompt that they share and on others."""
    mix = [*adapters, None] * 2
    shared, *others = base.prompts(35, *range(3, 3 + 7 * (len(adapters) + 1), 7))
    results = generate_with(llm, [shared] * len(others) + others, mix, **params)
    for result, adapter in zip(results, mix, strict=True):
        assert_equal_to_reference(adapter or base, [result])
    return results
