"""Kernels, each beside a PyTorch reference with the same signature.

The references run on any device. The `_triton` modules import Triton and those in `avx512` import
Numba, so each is loaded only where it will run.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ameicl.kernels.attention import tree_attention
from ameicl.kernels.head import HeadOutput, fused_head


@dataclass(frozen=True)
class Kernels:
    name: str
    head: Callable[..., HeadOutput]
    attention: Callable[..., Tensor]


REFERENCE = Kernels("PyTorch", fused_head, tree_attention)


def triton_kernels() -> Kernels:
    from ameicl.kernels import attention_triton, head_triton

    return Kernels("Triton", head_triton.fused_head, attention_triton.tree_attention)


def avx512_kernels() -> Kernels:
    from ameicl.kernels.avx512 import attention

    return Kernels("AVX-512", fused_head, attention.tree_attention)
