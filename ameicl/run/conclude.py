"""From an experiment's findings to the result that users see."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ameicl.data.splits import is_empty
from ameicl.data.task import Example
from ameicl.engine.encoding import unmark
from ameicl.programs.program import Program, Restricted
from ameicl.run.experiment import Experiment, Findings
from ameicl.run.record import FORMAT, ChosenExamples, DevFigures, ModelVersion, Record, TestFigures
from ameicl.run.result import Run
from ameicl.scoring.apply import apply, apply_random
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.progress import showing
from ameicl.valuation.offsets import helpful_offsets
from ameicl.valuation.problem import Values
from ameicl.version import __version__

_RANDOM_TEST_PROMPTS = 64


def conclude(
    experiment: Experiment,
    found: Findings,
    test: Sequence[Example] | None,
    notes: list[str],
    progress: bool,
) -> Run:
    pool, settings, values, usage = experiment.pool, experiment.settings, found.values, found.usage
    program, stable_set = pool.program(values.prompt), [pool.examples[i] for i in values.stable_set]
    dev, offsets = _dev_figures(experiment, found)
    tested = None if test is None else _test_figures(experiment, program, offsets, test, progress)
    if test is not None and tested is None:
        notes = [*notes, "There is no test figure: the prompt shows every labelled test row."]
    frame, info = pool.engine.frame(pool.layout.prefix(program.demonstrations)), pool.engine.info
    shortened = {"shortened": pool.shortened} if pool.shortened else {}
    budget = settings.budget or found.search.budget
    record = Record(
        format=FORMAT,
        prompt=[example.row for example in program.demonstrations],
        stable_set=[example.row for example in stable_set],
        tokens=round(usage.tokens),
        cached_tokens=round(usage.cached_tokens),
        calls=usage.calls,
        model_seconds=round(usage.seconds, 1),
        signal=found.search.signal,
        dev=dev,
        offsets=offsets,
        counts={"rows": len(pool.splits.rows), **pool.splits.counts, **shortened},
        notes=notes + found.notes,
        settings=replace(
            settings, shots=pool.shots, budget=budget, eps=values.eps, chat=pool.layout.chat
        ),
        model=ModelVersion(info.model, info.revision, info.dtype),
        engine=pool.engine.name,
        version=__version__,
        task=pool.layout.task,
        system_role=pool.layout.system_role,
        answer_tokens=pool.answer_tokens,
        query_ending=unmark(frame.after),
        examples=ChosenExamples(list(program.demonstrations), stable_set),
        seconds=round(usage.seconds, 1),
        test=tested,
    )
    return Run(record, unmark(frame.before), _value_rows(pool, values))


def _dev_figures(experiment: Experiment, found: Findings) -> tuple[DevFigures, list[float] | None]:
    """The chosen and random prompts on the dev queries, and the chosen one's label offsets."""
    pool, objective, prompt = experiment.pool, experiment.valuation.objective, found.values.prompt
    random, own = found.search.random_trials, found.search.scored(prompt)
    asked = random[0].queries[:1]
    if not own or not np.array_equal(own[0][1], asked[0]):
        own.insert(0, (pool.score(prompt[None], asked)[0][0], asked[0]))
    gold = pool.problem.gold[asked[0]]
    spread = np.concatenate([objective.score(trial.logits, gold) for trial in random])
    chosen = float(objective.score(own[0][0], gold))
    figures = DevFigures(chosen, True, len(gold), float(spread.mean()), spread.round(3).tolist())
    logits, queries = map(np.concatenate, zip(*own, strict=True))
    offsets = helpful_offsets(logits, pool.problem.gold[queries], experiment.valuation.weighted)
    return figures, None if offsets is None else offsets.tolist()


def _test_figures(
    experiment: Experiment,
    program: Program,
    offsets: list[float] | None,
    test: Sequence[Example],
    progress: bool,
) -> TestFigures | None:
    """The chosen prompt on all test rows, and each row once more under some random prompt."""
    pool, objective = experiment.pool, experiment.valuation.objective
    written = [example for example in test if not is_empty(example)]
    rng = np.random.default_rng([experiment.settings.seed, 3])
    others = list(map(pool.program, pool.random_prompts(rng, _RANDOM_TEST_PROMPTS)))
    tokens = 2 * len(test) * pool.problem.query_tokens.mean()
    with showing(pool.scorer, "Scoring the test set", tokens, progress):
        chosen = apply(pool.scorer, program, written)
        if not (rows := int(chosen.counted.sum())):
            return None
        random = apply_random(pool.scorer, others, written)
        shifted = offsets and apply(
            pool.scorer, replace(program, rule=Restricted(offsets)), written
        )
    in_pool = {example.content for example in pool.splits.rows}
    return TestFigures(
        accuracy=chosen.score(objective),
        rows=rows,
        left_out=len(test) - rows,
        also_in_pool=sum(example.content in in_pool for example in written),
        shortened=chosen.shortened,
        accuracy_with_offsets=shifted.score(objective) if shifted else None,
        random=random.score(objective) if random.counted.any() else None,
    )


def _value_rows(pool: FittedPool, values: Values) -> list[dict[str, Any]]:
    """One for each record of the pool. Repeats of an example share its values."""
    candidates = pool.splits.candidates
    columns = {
        name: getattr(values, name).round(4).tolist()
        for name in ("value", "generalization", "robustness", "stderr")
    }
    columns["shown"] = values.shown.tolist()
    guessed = not pool.splits.labelled
    best: dict[Any, int] = {}  # an unlabelled text may be a candidate under several labels
    for index in np.argsort(values.value).tolist():
        best[candidates[index].content, None if guessed else candidates[index].label] = index
    rows = []
    for example in pool.splits.rows:
        found = best.get((example.content, None if guessed else example.label))
        label = example.label if found is None else candidates[found].label
        numbers = {
            name: np.nan if found is None else column[found] for name, column in columns.items()
        }
        rows.append(
            {
                "row": example.row,
                "text": example.text,
                "label": label or "",
                **numbers,
                "shown": 0 if found is None else numbers["shown"],
            }
        )
    return rows
