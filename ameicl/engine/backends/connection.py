"""An HTTP client for scoring servers, with time-outs, retries and bounded concurrency."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from ameicl.errors import EngineError, InputError, first_line

KEY_VARIABLES = ("AMEICL_API_KEY", "VLLM_API_KEY")
_TRANSIENT = {408, 429, 500, 502, 503, 504}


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
    def __init__(
        self, url: str, concurrency: int = 4, timeout: float = 600.0, retries: int = 5
    ) -> None:
        key = api_key(*KEY_VARIABLES)
        try:
            root = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx.InvalidURL as error:
            raise InputError(f"the engine URL is not valid: {error}") from error
        self.url = str(root.copy_with(username=None, password=None))  # safe to print and store
        self._client = httpx.Client(
            base_url=root,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=10.0),
        )
        self._threads = ThreadPoolExecutor(concurrency)
        self._retries = retries

    def request(self, path: str, body: Any = None, retries: int | None = None) -> httpx.Response:
        """POST `body`, or GET without one. Scoring changes nothing, so it is safe to repeat."""
        for attempt in range(1 + (self._retries if retries is None else retries)):
            time.sleep(0.25 * 2**attempt if attempt else 0)
            try:
                response = self._client.request("GET" if body is None else "POST", path, json=body)
            except httpx.TransportError as error:
                problem = f"gave no answer ({first_line(error)})"
                continue
            if response.is_success:
                return response
            problem = f"answered {response.status_code}: {' '.join(response.text.split())[:300]}"
            if response.status_code in (401, 403):
                problem = f"refused the API key; set {KEY_VARIABLES[0]}"
            if response.status_code not in _TRANSIENT:
                break
        raise EngineError(f"{self.url}{path} {problem}")

    def post_all(self, path: str, bodies: Iterable[Any]) -> list[Any]:
        return list(self._threads.map(lambda body: self.request(path, body).json(), bodies))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()
