"""The trials of the kernels that Qwen3.8-Flash-Next adds, at the model's sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.metadata import Sequences
from dist_engine.attention.ngrams import token_table
from dist_engine.buffers import as_int64, upload
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import IndexerSpec, ModelSpec, RecurrenceSpec
from dist_engine.config.ngrams import NgramSpec, TableFormat
from dist_engine.config.quantization import NVFP4
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.delta_net import DeltaNetWeights
from dist_engine.kernels.gated_streams import StreamGates
from dist_engine.kernels.ngrams import NgramHash, NgramNorms
from dist_engine.kernels.proof import Proof, count_differences
from dist_engine.kernels.rotary import HeadNorms
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.layers.host_table import HostTable, SavedTable
from dist_engine.layers.recurrent.base import ROW_ALIGNMENT, LocalHeads
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.fallbacks import Trial
from dist_engine.worker.state_trial import recurrence_proof, run_steps

_TOLERANCE = 0.03  # of any one row of a result
_STREAM_TOKENS = (1, 3, 40, 300)  # which reach every tiling
_TABLE_HEAD_ROWS = 13
_FIRST_NAN_IN_FP8 = 0x7F


class _Random:
    """Random tensors that are the same on every device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)

    def __call__(self, *shape: int) -> Tensor:
        return self.floats(*shape).to(self.dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=torch.int32).to(self.device)


# Takes an implementation of a kernel and its random inputs, and returns a matrix of results.
_Run = Callable[[Callable[..., Any], _Random], Tensor]


def _proof(name: str, kernel: kernels.Kernel[..., Any], run: _Run, dtype: torch.dtype, device: torch.device) -> Proof:
    return Proof(
        name=name,
        run=lambda: run(kernel.on_gpu, _Random(dtype, device)).float(),
        reference=lambda: run(kernel.reference, _Random(dtype, device)).float(),
        tolerance=_TOLERANCE,
        measure=_worst_row_error,
    )


def _worst_row_error(seen: Tensor, wanted: Tensor) -> float:
    return float(((seen - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)).max())


# The residual streams.


def gated_stream_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    if config.model.streams and config.model.streams.gate_rank:
        yield Trial(
            kernels=[kernels.read_gated_streams],
            proofs=stream_proofs(config.model, getattr(torch, config.dtype), device),
            if_failed="The residual streams are gated in torch, which is slower.",
            fallback_fits_in_graphs=True,
        )


def stream_proofs(model: ModelSpec, dtype: torch.dtype, device: torch.device) -> Iterator[Proof]:
    for tokens in _STREAM_TOKENS:
        name = f"The gates' result for {tokens} tokens"
        yield _proof(name, kernels.read_gated_streams, partial(_run_streams, model, tokens), dtype, device)


def _run_streams(model: ModelSpec, tokens: int, read: Callable[..., Any], random: _Random) -> Tensor:
    """Read twice, so that the first's write weights shape the second's streams."""
    spec = model.streams
    assert spec is not None
    width = model.residual_size
    gates = StreamGates(
        norm=random.floats(spec.count, model.hidden_size),
        down=random(spec.projection_size, width) * (spec.count * width**-0.5),
        up=random(width, spec.gate_rank) * (2 * spec.gate_rank**-0.5),
        eps=model.norm_eps,
    )
    first = read(random(tokens, width), None, None, gates)
    second = read(first.streams, random(tokens, model.hidden_size), first.write_weights, gates)
    return torch.cat([first.block_input, second.block_input, second.streams.view(-1, model.hidden_size)])


# The indexer's pools.


def pool_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    """GLM-5.3-Flash expands its pools with the same kernel."""
    spec = next((layer.indexer for layer in config.model.layers if layer.indexer), None)
    if spec is None or spec.entries_per_key == 1:
        return
    yield Trial(
        kernels=[kernels.expand_pools],
        proofs=[expansion_proof(spec, device)],
        if_failed="The indexer's pools are expanded in torch, which is slower.",
        fallback_fits_in_graphs=True,
    )
    if spec.pools_by_mean:
        yield Trial(
            kernels=[kernels.cache_mean_pools],
            proofs=[pooling_proof(spec, getattr(torch, config.dtype), device)],
            if_failed="The indexer's keys are pooled in torch, with no CUDA graphs, which is much slower.",
            fallback_fits_in_graphs=False,
        )


