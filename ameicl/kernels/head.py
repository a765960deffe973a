"""The output head at scored positions: label logits, log-sum-exp and robustness direction.

With logits z = f(W h + b), p = softmax(z) and the gold token y, one gradient step on the hidden
state, h + eps * dCE/dh, moves the logit of label l by eps times

    direction[l] = f'[l] * (sum_v p[v] f'[v] U[v, l] - f'[y] U[y, l]),    U = W @ W[labels].T

where f is the head's scale and soft cap. The sum has the shape of attention, so it is accumulated
block by block beside the log-sum-exp, and [rows, vocab] is never stored.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ameicl.kernels.linear import fastest_linear
from ameicl.kernels.rowwise import exponentiate

_VOCAB_BLOCK = 2048


@dataclass(frozen=True, eq=False)
class HeadWeights:
    weight: Tensor  # [vocab, hidden], in the model's dtype
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def squash(self, raw: Tensor) -> Tensor:
        """Logits from the linear layer's output."""
        logits = raw if self.scale == 1.0 else raw * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of `squash`, from its output."""
        if self.softcap is None:
            return self.scale
        return self.scale * (1 - (logits / self.softcap).square())

    def logits(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Float32 logits [rows, tokens] of a few tokens."""
        raw = hidden.float() @ self.weight[tokens].float().T
        return self.squash(raw if self.bias is None else raw + self.bias[tokens].float())

    def paired_logits(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Float32 logit [rows] of one token for each row."""
        raw = (hidden.float() * self.weight[tokens].float()).sum(dim=-1)
        return self.squash(raw if self.bias is None else raw + self.bias[tokens].float())

    def gram(self, tokens: Tensor) -> Tensor:
        """U, float32 [vocab, tokens]."""
        rows = self.weight[tokens].float().T
        return torch.cat([block.float() @ rows for block in self.weight.split(_VOCAB_BLOCK)])

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The head in float32, cut along the vocabulary."""
        weights = self.weight.split(_VOCAB_BLOCK)
        biases = [None] * len(weights) if self.bias is None else self.bias.split(_VOCAB_BLOCK)
        return [fastest_linear(w, b, wide=True) for w, b in zip(weights, biases, strict=True)]


class Perturbation(NamedTuple):
    labels: Tensor  # [labels] token ids
    gram: Tensor  # [vocab, labels], from `HeadWeights.gram`
    gold: Tensor  # [rows] index into `labels`


class HeadOutput(NamedTuple):
    lse: Tensor  # [rows]
    logits: Tensor | None  # [rows, labels], with a perturbation
    direction: Tensor | None  # [rows, labels], with a perturbation


def combine(
    hidden: Tensor,
    head: HeadWeights,
    perturb: Perturbation | None,
    lse: Tensor,
    means: Tensor | None,
) -> HeadOutput:
    """Merge parts of the vocabulary: each one's lse [parts, rows] and mean of f'U under its own
    softmax, [parts, rows, labels]."""
    total = lse.logsumexp(dim=0)
    if perturb is None or means is None:
        return HeadOutput(total, None, None)
    expected = ((lse - total).exp()[..., None] * means).sum(dim=0)
    logits = head.logits(hidden, perturb.labels)
    gold_slope = head.slope(logits.gather(1, perturb.gold[:, None]))
    gold_row = perturb.gram[perturb.labels[perturb.gold]]
    return HeadOutput(total, logits, head.slope(logits) * (expected - gold_slope * gold_row))


def fused_head(
    hidden: Tensor, head: HeadWeights, perturb: Perturbation | None = None
) -> HeadOutput:
    """Apply the head to hidden [rows, hidden], in float32."""
    parts, means = [], []
    for index, block in enumerate(head.blocks):
        logits = head.squash(block(hidden))
        slope = head.slope(logits)
        peak, mass = exponentiate(logits)
        parts.append((peak + mass.log())[:, 0])
        if perturb is not None:
            gram = perturb.gram[index * _VOCAB_BLOCK : (index + 1) * _VOCAB_BLOCK]
            means.append(logits.mul_(slope) @ gram / mass)
    return combine(hidden, head, perturb, torch.stack(parts), torch.stack(means) if means else None)


def top_tokens(hidden: Tensor, head: HeadWeights) -> Tensor:
    """The likeliest token [rows]."""
    best = [block(hidden).max(dim=-1) for block in head.blocks]
    winner = torch.stack([b.values for b in best]).argmax(dim=0)
    inside = torch.stack([b.indices for b in best]).gather(0, winner[None])[0]
    return winner * _VOCAB_BLOCK + inside
