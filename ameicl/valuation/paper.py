"""AME-ICL as published: random subsets, their mean accuracy, and one Elastic Net."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import ElasticNet, ElasticNetCV, Ridge

from ameicl.valuation.budget import BudgetTooSmall
from ameicl.valuation.problem import Problem, Scorer, Search, Trial, Values
from ameicl.valuation.sampling import ascending_prompt, best_of_each_class
from ameicl.valuation.utility import default_eps, hits

_FEWEST_SUBSETS = 10
_PERMUTATIONS = 199
_FALSE_SIGNAL = 0.02


@dataclass(frozen=True)
class Settings:
    subsets: int = 100
    orders: int = 10  # prompts from each subset
    rates: Sequence[float] = (0.1, 0.2, 0.3, 0.4)
    l1_ratio: float = 0.5  # 1 is the Lasso, 0 is Ridge
    alpha: float | None = 0.01  # None: five-fold cross-validation

    @property
    def scale(self) -> float:
        """The regression recovers marginal effects divided by this, the paper's v."""
        return float(np.mean([1 / (rate * (1 - rate)) for rate in self.rates]))


PUBLISHED = Settings()


def draw(
    problem: Problem, rng: np.random.Generator, settings: Settings
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Each subset's rate, its members as a mask, and its prompts [orders, at most shots]."""
    rates, memberships, prompts = [], [], []
    for stream in rng.spawn(settings.subsets):
        rates.append(stream.choice(settings.rates))
        memberships.append(stream.random(problem.size) < rates[-1])
        members = np.flatnonzero(memberships[-1])
        shots = min(problem.shots, len(members))
        prompts.append(
            np.array([stream.choice(members, shots, False) for _ in range(settings.orders)])
        )
    return np.array(rates), np.array(memberships), prompts


def run(
    problem: Problem,
    scorer: Scorer,
    rng: np.random.Generator,
    budget: int | None = None,
    settings: Settings = PUBLISHED,
) -> Search:
    """Score every subset's prompts on the dev set; with a `budget`, as many subsets as fit."""
    subset_rng, signal_rng = rng.spawn(2)
    rates, memberships, prompts = draw(problem, subset_rng, settings)
    queries = np.tile(np.arange(problem.dev), (settings.orders, 1))
    count = settings.subsets
    if budget is not None:
        spent = np.cumsum([scorer.cost(each, queries) for each in prompts])
        count, fewest = int((spent <= budget).sum()), min(_FEWEST_SUBSETS, count)
        if count < fewest:
            raise BudgetTooSmall(budget, int(spent[fewest - 1]), f"for {fewest} subsets")
    trials = [scorer("subsets", each, queries) for each in prompts[:count]]
    signal = _beats_luck(trials, problem.gold[: problem.dev], signal_rng)
    return Search(trials, None, signal, memberships[:count], rates[:count])


def _beats_luck(trials: Sequence[Trial], gold: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether the best prompt leads the mean by more than it does under shuffled labels."""
    logits = np.concatenate([trial.logits for trial in trials])
    if logits.shape[-1] == 1:  # no labels to shuffle, so shuffle each query's scores instead
        real = logits[..., 0]
        shuffles = (rng.permuted(real, axis=0) for _ in range(_PERMUTATIONS))
    else:
        answers = logits.argmax(axis=-1)
        real = answers == gold
        shuffles = (answers == rng.permutation(gold) for _ in range(_PERMUTATIONS))

    def lead(utilities: np.ndarray) -> float:
        return float(utilities.mean(axis=1).max() - utilities.mean())

    as_large = sum(lead(each) >= lead(real) for each in shuffles)
    return (1 + as_large) / (1 + _PERMUTATIONS) <= _FALSE_SIGNAL


def design_matrix(memberships: np.ndarray, rates: np.ndarray) -> np.ndarray:
    return np.where(memberships, 1 / rates[:, None], -1 / (1 - rates[:, None]))


def marginal_effects(
    memberships: np.ndarray,
    rates: np.ndarray,
    utilities: np.ndarray,
    settings: Settings = PUBLISHED,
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


def values(
    problem: Problem,
    search: Search,
    eps: float | None,
    weight: float,
    settings: Settings = PUBLISHED,
) -> Values:
    """`weight` is the paper's lambda."""

    def effects(trials: Sequence[Trial]) -> np.ndarray:
        assert search.memberships is not None
        assert search.rates is not None
        utilities = np.array([hits(t.logits, problem.gold[t.queries]).mean() for t in trials])
        return problem.points * np.array(
            marginal_effects(search.memberships, search.rates, utilities, settings)
        )

    clean, robust = effects(search.trials), None
    if all(trial.direction is not None for trial in search.trials):
        eps = default_eps(search.trials, problem.gold) if eps is None else eps
        robust = effects([trial.perturbed(eps) for trial in search.trials])
    value = clean[0] + (0 if robust is None else weight * robust[0])
    # Most values are exactly zero, and files are often sorted, so ties are broken at random.
    ranks = value + 1e-12 * np.random.default_rng(0).random(problem.size)
    members = problem.by_class()
    stable_set = best_of_each_class(members, ranks, problem.stable_per_class)
    prompt = ascending_prompt(members, ranks, problem.shots)
    return Values.combine(clean, robust, weight, eps, stable_set, prompt)
