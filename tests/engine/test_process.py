"""Loading an engine leaves the process alone, unless `tune_process` is called."""

import os
import platform
import subprocess
import sys

import pytest

_SETTINGS = """
import ctypes, os, sys, ameicl, torch
import ameicl.engine.hf.engine, transformers.models.llama.modeling_llama
def settings():
    block = ctypes.create_string_buffer(31 << 20)
    heap = next(line for line in open("/proc/self/maps") if "[heap]" in line)
    lo, hi = (int(end, 16) for end in heap.split()[0].split("-"))
    return dict(os.environ), torch.get_num_threads(), lo <= ctypes.addressof(block) < hi, block
before = settings()
ameicl.load_engine(sys.argv[1], "hf", "float32").score(["a"], ["b"], [" c"])
after = settings()
ameicl.tune_process()
tuned = settings()
print(before[:3] == after[:3], tuned[0]["LRU_CACHE_CAPACITY"], tuned[2])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="looks at glibc's heap")
def test_the_process_changes_only_when_asked(tiny_folder):
    environment = {key: value for key, value in os.environ.items() if "CACHE_CAPACITY" not in key}
    environment |= {"OMP_NUM_THREADS": "2", "MALLOC_MMAP_THRESHOLD_": "131072"}
    printed = subprocess.check_output(
        [sys.executable, "-c", _SETTINGS, tiny_folder], env=environment
    )
    assert printed.split() == [b"True", b"96", b"True"]
