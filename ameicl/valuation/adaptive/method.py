"""The adaptive method: a pilot, a race of examples, local search, then successive halving."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from ameicl.valuation.adaptive.budget import BudgetedScorer, default_budget, least_budget
from ameicl.valuation.adaptive.choice import chosen_prompt, stable_set
from ameicl.valuation.adaptive.halving import successive_halving
from ameicl.valuation.adaptive.local_search import local_search
from ameicl.valuation.adaptive.race import cover, pilot, race, random_prompt_trials
from ameicl.valuation.adaptive.surrogate import Estimator
from ameicl.valuation.adaptive.tuning import Tuning
from ameicl.valuation.problem import (
    FULL_EVALUATION,
    LOCAL_SEARCH,
    PILOT,
    RACE,
    BudgetTooSmall,
    Search,
    Trial,
    Valuation,
    Values,
    of_stages,
    times_shown,
)
from ameicl.valuation.robustness import default_eps, perturbed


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
        if len(unseen := self._unseen(v)):
            cover(estimator, scorer, race_rng, unseen)
        race(estimator, scorer, race_rng)
        finalists = local_search(estimator, scorer, search_rng)
        prompt, final, signal = successive_halving(estimator, scorer, halving_rng, *finalists)
        return Search(scorer.trials, prompt, signal, budget, sample, final_utilities=final)

    def values(self, v: Valuation, search: Search, eps: float | None, weight: float) -> Values:
        estimator, trials = Estimator(v.problem, v.weighted, self.tuning), search.trials
        fitted = [of_stages(trials, PILOT, RACE, LOCAL_SEARCH, FULL_EVALUATION)]
        if trials[0].direction is not None:
            # The last round's prompts lead chance clearly even where random ones barely do.
            measured = [t for t in random_prompt_trials(trials) if t.direction is not None]
            eps = default_eps(v, [measured[0], measured[-1]]) if eps is None else eps
            fitted.append(perturbed(fitted[0], eps))

        sparse = replace(self.tuning, l1_ratio=self.tuning.value_l1_ratio)
        # The model's own margins help the search, but depend too much on the one prompt they had.
        valuer = Estimator(replace(v.problem, margins=None), v.weighted, sparse)
        updates = self.tuning.value_updates
        effects, surrogates = [], []
        for share, each in zip((1.0, weight), fitted, strict=False):
            ppca = estimator.ppca(each)
            found = valuer.surrogate(ppca, random_prompt_trials(each), updates).values()
            effects.append(v.objective.points * np.array(found))
            surrogates.append((share, estimator.surrogate(ppca, each)))
        prompt = chosen_prompt(estimator, search, eps, weight)
        order = v.problem.labels[prompt]  # the search has measured this one best
        members = stable_set(surrogates, order)
        clean, robust, *_ = *effects, None
        shown = times_shown(v.problem, trials)
        values = Values.combine(clean, robust, weight, eps, members, prompt, shown)
        return replace(values, stable_order=order)
