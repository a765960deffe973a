"""Engines behind a URL: an ameicl server, a vLLM server, or any other chat endpoint."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, TypeVar

import numpy as np
from tokenizers import Tokenizer

from ameicl.engine.backends.connection import Connection, Rejected, api_key, key_variables
from ameicl.engine.backends.endpoint.engine import EndpointEngine
from ameicl.engine.backends.endpoint.server import Listing, list_models, recognise
from ameicl.engine.backends.vllm_remote import Card
from ameicl.engine.base import Engine, ModelInfo
from ameicl.engine.encoding import Encoder
from ameicl.engine.factory import EngineSpec
from ameicl.engine.job import WIDTH, Job, Readings, shared_lengths, unpack
from ameicl.engine.tokens import TokenEngine
from ameicl.errors import EngineError, InputError

T = TypeVar("T")

# How vLLM and ameicl ask for a key.
_OWN_REFUSALS = ('{"error":"Unauthorized"}', "send the API key as 'Authorization: Bearer KEY'")


class RemoteEngine(TokenEngine):
    """`ameicl serve`. Text is tokenised here, with the server's own tokenizer."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        connection.read("/engine", self._describe)

    def _describe(self, about: dict[str, Any]) -> None:
        from transformers import PreTrainedTokenizerFast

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


def connect(spec: EngineSpec) -> Engine:
    """Recognise the server at a URL, with requests that cost nothing.

    The options are `concurrency`, `timeout` and `retries`, and those of `EndpointEngine`.
    """
    shared = {k: v for k, v in spec.options.items() if k not in EndpointEngine.OPTIONS}
    with ExitStack() as on_failure:
        connection = Connection(spec.engine, **shared, variables=_key_variables(spec, shared))
        on_failure.callback(connection.close)
        listing = list_models(connection, spec)
        engine: Engine
        if listing.owner == "ameicl":
            engine = RemoteEngine(connection)
            _check_is_wanted(engine.info, spec, connection)
        elif _is_vllm(listing, spec):
            from ameicl.engine.backends.served_model import open_served_model

            engine = open_served_model(connection, Card.all_of({"data": listing.cards}), spec)
        else:
            server = recognise(connection, listing, spec.model)
            own = {k: v for k, v in spec.options.items() if k not in ("timeout", "retries")}
            engine = EndpointEngine(connection, server, **own)
        if shared != spec.options and not isinstance(engine, EndpointEngine):
            unused = min(spec.options.keys() - shared)
            raise InputError(f"the option {unused} is for chat endpoints, not for {engine.name}")
        on_failure.pop_all()
    return engine


def _is_vllm(listing: Listing, spec: EngineSpec) -> bool:
    if listing.owner == "vllm" or (listing.cards and spec.local_copy):
        return True
    return not listing.owner and any("max_model_len" in card for card in listing.cards)


def _key_variables(spec: EngineSpec, options: dict[str, Any]) -> list[str]:
    """VLLM_API_KEY is held back until the server has shown, without it, that it may be vLLM."""
    variables = list(key_variables(spec.engine))
    if next(filter(api_key, variables), None) != "VLLM_API_KEY":
        return variables
    with closing(Connection(spec.engine, **options, variables=())) as anonymous:
        try:
            listing = list_models(anonymous, spec)
            is_meant = listing.owner == "ameicl" or _is_vllm(listing, spec)
        except Rejected as error:
            is_meant = anonymous.on_loopback or any(own in error.text for own in _OWN_REFUSALS)
    return [name for name in variables if is_meant or name != "VLLM_API_KEY"]


def _check_is_wanted(info: ModelInfo, spec: EngineSpec, connection: Connection) -> None:
    if spec.model not in (None, info.model):
        raise InputError(
            f"{connection.url} serves {connection.redact(info.model)}, not {spec.model}"
        )
    if spec.dtype != "auto" and info.dtype not in (spec.dtype, "server"):
        raise InputError(f"the server runs {info.dtype}, not {spec.dtype}")
    if spec.local_copy:
        raise InputError("an ameicl server sends its own tokenizer, and needs no local copy")
