"""What a valuation is given, what it observes and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from ameicl.errors import InputError
from ameicl.valuation.objectives import Objective

STABLE_SET = 20  # examples, as in the paper
# Stages whose trials are read again. Run folders hold these names.
PILOT, RACE, LOCAL_SEARCH, FULL_EVALUATION = "pilot", "race", "search", "panel"
HALVING, SUBSETS = "halving", "subsets"
_REPLAYED_ROUNDS = 2
DOUBTFUL = 0.5  # a label that is at least this likely to be wrong


class BudgetTooSmall(InputError):
    def __init__(self, budget: int, least: int, purpose: str) -> None:
        super().__init__(
            f"a budget of {budget:,} tokens is too small {purpose}; the least that works is {least}"
        )
        self.budget, self.least, self.purpose = budget, least, purpose

    def scaled(self, whole: int, share: float) -> "BudgetTooSmall":
        """The same error for a `whole` budget, of which the method was given a `share`."""
        return BudgetTooSmall(whole, int(np.ceil(self.least / share)) + (share < 1), self.purpose)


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
    # What reading each row once as a query showed, where that was done. A margin is the right
    # label's lead over the best other one.
    margins: np.ndarray | None = None  # [examples] of the label logits, under one random prompt
    readout_margins: np.ndarray | None = None  # [examples] of the readout, out of fold
    doubt: np.ndarray | None = None  # [examples] from 0 to 1, that the label is wrong
    query_doubt: np.ndarray | None = None  # [queries]
    spent: int = 0  # tokens that the reading took from the default budget

    @property
    def size(self) -> int:
        return len(self.labels) - self.retired

    @cached_property
    def prompt_tokens(self) -> float:
        return self.shots * float(self.example_tokens[: self.size].mean())

    @property
    def shares(self) -> np.ndarray:
        """The classes' true proportions, for which the dev set stands."""
        return np.bincount(self.gold[: self.dev], minlength=self.classes) / self.dev

    @property
    def call_tokens(self) -> float:
        return float(self.query_tokens[: self.dev].mean())

    def tokens_for(self, queries: np.ndarray) -> float:
        """What a typical prompt costs on these queries."""
        return self.prompt_tokens + self.query_tokens[queries].sum()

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

    stage: str  # the method's own note of what the trial was for
    prompts: np.ndarray  # [prompts, shots] examples
    queries: np.ndarray  # [prompts, calls]
    logits: np.ndarray  # [prompts, calls, classes], each call's up to a constant
    direction: np.ndarray | None = None  # like logits

    def only(self, calls: np.ndarray) -> "Trial":
        """The same prompts on some of their calls, given as a mask [calls]."""
        direction = None if self.direction is None else self.direction[:, calls]
        return Trial(
            self.stage, self.prompts, self.queries[:, calls], self.logits[:, calls], direction
        )

    def perturbed(self, eps: float) -> "Trial":
        assert self.direction is not None
        return replace(self, logits=self.logits + eps * self.direction, direction=None)


