"""An HTTP client for scoring servers, with time-outs, retries and bounded concurrency."""

import base64
import html
import ipaddress
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

import httpx

from ameicl.errors import EngineError, InputError, first_line

KEY_VARIABLES = ("AMEICL_API_KEY", "VLLM_API_KEY")
OPENAI_URL = "https://api.openai.com/v1"
TRANSIENT = {408, 429, 500, 502, 503, 504}
_LONGEST_WAIT = 60.0  # seconds between attempts, whatever the server asks for
# They quote a server's status line and headers.
_LIBRARY_LOGS = ("httpx", "httpcore.http11", "openai._base_client")

T = TypeVar("T")


class Overloaded(EngineError):
    """The server's queue has no room for the request."""


class Rejected(EngineError):
    """The server answered, but not with what was asked for."""

    def __init__(self, message: str, status: int, text: str = "") -> None:
        super().__init__(message)
        self.status, self.text = status, text


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_openai_url(url: str) -> bool:
    """Whether this is the URL that the OPENAI_* variables are meant for."""
    with suppress(InputError):
        own, given = _parse(os.environ.get("OPENAI_BASE_URL") or OPENAI_URL), _parse(url)
        return all(
            getattr(own, part) == getattr(given, part)
            for part in ("scheme", "host", "port", "path")
        )
    return False


def key_variables(url: str) -> tuple[str, ...]:
    """Where the key for a URL is looked for, in order."""
    if not is_openai_url(url):
        return KEY_VARIABLES
    if _parse(url).host == _parse(OPENAI_URL).host:
        return "OPENAI_API_KEY", "AMEICL_API_KEY"
    return *KEY_VARIABLES, "OPENAI_API_KEY"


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
        self,
        url: str,
        concurrency: int = 4,
        timeout: float = 600.0,
        retries: int = 5,
        variables: Sequence[str] = KEY_VARIABLES,
    ) -> None:
        key = api_key(*variables)
        self.authorization = key and f"Bearer {key}"
        self.key_advice = f"refused the API key; set {next(iter(variables), KEY_VARIABLES[0])}"
        root = _parse(url)
        login = (root.username, root.password) if root.userinfo else None
        secrets = [key or "", root.password or root.username]
        if login:
            secrets.append(base64.b64encode(":".join(login).encode()).decode())
            self.authorization = f"Basic {secrets[-1]}"
            secrets.append(root.userinfo.decode().rpartition(":")[2])
        self._secrets = _spellings(filter(None, secrets))
        self.url = str(root.copy_with(username=None, password=None))  # safe to print and store
        self.on_loopback = is_loopback(root.host)
        self.client = httpx.Client(  # it follows no redirect
            base_url=self.url,
            headers={"Authorization": self.authorization} if self.authorization else {},
            timeout=httpx.Timeout(timeout, connect=10.0),
        )
        self._threads = ThreadPoolExecutor(concurrency)
        self.retries = retries
        for name in _LIBRARY_LOGS if self._secrets else ():
            logging.getLogger(name).addFilter(self._redact_record)

    def redact(self, text: str) -> str:
        """Make what a server wrote safe to show."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def excerpt(self, text: str) -> str:
        return " ".join(self.redact(text).split())[:300]

    def _redact_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.redact(record.getMessage()), ()
        return True

    def request(
        self, path: str, body: Any = None, retries: int | None = None, divisible: bool = False
    ) -> httpx.Response:
        """POST `body`, or GET without one. Scoring changes nothing, so it is safe to repeat.

        A `divisible` request that meets a full queue raises Overloaded, to be sent in parts.
        """
        wait, status, text = 0.0, 0, ""
        for attempt in range(1 + (self.retries if retries is None else retries)):
            time.sleep(wait)
            wait = min(0.5 * 2**attempt, _LONGEST_WAIT)
            try:
                response = self.client.request("GET" if body is None else "POST", path, json=body)
            except httpx.RequestError as error:
                problem = f"gave no answer ({self.redact(first_line(error))})"
                continue
            if response.is_success:
                return response
            status, asked = response.status_code, min(retry_after(response.headers), _LONGEST_WAIT)
            problem = f"answered {status}: {(text := self.excerpt(response.text))}"
            if status in (401, 403):
                problem = self.key_advice
            if status == 503 and divisible:
                time.sleep(asked)
                raise Overloaded(f"{self.url}{path} {problem}")
            if status not in TRANSIENT:
                break
            wait = max(wait, asked)
        message = f"{self.url}{path} {problem}"
        raise Rejected(message, status, text) if status else EngineError(message)

    def read(self, path: str, parse: Callable[[Any], T], body: Any = None, **options: Any) -> T:
        """Make a `request`, and `parse` its JSON."""
        response = self.request(path, body, **options)
        # The error is not chained, since it may quote the answer.
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            return parse(response.json())
        raise Rejected(f"{self.url}{path} answered as no known kind of server does", 200)

    def map(self, send: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Call `send` on each item, several at a time."""
        return list(self._threads.map(send, items))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.client.close()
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


def retry_after(headers: Any) -> float:
    """Seconds that the server asks for, as a number or a date."""
    text, seconds = headers.get("Retry-After", ""), 0.0
    with suppress(ValueError, OverflowError):
        is_number = re.fullmatch(r"[0-9.]+", text)
        seconds = (
            float(text) if is_number else parsedate_to_datetime(text).timestamp() - time.time()
        )
    return max(seconds, 0.0)
