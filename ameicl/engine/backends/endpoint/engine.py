"""The engine: each call is a chat completion."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

from ameicl.engine.backends.connection import Connection
from ameicl.engine.backends.endpoint import meter as tokens
from ameicl.engine.backends.endpoint.client import Answer, ChatClient
from ameicl.engine.backends.endpoint.labels import LabelSet, Reading
from ameicl.engine.backends.endpoint.meter import Messages, Meter, likely_tokens, most_tokens
from ameicl.engine.backends.endpoint.probe import SCHEMA_TOKENS, Abilities, one_of, probe
from ameicl.engine.backends.endpoint.server import OLLAMA, OTHER, Server, ollama_would_cut
from ameicl.engine.base import Engine, Generation, ModelInfo, Prefix, Request
from ameicl.engine.endpoint_revision import EndpointRevision
from ameicl.engine.job import Readings
from ameicl.errors import EngineError, InputError

log = logging.getLogger("ameicl")

_SPARE_TOKENS = 8  # that a written answer may run past its label
_WORTH_SETTLING = 4.0  # a tie this many nats behind the best label is left as it is
_FINGERPRINT_SCORES = 5
_UNKNOWN_TEMPLATE_TOKENS = 128

T = TypeVar("T")
_label_set = lru_cache(64)(LabelSet)


class Call(NamedTuple):
    messages: Messages
    labels: tuple[str, ...]
    keys: list[str]  # of the requests that it has taken


class EndpointEngine(Engine):
    """Nothing that costs tokens is sent before `probe`, which the first call runs."""

    OPTIONS = ("budget", "context", "reasoning_tokens")
    reads_plain_text = False
    batch_tokens = 1024

    def __init__(
        self,
        connection: Connection,
        server: Server,
        concurrency: int | None = None,
        budget: int | None = None,
        context: int | None = None,
        reasoning_tokens: int = 1024,
    ) -> None:
        self._connection = connection
        self.server = replace(server, context=min(server.context, context or server.context))
        self._client = ChatClient(connection, server)
        # Each slot of Ollama or llama.cpp has a cache of its own, and would read a prompt again.
        self._concurrency = concurrency or (4 if server.kind == OTHER else 1)
        self._reasoning_tokens = min(reasoning_tokens, self.server.context // 2)
        self.meter = Meter(budget or (0 if server.paid else math.inf))
        self.abilities, self.logprobs = Abilities(), "top"
        self.revision: EndpointRevision | None = None  # known after the probe
        self._unknown = EndpointRevision(server.url, "")
        self.unanswered = self.answered = 0
        self._answers_as = ""
        self._describe(f"{server.kind} at {server.url}")

    def _describe(self, name: str) -> None:
        able = self.abilities
        room = self.server.context - able.template_tokens - able.reasoning_tokens - _SPARE_TOKENS
        self.name = self._connection.redact(name)
        self.info = ModelInfo(
            self.server.model, str(self.revision or self._unknown), "server", room, 0
        )

    def probe(self) -> None:
        """Find what the endpoint gives and which model answers, once."""
        self.meter.use(self.revision or self._probe())

    def _probe(self) -> EndpointRevision:
        able, answer = probe(
            lambda messages, options: self._send(messages, options, _UNKNOWN_TEMPLATE_TOKENS),
            self.server,
            self._reasoning_tokens,
        )
        self.abilities, self.logprobs = able, "top" if able.top else "none"
        self._answers_as = answer.model
        self.revision = self._revision(answer)
        gives = ["generated answers"]
        if able.top:
            ties = (
                "prefill" if able.prefill else "constraint" if able.constraint else "continuation"
            )
            gives = [f"top {len(answer.positions[0].top)} log-probabilities"]
            gives += [f"shared first tokens told apart by {ties}"]
        gives += [f"up to {able.reasoning_tokens:,} reasoning tokens"] * bool(able.reasoning_tokens)
        gives += ["no temperature"] * ("temperature" not in able.settings)
        gives += ["tokens estimated"] * (answer.prompt_tokens is None)
        self._describe(f"{self.name} ({', '.join(gives)})")
        log.info("Engine: %s", self.name)
        return self.revision

    def _revision(self, answer: Answer) -> EndpointRevision:
        """A service's scores and `system_fingerprint` vary from one of its machines to the next,
        so there the model's full name has to do."""
        server = self.server
        scores: tuple[float, ...] = ()
        named = f"{answer.model or server.model}@{self._unknown.host}"
        version = server.digest or named
        if server.kind != OLLAMA and (server.digest or not server.paid):
            if self.abilities.top:
                scores = tuple(x for _, x in answer.positions[0].top[:_FINGERPRINT_SCORES])
            elif answer.fingerprint:
                version += f",{answer.fingerprint}"
        return EndpointRevision(server.url, self._connection.redact(version), scores)

    @property
    def has_system_role(self) -> bool:
        return self.abilities.system_role

    def count(self, text: str) -> int:
        return tokens.count(text)

    def prefix_tokens(self, prefix: Prefix) -> int:
        return likely_tokens(_messages(prefix, ""))

    def estimate(self, requests: Sequence[Request], necessary: bool, steps: int = 0) -> int:
        """A server counts the whole of every prompt, so all of those tokens are necessary."""
        able, total = self.abilities, 0
        for request in requests:
            start = (
                self.prefix_tokens(request.prefix) + able.template_tokens + able.reasoning_tokens
            )
            for query, labels in zip(request.queries, request.labels, strict=True):
                call = start + self.count(query) + (steps or self._steps(labels))
                again = not steps and able.top and _label_set(labels).may_tie
                total += call + (call + _most_to_settle(labels) if again else 0)
        return total

    def _steps(self, labels: tuple[str, ...]) -> int:
        whole = _longest(labels) + _SPARE_TOKENS
        # Before the probe, this has to cover either way of answering.
        return (
            min(_label_set(labels).steps, whole) if self.abilities.top and self.revision else whole
        )

    def refuse_loglik(self) -> NoReturn:
        raise InputError(
            "a chat endpoint cannot give the log-likelihood of a free-text answer; "
            "use --metric exact, bleu or rouge"
        )

    def read(self, requests: Sequence[Request], **wanted: Any) -> Readings:
        """A call's scores are all equal if its answer points to no label."""
        if any(len(labels) < 2 for request in requests for labels in request.labels):
            self.refuse_loglik()
        if (
            any(r.gold is not None for r in requests)
            or wanted.get("hidden")
            or wanted.get("layers")
        ):
            raise InputError("a chat endpoint gives no hidden states")
        rows, paid, cached = self._run(requests, self._score)
        logprobs = np.full((len(rows), max(map(len, rows))), -np.inf)
        for logprob, row in zip(logprobs, rows, strict=True):
            logprob[: len(row)] = row
        self.answered += len(rows)
        self.unanswered += sum(len(set(row)) == 1 for row in rows)
        return Readings({"logprobs": logprobs}, paid, cached)

    def generate(self, requests: Sequence[Request], steps: int) -> Generation:
        def write(call: Call) -> str:
            options = self.abilities.options(steps, logprobs=False)
            call = call._replace(labels=())  # or it could be taken for a call that is scored
            return self._once(call, options, lambda answer: self._connection.redact(answer.text))

        texts, paid, _ = self._run(requests, write)
        self.answered += len(texts)
        self.unanswered += texts.count("")
        return Generation(texts, paid)

    def _score(self, call: Call) -> list[float]:
        able, labels, steps = self.abilities, _label_set(call.labels), self._steps(call.labels)

        def ask(call: Call, options: dict[str, Any], read: Callable[[Answer], Reading]) -> Reading:
            return Reading(**self._once(call, options, lambda answer: asdict(read(answer))))

        def read(answer: Answer) -> Reading:
            if able.top and answer.positions:
                return labels.from_tokens(answer.positions, answer.finished)
            return labels.from_text(answer.text)

        first = ask(call, able.options(steps), read)
        if not (first.tied and labels.may_tie) or first.mass < max(first.scores) - _WORTH_SETTLING:
            return first.scores
        if able.prefill:
            started = [*call.messages, {"role": "assistant", "content": first.stem}]
            return ask(
                call._replace(messages=started),
                able.options(steps),
                lambda answer: labels.after_prefill(first, answer.positions, answer.finished),
            ).scores
        if able.constraint:
            options = able.options(_longest(call.labels) + 2 * _SPARE_TOKENS)
            options |= one_of([call.labels[i] for i in first.tied])
            return ask(call, options, lambda a: labels.after_constraint(first, a.positions)).scores
        return first.scores

    def _run(
        self, requests: Sequence[Request], answer: Callable[[Call], T]
    ) -> tuple[list[T], int, int]:
        """Answer each call, with those under one prefix together, once the first has had it cached.

        After a failure or Ctrl-C nothing more is sent, and the requests under way are waited for.
        """
        calls = [
            (request.prefix, Call(_messages(request.prefix, query), labels, []))
            for request in requests
            for query, labels in zip(request.queries, request.labels, strict=True)
        ]
        self.probe()
        firsts: dict[Prefix, Future[T]] = {}
        futures: dict[str, Future[T]] = {}  # a call that is repeated is sent once
        keys = [json.dumps(call[:2]) for _, call in calls]

        def work(call: Call, first: Future[T] | None) -> T:
            if first:
                first.result()
            return answer(call)

        self._client.stopping.clear()
        with ThreadPoolExecutor(self._concurrency) as threads:
            try:
                for key, (prefix, call) in sorted(dict(zip(keys, calls, strict=True)).items()):
                    futures[key] = threads.submit(work, call, firsts.get(prefix))
                    firsts.setdefault(prefix, futures[key])
                for future in wait(futures.values(), return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                self._client.stopping.set()
                threads.shutdown(cancel_futures=True)
        paid = self.meter.claim(key for _, call in calls for key in call.keys)
        return [futures[key].result() for key in keys], *paid

    def _once(self, call: Call, options: dict[str, Any], read: Callable[[Answer], T]) -> T:
        """What `read` makes of the answer to a request, which is sent only if it is new."""
        request = json.dumps([call.messages, call.labels, options])
        key = hashlib.sha256(request.encode()).hexdigest()[:32]
        if self.meter.recall(key) is None:
            answer = self._send(call.messages, options, self.abilities.template_tokens)
            self._check(call.messages, answer)
            self.meter.keep(key, read(answer), answer.tokens, answer.cached_tokens)
        call.keys.append(key)
        return cast(T, self.meter.recall(key))

    def _send(self, messages: Messages, options: dict[str, Any], template_tokens: int) -> Answer:
        steps = options.get("max_tokens") or options["max_completion_tokens"]
        schema = options.get("response_format")
        extra = template_tokens + steps + (len(json.dumps(schema)) if schema else 0)
        return self._client.ask(messages, options, self.meter, extra)

    def _check(self, messages: Messages, answer: Answer) -> None:
        """Refuse an answer from another model, or to a part of the prompt."""
        server = self.server
        if answer.model and self._answers_as and answer.model != self._answers_as:
            names = self._connection.excerpt(f"{answer.model}, no longer as {self._answers_as}")
            raise EngineError(f"{server.url} answers as {names}; name one model with --model")
        if answer.prompt_tokens is None:
            return
        words = sum(len(message["content"].split()) for message in messages)
        is_cut = answer.prompt_tokens + answer.cached_tokens < 0.8 * words
        if server.kind == OLLAMA:
            # It drops a message only if that would not fit beside what it has read.
            longest = max(most_tokens([message]) for message in messages)
            is_cut = answer.prompt_tokens >= server.context or (
                answer.prompt_tokens + longest > server.context
                and ollama_would_cut(self._connection, server.model, messages)
            )
        if is_cut:
            raise EngineError(
                f"{server.url} read only {answer.prompt_tokens:,} tokens of a longer prompt; give "
                "it a larger context window (for Ollama, OLLAMA_CONTEXT_LENGTH), or use fewer shots"
            )

    def close(self) -> None:
        self._connection.close()


@lru_cache(64)
def _longest(labels: tuple[str, ...]) -> int:
    return max(map(tokens.count, labels))


@lru_cache(64)
def _most_to_settle(labels: tuple[str, ...]) -> int:
    return SCHEMA_TOKENS + _longest(labels)


def _messages(prefix: Prefix, query: str) -> Messages:
    if isinstance(prefix, str):
        raise InputError("a chat endpoint reads only chat messages, not plain text")
    messages = [turn._asdict() for turn in prefix]
    opening = messages.pop()["content"] if prefix and prefix[-1].role == "user" else ""
    return [*messages, {"role": "user", "content": opening + query}]
