"""Probabilistic PCA: a prompt's logits on all evaluation queries, inferred from a few of them.

Prompts differ from each other in few ways: a bias towards each label, how far they separate the
classes, a scale, a sensitivity to some trait of the query such as its length. So

    logits[prompt, query] = mean[query] + factors[prompt] @ basis[:, query] + noise

with factors ~ N(0, I) (Tipping and Bishop, 1999). Bias, separation and scale are known components.
Separation decides how good a prompt can be, yet varies too little for PCA to find it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import helmert
from sklearn.preprocessing import scale

_CELLS_AT_ONCE = 1 << 20
_TINY = 1e-9
_EASE = 0.4  # further separation, for each standard score of a query's margin or ease
_SEPARATION_WEIGHT = 2  # of its error against another factor's, in choosing anchors
_LEAST_VARIATION = (0.12, 0.2)  # of scale and of separation, as shares of their means
_LEAST_RELIABILITY = 0.25
_MOST_DESIGN_FACTORS = 24  # the last ones; with many classes, any query shows the biases


def _centre(logits: np.ndarray) -> np.ndarray:
    return logits if logits.shape[-1] == 1 else logits - logits.mean(axis=-1, keepdims=True)


def _strong_axes(deviations: np.ndarray, columns: int, most: int) -> np.ndarray:
    """Up to `most` principal axes of centred rows, each of `columns` free numbers: those that pass
    the Marchenko-Pastur edge, which noise alone would reach."""
    rows = len(deviations)
    _, singular, axes = np.linalg.svd(deviations, full_matrices=False)
    rank = min(most, (rows - 1) // 3)
    noise = np.square(singular[rank:]).sum() / (max(rows - 1 - rank, 1) * columns)
    edge = noise * (np.sqrt(rows) + np.sqrt(columns)) ** 2
    return np.asarray(axes[:rank][np.square(singular[:rank]) > edge + _TINY])


def _separation(mean: np.ndarray, gold: np.ndarray, ease: np.ndarray) -> tuple[np.ndarray, ...]:
    """Weights that read the right labels' mean lead from flattened logits, and how the logits
    move as that lead grows: most on the easy queries. Neither holds any label bias."""
    right = _centre(np.eye(mean.shape[1])[gold])
    margin = ((mean - mean.mean(axis=0)) * right).sum(axis=1)
    moves = right * (1 + _EASE * (scale(margin.round(9)) + ease).clip(-3, 3))[:, None]
    weights, moves = ((each - each.mean(axis=0)).ravel() for each in (right, moves))
    moves /= np.linalg.norm(moves) + _TINY
    return weights / max(weights @ moves, _TINY), moves


@dataclass(frozen=True, eq=False)
class PPCA:
    queries: np.ndarray  # [queries] the evaluation queries
    mean: np.ndarray  # [queries, classes]
    basis: np.ndarray  # [factors, queries, classes]; the last factor is separation
    noise: np.ndarray  # [queries] variance of each logit

    @classmethod
    def fit(
        cls,
        evaluated: np.ndarray,
        logits: np.ndarray,
        gold: np.ndarray,
        ease: np.ndarray,
        most: int,
    ) -> "PPCA":
        """Fit on logits [prompts, queries, classes] for all the `evaluated` queries, with `most`
        unknown components at most. `ease` is a standard score of how plain a query's class is."""
        prompts, queries, classes = logits.shape
        contrasts = helmert(classes) if classes > 1 else np.ones((1, 1))
        mean, freedom = _centre(logits).mean(axis=0), max(prompts - 1, 1)
        deviation = _centre(logits) - mean
        bias = deviation.mean(axis=1, keepdims=True)
        bias_sd = np.sqrt(np.square(bias).sum() / (freedom * len(contrasts)))
        # Separation is taken out first, so that one factor holds all of the right labels' lead.
        weights, moves = _separation(mean, gold, ease)
        rest = np.vstack([deviation - bias, [mean - mean.mean(axis=0)]]).reshape(prompts + 1, -1)
        leads = rest @ weights
        rest -= np.outer(leads, moves)
        found = _strong_axes(rest[:-1], queries * len(contrasts), min(most, (queries - 1) // 2))
        stretch = rest[-1] - found.T @ (found @ rest[-1])
        axes = np.vstack([found, stretch / (np.linalg.norm(stretch) + _TINY)])
        residual = (rest - rest @ axes.T @ axes)[:-1].reshape(logits.shape)
        noise = np.square(residual).sum(axis=(0, 2)) / (
            max(freedom - len(found), 1) * len(contrasts)
        )
        # Components from few prompts fit those prompts' noise too, so new prompts stray further.
        noise = (noise + noise.mean()) / 2 * (1 + (len(found) + 1) / prompts) + _TINY
        loadings = np.column_stack([rest @ axes.T, leads])
        sd = np.sqrt((np.square(loadings[:-1]).sum(axis=0) / freedom - noise.mean()).clip(min=0))
        # A few prompts say little of how much the known components vary.
        least = np.abs(loadings[-1, -2:]) * _LEAST_VARIATION
        sd[-2:] = np.maximum(sd[-2:], least.clip(min=np.sqrt(noise.mean())))
        components = (np.vstack([axes, moves]) * sd[:, None]).reshape(-1, queries, classes)
        biases = np.repeat(bias_sd * contrasts[:, None], queries, axis=1)
        return cls(evaluated, mean, np.vstack([biases, components]), noise)

    def _covariance(self, at: np.ndarray, prior: np.ndarray | float = 1.0) -> np.ndarray:
        """The factors' posterior covariance, given the queries at these positions."""
        seen = self.basis[:, at] / np.sqrt(self.noise[at])[:, None]
        return np.linalg.inv(np.eye(len(seen)) / prior + np.tensordot(seen, seen, ((1, 2), (1, 2))))

    def infer(
        self,
        queries: np.ndarray,
        logits: np.ndarray,
        expected: np.ndarray | float = 0.0,
        variance: np.ndarray | float = 1.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Factors [prompts, factors] and their covariance, from logits on the same `queries` and
        a prior of `expected` factors with this `variance` [factors]."""
        at = (queries[:, None] == self.queries).argmax(axis=1)
        scaled = (_centre(logits) - self.mean[at]) / self.noise[at, None]
        covariance = self._covariance(at, variance)
        evidence = np.tensordot(scaled, self.basis[:, at], ((1, 2), (1, 2)))
        return (evidence + expected / variance) @ covariance, covariance

    def measure(self, queries: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Factors that are not shrunk towards zero, since a regression on shrunk ones would
        understate every effect; and the variance [factors] of their errors."""
        factors, covariance = self.infer(queries, logits)
        reliability = (1 - covariance.diagonal()).clip(min=_LEAST_RELIABILITY)
        return factors / reliability, 1 / reliability - 1

    def anchors(self, tokens: np.ndarray, count: int, eligible: np.ndarray) -> np.ndarray:
        """Greedy optimal design: the `eligible` queries that tell most for their `tokens`."""
        basis = self.basis[-_MOST_DESIGN_FACTORS:]
        loadings = (basis / np.sqrt(self.noise)[:, None]).swapaxes(0, 1)
        weights = np.r_[np.ones(len(basis) - 1), _SEPARATION_WEIGHT]
        information = loadings @ loadings.mT
        precision, chosen = np.eye(len(weights)), np.zeros(0, int)
        for _ in range(min(count, len(eligible))):
            narrowed = np.linalg.inv(precision) - np.linalg.inv(precision + information)
            gain = narrowed.diagonal(axis1=1, axis2=2) @ weights / tokens
            gain[chosen] = gain[~np.isin(self.queries, eligible)] = -np.inf
            chosen = np.append(chosen, gain.argmax())
            precision += information[chosen[-1]]
        return self.queries[chosen]

    def _shifts(self, factors: np.ndarray) -> np.ndarray:
        """`factors @ basis`. The biases, which may be many, are the same for every query."""
        biases = max(self.mean.shape[1] - 1, 1)
        others = np.tensordot(factors[:, biases:], self.basis[biases:], 1)
        return np.asarray(others + (factors[:, :biases] @ self.basis[:biases, 0])[:, None])

    def variance(self, covariance: np.ndarray) -> np.ndarray:
        """The variance of each query's logits, when the factors have this covariance."""
        spread = np.einsum("fqc,fqc->q", self._shifts(covariance), self.basis)
        return spread / max(self.basis.shape[-1] - 1, 1) + self.noise

    def predict(
        self,
        measure: Callable[[np.ndarray, np.ndarray], np.ndarray],
        factors: np.ndarray,
        variance: np.ndarray,
        errors: np.ndarray | None = None,
    ) -> np.ndarray:
        """`measure(logits, their variance)` for factors [prompts, factors] that have these
        standard `errors`, when each query's logits have a further `variance`."""
        power = np.square(self.basis).sum(axis=-1) / max(self.basis.shape[-1] - 1, 1)
        step, parts = max(1, _CELLS_AT_ONCE // self.mean.size), []
        for at in range(0, len(factors), step):
            logits = self.mean + self._shifts(factors[at : at + step])
            own = 0.0 if errors is None else np.square(errors[at : at + step]) @ power
            parts.append(measure(logits, variance + own))
        return np.concatenate(parts)
