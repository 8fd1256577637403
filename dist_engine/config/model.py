"""One description for every model family, so that no other package reads a config.json."""

from typing import Any, Literal

from msgspec import Struct, structs

from dist_engine.config.ngrams import NgramSpec
from dist_engine.config.quantization import QuantizationSpec

# Verification has room for this many pending updates beside its own, so that about every second one writes no state.
_PENDING_BEFORE_VERIFICATION = 4
_PENDING_WITHOUT_DRAFTS = 3
# A pending update ends in so many numbers, for a decay that is one number, padding, and the count of updates.
UPDATE_TRAILER = 4
# cuBLAS takes slower kernels unless a result's rows have a multiple of so many columns.
_ALIGNED_COLUMNS = 8


class Rope(Struct, frozen=True):
    """A layer's rotary position embedding."""

    kind: str
    theta: float
    dim: int  # how many of a head's columns rotate
    interleaved: bool  # pairs are neighbours, where the default pairs the two halves
    scaling: dict[str, Any]  # the kind's own keys, under transformers' names

    @property
    def long_after(self) -> int | None:
        """Under LongRoPE, a request longer than this uses the long factors for all its tokens."""
        return self.scaling["original_max_position_embeddings"] if self.kind == "longrope" else None


class MoESpec(Struct, frozen=True, kw_only=True):
    """A layer's mixture of experts."""

    count: int  # routed experts
    active: int  # the top k: how many of them a token goes to
    width: int  # an expert's intermediate size
    normalize: bool  # whether a token's top-k weights are scaled to sum to 1
    shared_width: int = 0  # the intermediate size of the shared experts together
    scale: float = 1.0  # a factor on the top-k weights
    # All but softmax select by biased scores. Under sigmoid, a group's score is the sum of its best two.
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    by_token_id: bool = False  # a table lists each token's experts, and the scores only weigh them
    # The experts form this many groups, and a token's come from the `active_groups` with the best scores.
    groups: int = 1
    active_groups: int = 1
    latent_size: int | None = None  # the width in which the routed experts work, if not the hidden size


class MLASpec(Struct, frozen=True):
    """Multi-head latent attention."""

    q_lora_rank: int | None
    kv_lora_rank: int
    nope_dim: int  # a query head's columns that do not rotate
    value_dim: int


class PoolingSpec(Struct, frozen=True, kw_only=True):
    """How each pool of tokens is compressed into one cached entry, and into one key for any indexer."""

    size: int  # a power of two
    overlaps: bool  # an entry also reads the pool before its own
    head_dim: int
    indexer_dim: int  # 0 with no indexer

    @property
    def pools_per_entry(self) -> int:
        return 2 if self.overlaps else 1

    @property
    def input_width(self) -> int:
        """What a token gives the pools that read it: values and gates."""
        return 2 * self.pools_per_entry * (self.head_dim + self.indexer_dim)

    @property
    def value_dim(self) -> int:
        return self.head_dim


class CompressedAttentionSpec(Struct, frozen=True, kw_only=True):
    """DeepSeek-V4's attention. All heads share one entry as key and value, and see pooled entries beside the window."""

    q_lora_rank: int
    output_groups: int  # of heads, each of which is first projected to `output_rank`
    output_rank: int
    pooling: PoolingSpec | None


class AttentionSpec(Struct, frozen=True, kw_only=True):
    """A layer's attention. Layers with equal specs form a cache group."""

    num_heads: int
    num_kv_heads: int
    head_dim: int  # of a cached key: under MLA, the latent plus the rotary columns
    scale: float
    window: int | None = None
    mla: MLASpec | None = None
    sinks: bool = False  # each head has a learned logit that takes part in the softmax, and has no value
    top_k: int | None = None  # sparse attention: a query sees only so many keys, which an indexer selects
    compressed: CompressedAttentionSpec | None = None  # then `top_k` counts pooled entries

    @property
    def pooling(self) -> PoolingSpec | None:
        return self.compressed.pooling if self.compressed else None

    @property
    def is_latent(self) -> bool:
        """Whether one cached tensor serves all heads, as keys and as values."""
        return self.mla is not None or self.compressed is not None

    @property
    def value_dim(self) -> int:
        """The width of a cached value. Under MLA that is the latent, which is the first part of a key."""
        return self.mla.kv_lora_rank if self.mla else self.head_dim

    def within(self, max_len: int) -> "AttentionSpec":
        """This spec, without its window if no request of `max_len` tokens can outgrow that."""
        if self.window and self.window < max_len:
            return self
        return structs.replace(self, window=None)


