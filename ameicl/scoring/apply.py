"""Run a program on rows that played no part in choosing it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ameicl.data.splits import classes_of
from ameicl.data.task import Example
from ameicl.errors import InputError
from ameicl.programs.context import ContextWindow
from ameicl.programs.program import Program, Restricted
from ameicl.scoring.scorer import ProgramScorer, Row
from ameicl.scoring.unanswered import mark_unanswered
from ameicl.valuation.objectives import Objective

_QUERIES_PER_ROW = 256
_CALLS_PER_RANDOM_PROMPT = 16


@dataclass(frozen=True, eq=False)
class Outcome:
    logits: np.ndarray  # [queries, classes], where the largest is the answer
    gold: np.ndarray  # [queries]
    counted: np.ndarray  # [queries] has a label, and is not shown by its own prompt
    shortened: int
    unanswered: np.ndarray  # [queries] a chat endpoint gave no label, which counts as wrong

    def score(self, objective: Objective) -> float:
        if not self.counted.any():
            raise InputError("no test row has a label and a text that the prompt does not show")
        return float(objective.score(self.logits[self.counted], self.gold[self.counted]))


def fit_queries(
    scorer: ProgramScorer, programs: Sequence[Program], queries: Sequence[Example]
) -> list[Example]:
    """The queries, shortened where they would not fit behind one of the programs' prompts."""
    window = ContextWindow(programs[0].layout, scorer.engine)
    prompts = (program.demonstrations for program in programs)
    return window.fit_queries(prompts, queries, programs[0].answer_tokens)


def rows_of(scorer: ProgramScorer, program: Program, queries: Sequence[Example]) -> list[Row]:
    """Equal arguments make equal batches, and so equal numbers in any dtype."""
    fitted = fit_queries(scorer, [program], queries)
    starts = range(0, len(fitted), _QUERIES_PER_ROW)
    return [(program, fitted[at : at + _QUERIES_PER_ROW]) for at in starts]


def apply(scorer: ProgramScorer, program: Program, queries: Sequence[Example]) -> Outcome:
    rows = rows_of(scorer, program, queries)
    logits = np.concatenate([scorer.score(part)[0] for part in (rows[:-1], rows[-1:]) if part])
    outcome = _outcome(scorer, rows, queries, logits)
    if isinstance(program.rule, Restricted) and program.rule.offsets is not None:
        outcome.logits[~outcome.unanswered] += program.rule.offsets
    return outcome


def apply_random(
    scorer: ProgramScorer, programs: Sequence[Program], queries: Sequence[Example]
) -> Outcome:
    """Each of a sample of the queries once, under one of the programs."""
    calls = min(_CALLS_PER_RANDOM_PROMPT, -(-len(queries) // len(programs)))
    order = np.random.default_rng(0).permutation(len(queries))  # files are often sorted by class
    groups = order[: len(order) // calls * calls].reshape(-1, calls)[: len(programs)]
    fitted = fit_queries(scorer, programs, queries)
    rows: list[Row] = [(programs[n], [fitted[i] for i in group]) for n, group in enumerate(groups)]
    asked = [queries[i] for i in groups.ravel().tolist()]
    return _outcome(scorer, rows, asked, scorer.score(rows)[0])


def _outcome(
    scorer: ProgramScorer, rows: Sequence[Row], queries: Sequence[Example], logits: np.ndarray
) -> Outcome:
    calls = [(program, fitted) for program, some in rows for fitted in some]
    counted = [bool(q.label) and not p.shows(q) for (p, _), q in zip(calls, queries, strict=True)]
    shortened = sum(fitted is not query for (_, fitted), query in zip(calls, queries, strict=True))
    task = rows[0][0].layout.task
    unanswered = mark_unanswered(scorer.engine, task, logits, queries)
    return Outcome(logits, classes_of(task, queries), np.array(counted), shortened, unanswered)


def tokens_for(scorer: ProgramScorer, program: Program, queries: Sequence[Example]) -> float:
    """Roughly what `apply` computes, from a sample."""
    sample = queries[:: max(len(queries) // 64, 1)]
    return scorer.cost(rows_of(scorer, program, sample), True) * len(queries) / len(sample)
