"""Errors whose message is written for the user."""

import importlib
from types import ModuleType


class AmeiclError(Exception):
    """Base of every error that the command line prints as one line."""


class InputError(AmeiclError, ValueError):
    """A file, setting or request cannot be used as given."""


class EngineError(AmeiclError, RuntimeError):
    """The model, or the server behind it, failed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed; install ameicl with the [{extra}] extra"
        ) from error


def first_line(error: BaseException) -> str:
    """A library's error message, cut down to fit inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
