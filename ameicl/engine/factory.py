"""Describe an engine, and load it."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ameicl.engine import registry
from ameicl.engine.base import Engine, ModelInfo
from ameicl.engine.endpoint_revision import EndpointRevision
from ameicl.engine.environment import restored_environment
from ameicl.engine.fingerprint import OtherWeights, same_revision, split_revision
from ameicl.engine.tokens import with_tokenizer
from ameicl.errors import InputError

if TYPE_CHECKING:
    from ameicl.engine.checkpoint import Checkpoint


@dataclass(frozen=True)
class EngineSpec:
    """What to load; see `load_engine`."""

    model: str | None = None
    engine: str = field(default="auto", repr=False)  # a URL may hold a password
    dtype: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    device: str | None = None
    gpus: int = 1
    workers: int | None = None
    ray_address: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    local_copy: str | None = None

    def __post_init__(self) -> None:
        registry.entry(self.engine)
        if not self.is_remote and not self.model:
            raise InputError("name a model: a Hugging Face id or a folder")
        if self.gpus < 1 or (self.workers is not None and self.workers < 1):
            raise InputError("gpus and workers must be at least 1")
        if self.is_remote and self.uses_ray:
            raise InputError("workers cannot be combined with an engine URL")
        if self.local_copy and not self.is_remote:
            raise InputError(
                "a local copy goes with a server's URL; otherwise name it as the model"
            )

    @property
    def is_remote(self) -> bool:
        return "://" in self.engine

    @property
    def uses_ray(self) -> bool:
        return self.workers is not None or self.ray_address is not None

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        from ameicl.engine.checkpoint import Checkpoint

        revision, _ = split_revision(self.revision)
        return Checkpoint.open(str(self.model), revision, self.trust_remote_code)

    def for_robustness(self, model: str) -> "EngineSpec | None":
        """The Hugging Face engine that replays this one's prompts, if the weights are at hand.

        It refuses to load if they do not score as a vLLM server's did.
        """
        from ameicl.engine.checkpoint import has_local_weights, same_weights

        spec = replace(self, model=model, engine="hf", options={}, local_copy=None)
        if not self.is_remote:
            return spec
        revision, served = split_revision(self.revision)
        if not has_local_weights(model, revision):
            return None
        if revision and not served and Path(model).is_dir():  # may be another machine's path too
            return spec if same_weights(spec.checkpoint.info(self.dtype), revision) else None
        return spec

    def opened(self) -> Engine:
        """Load the engine for a `with` block, and say which one it is."""
        engine = self.load()
        logging.getLogger("ameicl").info("Engine: %s", engine.name)
        return engine

    def load(self) -> Engine:
        with restored_environment(), ExitStack() as on_failure:
            engine = on_failure.enter_context(registry.loader(self.engine, self.uses_ray)(self))
            _, served = split_revision(self.revision)
            if served and engine.logprobs == "exact":
                if not served.is_of(with_tokenizer(engine, "checking the weights")):
                    raise OtherWeights(
                        f"{engine.info.model} does not give the scores of the model that was "
                        "served; name those weights with --revision, --model or --local-copy"
                    )
                engine.info = replace(engine.info, revision=str(self.revision))
            on_failure.pop_all()
        # The robustness pass must find the very weights that the server runs.
        engine.spec = replace(self, revision=engine.info.revision) if self.is_remote else self
        return engine


def has_revision(info: ModelInfo, stored: str) -> bool:
    """Whether a loaded model has the weights whose revision a run folder holds."""
    now, then = map(EndpointRevision.parse, (info.revision, stored))
    if now or then:
        return bool(now and now.is_same_model(then))
    if same_revision(info.revision, stored):
        return True
    from ameicl.engine.checkpoint import same_weights

    return same_weights(info, stored)


def load_engine(
    model: str | None = None,
    engine: str = "auto",
    dtype: str = "auto",
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    device: str | None = None,
    gpus: int = 1,
    workers: int | None = None,
    ray_address: str | None = None,
    local_copy: str | None = None,
    **options: Any,
) -> Engine:
    """Load `model`, a Hugging Face id or a folder, for scoring. `Engine.name` says what runs.

    `engine` is `hf`, `vllm`, the URL of an ameicl or vLLM server or of any OpenAI-compatible chat
    endpoint, or `auto`: vLLM if it is installed, has a CUDA GPU and supports the model. One copy of
    the model is spread over `gpus` GPUs; `workers` or `ray_address` runs several copies on Ray.
    `local_copy` is a folder or id that holds a vLLM server's model, if the server's name for it
    means nothing here. `options` go to the engine.
    """
    spec = EngineSpec(
        model,
        engine,
        dtype,
        revision,
        trust_remote_code,
        device,
        gpus,
        workers,
        ray_address,
        options,
        local_copy,
    )
    return spec.load()
