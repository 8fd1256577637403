"""Tiny targets with drafters of every kind and quality, and references for the drafters on transformers' layers.

A head cannot repeat its target's layers. So a good one goes by the last token alone, and its target's embedding is
scaled up until that token decides nearly always, or about half the time. Such a "perfect" drafter is right for some
95% of tokens, and its target's log-probabilities depend only a little on the context. "partly right" and "useless"
pairs show a wrong cache far more clearly.
"""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.checkpoints import COMMON, FAMILIES, WRAPPERS, Tiny, save_tiny
from tests.support.deepseek_v4 import add_deepseek_v4_mtp
from tests.support.engines import generate
from tests.support.qwen4_exp import add_qwen4_exp_mtp

QUALITIES = ("perfect", "partly right", "useless")
MTP_FAMILIES = (
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "glm4_moe",
    "glm4_moe_lite",
    "nemotron_h",
    "glm5_next",
    "qwen4_exp",
)
# Of the embedding's values. A tiny model's layers add about 3 in all.
_EMBEDDING_SCALES = {"perfect": 150.0, "partly right": 7.0}


def always_drafting(length):
    """Keys of a speculative config. The measured length would be none, since a tiny drafter is no cheaper."""
    return {"num_speculative_tokens": length, "num_speculative_tokens_per_batch_size": [[1, 999, length]]}


def drafting_for_few(length):
    """As `always_drafting`, but with more than four requests the drafter only follows its target."""
    return {"num_speculative_tokens": length, "num_speculative_tokens_per_batch_size": [[1, 4, length], [5, 999, 0]]}


def draft_counts(llm):
    """Over all replicas: the drafts that were verified, and those whose first token was accepted."""
    replicas = [replica.stats for replica in llm._engine.replicas]
    return sum(stats.drafts for stats in replicas), sum(stats.accepted_per_position[0] for stats in replicas)


def serve_variously(llm, target):
    """Alone, in a batch beside a long prefill, and with sampling that no graph covers."""
    prompts, filtered = target.prompts(1, 100, 7, 33, 16, seed=1), {"top_k": 20, "repetition_penalty": 1.1}
    return [
        *generate(llm, target.prompts(40), max_tokens=24),
        *generate(llm, prompts, max_tokens=20, temperature=0.7, seed=1),
        *generate(llm, prompts[2:], max_tokens=12, temperature=1.0, seed=2, **filtered),
    ]


@dataclass
class Pair:
    target: Tiny
    speculative_config: dict  # with no num_speculative_tokens
    reference: nn.Module  # the drafter

    @torch.inference_mode()
    def draft_logits(self, tokens, drafts=()):
        """After each token but the first, and then after each draft: [len(tokens) - 1 + len(drafts), vocabulary].

        The target has run all tokens but the last, which it has only sampled.
        """
        ids = torch.tensor([[*tokens, *drafts]], device=self.target.model.device)
        if self.speculative_config["method"] == "draft_model":
            return self.reference(ids, use_cache=False).logits[0, 1:]
        hidden = self.reference.combine(_residual_streams(self.target.model, ids[:, : len(tokens) - 1]))
        for stop in range(len(tokens), ids.shape[1] + 1):
            output, logits = self.reference(ids[:, 1:stop], hidden)
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
        return logits[0]


def _last_norm(decoder):
    return decoder.norm_f if hasattr(decoder, "norm_f") else decoder.norm


def _residual_streams(model, ids):
    """Each layer's input, and then the last layer's output. transformers reports that one only after the final norm."""
    norm_inputs = []
    decoder = model.get_decoder()
    collapse = {"deepseek_v4": "hc_head", "qwen4_exp": "hyper_connection_mixer"}.get(model.config.model_type)
    after_the_layers = getattr(decoder, collapse) if collapse else _last_norm(decoder)
    with after_the_layers.register_forward_pre_hook(lambda _, inputs: norm_inputs.extend(inputs)):
        seen = model(ids, use_cache=False, output_hidden_states=True)
    return [*seen.hidden_states[:-1], *norm_inputs]


