"""Rows of cells from delimited text and spreadsheets, and the table under their header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ameicl.errors import InputError

_SEPARATORS = ",\t;|"
_SAMPLE_ROWS = 200

Grid = list[list[Any]]


def _filled(row: list[Any]) -> int:
    return sum(cell is not None and str(cell).strip() != "" for cell in row)


def _parse(text: str, separator: str, quoting: Any, strict: bool) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, strict=strict, skipinitialspace=True
    )
    start = 1
    try:
        for row in reader:
            if len(row) > 1 or _filled(row):  # a blank line is not a record
                yield row
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"the record on line {start} has a stray quotation mark ({error})"
        ) from None


def _evenness(text: str, separator: str) -> float:
    """The share of the first rows that this separator cuts into the same two or more cells."""
    widths = [len(row) for row in islice(_parse(text, separator, 0, False), _SAMPLE_ROWS)]
    width, count = Counter(widths).most_common(1)[0] if widths else (0, 0)
    # In a file of one column, every text may hold a comma while its header does not.
    titled = any(w == 1 for w in widths[:1]) and " " not in text.lstrip().partition("\n")[0].strip()
    return 0.0 if width < 2 else count / len(widths) - 0.4 * titled


def delimited(text: str, suffix: str) -> Grid:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    if declared := re.match(r'"?sep=(.)"?\r?\n', text):
        separator, text = declared[1], text[declared.end() :]
    else:
        usual = "\t" if suffix == ".tsv" else ","
        separator = max(usual + _SEPARATORS, key=lambda each: _evenness(text, each))
        separator = separator if _evenness(text, separator) > 0.4 else usual
    if separator != "\t":
        try:
            return list(_parse(text, separator, csv.QUOTE_MINIMAL, True))
        except InputError:
            # Spaces between a closing quotation mark and the separator are harmless.
            tidy = re.sub(rf'" +(?=[{re.escape(separator)}\r\n]|$)', '"', text)
            return list(_parse(tidy, separator, csv.QUOTE_MINIMAL, True))
    # Spreadsheets quote cells in tab-separated files; most programs leave quotation marks as text.
    literal = list(_parse(text, separator, csv.QUOTE_NONE, False))
    try:
        quoted = list(_parse(text, separator, csv.QUOTE_MINIMAL, True))
    except InputError:
        return literal
    swallowed_lines = len(quoted) < len(literal) and len({len(row) for row in literal}) == 1
    return literal if swallowed_lines else quoted


def worksheet(path: Path, name: str | None) -> Grid:
    import openpyxl

    def typed(cell: Any) -> Any:
        """007 may be stored as the number 7, with the format 000."""
        if isinstance(cell.value, int) and re.fullmatch("0{2,}", cell.number_format or ""):
            return str(cell.value).zfill(len(cell.number_format))
        return cell.value

    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            if name == sheet.title or (name is None and sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # some writers record too small a range
                sheets[sheet.title] = [[typed(cell) for cell in row] for row in sheet.iter_rows()]
    tables = [title for title, rows in sheets.items() if sum(map(bool, map(_filled, rows))) > 1]
    if len(tables) != 1 and (tables or name):
        raise InputError(
            f"name one of its sheets, as {path.name}#SHEET: {', '.join(book.sheetnames)}"
        )
    return sheets[tables[0]] if tables else []


def records(grid: Grid) -> list[dict[str, Any]]:
    """The rows under the header, which may stand below a title."""
    counts = [count for count in map(_filled, grid[:_SAMPLE_ROWS]) if count]
    if not counts:
        return []
    usual = Counter(counts).most_common(1)[0][0]
    # Most rows may be unlabelled, and then fill fewer cells than the header.
    least = min(max(counts), max(2, usual // 2 + 1))
    at = next(index for index, row in enumerate(grid) if _filled(row) >= least)
    header = ["" if cell is None else str(cell).strip() for cell in grid[at]]
    if repeated := [name for name, n in Counter(header).items() if name and n > 1]:
        raise InputError(f"the column {repeated[0]!r} appears twice in the header")
    rows = grid[at + 1 :]
    while rows and not _filled(rows[-1]):
        rows.pop()
    for number, row in enumerate(rows):
        if len(row) > len(header) and _filled(row[len(header) :]):
            raise InputError(
                f"record {number} has {len(row)} cells but the header {header} has {len(header)}; "
                "a text that holds the separator needs quotation marks"
            )
    empty = dict.fromkeys(filter(None, header))
    return [empty | {k: v for k, v in zip(header, row, strict=False) if k} for row in rows]
