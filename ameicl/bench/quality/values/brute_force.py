"""The real effects of a sample of examples, from many random prompts that show only them.

The experiment is a randomised block design. A round deals the whole sample into prompts that have
the same order of labels and are asked the same few queries. Prompts are compared within their
round, so neither that order nor an easy query counts as an example's doing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm

from ameicl.errors import InputError
from ameicl.scoring.pool import FittedPool
from ameicl.valuation.objectives import ACCURACY
from ameicl.valuation.problem import Problem, Trial
from ameicl.valuation.sampling import balanced_prompts, stratified_order

# For a given cost, the error is least when a prompt's queries are about twice as long as it is.
CALLS = 8
_SPLITS = 20  # of the rounds into halves, over which the reliability is averaged
_Z90 = norm.ppf(0.95)


def sample_of(problem: Problem, count: int) -> np.ndarray:
    """About `count` examples, as many of each class, and at most half of any."""
    rng, each = np.random.default_rng(0), max(count // problem.classes, 2)
    return np.concatenate(
        [rng.permutation(m)[: min(each, -(-len(m) // 2))] for m in problem.by_class()]
    )


def in_one_label_order(
    rng: np.random.Generator, prompts: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Reorder prompts [prompts, shots] so that all have the same, random, order of labels."""
    by_label = np.take_along_axis(prompts, np.argsort(labels[prompts], kind="stable"), axis=1)
    return by_label[:, rng.permutation(prompts.shape[1])]


def centred(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Less each class's mean, about which balanced prompts say nothing."""
    means = np.bincount(labels, values) / np.bincount(labels).clip(min=1)
    return np.asarray(values - means[labels])


@dataclass(frozen=True, eq=False)
class Effects:
    """What a prompt gains when an example replaces an average one of its class. [examples]"""

    effect: np.ndarray
    stderr: np.ndarray
    reliability: float  # split-half correlation, stepped up to all rounds by Spearman-Brown

    def coverage(self, values: np.ndarray, stderr: np.ndarray) -> float:
        """The share of true effects inside the 90% intervals of centred values. Their distance
        from the measured effects is partly this experiment's noise, which is taken off; what
        remains is treated as a Gaussian error."""
        error = np.mean((values - self.effect) ** 2 - self.stderr**2)
        if error <= 0:
            return 1.0
        return float(2 * norm.cdf(_Z90 * np.sqrt(np.mean(stderr**2) / error)) - 1)

    def widened_coverage(self, values: np.ndarray, stderr: np.ndarray) -> float:
        """The share of measured effects inside intervals that also hold this experiment's noise.
        It assumes less than `coverage`, but tends to 90% for any values if that noise is large."""
        return float(np.mean(np.abs(values - self.effect) <= _Z90 * np.hypot(stderr, self.stderr)))


@dataclass(frozen=True, eq=False)
class BruteForce:
    problem: Problem
    examples: np.ndarray
    rounds: Sequence[Trial]

    @classmethod
    def run(cls, pool: FittedPool, examples: int, rounds: int) -> "BruteForce":
        """It takes no seed, and fewer rounds are the start of more, so its scores are reused."""
        problem = pool.problem
        members = problem.by_class(sample := sample_of(problem, examples))
        count = len(sample) // problem.shots
        if count < 2:
            raise InputError(
                f"the brute force needs a --sample of {2 * problem.shots} examples, from a pool "
                f"of twice as many; it has {len(sample)}"
            )
        # Each half of the rounds must make at least as many comparisons as there are examples.
        if rounds < (least := 2 * -(-len(sample) // (count - 1))):
            raise InputError(f"the effects of {len(sample)} examples need --rounds {least} or more")
        # Methods fit the dev rows, so the pool's are the fairer queries, if it has labels.
        askable = np.flatnonzero((problem.sources >= 0) & ~np.isin(problem.sources, sample))
        askable = askable if len(askable) >= CALLS else np.arange(problem.dev)
        order = askable[stratified_order(np.random.default_rng(0), problem.gold[askable])]
        trials = []
        for number, asked in enumerate(np.resize(order, (rounds, CALLS))):
            rng = np.random.default_rng([1, number])
            dealt = balanced_prompts(rng, members, problem.shots, count)
            prompts = in_one_label_order(rng, dealt, problem.labels)
            queries = np.tile(asked, (len(prompts), 1))
            trials.append(
                Trial("brute force", prompts, queries, *pool.score(prompts, queries, True))
            )
        return cls(problem, sample, trials)

    def on_accuracy(self, eps: float | None = None, robust_weight: float = 1.0) -> Effects:
        """In points. With `eps`, on the sum of clean and weighted robust accuracy."""

        def utility(trial: Trial) -> np.ndarray:
            return ACCURACY.score(trial.logits, self.problem.gold[trial.queries])

        utilities = np.array(list(map(utility, self.rounds)))
        if eps is not None:
            utilities += robust_weight * np.array([utility(t.perturbed(eps)) for t in self.rounds])
        return self._effects(utilities)

    def on_margin(self) -> Effects:
        """On the right label's lead over the mean of the others, which is far less noisy."""
        logits = np.array([trial.logits for trial in self.rounds])
        gold = self.problem.gold[np.array([trial.queries for trial in self.rounds])]
        right = np.take_along_axis(logits, gold[..., None], axis=-1)[..., 0]
        return self._effects((right - (logits.sum(-1) - right) / (logits.shape[-1] - 1)).mean(-1))

    def _effects(self, utilities: np.ndarray) -> Effects:
        """Least squares of utilities [rounds, prompts] on who was shown, within rounds."""
        prompts = np.array([trial.prompts for trial in self.rounds])
        shown = (prompts[..., None] == self.examples).sum(axis=2, dtype=float)
        shown -= shown.mean(axis=1, keepdims=True)
        gains = utilities - utilities.mean(axis=1, keepdims=True)
        labels, size = self.problem.labels[self.examples], len(self.examples)

        def fit(rounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            design, y = shown[rounds].reshape(-1, size), gains[rounds].ravel()
            inverse = np.linalg.pinv(design.T @ design, rcond=1e-9, hermitian=True)
            effect = inverse @ (design.T @ y)
            freedom = max(len(y) - len(rounds) - np.trace(inverse @ design.T @ design), 1)
            variance = np.sum((y - design @ effect) ** 2) / freedom
            return centred(effect, labels), np.sqrt(variance * inverse.diagonal().clip(min=0))

        rng, count = np.random.default_rng(0), len(gains)
        splits = [np.array_split(rng.permutation(count), 2) for _ in range(_SPLITS)]
        with np.errstate(invalid="ignore", divide="ignore"):  # no prompt may differ from another
            halves = np.mean([np.corrcoef(fit(a)[0], fit(b)[0])[0, 1] for a, b in splits])
        return Effects(*fit(np.arange(count)), float(2 * halves / (1 + abs(halves))))
