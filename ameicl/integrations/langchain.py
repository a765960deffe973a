"""A LangChain example selector for the mode `neighbours`."""

from typing import Any

from langchain_core.example_selectors import BaseExampleSelector

from ameicl.data.task import Example
from ameicl.errors import InputError
from ameicl.integrations.export import field_names
from ameicl.programs.neighbours import NeighboursProgram
from ameicl.run.result import Run


class NeighboursSelector(BaseExampleSelector):
    """Selects a query's nearest rows of a run's pool, nearest last, less the doubtful and harmful
    ones. An example has the template's fields, named as in the exports, and `answer`."""

    def __init__(self, result: Run) -> None:
        program = result.program_for("neighbours")
        assert isinstance(program, NeighboursProgram)
        self._program, self._names = program, field_names(result)

    def select_examples(self, input_variables: dict[str, str]) -> list[dict[str, Any]]:
        if missing := [name for name in self._names.values() if name not in input_variables]:
            raise InputError(f"the selector needs the input {missing[0]!r}")
        fields = {field: input_variables[name] for field, name in self._names.items()}
        program, query = self._program, Example(0, fields, None, " | ".join(fields.values()))
        rows = (program.rows[at] for at in reversed(program.nearest([query]).of(0)))
        return [
            {name: row.fields[field] for field, name in self._names.items()}
            | {"answer": program.layout.word(str(row.label))}
            for row in rows
        ]

    def add_example(self, example: dict[str, str]) -> None:
        raise InputError("add the row to the pool, and run `ameicl value --update`")
