"""What stands before every endpoint: the API key, the limits, errors, and clients that leave."""

import asyncio
import logging
import re
import secrets
import time
import traceback
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ameicl.engine.backends.connection import is_loopback
from ameicl.errors import AmeiclError, InputError
from ameicl.server.limits import Refused
from ameicl.server.service import Service

_OPEN_PATHS = ("/health", "/openapi.json")
_PORT = re.compile(r":\d+$")
_BODY_SECONDS = 60
_CLIENT_LEFT = 499


def refusal(status: int, message: str) -> JSONResponse:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    text = message.encode(errors="backslashreplace").decode()
    return JSONResponse({"error": {"message": text, "code": status}}, status, headers)


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, Refused):
        return error.status, str(error)
    if isinstance(error, AmeiclError):
        return 400 if isinstance(error, InputError) else 500, str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    kind = type(error).__name__  # its message may quote text
    logging.getLogger("ameicl").error("%s at %s:%s", kind, place.filename, place.lineno)
    return 500, f"the server failed with {kind}"


class Admission:
    def __init__(
        self, app: ASGIApp, service: Service, key: str | None, paths: Collection[str]
    ) -> None:
        self._app = app
        self._limits = service.limits
        self._metrics = service.metrics
        self._authorization = key and f"Bearer {key}".encode()
        self._paths = paths
        self._queued = 0
        self._metrics.queued.set_function(lambda: self._queued)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), _CLIENT_LEFT

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check(scope)
            await (self._queue if scope["method"] == "POST" else self._app)(scope, receive, sending)
        except Exception as error:
            await refusal(*_explained(error))(scope, receive, sending)
        finally:
            path = scope["path"] if scope["path"] in self._paths else "other"
            self._metrics.requests.labels(path, status).inc()
            self._metrics.seconds.labels(path).observe(time.perf_counter() - start)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if scope["path"] in _OPEN_PATHS and scope["method"] == "GET":
            return
        if self._authorization:
            given = headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, self._authorization):
                raise Refused(401, "send the API key as 'Authorization: Bearer KEY'")
        # A web page can reach a loopback port under a name of its own.
        elif not is_loopback(_PORT.sub("", headers.get("host", "localhost")).strip("[]").lower()):
            raise Refused(403, "without an API key, the server answers only to a loopback name")
        self._check_size(int(headers.get("content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refused(
                413, f"the body is larger than the limit of {self._limits.body_bytes:,} bytes"
            )

    async def _queue(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._queued >= self._limits.queue:
            raise Refused(429, f"{self._queued} requests are waiting already; try again shortly")
        self._queued += 1
        try:
            if (body := await self._read(receive)) is None:
                return

            async def replay() -> Message:
                return {"type": "http.request", "body": body}

            work = asyncio.ensure_future(self._app(scope, replay, send))
            left = asyncio.ensure_future(receive())  # after the body, only a disconnection comes
            await asyncio.wait((work, left), return_when=asyncio.FIRST_COMPLETED)
            left.cancel()
            if not work.cancel():
                work.result()
        finally:
            self._queued -= 1

    async def _read(self, receive: Receive) -> bytes | None:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise Refused(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
        return None
