"""The fast path: a trie's nodes go through the model once each, packed without padding.

A forward pass takes a run of nodes in depth-first order. The only state that the next run needs is
the keys and values of its first node's ancestors, so memory does not grow with the job.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from threading import Semaphore
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ameicl.engine.hardware import set_apart
from ameicl.engine.hf.trie import Trie
from ameicl.engine.hf.trunk import Trunk, upload
from ameicl.engine.job import Ids, length
from ameicl.engine.prefix_map import PrefixMap
from ameicl.kernels import Kernels
from ameicl.kernels.attention import TILE, TreeLayout

ATTENTION = "ameicl_tree"
# Cached nodes in one pass, as a multiple of the computed ones.
_CACHED_SHARE = 8
_FEWEST_LANE_TOKENS = 128
_ROW_STEP = 32

KV = list[Tensor]  # keys and values in turn, layer by layer, each [tokens, kv heads, dim]


class CannotPack(Exception):
    """The model's attention has a feature that the packed path would get wrong."""


@dataclass(eq=False)
class Pass:
    """One forward pass, as the attention layers see it."""

    layout: TreeLayout
    kernels: Kernels
    scored: Tensor  # rows whose final hidden state is wanted
    past: list[tuple[KV, slice]]  # fills the slots before the rows
    save: list[Tensor]  # groups of slots to keep
    saved: list[KV]
    after: Semaphore | None  # the `layers_saved` of the pass that `past` is still coming from
    layers_saved: Semaphore = field(default_factory=lambda: Semaphore(0))
    windows: list[int | None] = field(default_factory=list)  # of each layer so far


