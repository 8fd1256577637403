"""Qwen's multimodal RoPE (M-RoPE), in which a token has three positions: in time, down and across.

Text has the same on all three. An image takes only as many positions as its longer side has tokens, so the positions
after it lag behind the tokens' places in the cache:

    place     0  1 | 2  3  4  5  6  7 | 8  9
    time      0  1 | 2  2  2  2  2  2 | 5  6
    down      0  1 | 2  2  2  3  3  3 | 5  6
    across    0  1 | 2  3  4  2  3  4 | 5  6
"""

import numpy as np

from dist_engine.protocol import Image


def positions_through(images: list[Image]) -> tuple[np.ndarray, int]:
    """Return the positions [tokens, 3] up to the last image's end, and what later tokens add to their places."""
    pieces = []
    place = 0
    offset = 0
    for image in images:
        ((start, stop),) = image.runs
        pieces.append(np.arange(place + offset, start + offset)[:, None].repeat(3, axis=1))
        pieces.append(start + offset + np.indices((1, *image.grid)).reshape(3, -1).T)
        offset += max(image.grid) - image.num_tokens
        place = stop
    return np.concatenate(pieces).astype(np.int32), offset


def axis_of_columns(section: tuple[int, ...], rotary_dim: int) -> np.ndarray:
    """Return which position each column of the RoPE table follows. The three take turns, while their sections last."""
    pairs = np.arange(rotary_dim // 2)
    axes = pairs % 3
    axes[pairs >= 3 * np.array(section)[axes]] = 0
    return np.tile(axes, 2)  # the cosines, and then the sines
