"""Offsets that cancel a prompt's bias towards some labels, where that is shown to help."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from ameicl.valuation.objectives import Objective

_FOLDS = 5
_ENOUGH_EVIDENCE = 1.645  # the 5% level
_SMOOTHING = 0.25  # noise on calibrated logits, so that no single row decides between powers


def _calibrate(logits: np.ndarray, gold: np.ndarray) -> tuple[np.ndarray, float]:
    """Logistic regression with an offset for each label and one temperature for all."""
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
    return np.array(bias) * unit / scale - centre, unit / scale


def _fit(logits: np.ndarray, gold: np.ndarray, objective: Objective) -> np.ndarray:
    """Calibrated logits maximise accuracy. A macro objective wants less of the class prior in
    them, so it picks the power of the prior that does best (logit adjustment)."""
    offsets, temperature = _calibrate(logits, gold)
    if objective.macro:
        counts = np.bincount(gold, minlength=len(offsets)).clip(min=1)
        shares = np.bincount(gold, objective.weights(gold), len(offsets))
        prior = shares.clip(min=shares[shares > 0].min())
        priors = prior ** objective.prior_powers()[:, None]
        choices = offsets + temperature * np.log(priors / counts)
        noise = np.full(len(gold), (_SMOOTHING * temperature) ** 2)
        offsets = max(
            choices, key=lambda each: float(objective.expected(logits + each, gold, noise))
        )
    return np.asarray(offsets - offsets.mean())


def helpful_offsets(
    logits: np.ndarray, gold: np.ndarray, objective: Objective
) -> np.ndarray | None:
    """Offsets to add to logits [calls, classes], if they raise the cross-validated score."""
    if logits.shape[1] < 2 or len(gold) < 4 * _FOLDS:
        return None
    logits = logits - logits.mean(axis=1, keepdims=True)
    fold = np.random.default_rng(0).permutation(len(gold)) % _FOLDS
    offsets = np.array([_fit(logits[fold != k], gold[fold != k], objective) for k in range(_FOLDS)])
    evidence = objective.paired_test(logits + offsets[fold], logits, gold)
    return _fit(logits, gold, objective) if evidence > _ENOUGH_EVIDENCE else None
