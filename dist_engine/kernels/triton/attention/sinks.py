import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

_HEADS_IN_A_PROGRAM = 16


@triton.jit
def _apply_sinks(
    x, lse, sinks, out, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    heads, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    rows, own = tl.program_id(0).to(tl.int64) * HEADS + heads, tl.load(sinks + heads, heads < HEADS, 0.0)
    await_inputs(PDL)
    kept = tl.sigmoid(tl.load(lse + rows, heads < HEADS, 0.0) - own)[:, None]
    places, inside = rows[:, None] * DIM + columns, (heads < HEADS)[:, None] & (columns < DIM)
    tl.store(out + places, tl.load(x + places, inside).to(tl.float32) * kept, inside)


def apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    (tokens, heads, dim), scaled = out.shape, out.new_empty(out.shape)
    if heads:
        launch(_apply_sinks, tokens, cdiv(heads, _HEADS_IN_A_PROGRAM))(
            out.contiguous(), lse.contiguous(), sinks, scaled, heads, dim, _HEADS_IN_A_PROGRAM, next_power_of_2(dim),
            **pdl(out.device),
        )  # fmt: skip
    return scaled
