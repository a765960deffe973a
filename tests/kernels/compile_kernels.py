"""Compile each launch configuration for one card, which needs no GPU, and print whether it fits.

The arguments are the card's compute capability and the bytes of shared memory that it gives.
"""

import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ameicl.kernels import attention_triton, head_triton

CAPABILITY, MEMORY = map(int, sys.argv[1:])
TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
if CAPABILITY < 80:
    del TYPES[torch.bfloat16]
FIXED = dict.fromkeys(["gram", "lse", "means"], "fp32") | dict.fromkeys(
    ["node", "until", "depth", "keys", "counts"], "i32"
)
compiled = set()


def build(kernel, dtype, config):
    if (key := (dtype, *config.items())) in compiled:
        return
    compiled.add(key)
    options = {name: config.pop(name) for name in ("num_warps", "num_stages")}
    signature, aligned = {}, {}
    for index, name in enumerate(kernel.arg_names):
        signature[name] = (
            "constexpr" if name in config else "fp32" if name in ("scale", "softcap") else "i32"
        )
        if name.endswith("_ptr"):
            signature[name] = "*" + FIXED.get(name.removesuffix("_ptr"), TYPES[dtype])
        if name.endswith(("_ptr", "_stride")):  # as at run time, where it lets loads be pipelined
            aligned[index,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, config, aligned)
    needed = triton.compile(source, GPUTarget("cuda", CAPABILITY, 32), options).metadata.shared
    print("fits" if needed <= MEMORY else "overflows", needed, key, flush=True)


for dtype, rows, labels in product(TYPES, (1, 40, 4096), (0, 2, 150)):
    extras = {"SIZE": 4096, "HAS_BIAS": labels > 0, "HAS_SOFTCAP": labels > 0}
    config = head_triton.launch_config(rows, labels, dtype, MEMORY)
    build(head_triton.head_kernel, dtype, config | extras)
for dtype, dim in product(TYPES, (16, 32, 64, 128, 256)):
    extras = {"HEADS": 32, "KV_HEADS": 8, "DIM": dim, "HAS_SOFTCAP": dim == 256}
    config = attention_triton.launch_config(dim, dtype, MEMORY)
    build(attention_triton.attention_kernel, dtype, config | extras)
