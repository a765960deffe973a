"""A task says how records become examples: which columns, which template, which labels."""

import hashlib
import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from string import ascii_uppercase
from typing import Any

from ameicl.data.table import Table, cell_text, fold
from ameicl.data.template import Template, own_template
from ameicl.errors import InputError

log = logging.getLogger("ameicl")

MOST_CLASSES = 1000
_TEXT_NAMES = (
    *("text", "input", "sentence", "question.stem", "question stem", "question", "prompt"),
    *("review", "message", "body", "content", "utterance", "comment", "tweet", "description"),
)
_LABEL_NAMES = (
    *("label", "output", "answerKey", "answer", "class", "category", "intent", "target"),
    *("sentiment", "labels", "completion", "topic"),
)
_OPTION_NAMES = ("options", "choices", "choices.text", "question.choices", "endings")


@dataclass(frozen=True, eq=False)
class Example:
    row: int  # 0-based record number in its file
    fields: dict[str, str]  # for the template
    label: str | None
    text: str  # as it stands in the file
    options: int = 0  # how many, in multiple choice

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

    @cached_property
    def _template(self) -> Template:
        return Template(self.template or ("{text}{options}" if self.multiple_choice else "{text}"))

    @cached_property
    def index(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def columns(self, table: Table) -> dict[str, str]:
        """The column behind each template field, other than the options."""
        return {
            name: _text_column(table, self.text_column, self.label_column)
            if name == "text"
            else table.need(name)
            for name in self._template.fields
            if not (name == "options" and self.multiple_choice)
        }

    def answers(self, table: Table) -> list[str]:
        """Each record's label in the prompt's words; empty where it has none."""
        column = _label_column(table, self.label_column)
        cells = table.texts(column) if column else [""] * len(table.records)
        words = {_label_key(raw): word for raw, word in self.label_words.items()}
        return [words.get(_label_key(cell), cell.strip()) for cell in cells]

    def examples(self, table: Table, labelled: bool = True) -> list[Example]:
        """One for each record. Without `labelled`, labels are not read."""
        cells = {name: table.texts(column) for name, column in self.columns(table).items()}
        answers = self.answers(table) if labelled else [""] * len(table.records)
        if self.text_column and "text" in cells and not table.find(self.text_column):
            log.info("%s: the text is in the column %r", table.name, self.columns(table)["text"])
        choices = _options(table) if self.multiple_choice else None
        if self.multiple_choice and choices is None:
            raise InputError(f"{table.name} has no column of options; it has {table.listing}")
        known = {_label_key(label): label for label in self.labels}
        examples = []
        for row, answer in enumerate(answers):
            fields = {name: self._template.field_of(texts[row]) for name, texts in cells.items()}
            text = " | ".join(texts[row].strip() for texts in cells.values())
            _check_unicode(text + answer, table, row)
            options = choices[row] if choices else {}
            if choices and any(fields.values()):
                lettered = zip(ascii_uppercase, options.values(), strict=False)
                fields["options"] = "\n".join(f"{letter}. {each}" for letter, each in lettered)
                text += "\n" + fields["options"]
                answer = answer and _letter(answer, options, table, row)
            if answer and self.labels and _label_key(answer) not in known:
                raise InputError(
                    f"{table.name}, row {row}: the label {answer[:60]!r} has no example in the "
                    f"pool, whose labels are {', '.join(self.labels[:12])}; --labels can map it"
                )
            label = known.get(_label_key(answer), answer) or None
            examples.append(Example(row, fields, label, text, len(options)))
        return examples


def infer_task(
    tables: Sequence[Table],
    labelled: Table,
    free_text: bool | None,
    template: str | None = None,
    instruction: str | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    label_words: Mapping[Any, str] | None = None,
) -> Task:
    """Work out the task from the pool and dev `tables`; its labels are those of `labelled`."""
    pool = tables[0]
    if text_column:
        pool.need(text_column)
    column = labelled.need(label_column) if label_column else _label_column(labelled, None)
    if column is None:
        raise InputError(
            f"cannot tell which column of {labelled.name} holds the label; name one of "
            f"{labelled.listing} with --label-column"
        )
    choices = [each for each in _options(pool) or [] if each]
    multiple_choice = len({tuple(each.values()) for each in choices}) > 1
    if template is not None:
        template = Template(template).without_answer("label", column).source
        if multiple_choice and "options" not in Template(template).fields:
            raise InputError("the rows have options of their own; put {options} in the template")
    elif not multiple_choice:
        found = (_own_template(table, text_column, label_column) for table in tables)
        template = next((each.source for each in found if each), None)
    words = {cell_text(raw): word.strip() for raw, word in (label_words or {}).items()}
    task = Task(template, (), multiple_choice, instruction, text_column, column, words)
    if "text" in task._template.fields:
        task = replace(task, text_column=task.columns(pool)["text"])
        if task.text_column == column:
            raise InputError(f"the column {column!r} cannot be both the text and the label")
    if multiple_choice:
        if (most := max(map(len, choices))) > len(ascii_uppercase):
            raise InputError(f"a row has {most} options, and the limit is {len(ascii_uppercase)}")
        return replace(task, labels=tuple(ascii_uppercase[:most]))
    answers = list(filter(None, task.answers(labelled)))
    spellings: dict[str, str] = {}
    for spelling, _ in sorted(Counter(answers).items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(_label_key(spelling), spelling)
    if _label_key(column) in spellings and fold(column) not in map(fold, _LABEL_NAMES):
        raise InputError(
            f"{labelled.name} seems to have no header row; add one, such as text,label"
        )
    if free_text is None:
        free_text = len(spellings) > max(10, 0.6 * len(answers))
    if free_text:
        return task
    if not 2 <= len(spellings) <= MOST_CLASSES:
        raise InputError(
            f"the column {column!r} of {labelled.name} has {len(spellings)} different labels; "
            f"a task needs 2 to {MOST_CLASSES}"
        )
    stated = [_label_key(words.get(o, o)) for o in choices[0].values()] if choices else []
    if missing := [key for key in stated if key not in spellings]:
        raise InputError(f"{labelled.name} has no example of the class {missing[0]!r}")
    order = dict.fromkeys([*stated, *sorted(spellings)])
    return replace(task, labels=tuple(spellings[key] for key in order))


def _label_key(label: str) -> str:
    """Equal for labels that differ in case, space, character width or a final full stop."""
    key = " ".join(unicodedata.normalize("NFKC", label).split()).casefold()
    return key.removesuffix(".") if key[-2:-1].isalpha() else key


def _check_unicode(text: str, table: Table, row: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{table.name}, row {row} is not valid Unicode: {error.reason}") from None


def _only(table: Table, names: Sequence[str], what: str, other: str | None = None) -> str | None:
    """The column with one of the usual names. The first two names win over any others."""
    found = [c for c in dict.fromkeys(map(table.find, names)) if c and c != other]
    if len(found) > 1 and not table.find(*names[:2]):
        raise InputError(
            f"{table.name} has both {found[0]!r} and {found[1]!r}; choose with --{what}-column"
        )
    return found[0] if found else None


def _label_column(table: Table, name: str | None) -> str | None:
    if column := (name and table.find(name)) or _only(table, _LABEL_NAMES, "label"):
        return column
    if name is None and len(table.columns) == 2:
        if text := table.find(*_TEXT_NAMES):
            return next(column for column in table.columns if column != text)
        few, many = sorted(table.columns, key=lambda column: len(set(table.texts(column))))
        if 2 * len(set(table.texts(few))) <= len(set(table.texts(many))):
            return few
    return None


def _text_column(table: Table, name: str | None, label_column: str | None) -> str:
    if name and (column := table.find(name)):
        return column
    label = _label_column(table, label_column)
    others = [column for column in table.columns if column != label]
    if column := _only(table, _TEXT_NAMES, "text", label) or (
        others[0] if len(others) == 1 else None
    ):
        return column
    raise InputError(
        f"cannot tell which column of {table.name} holds the text; name one of {table.listing} "
        "with --text-column"
    )


def _own_template(
    table: Table, text_column: str | None, label_column: str | None
) -> Template | None:
    column = _text_column(table, text_column, label_column)
    is_dataicl = {"input", "output", "options", "task"} <= set(map(fold, table.columns))
    return own_template(table.texts(column), is_dataicl)


def _options(table: Table) -> list[dict[str, str]] | None:
    """Each row's options, by the name that its answer may use for them."""

    def named(cell: Any, names: Any) -> dict[str, str]:
        if isinstance(cell, str) and cell.startswith('["'):  # a list, saved to CSV as JSON
            cell = json.loads(cell)
        if not isinstance(cell, list):
            return {}
        if cell and isinstance(cell[0], dict):
            names, cell = [o.get("label") for o in cell], [o.get("text") for o in cell]
        keys = names if isinstance(names, list) and all(names) else range(len(cell))
        return {str(key): cell_text(each).strip() for key, each in zip(keys, cell, strict=True)}

    if column := table.find(*_OPTION_NAMES):
        try:
            options = [named(r.get(column), r.get("choices.label")) for r in table.records]
        except ValueError as error:
            raise InputError(
                f"the column {column!r} of {table.name} is malformed: {error}"
            ) from None
        return options if any(options) else None
    lettered = {x: table.find(x, f"option {x}", f"choice {x}") for x in ascii_uppercase}
    if not (lettered["A"] and lettered["B"] and lettered["C"]):
        return None
    cells = {letter: table.texts(name) for letter, name in lettered.items() if name}
    rows = range(len(table.records))
    return [
        {x: texts[row].strip() for x, texts in cells.items() if texts[row].strip()} for row in rows
    ]


def _letter(answer: str, options: dict[str, str], table: Table, row: int) -> str:
    """An answer may give an option's own name or 0-based number, its letter or its text."""
    for names in (options, ascii_uppercase[: len(options)], options.values()):
        keys = list(map(_label_key, names))
        if _label_key(answer) in keys:
            return ascii_uppercase[keys.index(_label_key(answer))]
    raise InputError(
        f"{table.name}, row {row}: the answer {answer[:60]!r} is not one of its options"
    )
