"""Examples, and the task that reads them from a table."""

import hashlib
import json
import logging
from dataclasses import dataclass, field
from functools import cached_property
from string import ascii_uppercase

from ameicl.data.table import Table
from ameicl.data.task.annotations import annotated
from ameicl.data.task.answer_key import AnswerKey
from ameicl.data.task.columns import find_label_column, find_text_column
from ameicl.data.task.labels import in_words, label_key, read_labels
from ameicl.data.task.options import OptionColumns, find_options
from ameicl.data.template import Template
from ameicl.errors import InputError

log = logging.getLogger("ameicl")


@dataclass(frozen=True, eq=False)
class Example:
    row: int  # 0-based record number in its file
    fields: dict[str, str]  # for the template
    label: str | None
    text: str  # as it stands in the file
    options: int = 0  # how many, in multiple choice
    left_out: str = ""  # why an annotation tool's label does not count, such as "rejected"

    @cached_property
    def content(self) -> str:
        """Equal for examples that read the same."""
        return "\x1f".join(" ".join(value.split()) for value in self.fields.values())

    @cached_property
    def key(self) -> str:
        """Identifies an example across versions of a pool."""
        return hashlib.sha256(json.dumps([self.fields, self.label]).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Task:
    template: str | None  # None: the default for the model
    labels: tuple[str, ...]  # empty for free-text answers
    multiple_choice: bool = False
    instruction: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    label_words: dict[str, str] = field(default_factory=dict)  # a file's label -> the prompt's
    input_template: str | None = None  # several input columns, for the default template
    answer_as: str | None = None  # how the pool's answers name their options

    @cached_property
    def _template(self) -> Template:
        options = "{options}" if self.multiple_choice else ""
        return Template(self.template or (self.input_template or "{text}") + options)

    @cached_property
    def index(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def columns(self, table: Table) -> dict[str, str]:
        """The column behind each template field, other than the options."""
        columns = {
            name: find_text_column(table, self.text_column, self.label_column)
            if name == "text"
            else table.need(name)
            for name in self._template.fields
            if not (name == "options" and self.multiple_choice)
        }
        if self.text_column and list(columns.values()).count(columns.get("text", "")) > 1:
            table.need(self.text_column)  # another field's column cannot stand in for the text
        return columns

    def file_labels(self, table: Table) -> list[str]:
        """Each record's label as its file has it; empty where it has none."""
        plain = annotated(table, self.label_column).table
        return read_labels(plain, find_label_column(plain, self.label_column), not self.labels)

    def examples(self, table: Table, labelled: bool = True) -> list[Example]:
        """One for each record. Without `labelled`, labels are not read."""
        source, numbers = annotated(table, self.label_column), table.row_numbers
        table, left_out = source.table, source.left_out if labelled else {}
        columns = self.columns(table)
        cells = {name: table.texts(column) for name, column in columns.items()}
        if self.text_column and "text" in cells and not table.find(self.text_column):
            log.info("%s: the text is in the column %r", table.name, columns["text"])
        column = find_label_column(table, self.label_column) if labelled else None
        answers = in_words(read_labels(table, column, not self.labels), self.label_words)
        choices = find_options(table) if self.multiple_choice else None
        if self.multiple_choice:
            if choices is None:
                raise InputError(f"{table.name} has no column of options; it has {table.listing}")
            answers = self._letters(table, column, answers, choices)
        known = {label_key(label): label for label in self.labels}
        examples = []
        for row, answer in enumerate(answers):
            fields = {name: self._template.field_of(texts[row]) for name, texts in cells.items()}
            text = " | ".join(texts[row].strip() for texts in cells.values())
            options = choices.rows[row].texts if choices else ()
            if choices and any(fields.values()):
                lettered = zip(ascii_uppercase, options, strict=False)
                fields["options"] = "\n".join(f"{letter}. {each}" for letter, each in lettered)
                text += "\n" + fields["options"]
            _check_unicode(text + answer, table, row)
            if answer and self.labels and label_key(answer) not in known:
                raise InputError(
                    f"{table.name}, row {row}: the label {answer[:60]!r} has no example in the "
                    f"pool, whose labels are {', '.join(self.labels[:12])}; --labels can map it"
                )
            label = (known[label_key(answer)] if answer and known else answer) or None
            why = "" if label else left_out.get(row, "")
            examples.append(Example(numbers[row], fields, label, text, len(options), why))
        return examples

    def _letters(
        self, table: Table, column: str | None, answers: list[str], choices: OptionColumns
    ) -> list[str]:
        for row, options in enumerate(choices.rows):
            if len(options.texts) > len(self.labels):
                raise InputError(
                    f"{table.name}, row {row} has {len(options.texts)} options, and the pool's "
                    f"rows have at most {len(self.labels)}"
                )
        key = answer_key(table, column, answers, choices)
        indices = key.indices(key.following(self.answer_as))
        return [self.labels[indices[r]] if r in indices else "" for r in range(len(answers))]


def answer_key(
    table: Table, column: str | None, answers: list[str], choices: OptionColumns
) -> AnswerKey:
    rows = {row: (answer, choices.rows[row]) for row, answer in enumerate(answers) if answer}
    cells = (table.records[row].get(column or "") for row in rows)
    items = (cell[0] if isinstance(cell, list) else cell for cell in cells)
    return AnswerKey(table.name, rows, choices.typed and all(isinstance(i, str) for i in items))


def _check_unicode(text: str, table: Table, row: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{table.name}, row {row} is not valid Unicode: {error.reason}") from None
