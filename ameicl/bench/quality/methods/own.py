"""A user's own method: a Python function, or a file of values."""

import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ameicl.bench.quality.arena import Arena
from ameicl.data.table import SUFFIXES, read_table
from ameicl.errors import InputError


def is_file(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def imported(name: str) -> Callable[[Arena], Any]:
    """`module:function`, from the current folder or an installed package."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the method {name!r} as module:function: {error}") from None
    if not callable(function):
        raise InputError(f"the method {name!r} is not a function")
    return function  # type: ignore[no-any-return]


def from_file(name: str) -> Callable[[Arena], np.ndarray]:
    """The columns `row` and `value`, as in a run's values.csv."""
    table = read_table(name, "values", expected=("row", "value"))
    values: dict[int, float] = {}
    for row, value in zip(*(table.texts(table.need(c)) for c in ("row", "value")), strict=True):
        try:
            number, worth = int(row), float(value or "nan")
        except ValueError:
            raise InputError(
                f"{name} needs a whole number as row and a number as value, not {row!r}, {value!r}"
            ) from None
        if number in values:
            raise InputError(f"{name} has row {number} more than once")
        values[number] = worth

    def look_up(arena: Arena) -> np.ndarray:
        rows = [example.row for example in arena.pool.examples]
        if missing := [row for row in rows if np.isnan(values.get(row, np.nan))]:
            raise InputError(
                f"{name} has no value for {len(missing)} of the pool's rows, such as row "
                f"{missing[0]}; rows count from 0 in the train file"
            )
        return np.array([values[row] for row in rows])

    return look_up
