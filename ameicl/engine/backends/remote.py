"""Engines behind a URL: an ameicl server, or a vLLM server."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, TypeVar

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from ameicl.engine.backends.connection import Connection
from ameicl.engine.backends.served_model import open_served_model
from ameicl.engine.backends.vllm_remote import Card
from ameicl.engine.base import ModelInfo
from ameicl.engine.encoding import Encoder
from ameicl.engine.factory import EngineSpec
from ameicl.engine.job import WIDTH, Job, Readings, shared_lengths, unpack
from ameicl.engine.tokens import TokenEngine
from ameicl.errors import EngineError, InputError

T = TypeVar("T")


class RemoteEngine(TokenEngine):
    """`ameicl serve`. Text is tokenised here, with the server's own tokenizer."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        connection.read("/engine", self._describe)

    def _describe(self, about: dict[str, Any]) -> None:
        self._model = _model(about)
        self.info = ModelInfo(**about["info"])
        self.has_hidden_states = about["has_hidden_states"]
        self.layers = about.get("layers", 0)
        self.batch_tokens = about["batch_tokens"]
        self._request_tokens = min(
            about["limits"]["request_tokens"], about["limits"]["body_bytes"] // 8
        )
        self._request_scores = about["limits"]["request_scores"]
        backend = Tokenizer.from_str(about["tokenizer"])
        self.encoder = Encoder(
            PreTrainedTokenizerFast(tokenizer_object=backend, **about["tokenizer_options"])
        )
        running = self._connection.redact(about["name"])
        self.name = f"ameicl server at {self._connection.url}, running {running}"

    def _parts(self, job: Job) -> Iterator[range]:
        step = max(1, self._request_scores // (job.width + job.state_scores))
        for calls in job.slices(self._request_tokens):
            yield from (calls[at : at + step] for at in range(0, len(calls), step))

    def _post(self, path: str, parse: Callable[[Any], T], jobs: Iterable[Job]) -> list[T]:
        """Send jobs, and make sure that the model we connected to answered them."""

        def send(body: dict[str, Any]) -> tuple[T, str | None]:
            return self._connection.read(path, lambda reply: (parse(reply), _model(reply)), body)

        replies = self._connection.map(send, map(_body, jobs))
        for model in {model for _, model in replies}:
            # ameicl 0.1 does not name the model in its answers.
            if (model or self._connection.read("/engine", _model)) != self._model:
                raise EngineError(
                    f"{self._connection.url} no longer serves {self._model}; "
                    "start that model again to resume"
                )
        return [parsed for parsed, _ in replies]

    def _cost(self, job: Job) -> int:
        jobs = map(job.take, self._parts(job))
        return sum(self._post("/cost/tokens", lambda reply: int(reply["tokens"]), jobs))

    def _run(self, job: Job) -> Readings:
        parts = list(self._parts(job))
        readings = self._post("/score/tokens", _readings, map(job.take, parts))
        return Readings.merge(list(zip(parts, readings, strict=True)))

    def close(self) -> None:
        self._connection.close()


def _model(reply: dict[str, Any]) -> str | None:
    return (
        "{model} ({dtype}, revision {revision})".format(**reply["info"])
        if "info" in reply
        else None
    )


def _body(job: Job) -> dict[str, Any]:
    sets = {labels: index for index, labels in enumerate(dict.fromkeys(job.labels))}
    shared = shared_lengths(job.contexts)
    return {
        "calls": [
            {"shared": n, "tokens": unpack(ids[n * WIDTH :]), "labels": sets[labels]}
            for n, ids, labels in zip(shared, job.contexts, job.labels, strict=True)
        ],
        "label_sets": [{"tokens": list(map(unpack, s.tokens))} for s in sets],
        "gold": None if job.gold is None else [int(gold) for gold in job.gold],
        "normalize": job.normalize,
        "top": job.top,
        "hidden": job.hidden,
        # A server that has no layers to give refuses these fields.
        **({"layers": job.layers, "pooled_from": job.pooled_from} if job.layers else {}),
    }


def _readings(reply: dict[str, Any]) -> Readings:
    arrays = {name: np.array(rows) for name, rows in reply["arrays"].items()}
    # JSON has no infinity, so a label that a call lacks arrives as null.
    logprobs = arrays["logprobs"].astype(float)
    arrays["logprobs"] = np.where(np.isnan(logprobs), -np.inf, logprobs)
    return Readings(arrays, reply["computed_tokens"], reply["cached_tokens"])


def connect(spec: EngineSpec) -> TokenEngine:
    """Recognise the server at a URL. The options are `concurrency`, `timeout` and `retries`."""
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(closing(Connection(spec.engine, **spec.options)))
        cards = connection.read("/v1/models", Card.all_of, retries=1)
        engine: TokenEngine
        if cards[0].owner == "ameicl":
            engine = RemoteEngine(connection)
            _check_is_wanted(engine.info, spec, connection)
        else:
            engine = open_served_model(connection, cards, spec)
        on_failure.pop_all()
    return engine


def _check_is_wanted(info: ModelInfo, spec: EngineSpec, connection: Connection) -> None:
    if spec.model not in (None, info.model):
        raise InputError(
            f"{connection.url} serves {connection.redact(info.model)}, not {spec.model}"
        )
    if spec.dtype != "auto" and info.dtype not in (spec.dtype, "server"):
        raise InputError(f"the server runs {info.dtype}, not {spec.dtype}")
    if spec.local_copy:
        raise InputError("an ameicl server sends its own tokenizer, and needs no local copy")
