"""What a family's mapping is, and the parts that several of them share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import AttentionSpec, LayerSpec, MoESpec, Rope
from dist_engine.errors import Refusal


@dataclass(frozen=True)
class Family:
    model_type: str
    implementation: str  # module:Class, in `dist_engine.models`
    layer: Callable[[Json, int], LayerSpec]
    longest: int  # the default of max_position_embeddings
    defaults: Json = field(default_factory=dict)
    fixed: Json = field(default_factory=dict)  # see `refuse_unread_keys`
    extras: Callable[[Json], Json] = lambda config: {}  # further fields of the `ModelSpec`
    activation_key: str = "hidden_act"


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, whose text model is under `text_config`."""

    model_type: str
    text: tuple[Family, ...]  # the first is the default
    text_alias: str | None = None  # the publisher's own model type for the default

    def text_family(self, model_type: str | None) -> Family:
        """The family that `text_config.model_type` names."""
        if model_type in (None, self.model_type, self.text_alias):
            return self.text[0]
        for family in self.text:
            if family.model_type == model_type:
                return family
        raise Refusal(
            f"The text model {model_type!r} is not supported inside a {self.model_type} model.",
            f"Supported there: {', '.join(family.model_type for family in self.text)}.",
        )


def head_dim(config: Json) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def rotary_dim(config: Json) -> int:
    return int(head_dim(config) * (config.get("partial_rotary_factor") or 1.0))


def slides(config: Json, index: int, default: bool) -> bool:
    types = config.get("layer_types")
    return types[index] == "sliding_attention" if types else default


def gqa_layer(
    config: Json,
    window: int | None = None,
    moe: MoESpec | None = None,
    rope: Rope | None = None,
    scale: float | None = None,
) -> LayerSpec:
    """A layer with grouped-query attention."""
    heads, dim = config["num_attention_heads"], head_dim(config)
    attention = AttentionSpec(
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=dim,
        scale=dim**-0.5 if scale is None else scale,
        window=window,
    )
    rope = rope or read_rope(config, dim)
    return LayerSpec(attention=attention, rope=rope, intermediate_size=config["intermediate_size"], moe=moe)


def local_experts(config: Json) -> MoESpec:
    """Experts under the keys that Mixtral introduced."""
    count, active = config["num_local_experts"], config["num_experts_per_tok"]
    return MoESpec(count=count, active=active, width=config["intermediate_size"], normalize=True)
