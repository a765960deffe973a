"""Label new rows with a finished run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ameicl.data import writers
from ameicl.data.splits import is_empty
from ameicl.data.table import Source, read_table
from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import InputError
from ameicl.programs.program import Program, Restricted
from ameicl.run.reopen import reopened
from ameicl.run.result import Run
from ameicl.run.spending import Labelling
from ameicl.scoring.apply import apply, rows_of, tokens_for
from ameicl.scoring.progress import showing
from ameicl.scoring.scorer import ProgramScorer, possible
from ameicl.valuation.objectives import ACCURACY

log = logging.getLogger("ameicl")


@dataclass(frozen=True, eq=False)
class Predictions:
    records: list[dict[str, Any]]  # each input record, with `prediction` and the probabilities
    accuracy: float | None  # over the labelled rows that the prompt does not show
    used_offsets: bool
    shortened: int
    empty: int
    mode: str
    skipped: dict[str, int]  # rows that are not data, such as totals, by kind

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.records)


def predict(
    result: Run,
    data: Source,
    engine: Engine | EngineSpec | None = None,
    offsets: bool = True,
    progress: bool = True,
    *,
    mode: str = "best",
    encoding: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    budget: int | None = None,
) -> Predictions:
    """Label each record. Probabilities are shares among the labels.

    `mode` is `prompt`, `neighbours`, `readout`, or the `best` of them on the run's held-out rows.
    `offsets=False` implies `prompt`.
    With `out`, the rows are written to that file too, or refused before any is scored.
    `budget` is the most tokens to spend on a chat endpoint.
    """
    if not offsets and mode not in ("best", "prompt"):
        raise InputError(f"offsets belong to the mode prompt, not {mode}")
    task, mode = result.task, mode if offsets else "prompt"
    modes = result.record.modes if mode == "best" else (mode,)
    result.program_for(modes[0])  # an unknown mode is refused before anything is read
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
    work = Labelling(written, budget=budget)
    with reopened(result, engine, modes=modes, work=work) as (scorer, program, mode):
        if not offsets and task.labels:
            program = replace(program, rule=Restricted())
        with showing(scorer, "Predicting", tokens_for(scorer, program, written), progress):
            outputs, accuracy, shortened = _answers(scorer, program, written)
    used_offsets = (
        mode == "prompt"
        and isinstance(program.rule, Restricted)
        and program.rule.offsets is not None
    )
    index = {example.row: at for at, example in enumerate(examples)}
    new = {index[query.row]: output for query, output in zip(written, outputs, strict=True)}
    extended = writers.extend(table, names, new)
    if out is not None:
        writers.write(Path(out), overwrite, extended)
    empty = len(examples) - len(written)
    return Predictions(
        extended.records, accuracy, used_offsets, shortened, empty, mode, table.skipped
    )


def _answers(
    scorer: ProgramScorer, program: Program, queries: Sequence[Example]
) -> tuple[list[dict[str, Any]], float | None, int]:
    """Each query's new columns, the accuracy if it is known, and how many were shortened."""
    if not (labels := program.layout.task.labels):
        rows = rows_of(scorer, program, blank := [replace(q, label=None) for q in queries])
        shortened = len({query for _, some in rows for query in some} - set(blank))
        return [{"prediction": text} for text in scorer.generate(rows)], None, shortened
    outcome = apply(scorer, program, queries)
    answers, shares = (
        possible(outcome.logits, queries).argmax(axis=1).tolist(),
        outcome.probabilities.astype(float),
    )
    shares *= np.arange(len(labels)) < np.array(
        [[query.options or len(labels)] for query in queries]
    )
    shares, names = shares / shares.sum(axis=1, keepdims=True), [f"p_{label}" for label in labels]
    outputs = [
        {"prediction": labels[answer], **dict(zip(names, row, strict=True))}
        for answer, row in zip(answers, shares.round(6).tolist(), strict=True)
    ]
    for call in outcome.unanswered:
        outputs[call] = dict.fromkeys(outputs[call])
    return outputs, outcome.score(ACCURACY) if outcome.counted.any() else None, outcome.shortened
