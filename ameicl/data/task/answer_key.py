"""How a column of answers names the right options: one reading holds for all its rows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_lowercase

from ameicl.data.task.labels import is_code, label_key
from ameicl.data.task.options import Options, split_marker
from ameicl.errors import InputError

_TYPOS = 0.1  # the share of rows that a reading may miss and still be what was meant
_WRAPPING = re.compile(r"^(option|choice|answer)[ _:]*|[()\[\]]")


def _among(answer: str, names: Sequence[str]) -> int | None:
    if answer in names:  # options may differ in case alone
        return names.index(answer)
    key = label_key(answer)
    return next((index for index, name in enumerate(names) if label_key(name) == key), None)


@lru_cache(4096)
def _bare(answer: str) -> str:
    """`(B)` and `Option B` as `b`."""
    return _WRAPPING.sub("", label_key(answer))


def _by_name(answer: str, options: Options) -> int | None:
    return _among(answer if answer in options.names else _bare(answer), options.names)


def _by_letter(answer: str, options: Options) -> int | None:
    key = _bare(answer)
    index = ascii_lowercase.find(key, 0, len(options.texts)) if len(key) == 1 else -1
    return None if index < 0 else index


def _by_text(answer: str, options: Options) -> int | None:
    if (index := _among(answer, options.texts)) is not None:
        return index
    marker, text = split_marker(answer)
    return _among(text, options.texts) if marker else None


def _by_number(answer: str, options: Options, first: int) -> int | None:
    key = label_key(answer)
    index = int(key) - first if len(key) < 4 and key.isdecimal() else -1
    return index if 0 <= index < len(options.texts) else None


def _by_letter_or_text(answer: str, options: Options) -> int | None:
    found = {_by_letter(answer, options), _by_text(answer, options)} - {None}
    return found.pop() if len(found) == 1 else None


READINGS: dict[str, Callable[[str, Options], int | None]] = {
    "name": _by_name,
    "letter": _by_letter,
    "text": _by_text,
    "from-0": lambda answer, options: _by_number(answer, options, 0),
    "from-1": lambda answer, options: _by_number(answer, options, 1),
    "mixed": _by_letter_or_text,
}


@dataclass(frozen=True, eq=False)
class AnswerKey:
    source: str  # for messages
    rows: dict[int, tuple[str, Options]]  # those with an answer
    strings: bool  # the source has numbers, and the answers are strings all the same

    def fits(self, reading: str, misses: float = 0.0) -> bool:
        """Whether the reading finds an option in all rows but this share."""
        read, allowed = READINGS[reading], misses * len(self.rows)
        for answer, options in self.rows.values():
            if read(answer, options) is None and (allowed := allowed - 1) < 0:
                return False
        return True

    @property
    def numeric(self) -> bool:
        return all(is_code(answer) for answer, _ in self.rows.values())

    def indices(self, reading: str) -> dict[int, int]:
        indices = {}
        for row, (answer, options) in self.rows.items():
            if (index := READINGS[reading](answer, options)) is None:
                how = f" (--answer-as {reading})" if self._found(reading) else ""
                raise InputError(
                    f"{self.source}, row {row}: the answer {answer[:60]!r} is not one of its "
                    f"options{how}"
                )
            indices[row] = index
        return indices

    def decide(self) -> str:
        """The only reading that fits, or else the closest, which `indices` will refuse."""
        if self.fits("name"):
            return "name"
        if self.strings and self.numeric and self.fits("text", _TYPOS):
            return "text"
        fitting = [each for each in ("letter", "text", "from-0", "from-1") if self.fits(each)]
        if not fitting:
            return max(READINGS, key=self._found)
        if "text" not in fitting and self.numeric and self.fits("text", _TYPOS):
            fitting.append("text")
        for rival in fitting[1:]:
            for row, (answer, options) in self.rows.items():
                one, other = (READINGS[each](answer, options) for each in (fitting[0], rival))
                if one is not None and other is not None and one != other:
                    raise InputError(
                        f"{self.source}, row {row}: the answer {answer[:60]!r} may mean "
                        f"{options.texts[one][:60]!r} (--answer-as {fitting[0]}) or "
                        f"{options.texts[other][:60]!r} (--answer-as {rival}); say which"
                    )
        return fitting[0]

    def following(self, reading: str | None) -> str:
        """The pool's reading, unless this file plainly has another."""
        if reading is None:  # a run that stored none took numbers from 0
            return "from-0" if self.fits("from-0") and not self.fits("text") else self.decide()
        if any(READINGS[reading](*row) is not None for row in self.rows.values()):
            return reading
        return reading if reading.startswith("from") and self.numeric else self.decide()

    def _found(self, reading: str) -> int:
        return sum(READINGS[reading](*row) is not None for row in self.rows.values())
