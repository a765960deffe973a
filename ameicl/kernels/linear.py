"""A linear layer with its activation and gate, run as one call where a CPU allows."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ameicl.kernels import avx512


def _gelu_tanh(x: Tensor) -> Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which a CPU computes three times as fast."""
    if not x.is_cpu or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    twice = torch.addcmul(x.new_tensor(1.5957691216), x, x, value=0.0713548163).mul_(x)
    return twice.clamp_(min=-60.0).sigmoid_().mul_(x)  # lower, it gives slow denormal numbers


# Keyed by oneDNN's (post-op, algorithm).
IDENTITY = ("none", "")
ACTIVATIONS: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
    IDENTITY: lambda x: x,
    ("gelu", "none"): F.gelu,
    ("gelu", "tanh"): _gelu_tanh,
    ("swish", ""): F.silu,
    ("relu", ""): F.relu,
}


def can_prepack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    # Without AVX-512, a whole pass is a fifth to a third faster on MKL's plain products.
    narrow = torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.backends.mkl.is_available()
    return weight.dtype == torch.float32 and not narrow


class Linear(nn.Module):
    """`activation(x @ weight.T + bias)`. Where it pays, the weight is reordered once."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: tuple[str, str] = IDENTITY
    ) -> None:
        super().__init__()
        self.in_features = weight.shape[1]
        self.prepacked = can_prepack(weight)
        weight = weight.detach()
        if self.prepacked:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)
        self.weight = weight
        self.bias = None if bias is None else bias.detach().clone()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if not self.prepacked:
            return ACTIVATIONS[self.activation](F.linear(x, self.weight, self.bias))
        name, algorithm = self.activation
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, name, [], algorithm)

    def times(self, x: Tensor, gate: Tensor) -> Tensor:
        """`self(x) * gate`, for a layer without an activation."""
        if not self.prepacked:
            return self(x).mul_(gate)
        return torch.ops.mkldnn._linear_pointwise.binary(x, gate, self.weight, self.bias, "mul")


def fastest_linear(
    weight: Tensor, bias: Tensor | None, activation: tuple[str, str] = IDENTITY, wide: bool = False
) -> nn.Module:
    """A `Linear`, or its like. With `wide` it sums and answers in float32, whatever it is given."""
    if avx512.suits(weight, step=2):
        from ameicl.kernels.avx512 import linear

        if activation in linear.ACTIVATIONS:
            return linear.Linear(weight, bias, activation, torch.float32 if wide else weight.dtype)
    if wide:
        weight, bias = weight.float(), None if bias is None else bias.float()
    return Linear(weight, bias, activation)
