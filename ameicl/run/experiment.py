"""Run a method on a workbench: the budget, the clean scores, then the robustness pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.engine.job import Job
from ameicl.run.progress import showing
from ameicl.run.scoring import Usage
from ameicl.run.settings import Settings
from ameicl.run.workbench import Workbench
from ameicl.valuation import adaptive, budget, paper
from ameicl.valuation.problem import Search, Trial, Values

_REPLAYED_ROUNDS = 2
_REPLAY_SHARE = {"adaptive": 0.2, "paper": 0.5}  # of a stated budget


@dataclass(frozen=True, eq=False)
class Experiment:
    search: Search
    values: Values
    usage: Usage
    budget: int | None
    notes: list[str]


def _rng(settings: Settings) -> np.random.Generator:
    return np.random.default_rng([settings.seed, 2])


def _charge(bench: Workbench, settings: Settings) -> None:
    """A stated budget counts the engine's own tokens. The default counts necessary ones, so that
    every engine runs the same experiment."""
    bench.charge(Job.necessary_tokens if settings.budget is None else bench.scoring.engine.cost)


def planned_tokens(
    bench: Workbench,
    settings: Settings,
    prior: Sequence[Trial] = (),
    variant: paper.Settings = paper.PUBLISHED,
) -> int:
    """What the method will compute, known without a model call: exact for the paper's method
    under no budget, and otherwise a limit that runs come close to."""
    _charge(bench, settings)
    if settings.budget is not None:
        return settings.budget
    problem = bench.problem
    if settings.method == "adaptive":
        return budget.default_budget(problem, adaptive.unseen_examples(problem, prior), prior)
    _, _, prompts = paper.draw(problem, _rng(settings).spawn(1)[0], variant)
    dev = np.arange(problem.dev)
    return sum(bench.cost(each, np.tile(dev, (len(each), 1))) for each in prompts)


def run_experiment(
    bench: Workbench,
    settings: Settings,
    prior: Sequence[Trial] = (),
    progress: bool = False,
    variant: paper.Settings = paper.PUBLISHED,
) -> Experiment:
    engine, notes = bench.scoring.engine, []
    replayer = None
    if bench.task.labels and not bench.robust:
        replayer = engine.spec and engine.spec.for_robustness(engine.info.model)
        if replayer is None:
            notes.append(
                "Values rest on clean scores only: robustness needs the model's weights here."
            )
    planned = planned_tokens(bench, settings, prior, variant)
    limit = settings.budget if settings.method == "paper" else planned
    share = 1 - _REPLAY_SHARE[settings.method] if replayer and settings.budget else 1
    clean_limit = None if limit is None else int(limit * share)
    problem = bench.problem
    bench.scoring.reset_usage()
    capped = settings.budget is not None
    with showing(bench.scoring, "Scoring prompts", clean_limit or planned, progress, capped):
        try:
            if settings.method == "paper":
                search = paper.run(problem, bench, _rng(settings), clean_limit, variant)
            else:
                search = adaptive.run(problem, bench, _rng(settings), int(planned * share), prior)
        except budget.BudgetTooSmall as error:
            raise error.scaled(planned, share) from None
    if replayer:
        left = np.inf if settings.budget is None else settings.budget - bench.scoring.usage.tokens
        search = replace(search, trials=_replay(bench, search.trials, replayer, left, progress))
    valuate = (
        partial(paper.values, settings=variant) if settings.method == "paper" else adaptive.values
    )
    values = valuate(problem, search, settings.eps, settings.robust_weight)
    if replayer and values.eps is None:
        notes.append("Values rest on clean scores only: the budget left no room for robustness.")
    return Experiment(search, values, bench.scoring.reset_usage(), limit, notes)


def _replay(
    bench: Workbench, trials: Sequence[Trial], spec: EngineSpec, tokens: float, progress: bool
) -> list[Trial]:
    """Add robustness directions from the Hugging Face engine, after the other has let go of its
    device: to all of the paper's prompts, or to the pilot and the race's last rounds."""
    stages = np.array([trial.stage for trial in trials])
    last_rounds = np.flatnonzero(stages == "race")[::-1][:_REPLAYED_ROUNDS]
    due = [
        i
        for i in (*np.flatnonzero(np.isin(stages, ("pilot", "subsets"))), *last_rounds)
        if trials[i].direction is None
    ]
    rows = (bench.rows(trials[i].prompts, trials[i].queries) for i in due)
    expected = sum(bench.scoring.cost(each, Job.necessary_tokens) for each in rows)
    replayed = list(trials)
    with ExitStack() as stack:

        @cache
        def engine() -> Engine:
            bench.scoring.engine.release()
            return stack.enter_context(spec.opened())

        stack.enter_context(showing(bench.scoring, "Robustness pass", expected, progress))
        for index in due:
            trial = trials[index]
            if tokens < np.inf:
                tokens -= bench.scoring.cost(
                    bench.rows(trial.prompts, trial.queries), engine().cost
                )
            if tokens < 0:
                break
            replayed[index] = bench.replayed(trial, engine)
    return replayed
