"""Offsets that cancel a prompt's bias towards some labels, where that is shown to help."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from ameicl.valuation.objectives import Objective

_FOLDS = 5
_ENOUGH_EVIDENCE = 1.645  # the 5% level


def _fit(logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """Logistic regression with one scale for all logits and one intercept for each label."""
    centre = logits.mean(axis=0)
    unit = (logits - centre).std() + 1e-9
    x, onehot = (logits - centre) / unit, np.eye(logits.shape[1])[gold]

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale, bias = parameters[0], parameters[1:]
        logp = log_softmax(scale * x + bias, axis=1)
        error = np.exp(logp) - onehot
        return bias @ bias / 2 - (logp * onehot).sum(), np.r_[
            (error * x).sum(), error.sum(0) + bias
        ]

    bounds = [(0.1, 100)] + [(None, None)] * len(centre)
    scale, *bias = minimize(loss, np.r_[1.0, 0 * centre], jac=True, bounds=bounds).x
    offsets = np.array(bias) * unit / scale - centre
    return np.asarray(offsets - offsets.mean())


def helpful_offsets(
    logits: np.ndarray, gold: np.ndarray, objective: Objective
) -> np.ndarray | None:
    """Offsets to add to logits [calls, classes], if they raise the cross-validated score."""
    if logits.shape[1] < 2 or len(gold) < 4 * _FOLDS:
        return None
    logits = logits - logits.mean(axis=1, keepdims=True)
    fold = np.random.default_rng(0).permutation(len(gold)) % _FOLDS
    offsets = np.array([_fit(logits[fold != k], gold[fold != k]) for k in range(_FOLDS)])
    evidence = objective.paired_test(logits + offsets[fold], logits, gold)
    return _fit(logits, gold) if evidence > _ENOUGH_EVIDENCE else None
