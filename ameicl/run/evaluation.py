"""Apply prompts to rows that played no part in choosing them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ameicl.data.splits import classes_of, is_empty
from ameicl.data.task import Example
from ameicl.engine.job import length
from ameicl.errors import InputError
from ameicl.run.scoring import Row, Scoring
from ameicl.valuation.utility import hits

_QUERIES_PER_ROW = 256
_CALLS_PER_RANDOM_PROMPT = 16


def fit_queries(
    scoring: Scoring, prompts: Sequence[Sequence[Example]], examples: Sequence[Example]
) -> tuple[list[Example], int]:
    """Shorten the examples that do not fit behind the longest prompt; also says how many."""
    prompter = scoring.prompter
    longest = max(prompter.count(prompter.prefix(prompt)) for prompt in prompts)
    room = scoring.engine.info.context - longest - length(prompter.encoder.bos)
    room -= prompter.turn_tokens + 2

    def fit(example: Example) -> Example:
        own = prompter.count(prompter.answer(example.label or ""))
        tokens = room - max(own, scoring.answer_tokens)
        # A byte is at most one token, so most texts need no counting.
        short = len(prompter.body(example).encode()) < tokens
        return example if short else prompter.shortened(example, tokens)

    fitted = list(map(fit, examples))
    return fitted, sum(a is not b for a, b in zip(fitted, examples, strict=True))


def in_parts(prompt: Sequence[Example], queries: Sequence[Example]) -> list[Row]:
    return [
        (prompt, queries[at : at + _QUERIES_PER_ROW])
        for at in range(0, len(queries), _QUERIES_PER_ROW)
    ]


def logits_under(
    scoring: Scoring, prompt: Sequence[Example], queries: Sequence[Example]
) -> np.ndarray:
    """[queries, classes]. Equal arguments make equal batches, and so equal numbers in any dtype."""
    *whole, last = in_parts(prompt, queries)
    parts = [scoring.score(rows)[0] for rows in (whole, [last]) if rows]
    return np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])


def countable(prompt: Sequence[Example], queries: Sequence[Example]) -> np.ndarray:
    """Which queries have a label and are not shown by the prompt itself."""
    shown = {example.content for example in prompt}
    return np.array([bool(q.label) and q.content not in shown for q in queries])


@dataclass(frozen=True)
class Summary:
    """Of several prompts' utilities: accuracy in percent, or a free-text task's metric."""

    mean: float
    std: float
    worst: float

    @classmethod
    def of(cls, utilities: Sequence[float] | np.ndarray) -> "Summary":
        return cls(float(np.mean(utilities)), float(np.std(utilities)), float(np.min(utilities)))


def utility(
    scoring: Scoring, logits: np.ndarray, queries: Sequence[Example], counted: np.ndarray
) -> float:
    if not counted.any():
        raise InputError("no test row has a label and a text that the prompt does not show")
    task = scoring.prompter.task
    return (100 if task.labels else 1) * float(
        hits(logits, classes_of(task, queries))[counted].mean()
    )


def utilities(
    scoring: Scoring, prompts: Sequence[Sequence[Example]], examples: Sequence[Example]
) -> list[float]:
    """Each prompt's utility on the same examples."""
    queries, _ = fit_queries(scoring, prompts, examples)
    return [
        utility(scoring, logits_under(scoring, p, queries), queries, countable(p, queries))
        for p in prompts
    ]


def test_report(
    scoring: Scoring,
    prompt: Sequence[Example],
    random_prompts: Sequence[Sequence[Example]],
    examples: Sequence[Example],
    pool: Sequence[Example],
    offsets: np.ndarray | None,
) -> dict[str, Any]:
    """The chosen prompt on all test rows, and each row once more under some random prompt."""
    written = [example for example in examples if not is_empty(example)]
    queries, shortened = fit_queries(scoring, [prompt], written)
    logits, counted = logits_under(scoring, prompt, queries), countable(prompt, queries)
    in_pool = {example.content for example in pool}
    report = {
        "accuracy": utility(scoring, logits, queries, counted),
        "rows": int(counted.sum()),
        "left_out": len(examples) - int(counted.sum()),
        "also_in_pool": sum(example.content in in_pool for example in written),
        "shortened": shortened,
    }
    if offsets is not None:
        report["accuracy_with_offsets"] = utility(scoring, logits + offsets, queries, counted)
    queries, _ = fit_queries(scoring, random_prompts, written)
    calls = min(_CALLS_PER_RANDOM_PROMPT, -(-len(queries) // len(random_prompts)))
    order = np.random.default_rng(0).permutation(len(queries))  # files are often sorted by class
    groups = order[: len(order) // calls * calls].reshape(-1, calls)
    rows = [
        (p, [queries[i] for i in group]) for p, group in zip(random_prompts, groups, strict=False)
    ]
    asked = [query for _, group in rows for query in group]
    counted = np.concatenate([countable(*row) for row in rows])
    if counted.any():
        report["random"] = utility(scoring, np.concatenate(scoring.score(rows)[0]), asked, counted)
    return report
