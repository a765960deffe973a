"""The scoring endpoints of SGLang and vLLM, for their existing clients."""

import time
import uuid
from typing import Any

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Field
from scipy.special import softmax

from ameicl.engine.job import WIDTH, Ids, Job, Labels, length, shared_length
from ameicl.errors import InputError
from ameicl.server.service import Body, Served, Service, TokenId

router = APIRouter()


class _Scoring(Body):
    label_token_ids: list[TokenId] = Field(min_length=1, max_length=4096)
    item_first: bool = False


class SGLangRequest(_Scoring):
    query: str | list[TokenId] = ""
    items: str | list[str] | list[list[TokenId]]
    apply_softmax: bool = False


class VLLMRequest(_Scoring):
    query: str | list[TokenId]
    items: list[str] | list[list[TokenId]] = Field(min_length=1)
    apply_softmax: bool = True
    add_special_tokens: bool = True
    priority: int = 0
    request_id: str | None = None


def _encode(service: Service, piece: str | list[int]) -> Ids:
    if not isinstance(piece, str):
        return service.ids(piece)
    service.check_texts([piece])
    return service.encoder.encode(piece)


async def _probabilities(
    service: Service, body: SGLangRequest | VLLMRequest, query: Ids, contexts: list[Ids]
) -> np.ndarray:
    service.ids(body.label_token_ids)
    if not contexts:
        return np.zeros((0, 0))
    keep = [query[: shared_length(query, contexts[0]) * WIDTH]]
    labels = [Labels.of_tokens(body.label_token_ids)] * len(contexts)
    job = Job(contexts, labels, normalize=not body.apply_softmax, keep=keep)
    logprobs = (await service.run(job)).logprobs
    return np.asarray(softmax(logprobs, axis=1) if body.apply_softmax else np.exp(logprobs))


@router.post("/v1/score", tags=["SGLang"])
async def sglang_score(body: SGLangRequest, request: Request, service: Served) -> dict[str, Any]:
    """Next-token probabilities after query + item, joined and then tokenised."""
    items: list[Any] = [body.items] if isinstance(body.items, str) else list(body.items)
    query: Any = body.query
    if items and isinstance(query, str) != isinstance(items[0], str):
        if query:
            raise InputError("query and items must both be text or both be token ids")
        query = type(items[0])()

    def build() -> tuple[Ids, list[Ids]]:
        start = service.encoder.start if isinstance(query, str) else bytes
        alone = start(_encode(service, query))
        service.admit(length(alone) * len(items), len(items) * len(body.label_token_ids))
        if isinstance(query, str) and not body.item_first:
            service.check_texts(items)
            return alone, [start(ids) for ids in service.encoder.joined(query, items)]
        pieces = (item + query if body.item_first else query + item for item in items)
        return alone, [start(_encode(service, piece)) for piece in pieces]

    alone, contexts = await service.prepare(request, build)
    tokens = sum(map(length, contexts))
    return {
        "scores": (await _probabilities(service, body, alone, contexts)).tolist(),
        "model": body.model or service.engine.info.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "object": "scoring",
        "pooled_hidden_states": None,
    }


@router.post("/generative_scoring", tags=["vLLM"])
async def vllm_score(body: VLLMRequest, request: Request, service: Served) -> dict[str, Any]:
    """The first label's probability after query + item, tokenised separately. Unlike vLLM, this
    refuses a prompt that is too long rather than cutting it."""

    def build() -> tuple[Ids, list[Ids]]:
        query = _encode(service, body.query)
        if isinstance(body.query, str) and body.add_special_tokens:
            query = service.encoder.start(query)
        service.admit(length(query) * len(body.items), len(body.items) * len(body.label_token_ids))
        items = (_encode(service, item) for item in body.items)
        return query, [item + query if body.item_first else query + item for item in items]

    query, contexts = await service.prepare(request, build)
    first = (await _probabilities(service, body, query, contexts))[:, 0].tolist()
    tokens = sum(map(length, contexts))
    return {
        "id": f"generative-scoring-{body.request_id or uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": service.engine.info.model,
        "data": [{"index": i, "object": "score", "score": score} for i, score in enumerate(first)],
        "usage": {
            "prompt_tokens": tokens,
            "completion_tokens": len(first),
            "total_tokens": tokens + len(first),
        },
    }
