"""The Numba kernels against float32 PyTorch, and whole models on them against a plain pass."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import few_shot, plain_scores, tiny_model, tiny_tokenizer, tree_case

from ameicl.engine.hf.engine import HFEngine
from ameicl.kernels import avx512, avx512_kernels, rowwise
from ameicl.kernels.head import HeadWeights, fused_head
from ameicl.kernels.linear import ACTIVATIONS, Linear, fastest_linear

pytestmark = pytest.mark.skipif(not avx512.available(), reason="needs AVX-512 BF16 without AMX")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def assert_rounded(got, exact):
    """Off by no more than the last rounding to bfloat16."""
    torch.testing.assert_close(got.float(), exact, rtol=2**-8, atol=1e-4)


@pytest.fixture(params=[1, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@given(
    st.integers(0, 40),
    st.integers(1, 70),
    st.sampled_from([1, 63, 64, 65, 192]),
    st.sampled_from([("none", ""), ("swish", ""), ("gelu", "tanh"), ("relu", "")]),
    st.booleans(),
)
def test_linear(rows, pairs, outputs, activation, biased):
    x, weight = noise(2 * pairs, rows, 1).permute(2, 1, 0), noise(2 * pairs, outputs).T
    bias, gate = noise(outputs) if biased else None, noise(1, rows, outputs)
    exact = ACTIVATIONS[activation](x.float() @ weight.float().T + (bias if biased else 0))
    layer = fastest_linear(weight, bias, activation)
    assert not isinstance(layer, Linear)
    assert_rounded(layer(x), exact)
    torch.testing.assert_close(layer.times(x, gate).float(), exact * gate, rtol=2**-6, atol=1e-4)
    wide = fastest_linear(weight, bias, activation, wide=True)(x)
    torch.testing.assert_close(wide, exact, rtol=1e-5, atol=1e-4)


def test_linear_on_several_threads(threads):
    x, weight = noise(1000, 96), noise(128, 96)
    assert_rounded(fastest_linear(weight, None)(x), x.float() @ weight.float().T)


@pytest.mark.parametrize("activation", [("swish", ""), ("gelu", "tanh"), ("relu", "")])
def test_activations_of_extreme_numbers(activation):
    x = torch.tensor([-1e30, -500, -70, 0, 70, 500, 1e30, torch.nan]).bfloat16()
    layer = fastest_linear(torch.tensor([[1.0, 0.0]]).bfloat16(), None, activation, wide=True)
    got = layer(torch.stack([x, torch.zeros_like(x)], dim=1))[:, 0]
    torch.testing.assert_close(got, x.float().relu(), rtol=1e-6, atol=1e-4, equal_nan=True)


def test_linear_refuses_input_that_it_would_read_past():
    with pytest.raises(ValueError, match="expected 8 bfloat16 inputs"):
        fastest_linear(noise(4, 8), None)(noise(3, 6))


def test_the_head_is_as_exact_as_in_float32():
    hidden, head = noise(70, 128), HeadWeights(noise(5003, 128), noise(5003) - 100)
    exact = head.logits(hidden, torch.arange(5003)).logsumexp(-1)
    torch.testing.assert_close(fused_head(hidden, head).lse, exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "softcap", "past"),
    [
        (2, 2, 64, None, None, 0),
        (6, 2, 128, 9, None, 71),
        (3, 1, 256, None, 2.0, 100),
        (2, 1, 64, None, None, -1),
        (2, 1, 80, None, None, 3),
    ],
)
def test_tree_attention(heads, kv_heads, dim, window, softcap, past, threads):
    arguments, expected = tree_case(noise, heads, kv_heads, dim, window, softcap, past)
    got = avx512_kernels().attention(*arguments)
    torch.testing.assert_close(got.float(), expected, atol=4e-2, rtol=0)


@pytest.mark.parametrize("size", [64, 128, 576])
def test_norm_and_rotation(size, threads):
    x, weight = noise(2, 3, 37, size), noise(size)
    assert_rounded(rowwise.rms_norm(x, weight, 0.1), rowwise.rms_norm(x.float(), weight, 0.1))
    angles = noise(1, 37, size // 2).repeat(1, 1, 2)
    arguments = (x, x[:, :1], angles.cos(), angles.sin())
    exact = rowwise.rotate(*(each.float() for each in arguments))
    for got, expected in zip(rowwise.rotate(*arguments), exact, strict=True):
        assert_rounded(got, expected)


@pytest.mark.parametrize("kind", ["gpt2", "opt", "llama", "qwen3", "mistral", "gemma2", "cohere"])
def test_a_model_errs_no_more_than_its_own_bfloat16_pass(kind):
    def model():
        sizes = {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.08}
        own = {"opt": {"word_embed_proj_dim": 64}, "gpt2": {}}.get(kind, {"head_dim": 64})
        return tiny_model(kind, **sizes, **own).bfloat16()

    texts = (*few_shot(3, 8), [" billing", " shipping problem"])
    exact = plain_scores(model().float(), tiny_tokenizer(), *texts)
    own = np.abs(plain_scores(model(), tiny_tokenizer(), *texts) - exact).mean()
    engine = HFEngine(model(), tiny_tokenizer(), pass_tokens=200)
    assert "AVX-512" in engine.name
    assert np.abs(engine.score(*texts).logprobs - exact).mean() < 1.25 * own
