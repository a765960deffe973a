"""A surrogate model of utility: examples -> factors (regression) -> logits (PPCA) -> objective."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import hadamard

from ameicl.valuation.adaptive.ppca import PPCA
from ameicl.valuation.adaptive.regression import Design, Regression, regress
from ameicl.valuation.adaptive.trust import ease
from ameicl.valuation.adaptive.tuning import Tuning
from ameicl.valuation.objectives import Objective
from ameicl.valuation.problem import FULL_EVALUATION, PILOT, Problem, Trial, of_stages
from ameicl.valuation.sampling import balanced_prompts, best_of_each_class, ordered_prompts, quotas


class Estimator:
    """Fits surrogates to trials, and measures utility, for one problem and objective."""

    def __init__(self, problem: Problem, objective: Objective, tuning: Tuning) -> None:
        self.problem, self.objective, self.tuning = problem, objective, tuning
        self.design = Design(problem, tuning)

    def ppca(self, trials: Sequence[Trial]) -> PPCA:
        full = of_stages(trials, PILOT, FULL_EVALUATION)
        logits, queries = np.concatenate([trial.logits for trial in full]), full[0].queries[0]
        known = self.problem.gold[queries], ease(self.problem, queries)
        return PPCA.fit(queries, logits, *known, self.tuning.most_components)

    def surrogate(self, ppca: PPCA, trials: Sequence[Trial], updates: int = 1) -> "Surrogate":
        prompts = np.concatenate([trial.prompts for trial in trials])
        factors, errors = zip(*(ppca.measure(t.queries[0], t.logits) for t in trials), strict=True)
        error = np.average(errors, axis=0, weights=list(map(len, factors)))
        return Surrogate(
            self, ppca, regress(self.design, prompts, np.vstack(factors), error, updates)
        )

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
        # Noise favours answering with the common classes, so uneven ones get less of it.
        shares = self.problem.shares
        share /= (np.count_nonzero(shares) * shares @ shares) ** 2
        return self.expected(queries, logits, variance + share**2 * spread)


@dataclass(frozen=True, eq=False)
class Surrogate:
    estimator: Estimator
    ppca: PPCA
    regression: Regression
    order: np.ndarray | None = None  # of the classes in the prompts that it averages over, or any

    @cached_property
    def effects(self) -> np.ndarray:
        """What each example adds to a prompt's factors, [examples, factors]."""
        return self.estimator.design.per_example(self.regression.coefficients, 1, self.order)

    @cached_property
    def errors(self) -> np.ndarray:
        """Standard errors of `effects`."""
        return np.sqrt(self.estimator.design.per_example(self.regression.variances, 2, self.order))

    def _among(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For random prompts of these examples: the mean factors [examples, factors] with each
        one in place of a typical one of its class, and the variance that the other examples
        and the order give each query's logits."""
        problem, count = self.estimator.problem, self.estimator.tuning.context_prompts
        members = problem.by_class(examples)
        typical = np.zeros((problem.classes, self.effects.shape[1]))
        for label, each in enumerate(members):
            typical[label] = self.effects[each].mean(axis=0) if len(each) else 0
        rng = np.random.default_rng(0)
        if self.order is None:
            prompts = balanced_prompts(rng, members, problem.shots, count)
        else:
            prompts = ordered_prompts(rng, members, self.order, count)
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
        problem, tuning = self.estimator.problem, self.estimator.tuning
        everyone, labels = np.arange(problem.size), problem.labels[: problem.size]
        # What an example's own bias costs depends on the bias of the order that it is shown in.
        rng, count = np.random.default_rng(0), tuning.context_prompts
        prompts = balanced_prompts(rng, problem.by_class(), problem.shots, count)
        orders = np.unique(labels[prompts], axis=0)
        if problem.classes <= problem.shots and len(orders) <= tuning.most_averaged_orders:
            each = [replace(self, order=order).utilities(everyone) for order in orders]
            value = np.average(each, 0, (orders[:, :, None] == labels).sum(axis=1))
        else:
            value = self.utilities(everyone)
        for members in problem.by_class():
            value[members] -= value[members].mean() if len(members) else 0
        # Orthogonal signs stand in for random draws from each example's posterior.
        factors, variance = self._among(everyone)
        signs, error = hadamard(8)[:, 1 + np.arange(factors.shape[1]) % 7], self.errors[everyone]
        draws = [self._utility(factors + each * error, variance) for each in signs]
        return value, np.std(draws, axis=0)


def eliminate(
    surrogates: Sequence[tuple[float, Surrogate]], per_class: int, among: np.ndarray
) -> np.ndarray:
    """Backward elimination to `per_class` examples a class, by the surrogates' weighted utilities.

    The weakest go a few at a time and the rest are judged again among themselves, so that the
    survivors' label biases cancel.
    """
    problem, tuning = surrogates[0][1].estimator.problem, surrogates[0][1].estimator.tuning
    sizes = [len(members) for members in problem.by_class(among)]
    # Where a class is too small for its places in a prompt, the others fill them.
    per_class = max(per_class, int(quotas(sizes, problem.shots)[0].max()) + 1)
    if (order := surrogates[0][1].order) is not None:
        per_class = max(per_class, int(np.bincount(order).max()))
    examples, scores = among, np.zeros(len(problem.labels))
    while True:
        members = problem.by_class(examples)
        largest = max(map(len, members))
        share = tuning.kept_per_step[int(largest < tuning.late_steps * per_class)]
        keep = max(per_class, int(largest * share))
        scores[examples] = sum(weight * each.utilities(examples) for weight, each in surrogates)
        examples = best_of_each_class(members, scores, keep)
        if keep == per_class:
            return examples
