"""Triton kernels, each beside a PyTorch reference with the same signature.

`head` and `attention` hold the references, which are also the CPU and MPS paths. The `_triton`
modules import Triton, so only `triton_kernels` loads them.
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
