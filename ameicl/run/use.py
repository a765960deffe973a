"""Use a finished run on new rows: the stable-set protocol, and predictions."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from ameicl.data.prompter import Prompter
from ameicl.data.splits import classes_of, is_empty, usable
from ameicl.data.table import Source, read_table
from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.engine.fingerprint import same_revision
from ameicl.errors import InputError
from ameicl.run import evaluation
from ameicl.run.answers import Metric, load_metric
from ameicl.run.progress import showing
from ameicl.run.result import Result
from ameicl.run.scoring import Scoring
from ameicl.run.store import Store
from ameicl.valuation.sampling import distinct_prompts

log = logging.getLogger("ameicl")


def spec_of(result: Result, **changes: Any) -> EngineSpec:
    """The run's own model, revision and dtype, wherever `changes` do not say otherwise."""
    model = result.about["model"]
    changes = {name: value for name, value in changes.items() if value not in (None, "auto")}
    own = {"model": model["name"], "revision": model["revision"], "dtype": model["dtype"]}
    if changes.get("model", own["model"]) != own["model"]:
        own = {}
    if own.get("dtype") == "server":
        del own["dtype"]
    return EngineSpec(**own | changes)


@contextmanager
def _scoring(
    result: Result, engine: Engine | EngineSpec | None, metric: Metric | None = None
) -> Iterator[Scoring]:
    with (engine or spec_of(result)).opened() as loaded:
        model = result.about["model"]
        same_model = loaded.info.model == model["name"]
        if same_model and not same_revision(loaded.info.revision, model["revision"]):
            raise InputError(f"{model['name']} has changed since this run was made")
        has_template = bool(loaded.encoder.tokenizer.chat_template)
        chat = result.about["settings"]["chat"] and (same_model or has_template)
        prompter = Prompter(result.task, loaded.encoder, chat)
        yield Scoring(loaded, prompter, Store(None), metric, result.about["answer_tokens"])


def _tokens(scoring: Scoring, examples: Sequence[Example]) -> float:
    sample = examples[:: max(len(examples) // 64, 1)]
    job = scoring.job([([], sample)])
    return job.necessary_tokens() * len(examples) / len(sample)


def evaluate(
    result: Result,
    test: Source,
    engine: Engine | EngineSpec | None = None,
    prompts: int = 50,
    seed: int = 0,
    metric: Metric | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Test different balanced prompts, in random order, from the stable set; and the chosen one."""
    name = result.about["settings"]["metric"]
    if metric is None and str(name).startswith("python:"):
        raise InputError(f"this run used {name}; call ameicl.evaluate with that metric")
    if prompts < 1:
        raise InputError("prompts must be at least 1")
    table = read_table(test, "test")
    examples = result.task.examples(table)
    usable(examples, table.name)
    examples = [example for example in examples if not is_empty(example)]
    stable = result.stable_set
    classes = classes_of(result.task, stable)
    members = [np.flatnonzero(classes == label) for label in np.unique(classes)]
    drawn = distinct_prompts(
        np.random.default_rng(seed), members, len(result.demonstrations), prompts
    )
    with _scoring(result, engine, metric or (name and load_metric(name))) as scoring:
        with showing(
            scoring, "Evaluating", (len(drawn) + 1) * _tokens(scoring, examples), progress
        ):
            scores = evaluation.utilities(
                scoring, [[stable[i] for i in p] for p in drawn], examples
            )
            (chosen,) = evaluation.utilities(scoring, [result.demonstrations], examples)
        model = scoring.engine.info.model
    summary = asdict(evaluation.Summary.of(scores))
    return {
        "model": model,
        "test": table.name,
        "rows": sum(bool(e.label) for e in examples),
        **summary,
        "chosen": chosen,
        "prompts": scores,
    }