current_pass: ContextVar[Pass | None] = ContextVar("current_pass", default=None)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_ids: Tensor | None = None,
    cache_position: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    state = current_pass.get()
    if state is None or attention_mask is not None:
        raise CannotPack("the model builds its own attention mask")
    if unknown := [name for name, given in others.items() if isinstance(given, Tensor)]:
        raise CannotPack(f"its attention takes {', '.join(unknown)}")
    if state.after is not None:
        state.after.acquire()
    both = []
    for index, new in enumerate((key, value), start=2 * len(state.windows)):
        parts = [kv[index][span] for kv, span in state.past]
        both.append(torch.cat([*parts, new[0].transpose(0, 1)]))
        for slots, kept in zip(state.save, state.saved, strict=True):
            kept.append(both[-1].index_select(0, slots.to(new.device)))
    state.layers_saved.release()
    state.windows.append(sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layout = state.layout.to(query.device)
    rows = query[0].transpose(0, 1)
    return state.kernels.attention(rows, *both, layout, scale, sliding_window, softcap)[None], None


AttentionInterface.register(ATTENTION, _attend)


class PackedPath:
    def __init__(self, trunk: Trunk, kernels: Kernels, pass_tokens: int, cache_bytes: int) -> None:
        self.trunk = trunk
        self.kernels = kernels
        self.pass_tokens = pass_tokens
        self.lanes = trunk.lanes
        self.cache: PrefixMap[KV] = PrefixMap(cache_bytes)
        self.windows: list[int | None] = []  # each layer's, as seen in the last pass

    @property
    def name(self) -> str:
        return f"packed, {self.kernels.name} kernels"

    def cost(self, trie: Trie, wanted: np.ndarray) -> int:
        return len(trie)

    def hidden_states(
        self, trie: Trie, wanted: np.ndarray, keep: Sequence[Ids] = ()
    ) -> Iterator[tuple[Tensor, int]]:
        """Yield the states of the `wanted` nodes (ascending) in parts, each with its tokens."""
        self.trunk.use_attention(ATTENTION)
        passes = self._passes(trie, wanted, keep)
        while some := list(islice(passes, self.lanes.at_once)):
            states = self.lanes.run([partial(self._forward, trie, *each[:2]) for each in some])
            for hidden, (rows, state, kept) in zip(states, some, strict=True):
                for ids, kv in zip(kept, state.saved, strict=False):
                    self.cache.put(ids, set_apart(kv), sum(tensor.nbytes for tensor in kv))
                yield hidden, len(rows)

    def _passes(
        self, trie: Trie, wanted: np.ndarray, keep: Sequence[Ids]
    ) -> Iterator[tuple[np.ndarray, Pass, list[Ids]]]:
        """Each pass, with the nodes that it computes and the prefixes that it saves."""
        is_wanted = np.zeros(len(trie), bool)
        is_wanted[wanted] = True
        hits = self._hits(trie, is_wanted)
        computed = np.ones(len(trie), bool)
        for first, count, _ in hits:
            computed[first : first + count] = False
        to_keep = self._ends(trie, keep)
        slot = np.zeros(len(trie), np.int64)
        carried: list[tuple[KV, slice]] = []
        after = None
        for lo, hi in self._spans(computed):
            span = np.arange(lo, hi)
            rows = span[computed[lo:hi]]
            nodes = np.concatenate([trie.path(lo)[:-1], span[~computed[lo:hi]], rows])
            slot[nodes] = np.arange(len(nodes))
            past = carried + [
                (kv, slice(trie.depth[max(first, lo)], trie.depth[min(first + count, hi) - 1] + 1))
                for first, count, kv in hits
                if first < hi and first + count > lo
            ]
            kept = [(ids, node) for ids, node in to_keep if lo <= node < hi]
            save = [trie.path(node) for _, node in kept]
            if hi < len(trie):
                save.append(trie.path(hi)[:-1])
            device = self.trunk.device
            state = Pass(
                _layout(trie, nodes, rows, slot, device),
                self.kernels,
                upload(np.flatnonzero(is_wanted[rows]), device),
                past,
                [upload(slot[path], device) for path in save],
                [[] for _ in save],
                after,
            )
            after = state.layers_saved
            carried = [(kv, slice(None)) for kv in state.saved[len(kept) :]]
            yield rows, state, [ids for ids, _ in kept]

    def _forward(self, trie: Trie, rows: np.ndarray, state: Pass) -> Tensor:
        reset = current_pass.set(state)
        try:
            hidden = self.trunk(
                upload(trie.tokens[rows][None], self.trunk.device),
                position_ids=upload(trie.depth[rows][None], self.trunk.device),
                use_cache=False,
            )[0][0]
        except BaseException:
            state.layers_saved.release(1 << 10)  # the next pass must not wait for this one
            raise
        finally:
            current_pass.reset(reset)
        self.windows = state.windows
        return hidden[state.scored.to(hidden.device)]

    def _spans(self, computed: np.ndarray) -> Iterator[tuple[int, int]]:
        """Cut the nodes into passes of equal size, each ending on a computed node."""
        rows = np.flatnonzero(computed)
        lanes = self.lanes.count if len(rows) >= self.lanes.count * _FEWEST_LANE_TOKENS else 1
        passes = -(-len(rows) // (self.pass_tokens * lanes)) * lanes
        # oneDNN builds kernels for each number of rows, so sizes come in steps.
        size = min(-(-len(rows) // (passes * _ROW_STEP)) * _ROW_STEP, self.pass_tokens)
        lo = done = 0
        while done < len(rows):
            fits = np.searchsorted(rows, lo + _CACHED_SHARE * self.pass_tokens)
            done = max(min(done + size, int(fits)), done + 1)
            yield lo, (lo := int(rows[done - 1]) + 1)

    def _hits(self, trie: Trie, is_wanted: np.ndarray) -> list[tuple[int, int, KV]]:
        """Runs of nodes that the cache holds, as (first node, count, entry)."""
        hits = []
        for index, ids in enumerate(trie.sequences if len(self.cache) else ()):
            found, kv = self.cache.longest(ids)
            first, count = int(trie.starts[index]), found - int(trie.shared[index])
            if kv is not None and count > 0:
                # The cache has no hidden states, so a hit stops at the first scored node.
                count = int(np.append(is_wanted[first : first + count], True).argmax())
                hits += [(first, count, kv)] if count else []
        return hits

    def _ends(self, trie: Trie, keep: Sequence[Ids]) -> list[tuple[Ids, int]]:
        """The last node of each prefix that the cache lacks and this trie holds."""
        new = (ids for ids in set(keep) if self.cache.longest(ids)[0] < length(ids))
        found = ((ids, trie.find(ids)) for ids in new)
        return [(ids, node) for ids, node in found if node is not None]


def _layout(
    trie: Trie, nodes: np.ndarray, rows: np.ndarray, slot: np.ndarray, device: torch.device
) -> TreeLayout:
    first = rows[::TILE]
    last = rows[np.minimum(np.arange(len(first)) * TILE + TILE, len(rows)) - 1]
    above = trie.depth[first][:, None]
    counts = above[:, 0] + last - first + 1
    column = np.arange(-(-counts.max() // 16) * 16)
    keys = np.where(
        column < above,
        trie.ancestor(first[:, None], np.minimum(column, above)),
        np.minimum(first[:, None] + column - above, last[:, None]),
    )
    arrays = (nodes, trie.until[nodes], trie.depth[nodes], slot[keys], counts)
    node, until, depth, key_slots, key_counts = (upload(a, device, torch.int32) for a in arrays)
    return TreeLayout(node, until, depth, key_slots, key_counts, len(rows))
