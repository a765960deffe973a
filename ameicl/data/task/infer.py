"""Work out the task that a pool describes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from ameicl.data.table import Table, cell_text, fold
from ameicl.data.task.annotations import annotated
from ameicl.data.task.answer_key import READINGS, AnswerKey
from ameicl.data.task.columns import (
    LABEL_NAMES,
    find_label_column,
    find_text_column,
    input_template,
)
from ameicl.data.task.examples import Task, answer_key
from ameicl.data.task.labels import (
    MOST_CLASSES,
    check_classes,
    class_spellings,
    in_words,
    is_code,
    label_key,
    read_labels,
)
from ameicl.data.task.options import OptionColumns, find_options, unnamed_options
from ameicl.data.template import Template, own_template
from ameicl.errors import InputError


def infer_task(
    tables: Sequence[Table],
    labelled: Table,
    free_text: bool | None,
    template: str | None = None,
    instruction: str | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    label_words: Mapping[Any, str | None] | None = None,
    answer_as: str | None = None,
) -> Task:
    """Work out the task from the pool and dev `tables`; its labels are those of `labelled`."""
    sources = {table: annotated(table, label_column) for table in {*tables, labelled}}
    if instruction is None:
        instruction = sources[tables[0]].instruction
    tables, labelled = [sources[table].table for table in tables], sources[labelled].table
    pool = tables[0]
    column = labelled.need(label_column) if label_column else find_label_column(labelled, None)
    if column is None:
        raise InputError(
            f"cannot tell which column of {labelled.name} holds the label; name one of "
            f"{labelled.listing} with --label-column"
        )
    if template is not None:
        template = Template(template).without_answer("label", column).source
    text_column = text_column and pool.need(text_column)
    words = {cell_text(raw): cell_text(word).strip() for raw, word in (label_words or {}).items()}
    task = Task(template, (), False, instruction, text_column, column, words)
    labels = read_labels(labelled, column, bool(free_text))
    answers = in_words(labels, words)

    choices = find_options(pool)
    own = choices if labelled is pool else choices and find_options(labelled)
    key = answer_key(labelled, column, answers, own) if own else None
    if choices and _is_multiple_choice(task, pool, choices, key, answer_as):
        if free_text:
            raise InputError(
                f"{pool.name} is multiple choice, which is scored by accuracy; leave out --metric"
            )
        task = _with_options(task, choices, answer_as or (key.decide() if key else None))
        if key and answer_as:
            key.indices(answer_as)
        return _with_text(task, tables, choices.columns)
    if answer_as:
        raise InputError(f"--answer-as is for multiple choice, and {pool.name} has no options")
    if not (template or text_column) and (unnamed := unnamed_options(labelled, answers)):
        raise InputError(
            f"the column {unnamed!r} of {labelled.name} seems to hold options; rename it "
            "'options', or leave it out with --text-column"
        )
    listed = choices if choices and choices.listed else None
    task = _with_text(task, tables, listed.columns if listed else [])

    spellings = class_spellings(answers)
    if label_key(column) in spellings and fold(column) not in map(fold, LABEL_NAMES):
        raise InputError(
            f"{labelled.name} seems to have no header row; add one, such as text,label"
        )
    if free_text is None:
        free_text = len(spellings) > max(10, 0.6 * sum(map(bool, answers)))
    if free_text:
        return task
    check_classes(labelled, labels, words)
    if not 2 <= len(spellings) <= MOST_CLASSES:
        verdicts = "answer" in labelled.columns and "reject" in labelled.texts("answer")
        raise InputError(
            f"the column {column!r} of {labelled.name} has {len(spellings)} different labels; "
            f"a task needs 2 to {MOST_CLASSES}"
            + ("; --label-column answer makes accept and reject the classes" if verdicts else "")
        )
    options = next(row.texts for row in listed.rows if row.texts) if listed else ()
    stated = list(map(label_key, filter(None, in_words(options, words))))
    if missing := [each for each in stated if each not in spellings]:
        raise InputError(f"{labelled.name} has no example of the class {missing[0]!r}")
    order = dict.fromkeys([*stated, *sorted(spellings)])
    return replace(task, labels=tuple(spellings[each] for each in order))


def _is_multiple_choice(
    task: Task, pool: Table, choices: OptionColumns, key: AnswerKey | None, answer_as: str | None
) -> bool:
    varied = len({row.texts for row in choices.rows if row.texts}) > 1
    if answer_as or (varied and choices.listed):
        return True
    fields = Template(task.template).fields if task.template else []
    in_use = {task.text_column, task.label_column, *map(pool.find, set(fields) - {"options"})}
    if key is None or in_use & set(choices.columns):
        return False
    if not varied and (key.fits("text", 0.5) or (fields and "options" not in fields)):
        return False  # the options are the classes
    fits = any(key.fits(reading, 0.25) for reading in READINGS)
    if len(choices.columns) == 1:  # text that was cut at a separator, which an option may contain
        even = len({len(row.texts) for row in choices.rows if row.texts}) == 1
        if fits and (even or key.fits("text")):
            return True
        if varied and not (task.template or task.text_column):
            raise InputError(
                f"cannot match the answers of {pool.name} to the options in "
                f'{choices.columns[0]!r}; write each cell as a list, such as ["red", "blue"], or '
                "leave the column out with --text-column"
            )
        return False
    if varied and len(choices.columns) > 2 and fold(str(task.label_column)).startswith("answer"):
        return True
    if key.numeric and len(choices.columns[0]) == 1 and not pool.find("question", "answer"):
        # Beside class codes, the columns a, b and c are often measurements.
        texts = [text for row in choices.rows[:100] for text in row.texts]
        numbers = sum(is_code(text.replace(".", "")) for text in texts)
        codes = {label_key(answer) for answer, _ in key.rows.values()}
        if 2 * numbers > len(texts) or len(codes) < len(choices.columns):
            return False
    return fits


def _with_options(task: Task, choices: OptionColumns, answer_as: str | None) -> Task:
    if task.template and "options" not in Template(task.template).fields:
        raise InputError("the rows have options of their own; put {options} in the template")
    if (most := max(len(row.texts) for row in choices.rows)) > len(ascii_uppercase):
        raise InputError(f"a row has {most} options, and the limit is {len(ascii_uppercase)}")
    letters = tuple(ascii_uppercase[:most])
    return replace(task, labels=letters, multiple_choice=True, answer_as=answer_as)


def _with_text(task: Task, tables: Sequence[Table], option_columns: list[str]) -> Task:
    """The task with its text column, and the template that its texts call for."""
    if task.template and "text" not in Template(task.template).fields:
        return task
    pool, label = tables[0], task.label_column
    text = find_text_column(pool, task.text_column, label)
    if text == label:
        raise InputError(f"the column {label!r} cannot be both the text and the label")
    template, columns = task.template, None
    if not template and not task.text_column:
        taken = [*option_columns, find_label_column(pool, label) or ""]
        columns = input_template(pool, text, taken, task.multiple_choice)
    if not (template or columns or task.multiple_choice):
        found = (_own_template(table, text, label) for table in tables)
        template = next((each.source for each in found if each), None)
    return replace(task, template=template, input_template=columns, text_column=text)


def _own_template(table: Table, text_column: str, label_column: str | None) -> Template | None:
    column = find_text_column(table, text_column, label_column)
    is_dataicl = {"input", "output", "options", "task"} <= set(map(fold, table.columns))
    return own_template(table.texts(column), is_dataicl)
