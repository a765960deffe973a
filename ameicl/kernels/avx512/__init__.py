"""Numba kernels for bfloat16 on CPUs with AVX-512 BF16, such as AMD's from Zen 4 on.

Each is compiled on first import and then comes from Numba's cache, which does not notice a change
to `simd` alone: delete `__pycache__` after editing that.
"""

import logging
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from ameicl.errors import first_line

log = logging.getLogger("ameicl")
LANES = 64


@cache
def available() -> bool:
    """With AMX, oneDNN's products have several times the peak rate of these."""
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    try:
        import_module("ameicl.kernels.avx512.linear")
    except (ImportError, AttributeError, RuntimeError) as error:  # no Numba, OpenMP or cache folder
        log.info("The AVX-512 kernels are not used: %s", first_line(error))
        return False
    return True


def suits(tensor: Tensor, step: int = LANES, dtype: torch.dtype = torch.bfloat16) -> bool:
    """Whether the kernels can read its rows, `step` numbers at a time."""
    fits = tensor.dtype == dtype and tensor.is_cpu and tensor.shape[-1] % step == 0
    return fits and available()
