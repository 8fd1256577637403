"""A few layers of a model at their real widths, which `check --distributed` runs on the layout and on one rank."""

from dataclasses import replace

from msgspec import structs

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import LayerSpec, ModelSpec
from dist_engine.config.stages import max_stages

REQUESTS = 4  # that the check runs on each replica
_MAX_MODEL_LEN = 320
_STEP_TOKENS = 128
_NGRAM_HEAD_ROWS = 1000


def shortened(config: EngineConfig) -> EngineConfig:
    """The same layout, for a few layers with random weights.

    They are unquantized, since rounding inputs to 8 bits depends on how a GEMM is split. There is no drafter, since
    drafts change no token.
    """
    return structs.replace(
        config,
        settings=replace(config.settings, load_format="dummy", num_gpu_blocks_override=None),
        model=_few_layers(config.model, config.pp, config.ep_size),
        speculation=None,
        eplb=None,
        max_num_seqs=min(config.max_num_seqs, REQUESTS),
        max_num_batched_tokens=min(config.max_num_batched_tokens, _STEP_TOKENS),
    ).limited_to(min(config.max_model_len, _MAX_MODEL_LEN))


def on_one_rank(config: EngineConfig) -> EngineConfig:
    """The reference for a layout: the same model with no parallelism and no CUDA graphs."""
    settings = replace(
        config.settings,
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        data_parallel_size=1,
        decode_context_parallel_size=1,
        enable_expert_parallel=False,
        enforce_eager=True,
    )
    return structs.replace(config, settings=settings)


def _few_layers(model: ModelSpec, stages: int, ep_ranks: int) -> ModelSpec:
    """The first layer of each kind. Copies of layer 0 go in front until there are two, and enough for the stages."""
    kinds = [_kind(layer) for layer in model.layers]
    first_of_kind = [kinds.index(kind) for kind in kinds]  # for each layer
    kept = sorted(set(first_of_kind))
    while True:
        new_index = {index: position for position, index in enumerate(kept)}
        layers = []
        for index in kept:
            layer = _lightened(model.layers[index], ep_ranks)
            if layer.kv_from is not None:
                layer = structs.replace(layer, kv_from=new_index[first_of_kind[layer.kv_from]])
            layers.append(layer)
        few = structs.replace(model, layers=tuple(layers), quantization=None, draft_layers=(), feature_layers=())
        if len(kept) > 1 and max_stages(few) >= stages:
            return few
        kept.insert(0, 0)


def _kind(layer: LayerSpec) -> LayerSpec:
    """The layer without the number of the one whose cache it reads, so that like layers are equal."""
    return layer if layer.kv_from is None else structs.replace(layer, kv_from=0)


def _lightened(layer: LayerSpec, ep_ranks: int) -> LayerSpec:
    """The layer without what would let rounding change its result by much."""
    # On random weights, a larger scale makes attention so sharp that rounding decides which key wins.
    scale = min(layer.attention.scale, 2 * layer.attention.head_dim**-0.5)
    layer = structs.replace(layer, attention=structs.replace(layer.attention, scale=scale))
    if layer.moe:
        # Every token takes every expert, or rounding would change its top k. One rank can then hold them all too.
        count = min(layer.moe.count, max(layer.moe.active, ep_ranks))
        moe = structs.replace(layer.moe, count=count, active=count, groups=1, active_groups=1)
        moe = structs.replace(moe, by_token_id=False)  # such a layer could begin no stage
        layer = structs.replace(layer, moe=moe)
    if layer.recurrence:
        layer = structs.replace(layer, recurrence=structs.replace(layer.recurrence, draft_tokens=0))
    if layer.ngrams:
        ngrams = structs.replace(layer.ngrams, min_head_rows=_NGRAM_HEAD_ROWS, table_format="floats", draft_tokens=0)
        layer = structs.replace(layer, ngrams=ngrams)
    return layer
