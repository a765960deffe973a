"""Use a finished run on new rows: the stable-set protocol, and predictions."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy.special import softmax

from ameicl.data.prompter import Prompter
from ameicl.data.splits import classes_of, is_empty, usable
from ameicl.data.table import Source, read_table
from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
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
        if same_model and loaded.info.revision != model["revision"]:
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


@dataclass(frozen=True, eq=False)
class Predictions:
    records: list[dict[str, Any]]  # each input record, with `prediction` and the probabilities
    accuracy: float | None  # over the labelled rows that the prompt does not show
    used_offsets: bool
    shortened: int
    empty: int

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.records)


def predict(
    result: Result,
    data: Source,
    engine: Engine | EngineSpec | None = None,
    offsets: bool = True,
    progress: bool = True,
) -> Predictions:
    """Label each record with the chosen prompt. Probabilities are shares among the labels."""
    table, task, prompt = read_table(data, "input"), result.task, result.demonstrations
    try:
        examples = task.examples(table)
    except InputError as error:
        examples = task.examples(table, labelled=False)
        log.warning("Accuracy is not reported: %s", error)
    written = [example for example in examples if not is_empty(example)]
    if not written:
        raise InputError(f"{table.name} has no text to label")
    accuracy, shift = None, result.about["offsets"] if offsets else None
    with _scoring(result, engine) as scoring:
        if scoring.engine.info.model != result.about["model"]["name"]:
            shift = None  # offsets belong to the model that they were fitted on
        queries, shortened = evaluation.fit_queries(scoring, [prompt], written)
        if task.labels:
            with showing(scoring, "Predicting", _tokens(scoring, queries), progress):
                logits = evaluation.logits_under(scoring, prompt, queries) + np.array(shift or 0.0)
            outputs = [
                _labelled(task.labels, query, row)
                for query, row in zip(queries, logits, strict=True)
            ]
            if (counted := evaluation.countable(prompt, queries)).any():
                accuracy = evaluation.utility(scoring, logits, queries, counted)
        else:
            parts = evaluation.in_parts(prompt, [replace(query, label=None) for query in queries])
            texts = [text for part in parts for text in scoring.write(scoring.job([part]))[0]]
            outputs = [{"prediction": text} for text in texts]
    suffix = ""  # the input's own columns are never replaced
    while any(name + suffix in table.columns for name in outputs[0]):
        suffix += "_new"
    by_row = {query.row: output for query, output in zip(queries, outputs, strict=True)}
    blank = dict.fromkeys(outputs[0])
    records = [
        record | {name + suffix: cell for name, cell in by_row.get(row, blank).items()}
        for row, record in enumerate(table.records)
    ]
    return Predictions(
        records, accuracy, shift is not None, shortened, len(examples) - len(written)
    )


def _labelled(labels: Sequence[str], query: Example, logits: np.ndarray) -> dict[str, Any]:
    possible = logits[: query.options or None]
    shares = np.pad(softmax(possible), (0, len(labels) - len(possible))).round(6).tolist()
    probabilities = {f"p_{label}": share for label, share in zip(labels, shares, strict=True)}
    return {"prediction": labels[int(possible.argmax())], **probabilities}
