"""Gives a DeepSeek-V4 of transformers the names and formats in which DeepSeek publishes it, and vLLM reads it."""

import re

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

IN_FP8 = re.compile(r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|indexer\.wq_b|shared_experts\.w\d|[eh]_proj)\.weight$")
IN_FP4 = re.compile(r"\.experts\.\d+\.w\d\.weight$")
_IN_FLOAT32 = re.compile(r"hc_|attn_sink|\.ape$|gate\.bias")
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_E8M0_BIAS = 127
_FP4_GROUP = 32


def published_name(name: str) -> str:
    """From the name that transformers saves a tensor under, which is the published one only in part."""
    name = name.removeprefix("model.").replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")
    return name.replace("embed_tokens.", "embed.").replace("lm_head.", "head.")


def power_of_two_scales(matrix: Tensor, block: tuple[int, int], largest: float) -> tuple[Tensor, Tensor]:
    """Return a scale for each block that brings it within `largest`: in E8M0, and as a factor for each weight."""
    peaks = torch.nn.functional.max_pool2d(matrix.float().abs()[None], block, ceil_mode=True)[0]
    exponents = (peaks / largest).log2().ceil()
    factors = exponents.exp2().repeat_interleave(block[0], dim=0).repeat_interleave(block[1], dim=1)
    rows, columns = matrix.shape
    return (exponents + _E8M0_BIAS).byte().view(torch.float8_e8m0fnu), factors[:rows, :columns]


def published_weights(model: transformers.PreTrainedModel, block: tuple[int, int]) -> dict[str, Tensor]:
    """The experts become random 4-bit floats, and the layers that route by token id get random tables."""
    weights = {}
    for saved_name, tensor in revert_weight_conversion(model, model.state_dict()).items():
        name = published_name(saved_name)
        scale = name.removesuffix("weight") + "scale"
        if IN_FP4.search(name):
            rows, columns = tensor.shape
            weights[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8, device=tensor.device)
            exponent = _E8M0_BIAS - 7  # 2 ** -7 gives them about the spread of the other weights
            exponents = torch.full((rows, columns // _FP4_GROUP), exponent, dtype=torch.uint8)
            weights[scale] = exponents.view(torch.float8_e8m0fnu)
        elif IN_FP8.search(name):
            weights[scale], factors = power_of_two_scales(tensor, block, _FP8_MAX)
            weights[name] = (tensor / factors).to(torch.float8_e4m3fn)
        elif name.endswith("tid2eid"):
            weights[name] = torch.rand(len(tensor), model.config.n_routed_experts).topk(tensor.shape[1]).indices
        else:
            weights[name] = tensor.float() if _IN_FLOAT32.search(name) else tensor
    return weights
