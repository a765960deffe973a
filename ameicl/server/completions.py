"""As much of OpenAI's completions and vLLM's tokenizer endpoints as log-likelihood clients need.

Such clients never say where the few-shot prefix ends, and ask for every token's log-probability.
So each position is one call, and positions that an earlier prompt shared come from a cache.
"""

import time
import uuid
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import Field

from ameicl.engine.job import WIDTH, Ids, Job, Labels, length, shared_lengths, unpack
from ameicl.errors import InputError
from ameicl.server.bodies import BodyRoute, ForeignBody, Many, TokenId
from ameicl.server.limits import Refused
from ameicl.server.service import Served, Service

router = APIRouter(tags=["lm-eval"], route_class=BodyRoute)
_TOKENS_AT_ONCE = 1 << 22  # spelled out, over the calls of one job
# A request's last prompts stay cached. The next request starts like them, and any one of them
# holds the few-shot prefix.
_PROMPTS_KEPT = 4
_LEAST_LOGPROB = -9999.0  # what OpenAI and vLLM send for minus infinity


class CompletionRequest(ForeignBody):
    prompt: str | Many[TokenId] | Many[str] | Many[Many[TokenId]]
    max_tokens: Literal[0, 1] = Field(
        1, description="The server scores text; it does not write any"
    )
    temperature: float = Field(0, ge=0, description="Above 0 only with max_tokens 0")
    logprobs: Literal[0, 1] | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def pieces(self) -> list[Any]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else list(given)


def _prompts(body: CompletionRequest, service: Service) -> list[Ids]:
    if body.temperature and body.max_tokens:
        raise Refused(422, "temperature must be 0 unless max_tokens is: the server does not sample")
    service.admit(0, len(body.pieces))
    prompts = [service.foreign_ids(piece, body.add_special_tokens) for piece in body.pieces]
    window = service.engine.info.context
    for size in map(length, prompts):
        if not 0 < size < window:
            hint = f" (give lm-eval max_length={window} in --model_args)" if size else ""
            raise InputError(f"a prompt has {size} tokens; it needs 1 to {window - 1}{hint}")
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
    piece: str | list[int], ids: Ids, rows: np.ndarray, body: CompletionRequest, service: Service
) -> dict[str, Any]:
    encoder, name = service.encoder, service.encoder.token_text
    chosen, best_logprobs = np.maximum(rows[:, ::2], _LEAST_LOGPROB).T.tolist()
    best = rows[:, 1].astype(int).tolist()
    tokens = [*unpack(ids), best[-1]]
    logprobs: list[float | None] = [None]
    tops: list[dict[str, float] | None] = [None]
    for token, logprob, top, most in zip(tokens[1:], chosen, best, best_logprobs, strict=True):
        # Clients tell a greedy token by comparing these two numbers for equality.
        logprobs.append(own := most if token == top else logprob)
        tops.append({name(token): own, name(top): most} if body.logprobs else {name(token): own})
    span = slice(0 if body.echo else length(ids), length(ids) + body.max_tokens)
    names = list(map(name, tokens[span]))
    listed = {
        "tokens": names,
        "token_logprobs": logprobs[span],
        "top_logprobs": tops[span],
        "text_offset": list(accumulate(map(len, names), initial=0))[:-1],
    }
    text = "" if not body.echo else piece if isinstance(piece, str) else encoder.decode(piece)
    if body.max_tokens and best[-1] not in encoder.special_ids:
        # Decoded alone, a SentencePiece token loses its leading space.
        text += encoder.decode(tokens[-2:]).removeprefix(name(tokens[-2]))
    ended = body.max_tokens and best[-1] == encoder.tokenizer.eos_token_id
    return {
        "text": text,
        "logprobs": None if body.logprobs is None else listed,
        "finish_reason": "stop" if ended else "length",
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
                    {"index": i} | _choice(piece, ids, rows[ids], body, service)
                    for i, (piece, ids) in enumerate(zip(body.pieces, prompts, strict=True))
                ],
                "usage": {
                    "prompt_tokens": tokens,
                    "completion_tokens": written,
                    "total_tokens": tokens + written,
                },
            }
        )

    return await service.prepare(request, answer)


class TokenizeRequest(ForeignBody):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(ForeignBody):
    tokens: Many[TokenId]


@router.get("/tokenizer_info")
async def tokenizer_info(service: Served) -> dict[str, Any]:
    names = ("eos_token", "bos_token", "pad_token", "chat_template")
    return {name: getattr(service.encoder.tokenizer, name) for name in names}


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, request: Request, service: Served) -> JSONResponse:
    """The ids that `/v1/completions` makes of this text."""
    tokens = await service.prepare(
        request, lambda: unpack(service.foreign_ids(body.prompt, body.add_special_tokens))
    )
    return JSONResponse(
        {"tokens": tokens, "count": len(tokens), "max_model_len": service.engine.info.context}
    )


@router.post("/detokenize")
def detokenize(body: DetokenizeRequest, service: Served) -> dict[str, str]:
    service.admit(0, len(body.tokens))
    return {"prompt": service.encoder.decode(unpack(service.ids(body.tokens)))}
