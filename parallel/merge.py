"""Attention over the union of disjoint sets of keys, from attention over each set."""

from torch import Tensor


def merge_shards(outputs: Tensor, lses: Tensor) -> Tensor:
    """Combine outputs [shards, tokens, heads, dim] by their LSEs [shards, tokens, heads], in float32."""
    # Where every shard is empty, softmax gives NaN and the answer is zero.
    weights = lses.softmax(dim=0).nan_to_num(0.0)
    return (outputs * weights.unsqueeze(-1)).sum(dim=0)
