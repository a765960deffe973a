"""Fitting linear classifiers, each with scores of its training rows as if they were unseen."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize
from scipy.sparse import issparse
from scipy.special import log_softmax, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from ameicl.programs.readout import Features, Linear

_FOLDS = 10
_SMALL_FIT = 20_000  # rows times classes; a larger one gets half the folds
_INVERSE_PENALTIES = (1.0, 10.0, 100.0)  # scikit-learn's C, for rows of length 1
_FEW_CLASSES = 10  # with more, the rows of each are few, and a weak penalty is always near the best
_WEAK_PENALTY = 30.0
_TUNING_ROWS = 600
_TUNING_CLASSES = 80
_UNSEEN = -20.0  # the logit of a class that has no training row


@dataclass(frozen=True, eq=False)
class Fit:
    linear: Linear
    held_out: np.ndarray  # [rows, classes]


def folds_of(gold: np.ndarray, count: int) -> np.ndarray:
    """Deal each class's rows round the folds. The rows are in random order already."""
    return np.argsort(np.argsort(gold, kind="stable")) % count


def turns(labels: np.ndarray) -> np.ndarray:
    """For each row, how many rows before it have its label."""
    order = np.argsort(labels, kind="stable")
    return np.argsort(order) - np.searchsorted(labels[order], labels)


def log_prior(gold: np.ndarray, classes: int) -> np.ndarray:
    """Less its mean."""
    logs = np.log(np.bincount(gold, minlength=classes) + 1.0)
    return (logs - logs.mean()).astype(np.float32)


def logistic(name: str, x: Any, gold: np.ndarray, classes: int) -> Fit:
    """Logistic regression on one block. Each fold gets the penalty that is best on the others."""
    grid = _INVERSE_PENALTIES if classes <= _FEW_CLASSES else (_WEAK_PENALTY,)
    folds = _FOLDS if len(gold) * classes <= _SMALL_FIT else _FOLDS // 2
    fold = folds_of(gold, folds)
    scores = np.zeros((len(grid), len(gold), classes), np.float32)
    for k in np.unique(fold):
        rest, own = fold != k, fold == k
        for at, linear in enumerate(_logistic_path(name, x[rest], gold[rest], classes, grid)):
            scores[at, own] = log_softmax(linear({name: x[own]}), axis=1)
    losses = -scores[:, np.arange(len(gold)), gold]
    best = np.array([losses[:, fold != k].sum(axis=1).argmin() for k in range(folds)])
    (linear,) = _logistic_path(name, x, gold, classes, (grid[losses.sum(axis=1).argmin()],))
    return Fit(linear, scores[best[fold], np.arange(len(gold))])


def _logistic_path(
    name: str, x: Any, gold: np.ndarray, classes: int, grid: tuple[float, ...]
) -> list[Linear]:
    seen, path = np.unique(gold), []
    model = LogisticRegression(solver="newton-cg", warm_start=True, max_iter=30)
    for inverse_penalty in grid:
        weights = np.zeros((x.shape[1], classes), np.float32)
        bias = np.full(classes, _UNSEEN, np.float32)
        bias[seen] = 0
        if len(seen) > 1:
            with warnings.catch_warnings():  # about rounding near the optimum, and rare classes
                for category in (ConvergenceWarning, RuntimeWarning, UserWarning):
                    warnings.simplefilter("ignore", category)
                model.set_params(C=inverse_penalty).fit(x, gold)
            own = seen[-len(model.coef_) :]  # of two classes, only the second has weights
            weights[:, own], bias[own] = model.coef_.T, model.intercept_
        path.append(Linear({name: weights}, bias))
    return path


def ridge(features: Features, gold: np.ndarray, classes: int) -> Fit:
    """Ridge regression on one-hot targets, with a penalty of its own for each block, so that a
    block that does not help is in effect not read.

    The penalties are cross-validated on half the rows, and serve for the leave-one-out scores of
    the other half. Both have closed forms (Rasmussen and Williams, 2006, section 5.4.2).
    """
    blocks = {name: _Block.of(x) for name, x in features.items()}
    targets = (np.eye(classes, dtype=np.float32)[gold] - 1 / classes) * classes**0.5
    half, held_out = folds_of(gold, 2), np.zeros_like(targets)
    # In a sample of many classes, too few rows would have another of their class.
    common = np.argsort(-np.bincount(gold), kind="stable")[:_TUNING_CLASSES]
    tuned = []
    for k in (0, 1):
        rows = np.flatnonzero((half == k) & np.isin(gold, common))[:_TUNING_ROWS]
        kernels = np.array([block.kernel(rows) for block in blocks.values()])
        tuned.append(_variances(kernels, targets[np.ix_(rows, common)]))
    kernels = np.ones((2, len(gold), len(gold)), np.float32)  # the ones are the intercept's
    for at, block in enumerate(blocks.values()):
        own = block.kernel(slice(None))
        for k in (0, 1):
            kernels[k] += tuned[k][at] * own
    members = []
    for k, (*variances, noise) in enumerate(tuned):
        inverse = _inverse(kernels[k], noise)
        dual = inverse @ targets
        held_out[half != k] = (targets - dual / inverse.diagonal()[:, None])[half != k]
        bias, weights = dual.sum(axis=0), {}
        for variance, (name, block) in zip(variances, blocks.items(), strict=True):
            weights[name] = variance * (block.x.T @ dual) / block.scale[:, None]
            bias -= block.centre @ weights[name]
        members.append(Linear(weights, bias))
    return Fit(Linear.mix([0.5, 0.5], members), held_out)


