"""Triton kernels against their references: on a GPU if there is one, else in the interpreter."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import tree_case

from ameicl.kernels import REFERENCE, triton_kernels
from ameicl.kernels.head import HeadWeights, Perturbation

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's bfloat16 products are wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
pytestmark = [pytest.mark.gpu] if DEVICE.type == "cuda" else []


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def check_head(rows, vocab, size, labels, dtype=torch.float32, bias=None, **squash):
    hidden = noise(size, rows, dtype=dtype).T  # strided
    offsets = None if bias is None else noise(vocab, dtype=dtype) + bias
    head = HeadWeights(noise(vocab, size, dtype=dtype) * 0.5, offsets, **squash)
    ids = torch.linspace(0, vocab - 1, labels, device=DEVICE).long()
    perturb = (
        Perturbation(ids, head.gram(ids), torch.arange(rows, device=DEVICE) % labels)
        if labels
        else None
    )
    untouched = hidden.clone()
    expected, got = (
        REFERENCE.head(hidden, head, perturb),
        triton_kernels().head(hidden, head, perturb),
    )
    dense = head.logits(hidden, torch.arange(vocab, device=DEVICE))
    torch.testing.assert_close(expected.lse, dense.logsumexp(-1), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(got.lse, expected.lse, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(got[1:], expected[1:], atol=1e-2, rtol=1e-3)
    assert torch.equal(hidden, untouched)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case",
    [
        {"rows": 1, "vocab": 1000, "size": 40, "labels": 2},
        {"rows": 70, "vocab": 2100, "size": 72, "labels": 0, "bias": -100.0},
        {
            "rows": 130,
            "vocab": 333,
            "size": 16,
            "labels": 5,
            "scale": 0.25,
            "softcap": 3.0,
            "bias": 0.0,
        },
        {"rows": 20, "vocab": 700, "size": 32, "labels": 150, "scale": 2.0},
    ],
)
def test_fused_head(case, dtype):
    check_head(dtype=dtype, **case)


def test_fused_head_on_the_largest_vocabulary():
    check_head(3, 262_144, 16, 2, torch.float16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "softcap", "past"),
    [
        (2, 2, 16, None, None, 0),
        (4, 2, 24, 9, None, 70),
        (3, 1, 80, None, 2.0, 100),
        (1, 1, 200, None, None, 30),  # a small card takes a tile in parts
    ],
)
def test_tree_attention(heads, kv_heads, dim, window, softcap, past, dtype):
    arguments, expected = tree_case(
        partial(noise, dtype=dtype), heads, kv_heads, dim, window, softcap, past
    )
    tolerance = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    for kernels in (REFERENCE, triton_kernels()):
        got = kernels.attention(*arguments)
        torch.testing.assert_close(got.float(), expected, atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "kilobytes"),
    [(75, 64), (80, 163), (89, 99), (90, 227), (100, 227)],
    ids=["T4", "A100", "L4", "H100", "B200"],
)
def test_every_launch_configuration_fits_the_card(capability, kilobytes):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, str(capability), str(kilobytes * 1024)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert [line for line in done.stdout.splitlines() if line.startswith("overflows")] == []
    assert done.stdout.count("fits") >= 20
