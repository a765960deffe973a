"""A run's programs beside the simple things that a user could do instead, on rows that they did
not learn from; and the choice of the mode that `predict` uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ameicl.data.splits import classes_of
from ameicl.data.task import Example
from ameicl.programs.neighbours import vote_only
from ameicl.programs.program import Program, Restricted
from ameicl.run.record import Entry
from ameicl.scoring.apply import Outcome, apply, apply_random, rows_of, tokens_for
from ameicl.scoring.generation import apply_generated
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.survey import Survey
from ameicl.valuation.objectives import ACCURACY, BALANCED_ACCURACY, MACRO_F1, MEAN_SCORE, Objective
from ameicl.valuation.sampling import stratified_order

NAMES = (
    *("majority", "tfidf", "embedding", "zero-shot", "random", "yours"),
    *("generated", "prompt", "neighbours", "readout"),
)
MODES = ("readout", "prompt", "neighbours")  # the first stands unless another is shown to beat it
_LEARNED = ("tfidf", "embedding", "neighbours", "readout")
_CLEAR_LEAD = 1.0  # standard errors
_RANDOM_PROMPTS = 64  # on a test file
_CALLS_PER_PROMPT = 8  # under a random prompt, on held-out rows
_FEWEST_ROWS, _MOST_ROWS = 10, 400  # held out
_MOST_TEST_ROWS = 2000  # for what is only compared with


@dataclass(frozen=True, eq=False)
class Measurement:
    outcome: Outcome
    rows: np.ndarray  # which of the queries the outcome is of
    tokens_per_row: float
    invalid: float | None = None  # percent of generated answers that are no label
    vote: float | None = None  # accuracy of the neighbours' labels alone


@dataclass(frozen=True, eq=False)
class Comparison:
    pool: FittedPool
    objective: Objective
    programs: Mapping[str, Program]  # by name; `measure` derives the others
    survey: Survey | None
    seed: int

    @property
    def names(self) -> list[str]:
        derived = ["zero-shot", "random"] * bool(self.pool.shots)
        derived += ["majority", "generated"] * bool(self.pool.layout.answers)
        return [name for name in NAMES if name in self.programs or name in derived]

    @cached_property
    def _known_texts(self) -> set[str]:
        splits = self.pool.splits
        return {
            row.content for row in (*splits.dev, *(splits.candidates[i] for i in splits.trusted))
        }

    def _program(self, name: str) -> Program:
        plain = replace(self.programs["prompt"], rule=Restricted())
        bare = replace(plain, demonstrations=[]) if name == "zero-shot" else plain
        return self.programs.get(name, bare)

    def measure(
        self, name: str, queries: Sequence[Example], rows: np.ndarray, held_out: bool
    ) -> Measurement:
        """With `held_out`, the queries are the pool's own."""
        pool, scorer, asked = self.pool, self.pool.scorer, [queries[i] for i in rows.tolist()]
        program = self._program(name)
        invalid = vote = None
        if name == "majority":
            counts = np.bincount(pool.problem.gold, minlength=pool.problem.classes)
            outcome = self._given(np.broadcast_to(counts, (len(asked), len(counts))), asked)
        elif held_out and self.survey and name in self.survey.held_out:
            outcome = self._given(self.survey.held_out[name][rows], asked)
        elif name == "random":
            outcome = apply_random(scorer, self._random_programs(len(asked), held_out), asked)
        elif name == "generated":
            outcome, no_label = apply_generated(scorer, program, asked)
            invalid = 100 * float(no_label[outcome.counted].sum() / max(outcome.counted.sum(), 1))
        else:
            outcome = apply(scorer, program, asked, held_out)
        if not held_out and name in _LEARNED:  # a test row that it learned from would flatter it
            unseen = [query.content not in self._known_texts for query in asked]
            outcome = replace(outcome, counted=outcome.counted & unseen)
        if name == "neighbours" and pool.layout.answers and not pool.layout.task.multiple_choice:
            alone = replace(
                apply(scorer, vote_only(program), asked, held_out), counted=outcome.counted
            )
            vote = alone.score(ACCURACY) if alone.counted.any() else None
        tokens = 0 if name == "majority" else tokens_for(scorer, program, asked, held_out)
        return Measurement(outcome, rows, tokens / len(asked), invalid, vote)

    def _random_programs(self, queries: int, held_out: bool) -> list[Program]:
        count = -(-queries // _CALLS_PER_PROMPT) if held_out else _RANDOM_PROMPTS
        prompts = self.pool.random_prompts(np.random.default_rng([self.seed, 3]), count)
        return list(map(self.pool.program, prompts))

    def _cost(self, name: str, rows: np.ndarray) -> float:
        """The most that measuring on these held-out rows computes."""
        pool, asked = self.pool, [self.pool.queries[i] for i in rows.tolist()]
        calls = rows_of(pool.scorer, self._program(name), asked, held_out=True)
        if name == "random":
            calls += [(each, asked[:1]) for each in self._random_programs(len(asked), True)]
        passes = 3 if name == "generated" else 1  # a draft, its check, and another where it fails
        return passes * pool.scorer.cost(calls, pool.counts_necessary)

    def _given(self, logits: np.ndarray, queries: Sequence[Example]) -> Outcome:
        labelled = np.array([bool(query.label) for query in queries])
        return Outcome(logits, classes_of(self.pool.layout.task, queries), labelled)

    def held_out(
        self, names: Sequence[str], used: np.ndarray, tokens: float
    ) -> dict[str, Measurement]:
        """Measure on the pool's labelled rows, within about `tokens`. What is cross-validated gets
        all rows; the rest get a sample, starting with rows that the search has not `used`."""
        pool, gold, rng = self.pool, self.pool.problem.gold, np.random.default_rng([self.seed, 4])
        free = [n for n in names if n == "majority" or (self.survey and n in self.survey.held_out)]
        everyone = np.arange(len(gold))
        found = {name: self.measure(name, pool.queries, everyone, True) for name in free}
        unused, shares = np.setdiff1d(everyone, used), np.bincount(gold)
        order = unused[stratified_order(rng, gold[unused], shares)] if len(unused) else unused
        if len(order) < 3 * _FEWEST_ROWS:
            order = stratified_order(rng, gold)
        sample = order[:_MOST_ROWS]
        paid = [name for name in names if name not in free]
        shares_left, limit = sum(map(_share, paid)), pool.scorer.usage.tokens + tokens
        for name in paid:  # what one leaves goes to the next
            allowed = (limit - pool.scorer.usage.tokens) * _share(name) / shares_left
            shares_left -= _share(name)
            count, fewest = len(sample), min(_FEWEST_ROWS, len(sample))
            while count >= fewest and (cost := self._cost(name, sample[:count])) > allowed:
                count = min(count - 1, int(count * allowed / cost))
            if count >= fewest:
                found[name] = self.measure(name, pool.queries, sample[:count], True)
        return {
            name: found[name]
            for name in names
            if name in found and found[name].outcome.counted.any()
        }

    def on_test(self, test: Sequence[Example], whole: Sequence[str]) -> dict[str, Measurement]:
        """The programs named in `whole` get every row of a large file, and the rest a sample."""
        everyone = np.arange(len(test))
        some = np.sort(np.random.default_rng(0).permutation(everyone)[:_MOST_TEST_ROWS])
        found = (
            (name, self.measure(name, test, everyone if name in whole else some, False))
            for name in self.names
        )
        return {name: each for name, each in found if each.outcome.counted.any()}

    def ranked_modes(self, held_out: Mapping[str, Measurement]) -> list[str]:
        """Best first. Those that were not measured come after the fixed prompt."""
        measured = [mode for mode in MODES if mode in held_out]
        ranked: list[str] = []
        while measured:
            best = measured[0]
            for rival in measured[1:]:
                best = rival if self._lead(held_out[rival], held_out[best]) > _CLEAR_LEAD else best
            ranked.append(best)
            measured.remove(best)
        others = (mode for mode in ("prompt", *MODES) if mode in self.programs)
        return list(dict.fromkeys([*ranked, *others]))

    def _lead(self, ours: Measurement, theirs: Measurement) -> float:
        """In standard errors, on the rows that count for both."""
        counted = [m.rows[m.outcome.counted] for m in (ours, theirs)]
        _, *places = np.intersect1d(*counted, return_indices=True)
        a, b = (
            m.outcome.logits[m.outcome.counted][at]
            for m, at in zip((ours, theirs), places, strict=True)
        )
        return self.objective.paired_test(a, b, ours.outcome.gold[ours.outcome.counted][places[0]])

    def entry(self, name: str, found: Measurement) -> Entry:
        outcome, counted = found.outcome, found.outcome.counted
        objectives = {
            "accuracy": ACCURACY,
            "macro_f1": MACRO_F1,
            "balanced_accuracy": BALANCED_ACCURACY,
        }
        figures: dict[str, Any] = {}
        for key, each in (
            objectives if self.pool.layout.answers else {"accuracy": MEAN_SCORE}
        ).items():
            figures[key] = outcome.score(each)
            figures[f"{key}_interval"] = each.interval(
                outcome.logits[counted], outcome.gold[counted]
            )
        return Entry(
            name,
            rows=int(counted.sum()),
            tokens_per_row=round(found.tokens_per_row, 1),
            invalid=found.invalid,
            vote_accuracy=found.vote,
            **figures,
        )


def _share(name: str) -> int:
    """Of the tokens for held-out rows. Neighbours share no prompt, so each row costs far more."""
    return {"neighbours": 6, "prompt": 2, "generated": 2}.get(name, 1)
