"""Run a method on a pool: the budget, the clean scores, then the robustness pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import AmeiclError
from ameicl.run.settings import Settings
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.progress import showing
from ameicl.scoring.scorer import Usage
from ameicl.valuation.methods import Method, find_method
from ameicl.valuation.objectives import ACCURACY, MEAN_SCORE
from ameicl.valuation.problem import BudgetTooSmall, Search, Trial, Valuation, Values

_CLEAN_ONLY = "Values rest on clean scores only: {}."


@dataclass(frozen=True, eq=False)
class Findings:
    search: Search
    values: Values
    usage: Usage
    notes: list[str]


@dataclass(frozen=True, eq=False)
class Experiment:
    pool: FittedPool
    settings: Settings
    method: Method
    valuation: Valuation
    replayer: EngineSpec | None  # gives the directions that the pool's engine cannot
    clean_budget: int | None
    notes: list[str]

    @classmethod
    def plan(
        cls,
        pool: FittedPool,
        settings: Settings,
        prior: Sequence[Trial] = (),
        method: Method | None = None,
    ) -> "Experiment":
        """Find whatever would stop the run, without scoring anything."""
        method, budget = method or find_method(settings.method), settings.budget
        objective = ACCURACY if pool.layout.answers else MEAN_SCORE
        if budget is not None:
            pool = replace(pool, counts_necessary=False)
        valuation = Valuation(pool.problem, pool, objective, settings.seed, prior)
        # The share does not depend on lambda, so that another lambda needs no other clean score.
        needs_replay = bool(pool.layout.answers) and not pool.engine.has_hidden_states
        replayer, notes = _replayer(pool.engine, settings) if needs_replay else (None, [])
        if budget is not None:
            share = 1 - method.replay_share if needs_replay and not notes else 1
            try:
                method.check_budget(valuation, budget := int(budget * share))
            except BudgetTooSmall as error:
                raise error.scaled(settings.budget or 0, share) from None
        return cls(pool, settings, method, valuation, replayer, budget, notes)

    @property
    def planned_tokens(self) -> int:
        """Exact for the paper's method under no budget; otherwise a limit that runs come near."""
        return self.settings.budget or self.method.planned_tokens(self.valuation)

    def run(self, progress: bool = False) -> Findings:
        scorer, settings, notes = self.pool.scorer, self.settings, list(self.notes)
        scorer.reset_usage()
        tokens = self.clean_budget or (self.planned_tokens if progress else 1)
        with showing(scorer, "Scoring prompts", tokens, progress, settings.budget is not None):
            search = self.method.search(self.valuation, self.clean_budget)
        if self.replayer:
            try:
                search = self._replayed(search, self.replayer, progress)
            except AmeiclError as error:  # the clean scores are paid for, and give a result
                notes.append(_CLEAN_ONLY.format(f"the robustness pass failed ({error})"))
        values = self.method.values(self.valuation, search, settings.eps, settings.robust_weight)
        if self.replayer and values.eps is None and not notes:
            notes.append(_CLEAN_ONLY.format("the budget left no room for robustness"))
        return Findings(search, values, scorer.reset_usage(), notes)

    def _replayed(self, search: Search, spec: EngineSpec, progress: bool) -> Search:
        """Add directions from the Hugging Face engine, once the other has let go of its device."""
        pool, trials = self.pool, list(search.trials)
        rows = {i: pool.rows(trials[i].prompts, trials[i].queries) for i in search.to_replay}
        expected = sum(pool.scorer.cost(each, necessary=True) for each in rows.values())
        left = (self.settings.budget or np.inf) - pool.scorer.usage.tokens
        with ExitStack() as stack:

            @cache
            def engine() -> Engine:
                pool.engine.release()
                return stack.enter_context(spec.opened())

            stack.enter_context(showing(pool.scorer, "Robustness pass", expected, progress))
            for index, trial in ((index, trials[index]) for index in rows):
                if (
                    left < np.inf
                    and (left := left - pool.scorer.cost(rows[index], False, engine())) < 0
                ):
                    break
                _, direction = pool.score(trial.prompts, trial.queries, True, engine)
                trials[index] = replace(trial, direction=direction)
        return replace(search, trials=trials)


def _replayer(engine: Engine, settings: Settings) -> tuple[EngineSpec | None, list[str]]:
    """The engine of the robustness pass, or a note on why there can be none."""
    if settings.robust_weight == 0:
        return None, []
    if engine.logprobs != "exact":
        return None, [_CLEAN_ONLY.format("a chat endpoint gives no hidden states for robustness")]
    try:
        spec = engine.spec and engine.spec.for_robustness(engine.info.model)
        if spec is None:
            return None, [_CLEAN_ONLY.format("robustness needs the model's weights here")]
        if engine.spec.is_remote:  # the server may fill the GPU, and stays on it
            spec.load().close()
        else:
            from ameicl.engine.hf.weights import check_loadable

            check_loadable(spec.checkpoint)
    except AmeiclError as error:
        return None, [_CLEAN_ONLY.format(f"the robustness pass cannot run ({error})")]
    return spec, []
