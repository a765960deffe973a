"""Elastic Net of prompts' factors on the examples that they showed.

Accuracy does not add up over a prompt's examples (two opposite biases cancel), but factors do.
Columns come in blocks, and each block's penalty is set from the data by MacKay's evidence update.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNet

from ameicl.valuation.adaptive.trust import example_features
from ameicl.valuation.adaptive.tuning import Tuning
from ameicl.valuation.problem import Problem

_EXAMPLE, _AT_END, _FEATURE, _FEATURE_AT_END, _ORDER = range(5)  # blocks of columns
_MOST_SOLVED = 100  # columns for the order whose variances are solved exactly


class Design:
    """Columns: each example; each example in first and in last place; the same for its features,
    by class; and the order of the labels."""

    def __init__(self, problem: Problem, tuning: Tuning) -> None:
        self.problem, self.tuning = problem, tuning
        count, classes, shots = len(problem.labels), problem.classes, problem.shots
        self.descriptions = example_features(problem)
        features = sparse.csr_array(self.descriptions)
        kinds = features.shape[1]
        if classes <= tuning.most_classes_with_features:
            features = sparse.hstack(
                [features * (problem.labels == c)[:, None] for c in range(classes)], "csr"
            )
        self.features = features
        self.patterns = classes**shots if classes**shots <= tuning.most_label_orders else 0
        width = features.shape[1]
        sizes = [count, 2 * count, width, 2 * width, classes * shots + self.patterns + 1]
        self.blocks = np.repeat(np.arange(len(sizes)), sizes)
        # A few features matter and most do not, so each has a penalty of its own.
        self.groups = self.blocks.copy()
        self.groups[self.blocks == _FEATURE] = len(sizes) + np.arange(width) % kinds
        self.groups[self.blocks == _FEATURE_AT_END] = (
            len(sizes) + kinds + np.arange(2 * width) % kinds
        )

    def _indicators(self, columns: np.ndarray, width: int) -> sparse.csr_array:
        starts = np.arange(len(columns) + 1, dtype=np.int32) * columns.shape[1]
        entries = (np.ones(columns.size), columns.ravel().astype(np.int32), starts)
        return sparse.csr_array(entries, shape=(len(columns), width))

    def matrix(self, prompts: np.ndarray) -> sparse.csr_array:
        problem, count = self.problem, len(self.problem.labels)
        shown = [
            self._indicators(part, count) for part in (prompts, prompts[:, :1], prompts[:, -1:])
        ]
        labels, places = problem.labels[prompts], np.arange(problem.shots)
        order = [labels + problem.classes * places]
        offset = problem.classes * problem.shots
        if self.patterns:
            order.append(offset + labels @ problem.classes ** places[:, None])
        order.append(np.full((len(prompts), 1), offset + self.patterns))
        orders = self._indicators(np.hstack(order), offset + self.patterns + 1)
        return sparse.hstack([*shown, *(part @ self.features for part in shown), orders], "csr")

    def per_example(
        self, coefficients: np.ndarray, power: int = 1, order: np.ndarray | None = None
    ) -> np.ndarray:
        """Each example's effect in a random place, or with `power` 2 the variance of that. Given
        the `order` of the classes, the place is one of its class's."""
        own, ends, traits, trait_ends = (coefficients[self.blocks == b] for b in range(_ORDER))
        labels, features = self.problem.labels[:, None], self.features.power(power)
        total = own + features @ traits
        for place, end, trait in zip(
            (0, -1), np.split(ends, 2), np.split(trait_ends, 2), strict=True
        ):
            chance: np.ndarray | float = 1 / self.problem.shots
            if order is not None:
                chance = (labels == order[place]) / (order == order[place]).sum()
            total += chance**power * (end + features @ trait)
        return np.asarray(total)


@dataclass(frozen=True, eq=False)
class Regression:
    design: Design
    coefficients: np.ndarray  # [columns, factors]
    variances: np.ndarray  # [columns, factors] of the coefficients
    unexplained: np.ndarray  # [factors] variance that no example or order accounts for

    def predict(self, prompts: np.ndarray) -> np.ndarray:
        return np.asarray(self.design.matrix(prompts) @ self.coefficients)


