"""What every endpoint needs: the engine, its queue, the limits and the metrics."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from pydantic import BaseModel, ConfigDict, Field

from ameicl.engine.base import Engine
from ameicl.engine.job import Ids, Job, Readings, pack
from ameicl.engine.prefix_map import PrefixMap
from ameicl.errors import InputError
from ameicl.server.batcher import Batcher
from ameicl.server.limits import Limits, Refused

T = TypeVar("T")
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_SMALL_BODY = 1 << 14  # bytes; preparing such a request takes less than a change of thread
_ECHO_CACHE_TOKENS = 1 << 20


class Body(BaseModel):
    """A field that the server would have to ignore is an error."""

    model_config = ConfigDict(extra="forbid", strict=True)
    model: str | None = None


class Metrics:
    def __init__(self) -> None:
        self.registry = r = CollectorRegistry()
        ProcessCollector(registry=r)
        self.requests = Counter(
            "ameicl_requests", "Requests answered", ["path", "status"], registry=r
        )
        self.seconds = Histogram("ameicl_request_seconds", "Time to answer", ["path"], registry=r)
        self.queued = Gauge("ameicl_queued_requests", "Accepted and not yet answered", registry=r)
        self.batches = Counter("ameicl_batches", "Jobs given to the engine", registry=r)
        self.tokens = Counter("ameicl_tokens", "Prompt tokens", ["source"], registry=r)

    def count_batch(self, readings: Readings) -> None:
        self.batches.inc()
        self.tokens.labels("computed").inc(readings.computed_tokens)
        self.tokens.labels("cached").inc(readings.cached_tokens)


class Service:
    def __init__(self, engine: Engine, limits: Limits) -> None:
        self.engine = engine
        self.encoder = engine.encoder
        self.limits = limits
        self.metrics = Metrics()
        self.batcher = Batcher(engine, self.metrics.count_batch)
        self.echoes: PrefixMap[Any] = PrefixMap(_ECHO_CACHE_TOKENS)

    async def prepare(self, request: Request, work: Callable[[], T]) -> T:
        """Tokenise a large request in a thread, so that the server keeps answering."""
        small = len(await request.body()) < _SMALL_BODY
        return work() if small else await asyncio.to_thread(work)

    def admit(self, tokens: int, scores: int) -> None:
        """Call before building a job of this size."""
        for count, limit, what in (
            (scores, self.limits.request_scores, "scores"),
            (tokens, self.limits.request_tokens, "tokens"),
        ):
            if count > limit:
                raise Refused(
                    413, f"the request comes to {count:,} {what}, and the limit is {limit:,}"
                )

    def ids(self, tokens: Sequence[int]) -> Ids:
        if tokens and max(tokens) >= self.engine.info.vocab:
            raise InputError(
                f"token id {max(tokens)} is beyond the vocabulary of {self.engine.info.vocab}"
            )
        return pack(tokens)

    def check_texts(self, texts: Iterable[str]) -> None:
        """Refuse, without tokenising it, a text that cannot fit whatever its tokens are."""
        longest = max(map(len, texts), default=0)
        if longest > self.engine.info.context * self.encoder.longest_token:
            raise InputError(
                f"a text of {longest:,} characters cannot fit the context window of "
                f"{self.engine.info.context} tokens"
            )

    async def run(self, job: Job) -> Readings:
        if len(job) < 1024:
            self.engine.check(job)
        else:
            await asyncio.to_thread(self.engine.check, job)
        return await self.batcher.run(job)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
