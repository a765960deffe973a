"""A prefix tree over token sequences, as arrays in depth-first order."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from ameicl.engine.job import WIDTH, Ids, length, shared_lengths


class Trie:
    """Each node is one token to compute.

    Sorted, each sequence adds one run of nodes: `sequences[i]` has `shared[i]` tokens in common
    with the one before, and the rest are nodes `starts[i]` to `starts[i + 1]`.
    """

    def __init__(self, sequences: Sequence[Ids]) -> None:
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        self.sequences = [sequences[i] for i in order]
        shared = shared_lengths(self.sequences)
        runs = [ids[n * WIDTH :] for ids, n in zip(self.sequences, shared, strict=True)]
        sizes = np.array([length(run) for run in runs])
        self.shared = np.array(shared)
        self.starts = np.concatenate([[0], np.cumsum(sizes)])
        self.tokens = np.frombuffer(b"".join(runs), np.int32)
        nodes = np.arange(len(self.tokens))
        self.depth = nodes + np.repeat(self.shared - self.starts[:-1], sizes)
        self.ends = np.empty(len(order), np.int64)  # the last node of each sequence as given
        self.ends[order] = self.starts[1:] - 1

        self._by_depth = np.argsort(self.depth, kind="stable")
        self._keys = self.depth[self._by_depth] * len(nodes) + self._by_depth
        self.until = np.full(len(nodes), len(nodes))  # the next node at the same depth
        level = np.diff(self.depth[self._by_depth]) == 0
        self.until[self._by_depth[:-1][level]] = self._by_depth[1:][level]

    def __len__(self) -> int:
        return len(self.tokens)

    def ancestor(self, nodes: np.ndarray | int, depths: np.ndarray) -> np.ndarray:
        """A node's ancestor at a depth is the latest node up to it that lies at that depth."""
        return self._by_depth[np.searchsorted(self._keys, depths * len(self) + nodes, "right") - 1]

    def path(self, node: int) -> np.ndarray:
        """The nodes from the root down to `node`, inclusive."""
        return self.ancestor(node, np.arange(self.depth[node] + 1))

    def find(self, prefix: Ids) -> int | None:
        """The node at which `prefix` ends, if some sequence starts with it."""
        at = bisect_left(self.sequences, prefix)
        if not prefix or at == len(self.sequences) or not self.sequences[at].startswith(prefix):
            return None
        return int(self.starts[at] + length(prefix) - 1 - self.shared[at])
