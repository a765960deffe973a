"""POST /classify: a run's best mode, on the server's own engine and through its queue."""

import asyncio
import copy
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from ameicl.engine.job import Job, Readings, length
from ameicl.errors import InputError
from ameicl.run.predict import predict
from ameicl.run.result import Run
from ameicl.server.bodies import Body, BodyRoute, Many
from ameicl.server.service import Served, Service

router = APIRouter(tags=["ameicl"], route_class=BodyRoute)
_MOST_ROWS = 10_000
# These threads wait for the event loop, so they must not be the ones that it lends out itself.
_THREADS = ThreadPoolExecutor(32, "classify")


class ClassifyRequest(Body):
    texts: Many[str] | None = Field(None, min_length=1, max_length=_MOST_ROWS)
    rows: Many[dict[str, str | Many[str]]] | None = Field(
        None, min_length=1, max_length=_MOST_ROWS, description="Rows with the pool's columns"
    )
    mode: str = "best"


class Answer(BaseModel):
    label: str | None = Field(description="Null for an empty text")
    probabilities: dict[str, float | None]


class ClassifyResponse(BaseModel):
    mode: str
    predictions: list[Answer]
    shortened: int = Field(description="Texts whose middle was cut to fit the context window")


class _Queue:
    """Hands one request's jobs from its thread to the batcher, until the client leaves."""

    def __init__(self, service: Service) -> None:
        self._service, self._loop = service, asyncio.get_running_loop()
        self._waiting: Future[Readings] = Future()
        self._tokens = 0
        self._left = False

    def run(self, job: Job) -> Readings:
        if self._left:
            raise CancelledError
        self._tokens += sum(map(length, job.contexts))
        self._service.admit(self._tokens, 0)
        self._waiting = asyncio.run_coroutine_threadsafe(self._service.run(job), self._loop)
        return self._waiting.result()

    def abandon(self) -> None:
        self._left = True
        self._waiting.cancel()


def sample_row(run: Run) -> dict[str, Any]:
    """A row that the run can label, to try it with before serving."""
    template = run.program.layout.template
    columns = [run.task.text_column if name == "text" else name for name in template.fields]
    options = {"options": ["one", "two"]} if run.task.multiple_choice else {}
    return dict.fromkeys(map(str, columns), "A few words.") | options


@router.post("/classify")
async def classify(body: ClassifyRequest, request: Request, service: Served) -> ClassifyResponse:
    """Label `texts`, or `rows` if the input has several columns, as `ameicl predict` does."""
    run: Run = request.app.state.run
    if (body.texts is None) == (body.rows is None):
        raise InputError("send either texts or rows")
    rows = body.rows or [{run.task.text_column or "text": text} for text in body.texts or ()]
    service.admit(0, len(rows) * len(run.task.labels))
    service.check_texts(cell for row in rows for cell in row.values() if isinstance(cell, str))
    queue, engine = _Queue(service), copy.copy(service.engine)
    engine._run = queue.run  # type: ignore[method-assign]
    work = partial(predict, run, rows, engine, progress=False, mode=body.mode)
    try:
        found = await asyncio.wrap_future(_THREADS.submit(work))
    finally:
        queue.abandon()
    answers = (list(record.values())[-1 - len(run.task.labels) :] for record in found.records)
    predictions = [
        Answer(label=label, probabilities=dict(zip(run.task.labels, shares, strict=True)))
        for label, *shares in answers
    ]
    return ClassifyResponse(mode=found.mode, predictions=predictions, shortened=found.shortened)
