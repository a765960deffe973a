"""One chat completion through the `openai` client, within the rate limit and the budget."""

import json
import math
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple

import httpx

from ameicl.engine.backends.connection import (
    TRANSIENT,
    Connection,
    Rejected,
    is_openai_url,
    retry_after,
)
from ameicl.engine.backends.endpoint.meter import Messages, Meter, likely_tokens, most_tokens
from ameicl.engine.backends.endpoint.server import Server
from ameicl.errors import EngineError, first_line

_PATIENCE = 600.0  # seconds that one request waits for a rate limit, in all
_LONGEST_BACKOFF = 30.0
_PLAIN_HEADERS = {
    "host",
    "accept",
    "accept-encoding",
    "content-type",
    "content-length",
    "user-agent",
    "x-stainless-raw-response",  # the library reads this one back
}
# Services that refuse a prompt with an error, and those that report a cut-off answer as one.
_FILTERED = re.compile("content_filter|content_policy_violation|invalid_prompt")
_CUT_OFF = "max_tokens or model output limit was reached"
_THINKING = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)


class Position(NamedTuple):
    """A token of an answer, and the likeliest tokens in its place."""

    token: bytes
    top: list[tuple[bytes, float]]


@dataclass(frozen=True)
class Answer:
    text: str = ""  # empty for a refusal
    positions: list[Position] = field(default_factory=list)
    finished: bool = False  # the model ended its turn
    reasoned: bool = False
    model: str = ""
    fingerprint: str = ""
    prompt_tokens: int | None = None  # None if the server does not count
    tokens: int = 0  # of the prompt and the answer
    cached_tokens: int = 0


class ChatClient:
    """Threads may share it, and a rate limit that one of them meets holds back all."""

    def __init__(self, connection: Connection, server: Server) -> None:
        import openai

        self._connection, self._server = connection, server
        self._is_openai = is_openai_url(server.url)
        self._resume_at = 0.0
        self.stopping = Event()  # ends every wait
        connection.client.event_hooks["request"] = [self._set_headers]
        # The library's own retries would slip past the meter.
        self._completions = openai.OpenAI(
            base_url=server.url,
            api_key="unused",
            max_retries=0,
            timeout=connection.client.timeout.read,
            http_client=connection.client,  # type: ignore[arg-type]
        ).chat.completions.with_raw_response

    def _set_headers(self, request: httpx.Request) -> None:
        """The library adds headers from OPENAI_* variables, wherever the request goes."""
        for name in list(request.headers):
            if name == "authorization" or not (self._is_openai or name in _PLAIN_HEADERS):
                del request.headers[name]
        if self._connection.authorization:
            request.headers["Authorization"] = self._connection.authorization

    def ask(self, messages: Messages, options: dict[str, Any], meter: Meter, extra: int) -> Answer:
        """`extra` is the most that the request can cost beyond its messages."""
        most, failures, waited = most_tokens(messages) + extra, 0, 0.0
        while True:
            with meter.holding(most) as charge:
                self._wait()
                response = self._send(messages, options)
                if isinstance(response, Exception):
                    if not isinstance(response, httpx.ConnectError | httpx.ConnectTimeout):
                        charge(most)  # it may have been served
                elif answer := self._answer(response, likely_tokens(messages) + extra):
                    charge(answer.tokens)
                    return answer
            error, asked = self._failure(response)
            wait = asked or min(0.5 * 2**failures + waited / 2, _LONGEST_BACKOFF)
            failures += getattr(error, "status", None) != 429
            waited += wait
            if failures > self._connection.retries or waited > _PATIENCE:
                raise error
            self._resume_at = max(self._resume_at, time.monotonic() + wait)

    def _wait(self) -> None:
        while not self.stopping.wait(max(self._resume_at - time.monotonic(), 0)):
            if time.monotonic() >= self._resume_at:
                return
        raise EngineError("the request was called off")

    def _send(self, messages: Any, options: dict[str, Any]) -> Any:
        """The response, or the error of the HTTP library. Neither is raised: they may show keys."""
        import openai

        try:
            model = self._server.model
            return self._completions.create(
                model=model, messages=messages, extra_body=options
            ).http_response
        except openai.APIStatusError as error:
            return error.response
        except openai.APIConnectionError as error:
            return error.__cause__ or error

    def _answer(self, response: httpx.Response, guess: int) -> Answer | None:
        if response.status_code == 400 and _CUT_OFF in response.text:
            return Answer(reasoned=True, tokens=guess)
        if response.status_code == 400 and _FILTERED.search(response.text):
            return Answer(tokens=guess)
        if response.is_success:
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                return _parse(json.loads(response.content), guess)
        return None

    def _failure(self, response: Any) -> tuple[EngineError, float]:
        """An error that may pass, and the seconds to wait. One that will not pass is raised."""
        connection, where = self._connection, f"{self._server.url}/chat/completions"
        if isinstance(response, Exception):
            return EngineError(
                f"{where} gave no answer ({connection.redact(first_line(response))})"
            ), 0
        status, text = response.status_code, connection.excerpt(response.text)
        problem = connection.key_advice if status == 401 else f"answered {status}: {text}"
        if asked := retry_after(response.headers):
            problem += f" (it asks for a wait of {asked:.0f} s)"
        error = Rejected(f"{where} {problem}", status, text)
        if status not in {*TRANSIENT, 529} or "insufficient_quota" in response.text:
            raise error
        return error, asked


def _parse(reply: dict[str, Any], guess: int) -> Answer:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message = choice.get("message") or {}
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content)
    text, thoughts = _THINKING.subn("", content)
    hidden = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    refused = message.get("refusal") or choice.get("finish_reason") == "content_filter"
    positions = [] if refused else (choice.get("logprobs") or {}).get("content") or []
    prompt = usage.get("prompt_tokens") or None
    counted = (prompt or 0) + (usage.get("completion_tokens") or 0)
    return Answer(
        text="" if refused else text.strip(),
        positions=[position for position in map(_position, positions) if position.top],
        finished=choice.get("finish_reason") == "stop",
        reasoned=any(
            [thoughts, hidden, message.get("reasoning"), message.get("reasoning_content")]
        ),
        model=str(reply.get("model") or ""),
        fingerprint=str(reply.get("system_fingerprint") or ""),
        prompt_tokens=prompt,
        # Some services count reasoning in the total alone.
        tokens=max(counted, usage.get("total_tokens") or 0) if prompt else guess,
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
    )


def _position(entry: dict[str, Any]) -> Position:
    def spelled(token: dict[str, Any]) -> bytes:
        return bytes(token.get("bytes") or token["token"].encode(errors="replace"))

    top = [(spelled(each), each["logprob"]) for each in entry.get("top_logprobs") or []]
    known = [(token, x) for token, x in top if x is not None and math.isfinite(x)]
    return Position(spelled(entry), sorted(known, key=lambda pair: -pair[1]))
