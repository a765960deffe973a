"""Race instructions and label wordings before the search, by successive halving."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ameicl.data.task import Example
from ameicl.programs.context import ContextWindow
from ameicl.programs.layout import Layout
from ameicl.programs.program import Program
from ameicl.programs.words import wordings
from ameicl.scoring.pool import FittedPool, likeliest_outside, with_outside
from ameicl.scoring.scorer import Row
from ameicl.valuation.adaptive.budget import default_budget
from ameicl.valuation.adaptive.tuning import Tuning
from ameicl.valuation.objectives import Objective
from ameicl.valuation.sampling import stratified_order

_BUDGET_SHARE = 0.1  # of the run's budget
_CALLS = 12  # under each random prompt
_PROBE_PROMPTS = 2  # that a lone wording gets, to see how much falls outside the labels
_MOST_PASSES = 4  # over the dev rows
_NOISE = 0.3  # variance added to logits, so that near misses count for something
# The search counts answers that are no label if their share lies between these. Above, generation
# is past mending, and counting them would only hide which prompts rank the labels well.
_STRAY_SHARES = (0.04, 0.9)


@dataclass(eq=False)
class _Entrant:
    instruction: str | None  # as it was given
    layout: Layout
    logits: np.ndarray  # [calls so far, classes]


def _entrants(pool: FittedPool, instructions: Sequence[str]) -> list[_Entrant]:
    task, chat = pool.splits.task, pool.layout.chat
    offered = wordings(task, [pool.splits.candidates[i] for i in pool.splits.trusted])
    return [
        _Entrant(
            instruction,
            Layout.for_engine(replace(task, instruction=instruction), pool.engine, chat, words),
            np.zeros((0, max(len(task.labels), 1))),
        )
        for instruction in dict.fromkeys([*instructions] if instructions else [task.instruction])
        for words in offered
    ]


def _sees_outside(pool: FittedPool) -> bool:
    return bool(pool.layout.answers) and pool.engine.logprobs == "exact"


def _rows(pool: FittedPool, layout: Layout, prompts: np.ndarray, queries: np.ndarray) -> list[Row]:
    """Like `pool.with_layout(layout).rows`, without fitting the examples that are not shown."""
    window = ContextWindow(layout, pool.engine)
    longest = max(map(window.answer_tokens, layout.task.labels), default=pool.answer_tokens)
    room = window.room([], pool.shots + 1, longest)
    layout = layout.with_ending(pool.engine) if _sees_outside(pool) else layout

    def fitted(examples: Sequence[Example], chosen: np.ndarray) -> list[Example]:
        return [window.shortened(examples[i], room) for i in chosen]

    return [
        (Program(layout, fitted(pool.examples, prompt), longest), fitted(pool.queries, asked))
        for prompt, asked in zip(prompts, queries, strict=True)
    ]


def _draw(pool: FittedPool, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Random prompts, and the dev rows that each is asked."""
    rng, gold = np.random.default_rng([seed, 4]), pool.problem.gold[: pool.problem.dev]
    calls, passes = min(_CALLS, len(gold)), _MOST_PASSES if pool.shots else 1
    order = np.concatenate([stratified_order(rng, gold) for _ in range(passes)])
    queries = order[: len(order) // calls * calls].reshape(-1, calls)
    return pool.random_prompts(rng, len(queries)), queries


def _cost(pool: FittedPool, entrants: Sequence[_Entrant], *calls: np.ndarray) -> int:
    rows = (_rows(pool, entrant.layout, *calls) for entrant in entrants)
    return sum(pool.scorer.cost(each, pool.counts_necessary) for each in rows)


def race_tokens(pool: FittedPool, instructions: Sequence[str], budget: int | None = None) -> int:
    """The most that `choose_wording` computes. It passes a tenth of the default budget, or of a
    smaller stated one, only where some wording would go untried."""
    return _most_tokens(pool, _entrants(pool, instructions), budget)


def _most_tokens(pool: FittedPool, entrants: Sequence[_Entrant], budget: int | None) -> int:
    # A plain model either goes on with a label, or spreads its answers too thinly to be mended.
    if len(entrants) == 1 and not (pool.layout.chat and pool.shots and _sees_outside(pool)):
        return 0
    problem = pool.problem
    longest = np.argsort(-problem.example_tokens[: problem.size])[None, : pool.shots]
    least = _cost(
        pool, entrants, longest, np.argsort(-problem.query_tokens[: problem.dev])[None, :_CALLS]
    )
    if len(entrants) == 1:
        return _PROBE_PROMPTS * least
    usual = default_budget(problem, Tuning(), np.zeros(0, int), ())
    return max(int(_BUDGET_SHARE * min(usual, budget or usual)), least)


def choose_wording(
    pool: FittedPool,
    instructions: Sequence[str],
    objective: Objective,
    seed: int,
    budget: int | None = None,
) -> tuple[FittedPool, list[tuple[str, float]]]:
    """The pool in the best wording, and the instructions' scores if several were given.

    Those are listed best first. Each is the score of random prompts on the calls that the
    instruction got before it was dropped.
    """
    entrants = _entrants(pool, instructions)
    if not (left := _most_tokens(pool, entrants, budget)):
        same = entrants[0].layout.task == pool.layout.task
        return pool if same else pool.with_layout(entrants[0].layout), []
    prompts, queries = _draw(pool, seed)
    gold, outside = pool.problem.gold[queries].ravel(), _sees_outside(pool)

    def merit(entrant: _Entrant) -> float:
        """Restricted answers and free ones count alike."""
        asked = gold[: len(entrant.logits)]
        ways = [entrant.logits, *([with_outside(entrant.logits, asked)] if outside else [])]
        return float(objective.expected(np.array(ways), asked, np.full(len(asked), _NOISE)).mean())

    racing, used = len(entrants), 0
    for rounds in range(max((racing - 1).bit_length(), 1), 0, -1):
        most = (len(prompts) - used) // rounds if len(entrants) > 1 else _PROBE_PROMPTS
        count, allowed = max(min(most, len(prompts) - used), not used), left // rounds
        while count:
            calls = prompts[used : used + count], queries[used : used + count]
            cost = _cost(pool, entrants[:racing], *calls)
            if cost <= allowed or (count == 1 and not used):
                break
            count = max(min(count - 1, count * allowed // cost), not used)
        if count:
            used, left = used + count, left - cost
            for entrant in entrants[:racing]:
                logits, _ = pool.scorer.score(_rows(pool, entrant.layout, *calls), False, outside)
                entrant.logits = np.concatenate([entrant.logits, logits])
        entrants[:racing] = sorted(entrants[:racing], key=merit, reverse=True)
        racing = -(-racing // 2)

    scores: dict[str, float] = {}
    for each in entrants if len(set(instructions)) > 1 else ():
        score = float(objective.score(each.logits, gold[: len(each.logits)]))
        scores.setdefault(str(each.instruction), score)
    winner = entrants[0]
    counts_outside = outside and _strays(winner.logits)
    chosen = replace(pool.with_layout(winner.layout), counts_outside=counts_outside)
    return chosen, list(scores.items())


def _strays(logprobs: np.ndarray) -> bool:
    share = np.mean(likeliest_outside(logprobs) > logprobs.max(axis=1))
    return bool(_STRAY_SHARES[0] < share < _STRAY_SHARES[1])
