"""Settings of the whole process that suit scoring on a CPU, for whoever owns the process."""

import ctypes
import os
import platform


def tune_process() -> None:
    """Make scoring on a CPU faster and leaner. Call it before loading a model.

    The command line calls it. As a library, ameicl leaves the process as it is.
    """
    # oneDNN keeps up to 400 kB for each of the last 1,024 shapes, of which a pass needs about 30.
    # It and PyTorch's wrapper read these variables once, when they build their first kernel.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "96")
    # glibc would unmap each layer's activations, only to fault them in again.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 512 << 20)
        libc.mallopt(top_pad, 64 << 20)  # the same, for the heaps of other threads
