"""The engine on a GPU against itself on the CPU."""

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
