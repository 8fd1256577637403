"""Writes a checkpoint of a shape, with random weights, in the format in which the real model is published."""

import copy
import json
import re
from pathlib import Path

import tokenizers
import torch
import transformers
from huggingface_hub import save_torch_state_dict
from torch import Tensor

from benchmarks.comparison import deepseek_v4, workloads
from benchmarks.comparison.shapes import Shape

Weights = dict[str, Tensor]

SHARD_SIZE = "4GB"
GROUP = 128  # the columns of an INT4 group, and the side of an FP8 block
MTP_ACCURACY = 0.8
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_LARGEST_ACTIVATION = 64.0  # for a static scale: well above those of these random models
_STACKED_EXPERTS = ("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")


@torch.no_grad()
def write_checkpoint(shape: Shape, folder: Path) -> None:
    """The weights are transformers' own initialization from seed 0. They are made on the GPU if there is one."""
    folder.mkdir(parents=True, exist_ok=True)
    config = build_config(shape)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = getattr(transformers, shape.architecture)._from_config(config, dtype=torch.bfloat16).eval()

    if shape.model_type == "deepseek_v4":
        weights = deepseek_v4.published_weights(model, block=(GROUP, GROUP))
        config.quantization_config = shape.quantization
        save_torch_state_dict(weights, folder, max_shard_size=SHARD_SIZE)
    elif shape.mtp_head:
        _scale_embedding_for_mtp(model)
        weights = dict(model.state_dict())
        save_torch_state_dict(weights | _mtp_head(weights, config), folder, max_shard_size=SHARD_SIZE)
    elif shape.quantization:
        weights = dict(model.state_dict())
        del model  # so that each matrix is freed once it is quantized
        config.quantization_config = quantize(weights, shape)
        save_torch_state_dict(weights, folder, max_shard_size=SHARD_SIZE)
    else:
        model.save_pretrained(folder, max_shard_size=SHARD_SIZE)
    config.save_pretrained(folder)
    if shape.model_type == "deepseek_v4":  # vLLM reads the published keys, which transformers does not save
        saved = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(saved | shape.config))
    _write_tokenizer(config.get_text_config().vocab_size, folder)


def build_config(shape: Shape) -> transformers.PretrainedConfig:
    values = copy.deepcopy(shape.config)  # transformers changes nested values in place
    return transformers.AutoConfig.for_model(
        shape.model_type, architectures=[shape.architecture], dtype="bfloat16", **values
    )


def quantize(weights: Weights, shape: Shape) -> dict:
    """Quantizes in place, and returns the checkpoint's `quantization_config`."""
    quantization = shape.quantization
    assert quantization
    method = quantization["quant_method"]
    if method == "compressed-tensors":
        _to_int4(weights)
    elif method == "mxfp4":
        _to_mxfp4(weights)
    elif method == "modelopt":
        _to_modelopt_fp8(weights, shape.unquantized)
        return quantization | {"ignore": _unquantized_modules(weights)}
    else:
        _to_block_fp8(weights, shape.unquantized)
        return quantization | {"modules_to_not_convert": _unquantized_modules(weights)}
    return quantization


