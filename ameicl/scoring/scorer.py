"""Scores programs on an engine, in batches, through the store."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from ameicl.data.task import Example
from ameicl.engine.base import Engine, Request
from ameicl.engine.encoding import unmark
from ameicl.engine.job import Readings
from ameicl.errors import EngineError, InputError
from ameicl.programs.program import Program
from ameicl.scoring.metrics import Metric, load_metric
from ameicl.scoring.store import Scored, Store

Row = tuple[Program, Sequence[Example]]  # a program with fixed demonstrations, and its queries
Computed = tuple[list[bytes], int, int]  # each row's data, then computed and cached tokens
T = TypeVar("T")
_CHARACTERS_PER_TOKEN = 4  # only sizes batches


@dataclass
class Usage:
    """What the scores cost when they were computed, which may have been in an earlier process."""

    tokens: float = 0
    cached_tokens: float = 0
    calls: int = 0
    seconds: float = 0


class ProgramScorer:
    """With a `metric` that generates, a free-text call's score is the metric of its answer."""

    def __init__(self, engine: Engine, store: Store, metric: str | Metric | None = None) -> None:
        self.engine = engine
        self.store = store
        self.usage = Usage()
        self.busy_seconds = 0.0  # spent on the engine by this object
        self.on_batch: Callable[[int, bool], None] = lambda tokens, stored: None
        # A function's verdicts on (generated, reference). They are never stored as scores, since
        # nothing tells one function from another.
        self.verdicts: dict[tuple[str, str], float] = {}
        self._metric, self._is_function = load_metric(metric), callable(metric)
        self._charged: set[bytes] = set()

    def reset_usage(self) -> Usage:
        """Return the usage so far, and start charging for every score anew."""
        usage, self.usage, self._charged = self.usage, Usage(), set()
        return usage

    def cost(self, rows: Sequence[Row], necessary: bool, engine: Engine | None = None) -> int:
        """Tokens that `score` computes at most; see `Engine.estimate`."""
        estimate, steps = (engine or self.engine).estimate, rows[0][0].answer_tokens
        return sum(
            estimate(_requests(batch), necessary, steps if self._metric else 0)
            for batch in self._batches(rows)
        )

    def score(
        self,
        rows: Sequence[Row],
        robust: bool = False,
        normalize: bool = False,
        engine: Callable[[], Engine] | None = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Logits [calls, classes], and directions if `robust`. `normalize` asks for
        log-probabilities. `engine` supplies another engine, if a score is not in the store."""
        if self._is_function:
            return self._judged(rows, self.generate(rows)), None

        def compute(batch: list[Row]) -> Computed:
            if self._metric:
                written = self.engine.generate(_requests(batch), batch[0][0].answer_tokens)
                judged = self._judged(batch, written.texts)
                return _by_row(batch, [judged]), written.computed_tokens, 0
            return _read(engine() if engine else self.engine, batch, robust, normalize)

        found = self._through_store(rows, str((robust, normalize)), compute)
        parts = [
            np.frombuffer(data, "<f4").reshape(1 + robust, len(queries), -1)
            for data, (_, queries) in zip(found, rows, strict=True)
        ]
        stacked = np.concatenate(parts, axis=1, dtype=float)
        return stacked[0], stacked[1] if robust else None

    def generate(self, rows: Sequence[Row]) -> list[str]:
        """Each call's greedy answer."""
        steps = rows[0][0].answer_tokens

        def compute(batch: list[Row]) -> Computed:
            written = self.engine.generate(_requests(batch), steps)
            texts = iter(written.texts)
            data = [json.dumps([next(texts) for _ in queries]).encode() for _, queries in batch]
            return data, written.computed_tokens, 0

        found = self._through_store(rows, f"generate {steps}", compute)
        return [text for data in found for text in json.loads(data)]

    def read_each(
        self,
        requests: Sequence[Request],
        kind: str,
        pack: Callable[[Readings], list[bytes]],
        keep: bool = True,
        **wanted: Any,
    ) -> list[bytes]:
        """Each call's readings as `pack` gives them, stored under a key of that call's own."""

        def calls() -> Iterator[tuple[tuple[Request, int, bytes], int]]:
            for request in requests:
                spelled = self.engine.spell(request)
                for at, (query, labels) in enumerate(
                    zip(spelled.queries, spelled.labels, strict=True)
                ):
                    key = _hash([kind, str(spelled.prefix), query, *labels])
                    size = len(query) + sum(map(len, labels)) * (len(labels) > 4)
                    yield (request, at, key), size + len(str(spelled.prefix)) * (at == 0)

        def stored(batch: list[tuple[Request, int, bytes]]) -> list[bytes]:
            def compute(places: list[int]) -> Computed:
                groups = groupby((batch[i] for i in places), key=lambda call: call[0])
                parts = [_part(request, [at for _, at, _ in some]) for request, some in groups]
                readings = self.engine.read(parts, **wanted)
                counts = [len(labels) for part in parts for labels in part.labels]
                _check_finite(self.engine, readings.logprobs, sum(counts))
                return pack(readings), readings.computed_tokens, readings.cached_tokens

            return self.stored([key for *_, key in batch], [1] * len(batch), compute, keep)

        return [data for batch in self._filled(calls()) for data in stored(batch)]

    def stored(
        self,
        keys: Sequence[bytes],
        calls: Sequence[int],
        compute: Callable[[list[int]], Computed],
        keep: bool = True,
    ) -> list[bytes]:
        """The data under each key. `compute` is given the places of those that the store lacks.
        Without `keep`, the store is only read."""
        known = {key: scored for key in keys if (scored := self.store.get(key))}
        if missing := {key: place for place, key in enumerate(keys) if key not in known}:
            start = time.perf_counter()
            data, tokens, cached = compute(list(missing.values()))
            self.busy_seconds += (seconds := time.perf_counter() - start)
            shares = [total / len(missing) for total in (tokens, cached, seconds)]
            new = {key: Scored(each, *shares) for key, each in zip(missing, data, strict=True)}
            if keep:
                self.store.put(new)
            known |= new
        before = self.usage.tokens
        for key, count in zip(keys, calls, strict=True):
            if key not in self._charged:
                self._charged.add(key)
                self.usage.tokens += known[key].tokens
                self.usage.cached_tokens += known[key].cached
                self.usage.seconds += known[key].seconds
                self.usage.calls += count
        self.on_batch(round(self.usage.tokens - before), not missing)
        return [known[key].data for key in keys]

    def _through_store(
        self, rows: Sequence[Row], kind: str, compute: Callable[[list[Row]], Computed]
    ) -> list[bytes]:
        def stored(batch: Sequence[Row]) -> list[bytes]:
            keys, calls = [self.key(row, kind) for row in batch], [len(row[1]) for row in batch]
            return self.stored(keys, calls, lambda places: compute([batch[i] for i in places]))

        return [data for batch in self._batches(rows) for data in stored(batch)]

    def _batches(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        labels = rows[0][0].layout.answers
        answers = sum(map(len, labels)) if len(labels) > 4 else 0

        def size(program: Program, queries: Sequence[Example]) -> int:
            texts = sum(len(e.content) + 16 for e in (*program.demonstrations, *queries))
            return texts + answers * len(queries)

        return self._filled((row, size(*row)) for row in rows)

    def _filled(self, sized: Iterator[tuple[T, int]]) -> Iterator[list[T]]:
        """Batches that keep the engine busy, of items that come with their sizes in characters."""
        batch, total = [], 0
        for item, size in sized:
            batch.append(item)
            if (total := total + size) >= self.engine.batch_tokens * _CHARACTERS_PER_TOKEN:
                yield batch
                batch, total = [], 0
        if batch:
            yield batch

    def key(self, row: Row, kind: str) -> bytes:
        """A hash of all that the model reads. Stored runs depend on its exact form."""
        (program, queries), request = row, self.engine.spell(_requests([row])[0])
        texts = [kind, *(request.labels[0] if program.layout.answers else ()), str(request.prefix)]
        for text, query in zip(request.queries, queries, strict=True):
            texts += [text, str(query.label)]
        return _hash(texts)

    def _judged(self, rows: Sequence[Row], texts: Sequence[str]) -> np.ndarray:
        assert self._metric is not None
        references = (str(query.label) for _, queries in rows for query in queries)
        pairs = list(zip(texts, references, strict=True))
        self.verdicts |= {p: float(self._metric(*p)) for p in pairs if p not in self.verdicts}
        scores = np.array([self.verdicts[pair] for pair in pairs], np.float32)
        if not np.isfinite(scores).all():
            raise InputError("the metric must return a finite number")
        return scores[:, None].astype(float)


def possible(logits: np.ndarray, queries: Sequence[Example], gap: float = 30) -> np.ndarray:
    """Logits in which a letter that a row has no option for is `gap` behind all others."""
    options = np.array([query.options or logits.shape[1] for query in queries])
    absent = np.arange(logits.shape[1]) >= options[:, None]
    return np.where(absent, logits.min(axis=1, keepdims=True) - gap, logits)


def _hash(texts: Sequence[str]) -> bytes:
    return hashlib.sha256(unmark("\x1f".join(texts)).encode()).digest()[:16]


def _part(request: Request, calls: list[int]) -> Request:
    queries, labels = [request.queries[i] for i in calls], [request.labels[i] for i in calls]
    return replace(request, queries=queries, labels=labels)


def _check_finite(engine: Engine, logits: np.ndarray, scores: int) -> None:
    if np.isfinite(logits).sum() < scores:
        raise EngineError(f"{engine.info.model} gave an infinite score; try float32")


def _requests(rows: Sequence[Row], robust: bool = False) -> list[Request]:
    return [p.layout.request(p.demonstrations, queries, robust) for p, queries in rows]


def _read(engine: Engine, rows: list[Row], robust: bool, normalize: bool) -> Computed:
    normalize = normalize or robust or not rows[0][0].layout.answers
    readings = engine.read(_requests(rows, robust), normalize=normalize)
    logits = readings.logprobs
    _check_finite(engine, logits, logits.size)
    parts = [possible(logits, [query for _, queries in rows for query in queries], gap=5)]
    parts += [readings.arrays["direction"]] if robust else []
    return _by_row(rows, parts), readings.computed_tokens, readings.cached_tokens


def _by_row(rows: Sequence[Row], parts: list[np.ndarray]) -> list[bytes]:
    """Cut arrays [calls, width] into each row's numbers, [parts, its calls, width]."""
    ends = np.cumsum([len(queries) for _, queries in rows])[:-1]
    return [each.tobytes() for each in np.split(np.array(parts, "<f4"), ends, axis=1)]
