"""Means of the decoder blocks' outputs over the ends of contexts."""

import numpy as np
import torch
from torch import Tensor

from ameicl.engine.hf.trie import Trie
from ameicl.engine.hf.trunk import upload

_ROWS_AT_ONCE = 1024


class Pooling:
    """For each call, the mean over the nodes from depth `first` down to its node in `ends`."""

    def __init__(self, trie: Trie, ends: np.ndarray, first: np.ndarray) -> None:
        self._counts = counts = trie.depth[ends] - first + 1
        calls = np.repeat(np.arange(len(ends)), counts)
        offsets = np.arange(len(calls)) - (np.cumsum(counts) - counts)[calls]
        nodes = trie.ancestor(ends[calls], first[calls] + offsets)
        order = np.argsort(nodes, kind="stable")
        self.nodes, self._calls = nodes[order], calls[order]
        self._sums: Tensor | None = None

    def add(self, nodes: np.ndarray, states: Tensor) -> None:
        """Take in the states of a run of the job's wanted nodes."""
        if self._sums is None:
            self._sums = states.new_zeros(len(self._counts), states.shape[1], dtype=torch.float32)
        lo, hi = np.searchsorted(self.nodes, [nodes[0], nodes[-1] + 1])
        for start in range(lo, hi, _ROWS_AT_ONCE):
            span = slice(start, min(start + _ROWS_AT_ONCE, hi))
            rows = upload(np.searchsorted(nodes, self.nodes[span]), states.device)
            self._sums.index_add_(0, upload(self._calls[span], states.device), states[rows].float())

    def means(self, layers: int) -> np.ndarray:
        """Float32 [calls, layers, size]."""
        assert self._sums is not None
        means = self._sums.cpu().numpy() / self._counts[:, None].astype(np.float32)
        return means.reshape(len(means), layers, -1)
