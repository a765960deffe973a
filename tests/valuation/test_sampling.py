"""Balanced prompts."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ameicl.valuation.sampling import (
    ascending_prompt,
    balanced_prompts,
    covering_count,
    ordered_prompts,
)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 12), st.integers(0, 9))
def test_prompts_are_balanced_and_cover_the_pool(sizes, shots, seed):
    shots, labels = min(shots, sum(sizes)), np.repeat(np.arange(len(sizes)), sizes)
    members = [np.flatnonzero(labels == label) for label in range(len(sizes))]
    prompts = balanced_prompts(
        np.random.default_rng(seed), members, shots, covering_count(sizes, shots)
    )
    shown = np.bincount(prompts.ravel(), minlength=len(labels))
    assert shown.min() >= 1
    assert all(np.ptp(shown[each]) <= 1 for each in members)
    for prompt in prompts:
        counts = np.bincount(labels[prompt], minlength=len(sizes))
        assert len(set(prompt)) == shots
        assert ((counts >= counts.max() - 1) | (counts == sizes)).all()


def test_the_papers_order_puts_the_best_last():
    members = [np.array([0, 1, 2]), np.array([3, 4, 5])]
    assert ascending_prompt(members, np.array([9, 8, 7, 1, 3, 2]), 4).tolist() == [5, 4, 1, 0]


def test_ordered_prompts_keep_the_order_and_share_the_places():
    members, order = [np.arange(5), np.arange(5, 7), np.arange(7, 9)], np.array([1, 0, 0, 1])
    prompts = ordered_prompts(np.random.default_rng(0), members, order, 20)
    assert (np.repeat([0, 1, 2], [5, 2, 2])[prompts] == order).all()
    assert np.bincount(prompts.ravel()).tolist() == [8] * 5 + [20] * 2
    assert all(len(set(prompt)) == 4 for prompt in prompts)
