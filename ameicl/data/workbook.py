"""Excel workbooks: one sheet as a grid, and a grid as a new workbook."""

import datetime
import io
import math
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from ameicl.data import grid, limits
from ameicl.data.grid import Contents, Formula, Grid
from ameicl.errors import InputError

SUFFIXES = (".xlsx", ".xlsm")
UNWRITABLE = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MOST_TEXT = 32_767
_MOST_SHEET_ROWS = 1 << 20
_MOST_DIGITS = 15
_NOTES = re.compile(r"read ?me|instructions|about|info|legend|guidelines", re.IGNORECASE)
_MERGED = re.compile(rb"<(?:\w+:)?mergeCell ref=.([A-Z]+\d+:[A-Z]+\d+)")
_NO_RESULT = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")


def read(path: Path, name: str | None, expected: Collection[str]) -> Contents:
    import openpyxl

    _check_size(path)
    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = [
            sheet
            for sheet in book.worksheets
            if name == sheet.title or (name is None and sheet.sheet_state == "visible")
        ]
        tables = [sheet for sheet in sheets if _holds_rows(sheet)]
        tables = [sheet for sheet in tables if not _NOTES.fullmatch(sheet.title)] or tables
        if len(tables) != 1 and (tables or name):
            raise InputError(
                f"name one of its sheets, as {path.name}#SHEET: {', '.join(book.sheetnames)}"
            )
        if not tables:
            return Contents([])
        rows = list(_rows(tables[0]))
        # Streaming, openpyxl tells neither of merged cells nor of formulas without a result.
        merged, uncomputed = [], False
        with tables[0]._get_source() as source:
            for piece in _pieces(source):
                merged += _MERGED.findall(piece)
                uncomputed |= bool(_NO_RESULT.search(piece))
        if uncomputed:
            _fill_formulas(rows, tables[0], openpyxl.load_workbook(file, read_only=True))
    for cells in merged:
        _fill_merged(rows, cells.decode())
    while rows and rows[-1] == [None]:
        rows.pop()
    return grid.contents(rows, expected, is_sheet=True)


def sheet_names(path: Path) -> list[str]:
    """Empty if the file is no workbook."""
    import openpyxl

    with path.open("rb") as file:
        try:
            return list(openpyxl.load_workbook(file, read_only=True).sheetnames)
        except (zipfile.BadZipFile, KeyError):
            return []


def _pieces(source: IO[bytes]) -> Iterator[bytes]:
    """A sheet's XML, cut only between tags."""
    rest = b""
    while piece := source.read(1 << 22):
        head, mark, tail = (rest + piece).rpartition(b">")
        yield head + mark
        rest = tail[-200:]


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
        limits.check(sum(part.file_size for part in parts), limits.MOST_BYTES, "bytes unpacked")
        for part in parts:
            if "worksheets/" in part.filename:
                rows = cells = 0
                with archive.open(part) as source:
                    for piece in _pieces(source):
                        rows += piece.count(b"</row>")
                        cells += piece.count(b"</c>")
                        limits.check_shape(rows, header=True)
                        limits.check(cells, limits.MOST_SHEET_CELLS, "cells in a sheet")


def _typed(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")  # how Excel stores a carriage return
    if type(value) is int and re.fullmatch("0{2,}", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # 007 may be stored as 7
    return value


def _rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some writers record too small a range
    for cells in limits.bounded(row or (None,) for row in sheet.iter_rows()):
        row = [cell and _typed(cell) for cell in cells]
        while len(row) > 1 and row[-1] is None:
            row.pop()
        yield row


def _holds_rows(sheet: Any) -> bool:
    filled = (row for row in _rows(sheet) if row != [None])
    return bool(next(filled, None) and next(filled, None))


def _put(rows: Grid, row: int, column: int, value: Any) -> None:
    """Fill a cell if it is empty."""
    rows[row] += [None] * (column + 1 - len(rows[row]))
    if rows[row][column] is None:
        rows[row][column] = value


def _fill_formulas(rows: Grid, sheet: Any, with_formulas: Any) -> None:
    written = with_formulas[sheet.title]
    written.reset_dimensions()
    for results, cells in zip(sheet.iter_rows(), written.iter_rows(), strict=True):
        for result, cell in zip(results, cells, strict=True):
            # A formula whose result is an empty text has the type of a text.
            if cell.data_type == "f" and result.data_type == "n" and isinstance(cell.value, str):
                _put(rows, cell.row - 1, cell.column - 1, Formula(cell.value))


def _fill_merged(rows: Grid, cells: str) -> None:
    """A merged cell holds for all its rows."""
    from openpyxl.utils import range_boundaries

    column, top, _, bottom = range_boundaries(cells)
    if top <= len(rows) and column <= len(rows[top - 1]):
        for row in range(top, min(bottom, len(rows))):
            _put(rows, row, column - 1, rows[top - 1][column - 1])


def _is_exact(value: Any) -> bool:
    """Whether a worksheet can hold this as other than text, and lose nothing."""
    if isinstance(value, int):
        return abs(value) < 10**_MOST_DIGITS
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or (
        isinstance(value, datetime.date | datetime.time)
        and getattr(value, "tzinfo", None) is None
        and getattr(value, "year", 2000) > 1900
        and getattr(value, "microsecond", 0) % 1000 + getattr(value, "nanosecond", 0) == 0
    )


def to_bytes(rows: Grid) -> bytes:
    """The first row is the header. No text becomes a formula, and no number is rounded."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    if len(rows) > _MOST_SHEET_ROWS or len(rows[0]) > limits.MOST_COLUMNS:
        raise InputError(
            f"a worksheet holds {_MOST_SHEET_ROWS:,} rows and {limits.MOST_COLUMNS:,} columns"
        )
    for number, row in enumerate(rows, -1):
        for name, value in zip(rows[0], row, strict=True):
            if isinstance(value, str) and (len(value) > _MOST_TEXT or UNWRITABLE.search(value)):
                bad = UNWRITABLE.search(value)
                what = f"the character {bad[0]!a}" if bad else f"over {_MOST_TEXT:,} characters"
                place = f"row {number} of {name!r}" if number >= 0 else "the header"
                raise InputError(f"{place} has {what}, which a worksheet cannot hold")
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def stored(value: Any) -> Any:
        exact = _is_exact(value)
        if exact and not isinstance(value, float):
            return value
        # openpyxl would write a float with 16 digits, where some need 17.
        cell = WriteOnlyCell(sheet, str(value))
        cell.data_type = "n" if exact else "s"
        return cell

    for row in rows:
        sheet.append([stored(value) if value != "" else None for value in row])
    book.save(data := io.BytesIO())
    return data.getvalue()
