"""Records to a file, in the format that its name asks for."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ameicl.data import cells
from ameicl.data.files import write_text
from ameicl.data.table import cell_text
from ameicl.errors import InputError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")


def check_target(path: Path, overwrite: bool, suffixes: Sequence[str] = ()) -> None:
    """Call before the long work."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in one of {' '.join(suffixes)}")
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists; choose another --out, or pass --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)


def _flat(cell: Any) -> Any:
    return (
        json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else cell
    )


def write_records(path: Path, records: Sequence[dict[str, Any]]) -> None:
    suffix = path.suffix.lower()
    columns = list(dict.fromkeys(name for record in records for name in record))
    if suffix in (".csv", ".tsv"):
        flat = ({name: _flat(cell) for name, cell in record.items()} for record in records)
        write_text(path, cells.to_csv(columns, flat, "," if suffix == ".csv" else "\t"))
    elif suffix == ".parquet":
        _parquet(path, {name: [record.get(name) for record in records] for name in columns})
    elif suffix == ".xlsx":
        _xlsx(
            path, [columns, *([_flat(record.get(name)) for name in columns] for record in records)]
        )
    else:
        finite = (
            {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in r.items()}
            for r in records
        )
        lines = [json.dumps(record, ensure_ascii=False, default=str) for record in finite]
        write_text(
            path,
            "\n".join(lines) + "\n" if suffix == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]\n",
        )


def _parquet(path: Path, columns: dict[str, list[Any]]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def typed(column: list[Any]) -> Any:
        try:
            return pa.array(column)
        except pa.ArrowException:  # a spreadsheet's column may mix numbers and text
            return pa.array([cell_text(_flat(cell)) for cell in column])

    parquet.write_table(pa.table({name: typed(column) for name, column in columns.items()}), path)


def _xlsx(path: Path, rows: list[list[Any]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    texts = (cell for row in rows for cell in row if isinstance(cell, str))
    if len(rows) > 1 << 20 or any(
        len(t) >= 1 << 15 or ILLEGAL_CHARACTERS_RE.search(t) for t in texts
    ):
        write_records(
            rescue := path.with_name(f"{path.name}.csv"),
            [dict(zip(rows[0], row, strict=True)) for row in rows[1:]],
        )
        raise InputError(f"a worksheet cannot hold these rows, so they are in {rescue}")
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def kept_as_text(value: Any) -> Any:
        cell = WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            cell.data_type = "s"
        return cell

    for row in rows:
        sheet.append(list(map(kept_as_text, row)))
    book.save(path)
