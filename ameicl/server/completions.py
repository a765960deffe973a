"""As much of OpenAI's completions and vLLM's tokenizer endpoints as log-likelihood clients need.

Such clients never say where the few-shot prefix ends, and ask for every token's log-probability.
So each position is one call, and positions that an earlier prompt shared come from a cache.
"""

import time
import uuid
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import Field

from ameicl.engine.job import WIDTH, Ids, Job, Labels, length, shared_lengths, unpack
from ameicl.errors import InputError
from ameicl.server.service import Body, Served, Service, TokenId

router = APIRouter(tags=["lm-eval"])
_TOKENS_AT_ONCE = 1 << 22  # spelled out, over the calls of one job
# A request's last prompts stay cached. The next request starts like them, and any one of them
# holds the few-shot prefix.
_PROMPTS_KEPT = 4


class CompletionRequest(Body):
    prompt: str | list[TokenId] | list[str] | list[list[TokenId]]
    max_tokens: Literal[0, 1] = Field(
        1, description="The server scores text; it does not write any"
    )
    temperature: float = Field(0, ge=0, le=0)
    logprobs: Literal[0, 1] | None = None
    echo: bool = False
    seed: int | None = None
    n: Literal[1] = 1
    stream: Literal[False] = False
    user: str | None = None


def _prompts(body: CompletionRequest, service: Service) -> list[Ids]:
    given: Any = body.prompt
    pieces = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    service.check_texts(piece for piece in pieces if isinstance(piece, str))
    encoder, window = service.encoder, service.engine.info.context
    prompts = [
        encoder.start(encoder.encode(p)) if isinstance(p, str) else service.ids(p) for p in pieces
    ]
    for size in map(length, prompts):
        if not 0 < size < window:
            raise InputError(f"a prompt has {size} tokens; it needs 1 to {window - 1}")
    total = sum(map(length, prompts))
    service.admit(total, total if body.echo else len(prompts))
    return prompts


async def _positions(service: Service, prompts: list[Ids], echo: bool) -> dict[Ids, np.ndarray]:
    """For each prompt, a row for each token: the log-probability of the token after it, and the
    likeliest token there with its log-probability. Without `echo`, only the last row is filled."""
    ordered = sorted(set(prompts))
    rows = {ids: np.zeros((length(ids), 3)) for ids in ordered}
    inherited = [max(n - 1, 0) for n in shared_lengths(ordered)]
    calls = []
    for ids, from_previous in zip(ordered, inherited, strict=True):
        found, cached = service.echoes.longest(ids) if echo else (length(ids), None)
        if cached is not None:
            rows[ids][: found - 1] = cached[: found - 1]
        calls += [(ids, at) for at in range(max(found - 1, from_previous), length(ids))]
    step = max(1, _TOKENS_AT_ONCE // max(map(length, ordered)))
    for start in range(0, len(calls), step):
        part = calls[start : start + step]
        contexts = [ids[: (at + 1) * WIDTH] for ids, at in part]
        following = [Labels((ids[(at + 1) * WIDTH :][:WIDTH] or ids[:WIDTH],)) for ids, at in part]
        ends = [(ids, at) for ids, at in dict(part).items() if ids in prompts[-_PROMPTS_KEPT:]]
        keep = list({ids[: min(at + 1, length(ids) - 1) * WIDTH] for ids, at in ends})
        arrays = (await service.run(Job(contexts, following, top=True, keep=keep))).arrays
        read = np.column_stack([arrays["logprobs"], arrays["top_token"], arrays["top_logprob"]])
        for (ids, at), row in zip(part, read, strict=True):
            rows[ids][at] = row
    for index, (ids, count) in enumerate(zip(ordered, inherited, strict=True)):
        if echo:
            rows[ids][:count] = rows[ordered[index - 1]][:count]
            service.echoes.put(ids, rows[ids], length(ids))
    return rows


def _choice(
    index: int, ids: Ids, rows: np.ndarray, body: CompletionRequest, service: Service
) -> dict[str, Any]:
    chosen, best, best_logprobs = (
        rows[:, 0].tolist(),
        rows[:, 1].astype(int).tolist(),
        rows[:, 2].tolist(),
    )
    tokens = [*unpack(ids), best[-1]]
    # Clients tell a greedy token by comparing these two numbers for equality.
    logprobs = [
        b if t == top else c
        for t, top, c, b in zip(tokens[1:], best, chosen, best_logprobs, strict=True)
    ]
    name = service.encoder.token_text
    tops = [{name(top): logprob} for top, logprob in zip(best, best_logprobs, strict=True)]
    span = slice(0 if body.echo else length(ids), length(ids) + body.max_tokens)
    listed = {
        "tokens": list(map(name, tokens[span])),
        "token_logprobs": [None, *logprobs][span],
        "top_logprobs": [None, *tops][span],
    }
    return {
        "index": index,
        "text": service.encoder.decode(tokens[span]),
        "logprobs": None if body.logprobs is None else listed,
        "finish_reason": "length",
    }


@router.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request, service: Served) -> JSONResponse:
    """Log-probabilities of the prompt's tokens (`echo`), and one greedy token."""
    prompts = await service.prepare(request, lambda: _prompts(body, service))
    rows = await _positions(service, prompts, body.echo)
    tokens, written = sum(map(length, prompts)), len(prompts) * body.max_tokens

    def answer() -> JSONResponse:
        return JSONResponse(
            {
                "id": f"cmpl-{uuid.uuid4().hex}",
                "object": "text_completion",
                "created": int(time.time()),
                "model": service.engine.info.model,
                "choices": [
                    _choice(i, ids, rows[ids], body, service) for i, ids in enumerate(prompts)
                ],
                "usage": {
                    "prompt_tokens": tokens,
                    "completion_tokens": written,
                    "total_tokens": tokens + written,
                },
            }
        )

    return await service.prepare(request, answer)


class TokenizeRequest(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: list[TokenId]


@router.get("/tokenizer_info")
async def tokenizer_info(service: Served) -> dict[str, Any]:
    names = ("eos_token", "bos_token", "pad_token", "chat_template")
    return {name: getattr(service.encoder.tokenizer, name) for name in names}


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, request: Request, service: Served) -> JSONResponse:
    """Here a special token's spelling is that token: clients ask for their end-of-text id so."""
    encoder = service.encoder
    service.check_texts([body.prompt])
    ids = await service.prepare(request, lambda: encoder.encode(encoder.mark_special(body.prompt)))
    tokens = unpack(encoder.start(ids) if body.add_special_tokens else ids)
    return JSONResponse(
        {"tokens": tokens, "count": len(tokens), "max_model_len": service.engine.info.context}
    )


@router.post("/detokenize")
def detokenize(body: DetokenizeRequest, service: Served) -> dict[str, str]:
    service.admit(0, len(body.tokens))
    return {"prompt": service.encoder.decode(unpack(service.ids(body.tokens)))}
