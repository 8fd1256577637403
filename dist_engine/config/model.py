"""One description for every model family, so that no other package reads a config.json."""

from typing import Any, Literal

from msgspec import Struct, structs

from dist_engine.config.quantization import QuantizationSpec


class Rope(Struct, frozen=True):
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
    count: int
    active: int
    width: int
    normalize: bool
    shared_width: int = 0
    scale: float = 1.0
    # Sigmoid scoring comes with a bias on the choice, and rates a group by its best two experts.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    active_groups: int = 1


class MLASpec(Struct, frozen=True):
    """Multi-head latent attention."""

    q_lora_rank: int | None
    kv_lora_rank: int
    nope_dim: int  # a query head's columns that do not rotate
    value_dim: int


class AttentionSpec(Struct, frozen=True, kw_only=True):
    """Layers in which this is equal form a cache group."""

    num_heads: int
    num_kv_heads: int
    head_dim: int  # of a cached key: under MLA, the latent plus the rotary columns
    scale: float
    window: int | None = None
    mla: MLASpec | None = None
    sinks: bool = False  # each head has a learned logit that takes part in the softmax, and has no value
    top_k: int | None = None  # sparse attention: a query sees only so many keys, which an indexer picks
    is_indexer: bool = False  # its heads, all of which are on every rank, only score the keys. It has no values.

    def within(self, max_len: int) -> "AttentionSpec":
        return structs.replace(self, window=self.window if self.window and self.window < max_len else None)


class IndexerSpec(Struct, frozen=True):
    """What picks the keys for sparse attention. It caches small keys of its own, in a cache group of their own."""

    attention: AttentionSpec
    rope: Rope


class DeltaNetSpec(Struct, frozen=True, kw_only=True):
    """The gated delta net, which keeps a recurrent state of a fixed size in place of keys and values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    draft_tokens: int = 0  # the most that a request verifies in a step, and so may have to take back

    def head_parts(self, itemsize: int) -> list[tuple[int, int, int]]:
        """The rows, columns and item size of a value head's state, pending updates and last convolution inputs."""
        keys, values, drafts = self.key_dim, self.value_dim, self.draft_tokens
        # Room for a verification's tokens after four others, so that about every second one writes no state.
        updates, inputs = 4 + 1 + drafts if drafts else 3, drafts + self.conv_taps - 1
        return [(values, keys, 4), (updates, keys + values + 4, 4), (inputs, 2 * keys + values, itemsize)]


class LayerSpec(Struct, frozen=True, kw_only=True):
    attention: AttentionSpec
    rope: Rope
    intermediate_size: int
    moe: MoESpec | None = None  # in place of the MLP, or in Gemma 4 beside it
    delta_net: DeltaNetSpec | None = None  # in place of attention
    kv_from: int | None = None  # the earlier layer whose cache it reads. Such layers come last, and cache nothing.
    k_is_v: bool = False  # one projection gives both the keys and the values
    indexer: IndexerSpec | None = None  # a sparse layer without one reuses the picks of the layer before


class ModelSpec(Struct, frozen=True, kw_only=True):
    architecture: str
    implementation: str  # module:Class, in `dist_engine.models`
    multimodal: bool = False  # of which only the text model is described, and loaded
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
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_scale: float = 1.0
    logits_cap: float | None = None
    quantization: QuantizationSpec | None = None
    # A drafter's layers are numbered after its target's, so that they join the same cache groups.
    draft_layers: tuple[LayerSpec, ...] = ()
    first_layer: int = 0  # in a drafter's description, whose `layers` begin with the target's
    # The layers whose inputs a draft head reads. `num_layers` stands for the last layer's output.
    feature_layers: tuple[int, ...] = ()
    normalizes_last_feature: bool = False  # MTP reads that output after the final norm, and EAGLE-3 before it

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def num_heads(self) -> int:
        """The fewest query heads in any layer."""
        heads = (layer.delta_net.value_heads if layer.delta_net else layer.attention.num_heads for layer in self.layers)
        return min(heads)

    @property
    def num_kv_heads(self) -> int:
        """The fewest KV heads in any layer."""
        return min(layer.attention.num_kv_heads for layer in self.layers)

    @property
    def shortest_window(self) -> int | None:
        return min(filter(None, (layer.attention.window for layer in self.layers + self.draft_layers)), default=None)

    @property
    def notes(self) -> list[str]:
        """For the start-up log."""
        text_only = f"{self.architecture} serves text only: its vision tower and any audio tower are not loaded"
        return [text_only] if self.multimodal else []

    @property
    def has_sinks(self) -> bool:
        return any(layer.attention.sinks for layer in self.layers + self.draft_layers)

    @property
    def mla_prefix(self) -> int:
        """A prefix after which short chunks attend on the latent, sparsely if they can. 0 without MLA."""
        return max((layer.attention.top_k or 2048) if layer.attention.mla else 0 for layer in self.layers)

    @property
    def is_moe(self) -> bool:
        return any(layer.moe for layer in self.layers)

    @property
    def long_rope_after(self) -> int | None:
        return self.layers[0].rope.long_after

    def within(self, max_len: int) -> "ModelSpec":
        """A window that no request can outgrow is no window, and must not rule out a backend."""
        own, drafters = (
            tuple(structs.replace(layer, attention=layer.attention.within(max_len)) for layer in layers)
            for layers in (self.layers, self.draft_layers)
        )
        return structs.replace(self, layers=own, draft_layers=drafters)
