"""The one object that is searched, tested, predicted with and exported."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.programs.layout import Layout


@dataclass(frozen=True)
class Restricted:
    """The likeliest label, after `offsets` are added to the labels' logits."""

    offsets: Sequence[float] | None = None


@dataclass(frozen=True)
class Generated:
    """Whatever the model writes, greedily."""


Rule = Restricted | Generated


def plain_text(example: Example) -> str:
    """Equal for rows with the same text, even where one has been shortened."""
    return " ".join(example.text.split())


@dataclass(frozen=True, eq=False)
class Program:
    """A fixed prompt. `NeighboursProgram` and `LinearProgram` are the other kinds."""

    layout: Layout
    demonstrations: Sequence[Example]
    answer_tokens: int  # room for the longest answer
    rule: Rule = Restricted()

    def needs(self, engine: Engine) -> str | None:
        """What the engine lacks for this program, in a few words."""
        return None

    def shows(self, query: Example) -> bool:
        """Whether the query is one of the demonstrations, either of which may be shortened."""
        return query.content in self._shown or plain_text(query) in self._shown

    @cached_property
    def _shown(self) -> set[str]:
        return {t for e in self.demonstrations for t in (e.content, plain_text(e))}
