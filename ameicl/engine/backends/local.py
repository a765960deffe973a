"""Engines on this machine's own devices."""

import importlib.util
from contextlib import suppress

from ameicl.engine import hardware
from ameicl.engine.backends import vllm_local
from ameicl.engine.factory import EngineSpec
from ameicl.engine.hf.engine import HFEngine
from ameicl.engine.tokens import TokenEngine


def load_hf(spec: EngineSpec) -> TokenEngine:
    device = hardware.resolve_device(spec.device)
    dtype = hardware.resolve_dtype(spec.dtype, device)
    return HFEngine.load(spec.checkpoint, dtype, device, spec.gpus, **spec.options)


def load_fastest(spec: EngineSpec) -> TokenEngine:
    """vLLM if it is installed, has a CUDA GPU and implements the model; otherwise transformers."""
    if hardware.resolve_device(spec.device) == "cuda" and importlib.util.find_spec("vllm"):
        with suppress(vllm_local.Unsupported):
            return vllm_local.load(spec)
    return load_hf(spec)
