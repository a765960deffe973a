"""Keep libraries from changing the environment variables of the program that uses ameicl."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def restored_environment(**defaults: str) -> Iterator[None]:
    """Set the `defaults` that are unset. Afterwards, undo them and every other change."""
    before = dict(os.environ)
    os.environ.update({name: value for name, value in defaults.items() if name not in before})
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())
