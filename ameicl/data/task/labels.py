"""From the cells of a label column to classes."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from ameicl.data.table import Table, cell_text
from ameicl.data.task.literals import parsed
from ameicl.errors import InputError

log = logging.getLogger("ameicl")

MOST_CLASSES = 1000
_INTEGER = re.compile(r"(-?\d+)(?:\.0+)?")
_GAP = re.compile(r"n/?a|none|null|inf|#\S+|[-?.]+")
_SEPARATOR = re.compile(r"\s*[,;|#]\s*")


@lru_cache(4096)
def label_key(label: str) -> str:
    """Equal for labels that differ in case, space, character width, a final full stop or `.0`."""
    key = " ".join(unicodedata.normalize("NFKC", label).split()).casefold()
    if integer := _INTEGER.fullmatch(key):
        return integer[1]
    return key.removesuffix(".") if key[-2:-1].isalpha() else key


def is_code(label: str) -> bool:
    return bool(_INTEGER.fullmatch(label))


def read_labels(table: Table, column: str | None, free_text: bool = False) -> list[str]:
    """Each record's label; empty where it has none. Free text may well look like a list."""
    if column is None:
        return [""] * len(table.records)
    labels = []
    for row, record in enumerate(table.records):
        # Label Studio's flat exports wrap several labels as {"choices": [...]}.
        typed = record.get(column, record.get(f"{column}.choices"))
        cell = typed if free_text else parsed(typed)
        if isinstance(cell, dict):
            cell = cell.get("choices")
        if isinstance(cell, list):
            items = list(dict.fromkeys(map(cell_text, cell)))
            if len(items) > 1:
                raise _several(table, row, ", ".join(items))
            labels.append("".join(items).strip())
        else:
            labels.append(cell_text(typed).strip())
    return labels


def in_words(labels: Sequence[str], words: Mapping[str, str]) -> list[str]:
    by_key = {label_key(raw): word for raw, word in words.items()}
    return [by_key.get(label_key(label), label) for label in labels] if words else list(labels)


def class_spellings(labels: Sequence[str]) -> dict[str, str]:
    """The commonest spelling of each class, by its key."""
    spellings: dict[str, str] = {}
    for spelling, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(label_key(spelling), spelling)
    spellings.pop("", None)
    if all(map(is_code, spellings)):  # pandas writes 1.0 for 1 if the column has a gap
        return {key: key if "." in typed else typed for key, typed in spellings.items()}
    return spellings


def check_classes(table: Table, labels: Sequence[str], words: Mapping[str, str]) -> None:
    """Refuse a label that may be no class, unless the user has mapped it."""
    keys = set(map(label_key, set(labels))) - {""}
    unmapped = keys - set(map(label_key, [*words, *words.values()]))
    named = any(
        is_code(label_key(raw)) and word and not is_code(word) for raw, word in words.items()
    )
    if named and (codes := sorted(filter(is_code, unmapped))):
        raise InputError(
            f"--labels has no word for the code {codes[0]} in {table.name}; add {codes[0]}=WORD, "
            f"or {codes[0]}= to leave those rows unlabelled"
        )
    if doubtful := _placeholders(keys) & unmapped:
        label = next(label for label in labels if label_key(label) in doubtful)
        raise InputError(
            f"the label {label} in {table.name} may be a class or mean that a row has none; pass "
            f"--labels='{label}=' to leave those rows unlabelled, or --labels='{label}={label}' "
            "to keep the class"
        )
    parts = {key: frozenset(_SEPARATOR.split(key)) for key in unmapped}
    orders = Counter(parts.values())
    for key in sorted(unmapped):
        if len(parts[key]) > 1 and (parts[key] <= keys or orders[parts[key]] > 1):
            row = list(map(label_key, labels)).index(key)
            raise _several(table, row, labels[row])


def _placeholders(keys: set[str]) -> set[str]:
    """Labels that people and programs write for "no label". Of two labels, neither can be one."""
    if len(keys) < 3:
        return set()
    found = keys & {"nan", "<na>"}  # a gap that pandas turned into text
    if sum(key.startswith("-") and is_code(key) for key in keys) == 1:
        found |= keys & {"-1"}
    gaps = set(filter(_GAP.fullmatch, keys))
    if len(keys - gaps) > 1 and all(map(is_code, keys - gaps)):
        found |= gaps
    return found


def check_map(words: Mapping[str, str], labels: Collection[str]) -> None:
    """Compare `--labels` with the labels of all of a run's files."""
    keys = {label_key(label): label for label in sorted(labels) if label}
    unused = [raw for raw in words if label_key(raw) not in keys]
    new_words = {label_key(word) for word in words.values() if word} - set(keys)
    if len(unused) == len(words) and new_words:
        raise InputError(
            f"--labels maps {_listing(unused)}, but the labels are {_listing(keys.values())}"
        )
    if unused:
        log.warning("--labels maps %s, which no row has", _listing(unused))
    mapped = set(map(label_key, [*words, *words.values()]))
    if new_words and (rest := [label for key, label in keys.items() if key not in mapped]):
        log.warning("--labels has no word for %s, so the file's own is used", _listing(rest))


def _listing(labels: Collection[str]) -> str:
    return ", ".join(repr(label[:40]) for label in list(labels)[:12])


def _several(table: Table, row: int, labels: str) -> InputError:
    return InputError(
        f"{table.name}, row {row} has several labels ({labels[:60]}); give each row one, or make "
        "a yes/no column for each label and choose it with --label-column"
    )
