"""The chosen prompt and the stable set, from stored scores, by clean and robust utility."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ameicl.valuation.adaptive.surrogate import Estimator, Surrogate, eliminate
from ameicl.valuation.adaptive.trust import trusted_examples
from ameicl.valuation.problem import Search


def chosen_prompt(
    estimator: Estimator, search: Search, eps: float | None, weight: float
) -> np.ndarray:
    """The finalist with the most clean utility plus `weight` times robust utility."""
    clean = search.final_utilities
    final = None if search.final is None else search.trials[search.final]
    if clean is None or final is None or final.direction is None or eps is None:
        assert search.prompt is not None
        return search.prompt
    # Only the last round needs directions: what a perturbation costs varies little by query.
    before, after = (
        estimator.smoothed(t.queries[0], t.logits) for t in (final, final.perturbed(eps))
    )
    utilities = (1 + weight) * clean - weight * (before - after)
    return np.asarray(final.prompts[utilities.argmax()])


def stable_set(surrogates: Sequence[tuple[float, Surrogate]], order: np.ndarray) -> np.ndarray:
    """The examples whose prompts in this `order` of classes have the most weighted utility. An
    order brings a label bias of its own, which they must cancel."""
    problem = surrogates[0][1].estimator.problem
    ordered = [(weight, replace(each, order=order)) for weight, each in surrogates]
    return eliminate(ordered, problem.stable_per_class, trusted_examples(problem))
