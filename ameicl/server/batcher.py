"""Shares one engine between concurrent requests.

Requests take turns. Each turn takes an equal share of a batch from every waiting request, so a
large one cannot hold up a small one, and one that is abandoned costs nothing after its turn.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from ameicl.engine.job import WIDTH, Job, Readings, length, shared_lengths
from ameicl.engine.tokens import TokenEngine
from ameicl.errors import AmeiclError, EngineError

log = logging.getLogger("ameicl")

_LEAST_SHARE = 128  # tokens
_LEAST_KEPT = 16  # tokens in a prefix worth caching


@dataclass(eq=False)
class _Request:
    job: Job
    order: list[int]  # its calls, sorted so that shared prefixes are neighbours
    shared: list[int]  # with the call before
    spent: np.ndarray  # tokens up to and including each call
    answer: "asyncio.Future[Readings]"
    taken: int = 0
    parts: list[tuple[Sequence[int], Readings]] = field(default_factory=list)

    @property
    def kind(self) -> tuple[object, ...]:
        job = self.job
        states = job.hidden, job.layers, job.pooled_from is None
        return job.gold is None, job.normalize, job.top, *states

    def take(self, tokens: int, engine: TokenEngine) -> tuple[list[int], Job, int]:
        """The next calls, worth about `tokens`, and what they are worth."""
        start, first = self.taken, self.job.contexts[self.order[0]]
        before = self.spent[start - 1] if start else engine.cached_length(first)
        self.taken = max(start + 1, int(np.searchsorted(self.spent, before + tokens, "right")))
        calls = self.order[start : self.taken]
        part = self.job.take(calls)
        keep = [
            ids
            for ids in self.job.keep
            if part.contexts[0] <= ids + b"\xff" and ids <= part.contexts[-1]
        ]
        if self.taken < len(self.order):  # the next turn starts where this one ends
            keep.append(part.contexts[-1][: self.shared[self.taken] * WIDTH])
        keep = [ids for ids in keep if length(ids) >= _LEAST_KEPT]
        return calls, replace(part, keep=keep), int(self.spent[self.taken - 1] - before)


def _plan(job: Job) -> tuple[list[int], list[int], np.ndarray]:
    order = sorted(range(len(job)), key=job.contexts.__getitem__)
    shared = shared_lengths([job.contexts[call] for call in order])
    tokens = (
        length(job.contexts[call]) - n + sum(map(length, job.labels[call].paths)) + 1
        for call, n in zip(order, shared, strict=True)
    )
    return order, shared, np.fromiter(accumulate(tokens), int, len(order))


def _joined(jobs: Sequence[Job]) -> Job:
    return replace(
        jobs[0],
        contexts=[context for job in jobs for context in job.contexts],
        labels=[labels for job in jobs for labels in job.labels],
        gold=None if jobs[0].gold is None else [gold for job in jobs for gold in job.gold or ()],
        keep=[ids for job in jobs for ids in job.keep],
        pooled_from=[first for job in jobs for first in job.pooled_from or ()] or None,
    )


class Batcher:
    def __init__(self, engine: TokenEngine, on_batch: Callable[[Readings], None]) -> None:
        self._engine = engine
        self._on_batch = on_batch
        self._batch_tokens = engine.batch_tokens // 8
        self._thread = ThreadPoolExecutor(1, "engine")
        self._waiting: deque[_Request] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def run(self, job: Job) -> Readings:
        """Score a job that has passed the engine's check. Cancelling drops its remaining calls."""
        if not len(job):
            return self._engine.run(job)
        plan = _plan(job) if len(job) < 256 else await asyncio.to_thread(_plan, job)
        request = _Request(job, *plan, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await request.answer

    async def cost(self, job: Job) -> int:
        """Tokens that `run` computes at most, if no prefix survives from one turn to the next."""
        order, _, spent = await asyncio.to_thread(_plan, job)
        parts = np.split(
            np.array(order, int), np.flatnonzero(np.diff(spent // self._batch_tokens)) + 1
        )
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, lambda: sum(self._engine.cost(job.take(part)) for part in parts)
        )

    async def _work(self) -> None:
        while turn := self._next_turn():
            jobs = [job for _, _, job in turn]
            results = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._score, jobs
            )
            for (request, calls, _), result in zip(turn, results, strict=True):
                if request.answer.done():
                    continue
                if isinstance(result, Exception):
                    request.answer.set_exception(result)
                    continue
                request.parts.append((calls, result))
                if request.taken == len(request.order):
                    request.answer.set_result(Readings.merge(request.parts))
                else:
                    self._waiting.append(request)

    def _next_turn(self) -> list[tuple[_Request, list[int], Job]]:
        waiting = [request for request in self._waiting if not request.answer.done()]
        self._waiting.clear()
        turn, room = [], self._batch_tokens
        for position, request in enumerate(waiting):
            if room <= 0 or request.kind != waiting[0].kind:
                self._waiting.append(request)
                continue
            share = max(room // (len(waiting) - position), _LEAST_SHARE)
            calls, job, tokens = request.take(share, self._engine)
            turn.append((request, calls, job))
            room -= tokens
        return turn

    def _score(self, jobs: list[Job]) -> list[Readings | Exception]:
        """A batch that fails is split, so that only the request at fault fails."""
        try:
            readings = self._engine.run(_joined(jobs))
        except Exception as error:
            if len(jobs) > 1:
                return self._score(jobs[: len(jobs) // 2]) + self._score(jobs[len(jobs) // 2 :])
            if isinstance(error, AmeiclError):
                return [error]
            log.error("The engine raised %s", type(error).__name__)  # its message may quote text
            return [EngineError(f"the engine failed with {type(error).__name__}")]
        self._on_batch(readings)
        ends = np.cumsum([len(job) for job in jobs])
        own = np.cumsum([job.necessary_tokens() for job in jobs] if len(jobs) > 1 else [1])
        computed = np.diff(readings.computed_tokens * own // own[-1], prepend=0).tolist()
        results: list[Readings | Exception] = []
        for job, end, tokens in zip(jobs, ends, computed, strict=True):
            arrays = {name: array[end - len(job) : end] for name, array in readings.arrays.items()}
            arrays |= {
                name: arrays[name][:, : job.width]
                for name in arrays.keys() & {"logprobs", "direction"}
            }
            results.append(
                Readings(arrays, tokens, max(sum(map(length, job.contexts)) - tokens, 0))
            )
        return results
