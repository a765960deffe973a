"""Compile each launch configuration for sm_90, which needs no GPU, and print how many there are."""

from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ameicl.kernels import attention_triton, head_triton

SHARED_MEMORY = 227 * 1024
TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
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
    binary = triton.compile(
        ASTSource(kernel, signature, config, aligned), GPUTarget("cuda", 90, 32), options
    )
    assert binary.metadata.shared <= SHARED_MEMORY, (key, binary.metadata.shared)


for dtype, rows, labels in product(TYPES, (1, 40, 4096), (0, 2, 150)):
    extras = {"SIZE": 4096, "HAS_BIAS": labels == 2, "HAS_SOFTCAP": labels == 2}
    build(head_triton.head_kernel, dtype, head_triton.launch_config(rows, labels, dtype) | extras)
for dtype, dim in product(TYPES, (16, 32, 64, 128, 256)):
    extras = {"HEADS": 32, "KV_HEADS": 8, "DIM": dim, "HAS_SOFTCAP": dim == 256}
    build(
        attention_triton.attention_kernel,
        dtype,
        attention_triton.launch_config(dim, dtype) | extras,
    )
print(len(compiled))
