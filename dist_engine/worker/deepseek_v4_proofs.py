"""The trials of DeepSeek-V4's kernels, at the rank's sizes: those around its attention, and its router."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dist_engine.attention.shapes import RankShapes, cache_shard
from dist_engine.cache.spec import layer_caches
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import LayerSpec, MoESpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.compressed import KeyChoice, LayerCaches, PagedEntries, Pooling, Tokens
from dist_engine.kernels.proof import Proof, count_differences
from dist_engine.parallel.layout import ParallelRank, TokenLayout, ceil_div
from dist_engine.worker.fallbacks import Trial

# Of the worst row. In an FP8 cache, a number can round the other way by an eighth of itself.
_TOLERANCE = 0.05
_ROUTER_TOLERANCE = 1e-3
_EPS = 1e-6
_NUM_REQUESTS = 2


def compressed_attention_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    layers = config.model.layers + config.model.draft_layers
    kinds = {layer.attention: layer for layer in layers if layer.attention.compressed}
    steps = (CompressedStep(config, rank, layer, device) for layer in kinds.values())
    if kinds:
        yield Trial(
            kernels=[kernels.rotate_and_store, kernels.pool_entries, kernels.list_slots, kernels.finish_heads],
            proofs=(proof for step in steps for proof in step.proofs()),
            if_failed="Compressed caches are written and read in torch, with no CUDA graphs, which is much slower.",
            fallback_fits_in_graphs=False,
        )


def router_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    specs = dict.fromkeys(layer.moe for layer in config.model.layers)
    proofs = [router_proof(spec, device) for spec in specs if spec and spec.scoring == "sqrt_softplus"]
    if proofs:
        yield Trial(
            kernels=[kernels.select_experts],
            proofs=proofs,
            if_failed="The router chooses experts in torch, which is slower.",
            fallback_fits_in_graphs=True,
        )


def router_proof(spec: MoESpec, device: torch.device) -> Proof:
    random = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(9, spec.count, generator=random).to(device)
    bias = None
    listed = None
    if spec.by_token_id:
        listed = torch.randint(spec.count, (len(logits), spec.active), generator=random, dtype=torch.int32).to(device)
        listed[0] = listed[0, 0].clone()
    else:
        bias = torch.randn(spec.count, generator=random).to(device)

    def weights_by_expert(select: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
        ids, weights = select(logits, bias, spec, None, False, listed)
        return torch.zeros_like(logits).scatter_(1, ids.long(), weights)

    return Proof(
        name="The router's choice",
        run=lambda: weights_by_expert(kernels.select_experts.on_gpu),
        reference=lambda: weights_by_expert(kernels.select_experts.reference),
        tolerance=_ROUTER_TOLERANCE,
    )


def _worst_row_error(seen: Tensor, wanted: Tensor) -> float:
    """Against the typical row that is not zero, so that one wrong or stray row cannot hide among the others."""
    sizes = wanted.norm(dim=1)
    return float((seen - wanted).norm(dim=1).max() / sizes[sizes > 0].mean())


def _stacked_rows(*tensors: Tensor | None) -> Tensor:
    """Return the rows of all these in one float32 matrix, padded with zeros."""
    matrices = [tensor.float().flatten(0, -2) for tensor in tensors if tensor is not None]
    width = max(matrix.shape[1] for matrix in matrices)
    return torch.cat([torch.nn.functional.pad(matrix, (0, width - matrix.shape[1])) for matrix in matrices])


class CompressedStep:
    """One layer's random inputs: a prompt that outgrows the window and two pools, a short one, and padding."""

    def __init__(self, config: EngineConfig, rank: ParallelRank, layer: LayerSpec, device: torch.device) -> None:
        self._config = config
        self._rank = rank
        self._layer = layer
        self._device = device
        self._dtype = getattr(torch, config.dtype)
        self._random = torch.Generator().manual_seed(0)
        attention = layer.attention
        self._window = attention.window or config.max_model_len
        self._pool_size = attention.pooling.size if attention.pooling else 0
        layout = TokenLayout.of(config)
        self._length = max(self._window, 2 * self._pool_size, layout.interleave * layout.dcp) + 7
        self._request_blocks = ceil_div(layout.blocks_for(self._length), 4) * 4  # so that the tables are aligned
        rows = [1] * self._length + [0] * 5 + [-1]
        positions = [*range(self._length), *range(5), 0]
        self._tokens = Tokens(self._ints(rows), self._ints(positions))
        self._num_tokens = len(rows)

        angles = self._randn(self._length, layer.rope.dim // 2, dtype=torch.float32)
        self._rope_table = torch.cat([angles.cos(), angles.sin()], dim=1)
        num_heads = len(RankShapes.of(config, rank, attention).own.query)
        self._q = self._randn(self._num_tokens, num_heads, attention.head_dim)
        self._kv = self._randn(self._num_tokens, attention.head_dim)
        self._kv_norm = self._randn(attention.head_dim)
        indexer = layer.indexer
        self._indexer_q = self._randn(self._num_tokens, indexer.num_heads, indexer.head_dim) if indexer else None
        self._pool_inputs = None
        self._poolings: list[Pooling] = []
        if attention.pooling:
            self._pool_inputs = self._randn(self._num_tokens, attention.pooling.input_width)
            first_column = 0
            for dim in filter(None, (attention.head_dim, attention.pooling.indexer_dim)):
                width = attention.pooling.pools_per_entry * dim
                position_bias = self._randn(self._pool_size, width, dtype=torch.float32)
                self._poolings.append(Pooling(first_column, position_bias, self._randn(dim)))
                first_column += 2 * width

    def proofs(self) -> Iterator[Proof]:
        def proof(kernel: kernels.Kernel[..., Any], run: Callable[[Any], Tensor], is_exact: bool = False) -> Proof:
            return Proof(
                name=f"The result of kernel {kernel.triton}",
                run=lambda: run(kernel.on_gpu),
                reference=partial(run, kernel.reference),
                tolerance=0 if is_exact else _TOLERANCE,
                measure=count_differences if is_exact else _worst_row_error,
                if_wrong="is wrong in {error:.0f} places" if is_exact else Proof.if_wrong,
            )

        yield proof(kernels.rotate_and_store, self._stored)
        if self._poolings:
            yield proof(kernels.pool_entries, self._pooled)
        yield proof(kernels.list_slots, self._listed, is_exact=True)
        yield proof(kernels.finish_heads, self._finished)

    def _ints(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(self._device)

    def _randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self._device, dtype or self._dtype)

    def _empty_caches(self) -> LayerCaches:
        """Return caches in one memory, each with its blocks in another order."""
        config = self._config
        specs = list(layer_caches(self._layer))
        num_blocks = 1 + _NUM_REQUESTS * self._request_blocks
        random = torch.Generator().manual_seed(0)
        orders = [1 + torch.randperm(num_blocks - 1, generator=random).view(_NUM_REQUESTS, -1) for _ in specs]
        tables = self._ints(torch.cat(orders, dim=1)).chunk(len(specs), dim=1)
        sizes = [num_blocks * sum(spec.block_bytes(config, self._rank)) for spec in specs]
        memories = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._device).split(sizes)
        caches = {}
        for spec, table, memory in zip(specs, tables, memories, strict=True):
            dtype = getattr(torch, spec.tensors[0].dtype(config))
            entries = memory.view(dtype).view(num_blocks, spec.entries_per_block(config), 1, -1)
            caches[spec.name] = PagedEntries(entries, table, cache_shard(config, self._rank, spec))
        return LayerCaches.by_name(caches)

    def _store(self, rotate_and_store: Callable[..., Any], caches: LayerCaches) -> tuple[Tensor, Tensor | None]:
        projected = (self._q, self._kv, self._indexer_q, self._pool_inputs)
        return rotate_and_store(*projected, self._tokens, caches, self._rope_table, self._kv_norm, _EPS)

    def _stored(self, rotate_and_store: Callable[..., Any]) -> Tensor:
        caches = self._empty_caches()
        queries = self._store(rotate_and_store, caches)
        return _stacked_rows(*queries, *(cache.entries for cache in caches if cache))

    def _pooled(self, pool_entries: Callable[..., None]) -> Tensor:
        caches = self._empty_caches()
        self._store(kernels.rotate_and_store.reference, caches)
        pool_entries(self._rope_table, self._tokens, caches, self._poolings, _EPS)
        # The window is there since this rank may own no pool.
        return _stacked_rows(*(cache.entries for cache in (caches.window, caches.pooled, caches.indexer) if cache))

    def _listed(self, list_slots: Callable[..., None]) -> Tensor:
        tokens = self._tokens._replace(rows=self._tokens.rows.clamp(min=0))
        top_k = self._layer.attention.top_k
        num_pools = self._length // self._pool_size if self._pool_size else 0
        top_k_indices = None
        if top_k:  # some name no pool, and some an unfinished one
            random = torch.Generator().manual_seed(0)
            top_k_indices = self._ints(torch.randint(-1, num_pools + 1, (self._num_tokens, top_k), generator=random))
        slots = self._ints(torch.full((self._num_tokens, self._window + (top_k or num_pools)), -1))
        counts = torch.full_like(tokens.rows, -1)
        list_slots(slots, counts, tokens, self._empty_caches(), KeyChoice(self._window, self._pool_size, top_k_indices))
        return torch.cat([slots, counts.unsqueeze(1)], dim=1)

    def _finished(self, finish_heads: Callable[..., Tensor]) -> Tensor:
        lse = self._q[:, :, 0].float().contiguous()
        sinks = self._q[0, :, 1].float().contiguous()
        return _stacked_rows(finish_heads(self._q, lse, sinks, self._tokens.positions, self._rope_table, self._dtype))
