"""A few layers of a model at their real widths, which `check --distributed` runs on the layout and on one rank."""

from dataclasses import replace

from msgspec import structs

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import LayerSpec, ModelSpec
from dist_engine.config.stages import max_stages

REQUESTS = 4
_LONGEST, _STEP_TOKENS = 320, 128


def shortened(config: EngineConfig) -> EngineConfig:
    """Unquantized, since rounding inputs to 8 bits depends on how a GEMM is split. Drafts change no token."""
    ep_ranks = config.tp * config.dp if config.settings.enable_expert_parallel else 1
    return structs.replace(
        config,
        settings=replace(config.settings, load_format="dummy", num_gpu_blocks_override=None),
        model=_few_layers(config.model, config.pp, ep_ranks),
        speculation=None,
        max_num_seqs=min(config.max_num_seqs, REQUESTS),
        max_num_batched_tokens=min(config.max_num_batched_tokens, _STEP_TOKENS),
    ).limited_to(min(config.max_model_len, _LONGEST))


def on_one_rank(config: EngineConfig) -> EngineConfig:
    sizes = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "decode_context_parallel_size")
    alone = dict.fromkeys(sizes, 1) | {"enable_expert_parallel": False, "enforce_eager": True}
    return structs.replace(config, settings=replace(config.settings, **alone))  # type: ignore[arg-type]


def _few_layers(model: ModelSpec, stages: int, ep_ranks: int) -> ModelSpec:
    """The first layer of each kind, after as many copies of the very first as give every stage a layer."""
    kinds = [_kind(layer) for layer in model.layers]
    kept = [index for index, kind in enumerate(kinds) if kinds.index(kind) == index]
    while True:
        places = {index: place for place, index in enumerate(kept)}
        moved = {index: places[kinds.index(kind)] for index, kind in enumerate(kinds)}
        layers = tuple(_lightened(_renumbered(model.layers[index], moved), ep_ranks) for index in kept)
        few = structs.replace(model, layers=layers, quantization=None, draft_layers=(), feature_layers=())
        if len(kept) > 1 and max_stages(few) >= stages:
            return few
        kept.insert(0, 0)


def _kind(layer: LayerSpec) -> LayerSpec:
    return structs.replace(layer, kv_from=layer.kv_from and 0)


def _renumbered(layer: LayerSpec, moved: dict[int, int]) -> LayerSpec:
    return layer if layer.kv_from is None else structs.replace(layer, kv_from=moved[layer.kv_from])


def _lightened(layer: LayerSpec, ep_ranks: int) -> LayerSpec:
    attention, moe, net = layer.attention, layer.moe, layer.delta_net
    if moe:  # every token takes every expert, or rounding would change its choice. One rank can then hold them too.
        count = min(moe.count, max(moe.active, ep_ranks))
        moe = structs.replace(moe, count=count, active=count, groups=1, active_groups=1)
    # On random weights, a larger scale makes attention so sharp that rounding decides which key wins.
    attention = structs.replace(attention, scale=min(attention.scale, 2 * attention.head_dim**-0.5))
    return structs.replace(layer, attention=attention, moe=moe, delta_net=net and structs.replace(net, draft_tokens=0))
