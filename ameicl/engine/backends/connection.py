"""An HTTP client for scoring servers, with time-outs, retries and bounded concurrency."""

import base64
import html
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

import httpx

from ameicl.errors import EngineError, InputError, first_line

KEY_VARIABLES = ("AMEICL_API_KEY", "VLLM_API_KEY")
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_LONGEST_WAIT = 60.0  # seconds between attempts, whatever the server asks for
_LIBRARY_LOGS = ("httpx", "httpcore.http11")  # they quote a server's status line and headers

T = TypeVar("T")


class Overloaded(EngineError):
    """The server's queue has no room for the request."""


def api_key(*variables: str) -> str | None:
    """The first of these environment variables that is set, without the white space around it."""
    for variable in variables:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(
                    f"{variable} holds a line break or another character that an HTTP header "
                    "cannot carry; use printable ASCII"
                )
            return key
    return None


class Connection:
    """No message of its own or of the HTTP library shows the API key or the URL's password."""

    def __init__(
        self, url: str, concurrency: int = 4, timeout: float = 600.0, retries: int = 5
    ) -> None:
        key = api_key(*KEY_VARIABLES)
        root = _parse(url)
        login = (root.username, root.password) if root.userinfo else None
        secrets = [key or "", root.password or root.username]
        if login:
            secrets.append(base64.b64encode(":".join(login).encode()).decode())
            secrets.append(root.userinfo.decode().rpartition(":")[2])
        self._secrets = _spellings(filter(None, secrets))
        self.url = str(root.copy_with(username=None, password=None))  # safe to print and store
        self._client = httpx.Client(
            base_url=self.url,
            auth=login,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=10.0),
        )
        self._threads = ThreadPoolExecutor(concurrency)
        self._retries = retries
        for name in _LIBRARY_LOGS if self._secrets else ():
            logging.getLogger(name).addFilter(self._redact_record)

    def redact(self, text: str) -> str:
        """Make what a server wrote safe to show."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _redact_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.redact(record.getMessage()), ()
        return True

    def request(
        self, path: str, body: Any = None, retries: int | None = None, divisible: bool = False
    ) -> httpx.Response:
        """POST `body`, or GET without one. Scoring changes nothing, so it is safe to repeat.

        A `divisible` request that meets a full queue raises Overloaded, to be sent in parts.
        """
        wait = 0.0
        for attempt in range(1 + (self._retries if retries is None else retries)):
            time.sleep(wait)
            wait = min(0.5 * 2**attempt, _LONGEST_WAIT)
            try:
                response = self._client.request("GET" if body is None else "POST", path, json=body)
            except httpx.RequestError as error:
                problem = f"gave no answer ({self.redact(first_line(error))})"
                continue
            if response.is_success:
                return response
            status, asked = response.status_code, _retry_after(response)
            problem = f"answered {status}: {' '.join(self.redact(response.text).split())[:300]}"
            if status in (401, 403):
                problem = f"refused the API key; set {KEY_VARIABLES[0]}"
            if status == 503 and divisible:
                time.sleep(asked)
                raise Overloaded(f"{self.url}{path} {problem}")
            if status not in _TRANSIENT:
                break
            wait = max(wait, asked)
        raise EngineError(f"{self.url}{path} {problem}")

    def read(self, path: str, parse: Callable[[Any], T], body: Any = None, **options: Any) -> T:
        """Make a `request`, and `parse` its JSON."""
        response = self.request(path, body, **options)
        # The error is not chained, since it may quote the answer.
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            return parse(response.json())
        raise EngineError(f"{self.url}{path} answered as neither an ameicl nor a vLLM server does")

    def map(self, send: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Call `send` on each item, several at a time."""
        return list(self._threads.map(send, items))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()
        for name in _LIBRARY_LOGS:
            logging.getLogger(name).removeFilter(self._redact_record)


def _parse(url: str) -> httpx.URL:
    # The library's error is not passed on: what it takes for a port may be part of a password.
    with suppress(httpx.InvalidURL, UnicodeError):
        root = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        if root.host and not (root.query or root.fragment or "@" in root.path):
            return root
    raise InputError(
        "the engine URL is not of the form http://[USER:PASSWORD@]HOST[:PORT][/PATH]; "
        "in a password, write / ? # as %2F %3F %23"
    )


def _spellings(secrets: Iterable[str]) -> list[str]:
    """Each secret as a server may echo it, longest first."""
    spellings = set()
    for secret in secrets:
        in_json = json.dumps(secret)[1:-1]
        spellings |= {secret, in_json, in_json.replace("/", "\\/"), repr(secret)[1:-1]}
        spellings |= {quote(secret), quote(secret, safe=""), quote_plus(secret)}
        spellings.add(html.escape(secret))
    return sorted(spellings, key=len, reverse=True)


def _retry_after(response: httpx.Response) -> float:
    """Seconds that the server asks for, as a number or a date."""
    text, seconds = response.headers.get("Retry-After", ""), 0.0
    with suppress(ValueError, OverflowError):
        is_number = re.fullmatch(r"[0-9.]+", text)
        seconds = (
            float(text) if is_number else parsedate_to_datetime(text).timestamp() - time.time()
        )
    return min(max(seconds, 0.0), _LONGEST_WAIT)
