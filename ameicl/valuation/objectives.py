"""How prompts are judged. A *utility* is the paper's Q; a *score* is that in reported units."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import softmax
from scipy.stats import binomtest, norm
from scipy.stats import t as student

FALSE_SIGNAL = 0.02  # the level of the tests behind `signal`
_PROBIT = 1.7  # a logistic curve of this slope is closest to the normal distribution function


def _z_score(gains: np.ndarray, error: float) -> float:
    """A one-sided t-test of the mean gain, as a standard normal score."""
    return float(norm.isf(student.sf(gains.mean() / error, len(gains) - 1)).clip(-8, 8))


def _slope(variance: np.ndarray) -> np.ndarray:
    """A softmax of logits times this gives each answer's chance under noise of `variance`."""
    return (_PROBIT / np.sqrt(2 * variance + 1e-12)).astype(np.float32)


@dataclass(frozen=True)
class Objective(ABC):
    """Logits are [..., calls, classes], and gold classes are [calls]."""

    name: str
    shares: tuple[float, ...] | None = None  # of the classes, if the calls oversample some
    points: ClassVar[int] = 100  # of score, for a utility of 1
    macro: ClassVar[bool] = False  # whether classes count equally; only then are they oversampled

    @abstractmethod
    def per_call(self, logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
        """Terms [..., calls] whose mean is the utility, and whose spread gives its error."""

    @abstractmethod
    def expected(self, logits: np.ndarray, gold: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Expected utility [...] when each logit has Gaussian noise of `variance` [..., calls]."""

    @abstractmethod
    def shuffled(
        self, logits: np.ndarray, gold: np.ndarray, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """For a permutation test: endless draws of utilities [prompts] that differ only by luck."""

    @abstractmethod
    def constant_test(self, logits: np.ndarray, gold: np.ndarray) -> float:
        """Like `paired_test`, against the best constant answer."""

    def weights(self, gold: np.ndarray) -> np.ndarray:
        """Weights [calls] that give the classes their `shares`."""
        if self.shares is None:
            return np.ones(len(gold))
        return np.array(self.shares)[gold] / np.bincount(gold)[gold]

    def chance(self, logits: np.ndarray, gold: np.ndarray) -> float:
        """The utility of guessing, for logits [calls, classes]."""
        return 1 / logits.shape[-1]

    def prior_powers(self) -> np.ndarray:
        """Powers of the class prior that the best decision rule may multiply likelihoods by."""
        return np.ones(1)

    def _unseen_variance(self, gold: np.ndarray) -> float:
        """What the utility's variance may hold beyond the spread of `per_call`."""
        return 0.0

    def _mean_per_call(self, logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
        return self.per_call(logits, gold).reshape(-1, len(gold)).mean(axis=0)

    def score(self, logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
        """The utility [...] as it is reported: in percent for classes."""
        return self.points * self.per_call(logits, gold).mean(axis=-1)

    def interval(self, logits: np.ndarray, gold: np.ndarray) -> tuple[float, float]:
        """A 95% interval for the score of logits [calls, classes], by Student's t."""
        terms, freedom = self.per_call(logits, gold), max(len(gold) - 1, 1)
        error = np.sqrt(terms.var() / freedom + self._unseen_variance(gold))
        low, high = student.interval(0.95, freedom) * np.array(error) + terms.mean()
        return float(self.points * low), float(self.points * high)

    def paired_test(self, logits: np.ndarray, rivals: np.ndarray, gold: np.ndarray) -> float:
        """A one-sided paired t-test that `logits` beat `rivals`, as a standard normal score.
        Either may hold several prompts, which count by their mean."""
        if len(gold) < 2:
            return 0.0
        gains = self._mean_per_call(logits, gold) - self._mean_per_call(rivals, gold)
        if not gains.any():
            return 0.0
        # A few equal gains are weak evidence, not a spread of zero, so a gain of 0 is counted too.
        variance = np.append(gains, 0).var(ddof=1) / len(gains) + self._unseen_variance(gold)
        return _z_score(gains, np.sqrt(variance))


class _MeanScore(Objective):
    """For free text, where a call's one column is its utility already."""

    points = 1

    def per_call(self, logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
        return logits[..., 0]

    def expected(self, logits: np.ndarray, gold: np.ndarray, variance: np.ndarray) -> np.ndarray:
        return logits[..., 0].mean(axis=-1)

    def shuffled(
        self, logits: np.ndarray, gold: np.ndarray, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        while True:  # there are no labels to shuffle, so each query's utilities change prompts
            yield rng.permuted(logits[..., 0], axis=0).mean(axis=-1)

    def constant_test(self, logits: np.ndarray, gold: np.ndarray) -> float:
        return np.inf  # free text has no list of answers to take a constant one from


class _Classification(Objective):
    """An objective that depends only on which class was answered. A call whose logits are all
    -inf names no class: it is wrong, and costs no class any precision."""

    @abstractmethod
    def _per_answer(self, answers: np.ndarray, gold: np.ndarray) -> np.ndarray:
        """`per_call`, from the answered classes [..., calls], which are -1 for none."""

    def per_call(self, logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
        answers = logits.argmax(axis=-1)
        return self._per_answer(answers - ((answers == 0) & np.isneginf(logits[..., 0])), gold)

    def shuffled(
        self, logits: np.ndarray, gold: np.ndarray, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        answers = logits.argmax(axis=-1)
        while True:
            yield self._per_answer(answers, rng.permutation(gold)).mean(axis=-1)

    def constant_test(self, logits: np.ndarray, gold: np.ndarray) -> float:
        if len(gold) < 2:
            return 0.0
        majority = np.full(len(gold), np.bincount(gold, self.weights(gold)).argmax())
        gains = self._mean_per_call(logits, gold) - self._per_answer(majority, gold)
        # The classes' counts settle a constant answer's utility, so only the spread within each
        # class is error. One more changed answer is counted, in case there is no spread.
        within = gains - np.bincount(gold, gains)[gold] / np.bincount(gold)[gold]
        variance = (within @ within + 1) / len(gold) ** 2 + self._unseen_variance(gold)
        return _z_score(gains, np.sqrt(variance))


class _Accuracy(_Classification):
    def _per_answer(self, answers: np.ndarray, gold: np.ndarray) -> np.ndarray:
        return (answers == gold) * 1.0

    def expected(self, logits: np.ndarray, gold: np.ndarray, variance: np.ndarray) -> np.ndarray:
        classes = np.ascontiguousarray(np.moveaxis(logits, -1, 0), np.float32)
        right = logits[..., np.arange(len(gold)), gold].astype(np.float32)
        behind = (classes - right) * _slope(variance)
        return (1 / np.exp(behind.clip(-30, 30)).sum(axis=0)).mean(axis=-1, dtype=float)

    def interval(self, logits: np.ndarray, gold: np.ndarray) -> tuple[float, float]:
        """Wilson's score interval."""
        test = binomtest(int(self.per_call(logits, gold).sum()), len(gold))
        low, high = test.proportion_ci(0.95, "wilson")
        return float(self.points * low), float(self.points * high)


@dataclass(frozen=True)
class _MacroFScore(_Classification):
    """The mean over classes of hits / (alpha * answered + (1 - alpha) * support).

    An `alpha` of 1/2 gives F1 and 0 gives recall. As in scikit-learn, a class whose denominator is
    zero is left out.
    """

    alpha: float = 0.5
    macro = True

    def _denominators(self, answered: np.ndarray, support: np.ndarray) -> np.ndarray:
        return self.alpha * answered + (1 - self.alpha) * support

    def _per_answer(self, answers: np.ndarray, gold: np.ndarray) -> np.ndarray:
        """The utility plus each call's influence on it (the delta method)."""
        weights, classes = self.weights(gold), max(answers.max(), gold.max()) + 1
        said = answers.reshape(-1, len(gold))
        rows, right = np.arange(len(said))[:, None], said == gold
        said, named = said.clip(0), said >= 0

        def total(each: np.ndarray) -> np.ndarray:
            cells, each = rows * classes + said, np.broadcast_to(each, said.shape)
            return np.bincount(cells.ravel(), each.ravel(), rows.size * classes).reshape(
                -1, classes
            )

        sizes = self._denominators(total(weights * named), np.bincount(gold, weights, classes))
        counted = (sizes > 0).sum(axis=1, keepdims=True)
        inverse = 1 / np.where(sizes > 0, sizes, np.inf)
        scores = total(weights * right) * inverse
        slopes = scores * inverse
        costs = self._denominators(slopes[rows, said] * named, slopes[:, gold])
        influence = len(gold) * weights * (right * inverse[:, gold] - costs)
        return ((scores.sum(axis=1, keepdims=True) + influence) / counted).reshape(answers.shape)

    def _of_chances(self, chances: np.ndarray, gold: np.ndarray) -> np.ndarray:
        """The utility of the expected confusion matrix, from chances [classes, ..., calls]."""
        weights, present = self.weights(gold), np.unique(gold)
        own, chances = weights * (gold == present[:, None]), chances[present]
        hits = np.einsum("c...q,cq->...c", chances, own)
        answered = np.moveaxis(chances @ weights, 0, -1)
        return (hits / self._denominators(answered, own.sum(axis=1))).mean(axis=-1)

    def expected(self, logits: np.ndarray, gold: np.ndarray, variance: np.ndarray) -> np.ndarray:
        classes = np.ascontiguousarray(np.moveaxis(logits, -1, 0), np.float32)
        return self._of_chances(softmax(classes * _slope(variance), axis=0), gold)

    def chance(self, logits: np.ndarray, gold: np.ndarray) -> float:
        """The utility of giving the same answers without regard to the query."""
        weights, classes = self.weights(gold), logits.shape[-1]
        rates = np.bincount(logits.argmax(axis=-1), weights, classes) / weights.sum()
        return float(self._of_chances(np.broadcast_to(rates[:, None], logits.T.shape), gold))

    def prior_powers(self) -> np.ndarray:
        """Recall ignores the prior. F1 lies between that and accuracy, depending on the data."""
        return np.linspace(0, 1, 6) if self.alpha else np.zeros(1)

    def _unseen_variance(self, gold: np.ndarray) -> float:
        """A small class may show no spread, so each is counted as one changed answer uncertain."""
        counts = np.unique_counts(gold).counts
        return float(np.square(1 / (len(counts) * (counts + 1))).sum())

    def interval(self, logits: np.ndarray, gold: np.ndarray) -> tuple[float, float]:
        low, high = super().interval(logits, gold)
        return max(low, 0.0), min(high, float(self.points))


ACCURACY: Objective = _Accuracy("accuracy")
MACRO_F1: Objective = _MacroFScore("macro-f1")
BALANCED_ACCURACY: Objective = _MacroFScore("balanced-accuracy", alpha=0.0)
MEAN_SCORE: Objective = _MeanScore("mean-score")
OBJECTIVES = {each.name: each for each in (ACCURACY, MACRO_F1, BALANCED_ACCURACY, MEAN_SCORE)}
