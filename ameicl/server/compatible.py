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
from ameicl.server.bodies import BodyRoute, ForeignBody, Many, TokenId
from ameicl.server.service import Served, Service

router = APIRouter(route_class=BodyRoute)


class _Scoring(ForeignBody):
    label_token_ids: Many[TokenId] = Field(min_length=1, max_length=4096)
    item_first: bool = False


class SGLangRequest(_Scoring):
    query: str | Many[TokenId] = ""
    items: str | Many[str] | Many[Many[TokenId]]
    apply_softmax: bool = False


class VLLMRequest(_Scoring):
    query: str | Many[TokenId]
    items: Many[str] | Many[Many[TokenId]] = Field(min_length=1)
    apply_softmax: bool = True
    add_special_tokens: bool = True
    request_id: str | None = None


async def _probabilities(
    service: Service, query: Ids, contexts: list[Ids], tokens: list[int], among_labels: bool
) -> np.ndarray:
    service.ids(tokens)
    if not contexts:
        return np.zeros((0, 0))
    keep = [query[: shared_length(query, contexts[0]) * WIDTH]]
    distinct, columns = np.unique(tokens, return_inverse=True)
    labels = [Labels.of_tokens(distinct.tolist())] * len(contexts)
    job = Job(contexts, labels, normalize=not among_labels, keep=keep)
    logprobs = (await service.run(job)).logprobs[:, columns]
    if among_labels and np.isneginf(logprobs).all(axis=1).any():
        raise InputError("every label has a probability of 0, so apply_softmax has no answer")
    return np.asarray(softmax(logprobs, axis=1) if among_labels else np.exp(logprobs))


def _joined(service: Service, query: str, items: list[str]) -> list[Ids]:
    """The ids of each query + item, with the query tokenised once where that gives the same."""
    service.check_texts(items)
    encoder, mark = service.encoder, service.encoder.mark_special
    end = query[-encoder.longest_token :]
    if any(mark(end + item) != mark(end) + mark(item) for item in items):  # a token cut in two
        return [service.foreign_ids(query + item, True) for item in items]
    return list(map(service.framed, encoder.joined(mark(query), map(mark, items))))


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
        alone = service.foreign_ids(query, True)
        service.admit(length(alone) * len(items), len(items) * len(body.label_token_ids))
        if isinstance(query, str) and not body.item_first:
            return alone, _joined(service, query, items)
        pieces = (item + query if body.item_first else query + item for item in items)
        return alone, [service.foreign_ids(piece, True) for piece in pieces]

    alone, contexts = await service.prepare(request, build)
    tokens = sum(map(length, contexts))
    labels = body.label_token_ids
    scores = await _probabilities(service, alone, contexts, labels, body.apply_softmax)
    return {
        "scores": scores.tolist(),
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
        query = service.foreign_ids(body.query, body.add_special_tokens)
        service.admit(length(query) * len(body.items), len(body.items) * len(body.label_token_ids))
        items = map(service.foreign_ids, body.items)
        return query, [item + query if body.item_first else query + item for item in items]

    query, contexts = await service.prepare(request, build)
    labels = list(dict.fromkeys(body.label_token_ids))  # unlike SGLang, vLLM counts each once
    scores = await _probabilities(service, query, contexts, labels, body.apply_softmax)
    first = scores[:, 0].tolist()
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
