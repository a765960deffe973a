"""A run's tables: the values, the predictions behind its figures, and every call's scores."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ameicl.data import cells
from ameicl.data.task import Example
from ameicl.run.comparison import Measurement
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.survey import Survey
from ameicl.valuation.problem import Trial, Values


def value_rows(pool: FittedPool, values: Values, survey: Survey | None) -> list[dict[str, Any]]:
    """One for each record of the pool. Repeats of an example share its values."""
    splits, guessed = pool.splits, not pool.splits.labelled

    def identity(example: Example) -> tuple[str, str | None]:
        return example.content, None if guessed else example.label

    names = ("value", "generalization", "robustness", "stderr")
    numbers = np.round([getattr(values, name) for name in names], 4).T.tolist()
    valued = {  # an unlabelled text may be a candidate under several labels, and shows its best
        identity(splits.candidates[i]): dict(zip(names, numbers[i], strict=True))
        | {"label": splits.candidates[i].label, "shown": int(values.shown[i])}
        for i in np.argsort(values.value).tolist()
    }
    doubted: dict[Any, dict[str, Any]] = {}
    if survey and not guessed:
        doubt = np.concatenate([survey.dev_doubt, survey.doubt]).round(4).tolist()
        suggested = np.concatenate([survey.dev_suggested, survey.suggested]).tolist()
        for example, chance, other in zip(
            [*splits.dev, *splits.candidates], doubt, suggested, strict=True
        ):
            doubted[identity(example)] = {
                "label_doubt": chance,
                "suggested_label": splits.task.labels[other],
            }
    blank = dict.fromkeys((*names, "label_doubt"), np.nan) | {"shown": 0, "suggested_label": ""}
    return [
        {"row": e.row, "text": e.text, "label": e.label or ""}
        | blank
        | valued.get(identity(e), {})
        | doubted.get(identity(e), {})
        for e in splits.rows
    ]


def predictions_csv(
    labels: Sequence[str], queries: Sequence[Example], found: Mapping[str, Measurement], mode: str
) -> bytes:
    """`prediction` and `confidence` are those of `mode`; the other modes have a column each."""
    lines: dict[int, dict[str, Any]] = {}
    outcome = found[mode].outcome
    confidence = (
        outcome.probabilities[np.arange(len(outcome.gold)), outcome.logits.argmax(axis=1)]
        .astype(float)
        .round(4)
        .tolist()
    )
    for at, sure, counted in zip(
        found[mode].rows.tolist(), confidence, outcome.counted, strict=True
    ):
        if counted:
            query = queries[at]
            lines[at] = {
                "row": query.row,
                "text": query.text,
                "label": query.label,
                "confidence": sure,
            }
    columns = {name: "prediction" if name == mode else name for name in found}
    for name, each in found.items():
        for at, answer in zip(
            each.rows.tolist(), each.outcome.logits.argmax(axis=1).tolist(), strict=True
        ):
            lines.get(at, {})[columns[name]] = labels[answer]
        for at in each.rows[list(each.outcome.unanswered)].tolist():
            lines.get(at, {})[columns[name]] = ""
    names = ["row", "text", "label", "prediction", "confidence", *(n for n in found if n != mode)]
    return cells.to_csv(names, (lines[at] for at in sorted(lines))).encode()


def calls_parquet(pool: FittedPool, trials: Sequence[Trial]) -> bytes:
    """A line for each call of the search. An example that has left the pool has the row -1."""
    import pyarrow as pa
    from pyarrow import parquet

    shown = np.array([example.row for example in pool.examples] + [-1] * len(pool.retired))
    rows = np.array([query.row for query in pool.queries])
    gold = pa.array([query.label for query in pool.queries]).dictionary_encode()
    labels = pool.layout.task.labels
    names = [f"logit_{label}" for label in labels] or ["score"]
    tables = []
    for trial in trials:
        asked, calls = trial.queries.ravel(), trial.queries.shape[1]
        prompts = shown[trial.prompts].repeat(calls, axis=0)
        starts = np.arange(len(asked) + 1) * prompts.shape[1]
        columns = {
            "stage": pa.repeat(trial.stage, len(asked)),
            "prompt": pa.ListArray.from_arrays(starts, prompts.ravel()),
            "query": rows[asked],
            "query_set": np.where(asked < pool.problem.dev, "dev", "pool"),
            "label": gold.take(asked),
        }
        columns |= zip(names, trial.logits.reshape(len(asked), -1).T.astype("f4"), strict=True)
        if trial.direction is not None:
            directions = trial.direction.reshape(len(asked), -1).T.astype("f4")
            columns |= zip((f"direction_{label}" for label in labels), directions, strict=True)
        tables.append(pa.table(columns))
    file = io.BytesIO()
    parquet.write_table(pa.concat_tables(tables, promote_options="default"), file)
    return file.getvalue()
