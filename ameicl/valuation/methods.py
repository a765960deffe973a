"""The valuation methods by name, behind one interface."""

from typing import ClassVar, Protocol

from ameicl.errors import InputError
from ameicl.valuation.adaptive.method import Adaptive
from ameicl.valuation.paper import Paper
from ameicl.valuation.problem import Search, Valuation, Values


class Method(Protocol):
    """Only `search` calls the model."""

    replay_share: ClassVar[float]  # of a stated budget, if a second engine gives the directions
    updatable: ClassVar[bool]  # whether it builds on `Valuation.prior`

    def planned_tokens(self, v: Valuation) -> int:
        """What a search with no stated budget computes, or a limit that it comes close to."""

    def check_budget(self, v: Valuation, budget: int) -> None:
        """Raise BudgetTooSmall if a search cannot work within `budget` tokens."""

    def search(self, v: Valuation, budget: int | None) -> Search:
        """Score prompts within `budget` tokens, or by default within `planned_tokens`."""

    def values(self, v: Valuation, search: Search, eps: float | None, weight: float) -> Values:
        """Value every example. `weight` is the paper's lambda; eps has a default."""


METHODS: dict[str, Method] = {"adaptive": Adaptive(), "paper": Paper()}


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"unknown method {name!r}; choose {' or '.join(METHODS)}")
    return METHODS[name]
