"""Run a program on rows that played no part in choosing it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from ameicl.data.splits import classes_of
from ameicl.data.task import Example
from ameicl.errors import InputError
from ameicl.programs.context import ContextWindow
from ameicl.programs.neighbours import NeighboursProgram
from ameicl.programs.program import Program, Restricted
from ameicl.programs.readout import LinearProgram, text_features
from ameicl.scoring.retrieval import Retrieval
from ameicl.scoring.scorer import ProgramScorer, Row, possible
from ameicl.scoring.states import fitted_request, read_features
from ameicl.scoring.unanswered import mark_unanswered
from ameicl.valuation.objectives import Objective

_QUERIES_PER_ROW = 256
_QUERIES_AT_ONCE = 4096  # bounds the states and prompts that are in memory
_CALLS_PER_RANDOM_PROMPT = 16


@dataclass(frozen=True, eq=False)
class Outcome:
    logits: np.ndarray  # [queries, classes], where the largest is the answer
    gold: np.ndarray  # [queries]
    counted: np.ndarray  # [queries] has a label, and is not shown by its own prompt
    shortened: int = 0
    # The part of the logits that only moves decisions, such as towards rare classes for macro-F1.
    lean: Sequence[float] | None = None
    unanswered: Sequence[int] = ()  # queries that a chat endpoint gave no label, and so got wrong

    @property
    def probabilities(self) -> np.ndarray:
        return softmax(self.logits if self.lean is None else self.logits - self.lean, axis=1)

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


def rows_of(
    scorer: ProgramScorer, program: Program, queries: Sequence[Example], held_out: bool = False
) -> list[Row]:
    """The calls in order. Equal arguments make equal batches, and so equal numbers in any dtype."""
    if isinstance(program, NeighboursProgram):
        found = (
            Retrieval.of(scorer, program, part, held_out)
            for part in _parts(queries, _QUERIES_AT_ONCE)
        )
        return [row for each in found for row in each.rows(range(len(each.queries)))]
    fitted = fit_queries(scorer, [program], queries)
    return [(program, part) for part in _parts(fitted, _QUERIES_PER_ROW)]


def apply(
    scorer: ProgramScorer, program: Program, queries: Sequence[Example], held_out: bool = False
) -> Outcome:
    """`held_out` keeps each query's own text out of its neighbours."""
    if lacking := program.needs(scorer.engine):
        raise InputError(f"this mode needs {lacking}, which {scorer.engine.name} does not give")
    offsets = program.rule.offsets if isinstance(program.rule, Restricted) else None
    if not isinstance(program, LinearProgram | NeighboursProgram):
        rows = rows_of(scorer, program, queries)
        logits = np.concatenate([scorer.score(part)[0] for part in (rows[:-1], rows[-1:]) if part])
        return _outcome(scorer, rows, queries, logits, offsets)
    task, shortened = program.layout.task, 0
    logits = np.empty((len(queries), len(task.labels) or 1), np.float32)
    for at in range(0, len(queries), _QUERIES_AT_ONCE):
        part = queries[at : at + _QUERIES_AT_ONCE]
        if isinstance(program, LinearProgram):
            scores, count = _linear_logits(scorer, program, part, len(part) == len(queries))
        else:
            scores, count = Retrieval.of(scorer, program, part, held_out).logits()
        logits[at : at + len(part)] = possible(
            scores if offsets is None else scores + offsets, part
        )
        shortened += count
    all_count = held_out or isinstance(program, LinearProgram)
    counted = np.array([bool(q.label) and (all_count or not program.shows(q)) for q in queries])
    return Outcome(logits, classes_of(task, queries), counted, shortened, offsets)


def _parts(queries: Sequence[Example], size: int) -> Iterator[Sequence[Example]]:
    return (queries[at : at + size] for at in range(0, len(queries), size))


def _linear_logits(
    scorer: ProgramScorer, program: LinearProgram, queries: Sequence[Example], keep: bool
) -> tuple[np.ndarray, int]:
    """With how many queries were shortened. States take kilobytes a row, so only those of a small
    job are worth the store's `keep`ing."""
    features, shortened = text_features(queries, program.embedder, program.tfidf), 0
    if program.reading:
        request, shortened = fitted_request(scorer, program, program.reading, queries)
        features |= read_features(scorer, request, program.reading, queries, keep)
    return program.linear(features), shortened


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
    scorer: ProgramScorer,
    rows: Sequence[Row],
    queries: Sequence[Example],
    logits: np.ndarray,
    offsets: Sequence[float] | None = None,
) -> Outcome:
    calls = [(program, fitted) for program, some in rows for fitted in some]
    counted = [bool(q.label) and not p.shows(q) for (p, _), q in zip(calls, queries, strict=True)]
    shortened = sum(fitted is not query for (_, fitted), query in zip(calls, queries, strict=True))
    task = rows[0][0].layout.task
    unanswered = mark_unanswered(scorer.engine, task, logits, queries)
    if offsets is not None:
        logits[np.delete(np.arange(len(logits)), unanswered)] += offsets
    gold = classes_of(task, queries)
    return Outcome(logits, gold, np.array(counted), shortened, unanswered=unanswered)


def tokens_for(
    scorer: ProgramScorer, program: Program, queries: Sequence[Example], held_out: bool = False
) -> float:
    """Roughly what `apply` computes, from a sample."""
    sample, tokens = queries[:: max(len(queries) // 64, 1)], 0
    if isinstance(program, NeighboursProgram):
        tokens = Retrieval.of(scorer, program, sample, held_out).cost()
    elif not isinstance(program, LinearProgram):
        tokens = scorer.cost(rows_of(scorer, program, sample), True)
    elif program.reading:
        request = fitted_request(scorer, program, program.reading, sample)[0]
        tokens = scorer.engine.estimate([request], True)
    return tokens * len(queries) / len(sample)
