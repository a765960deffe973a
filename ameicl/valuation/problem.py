"""What a valuation is given, what it observes and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Protocol

import numpy as np

Stage = Literal["pilot", "race", "search", "panel", "heat", "baseline", "subsets", "check"]
STABLE_SET = 20


@dataclass(frozen=True, eq=False)
class Problem:
    """Examples and queries, by index. The dev queries come first, then labelled pool rows."""

    labels: np.ndarray  # [examples] class
    classes: int  # 1 for free-text answers, where a call's only score is its utility
    shots: int
    gold: np.ndarray  # [queries] class
    dev: int
    sources: np.ndarray  # [queries] the example with the same text, or -1
    example_tokens: np.ndarray
    query_tokens: np.ndarray  # what one call adds to its prompt's cost
    features: np.ndarray  # [examples, features] standardised description of the text
    retired: int = 0  # this many examples, at the end, have left the pool but are in old trials

    @property
    def size(self) -> int:
        return len(self.labels) - self.retired

    @property
    def points(self) -> int:
        """Accuracy is reported in percent, and a free-text metric as it is."""
        return 100 if self.classes > 1 else 1

    @cached_property
    def prompt_tokens(self) -> float:
        return self.shots * float(self.example_tokens[: self.size].mean())

    def by_class(self, examples: np.ndarray | None = None) -> list[np.ndarray]:
        """Split examples (by default the whole pool) by class, keeping their order."""
        examples = np.arange(self.size) if examples is None else examples
        return [examples[self.labels[examples] == label] for label in range(self.classes)]

    @property
    def stable_per_class(self) -> int:
        return -(-max(STABLE_SET, self.shots) // self.classes)


@dataclass(frozen=True, eq=False)
class Trial:
    """Prompts, each scored on its queries."""

    stage: Stage
    prompts: np.ndarray  # [prompts, shots] examples
    queries: np.ndarray  # [prompts, calls]
    logits: np.ndarray  # [prompts, calls, classes], each call's up to a constant
    direction: np.ndarray | None = None  # like logits

    def perturbed(self, eps: float) -> "Trial":
        assert self.direction is not None
        return replace(self, logits=self.logits + eps * self.direction, direction=None)


class Scorer(Protocol):
    def __call__(self, stage: Stage, prompts: np.ndarray, queries: np.ndarray) -> Trial:
        """Score prompts [prompts, shots], each on its row of queries [prompts, calls]."""

    def cost(self, prompts: np.ndarray, queries: np.ndarray) -> int:
        """Tokens that scoring would charge to the budget."""


@dataclass(frozen=True, eq=False)
class Search:
    """An experiment's outcome. It depends on clean scores alone."""

    trials: Sequence[Trial]
    prompt: np.ndarray | None  # None if the values decide it
    signal: bool
    memberships: np.ndarray | None = None  # the paper's subsets, [subsets, examples]
    rates: np.ndarray | None = None  # [subsets]


@dataclass(frozen=True, eq=False)
class Values:
    """Arrays are [examples], in points of utility; the robust one is NaN without such scores."""

    value: np.ndarray
    generalization: np.ndarray
    robustness: np.ndarray
    stderr: np.ndarray
    stable_set: np.ndarray
    prompt: np.ndarray
    eps: float | None

    @classmethod
    def combine(
        cls,
        clean: np.ndarray,
        robust: np.ndarray | None,
        weight: float,
        eps: float | None,
        stable_set: np.ndarray,
        prompt: np.ndarray,
    ) -> "Values":
        """`clean` and `robust` each hold effects and their standard errors, [2, examples]."""
        if robust is None:
            return cls(clean[0], clean[0], clean[0] * np.nan, clean[1], stable_set, prompt, None)
        # Both come from the same calls, so their errors add up.
        value, stderr = clean + weight * robust
        return cls(value, clean[0], robust[0], stderr, stable_set, prompt, eps)
