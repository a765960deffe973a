"""Fitting examples into the model's context window."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.errors import InputError
from ameicl.programs.layout import Layout

_GAP = " ... "
_FEWEST_TEXT_TOKENS = 4
_SEAM_TOKENS = 2  # joining two texts can add this many


@dataclass(frozen=True, eq=False)
class ContextWindow:
    """Sizes are in the engine's tokens."""

    layout: Layout
    engine: Engine

    def body_tokens(self, example: Example) -> int:
        return self.engine.count(self.layout.body(example))

    def answer_tokens(self, label: str) -> int:
        return self.engine.count(self._space + self.layout.answer(label))

    @cached_property
    def _space(self) -> str:
        return self.engine.frame(self.layout.prefix([])).space

    @cached_property
    def turn_tokens(self) -> int:
        """What a demonstration takes beyond its body and answer."""
        body = "x" if self.layout.space else "x\n"
        pair = body, self.layout.word("x")
        one, two = (self.engine.prefix_tokens(self.layout.join([pair] * n)) for n in (1, 2))
        return two - one - self.engine.count(body) - self.answer_tokens("x")

    def room(self, shown: Sequence[Example], examples: int, answer_tokens: int) -> int:
        """What is left for the body of each of `examples` more, behind those `shown`."""
        left = self.engine.info.context - self.engine.prefix_tokens(self.layout.prefix(shown))
        return left // examples - self.turn_tokens - _SEAM_TOKENS - answer_tokens

    def shots_that_fit(self, body_tokens: float, answer_tokens: int) -> int:
        """Demonstrations of this size that leave room for a query like them."""
        around = answer_tokens + self.turn_tokens + _SEAM_TOKENS
        return int((self.room([], 1, answer_tokens) + around) // (body_tokens + around)) - 1

    def fit_queries(
        self, prompts: Iterable[Sequence[Example]], queries: Sequence[Example], answer_tokens: int
    ) -> list[Example]:
        """Shorten the queries that do not fit behind the longest of the prompts."""
        room = min(self.room(prompt, 1, 0) for prompt in prompts)
        free_text = not self.layout.task.labels

        def fit(query: Example) -> Example:
            own = self.answer_tokens(query.label or "") if free_text else 0
            tokens = room - max(own, answer_tokens)
            # A byte is at most one token, so most texts need no counting.
            short = len(self.layout.body(query).encode()) < tokens
            return query if short else self.shortened(query, tokens)

        return list(map(fit, queries))

    def shortened(self, example: Example, tokens: int) -> Example:
        """The example, with the middle of its longest fields cut out until its body fits. The
        template's wording, and so the answer cue, is never touched."""
        while (size := self.body_tokens(example)) > tokens:
            # Cutting into the options would remove some, so they go last.
            name = max(
                example.fields, key=lambda k: len(example.fields[k]) / (1 + 9 * (k == "options"))
            )
            text = example.fields[name]
            own = self.engine.count(text)
            if own <= _FEWEST_TEXT_TOKENS or (
                name == "options" and self.layout.task.multiple_choice
            ):
                raise InputError(
                    f"row {example.row} needs more than the {tokens} tokens that the context "
                    "window leaves for each example; use fewer shots or a shorter template"
                )
            others = len(example.fields) > 1
            share = max((own - size + tokens - 2) / own, 0.5 if others else 0.0)
            keep = min(int(len(text) * share), len(text) - len(_GAP) - 1)
            start, end = text[: max(keep * 2 // 3, 1)], text[len(text) - max(keep // 3, 1) :]
            cut = (
                re.sub(r"(?<=\S)\s+\S{0,20}$", "", start) + _GAP + re.sub(r"^\S{0,20}\s+", "", end)
            )
            if len(cut) >= len(text):
                raise InputError(f"row {example.row} cannot be shortened to {tokens} tokens")
            example = replace(example, fields=example.fields | {name: cut})
        return example
