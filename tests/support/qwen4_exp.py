"""An MTP head for a tiny Qwen3.8-Flash-Next, whose reference is transformers' own `MtpLayerHC`."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.checkpoints import save_tiny

_PUBLISHED_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "mtp_block": "layers.0",
    "hyper_connection_mixer": "hyper_connection_mixer",
}


class MtpReference(nn.Module):
    """`body` is a model with one layer, which lends that layer, its mixer, and its masks and RoPE."""

    def __init__(self, target, body):
        from transformers.modeling_layers import MtpLayerHC

        super().__init__()
        (layer,) = body.layers
        mixer = body.hyper_connection_mixer
        self.embed_tokens = target.get_input_embeddings()
        self.lm_head = target.lm_head
        self.body = body
        self.head = MtpLayerHC(body.config, lambda *_: layer, type(mixer.hc_norm), lambda *_, **__: mixer, layer_idx=0)
        self.head.hnorm.group_size = None  # as in vLLM

    def combine(self, hidden_states):
        return hidden_states[-1]

    def forward(self, ids, streams):
        layer_arguments = {}
        outputs = []
        with self.head.mtp_block.register_forward_pre_hook(
            lambda _, inputs, arguments: layer_arguments.update(arguments), with_kwargs=True
        ):
            self.body(ids, use_cache=False)
        with self.head.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: outputs.extend(inputs)):
            hidden = self.head(self.embed_tokens(ids), streams, position_ids=None, **layer_arguments)
        return outputs[0], self.lm_head(hidden)


def add_qwen4_exp_mtp(target, changes, by_last_token):
    """Add a head to a saved target, and return its reference."""
    one_layer = {"num_hidden_layers": 1, "layer_types": ["qwen_sparse_attention"], "ple_layer_ids": []}
    donor = save_tiny(target.path.parent / "mtp layer", "qwen4_exp", **changes | one_layer)
    mtp = MtpReference(target.model, donor.model.get_decoder())
    head = mtp.head
    for part in (head.enorm, head.hnorm, head.e_proj, head.h_proj):
        part.weight.normal_(0.0, 0.2)
    if by_last_token:
        head.enorm.weight.zero_()
        head.e_proj.weight.add_(torch.eye(len(head.e_proj.weight)), alpha=300)
        head.hyper_connection_mixer.load_state_dict(target.model.get_decoder().hyper_connection_mixer.state_dict())

    tensors = load_file(target.path / "model.safetensors")
    for key, tensor in head.state_dict().items():
        part, _, rest = key.partition(".")
        tensors[f"mtp.{_PUBLISHED_NAMES[part]}.{rest}"] = tensor.clone()
    save_file(tensors, target.path / "model.safetensors")
    config = json.loads((target.path / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (target.path / "config.json").write_text(json.dumps(config))
    return mtp
