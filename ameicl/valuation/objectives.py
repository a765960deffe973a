"""How prompts are judged. A *utility* is the paper's Q; a *score* is that in reported units."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm
from scipy.stats import t as student

FALSE_SIGNAL = 0.02  # the level of the tests behind `signal`
_PROBIT = 1.7  # a logistic curve of this slope is closest to the normal distribution function


@dataclass(frozen=True)
class Objective(ABC):
    """Logits are [..., calls, classes], and gold classes are [calls]."""

    name: str
    points: int = 100  # of score, for a utility of 1

    @abstractmethod
    def per_call(self, logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
        """Terms [..., calls] whose mean is the utility."""

    @abstractmethod
    def expected(self, logits: np.ndarray, gold: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Expected utility [...] when each logit has Gaussian noise of `variance` [..., calls]."""

    @abstractmethod
    def shuffled(
        self, logits: np.ndarray, gold: np.ndarray, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """For a permutation test: endless draws of utilities [prompts] that differ only by luck."""

    def score(self, logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
        """The utility [...] as it is reported: in percent for classes."""
        return self.points * self.per_call(logits, gold).mean(axis=-1)

    def paired_test(self, logits: np.ndarray, rivals: np.ndarray, gold: np.ndarray) -> float:
        """A one-sided paired t-test that `logits` beat `rivals`, as a standard normal score.
        Either may hold several prompts, which count by their mean."""
        if len(gold) < 2:
            return 0.0
        ours, theirs = (self.per_call(x, gold).reshape(-1, len(gold)) for x in (logits, rivals))
        gains = ours.mean(axis=0) - theirs.mean(axis=0)
        if not gains.any():
            return 0.0
        # A few equal gains are weak evidence, not a spread of zero, so a gain of 0 is counted too.
        error = np.append(gains, 0).std(ddof=1) / np.sqrt(len(gains))
        return float(norm.isf(student.sf(gains.mean() / error, len(gains) - 1)).clip(-8, 8))


class _Accuracy(Objective):
    def per_call(self, logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
        return (logits.argmax(axis=-1) == gold) * 1.0

    def expected(self, logits: np.ndarray, gold: np.ndarray, variance: np.ndarray) -> np.ndarray:
        slope = (_PROBIT / np.sqrt(2 * variance + 1e-12)).astype(np.float32)
        classes = np.ascontiguousarray(np.moveaxis(logits, -1, 0), np.float32)
        behind = (classes - logits[..., np.arange(len(gold)), gold].astype(np.float32)) * slope
        return (1 / np.exp(behind.clip(-30, 30)).sum(axis=0)).mean(axis=-1, dtype=float)

    def shuffled(
        self, logits: np.ndarray, gold: np.ndarray, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        answers = logits.argmax(axis=-1)
        while True:
            yield (answers == rng.permutation(gold)).mean(axis=-1)


class _MeanScore(Objective):
    """For free text, where a call's one column is its utility already."""

    def per_call(self, logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
        return logits[..., 0]

    def expected(self, logits: np.ndarray, gold: np.ndarray, variance: np.ndarray) -> np.ndarray:
        return logits[..., 0].mean(axis=-1)

    def shuffled(
        self, logits: np.ndarray, gold: np.ndarray, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        while True:  # there are no labels to shuffle, so each query's utilities change prompts
            yield rng.permuted(logits[..., 0], axis=0).mean(axis=-1)


ACCURACY: Objective = _Accuracy("accuracy")
MEAN_SCORE: Objective = _MeanScore("mean-score", points=1)
OBJECTIVES = {objective.name: objective for objective in (ACCURACY, MEAN_SCORE)}
