"""Where each kind of engine is loaded. A backend is imported only when it is asked for."""

import pkgutil
from collections.abc import Callable
from typing import Any

from ameicl.engine.base import Engine
from ameicl.errors import InputError

# An engine's name, or the scheme of its URL -> a function that takes an EngineSpec.
BACKENDS = {
    "auto": "ameicl.engine.backends.local:load_fastest",
    "hf": "ameicl.engine.backends.local:load_hf",
    "vllm": "ameicl.engine.backends.vllm_local:load",
    "http://": "ameicl.engine.backends.remote:connect",
    "https://": "ameicl.engine.backends.remote:connect",
}
# Runs copies of any local backend.
WORKERS = "ameicl.engine.backends.ray_pool:RayEngine"


def entry(engine: str) -> str:
    """The registry's entry for a name or a URL."""
    scheme, mark, _ = engine.partition("://")
    if found := BACKENDS.get(scheme.lower() + mark):
        return found
    names = ", ".join(name for name in BACKENDS if not name.endswith("://"))
    shown = engine.rpartition("@")[2]  # a mistyped URL may hold a password
    raise InputError(f"unknown engine {shown!r}; choose {names} or a URL that starts with http")


def loader(engine: str, workers: bool) -> Callable[[Any], Engine]:
    found: Callable[[Any], Engine] = pkgutil.resolve_name(WORKERS if workers else entry(engine))
    return found
