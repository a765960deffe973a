"""Compile a Numba kernel, and run it on PyTorch's own OpenMP threads.

A second pool, such as Numba's, would fight PyTorch's spinning threads for the cores. Every thread
runs the whole kernel, and takes units of work from a shared counter until none is left.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None
_Counters = ctypes.c_int64 * 2


def kernel(integers: str, floats: str = "") -> Callable[[Any], Callable[..., None]]:
    """The kernel gets a record of these fields, with a tensor as its address.

    The record also has `units` and `threads`, the addresses of two counters for `count_up`.
    """
    fields = [(name, np.int64) for name in ("units", "threads", *integers.split())]
    record = np.dtype(fields + [(name, np.float32) for name in floats.split()], align=True)
    signature = numba.void(numba.from_dtype(record))
    pack = struct.Struct(f"{len(fields)}q{len(floats.split())}f").pack

    def compile_it(function: Any) -> Callable[..., None]:
        compiled = numba.cfunc(signature, cache=True, error_model="numpy")(function)

        def launch(*arguments: Tensor | float) -> None:
            counters = _Counters()
            at = ctypes.addressof(counters)
            values = [a if isinstance(a, (int, float)) else a.data_ptr() for a in arguments]
            _parallel(compiled.address, pack(at, at + 8, *values), torch.get_num_threads(), 0)

        return launch

    return compile_it
