"""Compares a backend's results with the reference, and says what kind of wrong they are."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

# For an output, the relative error of one head's vector. For an LSE, the absolute error.
# docs/checker.md has the measured errors that these are set from.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class Finding(NamedTuple):
    error: float  # as `TOLERANCES` measures it, or 0 if the result could not be compared
    wrong: str | None = None  # what is wrong and how to fix it, unless the result passes


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device.type}"
    return f"a {type(value).__name__}"


def _is_tensor(value: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and value.dtype == dtype and value.device == device


def judge_output(out: Any, wanted: Tensor, q: Tensor, empty: Tensor) -> Finding:
    """Compare an output with the reference. `empty` marks the tokens with no keys, which `judge_empty_rows` takes."""
    if not _is_tensor(out, wanted.shape, q.dtype, q.device):
        return Finding(0.0, f"The output is {_describe(out)}. Return {_describe(q.new_empty(wanted.shape))}.")
    seen = out.cpu().double()[~empty]
    wanted = wanted[~empty]
    if not seen.isfinite().all():
        return Finding(0.0, "The output holds NaN or infinity.")
    errors = (seen - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    error = float(errors.max()) if errors.numel() else 0.0
    allowed = TOLERANCES[q.dtype]
    if error > allowed:
        return Finding(error, f"The output's relative error is {error:.3g}, where {allowed:g} is allowed.")
    return Finding(error)


def judge_lse(lse: Any, wanted: Tensor, q: Tensor, empty: Tensor) -> Finding:
    """Compare an LSE with the reference. It recognizes the usual mistakes: a transpose, and another base."""
    allowed = TOLERANCES[q.dtype]
    if lse is None:
        return Finding(0.0, "The LSE is missing: `attend` returned None for it under `return_lse=True`. Return it.")
    transposed = "The LSE is transposed: it is [heads, tokens]. Return [tokens, heads]."
    if isinstance(lse, Tensor) and lse.shape != wanted.shape and lse.shape == wanted.shape[::-1]:
        return Finding(0.0, transposed)
    if not _is_tensor(lse, wanted.shape, torch.float32, q.device):
        right = _describe(q.new_empty(wanted.shape, dtype=torch.float32))
        return Finding(0.0, f"The LSE is {_describe(lse)}. Return {right}, as [tokens, heads].")
    whole = lse.cpu().double()
    seen = whole[~empty]
    wanted = wanted[~empty]

    def error_of(values: Tensor) -> float:
        return float((values - wanted).abs().nan_to_num(math.inf).max()) if values.numel() else 0.0

    error = error_of(seen)
    if error <= allowed:
        return Finding(error)
    read_as_transposed = whole.reshape(whole.shape[::-1]).T
    if error_of(read_as_transposed[~empty]) <= allowed:
        return Finding(error, transposed)
    ratio = float((seen * wanted).sum() / wanted.square().sum())  # by least squares
    if ratio > 0.05 and abs(ratio - 1) > 0.05 and error_of(seen / ratio) <= allowed:
        base = f"{math.exp(1 / ratio):.3g}"
        return Finding(
            error, f"The LSE is {ratio:.4f} times the reference, so it is in base {base}. Multiply it by ln {base}."
        )
    return Finding(
        error, f"The LSE is off by up to {error:.3g}. Return ln(sum(exp(scale * q.k))) over the visible keys."
    )


def judge_empty_rows(out: Tensor, lse: Tensor, empty: Tensor) -> str | None:
    """What is wrong with the results of the tokens that have no keys, if anything."""
    lses = lse.cpu()[empty]
    wrong_lses = lses[lses != -math.inf]
    if len(wrong_lses):
        return f"For an empty shard, a row with no keys, the LSE is {float(wrong_lses[0]):+g}. Return -inf there."
    outputs = out.cpu()[empty]
    nonzero = outputs[outputs != 0]
    if len(nonzero):
        return f"For an empty shard, a row with no keys, the output holds {float(nonzero[0]):g}. Return 0 there."
    return None
