"""Probabilistic PCA: a prompt's logits on all evaluation queries, inferred from a few of them.

Prompts differ from each other in few ways: a bias towards each label, a scale, a sensitivity to
some trait of the query such as its length. So

    logits[prompt, query] = mean[query] + factors[prompt] @ basis[:, query] + noise

with factors ~ N(0, I) (Tipping and Bishop, 1999). The label biases are known components.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import helmert

_CELLS_AT_ONCE = 1 << 20


def _centre(logits: np.ndarray) -> np.ndarray:
    return logits if logits.shape[-1] == 1 else logits - logits.mean(axis=-1, keepdims=True)


@dataclass(frozen=True, eq=False)
class PPCA:
    queries: np.ndarray  # [queries] the evaluation queries
    mean: np.ndarray  # [queries, classes]
    basis: np.ndarray  # [factors, queries, classes]
    noise: np.ndarray  # [queries] variance of each logit

    @classmethod
    def fit(cls, evaluated: np.ndarray, logits: np.ndarray, most_components: int) -> "PPCA":
        """Fit on logits [prompts, queries, classes] for all the `evaluated` queries."""
        prompts, queries, classes = logits.shape
        contrasts = helmert(classes) if classes > 1 else np.ones((1, 1))
        mean = _centre(logits).mean(axis=0)
        deviation = _centre(logits) - mean
        bias = deviation.mean(axis=1, keepdims=True)
        bias_sd = np.sqrt(np.square(bias).sum() / (max(prompts - 1, 1) * len(contrasts)))
        rest = (deviation - bias).reshape(prompts, -1)
        left, singular, right = np.linalg.svd(rest, full_matrices=False)
        rank = min(most_components, (prompts - 1) // 2, (queries - 1) // 2)
        residual = rest - (left[:, :rank] * singular[:rank]) @ right[:rank]
        noise = np.square(residual).reshape(logits.shape).sum(axis=(0, 2))
        noise /= max(prompts - 1 - rank, 1) * len(contrasts)
        # Components from few prompts fit those prompts' noise too, so new prompts stray further.
        noise = (noise + noise.mean()) / 2 * (1 + (rank + 1) / prompts) + 1e-9
        power = np.square(singular[:rank]) - np.square(singular[rank : prompts - 1]).mean()
        components = right[:rank] * np.sqrt(power.clip(0) / max(prompts - 1, 1))[:, None]
        basis = np.concatenate(
            [
                np.repeat(bias_sd * contrasts[:, None], queries, axis=1),
                components.reshape(rank, queries, classes),
            ]
        )
        return cls(evaluated, mean, basis, noise)

    def _covariance(self, at: np.ndarray) -> np.ndarray:
        """The factors' posterior covariance, given the queries at these positions."""
        seen = self.basis[:, at] / np.sqrt(self.noise[at])[:, None]
        return np.linalg.inv(np.eye(len(seen)) + np.tensordot(seen, seen, ((1, 2), (1, 2))))

    def infer(self, queries: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Factors [prompts, factors] and their covariance, from logits on the same `queries`."""
        at = (queries[:, None] == self.queries).argmax(axis=1)
        scaled = (_centre(logits) - self.mean[at]) / self.noise[at, None]
        covariance = self._covariance(at)
        return np.tensordot(scaled, self.basis[:, at], ((1, 2), (1, 2))) @ covariance, covariance

    def anchors(self, tokens: np.ndarray, count: int, eligible: np.ndarray) -> np.ndarray:
        """Greedy optimal design: the `eligible` queries that tell most for their `tokens`."""
        flat = self.basis.reshape(len(self.basis), -1)
        weight = flat @ flat.T
        loadings = self.basis.transpose(1, 0, 2)
        noise = self.noise[:, None, None] * np.eye(loadings.shape[-1])
        chosen = np.zeros(0, int)
        for _ in range(min(count, len(eligible))):
            linked = self._covariance(chosen) @ loadings
            explained = np.linalg.solve(loadings.mT @ linked + noise, linked.mT @ weight @ linked)
            gain = np.trace(explained, axis1=1, axis2=2) / tokens
            gain[chosen] = gain[~np.isin(self.queries, eligible)] = -np.inf
            chosen = np.append(chosen, gain.argmax())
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
