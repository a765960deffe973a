"""Swap parts of any transformers model for faster ones that compute the same function.

Nothing here knows an architecture. A candidate is proposed from a module's shape and is kept only
if it matches the module on random input; every other module runs as it is.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ameicl.engine.hf.packed import current_pass
from ameicl.kernels.linear import ACTIVATIONS, IDENTITY, can_prepack, fastest_linear
from ameicl.kernels.rowwise import rms_norm, rotate


class FeedForward(nn.Module):
    """`down(up(x))`, or `down(gate(x) * up(x))`, with the activation inside the first product."""

    def __init__(self, up: Any, down: nn.Module, gate: nn.Module | None = None) -> None:
        super().__init__()
        self.up, self.down, self.gate = up, down, gate

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x) if self.gate is None else self.up.times(x, self.gate(x)))


class RMSNorm(nn.Module):
    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight.detach(), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class ScoredRowsOnly(nn.Module):
    """Runs a row-wise module on the rows that the head will read, leaving zeros in the others."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        state = current_pass.get()
        if state is None or not len(state.scored):
            return self.inner(x)
        rows = state.scored.to(x.device)
        some = self.inner(x.index_select(-2, rows))
        return some.new_zeros(*x.shape[:-1], some.shape[-1]).index_copy_(-2, rows, some)


def _noise(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like)


def _same(original: Callable[..., Any], candidate: Callable[..., Any], *inputs: Tensor) -> bool:
    try:
        expected, got = original(*inputs), candidate(*inputs)
    except (TypeError, RuntimeError, ValueError):  # it is not called the way its shape suggested
        return False
    if type(expected) is not type(got):
        return False
    pairs = zip(expected, got, strict=True) if isinstance(got, tuple) else [(expected, got)]
    tolerance = 1e-5 if inputs[0].dtype == torch.float32 else 2e-2
    return all(
        a.shape == b.shape and (a - b).float().norm() <= tolerance * a.float().norm()
        for a, b in pairs
    )


def _weight(module: Any) -> Tensor | None:
    """[outputs, inputs] of an ordinary linear layer."""
    if type(module) is Conv1D:
        return module.weight.T
    return module.weight if type(module) is nn.Linear else None


def _linear(module: Any, activation: tuple[str, str] = IDENTITY) -> Any:
    weight = _weight(module)
    assert weight is not None
    return fastest_linear(weight, module.bias, activation)


def _is_plain_linear(module: nn.Module) -> bool:
    """PyTorch's linear layer or one of ours, but not a wrapper around one."""
    return hasattr(module, "in_features") and not list(module.children())


def _activation(module: nn.Module) -> tuple[str, str] | None:
    if any(True for _ in module.parameters()):
        return None
    x = torch.linspace(-8, 8, 101)
    known = (key for key, f in ACTIVATIONS.items() if key != IDENTITY and _same(module, f, x))
    return next(known, None)


def _feed_forward(module: nn.Module) -> nn.Module | None:
    layers = [child for child in module.children() if _weight(child) is not None]
    others = [child for child in module.children() if _weight(child) is None]
    if len(layers) not in (2, 3) or any(list(child.parameters()) for child in others):
        return None
    activation = next(filter(None, map(_activation, others)), None)
    if activation is None:
        return None
    first, *rest = _linear(layers[0], activation), *map(_linear, layers[1:])
    fused = FeedForward(first, rest[0]) if len(rest) == 1 else FeedForward(rest[0], rest[1], first)
    like = next(module.parameters())
    return fused if _same(module, fused, _noise(like, 1, 4, first.in_features)) else None


def _rms_norm(module: Any) -> nn.Module | None:
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or weight is None or eps is None:
        return None
    # Small input shows a misplaced eps, and the offset shows a norm that subtracts the mean.
    x = (_noise(weight, 4, weight.shape[-1]) + 1) * eps**0.5
    return next((n for w in (weight, weight + 1) if _same(module, n := RMSNorm(w, eps), x)), None)


def _rebind_rotary(module: nn.Module) -> None:
    """Give this one module a faster `apply_rotary_pos_emb`; its class is left alone."""
    name, forward = "apply_rotary_pos_emb", inspect.unwrap(type(module).forward)
    code, config = getattr(forward, "__code__", None), getattr(module, "config", None)
    if code is None or name not in code.co_names or config is None:
        return
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        return
    x = _noise(torch.empty(0), 1, 2, 3, 8)
    angles = x[:, 0, :, :4].repeat(1, 1, 2)
    if _same(forward.__globals__[name], rotate, x, x, angles.cos(), angles.sin()):
        scope = {**forward.__globals__, name: rotate}
        copy = types.FunctionType(code, scope, None, forward.__defaults__, forward.__closure__)
        copy.__kwdefaults__ = forward.__kwdefaults__
        module.forward = types.MethodType(copy, module)  # type: ignore[method-assign]


def fuse(module: nn.Module, head: nn.Module) -> None:
    """Swap what can be swapped below `module`, in place, leaving the output `head` alone."""
    for name, child in list(module.named_children()):
        if child is head:
            continue
        weight = _weight(child)
        if weight is not None:
            faster: nn.Module | None = _linear(child) if can_prepack(weight) else None
        else:
            faster = _feed_forward(child) or _rms_norm(child)
        if faster is None:
            _rebind_rotary(child)
            fuse(child, head)
        else:
            setattr(module, name, faster)


def skip_unscored_rows(
    model: nn.Module, head: nn.Module, run: Callable[[], object], layers: int
) -> None:
    """After the last attention, rows no longer affect each other, so most need no computing.

    `run` does one packed pass, which meets `layers` attention layers.
    """
    calls: list[tuple[str, int, bool]] = []

    def watch(name: str) -> Callable[..., None]:
        def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
            if (state := current_pass.get()) is not None:
                whole = len(inputs) == 1 and inputs[0].shape[-2] == state.layout.rows
                calls.append((name, len(state.windows), whole and isinstance(output, Tensor)))

        return record

    inside = {id(m) for f in model.modules() if isinstance(f, FeedForward) for m in f.children()}
    hooks = [
        module.register_forward_hook(watch(name))
        for name, module in model.named_modules()
        if (isinstance(module, FeedForward | Conv1D) or _is_plain_linear(module))
        and module is not head
        and id(module) not in inside
        and "expert" not in name  # experts see whichever rows the router sends them
    ]
    run()
    for hook in hooks:
        hook.remove()
    earlier = {name for name, met, whole in calls if met < layers or not whole}
    for name in {name for name, _, _ in calls} - earlier:
        model.set_submodule(name, ScoredRowsOnly(model.get_submodule(name)))
