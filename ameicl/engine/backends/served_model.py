"""Find which of a vLLM server's models is meant, and its tokenizer and weights on this machine."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM

from ameicl.engine.backends.connection import Connection
from ameicl.engine.backends.vllm_remote import Card, VLLMServerEngine
from ameicl.engine.checkpoint import ADAPTER_CONFIG, Checkpoint, loading
from ameicl.engine.encoding import Encoder
from ameicl.engine.factory import EngineSpec
from ameicl.engine.fingerprint import OtherWeights, split_revision
from ameicl.errors import AmeiclError, EngineError, InputError

log = logging.getLogger("ameicl")

_BYTES_PER_WEIGHT = 6  # float32, and copies while it loads
_TEXT = "Review: 1,234 naïve cafés weren't  open.\n\nSentiment: 否定 (B)"


def open_served_model(
    connection: Connection, cards: list[Card], spec: EngineSpec
) -> VLLMServerEngine:
    revision, earlier = split_revision(spec.revision)
    card = next((card for card in cards if spec.model in (None, card.id, card.root)), None)
    copy = spec.local_copy
    if card is None and earlier:  # a run knows its model by the copy's name, and by its scores
        copy = copy or str(spec.model)
        card = next((card for card in cards if bool(card.parent) == _is_adapter(copy)), None)
    if card is None:
        names = connection.redact(", ".join(card.id for card in cards))
        raise InputError(
            f"{connection.url} serves {names}, not {spec.model}; if that is a copy of the "
            "server's model, name it with --local-copy"
        )
    base = next((each for each in cards if each.id == card.parent), card)
    names_here = [copy] if copy else [base.root, base.id]
    checkpoint = _first_checkpoint(connection, names_here, revision, spec.trust_remote_code)
    _check_tokenizer(connection, card, checkpoint)
    info = checkpoint.info("server", base.context)
    if card.parent and not (copy and _is_adapter(copy)):  # the base lends only its tokenizer
        info = replace(info, model=card.root, revision="")
    engine = VLLMServerEngine(connection, card.id, info, Encoder(checkpoint.tokenizer))
    if (copy or revision) and not earlier:
        _check_weights(replace(spec, revision=engine.info.revision), info.model, checkpoint)
    return engine


def _check_weights(served: EngineSpec, model: str, checkpoint: Checkpoint) -> None:
    """Refuse named weights that are not the server's. Those that cannot run here go unused."""
    # On the CPU, since the server may fill this machine's GPU.
    local = replace(served, device="cpu", gpus=1).for_robustness(model)
    try:
        if local and _fits_in_memory(checkpoint):
            local.load().close()
    except OtherWeights:
        raise
    except AmeiclError as error:
        log.warning("Only the tokenizer of %s was checked against the server: %s", model, error)


def _fits_in_memory(checkpoint: Checkpoint) -> bool:
    with loading(checkpoint.name), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            checkpoint.config, trust_remote_code=checkpoint.options["trust_remote_code"]
        )
    return bool(_BYTES_PER_WEIGHT * model.num_parameters() < psutil.virtual_memory().available)


def _is_adapter(name: str) -> bool:
    return (Path(name) / ADAPTER_CONFIG).exists()


def _first_checkpoint(
    connection: Connection, names: list[str], revision: str | None, trust_remote_code: bool
) -> Checkpoint:
    problems = []
    for name in dict.fromkeys(names):
        try:
            return Checkpoint.open(name, revision, trust_remote_code)
        except InputError as error:
            problems.append(connection.redact(str(error)))
    raise InputError(
        f"the tokenizer of the model at {connection.url} is needed here: name a folder or id "
        f"that holds it with --local-copy ({problems[0]})"
    )


def _check_tokenizer(connection: Connection, card: Card, checkpoint: Checkpoint) -> None:
    body = {"model": card.id, "prompt": _TEXT, "add_special_tokens": False}
    with suppress(EngineError):  # a gateway may hide the endpoint
        served = connection.read("/tokenize", lambda reply: reply["tokens"], body, retries=0)
        if served != checkpoint.tokenizer.encode(_TEXT, add_special_tokens=False):
            raise InputError(
                f"{connection.url} does not use the tokenizer of {checkpoint.name}; name the "
                "server's own model with --local-copy and --revision"
            )
