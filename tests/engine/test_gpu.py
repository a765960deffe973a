"""The engine on a GPU against itself on the CPU."""

import subprocess
import sys

import numpy as np
import pytest
from support import few_shot, tiny_model, tiny_tokenizer

from ameicl.engine.hf.engine import HFEngine

LABELS = [" billing", " shipping", " billing question"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma2"])
def test_the_gpu_runs_triton_kernels(kind):
    expected = HFEngine(tiny_model(kind), tiny_tokenizer()).score(
        *few_shot(), LABELS, [0, 1, 0, 1, 0]
    )
    engine = HFEngine(tiny_model(kind).cuda(), tiny_tokenizer(), pass_tokens=128)
    got = engine.score(*few_shot(), LABELS, [0, 1, 0, 1, 0])
    assert "Triton" in engine.name
    np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-3)
    np.testing.assert_allclose(got.direction, expected.direction, atol=1e-2)


_BARE = """
import sys
for name in sys.argv[1].split():
    sys.modules[name] = None
from ameicl.cli.main import run
sys.exit(run(["bench", "gpu", "--shapes", "tiny", "--device", "cpu", "--out", sys.argv[2]]))
"""


@pytest.mark.slow
def test_the_gpu_benchmark_needs_little_beyond_transformers(tmp_path):
    absent = "pydantic fastapi ray vllm openai xxhash psutil accelerate sentence_transformers numba"
    command = [sys.executable, "-c", _BARE, absent, tmp_path / "out.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
