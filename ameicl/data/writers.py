"""A table with added columns, to a file in the format that its name asks for."""

import io
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ameicl.data import cells, workbook
from ameicl.data.files import write_bytes
from ameicl.data.grid import Contents
from ameicl.data.table import Table, flatten
from ameicl.errors import InputError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")


@dataclass(frozen=True, eq=False)
class Extended:
    """Every row and column of a source, and new columns after them."""

    contents: Contents
    added: dict[str, list[Any]]

    @property
    def records(self) -> list[dict[str, Any]]:
        return [
            {**row, **{name: column[number] for name, column in self.added.items()}}
            for number, row in enumerate(self.contents.rows)
        ]


def extend(table: Table, names: Sequence[str], new: Mapping[int, Mapping[str, Any]]) -> Extended:
    """`new` holds the new cells by index in `table.records`; other rows get empty ones."""
    contents = table.contents or Contents(table.records)
    taken = {cells.fold(str(name)) for name in {name for row in contents.rows for name in row}}
    suffix = ""  # the source's own columns are never replaced
    while any(cells.fold(name + suffix) in taken for name in names):
        suffix += "_new"
    by_row = {table.row_numbers[index]: row for index, row in new.items()}
    rows = [by_row.get(number, {}) for number in range(len(contents.rows))]
    return Extended(contents, {name + suffix: [row.get(name) for row in rows] for name in names})


def check_target(path: Path, overwrite: bool, suffixes: Sequence[str] = ()) -> None:
    """Call before the long work."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in one of {' '.join(suffixes)}")
    try:
        if path.is_dir() or (path.exists() and not overwrite):
            raise InputError(f"{path} exists; choose another --out, or pass --overwrite")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def check_writable(path: Path, overwrite: bool, table: Table, names: Sequence[str]) -> None:
    """Refuse now whatever `write` would refuse or lose once the columns `names` are computed."""
    check_target(path, overwrite, SUFFIXES)
    extended = extend(table, names, {})
    if path.exists():
        if path.suffix.lower() == ".xlsx" and len(sheets := workbook.sheet_names(path)) > 1:
            raise InputError(
                f"replacing {path} would delete its sheets {', '.join(sheets)}; "
                "choose another --out"
            )
        if extended.contents.surrounded and table.path and path.samefile(table.path):
            raise InputError(
                f"replacing {path} would lose what it holds besides its rows, such as a title, "
                "formulas or formatting; choose another --out"
            )
    _to_bytes(path, extended)


def write(path: Path, overwrite: bool, extended: Extended) -> None:
    data = _to_bytes(path, extended)
    check_target(path, overwrite)  # a file may have appeared during the work
    write_bytes(path, data)


def _to_bytes(path: Path, extended: Extended) -> bytes:
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return _parquet(extended)
        if suffix in (".json", ".jsonl"):
            lines = list(map(_json, extended.records))
            text = "\n".join(lines) if suffix == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]"
            return f"{text}\n".encode()
        if suffix == ".xlsx":
            added = {name: list(map(_printable, each)) for name, each in extended.added.items()}
            return workbook.to_bytes(_grid(Extended(extended.contents, added)))
        return cells.grid_to_csv(_grid(extended), "," if suffix == ".csv" else "\t").encode()
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        reason = f"the text {near!a} ends in half a character, which only JSON can hold"
    except RecursionError:
        reason = "a value is nested too deeply"
    except InputError as error:
        reason = str(error)
    raise InputError(f"cannot write {path}: {reason}; choose another format for --out")


def _printable(cell: Any) -> Any:
    """A model may write control characters, and its work must not be refused for that."""
    if not isinstance(cell, str):
        return cell
    return workbook.UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", cell)


def _plain(cell: Any) -> Any:
    """A value in Python's own types, with None for every kind of gap."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, Mapping):
        return {str(key): _plain(each) for key, each in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, bytes):
        raise InputError("a column holds bytes, which only Parquet can hold")
    return None if cells.is_missing(cell) else cell


def _json(value: Any) -> str:
    text = json.dumps(_plain(value), ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()  # JSON's escape for a lone surrogate


def _scalar(cell: Any) -> Any:
    return _json(cell) if isinstance(cell, list | tuple | dict) else _plain(cell)


def _grid(extended: Extended) -> list[list[Any]]:
    rows = [flatten(row, number) for number, row in enumerate(extended.contents.rows)]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    header = [extended.contents.asides.get(name, name) for name in columns]
    body = (
        [*(_scalar(row.get(name)) for name in columns), *new]
        for row, *new in zip(rows, *extended.added.values(), strict=True)
    )
    return [[*header, *extended.added], *body]


def _arrow_column(column: list[Any]) -> Any:
    """As text if no one type holds every value, as when a sheet mixes numbers and words."""
    import pyarrow as pa

    column = [cell if isinstance(cell, bytes) else _plain(cell) for cell in column]
    kinds = {(type(c), str(getattr(c, "tzinfo", None))) for c in column if c is not None}
    if len(kinds) <= 1 or {kind for kind, _ in kinds} == {int, float}:
        try:
            if "struct<>" not in str((array := pa.array(column)).type):  # Parquet has no such type
                return array
        except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
            pass
    return pa.array([None if cell is None else str(_scalar(cell)) for cell in column], pa.string())


def _parquet(extended: Extended) -> bytes:
    import pyarrow as pa
    from pyarrow import parquet

    rows, table = extended.contents.rows, extended.contents.arrow
    if table is None:
        names = dict.fromkeys(name for row in rows for name in row)
        table = pa.table({str(n): _arrow_column([row.get(n) for row in rows]) for n in names})
    for name, column in extended.added.items():
        table = table.append_column(name, _arrow_column(column))
    parquet.write_table(table, data := io.BytesIO())
    return data.getvalue()
