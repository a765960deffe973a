"""Tables with typed columns: DataFrames, Parquet files and Hugging Face datasets."""

import json
import re
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from ameicl.data import limits
from ameicl.data.grid import Contents
from ameicl.errors import InputError, require

DATASET_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:.+)?")
_USUAL_SPLITS = {"pool": "train", "dev": "validation"}


def from_object(source: Any) -> Contents:
    kind = type(source)  # a DataFrame's columns pass for attributes of the object
    if issubclass(kind, Mapping) or not issubclass(kind, Iterable):
        splits = hasattr(source, "with_format")
        raise InputError(
            f"choose one of its splits: {', '.join(map(str, source))}"
            if splits
            else f"expected a path, a table or a list of dicts, not {kind.__name__}"
        )
    if issubclass(kind, Sized):
        limits.check_shape(len(source))
    if hasattr(kind, "with_format"):
        return _dataset(source)
    if hasattr(kind, "to_dicts"):  # Polars
        return Contents(source.to_dicts())
    if hasattr(kind, "iloc") and hasattr(kind, "columns"):
        return _pandas(source)
    return Contents(list(limits.bounded(source)))


def _pandas(frame: Any) -> Contents:
    if frame.columns.has_duplicates:
        raise InputError(
            f"the column {frame.columns[frame.columns.duplicated()][0]!r} appears twice"
        )
    index = [name for name in frame.index.names if name and name not in frame.columns]
    frame = frame.reset_index(index) if index else frame
    return Contents(frame.to_dict("records"), {name: name for name in index})


def _dataset(dataset: Any) -> Contents:
    if getattr(dataset, "format", {}).get("type") != "custom":  # a transform may make the columns
        dataset = dataset.with_format(None)
    names = {
        column: getattr(getattr(feature, "feature", feature), "names", None)
        for column, feature in (dataset.features or {}).items()
    }
    return Contents(_with_class_names(list(limits.bounded(dataset)), names))


def _with_class_names(rows: list[Any], names: dict[str, list[str] | None]) -> list[Any]:
    def named(cell: Any, words: list[str]) -> Any:
        if isinstance(cell, list):
            return [named(each, words) for each in cell]
        if not isinstance(cell, int) or cell >= len(words):
            return cell
        return words[cell] if cell >= 0 else None

    for column, words in names.items():
        for row in rows if words else ():
            if words and column in row:
                row[column] = named(row[column], words)
    return rows


def from_dataset_id(name: str, role: str) -> Contents:
    """`owner/name`, then a configuration, a split such as `train[:100]`, or both."""
    repository, *parts = re.split(r":(?![^\[]*\])", name)
    if len(parts) > 2:
        raise InputError("a dataset is named as owner/name:config:split")
    datasets = require("datasets", "datasets")
    try:
        if len(parts) == 1 and parts[0] not in datasets.get_dataset_config_names(repository):
            parts = ["", *parts]
        config, split = [*parts, "", ""][:2]
        split = split or _USUAL_SPLITS.get(role, "test")
        dataset = datasets.load_dataset(repository, config or None, split=split)
    except Exception as error:  # the hub's client, the builders and Arrow each have their own
        reason = " ".join(str(error).split())[:600]
        raise InputError(
            f"it is no file, and did not load as a dataset (owner/name:config:split): {reason}"
        ) from error
    return from_object(dataset)


def from_parquet(path: Path) -> Contents:
    from pyarrow import dataset

    source = dataset.dataset(path, partitioning="hive")
    rows, columns = source.count_rows(), len(source.schema)
    limits.check_shape(rows, columns, rows * columns)
    size = 0  # a file that repeats its values is far smaller than its rows
    for batch in source.to_batches(batch_size=256, batch_readahead=0, use_threads=False):
        size += batch.nbytes
        limits.check(size, limits.MOST_BYTES, "bytes unpacked")
    table = source.to_table()
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    features = {k: f.get("feature", f) for k, f in features.items() if isinstance(f, dict)}
    names = {k: f.get("names") for k, f in features.items() if isinstance(f, dict)}
    return Contents(_with_class_names(table.to_pylist(), names), arrow=table)
