"""How large a table may be. Each reader checks before it holds the rows in memory."""

from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import TypeVar

from ameicl.errors import InputError

MOST_BYTES = 2 << 30
MOST_ROWS = 2_000_000
MOST_COLUMNS = 16_384
MOST_CELLS = 50_000_000
MOST_SHEET_CELLS = 10_000_000  # a workbook takes far longer to parse than text
MOST_LINE = 16 << 20
MOST_OBJECTS = 10_000_000
MOST_ABOVE = 30  # the header, and the lines of a title over it

Row = TypeVar("Row")


def check(count: int, most: int, unit: str) -> None:
    if count > most:
        raise InputError(f"it has more than the limit of {most:,} {unit}; use a part of it")


def check_shape(rows: int, columns: int = 0, cells: int = 0, header: bool = False) -> None:
    check(rows - header * MOST_ABOVE, MOST_ROWS, "rows")
    check(columns, MOST_COLUMNS, "columns")
    check(cells, MOST_CELLS, "cells")


def bounded(rows: Iterable[Row], header: bool = False) -> Iterator[Row]:
    """The rows, until there are too many."""
    count = cells = 0
    for row in rows:
        width = len(row) if isinstance(row, Sized) else 1
        count, cells = count + bool(width or not header), cells + (width or 1)
        if count > MOST_ROWS or width > MOST_COLUMNS or cells > MOST_CELLS:
            check_shape(count, width, cells, header)
        yield row


def check_lines(path: Path, quoted: bool) -> None:
    """Count a text file's rows without keeping them. With `quoted`, a row may span lines."""
    if path.stat().st_size <= MOST_ROWS:
        return
    rows, cells, inside = 0, 0, False
    with path.open(encoding="latin-1") as file:  # one character a byte, whatever the real encoding
        while line := file.readline(MOST_LINE + 1):
            if quoted:
                check(len(line), MOST_LINE, "bytes in a line")
                inside ^= line.count('"') % 2 == 1
                rows += not inside and bool(line.strip("\0\n"))
                if len(line) > MOST_CELLS // MOST_ROWS and not inside and '"' not in line:
                    cells += max(line.count(","), line.count("\t"), line.count(";"))
            else:
                rows += line.startswith("{")
            if rows > MOST_ROWS or cells > MOST_CELLS:
                check_shape(rows, cells=cells, header=True)