class IndexerSpec(Struct, frozen=True, kw_only=True):
    """Selects the top-k keys for sparse attention. It caches one small key for a token. Every rank has all heads."""

    num_heads: int
    head_dim: int
    top_k: int
    rope: Rope
    pool_size: int = 1  # above 1, it scores one key for so many tokens, and `top_k` counts those pools
    caches_only_pools: bool = False  # its cache has an entry for each pool, and none for a token
    pools_by_mean: bool = False  # in place of learned gates

    @property
    def entries_per_key(self) -> int:
        """How many entries of its cache lie between two keys that it scores."""
        return 1 if self.caches_only_pools else self.pool_size

    @property
    def entry_dim(self) -> int:
        """The width of what a token caches: its key, and for pooling its gates or its RoPE angles too."""
        if self.pools_by_mean:
            return self.head_dim + self.rope.dim
        return self.head_dim if self.entries_per_key == 1 else 2 * self.head_dim

    @property
    def value_dim(self) -> int:
        """It only scores keys, and has no values."""
        return 0


class RecurrenceSpec(Struct, frozen=True, kw_only=True):
    """A mixer that keeps a recurrent state of a fixed size in place of keys and values."""

    kind: Literal["delta_net", "mamba2", "kda"] = "delta_net"
    key_heads: int  # Mamba-2's groups
    value_heads: int
    key_dim: int  # Mamba-2's state size
    value_dim: int
    conv_taps: int
    min_log_decay: float | None = None  # in KDA
    has_sigmoid_gate: bool = False  # on a delta net's output, in place of SiLU
    draft_tokens: int = 0  # the most that a request verifies in a step, and so may have to take back

    @property
    def head_shapes(self) -> list[tuple[int, int]]:
        """The shapes of a value head's state, of its pending updates and of its last convolution inputs."""
        if self.draft_tokens:
            num_pending = _PENDING_BEFORE_VERIFICATION + 1 + self.draft_tokens
        else:
            num_pending = _PENDING_WITHOUT_DRAFTS
        update_size = self.key_dim + self.value_dim + UPDATE_TRAILER  # a key and the values' change
        if self.kind == "kda":  # a decay for each key channel
            update_size += self.key_dim
        num_conv_inputs = self.draft_tokens + self.conv_taps - 1
        conv_channels = 2 * self.key_dim + self.value_dim  # a query, a key and a value
        return [(self.value_dim, self.key_dim), (num_pending, update_size), (num_conv_inputs, conv_channels)]


class LayerSpec(Struct, frozen=True, kw_only=True):
    """One decoder layer: a mixer, a feed-forward part, or both."""

    attention: AttentionSpec
    rope: Rope
    intermediate_size: int  # 0 with no MLP
    has_mixer: bool = True
    is_gated: bool = True  # whether its MLP or experts have a gate projection
    moe: MoESpec | None = None  # in place of the MLP, or in Gemma 4 beside it
    recurrence: RecurrenceSpec | None = None  # in place of attention
    kv_from: int | None = None  # the earlier layer whose cache it reads. Such layers come last, and cache nothing.
    k_is_v: bool = False  # one projection gives both the keys and the values
    indexer: IndexerSpec | None = None  # a sparse layer without one reuses the previous layer's top-k indices
    ngrams: NgramSpec | None = None  # which the layer begins by adding

    @property
    def num_heads(self) -> int:
        """The heads that TP splits: attention's query heads, or a recurrence's value heads."""
        return self.recurrence.value_heads if self.recurrence else self.attention.num_heads

    @property
    def attends(self) -> bool:
        return self.has_mixer and self.recurrence is None

    @property
    def has_feed_forward(self) -> bool:
        return bool(self.intermediate_size or self.moe)


