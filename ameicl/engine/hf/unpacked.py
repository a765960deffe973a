"""The exact paths for models that cannot be packed: their own attention on padded batches."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ameicl.engine.hf.trie import Trie
from ameicl.engine.hf.trunk import Trunk, upload
from ameicl.engine.job import Ids, length, unpack

# Tokens that a group must save for one more forward pass to be worth its overhead.
_WORTH_SHARING = 32
# Padding that a batch may hold: about what one more pass over a copied cache costs.
_MOST_PADDING = 64
# Positions in a batch's copies of the prefix, as a multiple of the computed ones.
_COPIED_SHARE = 8


@dataclass(frozen=True)
class _Group:
    shared: int  # leading tokens that are computed once
    batches: list[list[int]]  # indices of the trie's sequences


class UnpackedPath:
    """With `reuse`, neighbours in the trie share the model's own KV cache of their prefix.

    Without it every sequence is computed whole, beside others of exactly its length, which is right
    even where a model's positions depend on the length of the text. Such a model changes its
    state as it runs, so it gets one lane.
    """

    def __init__(self, trunk: Trunk, pass_tokens: int, reuse: bool) -> None:
        self.trunk = trunk
        self.pass_tokens = pass_tokens
        self.reuse = reuse
        self.lanes = trunk.lanes
        # transformers renamed this part-way through the supported range.
        parameters = inspect.signature(trunk.model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self.name = "unpacked, reusing prefixes" if reuse else "unpacked"

    def cost(self, trie: Trie, wanted: np.ndarray) -> int:
        return sum(_tokens(trie, group) for group in self._groups(trie, wanted))

    def hidden_states(
        self, trie: Trie, wanted: np.ndarray, keep: Sequence[Ids] = ()
    ) -> Iterator[tuple[Tensor, int]]:
        """Yield the states of the `wanted` nodes (ascending) in parts, each with its tokens."""
        self.trunk.use_attention(self.trunk.own_attention)
        bounds = np.searchsorted(wanted, trie.starts)
        work = (partial(self._states, trie, wanted, bounds, g) for g in self._groups(trie, wanted))
        while some := list(islice(work, self.lanes.at_once if self.reuse else 1)):
            yield from self.lanes.run(some)

    def _states(
        self, trie: Trie, wanted: np.ndarray, bounds: np.ndarray, group: _Group
    ) -> tuple[Tensor, int]:
        cache = None
        if group.shared:
            prefix = unpack(trie.sequences[group.batches[0][0]])[: group.shared]
            _, output = self.trunk(upload(np.array([prefix]), self.trunk.device), use_cache=True)
            cache = output[self._cache_name]
        states = {}
        for batch in group.batches:
            hidden = self._forward([trie.sequences[i] for i in batch], group.shared, cache)
            for row, i in enumerate(batch):
                positions = trie.depth[wanted[bounds[i] : bounds[i + 1]]] - group.shared
                states[i] = hidden[row, upload(positions, hidden.device)]
        return torch.cat([states[i] for i in sorted(states)]), _tokens(trie, group)

    def _forward(self, sequences: list[Ids], shared: int, cache: Any) -> Tensor:
        # Padding on the right needs no mask: no real token can attend to it.
        tokens = np.zeros((len(sequences), max(map(length, sequences)) - shared), np.int64)
        for row, ids in zip(tokens, sequences, strict=True):
            row[: length(ids) - shared] = unpack(ids)[shared:]
        device = self.trunk.device
        arguments: dict[str, Any] = {"use_cache": cache is not None}
        if cache is not None:
            cache = copy.deepcopy(cache)
            cache.batch_repeat_interleave(len(sequences))
            arguments[self._cache_name] = cache
        mask = torch.ones(len(tokens), shared + tokens.shape[1], dtype=torch.long, device=device)
        return self.trunk(upload(tokens, device), attention_mask=mask, **arguments)[0]

    def _groups(self, trie: Trie, wanted: np.ndarray) -> Iterator[_Group]:
        """Split the sorted sequences into runs, extending each while that saves tokens."""
        bounds = np.searchsorted(wanted, trie.starts)
        needed = np.flatnonzero(np.diff(bounds))
        earliest = trie.depth[wanted[bounds[needed]]]  # the prefix's states are not kept
        start = 0
        while start < len(needed):
            shared, end = int(earliest[start]) if self.reuse else 0, start + 1
            while end < min(len(needed), start + 1024):
                common = trie.shared[needed[end - 1] + 1 : needed[end] + 1].min()
                common = int(min(shared, common, earliest[end]))
                saved = shared * (end - start - 1)
                if saved >= _WORTH_SHARING and common * (end - start) < saved - _WORTH_SHARING:
                    break
                if self.reuse and end == start + 1 and common < shared // 4:
                    break
                shared, end = common, end + 1
            shared = shared if shared * (end - start - 1) >= _WORTH_SHARING else 0
            yield _Group(shared, self._batches(trie, needed[start:end].tolist(), shared))
            start = end

    def _batches(self, trie: Trie, members: list[int], shared: int) -> list[list[int]]:
        """Sequences of like length. A batch ends where more padding would cost more than a pass."""
        batches: list[list[int]] = []
        width = padding = 0
        for i in sorted(members, key=lambda i: -len(trie.sequences[i])):
            size = length(trie.sequences[i])
            padding += width - size
            room = self.pass_tokens // max(width - shared, width // _COPIED_SHARE, 1)
            if not batches or len(batches[-1]) >= room or padding > self.reuse * _MOST_PADDING:
                batches.append([])
                width, padding = size, 0
            batches[-1].append(i)
        return batches


def _tokens(trie: Trie, group: _Group) -> int:
    """Tokens computed, padding included."""
    widths = (length(trie.sequences[batch[0]]) - group.shared for batch in group.batches)
    return group.shared + sum(len(b) * w for b, w in zip(group.batches, widths, strict=True))
