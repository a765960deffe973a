"""A transformers model cut in two: the trunk, which gives hidden states, and the head's weights."""

from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ameicl.engine.hf.lanes import Lanes
from ameicl.errors import InputError
from ameicl.kernels.head import HeadWeights


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copy to the device without waiting for it, so that the host prepares the next pass."""
    tensor = torch.tensor(array, dtype=dtype)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


_captured: ContextVar[list[Tensor] | None] = ContextVar("captured", default=None)


def _capture(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Inside `Trunk.__call__`, take the head's input and leave it no rows to work on."""
    if (captured := _captured.get()) is None:
        return None
    captured.append(inputs[0])
    return inputs[0][:, :0]


class Trunk:
    """Runs the model's own forward pass up to the head's input, whatever comes before that."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.own_attention = self._attention = model.config._attn_implementation
        if getattr(self.config, "attn_logit_softcapping", None):  # which SDPA leaves out
            self.own_attention = "eager"
            self.use_attention("eager")
        self._output = model.get_output_embeddings()
        if not isinstance(self._output, nn.Linear):
            raise InputError(f"{type(model).__name__} has no linear output head")
        self._output.register_forward_pre_hook(_capture)
        scale = getattr(self.config, "logit_scale", None) or 1.0
        self.head = HeadWeights(
            self._output.weight.detach(),
            None if self._output.bias is None else self._output.bias.detach(),
            scale / (getattr(self.config, "logits_scaling", None) or 1.0),
            getattr(self.config, "final_logit_softcapping", None)
            or getattr(self.config, "logits_soft_cap", None),
        )

    @cached_property
    def lanes(self) -> Lanes:
        return Lanes(self.device)

    def use_attention(self, name: str) -> None:
        if name != self._attention:
            self.model.set_attn_implementation(name)
            self._attention = name

    def __call__(self, tokens: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
        """Hidden states [batch, tokens, size] and the model's output, whose logits are empty."""
        captured: list[Tensor] = []
        reset = _captured.set(captured)
        try:
            output = self.model(input_ids=tokens, **arguments)
        finally:
            _captured.reset(reset)
        return captured[0], output