def regress(
    design: Design, prompts: np.ndarray, factors: np.ndarray, errors: np.ndarray, updates: int
) -> Regression:
    """Fit each factor, which was measured with `errors` of this variance; `updates` times, the
    penalties are re-estimated and it is fitted again."""
    matrix = design.matrix(prompts).tocsc()
    squares = matrix.power(2)
    shares = design.tuning.block_shares / (np.bincount(design.blocks, squares.mean(0)) + 1e-9)
    expected = np.ones(design.groups.max() + 1)
    expected[design.groups] = shares[design.blocks]
    used = np.flatnonzero(np.diff(matrix.indptr))
    matrix, blocks = matrix[:, used], design.groups[used]
    coefficients = np.zeros((len(design.blocks), factors.shape[1]))
    variances = np.zeros_like(coefficients)
    unexplained = np.zeros(factors.shape[1])
    for index, target in enumerate(factors.T):
        centre, sd = target.mean(), target.std()
        if sd > 1e-9:
            standard = (target - centre) / sd
            fit = _fit_one(matrix, blocks, standard, expected, updates, design.tuning)
            coefficients[used, index] = fit.coefficients * sd
            variances[:, index] = fit.priors[design.groups] * sd**2
            variances[used, index] = fit.variances * sd**2
            unexplained[index] = max(fit.noise * sd**2 - errors[index], fit.noise * sd**2 / 4)
        coefficients[-1, index] += centre
    return Regression(design, coefficients, variances, unexplained)


@dataclass(frozen=True, eq=False)
class _Fit:
    coefficients: np.ndarray
    variances: np.ndarray
    priors: np.ndarray  # [blocks] variance of a coefficient before the data
    noise: float


def _fit_one(
    matrix: sparse.csc_array,
    blocks: np.ndarray,
    target: np.ndarray,
    expected: np.ndarray,
    updates: int,
    tuning: Tuning,
) -> _Fit:
    priors, noise = expected, 1 - np.sum(tuning.block_shares)
    coefficients = np.zeros(len(blocks))
    model = ElasticNet(fit_intercept=False, warm_start=True, max_iter=60, tol=1e-3)
    for step in range(updates + 1):
        # Scaling a column by its prior sd turns one penalty into a penalty for each block.
        sd = np.sqrt(priors[blocks])
        scaled = matrix.copy()
        scaled.data *= np.repeat(sd, np.diff(matrix.indptr))
        # Penalties that were estimated from sparse fits would grow until no example was left.
        model.l1_ratio = tuning.l1_ratio if step == updates else tuning.update_l1_ratio
        model.alpha, model.coef_ = noise / len(target), coefficients / sd
        with warnings.catch_warnings():
            # The duality gap closes long after the coefficients have stopped moving.
            warnings.simplefilter("ignore", ConvergenceWarning)
            coefficients = model.fit(scaled, target, check_input=False).coef_ * sd
        variances = _posterior_variances(matrix, blocks, priors[blocks], noise)
        if step < updates:
            measured = np.bincount(blocks, 1 - variances / priors[blocks], len(priors))
            power = np.bincount(blocks, coefficients**2, len(priors))
            priors = (power + tuning.prior_weight * expected) / (measured + tuning.prior_weight)
            misfit = np.square(target - matrix @ coefficients).sum()
            noise = (misfit + 0.25) / (max(len(target) - measured.sum(), 0) + 1)
    return _Fit(coefficients, variances, priors, noise)


def _posterior_variances(
    matrix: sparse.csc_array, blocks: np.ndarray, priors: np.ndarray, noise: float
) -> np.ndarray:
    """Variances under the ridge part of the penalty, in time linear in the prompts.

    To one example, the uncertain effects of a prompt's other examples are more noise, which a few
    rounds of message passing settle. The few dense columns are then solved exactly.
    """
    order = blocks == _ORDER
    alone = (blocks < _FEATURE) | (order & (order.sum() > _MOST_SOLVED))
    indicators, dense, count = matrix[:, alone], matrix[:, ~alone], alone.sum()
    rows, columns = indicators.indices, np.repeat(np.arange(count), np.diff(indicators.indptr))
    others = priors[alone][columns]  # each entry's variance, given every prompt but its own
    for _ in range(4):
        spread = noise + np.bincount(rows, others, matrix.shape[0])
        evidence = 1 / (spread[rows] - others)
        precision = 1 / priors[alone] + np.bincount(columns, evidence, count)
        others = 1 / (precision[columns] - evidence)
    gram = (dense.T @ (dense * (1 / spread)[:, None])).toarray()
    variances = np.empty(len(priors))
    variances[~alone] = np.linalg.inv(gram + np.diag(1 / priors[~alone])).diagonal()
    # What the dense columns take from the prompts is not there for the examples.
    left = max(1 - (1 - variances[~alone] / priors[~alone]).sum() / len(spread), 0)
    variances[alone] = left / precision + (1 - left) * priors[alone]
    return variances
