"""From scored prompts to each example's marginal effect on expected utility."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import hadamard

from ameicl.valuation.effects import Design, Effects, fit_effects
from ameicl.valuation.problem import Problem, Trial
from ameicl.valuation.response import Response
from ameicl.valuation.sampling import balanced_prompts, best_of_each_class, quotas

_KEPT_PER_STEP = 0.9


def fit_response(problem: Problem, trials: Sequence[Trial]) -> Response:
    whole = [trial for trial in trials if trial.stage in ("pilot", "panel")]
    panel = whole[0].queries[0]
    return Response.fit(panel, problem.gold[panel], np.concatenate([t.logits for t in whole]))


@dataclass(frozen=True, eq=False)
class Estimate:
    problem: Problem
    response: Response
    effects: Effects

    @classmethod
    def fit(
        cls, design: Design, response: Response, trials: Sequence[Trial], updates: int = 2
    ) -> "Estimate":
        prompts = np.concatenate([trial.prompts for trial in trials])
        factors = np.concatenate([response.infer(t.queries[0], t.logits)[0] for t in trials])
        return cls(design.problem, response, fit_effects(design, prompts, factors, updates))

    @cached_property
    def shifts(self) -> np.ndarray:
        """What each example adds to a prompt's factors, [examples, factors]."""
        return self.effects.design.per_example(self.effects.coefficients)

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """Standard deviation of `shifts`."""
        return np.sqrt(self.effects.design.per_example(self.effects.variances, power=2))

    def _among(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For random prompts of these examples: the mean factors [examples, factors] with each
        one in place of a typical one of its class, and the variance that the other examples
        and the order give each query's logits."""
        problem = self.problem
        members = problem.by_class(examples)
        typical = np.zeros((problem.classes, self.shifts.shape[1]))
        for label, each in enumerate(members):
            typical[label] = self.shifts[each].mean(axis=0) if len(each) else 0
        prompts = balanced_prompts(np.random.default_rng(0), members, problem.shots, 400)
        drawn = self.effects.predict(prompts)
        # The draws only have to average over orders: the examples' mean is known exactly.
        luck = (self.shifts[prompts] - typical[problem.labels[prompts]]).sum(axis=1)
        unknown = (problem.shots - 1) * np.square(self.uncertainty[examples]).mean(axis=0)
        covariance = np.cov(drawn.T).reshape(len(unknown), -1)
        covariance += np.diag(self.effects.unexplained + unknown)
        factors = (drawn - luck).mean(axis=0) + self.shifts[examples]
        return factors - typical[problem.labels[examples]], self.response.variance(covariance)

    def merits(self, examples: np.ndarray) -> np.ndarray:
        """Expected utility of a random prompt of these examples that shows each one."""
        return self.response.utility(*self._among(examples), self.uncertainty[examples])

    def values(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's marginal effect in the whole pool, and its standard error."""
        problem = self.problem
        factors, variance = self._among(np.arange(problem.size))
        # Orthogonal signs stand in for random draws from each example's posterior.
        signs = hadamard(8)[:, np.arange(factors.shape[1]) % 8]
        error = self.uncertainty[: problem.size]
        draws = np.array(
            [self.response.utility(factors + s * error, variance) for s in (*signs, *-signs)]
        )
        value = draws.mean(axis=0)
        for members in problem.by_class():
            value[members] -= value[members].mean() if len(members) else 0
        return value, draws.std(axis=0)


def narrow(
    estimates: Sequence[tuple[float, Estimate]], examples: np.ndarray, per_class: int
) -> np.ndarray:
    """Keep `per_class` examples of each class, by the weighted sum of the estimates' merits.

    The weakest go a few at a time and the rest are judged again among themselves, so that the
    survivors' label biases cancel.
    """
    problem = estimates[0][1].problem
    sizes = [len(members) for members in problem.by_class()]
    # Where a class is too small for its places in a prompt, the others fill them.
    per_class = max(per_class, int(quotas(sizes, problem.shots)[0].max()) + 1)
    scores = np.zeros(len(problem.labels))
    while True:
        members = problem.by_class(examples)
        largest = max(map(len, members))
        share = _KEPT_PER_STEP if largest < 6 * per_class else 0.6
        keep = max(per_class, int(largest * share))
        scores[examples] = sum(weight * each.merits(examples) for weight, each in estimates)
        examples = best_of_each_class(members, scores, keep)
        if keep == per_class:
            return examples
