"""Splits a model's layers into pipeline stages."""

from itertools import accumulate, pairwise

from dist_engine.config.model import LayerSpec, ModelSpec


def legal_cuts(model: ModelSpec) -> list[int]:
    """The layers that a later stage can begin with. Layers that share a cache stay together."""
    shared = [
        range(layer.kv_from + 1, index + 1) for index, layer in enumerate(model.layers) if layer.kv_from is not None
    ]
    return [index for index in range(1, model.num_layers) if not any(index in each for each in shared)]


def split_layers(model: ModelSpec, stages: int) -> list[range]:
    """Each stage takes the layers that bring it closest to an equal share of the cost that is left."""
    before = list(accumulate((_cost(layer, model.hidden_size) for layer in model.layers), initial=0))
    head = model.vocab_size * model.hidden_size + sum(_cost(layer, model.hidden_size) for layer in model.draft_layers)
    cuts, starts = legal_cuts(model), [0]
    for left in range(stages, 1, -1):
        goal = before[starts[-1]] + (before[-1] + head - before[starts[-1]]) / left
        _, cut = min((abs(before[cut] - goal), cut) for cut in cuts[: len(cuts) - left + 2] if cut > starts[-1])
        starts.append(cut)
    return [range(start, stop) for start, stop in pairwise([*starts, model.num_layers])]


def _cost(layer: LayerSpec, hidden: int) -> int:
    """About its number of weights, which sets both its memory and the time of a busy decode step."""
    attention, moe = layer.attention, layer.moe
    if net := layer.delta_net:
        mixing = 2 * net.key_heads * net.key_dim + 3 * net.value_heads * net.value_dim
    elif attention.mla:
        mixing = 2 * attention.num_heads * attention.mla.value_dim
    else:
        mixing = 2 * (attention.num_heads + attention.num_kv_heads) * attention.head_dim
    return hidden * (mixing + 3 * (moe.count * moe.width + moe.shared_width if moe else layer.intermediate_size))
