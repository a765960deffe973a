"""Label new rows with a finished run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from ameicl.data import writers
from ameicl.data.splits import is_empty
from ameicl.data.table import Source, read_table
from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import InputError
from ameicl.scoring import apply as evaluation
from ameicl.scoring.progress import showing
from ameicl.run.result import Result
from ameicl.run.evaluate import _scoring, _tokens

log = logging.getLogger("ameicl")


@dataclass(frozen=True, eq=False)
class Predictions:
    records: list[dict[str, Any]]  # each input record, with `prediction` and the probabilities
    accuracy: float | None  # over the labelled rows that the prompt does not show
    used_offsets: bool
    shortened: int
    empty: int
    skipped: dict[str, int]  # rows that are not data, such as totals, by kind

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.records)


def predict(
    result: Result,
    data: Source,
    engine: Engine | EngineSpec | None = None,
    offsets: bool = True,
    progress: bool = True,
    *,
    encoding: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> Predictions:
    """Label each record with the chosen prompt. Probabilities are shares among the labels.

    With `out`, the rows are written to that file too, or refused before any is scored.
    """
    task, prompt = result.task, result.demonstrations
    table = read_table(data, "input", encoding, [task.text_column, task.label_column])
    names = ["prediction", *(f"p_{label}" for label in task.labels)]
    if out is not None:
        writers.check_writable(Path(out), overwrite, table, names)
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
    index = {example.row: at for at, example in enumerate(examples)}
    new = {index[query.row]: output for query, output in zip(queries, outputs, strict=True)}
    extended = writers.extend(table, names, new)
    if out is not None:
        writers.write(Path(out), overwrite, extended)
    empty = len(examples) - len(written)
    return Predictions(
        extended.records, accuracy, shift is not None, shortened, empty, table.skipped
    )


def _labelled(labels: Sequence[str], query: Example, logits: np.ndarray) -> dict[str, Any]:
    possible = logits[: query.options or None]
    shares = np.pad(softmax(possible), (0, len(labels) - len(possible))).round(6).tolist()
    probabilities = {f"p_{label}": share for label, share in zip(labels, shares, strict=True)}
    return {"prediction": labels[int(possible.argmax())], **probabilities}