def _to_int4(weights: Weights) -> None:
    """compressed-tensors' packed format: each value plus 8, eight to an int32, with the first in the lowest bits."""
    for name in list(weights):
        if not name.endswith("_proj.weight"):
            continue
        matrix = weights.pop(name)
        rows, columns = matrix.shape
        groups = matrix.float().view(rows, columns // GROUP, GROUP)
        scales = (groups.abs().amax(dim=2) / 7).bfloat16()
        values = (groups / scales.unsqueeze(2)).round().clamp(-8, 7)
        nibbles = (values + 8).int().view(rows, columns // 8, 8)
        shifts = 4 * torch.arange(8, device=matrix.device)
        weights[f"{name}_packed"] = (nibbles << shifts).sum(dim=2).int()
        weights[f"{name}_scale"] = scales
        weights[f"{name}_shape"] = torch.tensor([rows, columns])


def _to_mxfp4(weights: Weights) -> None:
    """Replaces gpt-oss's experts by random 4-bit floats, in blocks of 32 that share an exponent."""
    exponent = 127 - 7  # 2 ** -7 gives them about the spread of the other weights
    for name in list(weights):
        if not name.endswith(_STACKED_EXPERTS):
            continue
        stacked = weights.pop(name)
        experts, columns, rows = stacked.shape
        blocks = (experts, rows, columns // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8, device=stacked.device)
        weights[f"{name}_scales"] = torch.full(blocks, exponent, dtype=torch.uint8, device=stacked.device)


def _projections(weights: Weights, unquantized: str) -> list[str]:
    """The names of the matrices that go into FP8."""
    return [name for name in weights if "_proj" in name and not re.search(unquantized, name)]


def _to_modelopt_fp8(weights: Weights, unquantized: str) -> None:
    """Nemotron's format and names: a matrix for each expert, with one scale for it and one for its input."""
    _unstack_experts(weights)
    for name in list(weights):
        weights[re.sub(r"^model\.", "backbone.", name)] = weights.pop(name)
    for name in _projections(weights, unquantized):
        matrix = weights[name].float()
        scale = matrix.abs().max() / _FP8_MAX
        weights[name] = (matrix / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale"] = scale
        weights[name.removesuffix("weight") + "input_scale"] = torch.tensor(_LARGEST_ACTIVATION / _FP8_MAX)


def _to_block_fp8(weights: Weights, unquantized: str) -> None:
    """DeepSeek's and Qwen's format: a matrix for each expert, and a scale for each block."""
    _unstack_experts(weights)
    for name in _projections(weights, unquantized):
        rows, columns = weights[name].shape
        padded = torch.nn.functional.pad(weights[name].float(), (0, 0, 0, -rows % GROUP))
        blocks = padded.view(-1, GROUP, columns // GROUP, GROUP)
        scales = blocks.abs().amax(dim=(1, 3)) / _FP8_MAX
        values = blocks / scales[:, None, :, None]
        weights[name] = values.view(-1, columns)[:rows].to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales


def _unstack_experts(weights: Weights) -> None:
    for name in list(weights):
        if not name.endswith(_STACKED_EXPERTS):
            continue
        prefix, _, projection = name.rpartition(".")
        for index, matrix in enumerate(weights.pop(name)):
            if projection != "gate_up_proj":
                weights[f"{prefix}.{index}.{projection}.weight"] = matrix
            else:
                gate, up = matrix.chunk(2)
                weights[f"{prefix}.{index}.gate_proj.weight"] = gate
                weights[f"{prefix}.{index}.up_proj.weight"] = up


def _unquantized_modules(weights: Weights) -> list[str]:
    return [
        name.removesuffix(".weight")
        for name, tensor in weights.items()
        if name.endswith(".weight") and tensor.dim() > 1 and tensor.dtype != torch.float8_e4m3fn
    ]


def _scale_embedding_for_mtp(model: transformers.PreTrainedModel) -> None:
    """Scales the embedding until the last token alone decides `MTP_ACCURACY` of the greedy tokens.

    A random head would never be right. `_mtp_head` guesses from the last token's embedding, and the larger that is,
    the less the layers change the model's own choice.
    """
    embedding = model.get_input_embeddings().weight
    inputs = embedding[torch.randint(workloads.PROMPT_VOCABULARY, (4, 128), device=embedding.device)]
    guesses = model.lm_head(inputs).argmax(dim=2)
    low, high = 0.0, 24.0  # a bisection over the scale's base-2 logarithm
    for _ in range(9):
        log_scale = (low + high) / 2
        tokens = model(inputs_embeds=inputs * 2**log_scale).logits.argmax(dim=2)
        accuracy = (tokens == guesses).float().mean().item()
        if accuracy < MTP_ACCURACY:
            low = log_scale
        else:
            high = log_scale
    embedding.mul_(2**log_scale)
    print(f"The MTP head guesses {accuracy:.0%} of greedy tokens.")


def _mtp_head(weights: Weights, config: transformers.PretrainedConfig) -> Weights:
    """Qwen3.5's draft layer, which costs what a real one does but only passes on the last token's embedding."""
    text = config.get_text_config()
    source = f"model.language_model.layers.{text.layer_types.index('full_attention')}."
    head = {
        "mtp.layers.0." + name.removeprefix(source): tensor.clone()
        for name, tensor in weights.items()
        if name.startswith(source)
    }
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"mtp.{norm}.weight"] = torch.zeros(text.hidden_size, dtype=torch.bfloat16)  # the norm adds 1
    # The input is [embedding, hidden state]. This keeps the first, so large that the layer hardly changes it.
    head["mtp.fc.weight"] = 1024 * torch.eye(text.hidden_size, 2 * text.hidden_size, dtype=torch.bfloat16)
    return head


def _write_tokenizer(vocab_size: int, folder: Path) -> None:
    """A byte-level vocabulary filled up with made-up words, so that a server has text to stream."""
    tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġw{token_id}" for token_id in range(len(tokens), vocab_size)]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
