"""Choose and load an engine. Heavy libraries are imported here, once one is needed."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ameicl.engine.base import Engine
from ameicl.errors import InputError, require

if TYPE_CHECKING:
    from ameicl.engine.checkpoint import Checkpoint


@dataclass(frozen=True)
class EngineSpec:
    """What to load; see `load_engine`."""

    model: str | None = None
    engine: str = "auto"
    dtype: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    device: str | None = None
    gpus: int = 1
    workers: int | None = None
    ray_address: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.is_remote and self.engine not in ("auto", "hf", "vllm"):
            raise InputError(f"unknown engine {self.engine!r}; choose auto, hf, vllm or a URL")
        if not self.is_remote and not self.model:
            raise InputError("name a model: a Hugging Face id or a folder")
        if self.gpus < 1 or (self.workers is not None and self.workers < 1):
            raise InputError("gpus and workers must be at least 1")
        if self.is_remote and self.uses_ray:
            raise InputError("workers cannot be combined with an engine URL")

    @property
    def is_remote(self) -> bool:
        return self.engine.startswith(("http://", "https://"))

    @property
    def uses_ray(self) -> bool:
        return self.workers is not None or self.ray_address is not None

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        from ameicl.engine.checkpoint import Checkpoint

        return Checkpoint.open(str(self.model), self.revision, self.trust_remote_code)

    def for_robustness(self, model: str) -> "EngineSpec | None":
        """The Hugging Face engine that replays this one's prompts, if the weights are at hand."""
        from ameicl.engine.checkpoint import has_local_weights

        if self.is_remote and not has_local_weights(model):
            return None
        return replace(self, model=model, engine="hf", options={})

    def opened(self) -> Engine:
        """Load the engine for a `with` block, and say which one it is."""
        engine = self.load()
        logging.getLogger("ameicl").info("Engine: %s", engine.name)
        return engine

    def load(self) -> Engine:
        engine = self._load()
        engine.spec = self
        return engine

    def _load(self) -> Engine:
        if self.is_remote:
            from ameicl.engine.backends.remote import connect

            engine = connect(
                self.engine, self.model, self.revision, self.trust_remote_code, **self.options
            )
            if self.dtype != "auto" and engine.info.dtype not in (self.dtype, "server"):
                raise InputError(f"the server runs {engine.info.dtype}, not {self.dtype}")
            return engine
        if self.uses_ray:
            require("ray", "ray")
            from ameicl.engine.backends.ray_pool import RayEngine

            return RayEngine(self)
        from ameicl.engine import hardware
        from ameicl.engine.backends import vllm_local
        from ameicl.engine.hf.engine import HFEngine

        device = hardware.resolve_device(self.device)
        dtype = hardware.resolve_dtype(self.dtype, device)
        automatic = self.engine == "auto" and device == "cuda"
        if self.engine == "vllm" or (automatic and vllm_local.is_suitable(self.checkpoint)):
            return vllm_local.VLLMEngine(self.checkpoint, dtype, self.gpus, **self.options)
        return HFEngine.load(self.checkpoint, dtype, device, self.gpus, **self.options)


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
    **options: Any,
) -> Engine:
    """Load `model`, a Hugging Face id or a folder, for scoring. `Engine.name` says what runs.

    `engine` is `hf`, `vllm`, the URL of an ameicl or vLLM server, or `auto`: vLLM if it is
    installed, has a CUDA GPU and supports the model. One copy of the model is spread over `gpus`
    GPUs; `workers` or `ray_address` runs several copies on Ray. `options` go to the engine.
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
    )
    return spec.load()
