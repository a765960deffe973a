"""Any supported source as a list of records."""

import json
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ameicl.data import grid
from ameicl.errors import InputError, first_line, require

MOST_BYTES = 2 << 30
MOST_ROWS = 2_000_000
_MOST_NESTING = 8
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]+))??(?::([^:]+))?")
_TEXT = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson")
SUFFIXES = (*_TEXT, ".parquet", ".xlsx", ".xlsm")

Source = Any  # a path, a dataset id, a DataFrame, a datasets.Dataset or a list of dicts


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    records: list[dict[str, Any]]  # nested objects are flattened to names such as `question.stem`
    skipped: dict[str, int] = field(default_factory=dict)  # rows that are not data, by kind

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record))

    def find(self, *names: str) -> str | None:
        """The first of these columns that exists, in any letter case."""
        folded = {fold(column): column for column in reversed(self.columns)}
        found = (name if name in self.columns else folded.get(fold(name)) for name in names)
        return next(filter(None, found), None)

    def need(self, name: str) -> str:
        if column := self.find(name):
            return column
        raise InputError(f"{self.name} has no column {name!r}; it has {self.listing}")

    @property
    def listing(self) -> str:
        return ", ".join(repr(column[:40]) for column in self.columns[:30])

    def texts(self, column: str) -> list[str]:
        return [cell_text(record.get(column)) for record in self.records]


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def cell_text(cell: Any) -> str:
    """A cell as typed. Only a cell that holds nothing is empty: `NA` and `None` are text."""
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(cell, float | np.floating):  # a gap turns a column of integers into floats
        return "" if np.isnan(cell) else str(int(cell)) if float(cell).is_integer() else str(cell)
    return "" if cell is None or type(cell).__name__ in ("NAType", "NaTType") else str(cell)


def read_table(source: Source, role: str, encoding: str | None = None) -> Table:
    """`role` names a source that has no name of its own in messages."""
    if isinstance(source, Table):
        return source
    is_path = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else f"the {role} data"
    try:
        rows = _from_name(name, role) if is_path else _from_object(source)
        if len(rows) > MOST_ROWS:
            raise InputError(f"it has {len(rows):,} rows, and the limit is {MOST_ROWS:,}")
        records = [_flatten(row, number) for number, row in enumerate(rows)]
    except RecursionError:
        raise InputError(f"cannot read {name}: it is nested too deeply") from None
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        reason = (
            error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        )
        raise InputError(f"cannot read {name}: {reason}") from error
    if not records:
        raise InputError(f"{name} has no rows")
    return Table(name, records)


def _flatten(row: Any, number: int, depth: int = 0) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise InputError(f"record {number} is {type(row).__name__}, not an object with fields")
    flat: dict[str, Any] = {}
    for key, cell in row.items():
        if isinstance(cell, dict) and depth < _MOST_NESTING:
            flat |= {f"{key}.{k}": v for k, v in _flatten(cell, number, depth + 1).items()}
        else:
            flat[str(key)] = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return flat


def _from_object(source: Any) -> list[Any]:
    if hasattr(source, "features"):  # a Hugging Face dataset
        return _with_class_names(
            list(source), {k: getattr(f, "names", None) for k, f in source.features.items()}
        )
    if hasattr(source, "to_dicts"):  # Polars
        return list(source.to_dicts())
    if hasattr(source, "iloc"):
        return list(source.to_dict("records"))
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            f"expected a path, a table or a list of dicts, not {type(source).__name__}"
        )
    return list(source)


def _with_class_names(rows: list[Any], names: dict[str, list[str] | None]) -> list[Any]:
    for column, words in names.items():
        for row in rows if words else ():
            index = row[column]
            row[column] = words[index] if words and index is not None and index >= 0 else None
    return rows


def _from_name(name: str, role: str) -> list[Any]:
    path, sheet = Path(name).expanduser(), None
    if not path.exists() and "#" in name:
        file, _, sheet = name.rpartition("#")
        path = Path(file).expanduser()
    suffix = path.suffix.lower()
    hub = _HUB_ID.fullmatch(name)
    if hub and not path.exists() and suffix not in SUFFIXES:
        split = hub[3] or {"pool": "train", "dev": "validation"}.get(role, "test")
        return _from_object(
            require("datasets", "datasets").load_dataset(hub[1], hub[2], split=split)
        )
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"it is larger than the limit of {MOST_BYTES >> 30} GiB")
    if suffix == ".parquet":
        return _parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        return grid.records(grid.worksheet(path, sheet))
    if suffix not in _TEXT:
        raise InputError(f"it must be a file ending in one of {' '.join(SUFFIXES)}")
    text = _decode(path.read_bytes())
    return _json(text) if "json" in suffix else grid.records(grid.delimited(text, suffix))


def _decode(data: bytes) -> str:
    from charset_normalizer import from_bytes

    # Other 8-bit code pages cannot be told from Windows-1252 reliably, and a wrong guess is silent.
    encodings = ["utf_8", "utf_16", "cp1252"]
    best = from_bytes(data, cp_isolation=encodings, preemptive_behaviour=False).best()
    if best is None:
        raise InputError("it is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    return str(best).removeprefix("\ufeff")


def _parquet(path: Path) -> list[Any]:
    from pyarrow import parquet

    table = parquet.read_table(path)
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    names = {k: f.get("names") for k, f in features.items() if isinstance(f, dict)}
    return _with_class_names(table.to_pylist(), names)


def _json(text: str) -> list[Any]:
    """One value after another, on one line each or not: records, or one list of them."""
    decoder, gap = json.JSONDecoder(), re.compile(r"\s*")
    values, at = [], 0
    while (space := gap.match(text, at)) and space.end() < len(text):
        value, at = decoder.raw_decode(text, space.end())
        values.append(value)
    if len(values) != 1:
        return values
    whole = values[0]
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else values
    lists = [v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) > 1:
        raise InputError(f"it holds several lists ({', '.join(whole)}); save one to a file")
    if lists:
        return lists[0]
    if whole and all(isinstance(v, dict | list) for v in whole.values()):  # one entry a column
        columns = [list(v.values()) if isinstance(v, dict) else v for v in whole.values()]
        return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
    return values
