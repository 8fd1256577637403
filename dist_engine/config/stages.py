"""Splits a model's layers into pipeline stages."""

from itertools import accumulate, pairwise

from dist_engine.config.model import LayerSpec, ModelSpec


def max_stages(model: ModelSpec) -> int:
    """The most pipeline stages that the model's layers can form."""
    return len(_legal_cuts(model)) + 1


def split_layers(model: ModelSpec, stages: int) -> list[range]:
    """Each stage's layers. In turn, a stage takes those that bring it closest to an equal share of the cost left."""
    hidden_size = model.hidden_size
    cost_before = list(accumulate((_cost(layer, hidden_size) for layer in model.layers), initial=0))
    # The last stage also holds the LM head and the drafter.
    head_cost = model.vocab_size * hidden_size + sum(_cost(layer, hidden_size) for layer in model.draft_layers)
    total_cost = cost_before[-1] + head_cost

    cuts = _legal_cuts(model)
    starts = [0]
    for stages_left in range(stages, 1, -1):
        spent = cost_before[starts[-1]]
        goal = spent + (total_cost - spent) / stages_left
        later_cuts = stages_left - 2  # which the stages after the next still need
        candidates = [cut for cut in cuts[: len(cuts) - later_cuts] if cut > starts[-1]]
        distances = [abs(cost_before[cut] - goal) for cut in candidates]
        starts.append(candidates[distances.index(min(distances))])
    return [range(start, stop) for start, stop in pairwise([*starts, model.num_layers])]


def _legal_cuts(model: ModelSpec) -> list[int]:
    """The layers that a stage other than the first can begin with.

    Layers that share a cache stay together. A stage begins with a mixer, so that each has a cache. Only the first
    stage has the token ids that some routers read.
    """
    forbidden = {index for index, layer in enumerate(model.layers) if not layer.has_mixer}
    for index, layer in enumerate(model.layers):
        if layer.kv_from is not None:
            forbidden.update(range(layer.kv_from + 1, index + 1))
        if layer.moe and layer.moe.by_token_id:
            forbidden.update(range(index + 1))
    return [index for index in range(1, model.num_layers) if index not in forbidden]


def _cost(layer: LayerSpec, hidden_size: int) -> int:
    """About the layer's number of weights, which sets both its memory and the time of a busy decode step."""
    attention = layer.attention
    recurrence = layer.recurrence
    if not layer.has_mixer:
        mixer_width = 0
    elif recurrence:  # q and k; v, the gate and the output
        mixer_width = 2 * recurrence.key_heads * recurrence.key_dim + 3 * recurrence.value_heads * recurrence.value_dim
    elif attention.mla:
        mixer_width = 2 * attention.num_heads * attention.mla.value_dim
    else:  # q and the output; k and v
        mixer_width = 2 * (attention.num_heads + attention.num_kv_heads) * attention.head_dim
    moe = layer.moe
    matrix_size = hidden_size * layer.intermediate_size
    if moe:
        matrix_size = (moe.latent_size or hidden_size) * moe.count * moe.width + hidden_size * moe.shared_width
    num_matrices = 3 if layer.is_gated else 2
    return hidden_size * mixer_width + num_matrices * matrix_size
