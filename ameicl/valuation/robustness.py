"""Robust logits are `logits + eps * direction`. This chooses eps."""

from collections.abc import Sequence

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
