"""One description for every model family, so that no other package reads a config.json."""

from typing import Any, Literal

from msgspec import Struct, structs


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
    layers: tuple[int, ...]
    normalize: bool
    shared_width: int = 0
    scale: float = 1.0
    # Sigmoid scoring comes with a bias on the choice, and rates a group by its best two experts.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    active_groups: int = 1
    float32_router: bool = False


class MLASpec(Struct, frozen=True):
    """Multi-head latent attention."""

    query_rank: int | None
    kv_rank: int
    plain_dim: int  # a query head's columns that do not rotate
    value_dim: int


class Fp8Spec(Struct, frozen=True):
    """The layers' matrices are 8-bit floats. Embeddings, the output head and routers never are."""

    block: tuple[int, int] | None = None  # the rows and columns that share a scale; None is whole rows
    ignored: tuple[str, ...] = ()  # patterns for the layers that stay as they are
    converted: bool = False  # from 16 bits, while loading


class ModelSpec(Struct, frozen=True, kw_only=True):
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int  # of a cached key: under latent attention, the latent plus the rotary columns
    attention_scale: float
    windows: tuple[int | None, ...]  # one for each layer
    norm_eps: float
    activation: str
    rope: Rope
    max_len: int
    dtype: str
    tied_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_scale: float = 1.0
    experts: MoESpec | None = None
    latent: MLASpec | None = None
    fp8: Fp8Spec | None = None

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def within(self, max_len: int) -> "ModelSpec":
        """A window that no request can outgrow is no window, and must not rule out a backend."""
        return structs.replace(self, windows=tuple(size if size and size < max_len else None for size in self.windows))
