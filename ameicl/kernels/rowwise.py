"""RMS norm, rotary embedding and softmax, in few passes over memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ameicl.kernels import avx512


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not x.is_cpu:
        return F.rms_norm(x, weight.shape, weight, eps)
    if weight.shape == x.shape[-1:] and avx512.suits(x) and avx512.suits(weight):
        from ameicl.kernels.avx512 import rowwise

        return rowwise.rms_norm(x, weight, eps)
    wide = x.to(torch.float32, copy=True)
    power = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    return wide.mul_(power.add_(eps).rsqrt_()).to(x.dtype).mul_(weight)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Turn q and k [batch, heads, tokens, dim] by angles [batch, tokens, dim]."""
    half = q.shape[-1] // 2
    if all(map(avx512.suits, (q, k, cos, sin))):
        from ameicl.kernels.avx512 import rowwise

        signed = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        return rowwise.rotate(q, cos, signed), rowwise.rotate(k, cos, signed)
    cos, sin = cos[:, None], sin[:, None, :, :half]

    def turn(x: Tensor) -> Tensor:
        out = x * cos
        out[..., :half].addcmul_(x[..., half:], sin, value=-1)
        out[..., half:].addcmul_(x[..., :half], sin)
        return out

    return turn(q), turn(k)


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Turn float32 [rows, size] into exp(logits - peak) in place. Give each row's peak and sum."""
    if logits.is_contiguous() and avx512.suits(logits, dtype=torch.float32):
        from ameicl.kernels.avx512 import rowwise

        return rowwise.exponentiate(logits)
    peak = logits.amax(dim=-1, keepdim=True)
    # Below this, exp gives denormal numbers, which weigh nothing and are very slow on a CPU.
    return peak, logits.sub_(peak).clamp_(min=-60.0).exp_().sum(dim=-1, keepdim=True)