class StreamsSpec(Struct, frozen=True, kw_only=True):
    """Several residual streams, which hyper-connections either mix (mHC) or gate."""

    count: int
    sinkhorn_iterations: int = 0  # in mHC
    eps: float = 0.0  # in mHC
    gate_rank: int = 0  # above 0, the streams are read through low-rank gates, and do not mix

    @property
    def projection_size(self) -> int:
        """The outputs of the gates' first projection: their rank, a write weight for each stream, and padding."""
        return -(-(self.gate_rank + self.count) // _ALIGNED_COLUMNS) * _ALIGNED_COLUMNS


class RoutingFormat(Struct, frozen=True):
    """How one token's routed experts are reported."""

    shape: tuple[int, int]  # layers, top k
    dtype: str


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A whole model, or a drafter."""

    architecture: str
    implementation: str  # module:Class, in `dist_engine.models`
    multimodal: bool = False  # if so, this describes its text model
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    activation: str
    max_len: int
    dtype: str
    tied_embeddings: bool
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # for a family that has it in only some sizes
    per_layer_input_size: int = 0  # the width of each layer's own token embedding
    streams: StreamsSpec | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_scale: float = 1.0
    logits_cap: float | None = None
    quantization: QuantizationSpec | None = None
    # A drafter's layers are numbered after its target's, so that they join the same cache groups.
    draft_layers: tuple[LayerSpec, ...] = ()
    first_layer: int = 0  # of a drafter: where its own layers start, since `layers` begins with the target's
    # The layers whose inputs a draft head reads. `num_layers` stands for the last layer's output.
    feature_layers: tuple[int, ...] = ()
    # MTP reads that output after the final norm. EAGLE-3, and an MTP head with several streams, read it before.
    normalizes_last_feature: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def num_heads(self) -> int:
        """The fewest query heads in any layer."""
        return min(layer.num_heads for layer in self.layers)

    @property
    def num_kv_heads(self) -> int:
        """The fewest KV heads in any layer."""
        return min(layer.attention.num_kv_heads for layer in self.layers)

    @property
    def shortest_window(self) -> int | None:
        windows = [layer.attention.window for layer in self.layers + self.draft_layers if layer.attention.window]
        return min(windows, default=None)

    @property
    def has_sinks(self) -> bool:
        return any(layer.attention.sinks for layer in self.layers + self.draft_layers)

    @property
    def long_prefix(self) -> int:
        """A context length after which a short chunk attends sparsely, or on MLA's latent. 0 if it does neither."""
        specs = [layer.attention for layer in self.layers if not layer.attention.compressed]
        return max((spec.top_k or 2048 for spec in specs if spec.mla or spec.top_k), default=0)

    @property
    def is_moe(self) -> bool:
        return any(layer.moe for layer in self.layers)

    @property
    def routing(self) -> RoutingFormat:
        """For a model with experts."""
        specs = [layer.moe for layer in self.layers if layer.moe]
        dtype = "uint8" if max(spec.count for spec in specs) <= 256 else "int32"
        return RoutingFormat((self.num_layers, max(spec.active for spec in specs)), dtype)

    @property
    def routed_size(self) -> int:
        """The width of a token as the routed experts take it."""
        latent_sizes = (layer.moe.latent_size for layer in self.layers if layer.moe)
        return next(latent_sizes, None) or self.hidden_size

    @property
    def recurrence(self) -> RecurrenceSpec | None:
        """That of the recurrent layers, which are all alike."""
        return next((layer.recurrence for layer in self.layers if layer.recurrence), None)

    @property
    def ngrams(self) -> list[NgramSpec]:
        return [layer.ngrams for layer in self.layers if layer.ngrams]

    @property
    def host_table_bytes(self) -> int:
        """What the n-gram tables take of a host's memory, if it holds all the layers."""
        return sum(spec.table_bytes for spec in self.ngrams)

    @property
    def num_streams(self) -> int:
        return self.streams.count if self.streams else 1

    @property
    def residual_size(self) -> int:
        """The width of all residual streams together."""
        return self.num_streams * self.hidden_size

    @property
    def pool_size(self) -> int:
        """The tokens that an indexer pools into one key, which must lie together in one rank's block."""
        layers = self.layers + self.draft_layers
        return max((layer.indexer.pool_size for layer in layers if layer.indexer), default=1)

    @property
    def most_tokens_per_entry(self) -> int:
        """The largest pool that attention compresses into one entry."""
        poolings = [layer.attention.pooling for layer in self.layers + self.draft_layers]
        return max((pooling.size for pooling in poolings if pooling), default=1)

    @property
    def long_rope_after(self) -> int | None:
        return self.layers[0].rope.long_after

    def within(self, max_len: int) -> "ModelSpec":
        """This model without the windows that no request can outgrow, so that they rule out no backend."""

        def limited(layers: tuple[LayerSpec, ...]) -> tuple[LayerSpec, ...]:
            return tuple(structs.replace(layer, attention=layer.attention.within(max_len)) for layer in layers)

        return structs.replace(self, layers=limited(self.layers), draft_layers=limited(self.draft_layers))
