"""Tokens: a guess before a request, the server's count after it, and answers kept once paid for."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Condition
from typing import Any

from ameicl.engine.endpoint_revision import EndpointRevision
from ameicl.errors import EngineError, InputError

Messages = list[dict[str, str]]

PROBE_TOKENS = 600  # more than it takes to find what an endpoint gives
TURN_TOKENS = 6  # the markers around a message
_MOST_TURN_TOKENS = 12
_PIECE = re.compile(rb" ?[A-Za-z][a-z]{0,2}|.", re.DOTALL)


def count(text: str) -> int:
    """Three letters to a token, and any other byte a token: over half too many for English."""
    return len(_PIECE.findall(text.encode(errors="replace")))


def likely_tokens(messages: Messages) -> int:
    """More than a usual tokenizer makes of ordinary text. Plans are made with this."""
    return sum(count(message["content"]) + TURN_TOKENS for message in messages)


def most_tokens(messages: Messages) -> int:
    """A token for each byte, which no tokenizer passes. Limits are held with this."""
    return sum(len(m["content"].encode(errors="replace")) + _MOST_TURN_TOKENS for m in messages)


class Meter:
    """Holds the server's own count of tokens under a limit, and keeps each answer as it arrives.

    With a `journal`, the count and the answers of an interrupted `job` carry over. Answers serve
    any job on the same model. Threads may share a meter.
    """

    def __init__(self, limit: float = math.inf, journal: Path | None = None, job: str = "") -> None:
        self.limit, self.spent, self.requests = limit, 0, 0
        self._journal, self._job = journal, job
        self._held = 0  # the most that the requests under way can cost
        self._changed = Condition()
        self._answers: dict[str, Any] = {}
        self._earlier: dict[str, dict[str, Any]] = {}  # answers by revision
        self._unclaimed: dict[str, tuple[int, int]] = {}
        self._revision = ""
        lines = journal.read_bytes().splitlines() if journal and journal.exists() else []
        for line in lines:
            with suppress(ValueError):  # a killed process may leave half a line
                entry = json.loads(line)
                self._earlier.setdefault(entry["revision"], {}).update(entry.get("answers", {}))
                if entry["job"] == job:
                    self.spent, self.requests = entry["spent"], entry["requests"]
                    self._unclaimed |= entry.get("costs", {})
                    if entry.get("claimed"):
                        self._unclaimed.clear()

    def use(self, revision: EndpointRevision) -> None:
        """Take up the journal's answers that this model gave."""
        self._revision = str(revision)
        while self._earlier:
            earlier, answers = self._earlier.popitem()
            if revision.is_same_model(EndpointRevision.parse(earlier)):
                self._answers |= answers

    @contextmanager
    def holding(self, most: int) -> Iterator[Callable[[int], None]]:
        """Wait until a request that costs at most this much is safe. Yields what charges for it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._has_room(most))
            if not self.limit:
                raise InputError("requests to this endpoint can cost money; state a budget")
            if not self._has_room(most):
                raise EngineError(
                    f"the endpoint has counted {self.spent:,} tokens, and another request could "
                    f"pass the budget of {self.limit:,.0f}. Raise --budget (for value, with "
                    "--restart): the answers so far are kept"
                )
            self._held += most
        try:
            yield self._charge
        finally:
            with self._changed:
                self._held -= most
                self._changed.notify_all()

    def _has_room(self, tokens: int) -> bool:
        return self.spent + self._held + tokens <= self.limit

    def _charge(self, tokens: int) -> None:
        with self._changed:
            self.spent, self.requests = self.spent + tokens, self.requests + 1

    def recall(self, key: str) -> Any:
        return self._answers.get(key)

    def keep(self, key: str, answer: Any, tokens: int, cached: int) -> None:
        with self._changed:
            self._answers[key], self._unclaimed[key] = answer, (tokens, cached)
            self.save(answers={key: answer}, costs={key: (tokens, cached)})

    def claim(self, keys: Iterable[str]) -> tuple[int, int]:
        """The tokens of these answers, and the cached ones among them. Each answer is charged to
        the first batch that ends with it, in a resumed run as in an unbroken one."""
        costs = [self._unclaimed.pop(key, (0, 0)) for key in keys]
        if any(map(any, costs)):
            self.save(claimed=True)
        return sum(tokens for tokens, _ in costs), sum(cached for _, cached in costs)

    def save(self, **entry: Any) -> None:
        """Add a line to the journal, with the count so far."""
        entry |= {"job": self._job, "revision": self._revision}
        entry |= {"spent": self.spent, "requests": self.requests}
        if self._journal:
            with self._journal.open("a") as file:
                file.write("\n" + json.dumps(entry))
