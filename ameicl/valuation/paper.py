"""AME-ICL as published: random subsets, their mean utility, and one Elastic Net."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import numpy as np
from scipy.stats import norm
from sklearn.linear_model import ElasticNet, ElasticNetCV, Ridge

from ameicl.valuation.objectives import FALSE_SIGNAL
from ameicl.valuation.problem import (
    SUBSETS,
    BudgetTooSmall,
    Search,
    Trial,
    Valuation,
    Values,
    times_shown,
)
from ameicl.valuation.robustness import default_eps
from ameicl.valuation.sampling import ascending_prompt, best_of_each_class

_FEWEST_SUBSETS = 10
_PERMUTATIONS = 199


@dataclass(frozen=True)
class Paper:
    """A `Method`. The defaults are the published settings."""

    subsets: int = 100
    orders: int = 10  # prompts from each subset
    rates: Sequence[float] = (0.1, 0.2, 0.3, 0.4)
    l1_ratio: float = 0.5  # 1 is the Lasso, 0 is Ridge
    alpha: float | None = 0.01  # None: five-fold cross-validation
    replay_share: ClassVar[float] = 0.5
    updatable: ClassVar[bool] = False

    @property
    def scale(self) -> float:
        """The regression recovers marginal effects divided by this, the paper's v."""
        return float(np.mean([1 / (rate * (1 - rate)) for rate in self.rates]))

    def _draw(self, v: Valuation) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Each subset's rate, its members as a mask, and its prompts [orders, at most shots]."""
        rates, memberships, prompts = [], [], []
        for rng in v.rng().spawn(2)[0].spawn(self.subsets):
            rates.append(rng.choice(self.rates))
            memberships.append(rng.random(v.problem.size) < rates[-1])
            members = np.flatnonzero(memberships[-1])
            shots = min(v.problem.shots, len(members))
            prompts.append(
                np.array([rng.choice(members, shots, False) for _ in range(self.orders)])
            )
        return np.array(rates), np.array(memberships), prompts

    def _queries(self, v: Valuation) -> np.ndarray:
        return np.tile(np.arange(v.problem.dev), (self.orders, 1))

    def _costs(self, v: Valuation) -> list[int]:
        return [v.scorer.cost(prompts, self._queries(v)) for prompts in self._draw(v)[2]]

    def _affordable_subsets(self, v: Valuation, budget: int) -> int:
        spent, fewest = np.cumsum(self._costs(v)), min(_FEWEST_SUBSETS, self.subsets)
        if budget < spent[fewest - 1]:
            raise BudgetTooSmall(budget, int(spent[fewest - 1]), f"for {fewest} subsets")
        return int((spent <= budget).sum())

    def planned_tokens(self, v: Valuation) -> int:
        return sum(self._costs(v))

    def check_budget(self, v: Valuation, budget: int) -> None:
        self._affordable_subsets(v, budget)

    def search(self, v: Valuation, budget: int | None) -> Search:
        """Score every subset's prompts on the dev set; with a `budget`, as many subsets as fit."""
        count = self.subsets if budget is None else self._affordable_subsets(v, budget)
        rates, memberships, prompts = self._draw(v)
        trials = [v.trial(SUBSETS, each, self._queries(v)) for each in prompts[:count]]
        signal, dev = _has_signal(v, trials), np.arange(v.problem.dev)
        return Search(trials, None, signal, budget, dev, memberships[:count], rates[:count])

    def values(self, v: Valuation, search: Search, eps: float | None, weight: float) -> Values:
        problem, gold = v.problem, v.problem.gold[: v.problem.dev]

        def effects(trials: Sequence[Trial]) -> np.ndarray:
            assert search.memberships is not None and search.rates is not None
            utilities = np.array([v.objective.per_call(t.logits, gold).mean() for t in trials])
            fitted = marginal_effects(search.memberships, search.rates, utilities, self)
            return v.objective.points * np.array(fitted)

        clean, robust = effects(search.trials), None
        if all(trial.direction is not None for trial in search.trials):
            eps = default_eps(v, search.trials) if eps is None else eps
            robust = effects([trial.perturbed(eps) for trial in search.trials])
        value = clean[0] + (0 if robust is None else weight * robust[0])
        # Most values are exactly zero, and files are often sorted, so ties are broken at random.
        ranks = value + 1e-12 * np.random.default_rng(0).random(problem.size)
        stable_set = best_of_each_class(problem.by_class(), ranks, problem.stable_per_class)
        prompt = ascending_prompt(problem.by_class(), ranks, problem.shots)
        shown = times_shown(problem, search.trials)
        return Values.combine(clean, robust, weight, eps, stable_set, prompt, shown)


def _has_signal(v: Valuation, trials: Sequence[Trial]) -> bool:
    """Whether the best prompt beats a constant answer, with Bonferroni's correction for its
    selection, and the mean prompt, in a permutation test."""
    logits, gold = np.concatenate([t.logits for t in trials]), v.problem.gold[: v.problem.dev]
    real = v.objective.per_call(logits, gold).mean(axis=-1)
    if v.objective.constant_test(logits[real.argmax()], gold) <= norm.isf(FALSE_SIGNAL / len(real)):
        return False
    shuffles = islice(v.objective.shuffled(logits, gold, v.rng().spawn(2)[1]), _PERMUTATIONS)
    as_large = sum(each.max() - each.mean() >= real.max() - real.mean() for each in shuffles)
    return bool((1 + as_large) / (1 + _PERMUTATIONS) <= FALSE_SIGNAL)


def design_matrix(memberships: np.ndarray, rates: np.ndarray) -> np.ndarray:
    return np.where(memberships, 1 / rates[:, None], -1 / (1 - rates[:, None]))


def marginal_effects(
    memberships: np.ndarray, rates: np.ndarray, utilities: np.ndarray, settings: Paper = Paper()
) -> tuple[np.ndarray, np.ndarray]:
    """Average marginal effects in units of utility, and their standard errors before shrinkage."""
    design = design_matrix(memberships, rates)
    target = utilities.astype(float)
    for rate in np.unique(rates):  # an intercept for each rate
        design[rates == rate] -= design[rates == rate].mean(axis=0)
        target[rates == rate] -= target[rates == rate].mean()
    if settings.l1_ratio == 0:
        model = Ridge(alpha=len(target) * (settings.alpha or 0.01))
    elif settings.alpha is None:
        model = ElasticNetCV(
            l1_ratio=settings.l1_ratio, cv=min(5, len(target)), max_iter=20_000, tol=1e-3
        )
    else:
        model = ElasticNet(alpha=settings.alpha, l1_ratio=settings.l1_ratio, max_iter=20_000)
    stderr = target.std() / np.sqrt(np.square(design).sum(axis=0).clip(min=1))
    return settings.scale * model.fit(design, target).coef_, settings.scale * stderr
