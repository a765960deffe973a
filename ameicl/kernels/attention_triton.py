"""Triton version of `attention.tree_attention`: flash attention over each tile's list of keys.

Keys are read where they lie, so a prefix is never copied, and visibility is worked out in
registers from three integers for each key.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ameicl.kernels.attention import TILE, TreeLayout
from ameicl.kernels.head_triton import shared_memory, tanh


# These change with every pass, and Triton would compile again for each one's divisibility.
@triton.jit(do_not_specialize=["rows", "first_row_slot", "widest", "window"])
def attention_kernel(  # type: ignore[no-untyped-def]
    query_ptr,
    key_ptr,
    value_ptr,
    out_ptr,
    node_ptr,
    until_ptr,
    depth_ptr,
    keys_ptr,
    counts_ptr,
    query_row_stride,
    query_head_stride,
    rows,
    first_row_slot,
    widest,
    window,
    scale,
    softcap,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,  # of one program: a tile, or a part of one
    KEYS: tl.constexpr,
):
    tile, head = tl.program_id(0) // (TILE_ROWS // ROWS), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    dim = tl.arange(0, PADDED_DIM)
    inside = (row[:, None] < rows) & (dim[None, :] < DIM)
    query_at = row[:, None] * query_row_stride + head * query_head_stride + dim[None, :]
    q = tl.load(query_ptr + query_at, inside, 0.0)
    node = tl.load(node_ptr + first_row_slot + row, row < rows, -1)[:, None]
    depth = tl.load(depth_ptr + first_row_slot + row, row < rows, 0)[:, None]
    count = tl.load(counts_ptr + tile)
    # Finite, because a row may see no key in a block and -inf - -inf is NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    for start in range(0, count, KEYS):
        entry = start + tl.arange(0, KEYS)
        slot = tl.load(keys_ptr + tile * widest + entry, entry < count, 0).to(tl.int64)
        at = (slot[:, None] * KV_HEADS + kv_head) * DIM + dim[None, :]
        k = tl.load(key_ptr + at, dim[None, :] < DIM, 0.0)
        v = tl.load(value_ptr + at, dim[None, :] < DIM, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if HAS_SOFTCAP:
            scores = tanh(scores / softcap) * softcap
        distance = depth - tl.load(depth_ptr + slot)[None, :]
        visible = (entry[None, :] < count) & (distance >= 0) & (distance < window)
        visible &= tl.load(node_ptr + slot)[None, :] <= node
        visible &= node < tl.load(until_ptr + slot)[None, :]
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        decay = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        mass = mass * decay + tl.sum(weights, axis=1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak = new_peak
    out = total / tl.maximum(mass, 1e-30)[:, None]
    out_at = (row[:, None] * HEADS + head) * DIM + dim[None, :]
    tl.store(out_ptr + out_at, out.to(out_ptr.dtype.element_ty), inside)


def launch_config(dim: int, dtype: torch.dtype, memory: int) -> dict[str, Any]:
    """Block sizes and compiler options that fit in `memory` bytes of shared memory."""
    padded = max(16, triton.next_power_of_2(dim))
    width = padded * dtype.itemsize
    roomy = width <= 256
    rows, keys = TILE, 64 if roomy else 32
    # It holds the queries, two stages of keys and values, and the weights.
    while rows > 16 and (rows + 4 * keys) * width + 4 * rows * keys > memory:
        rows, keys = (rows, keys // 2) if keys > 16 else (rows // 2, keys)
    return {
        "PADDED_DIM": padded,
        "TILE_ROWS": TILE,
        "ROWS": rows,
        "KEYS": keys,
        "num_warps": 4 if roomy else 8,
        "num_stages": 2,
    }


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Map query [rows, heads, dim] and key, value [slots, kv heads, dim] to [rows, heads, dim]."""
    if key.shape != value.shape:
        raise ValueError("the Triton kernel needs keys and values of one size")
    rows, heads, dim = query.shape
    query = query if query.stride(2) == 1 else query.contiguous()
    out = query.new_empty(query.shape)
    config = launch_config(dim, query.dtype, shared_memory(query.device))
    with torch.cuda.device_of(query):
        attention_kernel[triton.cdiv(rows, config["ROWS"]), heads](
            query,
            key.contiguous(),
            value.contiguous(),
            out,
            layout.node,
            layout.until,
            layout.depth,
            layout.keys,
            layout.counts,
            query.stride(0),
            query.stride(1),
            rows,
            len(key) - rows,
            layout.keys.shape[1],
            window or 1 << 30,
            float(scale),
            float(softcap or 1.0),
            HEADS=heads,
            KV_HEADS=key.shape[1],
            DIM=dim,
            HAS_SOFTCAP=softcap is not None,
            **config,
        )
    return out
