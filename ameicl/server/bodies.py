"""Request bodies, read so that a huge or invalid one costs little and holds up nobody."""

import asyncio
import codecs
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

import numpy as np
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from ameicl.server.limits import Limits, Refused

T = TypeVar("T")
# Every list in a request is one of these. A plain one would report each wrong item, at great cost.
Many = Annotated[list[T], Field(fail_fast=True)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
SMALL_BODY = 1 << 14  # bytes; preparing such a request takes less than a change of thread
_MOST_FIELDS = 100
_ONE_AT_A_TIME = ThreadPoolExecutor(1, "bodies")  # parsed JSON takes many times its text's memory

# Fields of OpenAI's, vLLM's and SGLang's requests, with the value at which each does nothing.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("best_of", "length_penalty", "max_tokens", "n", "repetition_penalty"), 1),
    **dict.fromkeys(("frequency_penalty", "min_tokens", "presence_penalty", "temperature"), 0),
    **dict.fromkeys(("echo", "ignore_eos", "include_stop_str_in_output", "stream"), False),
    **dict.fromkeys(("return_pooled_hidden_states", "use_beam_search"), False),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), False),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
    "bad_words": [],
    "logit_bias": {},
    "stop": [],
    "stop_token_ids": [],
    "suffix": "",
}
# At any value, these change neither a score nor the likeliest token.
_WITHOUT_EFFECT = {"min_p", "priority", "request_id", "seed", "top_k", "top_p", "user"}


class Part(BaseModel):
    """An object in a request. A field that the server would have to ignore is an error."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _bounded(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"an object has {len(given):,} fields; the limit is {_MOST_FIELDS}")
        return cls._meaningful(given)

    @classmethod
    def _meaningful(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given


class Body(Part):
    model: str | None = None


class ForeignBody(Body):
    """A request written for another server, whose clients send many fields at their defaults."""

    @classmethod
    def _meaningful(cls, given: dict[str, Any]) -> dict[str, Any]:
        def matters(name: str, value: Any) -> bool:
            harmless = name in _WITHOUT_EFFECT or value == _NEUTRAL.get(name)
            return value is not None and (name in cls.model_fields or not harmless)

        return {name: value for name, value in given.items() if matters(name, value)}


def _check_counts(body: bytes, limits: Limits) -> None:
    """Refuse a body whose values would fill the memory, before building any of them."""
    most_lists, most_values = limits.body_lists, limits.body_values
    if body.count(b"[") + body.count(b"{") <= most_lists and body.count(b",") < most_values:
        return
    codes = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    for count, limit, what in (
        (outside_strings.count(b"[") + outside_strings.count(b"{"), most_lists, "lists or objects"),
        (outside_strings.count(b",") + 1, most_values, "values"),
    ):
        if count > limit:
            raise Refused(413, f"the body has {count:,} {what}, and the limit is {limit:,}")


def _parse(body: bytes, kind: type[Body], limits: Limits) -> Body:
    _check_counts(body, limits)
    try:
        # Unlike `json`, this refuses half a surrogate pair, and nesting beyond 200 levels.
        given = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        return kind.model_validate(given)
    except ValidationError as error:
        message = "; ".join(
            f"{'.'.join(map(str, ('body', *each['loc'])))[:80]}: {each['msg']}"
            for each in error.errors(include_input=False)[:4]
        )
    except ValueError as error:
        message = f"the body is not valid JSON in UTF-8: {error}"
    given = None  # the traceback would keep it alive
    raise Refused(422, message)


class _Parsed(Request):
    content: bytes
    parsed: Body

    async def body(self) -> bytes:
        return self.content

    async def json(self) -> Body:
        return self.parsed


class BodyRoute(APIRoute):
    """Prepares an endpoint's `body` argument, which FastAPI would do on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if (kind := self.endpoint.__annotations__.get("body")) is None:
            return handle

        async def parse_and_handle(given: Request) -> Response:
            # A web page can post other types to a loopback port without the browser asking first.
            media_type = given.headers.get("content-type", "").partition(";")[0].strip().lower()
            if not (media_type.startswith("application/") and media_type.endswith("json")):
                raise Refused(422, "send JSON, with the header 'Content-Type: application/json'")
            request = _Parsed(given.scope, given.receive)
            request.content = await given.body()
            arguments = (request.content, kind, given.app.state.service.limits)
            request.parsed = (
                _parse(*arguments)
                if len(request.content) < SMALL_BODY
                else await asyncio.wrap_future(_ONE_AT_A_TIME.submit(_parse, *arguments))
            )
            return await handle(request)

        return parse_and_handle
