"""A transformers model cut in two: the trunk, which gives hidden states, and the head's weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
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


# The head's input under 0, and the outputs of tapped blocks under their numbers.
_captured: ContextVar[dict[int, Tensor] | None] = ContextVar("captured", default=None)


def _capture(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Inside `Trunk.__call__`, take the head's input and leave it no rows to work on."""
    if (captured := _captured.get()) is None:
        return None
    captured[0] = inputs[0]
    return inputs[0][:, :0]


def _tap(number: int, module: nn.Module, inputs: Any, output: Any) -> None:
    if (captured := _captured.get()) is not None:
        # A copy, since the next block may add to it in place.
        captured[number] = (output if isinstance(output, Tensor) else output[0]).clone()


def _blocks(model: Any, config: Any) -> Sequence[nn.Module]:
    """The decoder's outermost list of as many modules as it has layers, if there is just one."""
    count = getattr(config, "num_hidden_layers", None)
    by_depth = defaultdict(list)
    for name, module in model.get_decoder().named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            by_depth[name.count(".")].append(list(module))
    found = by_depth[min(by_depth, default=0)]
    return found[0] if len(found) == 1 else []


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
        self.blocks = _blocks(model, self.config)
        self._tapped: Sequence[int] = ()
        scales = (
            getattr(self.config, name, None) for name in ("logit_scale", "lm_head_multiplier")
        )
        scale = next(filter(None, scales), 1.0)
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

    @contextmanager
    def tapping(self, layers: Sequence[int]) -> Iterator[None]:
        """Meanwhile, each hidden state is followed by the outputs of these blocks (from 1)."""
        with ExitStack() as hooks:
            for number in set(layers):
                hooks.enter_context(
                    self.blocks[number - 1].register_forward_hook(partial(_tap, number))
                )
            self._tapped = layers
            try:
                yield
            finally:
                self._tapped = ()

    def with_logits(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The plain forward pass: the head's input and the logits, both on the head's device."""
        seen: list[Tensor] = []
        with self._output.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            mask = torch.ones_like(tokens)
            logits = self.model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
        return seen[0].to(self.head.weight.device), logits.to(self.head.weight.device)

    def __call__(self, tokens: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
        """Hidden states [batch, tokens, size] and the model's output, whose logits are empty.

        The states come on the head's device: a head that is tied to the embeddings lies on the
        first of several GPUs, and the last block on the last.
        """
        captured: dict[int, Tensor] = {}
        reset = _captured.set(captured)
        try:
            output = self.model(input_ids=tokens, **arguments)
        finally:
            _captured.reset(reset)
        states = [captured[number].to(self.head.weight.device) for number in (0, *self._tapped)]
        if any(each.shape[:-1] != tokens.shape for each in states[1:]):
            raise InputError(f"the blocks of {type(self.model).__name__} give no state for a token")
        return torch.cat(states, dim=-1) if self._tapped else states[0], output
