"""Triton version of `head.fused_head`: an online softmax with h as query, W as keys, U as values.

Products of 16-bit inputs are exact in the float32 accumulator, so the head is float32 without a
float32 copy of its weights.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ameicl.kernels.head import HeadOutput, HeadWeights, Perturbation, combine

# Few rows would leave most of a GPU idle, so the vocabulary is split over about this many programs.
_PROGRAMS = 264
_MOST_LABELS = 128  # in one program; more labels take a further pass over the vocabulary


@triton.jit
def tanh(x):  # type: ignore[no-untyped-def]
    return 2 * tl.sigmoid(2 * x) - 1


# Triton would compile again for each one's divisibility, past the reach of the engine's probe.
@triton.jit(do_not_specialize=["rows", "labels", "part_size"])
def head_kernel(  # type: ignore[no-untyped-def]
    hidden_ptr,
    weight_ptr,
    bias_ptr,
    gram_ptr,
    lse_ptr,
    means_ptr,
    rows,
    vocab,
    labels,
    part_size,
    scale,
    softcap,
    SIZE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    LABELS: tl.constexpr,  # 0 for no direction
):
    # A large vocabulary times the hidden size passes 2**31.
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    part = tl.program_id(1).to(tl.int64)
    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    if LABELS > 0:
        label = tl.program_id(2) * LABELS + tl.arange(0, LABELS)
        total = tl.zeros((ROWS, LABELS), tl.float32)
    for start in range(part * part_size, tl.minimum((part + 1) * part_size, vocab), TOKENS):
        token = (start + tl.arange(0, TOKENS)).to(tl.int64)
        logits = tl.zeros((ROWS, TOKENS), tl.float32)
        for offset in range(0, SIZE, STEP):
            k = offset + tl.arange(0, STEP)
            h_mask = (row[:, None] < rows) & (k[None, :] < SIZE)
            w_mask = (token[None, :] < vocab) & (k[:, None] < SIZE)
            h = tl.load(hidden_ptr + row[:, None] * SIZE + k[None, :], h_mask, 0.0)
            w = tl.load(weight_ptr + token[None, :] * SIZE + k[:, None], w_mask, 0.0)
            logits = tl.dot(h, w, logits, input_precision="ieee")
        if HAS_BIAS:
            logits += tl.load(bias_ptr + token, token < vocab, 0.0).to(tl.float32)[None, :]
        logits *= scale
        slope = scale
        if HAS_SOFTCAP:
            squashed = tanh(logits / softcap)
            logits = squashed * softcap
            slope = scale * (1 - squashed * squashed)
        logits = tl.where(token[None, :] < vocab, logits, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, axis=1))
        decay = tl.exp(peak - new_peak)
        weights = tl.exp(logits - new_peak[:, None])
        mass = mass * decay + tl.sum(weights, axis=1)
        peak = new_peak
        if LABELS > 0:
            u_mask = (token[:, None] < vocab) & (label[None, :] < labels)
            u = tl.load(gram_ptr + token[:, None] * labels + label[None, :], u_mask, 0.0)
            total = tl.dot(weights * slope, u, total * decay[:, None], input_precision="tf32")
    at = part * rows + row
    if tl.program_id(2) == 0:
        tl.store(lse_ptr + at, peak + tl.log(mass), row < rows)
    if LABELS > 0:
        inside = (row[:, None] < rows) & (label[None, :] < labels)
        tl.store(means_ptr + at[:, None] * labels + label[None, :], total / mass[:, None], inside)


@cache
def shared_memory(device: torch.device) -> int:
    """Bytes of shared memory that one program may use."""
    if device.type != "cuda":  # Triton's interpreter, which then runs the smallest blocks
        return 64 << 10
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def launch_config(rows: int, labels: int, dtype: torch.dtype, memory: int) -> dict[str, Any]:
    """Block sizes and compiler options that fit in `memory` bytes of shared memory.

    They take few values, so that few kernels are compiled.
    """
    label_block = 0 if labels == 0 else 16 if labels <= 16 else _MOST_LABELS
    narrow = dtype == torch.float32 or label_block > 16 or memory < 128 << 10
    row_block = 16 if rows <= 16 else 64 if narrow or rows <= 64 else 128
    return {
        "ROWS": row_block,
        "TOKENS": 64 if narrow else 128,
        "STEP": 32 if dtype == torch.float32 else 64,
        "LABELS": label_block,
        "num_warps": 8 if row_block == 128 else 4,
        "num_stages": 3,
    }


def fused_head(
    hidden: Tensor, head: HeadWeights, perturb: Perturbation | None = None
) -> HeadOutput:
    """Apply the head to hidden [rows, hidden], in float32."""
    rows, vocab = len(hidden), len(head.weight)
    labels = 0 if perturb is None else len(perturb.labels)
    config = launch_config(rows, labels, head.weight.dtype, shared_memory(hidden.device))
    row_blocks = triton.cdiv(rows, config["ROWS"])
    blocks_per_part = triton.cdiv(triton.cdiv(vocab, config["TOKENS"]) * row_blocks, _PROGRAMS)
    part_size = blocks_per_part * config["TOKENS"]
    parts = triton.cdiv(vocab, part_size)
    lse = hidden.new_empty(parts, rows, dtype=torch.float32)
    means = hidden.new_empty(parts, rows, labels, dtype=torch.float32)
    with torch.cuda.device_of(hidden):
        head_kernel[row_blocks, parts, max(1, triton.cdiv(labels, _MOST_LABELS))](
            hidden.to(head.weight.dtype).contiguous(),
            head.weight.contiguous(),
            head.weight if head.bias is None else head.bias.contiguous(),
            lse if perturb is None else perturb.gram.contiguous(),
            lse,
            lse if perturb is None else means,
            rows,
            vocab,
            labels,
            part_size,
            float(head.scale),
            float(head.softcap or 1.0),
            SIZE=hidden.shape[1],
            HAS_BIAS=head.bias is not None,
            HAS_SOFTCAP=head.softcap is not None,
            **config,
        )
    return combine(hidden, head, perturb, lse, means)