class Scorer(Protocol):
    def score(
        self, prompts: np.ndarray, queries: np.ndarray, robust: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """A trial's logits, and its direction if `robust` and the engine can give one."""

    def cost(self, prompts: np.ndarray, queries: np.ndarray) -> int:
        """Tokens that scoring would charge to the budget."""


@dataclass(frozen=True, eq=False)
class Valuation:
    """Everything that a method is given."""

    problem: Problem
    scorer: Scorer
    objective: Objective
    seed: int
    prior: Sequence[Trial] = ()  # `Search.reusable` of an earlier pool, renumbered for this one

    @property
    def weighted(self) -> Objective:
        """The objective for a search's own queries, among which rare classes may be oversampled."""
        shares = tuple(self.problem.shares) if self.objective.macro else None
        return replace(self.objective, shares=shares)

    def rng(self) -> np.random.Generator:
        """The method's random stream, from its start."""
        return np.random.default_rng([self.seed, 2])

    def trial(self, stage: str, prompts: np.ndarray, queries: np.ndarray) -> Trial:
        """Score prompts, with directions in the stages that values and the choice rest on."""
        robust = stage in (PILOT, RACE, HALVING, SUBSETS)
        return Trial(stage, prompts, queries, *self.scorer.score(prompts, queries, robust))


def of_stages(trials: Sequence[Trial], *stages: str) -> list[Trial]:
    return [trial for trial in trials if trial.stage in stages]


def times_shown(problem: Problem, trials: Sequence[Trial]) -> np.ndarray:
    """Different prompts that contained each example."""
    prompts = {tuple(prompt) for trial in trials for prompt in trial.prompts.tolist()}
    shown = np.array([example for prompt in prompts for example in prompt], int)
    return np.bincount(shown, minlength=problem.size)[: problem.size]


@dataclass(frozen=True, eq=False)
class Search:
    """What a method scored and found. It depends on clean scores alone."""

    trials: Sequence[Trial]
    prompt: np.ndarray | None  # the choice by clean scores; None if the values decide it
    signal: bool
    budget: int | None  # the limit that it ran under
    sample: np.ndarray  # dev queries, in their own proportions, that every random prompt met
    memberships: np.ndarray | None = None  # the paper's subsets, [subsets, examples]
    rates: np.ndarray | None = None  # [subsets]
    # Clean utilities of the prompts in the last round of halving, from all their queries.
    final_utilities: np.ndarray | None = None

    @property
    def final(self) -> int | None:
        """The index of that round's trial."""
        rounds = [i for i, trial in enumerate(self.trials) if trial.stage == HALVING]
        return None if self.final_utilities is None else rounds[-1]

    def _on_sample(self, *stages: str) -> list[Trial]:
        return [t.only(np.isin(t.queries[0], self.sample)) for t in of_stages(self.trials, *stages)]

    @property
    def random_trials(self) -> list[Trial]:
        """Random prompts, all on `sample`."""
        return self._on_sample(PILOT, SUBSETS)

    def scored(self, prompt: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """A prompt's (logits, queries): on `sample`, if it was so scored, then on other queries.
        Judge those others by `Valuation.weighted`."""
        parts = []
        for trial in of_stages(self.trials, PILOT, FULL_EVALUATION, HALVING):
            for row in np.flatnonzero((trial.prompts == prompt).all(axis=1))[:1]:
                logits, queries = trial.logits[row], trial.queries[row]
                sampled = np.isin(queries, self.sample)
                parts += [(logits[at], queries[at]) for at in (sampled, ~sampled) if at.any()]
        return parts

    @property
    def to_replay(self) -> list[int]:
        """Indices of the trials that a second engine should give directions, most needed first."""
        random = [i for i, trial in enumerate(self.trials) if trial.stage in (PILOT, SUBSETS)]
        rounds = [i for i, trial in enumerate(self.trials) if trial.stage == RACE][::-1]
        wanted = [*random, self.final, *rounds[:_REPLAYED_ROUNDS]]
        return [i for i in wanted if i is not None and self.trials[i].direction is None]

    @property
    def reusable(self) -> list[Trial]:
        """What an update builds on. Other queries may be pool rows, which an update renumbers."""
        return self._on_sample(PILOT, RACE, LOCAL_SEARCH, FULL_EVALUATION)


@dataclass(frozen=True, eq=False)
class Values:
    """Arrays are [examples], in reported units; the robust one is NaN without directions."""

    value: np.ndarray
    generalization: np.ndarray
    robustness: np.ndarray
    stderr: np.ndarray
    stable_set: np.ndarray
    prompt: np.ndarray
    eps: float | None
    shown: np.ndarray  # different prompts that contained each example
    stable_order: np.ndarray | None = None  # [shots] the class of each place; None for any order

    @classmethod
    def combine(
        cls,
        clean: np.ndarray,
        robust: np.ndarray | None,
        weight: float,
        eps: float | None,
        stable_set: np.ndarray,
        prompt: np.ndarray,
        shown: np.ndarray,
    ) -> "Values":
        """`clean` and `robust` each hold effects and their standard errors, [2, examples]."""
        if robust is None:
            value, stderr = clean
            return cls(value, value, value * np.nan, stderr, stable_set, prompt, None, shown)
        # Both come from the same calls, so their errors add up.
        value, stderr = clean + weight * robust
        return cls(value, clean[0], robust[0], stderr, stable_set, prompt, eps, shown)
