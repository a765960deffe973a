"""Free generation on a task with classes, where the model may answer with no label at all."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ameicl.data.task import Example
from ameicl.engine.tokens import TokenEngine
from ameicl.programs.program import Program, Restricted
from ameicl.scoring.apply import Outcome, apply, rows_of
from ameicl.scoring.scorer import Computed, ProgramScorer, Row

_SPARE_TOKENS = 4  # past the longest label: for white space, and for the answer's end


def most_tokens(program: Program) -> int:
    """How long a generated answer may be."""
    return program.answer_tokens + (_SPARE_TOKENS if program.layout.answers else 0)


def apply_generated(
    scorer: ProgramScorer, program: Program, queries: Sequence[Example]
) -> tuple[Outcome, np.ndarray]:
    """The outcome of greedy generation, and which answers are no label. Logits are 0 for the
    answer and -inf elsewhere, so one that is no label names no class.

    The restricted answers serve as drafts. They cost nothing if `apply` has scored these queries.
    """
    restricted = apply(scorer, replace(program, rule=Restricted()), queries)
    guesses = iter(restricted.logits.argmax(axis=1).tolist())
    texts = [
        text
        for row in rows_of(scorer, program, queries)
        for text in _written(scorer, row, [next(guesses) for _ in row[1]])
    ]
    places = {word: place for place, word in enumerate(program.layout.label_of)}
    answers = np.array([places.get(text, len(places)) for text in texts])
    invalid = answers >= [query.options or len(places) for query in queries]
    named = (answers[:, None] == range(len(places))) & ~invalid[:, None]
    return replace(restricted, logits=np.where(named, 0.0, -np.inf)), invalid


def _written(scorer: ProgramScorer, row: Row, guesses: list[int]) -> list[str]:
    """Each query's answer; one that is no label may be cut short."""
    (program, queries), engine, steps = row, scorer.engine, most_tokens(row[0])
    if not isinstance(engine, TokenEngine):
        return scorer.generate([(replace(program, answer_tokens=steps), queries)])

    def compute(_: list[int]) -> Computed:
        request = program.layout.request(program.demonstrations, queries)
        written = engine.generate([request], steps, guesses)
        return [json.dumps(written.texts).encode()], written.computed_tokens, 0

    [data] = scorer.stored([scorer.key(row, f"label {steps}")], [len(queries)], compute)
    return list(json.loads(data))
