"""Records as a JSON file and a table."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ameicl.data.files import write_text

Records = Sequence[dict[str, Any]]


def save(path: Path, records: Records) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return plain(value.tolist())
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return (
            (float(f"{value:.6g}") if np.isfinite(value) else None)
            if isinstance(value, float)
            else value
        )

    write_text(path, "[\n" + ",\n".join(json.dumps(plain(record)) for record in records) + "\n]\n")


def table(records: Records, columns: Mapping[str, str]) -> str:
    """A Markdown table, aligned for a terminal. `columns` maps each key to its format."""
    rows = [[name.replace("_", " ") for name in columns]]
    rows += [
        [
            "" if r.get(k) is None else format(r[k], spec).replace("\n", "\\n")
            for k, spec in columns.items()
        ]
        for r in records
    ]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(
        1,
        [
            "-" * (w - 1) + (":" if spec else "-")
            for w, spec in zip(widths, columns.values(), strict=True)
        ],
    )
    align = [str.rjust if spec else str.ljust for spec in columns.values()]
    return "\n".join(
        "| " + " | ".join(a(c, w) for a, c, w in zip(align, row, widths, strict=True)) + " |"
        for row in rows
    )


def filled_table(records: Records, columns: Mapping[str, str]) -> str:
    """A table without the columns that no record has."""
    used = {k: spec for k, spec in columns.items() if any(r.get(k) is not None for r in records)}
    return table(records, used)
