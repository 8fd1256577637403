"""DeepSeek-V4's published tensor names and formats, and its MTP head, which transformers lacks."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from benchmarks.comparison.deepseek_v4 import IN_FP4, IN_FP8, power_of_two_scales, published_name
from tests.support.checkpoints import Tiny, save_tiny
from tests.support.fp8 import FP8, load_reference, with_weights

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_published(tiny, folder, block=(16, 32)):
    """A copy as DeepSeek publishes it, with transformers on the dequantized weights as its reference."""
    meant = load_file(tiny.path / "model.safetensors")
    stored = {}
    for key, weight in meant.items():
        name = published_name(key)
        scale = name.removesuffix("weight") + "scale"
        stored[name] = weight
        if IN_FP4.search(name):
            stored[scale], factors = power_of_two_scales(weight, (1, 32), largest=6)
            codes = ((weight / factors).unsqueeze(2) - _E2M1).abs().argmin(dim=2)
            stored[name] = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().view(torch.int8)
            meant[key] = _E2M1[codes] * factors
        elif IN_FP8.search(name):
            stored[scale], factors = power_of_two_scales(weight, block, largest=448)
            stored[name] = (weight / factors).to(FP8)
            meant[key] = stored[name].float() * factors
    formats = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": list(block)}
    path = with_weights(tiny.path, folder / "published", stored, quantization_config=formats, expert_dtype="fp4")
    return Tiny(path, load_reference(with_weights(tiny.path, folder / "meant", meant)))


class MtpReference(nn.Module):
    """As vLLM computes it. `body` is a model with one layer, whose last norm and `hc_head` are the MTP head's."""

    def __init__(self, target, body):
        super().__init__()
        self.embed_tokens = target.get_input_embeddings()
        self.lm_head = target.lm_head
        self.body = body
        hidden = body.config.hidden_size
        self.enorm, self.hnorm = (copy.deepcopy(body.norm) for _ in range(2))
        self.e_proj, self.h_proj = (nn.Linear(hidden, hidden, bias=False) for _ in range(2))

    def combine(self, hidden_states):
        return hidden_states[-1]

    def forward(self, ids, streams):
        streams = self.h_proj(self.hnorm(streams)) + self.e_proj(self.enorm(self.embed_tokens(ids))).unsqueeze(2)
        outputs = []
        with (
            self.body.layers[0].register_forward_pre_hook(lambda *_: (streams,)),
            self.body.hc_head.register_forward_pre_hook(lambda _, inputs: outputs.extend(inputs)),
        ):
            hidden = self.body(ids, use_cache=False).last_hidden_state
        return outputs[0], self.lm_head(hidden)


def add_deepseek_v4_mtp(target, changes, by_last_token):
    """Add a head to a saved target, and return its reference."""
    one_layer = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "num_hash_layers": 0}
    donor = save_tiny(target.path.parent / "mtp layer", "deepseek_v4", **changes | one_layer)
    mtp = MtpReference(target.model, donor.model.get_decoder())
    for part in (mtp.enorm, mtp.hnorm):
        part.weight.normal_(1.0, 0.2)
    for part in (mtp.e_proj, mtp.h_proj):
        part.weight.normal_(0.0, 0.2)
    if by_last_token:
        mtp.enorm.weight.fill_(1.0)
        mtp.e_proj.weight.add_(torch.eye(len(mtp.e_proj.weight)), alpha=300)
        mtp.body.norm.weight.copy_(target.model.get_decoder().norm.weight)

    tensors = load_file(target.path / "model.safetensors")
    for key, tensor in load_file(donor.path / "model.safetensors").items():
        name = published_name(key)
        if name.startswith(("layers.0.", "hc_head_")):
            tensors[f"mtp.0.{name.removeprefix('layers.0.')}"] = tensor
    parts = {"enorm": mtp.enorm, "hnorm": mtp.hnorm, "e_proj": mtp.e_proj, "h_proj": mtp.h_proj, "norm": mtp.body.norm}
    tensors |= {f"mtp.0.{name}.weight": part.weight.clone() for name, part in parts.items()}
    save_file(tensors, target.path / "model.safetensors")
    config = json.loads((target.path / "config.json").read_text())
    (target.path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return mtp
