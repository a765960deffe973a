"""What is scored to choose a prompt, and how a budget is shared out among its steps."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import AmeiclError
from ameicl.programs.embedding import Embedder
from ameicl.run.settings import Settings
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.progress import showing
from ameicl.scoring.scorer import Usage
from ameicl.scoring.survey import Survey, survey, survey_tokens
from ameicl.scoring.wording import choose_wording, race_tokens
from ameicl.valuation.methods import Method, find_method
from ameicl.valuation.objectives import ACCURACY, MACRO_F1, MEAN_SCORE, OBJECTIVES, Objective
from ameicl.valuation.problem import BudgetTooSmall, Search, Trial, Valuation, Values
from ameicl.valuation.zero_shot import ZeroShot

_CLEAN_ONLY = "Values rest on clean scores only: {}."
_NO_READOUT = "The budget left no room for the model to read the pool, so there is no readout."
# Of a stated budget, or beside the default one, for comparing the modes on held-out rows.
_COMPARISON_SHARE = 0.1
# Classes are uneven if they are as concentrated as this share of as many even ones would be. Of
# two, the larger then has two thirds of the rows.
_UNEVEN = 0.9


@dataclass(frozen=True, eq=False)
class Findings:
    pool: FittedPool  # in the wording that won
    instructions: dict[str, float]  # the score of each, if several were raced
    survey: Survey | None
    valuation: Valuation
    search: Search
    reported: Search  # the same, with the model's own logits where the search lowered some
    values: Values
    usage: Usage
    notes: list[str]


@dataclass(frozen=True, eq=False)
class Experiment:
    """The wording is raced, the model reads the pool once, and the method searches."""

    pool: FittedPool
    settings: Settings
    method: Method
    objective: Objective
    prior: Sequence[Trial]
    embedder: Embedder | None  # None for the search alone
    replayer: EngineSpec | None  # gives the directions that the pool's engine cannot
    notes: list[str]
    wording_tokens: int
    survey_tokens: int  # 0 if the model does not read the pool
    clean_budget: int | None  # the method's part of a stated budget
    reserved: int = 0  # of the budget, for what else a chat endpoint is sent, such as test rows

    @classmethod
    def plan(
        cls,
        pool: FittedPool,
        settings: Settings,
        prior: Sequence[Trial] = (),
        method: Method | None = None,
        embedder: Embedder | None = None,
        reserved: int = 0,
    ) -> "Experiment":
        """Find whatever would stop the run, without scoring anything."""
        method = (method or find_method(settings.method)) if pool.shots else ZeroShot()
        pool = replace(pool, counts_necessary=settings.budget is None)
        # The share does not depend on lambda, so that another lambda needs no other clean score.
        needs_replay = (
            bool(pool.layout.answers and pool.shots) and not pool.engine.has_hidden_states
        )
        replayer, notes = _replayer(pool.engine, settings) if needs_replay else (None, [])
        share = 1 - method.replay_share if needs_replay and not notes else 1
        surveys = embedder is not None and bool(pool.layout.answers)
        whole = cls(
            *(
                pool,
                settings,
                method,
                objective_for(settings, pool),
                prior,
                embedder,
                replayer,
                notes,
            ),
            wording_tokens=0
            if prior
            else race_tokens(pool, settings.instructions, settings.budget),
            survey_tokens=survey_tokens(pool, settings.seed) if surveys else 0,
            clean_budget=None,
            reserved=reserved,
        )
        return whole if settings.budget is None else whole._within(settings.budget, share)

    def _within(self, budget: int, share: float) -> "Experiment":
        """The search comes first. Then the readout, and then the comparison, if they fit."""
        spare = int(_COMPARISON_SHARE * budget) if self.embedder else 0
        fixed = self.wording_tokens + self.reserved
        for read, kept in ((self.survey_tokens, spare), (self.survey_tokens, 0), (0, 0)):
            clean = int((budget - fixed - read - kept) * share)
            try:
                self.method.check_budget(self._valuation(self.pool), clean)
            except BudgetTooSmall as error:
                scaled = error.scaled(budget, share)
                continue
            notes = self.notes + [_NO_READOUT] * (read < self.survey_tokens)
            return replace(self, survey_tokens=read, clean_budget=clean, notes=notes)
        raise BudgetTooSmall(budget, scaled.least + fixed, scaled.purpose)

    def _valuation(self, pool: FittedPool, read: Survey | None = None) -> Valuation:
        # An update finds most rows read already.
        problem = replace(
            pool.problem, spent=0 if self.prior else self.wording_tokens + self.survey_tokens
        )
        if read and pool.splits.labelled:
            retired, trusted = np.zeros(problem.retired), pool.splits.trusted
            problem = replace(
                problem,
                margins=None if np.isnan(read.margins).any() else np.r_[read.margins, retired],
                readout_margins=np.r_[read.readout_margins, retired],
                doubt=np.r_[read.doubt, retired],
                query_doubt=np.r_[read.dev_doubt, read.doubt[trusted]],
            )
        return Valuation(problem, pool, self.objective, self.settings.seed, self.prior)

    @property
    def planned_tokens(self) -> int:
        """To choose the prompt: a limit that runs come near."""
        searching = self.clean_budget or self.method.planned_tokens(self._valuation(self.pool))
        return self.wording_tokens + self.survey_tokens + searching

    def comparison_tokens(self, spent: float) -> float:
        """What the comparison on held-out rows may compute."""
        usual = _COMPARISON_SHARE * (self.settings.budget or spent)
        return min(usual, (self.settings.budget or np.inf) - self.reserved - spent)

    def run(self, progress: bool = False) -> Findings:
        pool, settings, notes = self.pool, self.settings, list(self.notes)
        raced: list[tuple[str, float]] = []
        read = None
        pool.scorer.reset_usage()
        tokens = self.planned_tokens if progress else 1
        with showing(pool.scorer, "Scoring prompts", tokens, progress, settings.budget is not None):
            if self.wording_tokens:
                pool, raced = choose_wording(
                    pool, settings.instructions, self.objective, settings.seed, settings.budget
                )
            if self.embedder and pool.layout.answers:
                read = survey(
                    pool, self.embedder, self.objective, settings.seed, self.survey_tokens > 0
                )
            if read and settings.unlabelled and settings.pairing == "guess":
                pool = _relabelled(pool, read.suggested)
            valuation = self._valuation(pool, read)
            search = self.method.search(valuation, self.clean_budget)
        if self.replayer:
            try:
                search = self._replayed(pool, search, self.replayer, progress)
            except AmeiclError as error:  # the clean scores are paid for, and give a result
                notes.append(_CLEAN_ONLY.format(f"the robustness pass failed ({error})"))
        values = self.method.values(valuation, search, settings.eps, settings.robust_weight)
        if self.replayer and values.eps is None and notes == self.notes:
            notes.append(_CLEAN_ONLY.format("the budget left no room for robustness"))
        reported = search
        if pool.counts_outside:  # the scores are in the store, so this costs nothing
            trials = [*self.prior, *map(pool.as_scored, search.trials[len(self.prior) :])]
            reported = replace(search, trials=trials)
        return Findings(
            pool,
            dict(raced),
            read,
            valuation,
            search,
            reported,
            values,
            pool.scorer.reset_usage(),
            notes,
        )

    def _replayed(
        self, pool: FittedPool, search: Search, spec: EngineSpec, progress: bool
    ) -> Search:
        """Add directions from the Hugging Face engine, once the other has let go of its device."""
        trials = list(search.trials)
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


def objective_for(settings: Settings, pool: FittedPool) -> Objective:
    """The one that was named, or else macro-F1 for uneven classes and accuracy for even ones."""
    if not pool.layout.answers:
        return MEAN_SCORE
    if settings.metric is not None:
        return OBJECTIVES[str(settings.metric)]
    counts = np.bincount(pool.problem.gold)
    counts = counts[counts > 1]  # a class of one row may be a typing error
    uneven = counts.sum() ** 2 < _UNEVEN * len(counts) * np.square(counts).sum()
    return MACRO_F1 if uneven and not pool.layout.task.multiple_choice else ACCURACY


def _relabelled(pool: FittedPool, guesses: np.ndarray) -> FittedPool:
    """The pool with guessed labels in place of random ones. A class that is never guessed keeps
    one of its random examples, since every prompt shows it."""
    drawn, labels, guesses = (
        pool.problem.labels[: len(guesses)],
        pool.layout.task.labels,
        guesses.copy(),
    )
    while len(lacking := np.setdiff1d(drawn, guesses)):
        guesses[np.flatnonzero(drawn == lacking[0])[0]] = lacking[0]
    pairs = zip(pool.splits.candidates, guesses.tolist(), strict=True)
    splits = replace(pool.splits, candidates=[replace(row, label=labels[i]) for row, i in pairs])
    return replace(pool, splits=splits).with_layout(pool.layout)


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