@dataclass(frozen=True, eq=False)
class _Block:
    """Features less `centre`, over `scale`. Their rows have a mean square length of 1."""

    x: Any
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, x: Any) -> "_Block":
        if issparse(x):
            return cls(x, np.zeros(x.shape[1], np.float32), np.ones(x.shape[1], np.float32))
        centre, spread = x.mean(axis=0), x.std(axis=0)
        scale = (spread + 0.1 * np.median(spread) + 1e-4) * x.shape[1] ** 0.5
        return cls((x - centre) / scale, centre, scale)

    def kernel(self, rows: np.ndarray | slice) -> np.ndarray:
        x = self.x[rows]
        return (x @ x.T).toarray() if issparse(x) else x @ x.T


def _inverse(kernel: np.ndarray, noise: float) -> np.ndarray:
    """Of the kernel with `noise` on its diagonal. The kernel is overwritten."""
    kernel.flat[:: len(kernel) + 1] += noise
    upper = lapack.spotri(lapack.spotrf(kernel.T, overwrite_a=True)[0], overwrite_c=True)[0]
    return (upper + np.triu(upper, 1).T).T


def _variances(kernels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The weight of each block's kernel, and last of the noise, that give the least leave-one-out
    error. A prior holds them near an even split, which few rows cannot better."""
    count, rows = len(kernels), len(targets)
    start = np.log([*[1 / count] * count, 1.0])
    flat = kernels.reshape(count, -1)

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        variances = np.exp(logs).astype(np.float32)
        inverse = _inverse((variances[:-1] @ flat).reshape(rows, rows) + 1, variances[-1])
        dual, diagonal = inverse @ targets, inverse.diagonal()[:, None]
        errors = dual / diagonal
        total = (errors**2).sum(dtype=float) + 1e-9
        # Half the derivative of the total by each entry of the kernel.
        slope = (inverse * (errors**2 / diagonal).sum(axis=1)) @ inverse
        slope -= inverse @ (errors / diagonal) @ dual.T
        gradient = np.append(flat @ slope.ravel(), slope.trace()) * variances * rows / total
        away = logs - start
        return rows * np.log(total) + away @ away, 2 * (gradient + away)

    bounds = [(-8, 2.5)] * count + [(-4, 3)]
    return np.exp(_minimum(loss, start, bounds, 12) if rows else start).astype(np.float32)


def _minimum(loss: Callable[..., Any], start: np.ndarray, bounds: Any, calls: int) -> np.ndarray:
    options = {"maxfun": calls, "ftol": 1e-5}
    return minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x


def stack(scores: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """The shares of members' held-out `scores` [members, rows, classes] whose sum has the least log
    loss, which also calibrates it. The last member is the prior, which others may overstate."""
    start = np.append(np.full(len(scores) - 1, 1 / len(scores)), 0)
    flat = scores.reshape(len(scores), -1)
    own = np.arange(len(gold)), gold

    def loss(shares: np.ndarray) -> tuple[float, np.ndarray]:
        logp = log_softmax((shares.astype(np.float32) @ flat).reshape(scores.shape[1:]), axis=1)
        error = np.exp(logp)
        error[own] -= 1
        away = shares - start
        return away @ away - logp[own].sum(dtype=float), 2 * away + flat @ error.ravel()

    return _minimum(loss, start, [(0, None)] * (len(scores) - 1) + [(None, None)], 40)


def doubt(logits: np.ndarray, given: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """From held-out logits and their labels, a function that gives such rows' chances of a wrong
    label. It takes the true class to follow the logits at some temperature, and some share of the
    labels to have been changed to another at random, and fits both."""

    def chances(at: np.ndarray, logits: np.ndarray, given: np.ndarray) -> tuple[Any, Any]:
        own = softmax(float(at[0]) * logits, axis=1)[np.arange(len(given)), given].astype(float)
        return (1 - at[1]) * own, at[1] * (1 - own) / max(logits.shape[1] - 1, 1)

    def loss(at: np.ndarray) -> float:
        # The prior is worth a hundred rows with two wrong labels.
        prior = 2 * np.log(at[1]) + 98 * np.log(1 - at[1]) - np.log(at[0]) ** 2
        return -prior - np.log(np.add(*chances(at, logits, given)) + 1e-12).sum()

    best = minimize(
        loss, [1.2, 0.05], method="Nelder-Mead", bounds=[(1, 3), (0.005, 0.4)], tol=0.01
    )

    def of(logits: np.ndarray, given: np.ndarray) -> np.ndarray:
        right, wrong = chances(best.x, logits, given)
        return wrong / (right + wrong)

    return of