@torch.no_grad()
def save_pair(folder, method, family="llama", quality="partly right", drafter=None, **changes):
    """`changes` are to the target's config. `drafter` has the keyword arguments of that method's writer below."""
    folder, drafter = Path(folder), drafter or {}
    is_hybrid = family == "nemotron_h" or "linear_attention" in (FAMILIES[family] | changes).get("layer_types", ())
    by_last_token = quality != "useless" and (method != "draft_model" or is_hybrid)
    target = save_tiny(folder / "target", family, **{"tie_word_embeddings": False} | changes)
    if by_last_token:
        target.model.get_input_embeddings().weight.normal_(0, _EMBEDDING_SCALES[quality])
        target.model.save_pretrained(target.path)
    if method == "mtp" and family == "deepseek_v4":
        return Pair(target, {"method": method}, add_deepseek_v4_mtp(target, changes, by_last_token))
    if method == "mtp" and family == "qwen4_exp":
        return Pair(target, {"method": method}, add_qwen4_exp_mtp(target, changes, by_last_token))
    if method == "mtp":
        return Pair(target, {"method": method}, _add_mtp(target, family, changes, by_last_token))
    path = folder / "drafter"
    if method == "eagle3":
        reference = _save_eagle3(path, target, quality, **drafter)
    elif is_hybrid or quality == "useless" or drafter:
        reference = _save_other_model(path, target, by_last_token, **drafter)
    else:
        reference = _save_copy(path, target, noise=0.0 if quality == "perfect" else 0.015)
    return Pair(target, {"method": method, "model": str(path)}, reference)


def _randomize(module, norm_centre=1.0):
    for name, tensor in module.named_parameters():
        tensor.normal_(norm_centre if "norm" in name else 0.0, 0.2)


def _final_factors(target):
    """What the target's last norm multiplies by."""
    return _last_norm(target.model.get_decoder())(torch.ones(target.model.config.get_text_config().hidden_size))


def _save_copy(path, target, noise):
    model = copy.deepcopy(target.model)
    for tensor in model.parameters():
        tensor.add_(torch.randn_like(tensor), alpha=noise)
    model.save_pretrained(path)
    return model


def _save_other_model(path, target, by_last_token, family="llama", **changes):
    vocab_size = target.model.config.get_text_config().vocab_size
    model = save_tiny(path, family, vocab_size=vocab_size, **changes).model
    if by_last_token:
        model.model.embed_tokens.weight.copy_(target.model.get_input_embeddings().weight * 100)
        model.model.norm.weight.copy_(_final_factors(target))
        model.lm_head.weight.copy_(target.model.lm_head.weight)
    else:  # both were made from the same seed
        model.lm_head.weight.normal_(0.0, 0.2)
    model.save_pretrained(path)
    return model


class MtpReference(nn.Module):
    """`body` is a model of the target's family with one layer, whose last norm is the MTP layer's."""

    def __init__(self, target, body):
        super().__init__()
        self.embed_tokens, self.lm_head, self.body = target.get_input_embeddings(), target.lm_head, body
        self.target_norm = _last_norm(target.get_decoder())
        hidden = body.config.hidden_size
        self.enorm, self.hnorm = (copy.deepcopy(_last_norm(body)) for _ in range(2))
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)

    def combine(self, hidden_states):
        return self.target_norm(hidden_states[-1])

    def forward(self, ids, hidden):
        x = self.eh_proj(torch.cat([self.enorm(self.embed_tokens(ids)), self.hnorm(hidden)], dim=-1))
        output = self.body(inputs_embeds=x, use_cache=False).last_hidden_state
        return output, self.lm_head(output)


class _PlainConnection(nn.Module):
    """In place of a hyper-connection: every stream is the same plain residual."""

    def forward(self, streams):
        count = streams.shape[2]
        return torch.ones_like(streams[..., 0]), torch.eye(count).to(streams), streams[:, :, 0]