def expansion_proof(spec: IndexerSpec, device: torch.device) -> Proof:
    random = _Random(torch.float32, device)
    tokens = 2 * spec.pool_size
    arguments = (random.integers(-1, 9, tokens, spec.top_k), torch.arange(tokens, device=device).int(), spec.pool_size)
    return Proof(
        name="The expansion of pools",
        run=lambda: kernels.expand_pools.on_gpu(*arguments),
        reference=lambda: kernels.expand_pools.reference(*arguments),
        tolerance=0,
        measure=count_differences,
        if_wrong="has {error:.0f} wrong positions",
    )


def pooling_proof(spec: IndexerSpec, dtype: torch.dtype, device: torch.device) -> Proof:
    return _proof("The pooling kernel's result", kernels.cache_mean_pools, partial(_run_pooling, spec), dtype, device)


def _run_pooling(spec: IndexerSpec, cache_mean_pools: Callable[..., Any], random: _Random) -> Tensor:
    """Return the queries and the pooled keys. Two steps fill the pools, and cut each at another place."""
    size = spec.pool_size
    entries = random(size + 1, size, 1, spec.entry_dim)
    table = random(size * size, spec.rope.dim).float()
    norms = HeadNorms(random.floats(spec.head_dim), random.floats(spec.head_dim), eps=1e-6)
    slots = torch.arange(size * size, dtype=torch.int32, device=random.device)
    is_early = slots % size < slots // size
    results = []
    for step_slots in (slots[is_early], torch.nn.functional.pad(slots[~is_early], (0, 1), value=-1)):
        qk = random(len(step_slots), spec.num_heads + 1, spec.head_dim)
        positions = random.integers(0, len(table), len(qk))
        results.append(cache_mean_pools(qk, entries, positions, step_slots, table, norms, size).flatten(0, 1))
    return torch.cat([*results, entries[:, -1, 0, : spec.head_dim]])


# The n-gram embedding.


def ngram_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    if config.model.ngrams:
        yield Trial(
            kernels=[kernels.look_up_ngrams, kernels.gate_ngrams, kernels.add_dilated_conv],
            proofs=ngram_proofs(config.model, getattr(torch, config.dtype), device),
            if_failed="The n-grams are looked up by the host, with no CUDA graphs, which is much slower.",
            fallback_fits_in_graphs=False,
        )


def ngram_proofs(model: ModelSpec, dtype: torch.dtype, device: torch.device) -> Iterator[Proof]:
    """In every format, since the checkpoint decides that, and has not been read yet."""
    spec = model.ngrams[0]
    for table_format in get_args(TableFormat):
        if table_format != "nvfp4" or spec.head_dim % NVFP4.group == 0:
            run = partial(_run_lookup, spec, model.vocab_size, table_format)
            yield _proof(f"The lookup in a table of {table_format}", kernels.look_up_ngrams, run, dtype, device)
    yield _proof("The n-grams' gate", kernels.gate_ngrams, partial(_run_gate, model), dtype, device)
    yield _proof("The n-grams' convolution", kernels.add_dilated_conv, partial(_run_conv, spec), dtype, device)


def _run_lookup(
    spec: NgramSpec, vocab_size: int, table_format: TableFormat, look_up: Callable[..., Any], random: _Random
) -> Tensor:
    """Look up one request's tokens in a small table, which lies in host memory as the real one will."""
    device = random.device
    saved = SavedTable.dummy(spec.head_dim, table_format, random.dtype)._replace(scale=0.5)
    host = HostTable(saved, spec.num_heads * _TABLE_HEAD_ROWS, is_read_by_gpu=device.type == "cuda", is_private=True)
    for data, _, _ in host.pieces:
        signs = 0x80 * random.integers(0, 2, *data.shape)
        codes = random.integers(0, _FIRST_NAN_IN_FP8, *data.shape) + signs
        data.copy_(random(*data.shape) if data.is_floating_point() else codes)
    if host.is_read_by_gpu:
        host.memory.pin(lambda done: None)

    token_ids = random.integers(0, vocab_size, 12)
    token_ids[6] = spec.end_of_text
    places = np.arange(len(token_ids) - 2)  # two tokens of another request come first
    token_index, token_places = upload(device, as_int64(places + 2), places)
    ngrams = NgramHash(
        multipliers=torch.tensor(spec.multipliers(vocab_size), device=device),
        head_sizes=torch.full((spec.num_heads,), _TABLE_HEAD_ROWS, device=device),
        head_starts=torch.arange(spec.num_heads, device=device) * _TABLE_HEAD_ROWS,
        end_of_text=spec.end_of_text,
    )
    embeddings = look_up(token_ids, token_index, token_places, ngrams, host.table, random.dtype)
    return embeddings.view(-1, spec.head_dim).cpu()  # which waits, so that the table outlives the kernel


