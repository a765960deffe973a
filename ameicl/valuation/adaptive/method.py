"""The adaptive method: a pilot, a race of examples, local search, then successive halving."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from ameicl.valuation.adaptive.budget import BudgetedScorer, default_budget, least_budget
from ameicl.valuation.adaptive.halving import successive_halving
from ameicl.valuation.adaptive.local_search import local_search
from ameicl.valuation.adaptive.race import pilot, race, random_prompt_trials
from ameicl.valuation.adaptive.surrogate import Estimator, Surrogate, eliminate
from ameicl.valuation.adaptive.tuning import Tuning
from ameicl.valuation.problem import (
    PILOT,
    BudgetTooSmall,
    Search,
    Trial,
    Valuation,
    Values,
    of_stages,
    times_shown,
)
from ameicl.valuation.robustness import default_eps


@dataclass(frozen=True)
class Adaptive:
    """A `Method`."""

    tuning: Tuning = field(default_factory=Tuning)
    replay_share: ClassVar[float] = 0.2
    updatable: ClassVar[bool] = True

    def _prior(self, v: Valuation) -> list[Trial]:
        """The earlier trials that still have queries; none if the pilot has lost too many."""
        fewest = np.clip(v.problem.dev // 2, 1, self.tuning.fewest_queries)
        usable = v.prior and v.prior[0].queries.shape[1] >= fewest
        return [trial for trial in v.prior if usable and trial.queries.size]

    def _unseen(self, v: Valuation) -> np.ndarray:
        return np.flatnonzero(times_shown(v.problem, random_prompt_trials(self._prior(v))) == 0)

    def planned_tokens(self, v: Valuation) -> int:
        return default_budget(v.problem, self.tuning, self._unseen(v), self._prior(v))

    def check_budget(self, v: Valuation, budget: int) -> None:
        unseen = self._unseen(v)
        if budget < (least := least_budget(v.problem, self.tuning, unseen)):
            raise BudgetTooSmall(budget, least, f"to show {len(unseen):,} examples")

    def search(self, v: Valuation, budget: int | None) -> Search:
        budget = self.planned_tokens(v) if budget is None else budget
        self.check_budget(v, budget)
        pilot_rng, race_rng, search_rng, halving_rng = v.rng().spawn(4)
        estimator = Estimator(v.problem, v.weighted, self.tuning)
        scorer = BudgetedScorer(v, budget, self._prior(v))
        sample = (
            scorer.trials[0].queries[0] if scorer.trials else pilot(estimator, scorer, pilot_rng)
        )
        ppca = estimator.ppca(scorer.trials[:1])
        count = self.tuning.anchors[v.problem.classes > 2]  # more classes, more numbers in a call
        # Every example is shown on the anchors, so none of them may be a pool row.
        anchors = ppca.anchors(v.problem.query_tokens[ppca.queries], 2 * count, sample)
        race(estimator, scorer, race_rng, self._unseen(v), anchors[:count])
        finalists, utilities = local_search(estimator, scorer, search_rng, anchors)
        prompt, signal = successive_halving(estimator, scorer, halving_rng, finalists, utilities)
        return Search(scorer.trials, prompt, signal, budget, sample)

    def values(self, v: Valuation, search: Search, eps: float | None, weight: float) -> Values:
        problem, estimator = v.problem, Estimator(v.problem, v.weighted, self.tuning)

        def fit(trials: Sequence[Trial]) -> Surrogate:
            random = random_prompt_trials(trials)
            return estimator.surrogate(estimator.ppca(trials), random, self.tuning.value_updates)

        surrogates = [(1.0, fit(search.trials))]
        robust = [trial for trial in search.trials if trial.direction is not None]
        if of_stages(robust, PILOT):
            # The last round's prompts lead chance clearly even where random ones barely do.
            random = random_prompt_trials(robust)
            eps = default_eps(v, [random[0], random[-1]]) if eps is None else eps
            surrogates.append((weight, fit([trial.perturbed(eps) for trial in robust])))
        clean, *rest = (v.objective.points * np.array(each.values()) for _, each in surrogates)
        stable_set = eliminate(surrogates, problem.stable_per_class)
        assert search.prompt is not None
        shown, perturbed = times_shown(problem, search.trials), rest[0] if rest else None
        return Values.combine(clean, perturbed, weight, eps, stable_set, search.prompt, shown)
