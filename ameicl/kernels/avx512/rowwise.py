"""RMS norm, rotary embedding and softmax, each done while a row is in the cache."""

from typing import Any

import numpy as np
from torch import Tensor

from ameicl.kernels.avx512 import LANES, simd
from ameicl.kernels.avx512.launch import kernel

_ROWS_PER_UNIT = 32


@kernel("x weight out rows size", "eps")
def _rms_norm(a: Any) -> None:
    while True:
        first = simd.count_up(a.units) * _ROWS_PER_UNIT
        if first >= a.rows:
            return
        for row in range(first, min(first + _ROWS_PER_UNIT, a.rows)):
            start, squares = 2 * row * a.size, simd.full(0.0)
            for at in range(0, 2 * a.size, 2 * LANES):
                x = simd.load_bfloat(a.x + start + at)
                squares = squares + x * x
            scale = 1 / np.sqrt(simd.total(squares) / a.size + a.eps)
            for at in range(0, 2 * a.size, 2 * LANES):
                x = simd.load_bfloat(a.x + start + at) * simd.load_bfloat(a.weight + at)
                simd.store_bfloat(a.out + start + at, x * scale)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _rms_norm(x.contiguous(), weight.contiguous(), out, x.shape[:-1].numel(), x.shape[-1], eps)
    return out


@kernel("x cos signed_sin out rows heads dim")
def _rotate(a: Any) -> None:
    while True:
        first = simd.count_up(a.units) * _ROWS_PER_UNIT
        if first >= a.rows:
            return
        for row in range(first, min(first + _ROWS_PER_UNIT, a.rows)):
            for at in range(0, 2 * a.dim, 2 * LANES):
                cos = simd.load_bfloat(a.cos + 2 * row * a.dim + at)
                sin = simd.load_bfloat(a.signed_sin + 2 * row * a.dim + at)
                one, two = (at + a.dim) % (2 * a.dim), (at + LANES + a.dim) % (2 * a.dim)
                for head in range(row * a.heads, (row + 1) * a.heads):
                    x = a.x + 2 * head * a.dim
                    turned = (
                        simd.load_bfloat(x + at) * cos + simd.load_halves(x + one, x + two) * sin
                    )
                    simd.store_bfloat(a.out + 2 * head * a.dim + at, turned)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Turn x [batch, heads, tokens, dim] by angles [batch, tokens, dim]."""
    batch, heads, tokens, dim = x.shape
    out = x.new_empty(batch, tokens, heads, dim)
    angles = (each.expand(batch, tokens, dim).contiguous() for each in (cos, signed_sin))
    _rotate(x.transpose(1, 2).contiguous(), *angles, out, batch * tokens, heads, dim)
    return out.transpose(1, 2)


@kernel("x peak mass rows size")
def _exponentiate(a: Any) -> None:
    while True:
        first = simd.count_up(a.units) * _ROWS_PER_UNIT
        if first >= a.rows:
            return
        for row in range(first, min(first + _ROWS_PER_UNIT, a.rows)):
            places = range(a.x + 4 * row * a.size, a.x + 4 * (row + 1) * a.size, 4 * LANES)
            peaks, mass = simd.full(-np.inf), simd.full(0.0)
            for at in places:
                peaks = simd.if_below(peaks, simd.load(at), simd.load(at), peaks)
            peak = simd.largest(peaks)
            for at in places:
                weights = simd.exp(simd.load(at) - peak)
                simd.store(at, weights)
                mass = mass + weights
            simd.store_float(a.peak + 4 * row, peak)
            simd.store_float(a.mass + 4 * row, simd.total(mass))


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    peak, mass = logits.new_empty(2, len(logits), 1)
    _exponentiate(logits, peak, mass, *logits.shape)
    return peak, mass
