"""Value examples as few-shot demonstrations, and find the best prompt."""

import importlib
from typing import TYPE_CHECKING, Any

from ameicl.version import __version__

if TYPE_CHECKING:
    from ameicl.api import Result, value
    from ameicl.engine.base import Engine, Scores
    from ameicl.engine.factory import load_engine
    from ameicl.errors import AmeiclError, EngineError, InputError
    from ameicl.integrations.export import export
    from ameicl.integrations.sklearn import FewShotClassifier
    from ameicl.process import tune_process
    from ameicl.reporting.page import report
    from ameicl.run.evaluate import evaluate
    from ameicl.run.predict import predict
    from ameicl.run.settings import Settings

__all__ = [
    "AmeiclError",
    "Engine",
    "EngineError",
    "FewShotClassifier",
    "InputError",
    "Result",
    "Scores",
    "Settings",
    "__version__",
    "evaluate",
    "export",
    "load_engine",
    "predict",
    "report",
    "tune_process",
    "value",
]

# Names load on first use, so that the command line starts at once.
_HOMES = {
    "errors": ("AmeiclError", "EngineError", "InputError"),
    "engine.base": ("Engine", "Scores"),
    "engine.factory": ("load_engine",),
    "integrations.sklearn": ("FewShotClassifier",),
    "integrations.export": ("export",),
    "api": ("Result", "value"),
    "reporting.page": ("report",),
    "process": ("tune_process",),
    "run.settings": ("Settings",),
    "run.predict": ("predict",),
    "run.evaluate": ("evaluate",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"ameicl.{module}"), name)
    raise AttributeError(f"module 'ameicl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
