"""Chat transcripts and the exports of annotation tools, as plain columns of text and labels."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from ameicl.data.table import Table, cell_text
from ameicl.data.task.columns import LABEL_NAMES, TEXT_NAMES
from ameicl.data.task.literals import parsed
from ameicl.errors import InputError

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_VERDICTS = {"accept": "", "reject": "rejected", "ignore": "skipped", "": ""}


@dataclass(frozen=True, eq=False)
class Annotated:
    table: Table  # with the same rows as its source
    left_out: dict[int, str] = field(default_factory=dict)  # why a row's label does not count
    instruction: str | None = None


def annotated(table: Table, label_column: str | None) -> Annotated:
    for name, key, read in (
        (table.find("messages", "conversations", "conversation"), ("role", "from"), _chat),
        (table.find("annotations", "completions"), ("result",), _label_studio),
    ):
        cells = (parsed(record.get(name)) for record in table.records) if name else ()
        first = next((cell[0] for cell in cells if isinstance(cell, list) and cell), None)
        is_plain = table.find(*TEXT_NAMES) and table.find(*LABEL_NAMES)
        if name and not is_plain and any(k in each for each in _objects([first]) for k in key):
            return read(table, name)
    if "answer" in table.columns and table.find("label", "accept", "_task_hash"):
        verdicts = table.texts("answer")
        if set(verdicts) <= set(_VERDICTS):
            return _prodigy(table, verdicts, label_column and table.find(label_column))
    if "data.text" in table.columns and not table.find(*TEXT_NAMES, *LABEL_NAMES):
        return _label_studio(table, "annotations")  # none is annotated yet
    return Annotated(table)


def _objects(cell: Any) -> list[dict[str, Any]]:
    return [each for each in cell if isinstance(each, dict)] if isinstance(cell, list) else []


def _chat(table: Table, column: str) -> Annotated:
    """The user's turn is the text, and the assistant's the label unless the table has one."""
    has_label = table.find(*LABEL_NAMES)
    names = {"system": "system", "user": "text", "assistant": "reply" if has_label else "label"}
    records = []
    for row, record in enumerate(table.records):
        turns: dict[str, str] = {}
        for message in _objects(parsed(record.get(column))):
            role = cell_text(message.get("role", message.get("from"))).lower()
            name = names.get(_ROLES.get(role, role))
            content = message.get("content", message.get("value"))
            parts = [part.get("text") for part in _objects(content)] or [content]
            if name is None or name in turns or None in parts:
                raise InputError(
                    f"{table.name}, row {row}: a conversation must be one user message and its "
                    "answer, both text, with at most a system message before them"
                )
            turns[name] = "\n".join(map(cell_text, parts))
        records.append({k: cell for k, cell in record.items() if k != column} | turns)
    systems = {cell_text(record.get("system")).strip() for record in records if "text" in record}
    instruction = systems.pop() if len(systems) == 1 else None
    for record in records if instruction else ():
        record.pop("system", None)
    return Annotated(replace(table, records=records), instruction=instruction or None)


def _label_studio(table: Table, column: str) -> Annotated:
    """A task's `data` gives its columns, and each control of its annotations one more."""
    records, controls, left_out = [], set(), {}
    for row, record in enumerate(table.records):
        given = _objects(parsed(record.get(column)))
        done = [each for each in given if not each.get("was_cancelled")]
        votes = defaultdict(list)
        for annotation in [each for each in done if each.get("ground_truth")] or done:
            for result in _objects(annotation.get("result")):
                for value in _objects([result.get("value")]):
                    if choice := value.get("choices") or value.get("rating"):
                        votes[cell_text(result.get("from_name")) or "label"].append(choice)
        agreed = {name: v[0] for name, v in votes.items() if v.count(v[0]) == len(v)}
        if len(agreed) < len(votes):
            left_out[row] = "disputed"
        elif given and not done:
            left_out[row] = "skipped"
        controls |= set(votes)
        records.append((_task_data(record), agreed))
    only = min(controls) if len(controls) == 1 else None
    plain = [
        data
        | {name: agreed.get(name) for name in sorted(controls)}
        | ({"label": agreed.get(only)} if only else {})
        for data, agreed in records
    ]
    return Annotated(replace(table, records=plain), left_out)


def _task_data(record: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix("data."): cell for k, cell in record.items() if k.startswith("data.")}


def _prodigy(table: Table, verdicts: list[str], label_column: str | None) -> Annotated:
    """`answer` is the annotator's verdict on `label`, or on the options listed in `accept`."""
    left_out = {row: _VERDICTS[each] for row, each in enumerate(verdicts) if _VERDICTS[each]}
    if label_column == "answer" or not table.find("label", "accept"):  # the classes are verdicts
        skipped = {row: why for row, why in left_out.items() if why == "skipped"}
        return _without_labels(table, table.records, skipped, "answer")
    records = table.records
    if "accept" in table.columns:
        records = [_with_accepted(record) for record in records]
    return _without_labels(table, records, left_out, label_column or table.find("label") or "label")


def _with_accepted(record: dict[str, Any]) -> dict[str, Any]:
    options = _objects(parsed(record.get("options")))
    texts = {cell_text(option.get("id")): option.get("text") for option in options}
    if not isinstance(accepted := parsed(record.get("accept")), list):
        return record
    return record | {"label": [texts.get(cell_text(each)) or each for each in accepted]}


def _without_labels(
    table: Table, records: list[dict[str, Any]], left_out: dict[int, str], column: str
) -> Annotated:
    kept = [r | {column: None} if row in left_out else r for row, r in enumerate(records)]
    return Annotated(replace(table, records=kept), left_out)
