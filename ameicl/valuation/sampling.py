"""Class-balanced prompts and query sets."""

from collections.abc import Sequence

import numpy as np


def _deal(rng: np.random.Generator, items: np.ndarray, hands: np.ndarray) -> np.ndarray:
    """Deal hands of the given sizes from reshuffled decks, never twice the same item in a hand."""
    ends = np.cumsum(hands)
    dealt = np.empty(ends[-1] + len(items), items.dtype)
    for at in range(0, ends[-1], max(len(items), 1)):
        hand = np.searchsorted(ends, at, "right")
        held = dealt[ends[hand] - hands[hand] : at]
        deck = rng.permutation(items)
        dealt[at : at + len(deck)] = deck[np.argsort(np.isin(deck, held), kind="stable")]
    return dealt[: ends[-1]]


def _filled(
    rng: np.random.Generator, members: Sequence[np.ndarray], classes: np.ndarray
) -> np.ndarray:
    """Deal an example to each place [prompts, shots], given its class."""
    prompts = np.empty_like(classes)
    for label, examples in enumerate(members):
        places = classes == label
        prompts[places] = _deal(rng, examples, places.sum(axis=1))
    return prompts


def quotas(sizes: Sequence[int], shots: int) -> tuple[np.ndarray, np.ndarray]:
    """Places that each class has in every prompt, and the classes that share the places left."""
    size = np.array(sizes)
    level = max(n for n in range(shots + 1) if np.minimum(size, n).sum() <= shots)
    return np.minimum(size, level), np.flatnonzero(size > level)


def covering_count(sizes: Sequence[int], shots: int, needed: Sequence[int] | None = None) -> int:
    """Prompts that `balanced_prompts` takes to show `needed` (or all) examples of each class."""
    fixed, sharing = quotas(sizes, shots)
    rate = fixed.astype(float)
    rate[sharing] += (shots - fixed.sum()) / max(len(sharing), 1)
    # Shared places go round the classes, so the last class may wait for one more turn.
    wanted = np.array(sizes if needed is None else needed) + (rate != fixed)
    return int(np.ceil(np.max(wanted[rate > 0] / rate[rate > 0])))


def balanced_prompts(
    rng: np.random.Generator, members: Sequence[np.ndarray], shots: int, count: int
) -> np.ndarray:
    """Prompts [count, shots] in random order, as balanced as the classes' `members` allow, that
    show the members of a class equally often."""
    fixed, sharing = quotas([len(each) for each in members], shots)
    classes = np.tile(np.repeat(np.arange(len(members)), fixed), (count, 1))
    if spare := shots - fixed.sum():
        extra = _deal(rng, sharing, np.full(count, spare))
        classes = np.hstack([classes, extra.reshape(count, spare)])
    return rng.permuted(_filled(rng, members, classes), axis=1)


def ordered_prompts(
    rng: np.random.Generator, members: Sequence[np.ndarray], order: np.ndarray, count: int
) -> np.ndarray:
    """Prompts [count, shots] whose places have the classes in `order`, and that show the
    `members` of a class equally often."""
    return _filled(rng, members, np.tile(order, (count, 1)))


def distinct_prompts(
    rng: np.random.Generator, members: Sequence[np.ndarray], shots: int, count: int
) -> np.ndarray:
    """Up to `count` different balanced prompts; fewer if the members make no more."""
    drawn = balanced_prompts(rng, members, shots, 4 * count)
    return drawn[np.sort(np.unique(drawn, axis=0, return_index=True)[1])[:count]]


def stratified_order(
    rng: np.random.Generator,
    labels: np.ndarray,
    shares: np.ndarray | None = None,
    to_the_end: bool = False,
) -> np.ndarray:
    """A shuffle whose every start has the classes in their own proportions, or in `shares`. With
    `shares`, it ends where a class that has members runs out, unless it goes `to_the_end`."""
    order = rng.permutation(len(labels))
    counts = np.bincount(labels, minlength=0 if shares is None else len(shares))
    weights = counts if shares is None else shares
    place = np.full(len(labels), np.inf)
    usable = np.flatnonzero((counts > 0) & (weights > 0))
    for label in usable:
        mine = labels[order] == label
        place[mine] = (np.arange(counts[label]) + rng.random()) / weights[label]
    end = np.inf if to_the_end else min(((counts[usable] + 1) / weights[usable]), default=0.0)
    return order[np.argsort(place, kind="stable")][: (place < end).sum()]


def best_of_each_class(members: Sequence[np.ndarray], scores: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([m[np.argsort(-scores[m], kind="stable")[:count]] for m in members])


def ascending_prompt(members: Sequence[np.ndarray], scores: np.ndarray, shots: int) -> np.ndarray:
    """The paper's prompt: each class's best examples, with the best of all next to the query."""
    ranked = [m[np.argsort(-scores[m], kind="stable")[:shots]] for m in members]
    examples = np.concatenate(ranked)
    rank = np.concatenate([np.arange(len(each)) for each in ranked])
    chosen = examples[np.lexsort((-scores[examples], rank))[:shots]]
    return chosen[np.argsort(scores[chosen], kind="stable")]
