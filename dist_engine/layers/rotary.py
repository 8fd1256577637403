"""RoPE's table of angles, for each kind of scaling."""

import math
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from dist_engine.config.model import Rope
from dist_engine.kernels.rotary import Rotary
from dist_engine.layers.context import BuildContext


def rotary_embedding(context: BuildContext, rope: Rope, start: int = 0) -> Rotary:
    """`start` is a head's first rotary column."""
    weights, tables, key = context.weights, context.rope_tables, repr(structs.replace(rope, interleaved=False))
    if key not in tables:
        # Rounded as transformers and vLLM round it.
        tables[key] = _table(rope, context.config.max_model_len, weights.device).to(weights.dtype).float()
        weights.bytes += tables[key].nbytes
    return Rotary(tables[key], start, rope.interleaved, _query_scales(context, rope))


def _query_scales(context: BuildContext, rope: Rope) -> Tensor | None:
    """Llama 4's scaling: a query grows with the logarithm of how many original contexts lie before it."""
    beta, original = rope.scaling.get("llama_4_scaling_beta"), rope.scaling["original_max_position_embeddings"]
    if not beta or context.config.max_model_len <= original:
        return None
    if (key := f"queries {beta} {original}") not in context.rope_tables:
        contexts = torch.arange(context.config.max_model_len, device=context.weights.device) // original
        context.rope_tables[key] = 1 + beta * contexts.float().log1p()
        context.weights.bytes += context.rope_tables[key].nbytes
    return context.rope_tables[key]


def _table(rope: Rope, max_len: int, device: torch.device) -> Tensor:
    """[positions, rope.dim]: cosines, then sines. LongRoPE's long factors follow as `max_len` more rows."""
    if device.type == "meta":
        return torch.empty(max_len * (2 if rope.long_after else 1), rope.dim, device=device)
    # In float32, as in the models' training: late positions would get other angles in float64.
    periods = rope.theta ** (torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim)
    frequencies, mscale = _scaled(rope, periods)
    positions = torch.arange(max_len, dtype=torch.float32, device=device)
    angles = torch.cat([torch.outer(positions, each.to(device)) for each in frequencies])
    return torch.cat([angles.cos(), angles.sin()], dim=1) * mscale


def _scaled(rope: Rope, periods: Tensor) -> tuple[list[Tensor], float]:
    keys, plain = rope.scaling, 1.0 / periods
    factor, original = keys["factor"], keys["original_max_position_embeddings"]
    if rope.kind == "linear":
        return [plain / factor], 1.0
    if rope.kind == "proportional":  # the slowest pairs do not turn at all
        turning = int(keys.get("partial_rotary_factor", 1.0) * rope.dim // 2)
        return [plain / factor * (torch.arange(len(plain)) < turning)], 1.0
    if rope.kind == "llama3":
        turns = original * plain / (2 * math.pi)
        kept = ((turns - keys["low_freq_factor"]) / (keys["high_freq_factor"] - keys["low_freq_factor"])).clamp(0, 1)
        return [torch.lerp(plain / factor, plain, kept)], 1.0
    if rope.kind == "yarn":
        return [torch.lerp(plain, plain / factor, _yarn_ramp(rope))], keys.get("attention_factor") or _yarn_mscale(keys)
    if rope.kind == "longrope":
        mscale = keys.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        return [1.0 / (torch.tensor(keys[name]) * periods) for name in ("short_factor", "long_factor")], mscale
    return [plain], 1.0


def _yarn_ramp(rope: Rope) -> Tensor:
    """0 for the pairs that turn often within the original context and stay as they are, 1 for the slow ones."""
    keys = rope.scaling

    def pair_that_turns(times: float) -> float:
        return rope.dim / 2 * math.log(keys["original_max_position_embeddings"] / (2 * math.pi * times), rope.theta)

    low, high = pair_that_turns(keys.get("beta_fast") or 32), pair_that_turns(keys.get("beta_slow") or 1)
    if keys.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dim - 1)
    return ((torch.arange(rope.dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_mscale(keys: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(keys["factor"], 1))
    if keys.get("mscale") and keys.get("mscale_all_dim"):
        return (1 + growth * keys["mscale"]) / (1 + growth * keys["mscale_all_dim"])
    return 1 + growth
