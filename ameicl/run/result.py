"""A valuation's outcome, in memory or read from its folder."""

import csv
import json
import math
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ameicl.data import cells
from ameicl.data.task import Example, Task
from ameicl.errors import InputError, first_line
from ameicl.run import folder

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
COLUMNS = ("row", "text", "label", "value", "generalization", "robustness", "stderr", "shown")
_TIMINGS = ("seconds", "engine")  # may differ between two runs that found the same


class Result:
    """`about` is the content of result.json, and `prompt` that of prompt.txt."""

    def __init__(
        self,
        about: dict[str, Any],
        rows: list[dict[str, Any]] | None,
        prompt: str,
        path: Path | None = None,
    ) -> None:
        self.about = about
        self.prompt = prompt
        self.path = path
        if rows is not None:
            self.rows = rows

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Result":
        path = Path(path)
        try:
            about = json.loads((path / "result.json").read_bytes())
            if about["format"] > FORMAT:
                raise InputError(f"it has format {about['format']}; upgrade ameicl")
            return cls(about, None, (path / "prompt.txt").read_bytes().decode(), path)
        except (FileNotFoundError, NotADirectoryError) as error:
            unfinished = "; its run is unfinished, and the same command resumes it"
            hint = unfinished if (path / folder.STORE).exists() else ""
            raise InputError(f"{path} has no {Path(error.filename).name}{hint}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read the run in {path}: {first_line(error)}") from error

    def saved(self, path: Path) -> "Result":
        """Write the three result files, unless the folder already holds this very result."""
        about = json.loads(json.dumps(self.about))
        if (path / "result.json").exists():
            earlier = Result.load(path).about
            about["seconds"] = (
                max(about["seconds"], earlier.get("seconds", 0))
                if about["tokens"] == earlier.get("tokens")
                else about["seconds"]
            )
            if all(about[key] == earlier.get(key) for key in about if key not in _TIMINGS):
                about = earlier
        texts = (
            cells.to_csv(COLUMNS, self.rows),
            self.prompt,
            json.dumps(about, indent=2, ensure_ascii=False) + "\n",
        )
        folder.write_results(path, dict(zip(folder.RESULTS, texts, strict=True)))
        return Result(about, self.rows, self.prompt, path)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The lines of values.csv."""
        assert self.path is not None
        path = self.path / "values.csv"
        csv.field_size_limit(max(csv.field_size_limit(), min(path.stat().st_size, 2**31 - 1)))
        with path.open(encoding="utf-8-sig", newline="") as file:
            try:
                return [
                    {name: _READERS.get(name, _number)(line[name]) for name in COLUMNS}
                    for line in csv.DictReader(file)
                ]
            except (KeyError, ValueError, TypeError, csv.Error) as error:
                raise InputError(
                    f"{path} is not as ameicl wrote it ({first_line(error)})"
                ) from error

    @cached_property
    def values(self) -> "pd.DataFrame":
        """One line for each record of the pool, as in values.csv."""
        import pandas as pd

        return pd.DataFrame(self.rows, columns=list(COLUMNS))

    @cached_property
    def task(self) -> Task:
        return Task(**self.about["task"] | {"labels": tuple(self.about["task"]["labels"])})

    @property
    def demonstrations(self) -> list[Example]:
        """The chosen prompt's examples, in order."""
        return [Example(**example) for example in self.about["examples"]["prompt"]]

    @property
    def stable_set(self) -> list[Example]:
        return [Example(**example) for example in self.about["examples"]["stable_set"]]

    @property
    def signal(self) -> bool:
        return bool(self.about["signal"])

    @property
    def tokens(self) -> int:
        return int(self.about["tokens"])

    def __repr__(self) -> str:
        from ameicl.run.summary import summary

        return summary(self)

    def _repr_html_(self) -> str:
        from ameicl.run.report import notebook_view

        return notebook_view(self)


def _number(cell: str) -> float:
    return float(cell) if cell else math.nan


_READERS: dict[str, Any] = {"row": int, "shown": int, "text": cells.unguard, "label": cells.unguard}
