"""One cell: its text, and its form in a CSV file that a spreadsheet opens without running it."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

# Leading apostrophes count too, so that `unguard` can restore any text.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
# A spreadsheet has nothing to compute in a signed number, a spaced phone number or a dash.
_INERT = re.compile(r"'* *[+-](\.?\d[\d.,]*([eE][+-]?\d+)?%?|\d+ \(?\d[\d ().-]*|-*)")


def fold(name: str) -> str:
    """Equal for column names that differ in case or in how their words are joined."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def is_missing(cell: Any) -> bool:
    if isinstance(cell, float | np.floating):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def cell_text(cell: Any) -> str:
    """A cell as typed. Only a cell that holds nothing is empty: `NA` and `None` are text."""
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n").replace("\r", "\n")
    if is_missing(cell):
        return ""
    # A gap turns a column of integers into floats.
    whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell) if whole else cell)


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _INERT.fullmatch(text)


def guard(cell: Any) -> Any:
    if isinstance(cell, str):
        return f"'{cell}" if _is_formula(cell) else cell
    return "" if is_missing(cell) else cell


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell) else cell


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    return grid_to_csv([columns, *([row.get(column) for column in columns] for row in rows)], ",")


def grid_to_csv(rows: Iterable[Sequence[Any]], separator: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(map(guard, row) for row in rows)
    return text.getvalue()