def _add_mtp(target, family, changes, by_last_token):
    keys, is_qwen = COMMON | FAMILIES[family] | changes, family.startswith("qwen")
    one_layer = {"num_hidden_layers": 1}
    one_layer |= {"layer_types": ["full_attention"], "mlp_only_layers": []} if is_qwen else {"first_k_dense_replace": 0}
    if family == "nemotron_h":
        one_layer = {"num_hidden_layers": 2, "layers_block_type": ["full_attention", "moe"]}
    elif family == "glm4_moe_lite":
        one_layer["mlp_layer_types"] = ["sparse"]
    elif family == "glm5_next":
        one_layer |= {"layer_types": ["deepseek_sparse_attention"], "mlp_layer_types": ["sparse"]}
    donor = save_tiny(target.path.parent / "mtp layer", family, **changes | one_layer)
    if family == "glm5_next":  # its MTP layer has the plain residual
        (donor_layer,) = donor.model.get_decoder().layers
        donor_layer.attn_hc = donor_layer.ffn_hc = _PlainConnection()
    mtp, hidden = MtpReference(target.model, donor.model.get_decoder()), keys["hidden_size"]
    for norm in (mtp.enorm, mtp.hnorm):
        norm.weight.normal_(0.0 if is_qwen else 1.0, 0.2)
    mtp.eh_proj.weight.normal_(0.0, keys["initializer_range"])
    if by_last_token:
        mtp.enorm.weight.fill_(0.0 if is_qwen else 1.0)
        mtp.eh_proj.weight.add_(torch.eye(hidden, 2 * hidden), alpha=300)
        _last_norm(mtp.body).weight.copy_(mtp.target_norm.weight)

    layer = "mtp.layers.0" if is_qwen else f"model.layers.{keys['num_hidden_layers']}"
    parts = {"enorm": mtp.enorm, "hnorm": mtp.hnorm, "eh_proj": mtp.eh_proj, "shared_head.norm": _last_norm(mtp.body)}
    if is_qwen:
        names = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    elif family == "nemotron_h":
        names = [f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")]
    else:  # whose checkpoints repeat the target's embedding and head
        parts |= {"embed_tokens": mtp.embed_tokens, "shared_head.head": mtp.lm_head}
        names = [f"{layer}.{name}" for name in parts]
    tensors = load_file(target.path / "model.safetensors")
    tensors |= {f"{name}.weight": part.weight.clone() for name, part in zip(names, parts.values(), strict=True)}
    for name, tensor in load_file(donor.path / "model.safetensors").items():
        if ".hc_" in name:
            continue
        if match := re.search(r"(?:^model|language_model)\.layers\.0(\..*)", name):
            tensors[layer + match[1]] = tensor
        elif name.startswith("backbone.layers."):
            tensors[name.replace("backbone", "mtp")] = tensor
    save_file(tensors, target.path / "model.safetensors")

    config = json.loads((target.path / "config.json").read_text())
    if family != "qwen3_next":  # which is published without such a key
        text = config["text_config"] if family in WRAPPERS else config
        text["mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"] = 1
    (target.path / "config.json").write_text(json.dumps(config))
    return mtp


class _Eagle3FirstLayer(nn.Module):
    """Takes over a Llama or Qwen3 layer's modules. It is given the embeddings beforehand."""

    def __init__(self, layer, config, norm_before_residual):
        super().__init__()
        for name, module in layer.named_children():
            self.add_module(name, module)
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(2 * config.hidden_size, width, bias=config.attention_bias))
        self.hidden_norm, self.norm_before_residual = copy.deepcopy(self.input_layernorm), norm_before_residual

    def forward(self, hidden, **batch):
        both = torch.cat([self.input_layernorm(self.embeddings), self.hidden_norm(hidden)], dim=-1)
        x = (self.hidden_norm(hidden) if self.norm_before_residual else hidden) + self.self_attn(both, **batch)[0]
        return x + self.mlp(self.post_attention_layernorm(x))


