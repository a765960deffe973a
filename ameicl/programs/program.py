"""The one object that is searched, tested, predicted with and exported."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ameicl.data.task import Example
from ameicl.programs.layout import Layout


@dataclass(frozen=True)
class Restricted:
    """The likeliest label, after `offsets` are added to the labels' logits."""

    offsets: Sequence[float] | None = None


@dataclass(frozen=True)
class Generated:
    """Whatever the model writes, greedily."""


Rule = Restricted | Generated


@dataclass(frozen=True, eq=False)
class Program:
    layout: Layout
    demonstrations: Sequence[Example]
    answer_tokens: int  # room for the longest answer
    rule: Rule = Restricted()

    def shows(self, query: Example) -> bool:
        """Whether the query is one of the demonstrations, either of which may be shortened."""
        return query.content in self._shown or " ".join(query.text.split()) in self._shown

    @cached_property
    def _shown(self) -> set[str]:
        return {t for e in self.demonstrations for t in (e.content, " ".join(e.text.split()))}
