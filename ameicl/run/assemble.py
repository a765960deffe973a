"""Turn an experiment into the result that users see."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ameicl import __version__
from ameicl.data.task import Example
from ameicl.engine.encoding import unmark
from ameicl.run import evaluation
from ameicl.run.experiment import Experiment
from ameicl.run.progress import showing
from ameicl.run.result import FORMAT, Result
from ameicl.run.settings import Settings
from ameicl.run.workbench import Workbench
from ameicl.valuation.adaptive import times_shown
from ameicl.valuation.offsets import helpful_offsets
from ameicl.valuation.sampling import balanced_prompts
from ameicl.valuation.utility import hits

_RANDOM_TEST_PROMPTS = 64


def assemble(
    bench: Workbench,
    settings: Settings,
    experiment: Experiment,
    test: Sequence[Example] | None,
    notes: list[str],
    progress: bool,
) -> Result:
    problem, values, usage = bench.problem, experiment.values, experiment.usage
    prompt, stable_set = map(bench.demonstrations, (values.prompt, values.stable_set))
    dev, offsets = _dev_report(bench, experiment)
    info = bench.scoring.engine.info
    counts = bench.splits.counts | ({"shortened": bench.shortened} if bench.shortened else {})
    about: dict[str, Any] = {
        "format": FORMAT,
        "prompt": [example.row for example in prompt],
        "stable_set": [example.row for example in stable_set],
        "tokens": round(usage.tokens),
        "cached_tokens": round(usage.cached_tokens),
        "calls": usage.calls,
        "model_seconds": round(usage.seconds, 1),
        "signal": experiment.search.signal,
        "dev": dev,
        "offsets": None if offsets is None else offsets.tolist(),
        "counts": {"rows": len(bench.splits.rows), **counts},
        "notes": notes + experiment.notes,
        "settings": settings.as_json()
        | {
            "shots": bench.shots,
            "budget": experiment.budget,
            "eps": values.eps,
            "chat": bench.prompter.chat,
        },
        "model": {"name": info.model, "revision": info.revision, "dtype": info.dtype},
        "engine": bench.scoring.engine.name,
        "version": __version__,
        "task": asdict(bench.task),
        "system_role": bench.prompter.chat and bench.prompter.has_system_role,
        "answer_tokens": bench.scoring.answer_tokens,
        "query_ending": unmark(bench.prompter.closing),
        "examples": {
            "prompt": list(map(asdict, prompt)),
            "stable_set": list(map(asdict, stable_set)),
        },
    }
    if test is not None:
        rng = np.random.default_rng([settings.seed, 3])
        random = balanced_prompts(rng, problem.by_class(), problem.shots, _RANDOM_TEST_PROMPTS)
        with showing(
            bench.scoring,
            "Scoring the test set",
            2 * len(test) * problem.query_tokens.mean(),
            progress,
        ):
            about["test"] = evaluation.test_report(
                bench.scoring,
                prompt,
                list(map(bench.demonstrations, random)),
                test,
                bench.splits.rows,
                offsets,
            )
    return Result(about, _value_rows(bench, experiment), unmark(bench.prompter.prefix(prompt)))


def _dev_report(
    bench: Workbench, experiment: Experiment
) -> tuple[dict[str, Any], np.ndarray | None]:
    """The chosen and random prompts on the dev queries, and the chosen one's label offsets."""
    problem, prompt, trials = bench.problem, experiment.values.prompt, experiment.search.trials
    random = [trial for trial in trials if trial.stage in ("pilot", "subsets")]
    panel = random[0].queries[:1]
    own = [
        (trial.logits[row], trial.queries[row])
        for trial in trials
        if trial.stage in ("pilot", "panel", "heat")
        for row in np.flatnonzero((trial.prompts == prompt).all(axis=1))[:1]
    ]
    if not own or not np.array_equal(own[0][1], panel[0]):
        own.insert(0, (bench("check", prompt[None], panel).logits[0], panel[0]))
    logits, queries = map(np.concatenate, zip(*own, strict=True))
    gold = problem.gold[panel[0]]
    spread = problem.points * np.concatenate([hits(t.logits, gold).mean(axis=1) for t in random])
    report = {
        "accuracy": problem.points * hits(own[0][0], gold).mean(),
        "used_to_choose": True,
        "rows": len(gold),
        "random": spread.mean(),
        "random_prompts": spread.round(3).tolist(),
    }
    return report, helpful_offsets(logits, problem.gold[queries])


def _value_rows(bench: Workbench, experiment: Experiment) -> list[dict[str, Any]]:
    """One for each record of the pool. Repeats of an example share its values."""
    values, candidates = experiment.values, bench.splits.candidates
    columns = {
        name: getattr(values, name).round(4).tolist()
        for name in ("value", "generalization", "robustness", "stderr")
    }
    columns["shown"] = times_shown(bench.problem, experiment.search.trials).tolist()
    guessed = not bench.splits.labelled
    best: dict[Any, int] = {}  # an unlabelled text may be a candidate under several labels
    for index in np.argsort(values.value).tolist():
        best[candidates[index].content, None if guessed else candidates[index].label] = index
    rows = []
    for example in bench.splits.rows:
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
