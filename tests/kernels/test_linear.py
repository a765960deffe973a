"""The portable linear layer, on both of its CPU routes, whichever this CPU would take."""

import pytest
import torch
import torch.nn.functional as F

from ameicl.kernels import linear

EXACT = {
    linear.IDENTITY: lambda x: x,
    ("gelu", "none"): F.gelu,
    ("gelu", "tanh"): lambda x: F.gelu(x, approximate="tanh"),
    ("swish", ""): F.silu,
    ("relu", ""): F.relu,
}


@pytest.mark.parametrize("activation", linear.ACTIVATIONS)
@pytest.mark.parametrize("prepacked", [False, True])
def test_it_equals_pytorch_in_float64(activation, prepacked, monkeypatch):
    if prepacked and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(linear, "can_prepack", lambda weight: prepacked)
    torch.manual_seed(0)
    x, weight, bias, gate = map(torch.randn, [(1, 9, 24), (40, 24), (40,), (1, 9, 40)])
    raw = F.linear(x.double(), weight.double(), bias.double())
    layer = linear.Linear(weight, bias, activation)
    torch.testing.assert_close(layer(x), EXACT[activation](raw).float())
    if activation == linear.IDENTITY:
        torch.testing.assert_close(layer.times(x, gate), (raw * gate).float())


def test_gelu_is_exact_and_never_denormal_far_from_zero():
    x = torch.cat([torch.linspace(-40, 40, 8001), torch.tensor([-1e12, 1e12])])
    got = linear.ACTIVATIONS["gelu", "tanh"](x)
    torch.testing.assert_close(got, EXACT["gelu", "tanh"](x.double()).float())
    assert ((got == 0) | (got.abs() >= torch.finfo().tiny)).all()
