"""What stands in for a method when prompts show no example: there is one prompt, and no value."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.stats import norm

from ameicl.valuation.objectives import FALSE_SIGNAL
from ameicl.valuation.problem import PILOT, BudgetTooSmall, Search, Trial, Valuation, Values

_NO_EXAMPLE = np.zeros((1, 0), int)


@dataclass(frozen=True)
class ZeroShot:
    replay_share: ClassVar[float] = 0.0
    updatable: ClassVar[bool] = False

    def planned_tokens(self, v: Valuation) -> int:
        return v.scorer.cost(_NO_EXAMPLE, np.arange(v.problem.dev)[None])

    def check_budget(self, v: Valuation, budget: int) -> None:
        if budget < (least := self.planned_tokens(v)):
            raise BudgetTooSmall(budget, least, "to score the dev set")

    def search(self, v: Valuation, budget: int | None) -> Search:
        dev = np.arange(v.problem.dev)[None]
        logits, _ = v.scorer.score(_NO_EXAMPLE, dev, False)
        evidence = v.objective.constant_test(logits[0], v.problem.gold[dev[0]])
        signal = bool(evidence > norm.isf(FALSE_SIGNAL))
        return Search(
            [Trial(PILOT, _NO_EXAMPLE, dev, logits)], _NO_EXAMPLE[0], signal, budget, dev[0]
        )

    def values(self, v: Valuation, search: Search, eps: float | None, weight: float) -> Values:
        unknown, nothing = np.full((2, v.problem.size), np.nan), _NO_EXAMPLE[0]
        shown = np.zeros(v.problem.size, int)
        return Values.combine(unknown, None, weight, None, nothing, nothing, shown)