def _run_gate(model: ModelSpec, gate: Callable[..., Any], random: _Random) -> Tensor:
    key, query, conv = random.floats(3, model.num_streams, model.hidden_size)
    norms = NgramNorms(key, query, conv, model.norm_eps)
    keys, value = random(5, model.residual_size + model.hidden_size).tensor_split([model.residual_size], dim=1)
    return torch.cat(gate(random(5, model.residual_size), keys, value, norms))


def _run_conv(spec: NgramSpec, add_conv: Callable[..., Any], random: _Random) -> Tensor:
    """Take two requests through prefills, decodes and a snapshot."""
    ring_rows, channels = spec.history_shape
    histories = torch.zeros(4, ring_rows, channels, dtype=random.dtype, device=random.device)
    filters = random(channels, 1, spec.conv_taps)
    # Each request's tokens, and the entries that it reads and writes.
    steps = [[(ring_rows + 2, 0, 1), (1, 0, 2)], [(1, 1, 1), (3, 2, 2)], [(1, 1, 3), (ring_rows, 2, 2)]]
    steps.append([(ring_rows, 3, 3), (2, 2, 0)])
    lengths = np.zeros(2, dtype=np.int64)
    outputs = []
    for step in map(np.array, steps):
        lengths = lengths + step[:, 0]
        (tokens,) = upload(random.device, token_table(Sequences.numbered(step[:, 0], lengths), step[:, 1:]))
        streams, x = random(2, len(tokens), channels)
        outputs.append(add_conv(streams, x, filters, spec.order, histories, tokens))
    return torch.cat(outputs)


# The delta net.


def sigmoid_delta_net_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    spec = config.model.recurrence
    if spec and spec.has_sigmoid_gate:
        yield Trial(
            kernels=[kernels.gated_delta_net],
            proofs=[delta_net_proof(spec, LocalHeads.of(spec, rank), getattr(torch, config.dtype), device)],
            if_failed="The delta net runs in torch, with no CUDA graphs, which is much slower.",
            fallback_fits_in_graphs=False,
        )


def delta_net_proof(spec: RecurrenceSpec, heads: LocalHeads, dtype: torch.dtype, device: torch.device) -> Proof:
    def run(delta_net: Callable[..., Tensor], reject_drafts: Callable[..., None]) -> Tensor:
        random = _Random(dtype, device)
        num_heads = len(heads.value)
        channels = 2 * len(heads.key) * spec.key_dim + num_heads * spec.value_dim
        widths = [channels + num_heads * spec.value_dim, 2 * num_heads + -2 * num_heads % ROW_ALIGNMENT]
        weights = DeltaNetWeights(
            conv=random(channels, 1, spec.conv_taps) / 2,
            a_log=random.floats(num_heads) - 2,
            dt_bias=random.floats(num_heads),
            norm=random.floats(spec.value_dim),
            eps=1e-6,
            key_heads=len(heads.key),
            group=heads.group,
            offset=heads.offset,
            has_sigmoid_gate=spec.has_sigmoid_gate,
        )

        def advance(num_tokens: int, cache: StateCache, batch: StateBatch) -> Tensor:
            return delta_net(*random(num_tokens, sum(widths)).split(widths, dim=1), weights, cache, batch)

        return run_steps(spec, num_heads, dtype, device, advance, reject_drafts)

    return recurrence_proof("The delta net's result", kernels.gated_delta_net, run)
