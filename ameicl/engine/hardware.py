"""The device, its fastest dtype, and its memory."""

import mmap
from typing import Any

import torch

from ameicl.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LEAST_MAPPED = 1 << 16  # bytes, since a process may have only so many mappings


def resolve_device(device: str | None) -> str:
    """None is the best device present."""
    best = _best_device()
    if device is not None and device != "cpu" and device.partition(":")[0] != best:
        raise InputError(f"the device {device!r} is not available; choose from {best} and cpu")
    return device or best


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def resolve_dtype(dtype: str, device: str) -> str:
    """`auto` is the fastest dtype that the device runs natively."""
    if dtype != "auto":
        if dtype not in DTYPES:
            raise InputError(f"unknown dtype {dtype!r}; choose auto, {', '.join(DTYPES)}")
        return dtype
    if device == "cpu":
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return "bfloat16" if native else "float32"
    if device != "mps" and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bfloat16"
    return "float16"


def spread_over(gpus: int) -> dict[str, Any]:
    """Arguments of `from_pretrained` that put a model on several GPUs."""
    if gpus > torch.cuda.device_count():
        raise InputError(f"{gpus} GPUs were asked for, but {torch.cuda.device_count()} are visible")
    free = {gpu: int(0.85 * torch.cuda.mem_get_info(gpu)[0]) for gpu in range(gpus)}
    return {"device_map": "balanced", "max_memory": free}


def is_out_of_memory(error: BaseException) -> bool:
    """MPS and the CPU's allocator raise a plain RuntimeError."""
    signs = ("out of memory", "invalid buffer size", "allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


def set_apart(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Move long-lived tensors to pages of their own, which the system gets back when they go.

    Left among the activations, they would pin every thread's heap at several times their size.
    """
    sizes = [tensor.nbytes for tensor in tensors]
    if sum(sizes) < _LEAST_MAPPED or not all(tensor.is_cpu for tensor in tensors):
        return tensors
    pages = mmap.mmap(-1, sum(sizes), access=mmap.ACCESS_COPY)
    parts = torch.frombuffer(pages, dtype=torch.uint8).split(sizes)
    return [p.view(t.dtype).view(t.shape).copy_(t) for p, t in zip(parts, tensors, strict=True)]
