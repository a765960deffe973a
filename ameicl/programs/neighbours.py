"""Each query's nearest rows as its demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy.sparse import issparse

from ameicl.data.task import Example
from ameicl.programs.embedding import Embedder
from ameicl.programs.layout import Layout
from ameicl.programs.program import Generated, Program, Restricted, plain_text
from ameicl.programs.tfidf import Tfidf

MOST_NEIGHBOURS = 8
_SIMILARITIES_AT_ONCE = 1 << 25
_TUNING_ROWS = 500
_TEMPERATURES = (0.02, 0.035, 0.05, 0.1, 0.2, 0.5)
_SMOOTHINGS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8)
_MODEL_WEIGHTS = (0.2, 2.0)  # beside a vote that is never wrong, and one no better than chance


class Pool(Protocol):
    """What is needed of a fitted pool."""

    @property
    def layout(self) -> Layout: ...
    @property
    def queries(self) -> list[Example]: ...
    @property
    def answer_tokens(self) -> int: ...


@dataclass(frozen=True)
class Vote:
    """How the neighbours' labels and the model's scores become probabilities."""

    temperature: float = 0.05  # a neighbour weighs exp(similarity / temperature)
    smoothing: float = 0.1  # the share that is spread over all labels
    model_weight: float = 1.0  # the power of the model's probabilities; 0 makes no call


@dataclass(frozen=True, eq=False)
class Nearest:
    """For each query, nearest first. A similarity of -inf marks a place that no row fills."""

    rows: np.ndarray  # [queries, shots]
    similarity: np.ndarray

    def of(self, query: int) -> list[int]:
        return self.rows[query, np.isfinite(self.similarity[query])].tolist()


@dataclass(frozen=True, eq=False, kw_only=True)
class NeighboursProgram(Program):
    """Its `demonstrations` are empty, since each query gets its own from `rows`."""

    rows: Sequence[Example]
    space: Embedder | Tfidf
    embeddings: np.ndarray | None  # float16, one for each row; TF-IDF is quick to compute anew
    shots: int = MOST_NEIGHBOURS
    vote: Vote = Vote()

    def shows(self, query: Example) -> bool:
        return plain_text(query) in self._text_ids

    @cached_property
    def _text_ids(self) -> dict[str, int]:
        return {plain_text(row): at for at, row in enumerate(self.rows)}

    @cached_property
    def _row_ids(self) -> np.ndarray:
        return np.array([self._text_ids[plain_text(row)] for row in self.rows])

    @cached_property
    def _index(self) -> Any:
        if self.embeddings is None:
            return self.space.vectors([row.text for row in self.rows]).T.tocsr()  # type: ignore[union-attr]
        return self.embeddings.astype(np.float32).T

    @cached_property
    def classes(self) -> np.ndarray:
        return np.array([self.layout.task.index[str(row.label)] for row in self.rows])

    def nearest(self, queries: Sequence[Example], held_out: bool = False) -> Nearest:
        """By cosine. With `held_out`, no row with a query's own text is its neighbour."""
        vectors, count = self.space.vectors([q.text for q in queries]), len(self.rows)
        shots, step = min(self.shots, count), max(_SIMILARITIES_AT_ONCE // count, 1)
        found = Nearest(np.zeros((len(queries), shots), int), np.zeros((len(queries), shots)))
        for start in range(0, len(queries), step):
            block = vectors[start : start + step] @ self._index
            for at, each in enumerate(block.toarray() if issparse(block) else block, start):
                if held_out and (own := self._text_ids.get(plain_text(queries[at]))) is not None:
                    each[self._row_ids == own] = -np.inf
                best = np.flatnonzero(each >= np.partition(each, -shots)[-shots])
                best = best[np.argsort(-each[best], kind="stable")[:shots]]
                found.rows[at], found.similarity[at] = best, each[best]
        return found

    def shares(self, nearest: Nearest) -> np.ndarray:
        """The neighbours' vote [queries, classes], which is 0 for a label that none has."""
        behind = nearest.similarity - nearest.similarity[:, :1].clip(min=-1)
        weights = np.exp(behind / self.vote.temperature)
        shares = np.zeros((len(weights), len(self.layout.task.labels)))
        np.add.at(shares, (np.arange(len(weights))[:, None], self.classes[nearest.rows]), weights)
        return shares / shares.sum(axis=1, keepdims=True).clip(min=1e-12)

    def logits(self, shares: np.ndarray) -> np.ndarray:
        return np.log((1 - self.vote.smoothing) * shares + self.vote.smoothing / shares.shape[1])


def neighbours_program(pool: Pool, embedder: Embedder, excluded: np.ndarray) -> Program:
    """Over the pool's queries, less those `excluded`. A class that would lose all keeps all."""
    task = pool.layout.task
    left = {row.label for row, out in zip(pool.queries, excluded, strict=True) if not out}
    rows = [
        row
        for row, out in zip(pool.queries, excluded, strict=True)
        if not out or not left or (task.labels and row.label not in left)
    ]
    rows = list({(plain_text(row), row.label): row for row in rows}.values())
    texts = [row.text for row in rows]
    program = NeighboursProgram(
        pool.layout,
        [],
        pool.answer_tokens,
        Restricted() if task.labels else Generated(),
        rows=rows,
        space=Tfidf.fit(texts) if embedder.is_tfidf else embedder,
        embeddings=None if embedder.is_tfidf else embedder.vectors(texts).astype(np.float16),
    )
    if not task.labels or task.multiple_choice:  # other rows' answers are no vote on this one's
        return program
    # Excluded rows are asked too: without the hard ones, the vote would seem surer than it is.
    asked = pool.queries[:: -(-len(pool.queries) // _TUNING_ROWS)]
    return replace(program, vote=_best_vote(program, asked))


def _best_vote(program: NeighboursProgram, asked: Sequence[Example]) -> Vote:
    """By leave-one-out log loss. The more often that vote is wrong, the more the model counts."""
    nearest, losses = program.nearest(asked, held_out=True), {}
    own = np.arange(len(asked)), [program.layout.task.index[str(row.label)] for row in asked]
    for temperature in _TEMPERATURES:
        shares = replace(program, vote=Vote(temperature)).shares(nearest)
        for vote in (Vote(temperature, smoothing) for smoothing in _SMOOTHINGS):
            losses[vote] = -replace(program, vote=vote).logits(shares)[own].sum()
    best = min(losses, key=losses.__getitem__)
    shares = replace(program, vote=best).shares(nearest)
    wrong, by_chance = (shares.argmax(axis=1) != own[1]).mean(), 1 - 1 / shares.shape[1]
    weight = np.clip(_MODEL_WEIGHTS[1] * wrong / by_chance, *_MODEL_WEIGHTS)
    return replace(best, model_weight=round(float(weight), 2))


def vote_only(program: Program) -> Program:
    """For a task with classes: the same neighbours' own vote, with no call to the model."""
    assert isinstance(program, NeighboursProgram)
    return replace(program, vote=replace(program.vote, model_weight=0.0))
