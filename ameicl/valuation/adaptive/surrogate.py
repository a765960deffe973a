"""A surrogate model of utility: examples -> factors (regression) -> logits (PPCA) -> objective."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.linalg import hadamard

from ameicl.valuation.adaptive.ppca import PPCA
from ameicl.valuation.adaptive.regression import Design, Regression, regress
from ameicl.valuation.adaptive.tuning import Tuning
from ameicl.valuation.objectives import Objective
from ameicl.valuation.problem import FULL_EVALUATION, PILOT, Problem, Trial, of_stages
from ameicl.valuation.sampling import balanced_prompts, best_of_each_class, quotas


class Estimator:
    """Fits surrogates to trials, and measures utility, for one problem and objective."""

    def __init__(self, problem: Problem, objective: Objective, tuning: Tuning) -> None:
        self.problem, self.objective, self.tuning = problem, objective, tuning
        self.design = Design(problem, tuning)

    def ppca(self, trials: Sequence[Trial]) -> PPCA:
        full = of_stages(trials, PILOT, FULL_EVALUATION)
        logits = np.concatenate([trial.logits for trial in full])
        return PPCA.fit(full[0].queries[0], logits, self.tuning.most_components)

    def surrogate(self, ppca: PPCA, trials: Sequence[Trial], updates: int = 1) -> "Surrogate":
        prompts = np.concatenate([trial.prompts for trial in trials])
        factors = np.concatenate([ppca.infer(t.queries[0], t.logits)[0] for t in trials])
        return Surrogate(self, ppca, regress(self.design, prompts, factors, updates))

    def expected(self, queries: np.ndarray, logits: np.ndarray, variance: np.ndarray) -> np.ndarray:
        return self.objective.expected(logits, self.problem.gold[queries], variance)

    def smoothed(
        self, queries: np.ndarray, logits: np.ndarray, variance: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Expected utility with further noise in proportion to each prompt's spread of margins.
        Counting hits ignores how close each one was, so this ranks better on few queries."""
        classes = logits.shape[-1]
        centred = logits - logits.mean(axis=-1, keepdims=True)
        spread = centred.var(axis=-2).sum(axis=-1, keepdims=True) / max(classes - 1, 1)
        # Among many classes the winning margin is far smaller than the spread of all logits.
        share = self.tuning.smoothing * 2 / max(classes, 2)
        return self.expected(queries, logits, variance + share**2 * spread)


@dataclass(frozen=True, eq=False)
class Surrogate:
    estimator: Estimator
    ppca: PPCA
    regression: Regression

    @cached_property
    def effects(self) -> np.ndarray:
        """What each example adds to a prompt's factors, [examples, factors]."""
        return self.estimator.design.per_example(self.regression.coefficients)

    @cached_property
    def errors(self) -> np.ndarray:
        """Standard errors of `effects`."""
        return np.sqrt(self.estimator.design.per_example(self.regression.variances, power=2))

    def _among(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For random prompts of these examples: the mean factors [examples, factors] with each
        one in place of a typical one of its class, and the variance that the other examples
        and the order give each query's logits."""
        problem, count = self.estimator.problem, self.estimator.tuning.context_prompts
        members = problem.by_class(examples)
        typical = np.zeros((problem.classes, self.effects.shape[1]))
        for label, each in enumerate(members):
            typical[label] = self.effects[each].mean(axis=0) if len(each) else 0
        prompts = balanced_prompts(np.random.default_rng(0), members, problem.shots, count)
        drawn = self.regression.predict(prompts)
        # The draws only have to average over orders: the examples' mean is known exactly.
        luck = (self.effects[prompts] - typical[problem.labels[prompts]]).sum(axis=1)
        unknown = (problem.shots - 1) * np.square(self.errors[examples]).mean(axis=0)
        covariance = np.cov(drawn.T).reshape(len(unknown), -1)
        covariance += np.diag(self.regression.unexplained + unknown)
        factors = (drawn - luck).mean(axis=0) + self.effects[examples]
        return factors - typical[problem.labels[examples]], self.ppca.variance(covariance)

    def _utility(self, *arguments: np.ndarray) -> np.ndarray:
        return self.ppca.predict(partial(self.estimator.expected, self.ppca.queries), *arguments)

    def utilities(self, examples: np.ndarray) -> np.ndarray:
        """Expected utility of a random prompt of these examples that shows each one."""
        return self._utility(*self._among(examples), self.errors[examples])

    def values(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's marginal effect in the whole pool, and its standard error."""
        problem = self.estimator.problem
        factors, variance = self._among(np.arange(problem.size))
        # Orthogonal signs stand in for random draws from each example's posterior.
        signs = hadamard(8)[:, np.arange(factors.shape[1]) % 8]
        error = self.errors[: problem.size]
        draws = np.array([self._utility(factors + s * error, variance) for s in (*signs, *-signs)])
        value = draws.mean(axis=0)
        for members in problem.by_class():
            value[members] -= value[members].mean() if len(members) else 0
        return value, draws.std(axis=0)


def eliminate(
    surrogates: Sequence[tuple[float, Surrogate]], per_class: int, among: np.ndarray | None = None
) -> np.ndarray:
    """Backward elimination to `per_class` examples a class, by the surrogates' weighted utilities.

    The weakest go a few at a time and the rest are judged again among themselves, so that the
    survivors' label biases cancel.
    """
    problem, tuning = surrogates[0][1].estimator.problem, surrogates[0][1].estimator.tuning
    sizes = [len(members) for members in problem.by_class(among)]
    # Where a class is too small for its places in a prompt, the others fill them.
    per_class = max(per_class, int(quotas(sizes, problem.shots)[0].max()) + 1)
    examples = np.arange(problem.size) if among is None else among
    scores = np.zeros(len(problem.labels))
    while True:
        members = problem.by_class(examples)
        largest = max(map(len, members))
        share = tuning.kept_per_step[int(largest < tuning.late_steps * per_class)]
        keep = max(per_class, int(largest * share))
        scores[examples] = sum(weight * each.utilities(examples) for weight, each in surrogates)
        examples = best_of_each_class(members, scores, keep)
        if keep == per_class:
            return examples
