"""What a chat endpoint says about itself and its model, in requests that cost no tokens."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ameicl.engine.backends.connection import Connection, Rejected
from ameicl.engine.factory import EngineSpec
from ameicl.errors import InputError

OLLAMA, LLAMA_CPP, OTHER = "Ollama", "llama.cpp", "chat endpoint"

_NO_LIST = (200, 404, 405, 501)  # from a server that has no list of models in OpenAI's form
_CONTEXT_FIELDS = ("context_length", "context_window", "max_context_length", "max_model_len")
_UNSTATED_CONTEXT = 128_000  # a server with less refuses the prompt, which ends the run

T = TypeVar("T")


@dataclass(frozen=True)
class Listing:
    path: str  # between the connection's URL and /chat/completions
    cards: list[dict[str, Any]]

    @property
    def owner(self) -> str | None:
        return self.cards[0].get("owned_by") if self.cards else None


@dataclass(frozen=True)
class Server:
    kind: str
    url: str  # where /chat/completions is, without secrets
    model: str
    context: int  # tokens
    paid: bool  # requests go beyond this machine
    digest: str = ""  # of the model, or else its sizes


def list_models(connection: Connection, spec: EngineSpec) -> Listing:
    """With a model's name, an endpoint needs no list."""

    def cards(reply: Any) -> list[dict[str, Any]]:
        return [card | {"id": str(card["id"])} for card in reply["data"] or []]

    # A path such as /v1beta/openai may be the whole base, or a gateway's prefix before /v1.
    is_base = urlsplit(connection.url).path and not spec.engine.rstrip("/").endswith("/v1")
    paths = ("/v1", "") if is_base else ("/v1",)
    for path in paths:
        try:
            return Listing(path, connection.read(f"{path}/models", cards, retries=1))
        except Rejected as error:
            if path == paths[-1] and not (spec.model and error.status in _NO_LIST):
                raise
    return Listing(paths[-1], [])


def recognise(connection: Connection, listing: Listing, model: str | None) -> Server:
    url, names = connection.url + listing.path, [card["id"] for card in listing.cards]
    if not model and len(names) != 1:
        raise InputError(f"name the model with --model; {_offer(connection, names)}")
    model = model or names[0]
    if listing.owner == "llamacpp":
        return _llama_cpp(connection, listing, model)
    tags = _optional(connection, "/api/tags", lambda reply: _by_name(reply["models"]))
    if tags is not None:
        return _ollama(connection, tags, model)
    # A name that is not listed may be an alias or a deployment, so the server has the last word.
    card = next((card for card in listing.cards if card["id"] == model), {})
    sizes = (card[name] for name in _CONTEXT_FIELDS if isinstance(card.get(name), int))
    return Server(OTHER, url, model, next(sizes, _UNSTATED_CONTEXT), not connection.on_loopback)


def _llama_cpp(connection: Connection, listing: Listing, model: str) -> Server:
    """This server answers to any name, with whatever it has loaded."""

    def names(card: dict[str, Any]) -> list[str]:
        file = PurePosixPath(card["id"]).name
        return [card["id"], file, file.removesuffix(".gguf"), *card.get("aliases", [])]

    card = next((card for card in listing.cards if model in names(card)), None)
    if card is None:
        raise InputError(f"{_offer(connection, [c['id'] for c in listing.cards])}, not {model}")
    meta = card.get("meta") or {}
    context = _optional(connection, "/props", lambda r: r["default_generation_settings"]["n_ctx"])
    return Server(
        LLAMA_CPP,
        connection.url + listing.path,
        card["id"],
        context or meta.get("n_ctx") or _UNSTATED_CONTEXT,
        not connection.on_loopback,
        f"weights:{meta.get('n_params')},bytes:{meta.get('size')}",
    )


def _ollama(connection: Connection, tags: dict[str, dict[str, Any]], model: str) -> Server:
    tag = tags.get(model.lower()) or tags.get(f"{model.lower()}:latest")
    if tag is None:
        raise InputError(f"{_offer(connection, list(tags))}, not {model}; try `ollama pull`")
    name, context, in_cloud = tag["name"], None, bool(tag.get("remote_host"))
    # The window depends on the server's settings and memory, and shows once the model is loaded.
    if not in_cloud and _optional(connection, "/api/ps", bool):
        connection.request("/api/generate", {"model": name}, retries=1)
        context = _optional(
            connection, "/api/ps", lambda r: _by_name(r["models"])[name.lower()]["context_length"]
        )
        if not context:
            raise InputError(
                f"{connection.url} does not say how long a prompt may be, and would cut longer "
                "ones in silence; upgrade Ollama"
            )
    paid = in_cloud or not connection.on_loopback
    url, digest = f"{connection.url}/v1", str(tag.get("digest", ""))
    return Server(
        OLLAMA if context else OTHER, url, name, context or _UNSTATED_CONTEXT, paid, digest
    )


def ollama_would_cut(connection: Connection, model: str, messages: list[dict[str, str]]) -> bool:
    """Ollama drops the first messages of a long chat. This has it write out what it would read."""
    body = {"model": model, "messages": messages, "stream": False, "options": {"num_predict": 1}}
    prompt = connection.read(
        "/api/chat",
        lambda reply: str(reply["_debug_info"]["rendered_template"]),
        body | {"_debug_render_only": True},
    )
    for message in messages:
        if (text := message["content"].strip()) not in prompt:
            return True
        prompt = prompt.replace(text, "", 1)
    return False


def _by_name(models: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {model["name"].lower(): model for model in models}


def _optional(connection: Connection, path: str, parse: Callable[[Any], T]) -> T | None:
    with suppress(Rejected):
        return connection.read(path, parse, retries=0)
    return None


def _offer(connection: Connection, names: list[str]) -> str:
    return f"{connection.url} serves {connection.excerpt(', '.join(names)) or 'no model'}"
