"""The stable-set protocol: how much a run's best examples depend on the prompt that shows them."""

from dataclasses import replace
from typing import Any

import numpy as np

from ameicl.data.splits import classes_of, is_empty, usable
from ameicl.data.table import Source, read_table
from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import InputError
from ameicl.programs.program import Restricted
from ameicl.run.reopen import reopened
from ameicl.run.result import Run
from ameicl.run.spending import Labelling
from ameicl.scoring.apply import apply, tokens_for
from ameicl.scoring.metrics import Metric
from ameicl.scoring.progress import showing
from ameicl.valuation.objectives import MEAN_SCORE, OBJECTIVES
from ameicl.valuation.sampling import distinct_prompts, ordered_prompts


def spread(scores: list[float]) -> dict[str, float]:
    return {"mean": float(np.mean(scores)), "std": float(np.std(scores)), "worst": min(scores)}


def evaluate(
    result: Run,
    test: Source,
    engine: Engine | EngineSpec | None = None,
    prompts: int = 50,
    seed: int = 0,
    metric: Metric | None = None,
    progress: bool = True,
    encoding: str | None = None,
    budget: int | None = None,
) -> dict[str, Any]:
    """Test the chosen prompt, and balanced ones from the stable set: in random order, and
    (`ordered`) with their labels in the chosen prompt's order."""
    if prompts < 1:
        raise InputError("prompts must be at least 1")
    if not result.stable_set:
        raise InputError("a run of 0 shots has no stable set; `predict` tests its prompt")
    table = read_table(test, "test", encoding)
    examples = [example for example in result.task.examples(table) if not is_empty(example)]
    labelled, stable = usable(examples, table.name), result.stable_set
    classes = classes_of(result.task, stable)
    members = [np.flatnonzero(classes == label) for label in range(classes.max() + 1)]
    rng, order = np.random.default_rng(seed), classes_of(result.task, result.demonstrations)
    shuffled = distinct_prompts(rng, members, len(order), prompts)
    ordered = ordered_prompts(rng, members, order, len(shuffled))
    drawn = [[stable[i] for i in prompt] for prompt in (*shuffled, *ordered)]
    objective = OBJECTIVES[result.record.objective] if result.task.labels else MEAN_SCORE
    judge, work = metric or result.record.settings.metric, Labelling(examples, drawn, budget)
    with reopened(result, engine, judge, work=work) as (scorer, program, _):
        programs = [
            replace(program, demonstrations=each, rule=Restricted())
            for each in (*drawn, result.demonstrations)
        ]
        tokens = len(programs) * tokens_for(scorer, program, examples)
        with showing(scorer, "Evaluating", tokens, progress):
            *scores, chosen = (apply(scorer, each, examples).score(objective) for each in programs)
        about: dict[str, Any] = {
            "model": scorer.engine.info.model,
            "test": table.name,
            "rows": len(labelled),
        }
    about["objective"] = objective.name
    scores, in_order = scores[: len(shuffled)], scores[len(shuffled) :]
    about["ordered"] = spread(in_order) | {"prompts": in_order}
    return about | spread(scores) | {"chosen": chosen, "prompts": scores}
