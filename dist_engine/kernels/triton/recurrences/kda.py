"""KDA token by token, which also serves prefills if `kda_prefill.py` fails. `kernels/kda.py` has the equations.

`L` is a `StateLayout`, whose `ba_stride` is that of `b`.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.kda import KdaWeights
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.kernels.triton.recurrences.kda_prefill import prefill
from dist_engine.kernels.triton.recurrences.states import (
    EPS,
    convolve,
    history_at,
    layout_of,
    load_state,
    num_pending_at,
    state_pointers,
    store_history,
    updates_at,
)


@triton.jit
def _recur(
    x, b, forget, gates, out, states, pending, histories, requests, conv, a_logs, dt_biases, norm, eps, min_log_decay,
    FIELDS: tl.constexpr, KIND: tl.constexpr, L: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one request. A prefill writes its state, and the others log their updates."""
    request = requests + tl.program_id(0) // L.heads * FIELDS
    head = tl.program_id(0) % L.heads
    first_token = tl.load(request).to(tl.int64)
    if KIND == "decode":
        num_tokens = tl.full([], 1, tl.int32)
        entries = request + 1
    else:
        num_tokens = tl.load(request + 1)
        entries = request + 2
    source = tl.load(entries)
    target = tl.load(entries + 1)
    if num_tokens == 0:  # a graph's padding
        return
    value_dims = tl.arange(0, L.value_block)
    key_dims = tl.arange(0, L.key_block)
    is_value = value_dims < L.value_dim
    is_key = key_dims < L.key_dim
    state, num_pending = load_state(states, pending, source, head, value_dims, L)
    tl.debug_barrier()  # the updates that were just read can be replaced next
    pointers, mask = state_pointers(states, target, head, value_dims, L)
    if KIND != "prefill":
        writes_old_state = (source != target) | (num_pending + num_tokens > L.max_pending)
        tl.store(pointers, state, mask & writes_old_state & (target > 0))
        num_pending = tl.where(writes_old_state, 0, num_pending)

    q_start = head * L.key_dim
    v_start = L.v_start + head * L.value_dim
    history = history_at(histories, source, head, L)
    x += first_token * L.x_stride
    rate = tl.exp(tl.load(a_logs + head))
    dt_bias = tl.load(dt_biases + q_start + key_dims, is_key, 0.0)
    norm_weight = tl.load(norm + value_dims, is_value, 0.0)
    for index in range(num_tokens):
        token = tl.cast(index, tl.int64)
        q = convolve(x, conv, None, q_start, history, True, token, key_dims, is_key, L)
        k = convolve(x, conv, None, L.k_start + q_start, history + L.key_dim, True, token, key_dims, is_key, L)
        v = convolve(x, conv, None, v_start, history + 2 * L.key_dim, True, token, value_dims, is_value, L)
        q *= tl.rsqrt((tl.sum(q * q) + EPS) * L.key_dim)
        k *= tl.rsqrt(tl.sum(k * k) + EPS)
        token_head = (first_token + token) * L.heads + head
        forget_logits = tl.load(forget + token_head * L.key_dim + key_dims, is_key, 0.0).to(tl.float32) + dt_bias
        decay = tl.exp(min_log_decay * tl.sigmoid(rate * forget_logits))
        beta = tl.sigmoid(tl.load(b + (first_token + token) * L.ba_stride + head).to(tl.float32))

        state *= decay[None, :]
        delta = beta * (v - tl.sum(state * k[None, :], 1))
        state += delta[:, None] * k[None, :]
        y = tl.sum(state * q[None, :], 1)
        y *= tl.rsqrt(tl.sum(y * y) / L.value_dim + eps) * norm_weight
        gate = tl.load(gates + token_head * L.value_dim + value_dims, is_value, 0.0).to(tl.float32)
        tl.store(out + token_head * L.value_dim + value_dims, y * tl.sigmoid(gate), is_value)
        if KIND != "prefill":
            update = updates_at(pending, target, head, L) + (num_pending + token) * L.update_width
            tl.store(update + key_dims, k, is_key & (target > 0))
            tl.store(update + L.key_dim + value_dims, delta, is_value & (target > 0))
            tl.store(update + L.key_dim + L.value_dim + key_dims, decay, is_key & (target > 0))

    if KIND == "prefill":
        tl.store(pointers, state, mask & (target > 0))
        tl.store(num_pending_at(pending, target, head, L), 0.0, target > 0)
    else:
        tl.store(num_pending_at(pending, target, head, L), (num_pending + num_tokens).to(tl.float32), target > 0)
    if KIND == "verification":
        store_history(x, histories, source, target, head, num_tokens, L.max_drafts, L)
    else:
        store_history(x, histories, source, target, head, num_tokens, 0, L)


def kda(
    x: Tensor, b: Tensor, forget: Tensor, gates: Tensor, weights: KdaWeights, cache: StateCache, batch: StateBatch
) -> Tensor:
    layout = layout_of(x, b, weights, cache)
    out = x.new_empty(len(x), layout.heads * layout.value_dim)
    tables = {"decode": batch.decodes, "verification": batch.verifications, "prefill": batch.prefills}
    for kind, requests in tables.items():
        if len(requests):
            launch(_recur, len(requests) * layout.heads)(
                x, b, forget.contiguous(), gates.contiguous(), out, cache.recurrent, cache.pending, cache.conv,
                requests, weights.conv, weights.a_log, weights.dt_bias, weights.norm, weights.eps,
                weights.min_log_decay, requests.shape[1], kind, layout, num_warps=8, num_stages=1,
            )  # fmt: skip
    return out


def chunked_kda(
    x: Tensor, b: Tensor, forget: Tensor, gates: Tensor, weights: KdaWeights, cache: StateCache, batch: StateBatch
) -> Tensor:
    """As `kda`, with the prefills in chunks."""
    out = kda(x, b, forget, gates, weights, cache, replace(batch, prefills=batch.prefills[:0]))
    if len(batch.chunks):
        prefill(x, b, forget.contiguous(), gates, out, weights, cache, batch, layout_of(x, b, weights, cache))
    return out
