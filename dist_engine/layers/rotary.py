"""RoPE's table of angles, for each kind of scaling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from dist_engine.config.model import Rope
from dist_engine.kernels.rotary import Rotary
from dist_engine.layers.context import BuildContext


def rotary_embedding(context: BuildContext, rope: Rope, start: int = 0) -> Rotary:
    """A layer's RoPE. `start` is a head's first rotary column."""
    weights = context.weights

    def make_table() -> Tensor:
        table = _table(rope, context.config.max_model_len, weights.device)
        return table.to(weights.dtype).float()  # rounded as transformers and vLLM round it

    key = repr(structs.replace(rope, interleaved=False))  # which changes no angle
    return Rotary(_shared(context, key, make_table), start, rope.interleaved, _query_scales(context, rope))


def _shared(context: BuildContext, key: str, make: Callable[[], Tensor]) -> Tensor:
    """A table that is made once for all the layers that need it."""
    if key not in context.rope_tables:
        context.rope_tables[key] = make()
        context.weights.bytes += context.rope_tables[key].nbytes
    return context.rope_tables[key]


def _query_scales(context: BuildContext, rope: Rope) -> Tensor | None:
    """Llama 4's scaling: a query grows with the logarithm of how many original contexts lie before it."""
    beta = rope.scaling.get("llama_4_scaling_beta")
    original_len = rope.scaling["original_max_position_embeddings"]
    if not beta or context.config.max_model_len <= original_len:
        return None

    def make_scales() -> Tensor:
        contexts_before = torch.arange(context.config.max_model_len, device=context.weights.device) // original_len
        return 1 + beta * contexts_before.float().log1p()

    return _shared(context, f"queries {beta} {original_len}", make_scales)


def _table(rope: Rope, max_len: int, device: torch.device) -> Tensor:
    """[positions, rope.dim]: cosines, then sines. LongRoPE's long factors follow as `max_len` more rows."""
    if device.type == "meta":
        return torch.empty(2 * max_len if rope.long_after else max_len, rope.dim, device=device)
    # In float32, as in the models' training: late positions would get other angles in float64.
    periods = rope.theta ** (torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim)
    if rope.kind == "longrope":
        factors = [torch.tensor(rope.scaling[name]) for name in ("short_factor", "long_factor")]
        frequency_sets = [1.0 / (factor * periods) for factor in factors]
    else:
        frequency_sets = [_scaled_frequencies(rope, 1.0 / periods)]
    positions = torch.arange(max_len, dtype=torch.float32, device=device)
    angles = torch.cat([torch.outer(positions, frequencies.to(device)) for frequencies in frequency_sets])
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _mscale(rope)


def _scaled_frequencies(rope: Rope, unscaled: Tensor) -> Tensor:
    """[rope.dim / 2]: the angle by which each pair of columns turns from one position to the next."""
    keys = rope.scaling
    interpolated = unscaled / keys["factor"]
    if rope.kind == "linear":
        return interpolated
    if rope.kind == "proportional":  # the slowest pairs do not turn at all
        num_turning = int(keys.get("partial_rotary_factor", 1.0) * rope.dim // 2)
        interpolated[num_turning:] = 0
        return interpolated
    if rope.kind == "llama3":  # pairs that turn often within the original context stay unscaled
        turns = keys["original_max_position_embeddings"] * unscaled / (2 * math.pi)
        ramp = (turns - keys["low_freq_factor"]) / (keys["high_freq_factor"] - keys["low_freq_factor"])
        return torch.lerp(interpolated, unscaled, ramp.clamp(0, 1))
    if rope.kind == "yarn":
        return torch.lerp(unscaled, interpolated, _yarn_ramp(rope))
    return unscaled


def _mscale(rope: Rope) -> float:
    """The factor on the cosines and the sines, by which YaRN and LongRoPE sharpen attention over a longer context."""
    keys = rope.scaling
    if rope.kind not in ("yarn", "longrope"):
        return 1.0
    if keys.get("attention_factor"):
        return keys["attention_factor"]
    if rope.kind == "yarn":
        return _yarn_mscale(keys)
    return math.sqrt(1 + math.log(max(keys["factor"], 1)) / math.log(keys["original_max_position_embeddings"]))


def _yarn_ramp(rope: Rope) -> Tensor:
    """0 for the pairs that turn often within the original context and stay as they are, 1 for the slow ones."""
    keys = rope.scaling

    def pair_that_turns(times: float) -> float:
        return rope.dim / 2 * math.log(keys["original_max_position_embeddings"] / (2 * math.pi * times), rope.theta)

    low = pair_that_turns(keys.get("beta_fast") or 32)
    high = pair_that_turns(keys.get("beta_slow") or 1)
    if keys.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rope.dim - 1)
    width = (high - low) or 0.001
    return ((torch.arange(rope.dim // 2) - low) / width).clamp(0, 1)


def _yarn_mscale(keys: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(keys["factor"], 1))
    if keys.get("mscale") and keys.get("mscale_all_dim"):
        return (1 + growth * keys["mscale"]) / (1 + growth * keys["mscale_all_dim"])
    return 1 + growth