class Eagle3Reference(nn.Module):
    """Its tensors have their names in the `speculators` package."""

    def __init__(self, config, switches, features, draft_vocab_size):
        from transformers import AutoModel

        super().__init__()
        body, hidden = AutoModel.from_config(config).eval(), config.hidden_size
        body.layers[0] = _Eagle3FirstLayer(body.layers[0], config, switches.get("norm_before_residual"))
        self.embed_tokens, self.layers, self.norm, body.norm = body.embed_tokens, body.layers, body.norm, nn.Identity()
        self.fc = nn.Linear(len(features) * hidden, hidden, bias=False)
        self.lm_head = nn.Linear(hidden, draft_vocab_size, bias=False)
        if switches.get("norm_before_fc"):
            self.input_norm = type(self.norm)(len(features) * hidden, config.rms_norm_eps)
        if switches.get("fc_norm"):
            self.fc_norm = nn.ModuleList(copy.deepcopy(self.norm) for _ in features)
        ids = torch.randperm(config.vocab_size)[:draft_vocab_size].sort().values
        self.register_buffer("d2t", ids - torch.arange(draft_vocab_size))
        self.register_buffer("t2d", torch.isin(torch.arange(config.vocab_size), ids))
        self.run_layers, self.switches, self.features = body.forward, switches, features

    def combine(self, hidden_states):
        parts = [hidden_states[index] for index in self.features]
        if self.switches.get("fc_norm"):
            parts = [norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)]
        x = torch.cat(parts, dim=-1)
        return self.fc(self.input_norm(x) if self.switches.get("norm_before_fc") else x)

    def forward(self, ids, hidden):
        self.layers[0].embeddings = self.embed_tokens(ids)
        output = self.run_layers(inputs_embeds=hidden, use_cache=False).last_hidden_state
        logits = output.new_full((*ids.shape, len(self.t2d)), -torch.inf)
        logits[..., self.t2d] = self.lm_head(self.norm(output))
        return self.norm(output) if self.switches.get("norm_output") else output, logits


def _save_eagle3(path, target, quality, layout=None, switches=None, own_embedding=False, features=None, **changes):
    """`layout` is "original" or "speculators", `switches` are top-level keys, and `changes` are to the layers' keys.

    `features` are the target's layers whose inputs the head reads.
    """
    from transformers import AutoConfig

    text, switches = target.model.config.get_text_config(), dict(switches or {})
    keys = COMMON | {"num_hidden_layers": 1, "vocab_size": text.vocab_size, "hidden_size": text.hidden_size}
    if quality != "useless":
        keys |= {"head_dim": 64, "rope_theta": 1e4}
        switches["norm_before_residual"] = True
    keys, layout = keys | changes, layout or ("original" if quality == "useless" else "speculators")
    config = AutoConfig.for_model(keys.pop("model_type", "llama"), **keys)
    count = text.num_hidden_layers
    is_default = features is None and count >= 7
    features = features or ([2, count // 2, count - 3] if is_default else list(range(1, count + 1))[-3:])
    draft_vocab_size = text.vocab_size if quality == "perfect" else text.vocab_size * 7 // 8
    eagle = Eagle3Reference(config, switches, features, draft_vocab_size)
    _randomize(eagle)
    if not own_embedding:
        eagle.embed_tokens.weight.copy_(target.model.get_input_embeddings().weight)
    if quality != "useless":
        _pass_last_token_on(eagle, target, config)

    tensors = eagle.state_dict()
    # The original layout names a layer by its output, and the other by its input.
    layer_ids = [layer - 1 for layer in features] if layout == "original" else features
    named = {} if is_default else {"eagle_aux_hidden_state_layer_ids": layer_ids}
    if layout == "original":
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        if not own_embedding:
            del tensors["embed_tokens.weight"]
        saved = config.to_diff_dict() | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": named}
    else:
        saved = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3", **named}
        saved["transformer_layer_config"] = config.to_diff_dict()
        saved["speculators_config"] = {"proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}]}
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(saved | switches | {"draft_vocab_size": draft_vocab_size}))
    return eagle


def _pass_last_token_on(eagle, target, config):
    """The embedding reaches the output only through attention, so each token attends to itself."""
    layer, attention, hidden = eagle.layers[0], eagle.layers[0].self_attn, config.hidden_size
    of_embedding = torch.eye(config.head_dim, 2 * hidden) * (torch.arange(2 * hidden) < hidden)
    layer.input_layernorm.weight.fill_(1.0)
    attention.q_proj.weight.copy_(3 * of_embedding.repeat(config.num_attention_heads, 1))
    attention.k_proj.weight.copy_(3 * of_embedding.repeat(config.num_key_value_heads, 1))
    attention.v_proj.weight.copy_(of_embedding.repeat(config.num_key_value_heads, 1))
    attention.o_proj.weight.copy_(50 * torch.eye(hidden, config.head_dim).repeat(1, config.num_attention_heads))
    eagle.norm.weight.copy_(_final_factors(target))
    eagle.lm_head.weight.copy_(target.model.lm_head.weight[eagle.t2d])
