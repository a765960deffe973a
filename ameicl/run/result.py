"""A valuation's outcome, in memory or read from its folder."""

import csv
import io
import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ameicl.data import cells
from ameicl.data.task import Example, Task
from ameicl.errors import InputError, first_line
from ameicl.programs import storage
from ameicl.programs.layout import Layout
from ameicl.programs.program import Generated, Program, Restricted
from ameicl.run import folder
from ameicl.run.record import FORMAT, Record, from_json, to_json

if TYPE_CHECKING:
    import pandas as pd

_FIRST_COLUMNS = (
    "row",
    "text",
    "label",
    "value",
    "generalization",
    "robustness",
    "stderr",
    "shown",
)
COLUMNS = (*_FIRST_COLUMNS, "label_doubt", "suggested_label")


class Run:
    """`record` is the content of result.json, and `prompt` that of prompt.txt."""

    def __init__(
        self,
        record: Record,
        prompt: str,
        rows: list[dict[str, Any]] | None = None,
        path: Path | None = None,
        files: Mapping[str, bytes] | None = None,  # the folder's other files, if they are at hand
    ) -> None:
        self.files = dict(files or {})
        self._programs: dict[str, Program] = {}
        self.record = record
        self.prompt = prompt
        self.path = path
        if rows is not None:
            self.rows = rows

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        path = Path(path)
        try:
            about = json.loads((path / "result.json").read_bytes())
            if about["format"] > FORMAT:
                raise InputError(f"it has format {about['format']}; upgrade ameicl")
            run = cls(
                from_json(Record, about), (path / "prompt.txt").read_bytes().decode(), None, path
            )
        except (FileNotFoundError, NotADirectoryError) as error:
            unfinished = "; its run is unfinished, and the same command resumes it"
            hint = unfinished if (path / folder.STORE).exists() else ""
            raise InputError(f"{path} has no {Path(error.filename).name}{hint}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"cannot read the run in {path} ({first_line(error)}); the command that made it "
                "rebuilds it from the stored scores"
            ) from error
        run.about = about
        return run

    def saved(self, path: Path) -> Self:
        """Write the result files, unless the folder already holds this very result."""
        record = self.record
        with suppress(InputError):  # there is no earlier result, or a damaged one
            earlier = Run.load(path).record
            if record.tokens == earlier.tokens:  # a refit keeps the time of the scores behind it
                record = replace(record, seconds=max(record.seconds, earlier.seconds))
            timed_alike = replace(record, seconds=earlier.seconds, engine=earlier.engine)
            record = earlier if to_json(timed_alike) == to_json(earlier) else record
        about = json.dumps(to_json(record), indent=2, ensure_ascii=False) + "\n"
        texts = cells.to_csv(COLUMNS, self.rows), self.prompt, about
        # result.json comes last, so that a folder that has it is whole.
        results = dict(zip(folder.RESULTS, map(str.encode, texts), strict=True))
        folder.write_results(path, self.files | results)
        return type(self)(record, self.prompt, self.rows, path, self.files)

    def file(self, name: str) -> bytes:
        if name in self.files:
            return self.files[name]
        if self.path is None or not (self.path / name).is_file():
            raise InputError(f"this run has no {name}; the command that made the run writes it")
        return (self.path / name).read_bytes()

    @cached_property
    def about(self) -> dict[str, Any]:
        """result.json as plain data."""
        return dict(to_json(self.record))

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The lines of values.csv."""
        assert self.path is not None
        path = self.path / "values.csv"
        csv.field_size_limit(max(csv.field_size_limit(), min(path.stat().st_size, 2**31 - 1)))
        with path.open(encoding="utf-8-sig", newline="") as file:
            try:
                return [
                    {
                        name: _READERS.get(name, _number)((_NOT_IN_FORMAT_1 | line)[name])
                        for name in COLUMNS
                    }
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
    def program(self) -> Program:
        """The chosen prompt, as `predict` uses it."""
        record = self.record
        layout = Layout(record.task, bool(record.settings.chat), record.system_role, record.words)
        rule = Restricted(record.offsets) if record.task.labels else Generated()
        return Program(layout, record.examples.prompt, record.answer_tokens, rule)

    def program_for(self, mode: str) -> Program:
        if mode not in self.record.modes:
            raise InputError(
                f"this run has no mode {mode!r}; it has {', '.join(self.record.modes)}"
            )
        if mode != "prompt" and mode not in self._programs:
            data = self.file(folder.PROGRAMS[mode])
            self._programs[mode] = storage.from_bytes(data, self.program.layout)
        return self._programs.get(mode, self.program)

    @cached_property
    def scores(self) -> "pd.DataFrame":
        """A line for each call of the search: its prompt, its query and the labels' logits."""
        import pandas as pd

        calls = pd.read_parquet(io.BytesIO(self.file(folder.CALLS)))
        return calls.assign(prompt=[tuple(rows.tolist()) for rows in calls.prompt])

    @cached_property
    def predictions(self) -> list[dict[str, str]]:
        """The default mode's answers on the test rows, or else on held-out ones."""
        if not (
            self.task.labels and any(e.name == self.record.mode for e in self.record.comparison)
        ):
            return []
        name = folder.PREDICTIONS["test" if self.record.compared_on == "test" else "held-out"]
        text = self.file(name).decode("utf-8-sig")
        csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
        lines = csv.DictReader(io.StringIO(text, newline=""))
        return [{key: cells.unguard(cell) for key, cell in line.items()} for line in lines]

    @property
    def messages(self) -> list[dict[str, str]]:
        """The chosen prompt as chat messages, up to the query."""
        layout = self.program.layout
        return [turn._asdict() for turn in layout.turns(layout.pairs(self.demonstrations))]

    @property
    def task(self) -> Task:
        return self.record.task

    @property
    def demonstrations(self) -> list[Example]:
        """The chosen prompt's examples, in order."""
        return self.record.examples.prompt

    @property
    def stable_set(self) -> list[Example]:
        return self.record.examples.stable_set

    @property
    def signal(self) -> bool:
        return self.record.signal

    @property
    def tokens(self) -> int:
        return self.record.tokens


_NOT_IN_FORMAT_1 = {"label_doubt": "", "suggested_label": ""}


def _number(cell: str) -> float:
    return float(cell) if cell else math.nan


_READERS: dict[str, Any] = {
    "row": int,
    "shown": int,
    "text": cells.unguard,
    "label": cells.unguard,
    "suggested_label": cells.unguard,
}
