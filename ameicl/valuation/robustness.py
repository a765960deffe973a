"""Robust logits are `logits + eps * direction`. This chooses eps, and applies it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ameicl.valuation.problem import Trial, Valuation

_LARGEST_EPS = 0.1  # the low end of the paper's range


def default_eps(v: Valuation, trials: Sequence[Trial]) -> float:
    """The largest eps up to 0.1 that costs at most a third of the clean lead over chance.

    What a step of eps does depends on the model's scale. Once robust utility is below chance,
    the most "robust" prompt is one that always gives the same answer.
    """
    classes, objective = v.problem.classes, v.weighted
    gold = np.concatenate([v.problem.gold[trial.queries].ravel() for trial in trials])
    logits = np.concatenate([trial.logits.reshape(-1, classes) for trial in trials])
    directions = [t.direction.reshape(-1, classes) for t in trials if t.direction is not None]
    direction = np.concatenate(directions)
    clean = objective.per_call(logits, gold).mean()
    floor = clean - max(clean - objective.chance(logits, gold), 0) / 3
    for eps in _LARGEST_EPS * 0.9 ** np.arange(120):
        if objective.per_call(logits + eps * direction, gold).mean() >= floor:
            return float(f"{eps:.3g}")
    return 0.0


def perturbed(trials: Sequence[Trial], eps: float) -> list[Trial]:
    """The trials with their robust logits. The first has directions, and every query.

    A second engine replays only some trials. Elsewhere, a call's direction is taken to be its
    query's usual one, plus a multiple of how far its logits lie from the usual ones.
    """
    first = trials[0]
    assert first.direction is not None

    def unusual(numbers: np.ndarray, usual: np.ndarray) -> np.ndarray:
        return np.asarray(numbers - usual - (numbers - usual).mean(axis=-1, keepdims=True))

    logits, direction = first.logits.mean(axis=0), first.direction.mean(axis=0)
    x, y = unusual(first.logits, logits), unusual(first.direction, direction)
    slope = (x * y).sum() / (np.square(x).sum() + 1e-12)

    def completed(trial: Trial) -> Trial:
        if trial.direction is not None:
            return trial
        at = (trial.queries[0][:, None] == first.queries[0]).argmax(axis=1)
        return replace(trial, direction=direction[at] + slope * unusual(trial.logits, logits[at]))

    return [completed(trial).perturbed(eps) for trial in trials]
