"""A prompt's utility from its label logits: accuracy, counted or expected, clean or robust.

With one class (free-text answers) a call's only score is its utility.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import norm
from scipy.stats import t as student

from ameicl.valuation.problem import Trial

LARGEST_EPS = 0.1
# A logistic curve of this slope is closest to the normal distribution function.
_PROBIT = 1.7
# Counting hits ignores how close each one was. Blurring margins by this share of their spread
# ranks prompts better on few queries.
_BLUR = 0.45


def hits(logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """Map logits [..., calls, classes] to each call's utility."""
    return logits[..., 0] if logits.shape[-1] == 1 else (logits.argmax(axis=-1) == gold) * 1.0


def expected_utility(logits: np.ndarray, gold: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Mean utility over the queries, when each logit has noise of `variance` [..., queries]."""
    if logits.shape[-1] == 1:
        return logits[..., 0].mean(axis=-1)
    slope = (_PROBIT / np.sqrt(2 * variance + 1e-12)).astype(np.float32)
    classes = np.ascontiguousarray(np.moveaxis(logits, -1, 0), np.float32)
    behind = (classes - logits[..., np.arange(len(gold)), gold].astype(np.float32)) * slope
    return (1 / np.exp(behind.clip(-30, 30)).sum(axis=0)).mean(axis=-1, dtype=float)


def smooth_utility(
    logits: np.ndarray, gold: np.ndarray, variance: np.ndarray | float = 0.0
) -> np.ndarray:
    """`expected_utility` with each prompt's margins blurred in proportion to their spread."""
    classes = logits.shape[-1]
    centred = logits - logits.mean(axis=-1, keepdims=True)
    spread = centred.var(axis=-2).sum(axis=-1, keepdims=True) / max(classes - 1, 1)
    # Among many classes the winning margin is far smaller than the spread of all logits.
    return expected_utility(logits, gold, variance + (_BLUR * 2 / max(classes, 2)) ** 2 * spread)


def evidence(gains: np.ndarray) -> float:
    """A one-sided t-test of paired gains, one for each query, as a standard normal score."""
    if len(gains) < 2 or not gains.any():
        return 0.0
    # A few equal gains are weak evidence, not a spread of zero, so a gain of 0 is counted too.
    error = np.append(gains, 0).std(ddof=1) / np.sqrt(len(gains))
    return float(norm.isf(student.sf(gains.mean() / error, len(gains) - 1)).clip(-8, 8))


def default_eps(trials: Sequence[Trial], gold: np.ndarray) -> float:
    """The largest eps up to 0.1 that costs at most a third of the clean lead over chance.

    What a step of eps does depends on the model's scale. Once robust accuracy is below chance,
    the most "robust" prompt is one that always gives the same answer.
    """
    classes = trials[0].logits.shape[-1]
    answers = np.concatenate([gold[trial.queries].ravel() for trial in trials])
    logits = np.concatenate([trial.logits.reshape(-1, classes) for trial in trials])
    directions = [t.direction.reshape(-1, classes) for t in trials if t.direction is not None]
    direction = np.concatenate(directions)
    clean = hits(logits, answers).mean()
    floor = clean - max(clean - 1 / classes, 0) / 3
    for eps in LARGEST_EPS * 0.9 ** np.arange(120):
        if hits(logits + eps * direction, answers).mean() >= floor:
            return float(f"{eps:.3g}")
    return 0.0
