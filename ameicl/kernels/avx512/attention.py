"""Tree attention with a tile's 64 rows in the lanes, so that softmax never crosses lanes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ameicl.kernels import attention
from ameicl.kernels.attention import TILE, TreeLayout
from ameicl.kernels.avx512 import LANES, simd, suits
from ameicl.kernels.avx512.launch import kernel
from ameicl.kernels.avx512.simd import ROWS

assert TILE == LANES
_LINE = 4 * LANES  # bytes of a vector of float32 numbers or of pairs


@kernel(
    "query key value out node until depth keys counts scratch "
    "rows offset heads kv_heads dim row_step head_step widest lines window",
    "scale softcap",
)
def _attention(a: Any) -> None:
    nodes = a.scratch + simd.count_up(a.threads) * a.lines * _LINE
    depths, shares, queries = nodes + _LINE, nodes + 2 * _LINE, nodes + 3 * _LINE
    scores = queries + a.dim // 2 * _LINE
    values = scores + (a.widest + 1) * _LINE
    group, slot_step = a.heads // a.kv_heads, 2 * a.kv_heads * a.dim
    while True:
        tile, kv_head = divmod(simd.count_up(a.units), a.kv_heads)
        first = tile * TILE
        if first >= a.rows:
            return
        rows, count = min(TILE, a.rows - first), simd.load_word(a.counts + 4 * tile)
        keys, pairs = a.keys + 4 * tile * a.widest, (count + 1) // 2
        key, value = a.key + 2 * kv_head * a.dim, a.value + 2 * kv_head * a.dim

        # Nodes count from the tile's first, which keeps them exact in float32.
        origin = simd.load_word(a.node + 4 * (a.offset + first))
        for lane in range(LANES):
            slot = a.offset + first + min(lane, rows - 1)
            simd.store_float(nodes + 4 * lane, simd.load_word(a.node + 4 * slot) - origin)
            simd.store_float(depths + 4 * lane, simd.load_word(a.depth + 4 * slot))
        for pair in range(pairs):
            one = value + simd.load_word(keys + 8 * pair) * slot_step
            two = value + simd.load_word(keys + 4 * min(2 * pair + 1, count - 1)) * slot_step
            for part in range(a.dim // LANES):
                both = (
                    simd.load_bfloat(one + 2 * LANES * part),
                    simd.load_bfloat(two + 2 * LANES * part),
                )
                simd.store_pairs(values + (part * pairs + pair) * _LINE, both[0], both[1])

        for head in range(kv_head * group, (kv_head + 1) * group):
            for lane in range(LANES):
                query = a.query + (first + min(lane, rows - 1)) * a.row_step + head * a.head_step
                for pair in range(a.dim // 2):
                    simd.store_word(
                        queries + pair * _LINE + 4 * lane, simd.load_word(query + 4 * pair)
                    )

            peak = simd.full(-np.inf)
            for start in range(0, count, ROWS):
                listed = simd.some_rows(keys, 4, start, count)
                sums = simd.product(simd.looked_up(listed, key, slot_step), 4, queries, a.dim // 2)
                for index in range(min(ROWS, count - start)):
                    slot, score = simd.load_word(listed[index]), sums[index] * a.scale
                    if a.softcap:
                        score = (simd.sigmoid(score * (2 / a.softcap)) * 2.0 - 1.0) * a.softcap
                    node, depth = simd.load(nodes), simd.load(depths)
                    own_depth = simd.load_word(a.depth + 4 * slot)
                    since = simd.load_word(a.node + 4 * slot) - origin
                    until = simd.load_word(a.until + 4 * slot) - origin
                    score = simd.if_below(node, since, -np.inf, score)
                    score = simd.if_below(node, until, score, -np.inf)
                    score = simd.if_below(depth, own_depth, -np.inf, score)
                    if a.window:
                        score = simd.if_below(depth, own_depth + a.window, score, -np.inf)
                    simd.store(scores + (start + index) * _LINE, score)
                    peak = simd.if_below(peak, score, score, peak)

            # The weights take the place of the scores, two keys to a line.
            simd.store(scores + count * _LINE, -np.inf)
            mass = simd.full(0.0)
            for pair in range(pairs):
                even = simd.exp(simd.load(scores + 2 * pair * _LINE) - peak)
                odd = simd.exp(simd.load(scores + (2 * pair + 1) * _LINE) - peak)
                simd.store_pairs(scores + pair * _LINE, even, odd)
                mass = mass + even + odd
            simd.store(shares, 1.0 / mass)

            for row in range(0, rows, ROWS):
                later = max(rows - row - ROWS, 0)  # rows, which are the last keys and are not seen
                weights = simd.some_rows(scores, 4, row, rows)
                for part in range(a.dim // LANES):
                    columns = values + part * pairs * _LINE
                    sums = simd.product(weights, _LINE, columns, (count - later + 1) // 2)
                    for index in range(min(ROWS, rows - row)):
                        at = ((first + row + index) * a.heads + head) * a.dim + part * LANES
                        share = simd.load_float(shares + 4 * (row + index))
                        simd.store_bfloat(a.out + 2 * at, sums[index] * share)


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    if not (key.shape == value.shape and all(map(suits, (query, key, value)))):
        return attention.tree_attention(query, key, value, layout, scale, window, softcap)
    (rows, heads, dim), (slots, kv_heads, _) = query.shape, key.shape
    if (rows, slots, key.shape[2], heads % kv_heads) != (layout.rows, len(layout.node), dim, 0):
        raise ValueError("the queries and keys do not fit the layout")
    query = query if query.stride(2) == 1 else query.contiguous()
    out, widest = query.new_empty(query.shape), layout.keys.shape[1]
    lines = 4 + dim // 2 + widest + (widest + 1) // 2 * (dim // LANES)
    _attention(
        query,
        key.contiguous(),
        value.contiguous(),
        out,
        *(layout.node, layout.until, layout.depth, layout.keys, layout.counts),
        torch.empty(torch.get_num_threads() * lines * _LINE, dtype=torch.uint8),
        *(rows, slots - rows, heads, kv_heads, dim, 2 * query.stride(0), 2 * query.stride(1)),
        *(widest, lines, window or 0, scale, softcap or 0),
    )
    return out
