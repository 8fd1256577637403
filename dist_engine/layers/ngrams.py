"""The n-gram embedding, which Qwen calls a per-layer embedding (PLE). Every rank computes all of it."""

from itertools import accumulate

import torch
from torch import Tensor

from dist_engine.config.ngrams import NgramSpec
from dist_engine.errors import Refusal
from dist_engine.kernels import registry
from dist_engine.kernels.ngrams import EmbeddingTable, NgramHash, NgramNorms
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.gated_streams import stream_norm_weights
from dist_engine.layers.host_table import HostTable, SavedTable
from dist_engine.layers.linear import MergedLinear, Shard
from dist_engine.layers.source import Slice


class NgramEmbedding:
    """Projects a token's n-grams to one value, and to a key for each stream, which gates that stream's share of it.

    The lookup reads the tokens on the device, and the table from there too. So it needs nothing from the host.
    """

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        model = context.model
        spec = model.layers[index].ngrams
        assert spec is not None
        self._look_up = context.kernels.proven(registry.look_up_ngrams)
        self._gate = context.kernels.proven(registry.gate_ngrams)
        self._add_conv = context.kernels.proven(registry.add_dilated_conv)
        self._hash = _read_hash(context, f"{name}.ple_embedding", spec)
        self._table = self._declare_table(context, f"{name}.ple_embedding.ngram_embedding", spec)
        keys = Shard(f"{name}.key_proj", model.residual_size)
        value = Shard(f"{name}.value_proj", model.hidden_size)
        self.kv_proj = MergedLinear(context, spec.num_heads * spec.head_dim, [keys], [value])
        self._norms = NgramNorms(
            key=stream_norm_weights(context, f"{name}.norm_key"),
            query=stream_norm_weights(context, f"{name}.norm_query"),
            conv=stream_norm_weights(context, f"{name}.norm_conv"),
            eps=model.norm_eps,
        )
        self._filters = context.weights.tensor(Slice(f"{name}.conv1d.weight", (spec.conv_channels, 1, spec.conv_taps)))
        self._dilation = spec.order
        self._cache_id = context.cache_id(index, "ngrams")
        self._group = context.group_of_cache[self._cache_id]

    def _declare_table(self, context: BuildContext, name: str, spec: NgramSpec) -> EmbeddingTable:
        weights = context.weights
        if weights.device.type == "meta":
            return EmbeddingTable(torch.empty(spec.table_rows, spec.head_dim, device="meta"))
        if weights.source:
            saved = SavedTable.find(weights.source, name, spec.table_rows, spec.head_dim)
        else:
            saved = SavedTable.dummy(spec.head_dim, spec.table_format, weights.dtype)
        is_read_by_gpu = weights.device.type == "cuda" and self._look_up is registry.look_up_ngrams
        host_table = HostTable(saved, spec.table_rows, is_read_by_gpu)
        context.host_tables.append(host_table)
        weights.tensors += [host_table.checksums, torch.tensor([saved.scale])]  # for the checksum
        return host_table.table

    def __call__(self, streams: Tensor, batch: ForwardBatch) -> Tensor:
        """Return the streams [tokens, streams * hidden] with the n-grams added."""
        embeddings = self._look_up(
            batch.token_table, batch.token_index, batch.places, self._hash, self._table, streams.dtype
        )
        keys, value = self.kv_proj(embeddings)
        streams, conv_inputs = self._gate(streams, keys, value, self._norms)
        return batch.mix(self._group, self._convolve, batch.caches[self._cache_id], streams, conv_inputs)

    def _convolve(self, tokens: Tensor, histories: Tensor, streams: Tensor, conv_inputs: Tensor) -> Tensor:
        return self._add_conv(streams, conv_inputs, self._filters, self._dilation, histories, tokens)


def _read_hash(context: BuildContext, name: str, spec: NgramSpec) -> NgramHash:
    """The config gives all constants. A checkpoint can repeat them, and its multipliers outrank the config's."""
    weights = context.weights
    constants = {
        "layer_multipliers": spec.multipliers(context.model.vocab_size),
        "ngram_heads_vocab_sizes": list(spec.head_sizes),
        "ngram_heads_offsets": list(accumulate(spec.head_sizes[:-1], initial=0)),
    }
    source = weights.source
    saved = source.host_tensors(f"{name}.") if source else {}
    for key, derived in constants.items():
        if source is None or key not in saved:
            continue
        stored = saved[key]
        is_in_form = stored.shape == (len(derived),) and stored.dtype == "I64"
        if not is_in_form or (key != "layer_multipliers" and source.read(stored).tolist() != derived):
            raise Refusal(f"The weights do not match config.json: {stored.key} is not the int64 {derived}.")
        constants[key] = source.read(stored).tolist()
    multipliers, sizes, starts = (torch.tensor(values, device=weights.device) for values in constants.values())
    weights.tensors.append(multipliers)  # for the checksum
    return NgramHash(multipliers, sizes, starts, spec.end_of_text)
