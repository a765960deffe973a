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
_EASE = 0.4  # further separation, for each standard score of a query's margin or ease
_SEPARATION_WEIGHT = 2  # of its error against another factor's, in choosing anchors
_LEAST_VARIATION = (0.25, 0.12)  # of separation and of scale, as shares of their means
_LEAST_RELIABILITY = 0.25
_MOST_DESIGN_FACTORS = 24  # the last ones; with many classes, any query shows the biases


def _centre(logits: np.ndarray) -> np.ndarray:
    return logits if logits.shape[-1] == 1 else logits - logits.mean(axis=-1, keepdims=True)


def _strong_components(deviations: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` principal axes of centred rows, those past the Marchenko-Pastur edge of noise."""
    rows, columns = deviations.shape
    _, singular, axes = np.linalg.svd(deviations, full_matrices=False)
    rank = min(most, (rows - 1) // 3)
    noise = np.square(singular[rank:]).sum() / (max(rows - 1 - rank, 1) * columns)
    edge = noise * (np.sqrt(rows) + np.sqrt(columns)) ** 2
    return np.asarray(axes[:rank][np.square(singular[:rank]) > edge + 1e-12])


def _separation(mean: np.ndarray, gold: np.ndarray, ease: np.ndarray) -> np.ndarray:
    """How logits [queries, classes] move as classes draw apart: the easy queries move most."""
    right = _centre(np.eye(mean.shape[1])[gold])
    margin = (mean * right).sum(axis=1)
    strength = 1 + _EASE * (scale(margin.round(9)) + ease).clip(-3, 3)
    return np.asarray(right * strength[:, None])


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
        """Fit on logits [prompts, queries, classes] for all the `evaluated` queries, with at `most`
        this many unknown components. `ease` is a standard score of how plain each one's class is."""
        prompts, queries, classes = logits.shape
        contrasts = helmert(classes) if classes > 1 else np.ones((1, 1))
        mean = _centre(logits).mean(axis=0)
        deviation = _centre(logits) - mean
        bias = deviation.mean(axis=1, keepdims=True)
        bias_sd = np.sqrt(np.square(bias).sum() / (max(prompts - 1, 1) * len(contrasts)))
        rest = (deviation - bias).reshape(prompts, -1)
        free = (rest.reshape(logits.shape) @ contrasts.T).reshape(prompts, -1)
        found = _strong_components(free, min(most, (queries - 1) // 2))
        axes = (found.reshape(len(found), queries, len(contrasts)) @ contrasts).reshape(
            -1, mean.size
        )

        def beyond_axes(pattern: np.ndarray) -> np.ndarray:
            flat = (pattern - pattern.mean(axis=0)).ravel()
            return np.asarray(flat - axes.T @ (axes @ flat)).reshape(mean.shape)

        for known in (_separation(beyond_axes(mean), gold, ease), mean):
            new = beyond_axes(known).ravel()
            axes = np.vstack([axes, new / (np.linalg.norm(new) + 1e-6)])
        loadings = rest @ axes.T
        noise = np.square(rest - loadings @ axes).reshape(logits.shape).sum(axis=(0, 2))
        noise /= max(prompts - 1 - len(found), 1) * len(contrasts)
        # Components from few prompts fit those prompts' noise too, so new prompts stray further.
        noise = (noise + noise.mean()) / 2 * (1 + (len(found) + 1) / prompts) + 1e-9
        power = np.square(loadings).sum(axis=0) / max(prompts - 1, 1)
        sd = np.sqrt((power - noise.mean()).clip(min=0))
        # A few prompts say little of how much the known components vary.
        least = np.array(_LEAST_VARIATION) * np.abs(axes[-2:] @ mean.ravel())
        sd[-2:] = np.maximum(sd[-2:], np.maximum(least, np.sqrt(noise.mean())))
        components = (axes * sd[:, None])[[*range(len(found)), -1, -2]]
        biases = np.repeat(bias_sd * contrasts[:, None], queries, axis=1)
        return cls(evaluated, mean, np.vstack([biases, components.reshape(-1, *mean.shape)]), noise)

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

    def variance(self, covariance: np.ndarray) -> np.ndarray:
        """The variance of each query's logits, when the factors have this covariance."""
        spread = np.einsum("fqc,fqc->q", np.tensordot(covariance, self.basis, 1), self.basis)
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
            logits = self.mean + np.tensordot(factors[at : at + step], self.basis, 1)
            own = 0.0 if errors is None else np.square(errors[at : at + step]) @ power
            parts.append(measure(logits, variance + own))
        return np.concatenate(parts)
