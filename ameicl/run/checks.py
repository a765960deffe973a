"""What a user should hear before the long work."""

from collections.abc import Sequence

import numpy as np

from ameicl.data.splits import is_empty
from ameicl.data.task import Example
from ameicl.programs.baseline import Baseline, baseline_program
from ameicl.scoring.apply import fit_queries
from ameicl.scoring.pool import FittedPool

_TINY_LABEL_MASS = 0.01


def check_test_rows(pool: FittedPool, test: Sequence[Example], baseline: Baseline | None) -> None:
    """Raise InputError if a row could not be made to fit behind the longest possible prompt,
    or behind the user's own."""
    longest = np.argsort(pool.problem.example_tokens)[len(pool.examples) - pool.shots :]
    rows = [row for row in test if not is_empty(row)]
    fit_queries(pool.scorer, [pool.program(longest)], rows)
    if baseline:
        own = baseline_program(baseline, pool.layout, pool.answer_tokens, pool.engine)
        fit_queries(pool.scorer, [own], [*rows, *pool.queries])


def rare_label_notes(pool: FittedPool) -> list[str]:
    """A misspelt label is a class of its own, and would take a place in every prompt."""
    sizes = [len(members) for members in pool.problem.by_class()]
    rare = [label for label, n in zip(pool.layout.task.labels, sizes, strict=False) if n == 1]
    if not rare or max(sizes) < 5:
        return []
    names = ", ".join(map(repr, rare[:5]))
    return [
        f"Labels with a single example: {names}. If one is a typing error, map it with --labels."
    ]


def label_mass_notes(pool: FittedPool) -> list[str]:
    """Whether the model considers the labels at all."""
    if not pool.layout.answers or pool.engine.logprobs == "none":
        return []
    prompts = pool.random_prompts(np.random.default_rng(0), 1)
    queries = np.unique(np.linspace(0, pool.problem.dev - 1, 4).astype(int))[None]
    logprobs, _ = pool.scorer.score(pool.rows(prompts, queries), normalize=True)
    mass = float(np.exp(logprobs).sum(axis=-1).mean())
    if mass >= _TINY_LABEL_MASS:
        return []
    note = (
        f"The model puts only {mass:.2%} of its probability on the labels. End --template with a "
        "cue such as 'Answer:', name the labels in --instruction, or map them to common words "
        "with --labels."
    )
    return [note]
