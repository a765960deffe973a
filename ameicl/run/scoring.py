"""Scores prompts of examples on an engine, in batches, through the store."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ameicl.data.prompter import Prompter
from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.engine.encoding import unmark
from ameicl.engine.job import Job, Readings
from ameicl.errors import EngineError, InputError
from ameicl.run.answers import Metric, generate, generation_cost
from ameicl.run.store import Scored, Store

Row = tuple[Sequence[Example], Sequence[Example]]  # demonstrations, and the queries under them
_CHARACTERS_PER_TOKEN = 4  # only sizes batches


@dataclass
class Usage:
    """What the scores cost when they were computed, which may have been in an earlier process."""

    tokens: float = 0
    cached_tokens: float = 0
    calls: int = 0
    seconds: float = 0


class Scoring:
    def __init__(
        self,
        engine: Engine,
        prompter: Prompter,
        store: Store,
        metric: Metric | None = None,
        answer_tokens: int = 0,
    ) -> None:
        """With a `metric`, answers of up to `answer_tokens` are generated and judged."""
        self.engine = engine
        self.prompter = prompter
        self.store = store
        self.metric = metric
        self.answer_tokens = answer_tokens
        self.usage = Usage()
        self.busy_seconds = 0.0  # spent on the engine by this object
        self.surplus_tokens = 0  # computed by this object beyond the necessary ones, as vLLM does
        self.on_batch: Callable[[int, bool], None] = lambda tokens, stored: None
        self._charged: set[bytes] = set()

    def reset_usage(self) -> Usage:
        """Return the usage so far, and start charging for every score anew."""
        usage, self.usage, self._charged = self.usage, Usage(), set()
        return usage

    def job(self, rows: Sequence[Row], robust: bool = False, normalize: bool = False) -> Job:
        prompter = self.prompter
        contexts, labels = [], []
        for demonstrations, queries in rows:
            choices = [prompter.labels or (prompter.answer(q.label or "?"),) for q in queries]
            texts = map(prompter.query, queries)
            ids, sets = prompter.encoder.calls(prompter.prefix(demonstrations), texts, choices)
            contexts += ids
            labels += sets
        asked = (query for _, queries in rows for query in queries)
        gold = [prompter.task.index[str(query.label)] for query in asked] if robust else None
        return Job(contexts, labels, gold, normalize=normalize or robust or not prompter.labels)

    def _batches(self, rows: Sequence[Row]) -> Iterator[slice]:
        answers = sum(map(len, self.prompter.labels)) if len(self.prompter.labels) > 4 else 0
        start = size = 0
        for index, (demonstrations, queries) in enumerate(rows):
            size += sum(len(e.content) + 16 for e in (*demonstrations, *queries))
            size += answers * len(queries)
            if size >= self.engine.batch_tokens * _CHARACTERS_PER_TOKEN or index == len(rows) - 1:
                yield slice(start, index + 1)
                start, size = index + 1, 0

    def cost(self, rows: Sequence[Row], measure: Callable[[Job], int]) -> int:
        """Tokens that scoring `rows` computes at most, if a job computes `measure(job)`."""
        jobs = (self.job(rows[batch]) for batch in self._batches(rows))
        if self.metric:
            return sum(generation_cost(measure, job.contexts, self.answer_tokens) for job in jobs)
        return sum(map(measure, jobs))

    def _key(self, row: Row, robust: bool, normalize: bool) -> bytes:
        prompter = self.prompter
        texts = [str((robust, normalize)), *prompter.labels, prompter.prefix(row[0])]
        texts += [text for query in row[1] for text in (prompter.query(query), str(query.label))]
        return hashlib.sha256(unmark("\x1f".join(texts)).encode()).digest()[:16]

    def score(
        self,
        rows: Sequence[Row],
        robust: bool = False,
        engine: Callable[[], Engine] | None = None,
        normalize: bool = False,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Logits [rows, queries, classes], and directions if `robust`. Every row needs the same
        number of queries. `engine` supplies another engine, and is called only if one is needed.
        `normalize` asks for log-probabilities."""
        found: list[Scored] = []
        for batch in self._batches(rows):
            keys = [self._key(row, robust, normalize) for row in rows[batch]]
            known = {key: scored for key in keys if (scored := self.store.get(key))}
            missing = {k: row for k, row in zip(keys, rows[batch], strict=True) if k not in known}
            if missing:
                scored_now = self._run(
                    engine() if engine else self.engine, list(missing.values()), robust, normalize
                )
                self.store.put(list(missing), scored_now)
                known |= dict(zip(missing, scored_now, strict=True))
            tokens = sum(self._charge(key, known[key], len(rows[0][1])) for key in keys)
            self.on_batch(round(tokens), not missing)
            found += [known[key] for key in keys]
        shape = (len(rows), 1 + robust, len(rows[0][1]), -1)
        stacked = np.array([scored.logits for scored in found], float).reshape(shape)
        return stacked[:, 0], stacked[:, 1] if robust else None

    def derive(self, job: Job, calls: int, reduce: Callable[[Readings], np.ndarray]) -> np.ndarray:
        """Run any job, and store `calls` rows of numbers that are derived from its readings."""
        digest = hashlib.sha256(repr((calls, job.gold, job.normalize, job.hidden)).encode())
        for context, labels in zip(job.contexts, job.labels, strict=True):
            digest.update(b"\xff\xff\xff\xff".join([context, *labels.tokens, b""]))
        key = digest.digest()[:16]
        if (scored := self.store.get(key)) is None:
            start = time.perf_counter()
            readings = self.engine.run(job)
            flat = reduce(readings).astype(np.float32).ravel()
            scored = Scored(
                flat, readings.computed_tokens, readings.cached_tokens, self._busy(start)
            )
            self.store.put([key], [scored])
        self._charge(key, scored, calls)
        return scored.logits.astype(float).reshape(calls, -1)

    def _charge(self, key: bytes, scored: Scored, calls: int) -> float:
        if key in self._charged:
            return 0
        self._charged.add(key)
        self.usage.tokens += scored.tokens
        self.usage.cached_tokens += scored.cached
        self.usage.seconds += scored.seconds
        self.usage.calls += calls
        return scored.tokens

    def _busy(self, start: float) -> float:
        seconds = time.perf_counter() - start
        self.busy_seconds += seconds
        return seconds

    def _run(self, engine: Engine, rows: list[Row], robust: bool, normalize: bool) -> list[Scored]:
        start = time.perf_counter()
        job = self.job(rows, robust, normalize)
        asked = [query for _, queries in rows for query in queries]
        if self.metric:
            texts, tokens = self.write(job)
            judged = [self.metric(t, str(q.label)) for t, q in zip(texts, asked, strict=True)]
            parts, cached = [np.array(judged, float)[:, None]], 0
            if not np.isfinite(judged).all():
                raise InputError("the metric must return a finite number")
        else:
            readings = engine.run(job)
            tokens, cached = readings.computed_tokens, readings.cached_tokens
            self.surplus_tokens += tokens - job.necessary_tokens()
            if not np.isfinite(readings.logprobs).all():
                raise EngineError(f"{engine.info.model} gave an infinite score; try float32")
            parts = [_without_absent_options(readings.logprobs, asked)]
            parts += [readings.arrays["direction"]] if robust else []
        flat = np.hstack([part.reshape(len(rows), -1) for part in parts]).astype(np.float32)
        shares = np.array([tokens, cached, self._busy(start)]) / len(rows)
        return [Scored(logits, *shares.tolist()) for logits in flat]

    def write(self, job: Job) -> tuple[list[str], int]:
        """Generated answers, and the tokens that they took."""
        stop = None if self.prompter.chat else "\n"
        return generate(self.engine, job.contexts, self.answer_tokens, stop)


def _without_absent_options(logits: np.ndarray, queries: Sequence[Example]) -> np.ndarray:
    """A letter that a row has no option for can never win."""
    options = np.array([query.options or logits.shape[1] for query in queries])
    absent = np.arange(logits.shape[1]) >= options[:, None]
    return np.where(absent, logits.min(axis=1, keepdims=True) - 5, logits)
