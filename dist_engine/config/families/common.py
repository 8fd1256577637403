"""`Family` and `MultimodalFamily`, and the readers of config.json that several families share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import AttentionSpec, LayerSpec, ModelSpec, MoESpec, Rope
from dist_engine.errors import Refusal


def like_last_layer(config: Json, target: ModelSpec) -> ModelSpec:
    """An MTP head whose layer is the target's last, with attention. It reuses no other layer's top-k indices."""
    layer = structs.replace(target.layers[-1], recurrence=None, indexer=target.layers[0].indexer)
    return structs.replace(target, layers=(layer,))


@dataclass(frozen=True)
class MtpHead:
    """The draft head that a family's checkpoints can hold."""

    implementation: str  # module:Class, in `dist_engine.models`
    # Takes the config, as `read_layer` does, and the target. Returns the head as a model of one layer.
    describe: Callable[[Json, ModelSpec], ModelSpec] = like_last_layer
    count_key: str = "num_nextn_predict_layers"
    default_count: int = 0


@dataclass(frozen=True, kw_only=True)
class Family:
    """How to read the config.json of one `model_type`."""

    model_type: str
    implementation: str  # module:Class, in `dist_engine.models`
    read_layer: Callable[[Json, int], LayerSpec]  # takes the config and the layer's index
    max_positions: int  # the default of max_position_embeddings
    defaults: Json = field(default_factory=dict)  # what transformers gives the keys that a file leaves out
    # The values of a key that we compute. Any other is refused. None frees a key that other families refuse.
    fixed: Json = field(default_factory=dict)
    extras: Callable[[Json], Json] = lambda config: {}  # further fields of the `ModelSpec`
    respelled: Callable[[Json], Json] = lambda config: config  # gives it the keys that all families have
    activation_key: str = "hidden_act"
    mtp: MtpHead | None = None
    supports_lora: bool = True
    nondeterministic_part: str | None = None  # what has no batch-invariant kernel, such as "KDA layers"


@dataclass(frozen=True)
class MultimodalFamily:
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
    """Whether a layer has a sliding window. `default` is for a config with no `layer_types`."""
    layer_types = config.get("layer_types")
    if not layer_types:
        return default
    return layer_types[index] == "sliding_attention"


def gqa_layer(
    config: Json,
    window: int | None = None,
    moe: MoESpec | None = None,
    rope: Rope | None = None,
    scale: float | None = None,
) -> LayerSpec:
    """A layer with grouped-query attention."""
    heads = config["num_attention_heads"]
    dim = head_dim(config)
    attention = AttentionSpec(
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=dim,
        scale=dim**-0.5 if scale is None else scale,
        window=window,
    )
    rope = rope or read_rope(config, dim)
    return LayerSpec(attention=attention, rope=rope, intermediate_size=config["intermediate_size"], moe=moe)


def mixtral_experts(config: Json) -> MoESpec:
    """Experts under the keys that Mixtral introduced."""
    return MoESpec(
        count=config["num_local_experts"],
        active=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        normalize=True,
    )
