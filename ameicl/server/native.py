"""ameicl's own endpoints: prefixes x queries x labels as text, and jobs as token ids."""

import asyncio
from dataclasses import asdict, replace
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from ameicl.engine.base import Turn
from ameicl.engine.job import WIDTH, Job, Labels, length
from ameicl.errors import InputError
from ameicl.server.bodies import Body, BodyRoute, Many, Part, TokenId
from ameicl.server.service import Served, Service

router = APIRouter(tags=["ameicl"], route_class=BodyRoute)
Index = Annotated[int, Field(ge=0)]
_MOST_LABELS = 4096
_QUICK_SCORES = 4096


class Message(Part):
    role: str
    content: str


class ScoreRequest(Body):
    prefixes: Many[str | Many[Message]] = Field(description="Texts, or lists of chat messages")
    queries: Many[str]
    labels: Many[str] = Field(min_length=1, max_length=_MOST_LABELS)
    gold: Many[Index] | None = Field(
        None, description="Each query's right label: asks for `direction`"
    )


class ScoreResponse(BaseModel):
    logprobs: list[list[list[float | None]]] = Field(
        description="[prefixes, queries, labels], natural log; null for minus infinity"
    )
    direction: list[list[list[float | None]]] | None = Field(
        description="Robust logits are logprobs + eps * direction"
    )
    computed_tokens: int
    cached_tokens: int


@router.post("/score", response_model=ScoreResponse)
async def score(body: ScoreRequest, request: Request, service: Served) -> JSONResponse:
    """The log-probability of each label after each prefix + query, tokenised as one string."""
    shape = (len(body.prefixes), len(body.queries), len(body.labels))
    service.admit(0, max(shape[0], 1) * max(shape[1], 1) * shape[2])

    def build() -> list[Job]:
        encoder, engine = service.encoder, service.engine
        turns = [
            p if isinstance(p, str) else tuple(Turn(**vars(m)) for m in p) for p in body.prefixes
        ]
        groups = ([engine.frame(prefix).before for prefix in turns], body.queries, body.labels)
        service.check_texts(text for texts in groups for text in texts)
        prefixes, queries, labels = ([encoder.encode(text) for text in texts] for texts in groups)
        contexts = sum(map(length, prefixes)) * shape[1] + sum(map(length, queries)) * shape[0]
        paths = max(1, sum(length(ids) > 1 for ids in labels))
        service.admit(contexts * paths + sum(map(length, labels)) * shape[0] * shape[1], 0)
        # The last token may merge with the query's first.
        keep = [encoder.start(ids)[:-WIDTH] for ids in prefixes]
        given = [p if isinstance(p, str) else list(map(vars, p)) for p in body.prefixes]
        return [replace(job, keep=keep) for job in engine.jobs(given, *groups[1:], body.gold)]

    large = shape[0] * shape[1] * shape[2] > _QUICK_SCORES
    jobs = await (asyncio.to_thread(build) if large else service.prepare(request, build))
    scores = service.engine.gather(
        [await service.run(job) for job in jobs], shape, body.gold is not None
    )
    fields = vars(scores).items()
    return JSONResponse({k: _listed(v) if isinstance(v, np.ndarray) else v for k, v in fields})


def _listed(array: np.ndarray) -> Any:
    """JSON has no infinity, so null stands for it."""
    finite = np.isfinite(array)
    return (array if finite.all() else np.where(finite, array, np.array(None))).tolist()


class Call(Part):
    shared: Index = Field(description="Leading tokens that are those of the call before")
    tokens: Many[TokenId]
    labels: Index = Field(description="Index into label_sets")


class LabelSet(Part):
    tokens: Many[Annotated[Many[TokenId], Field(min_length=1)]] = Field(
        min_length=1, max_length=_MOST_LABELS
    )
    skip: Many[Index] = Field([], max_length=0, description="Always empty")


class TokensRequest(Body):
    calls: Many[Call] = Field(min_length=1)
    label_sets: Many[LabelSet]
    gold: Many[Index] | None = None
    normalize: bool = True
    top: bool = False
    hidden: bool = False
    layers: Many[Index] = Field([], description="Decoder blocks, from 1, whose outputs are wanted")
    pooled_from: Many[Index] | None = Field(None, description="Where each call's mean starts")


def _job(body: TokensRequest, service: Service) -> Job:
    sets = []
    for each in body.label_sets:
        if max(map(len, each.tokens)) >= service.engine.info.context:
            raise InputError("a label is longer than the context window")
        sets.append(Labels(tuple(map(service.ids, each.tokens))))
    if max(call.labels for call in body.calls) >= len(sets):
        raise InputError(f"a call names a label set beyond the {len(sets)} given")
    if body.gold is not None and len(body.gold) != len(body.calls):
        raise InputError(f"gold has {len(body.gold)} entries for {len(body.calls)} calls")
    labels = [sets[call.labels] for call in body.calls]
    sizes = (call.shared + len(call.tokens) for call in body.calls)
    tokens = sum((size + s.longest) * len(s.paths) for size, s in zip(sizes, labels, strict=True))
    job = Job([], labels, body.gold, body.normalize, body.top, body.hidden)
    job = replace(job, layers=tuple(body.layers), pooled_from=body.pooled_from)
    service.admit(tokens, len(labels) * (max(len(s.tokens) for s in sets) + job.state_scores))
    contexts = [b""]
    for call in body.calls:
        if call.shared > length(contexts[-1]):
            raise InputError("a call shares more tokens than the call before it has")
        contexts.append(contexts[-1][: call.shared * WIDTH] + service.ids(call.tokens))
    return replace(job, contexts=contexts[1:])


@router.post("/score/tokens")
async def score_tokens(body: TokensRequest, request: Request, service: Served) -> JSONResponse:
    """What `--engine URL` sends: calls as token ids, each with labels of its own."""
    readings = await service.run(await service.prepare(request, lambda: _job(body, service)))
    arrays = {name: _listed(array) for name, array in readings.arrays.items()}
    return JSONResponse(vars(readings) | {"arrays": arrays, "info": asdict(service.engine.info)})


@router.post("/cost/tokens")
async def cost_tokens(body: TokensRequest, request: Request, service: Served) -> dict[str, Any]:
    """The tokens that `/score/tokens` would compute for this request alone."""
    job = await service.prepare(request, lambda: _job(body, service))
    service.engine.check(job)
    return {"tokens": await service.batcher.cost(job), "info": asdict(service.engine.info)}


@router.get("/engine")
def engine(service: Served) -> dict[str, Any]:
    """The model and its tokenizer, so that a client needs no files of its own."""
    tokenizer, limits = service.encoder.tokenizer, service.limits
    return {
        "name": service.engine.name,
        "info": asdict(service.engine.info),
        "has_hidden_states": service.engine.has_hidden_states,
        "layers": service.engine.layers,
        "batch_tokens": service.engine.batch_tokens,
        "limits": asdict(limits),
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "tokenizer_options": {
            **tokenizer.special_tokens_map,
            "chat_template": tokenizer.chat_template,
        },
    }
