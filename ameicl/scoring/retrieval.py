"""Score queries behind their nearest rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import softmax

from ameicl.data.task import Example
from ameicl.engine.base import Request
from ameicl.engine.job import Readings
from ameicl.errors import InputError
from ameicl.programs.context import ContextWindow
from ameicl.programs.neighbours import Nearest, NeighboursProgram
from ameicl.programs.program import Program
from ameicl.scoring.scorer import ProgramScorer, Row


@dataclass(frozen=True, eq=False)
class Retrieval:
    """Some queries with their neighbours."""

    scorer: ProgramScorer
    program: NeighboursProgram
    queries: Sequence[Example]
    nearest: Nearest

    @classmethod
    def of(
        cls,
        scorer: ProgramScorer,
        program: NeighboursProgram,
        queries: Sequence[Example],
        held_out: bool,
    ) -> "Retrieval":
        return cls(scorer, program, queries, program.nearest(queries, held_out))

    @property
    def votes(self) -> bool:
        task = self.program.layout.task
        return bool(task.labels) and not task.multiple_choice

    def choices(self) -> dict[int, list[int]]:
        """The classes to score, for each query that needs a call. Empty means all that it has."""
        if not self.program.vote.model_weight:
            return {}
        if not self.votes:
            return {at: [] for at in range(len(self.queries))}
        classes = self.program.classes
        among = (sorted(set(classes[self.nearest.of(at)])) for at in range(len(self.queries)))
        return {at: some for at, some in enumerate(among) if len(some) > 1}

    def rows(self, places: Sequence[int]) -> list[Row]:
        """Each of these queries behind as many of its neighbours as fit, the nearest last."""
        program, window = self.program, ContextWindow(self.program.layout, self.scorer.engine)
        room = window.room([], 1, program.answer_tokens)

        @cache
        def size(row: int) -> int:
            example = program.rows[row]
            answer = window.answer_tokens(str(example.label))
            return window.body_tokens(example) + answer + window.turn_tokens

        rows: list[Row] = []
        for at in places:
            near, query = self.nearest.of(at), self.queries[at]
            # A long query keeps at least half of the window.
            spare = room - min(window.body_tokens(query), room // 2)
            count = int(np.searchsorted(np.cumsum(list(map(size, near))), spare, "right"))
            shown = [program.rows[row] for row in reversed(near[:count])]
            if near and not shown:  # part of the nearest is better than none
                first = program.rows[near[0]]
                with suppress(InputError):
                    around = size(near[0]) - window.body_tokens(first)
                    shown = [window.shortened(first, spare - around)]
            while True:
                try:
                    fitted = window.fit_queries([shown], [query], program.answer_tokens)
                    break
                except InputError:  # such as for options, which cannot be shortened
                    if not shown:
                        raise
                    shown = shown[1:]
            rows.append(
                (Program(program.layout, shown, program.answer_tokens, program.rule), fitted)
            )
        return rows

    def calls(self) -> tuple[dict[int, list[int]], list[Row]]:
        choices = self.choices()
        return choices, self.rows(list(choices))

    def cost(self) -> int:
        choices, rows = self.calls()
        if rows and self.votes:
            return self.scorer.engine.estimate(_requests(choices, rows), True)
        return self.scorer.cost(rows, True) if rows else 0

    def logits(self) -> tuple[np.ndarray, int]:
        """With how many queries were shortened."""
        program, (choices, rows) = self.program, self.calls()
        shortened = sum(
            r[1][0] is not self.queries[at] for at, r in zip(choices, rows, strict=True)
        )
        if rows and not self.votes:
            return self.scorer.score(rows)[0], shortened
        shares = program.shares(self.nearest)
        found = self.scorer.read_each(_requests(choices, rows), "among", _pack, normalize=False)
        for (at, among), data in zip(choices.items(), found, strict=True):
            scores = program.vote.model_weight * np.frombuffer(data, "<f4")
            shares[at, among] = softmax(np.log(shares[at, among]) + scores)
        return program.logits(shares), shortened


def _requests(choices: dict[int, list[int]], rows: Sequence[Row]) -> list[Request]:
    return [
        replace(
            prompt.layout.request(prompt.demonstrations, query),
            labels=[tuple(prompt.layout.answers[label] for label in among)],
        )
        for among, (prompt, query) in zip(choices.values(), rows, strict=True)
    ]


def _pack(readings: Readings) -> list[bytes]:
    return [row[np.isfinite(row)].astype("<f4").tobytes() for row in readings.logprobs]
