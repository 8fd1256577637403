"""The layout of a work item: a tile of one request's query rows, against a range of its keys.

A *query row* is one query head of one token. Rows are counted for one KV head, token by token, so the heads that share
a KV head share its loads. With two query heads for each KV head:

    row     0   1   2   3   4   5
    token   0   0   1   1   2   2
    head    0   1   0   1   0   1

A decode's keys can be cut into *KV splits*, each with an item of its own. Those leave partial results in a scratch,
which a second kernel merges. An item is one row of an int32 table, with these columns:
"""

import triton.language as tl

REQUEST = tl.constexpr(0)
FIRST_TOKEN = tl.constexpr(1)  # the request's, in the batch
QUERY_LEN = tl.constexpr(2)  # the request's tokens in the batch. An item with none is padding.
FIRST_ROW = tl.constexpr(3)
KEY_START = tl.constexpr(4)
KEY_STOP = tl.constexpr(5)
SPLIT = tl.constexpr(6)  # its index in the scratch, or -1 if the item covers all its keys
WIDTH = tl.constexpr(7)
