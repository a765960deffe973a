"""From a job to the trie nodes that it reads, and from their hidden states to its readings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ameicl.engine.hf.pooling import Pooling
from ameicl.engine.hf.trie import Trie
from ameicl.engine.hf.trunk import upload
from ameicl.engine.job import Job, Readings, blank_logprobs, length
from ameicl.kernels import Kernels
from ameicl.kernels.head import HeadWeights, Perturbation, top_tokens

# The head's weights are read once for this many positions.
_HEAD_ROWS = 512
_PAIRS_AT_ONCE = 4096


class Reads:
    """A read is one token's log-probability at one node; a label's score is a sum of reads."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.trie = trie = Trie(job.sequences())
        paths = np.array([len(labels.paths) for labels in job.labels])
        first_path = np.cumsum(paths) - paths
        last = np.array([length(context) for context in job.contexts]) - 1
        self.after_context = trie.ancestor(trie.ends[first_path], last)
        self.forks: list[tuple[tuple[int, ...], np.ndarray, np.ndarray]] = []
        nodes, tokens, cells = [], [], []
        width, one_position = job.width, True
        for labels, calls in job.by_labels():
            label, path, offset, token = labels.reads
            ends = trie.ends[first_path[calls, None] + path]
            nodes.append(trie.ancestor(ends, last[calls, None] + offset).ravel())
            tokens.append(np.tile(token, len(calls)))
            cells.append((calls[:, None] * width + label).ravel())
            one_position &= labels.longest == 1
            if job.gold is not None:
                fork = trie.ancestor(trie.ends[first_path[calls]], last[calls] + labels.fork)
                self.forks.append((labels.fork_tokens, calls, fork))
        order = np.argsort(np.concatenate(nodes), kind="stable")
        self.nodes, self.tokens, self.cells = (
            np.concatenate(parts)[order] for parts in (nodes, tokens, cells)
        )
        self.normalize = job.normalize or job.top or not one_position
        extra = [self.after_context] if job.top or job.hidden else []
        self.wanted = np.unique(np.concatenate([self.nodes, *extra, *(f[2] for f in self.forks)]))
        self.scored = self.wanted  # the nodes that the head is applied to
        self.poolings: dict[str, Pooling] = {}
        if job.layers:
            self.poolings["states"] = Pooling(trie, self.after_context, last)
            if job.pooled_from is not None:
                first = np.asarray(job.pooled_from)
                self.poolings["mean_states"] = Pooling(trie, self.after_context, first)
            pooled = [pooling.nodes for pooling in self.poolings.values()]
            self.wanted = np.unique(np.concatenate([self.scored, *pooled]))

    def read(
        self,
        states: Iterable[tuple[Tensor, int]],
        head: HeadWeights,
        kernels: Kernels,
        gram: Callable[[tuple[int, ...]], Tensor],
    ) -> Readings:
        """Apply the head to the states of `wanted`. Results stay on the device until the end."""
        job, device = self.job, head.weight.device
        reads: list[Tensor] = []
        by_call: dict[str, list[tuple[np.ndarray, Tensor]]] = defaultdict(list)
        done = computed = 0
        for hidden, tokens in _regroup(self._pool(states, head) if job.layers else states):
            computed += tokens
            if not len(hidden):
                continue
            nodes = self.scored[done : (done := done + len(hidden))]
            lse = torch.zeros(len(nodes), device=device)
            pending = np.full(len(nodes), self.normalize)
            for labels, calls, forks in self.forks:
                calls, rows = _within(nodes, calls, forks)
                if len(calls):
                    gold = upload(np.asarray(job.gold)[calls], device)
                    perturb = Perturbation(upload(np.array(labels), device), gram(labels), gold)
                    index = upload(rows, device)
                    output = kernels.head(hidden[index], head, perturb)
                    assert output.direction is not None
                    by_call["direction"].append((calls, output.direction))
                    lse[index], pending[rows] = output.lse, False
            if pending.any():
                index = upload(np.flatnonzero(pending), device)
                lse[index] = kernels.head(hidden[index], head).lse
            lo, hi = np.searchsorted(self.nodes, [nodes[0], nodes[-1] + 1])
            for start in range(lo, hi, _PAIRS_AT_ONCE):
                span = slice(start, min(start + _PAIRS_AT_ONCE, hi))
                index = upload(np.searchsorted(nodes, self.nodes[span]), device)
                logits = head.paired_logits(hidden[index], upload(self.tokens[span], device))
                reads.append(logits - lse[index])
            if job.top or job.hidden:
                calls, rows = _within(nodes, np.arange(len(job)), self.after_context)
                index = upload(rows, device)
                if job.hidden:
                    by_call["hidden"].append((calls, hidden[index].float()))
                if job.top and len(calls):
                    best = top_tokens(hidden[index], head)
                    by_call["top_token"].append((calls, best))
                    top = head.paired_logits(hidden[index], best) - lse[index]
                    by_call["top_logprob"].append((calls, top))
        logprobs = blank_logprobs(job)
        values = torch.cat(reads).cpu().numpy()
        logprobs += np.bincount(self.cells, values, logprobs.size).reshape(logprobs.shape)
        arrays = {"logprobs": logprobs}
        arrays |= {name: each.means(len(job.layers)) for name, each in self.poolings.items()}
        for name, parts in by_call.items():
            pieces = [(calls, Readings({name: part.cpu().numpy()})) for calls, part in parts]
            arrays |= Readings.merge(pieces).arrays
        total = sum(map(length, job.contexts))
        return Readings(arrays, computed, max(total - computed, 0))

    def _pool(
        self, states: Iterable[tuple[Tensor, int]], head: HeadWeights
    ) -> Iterator[tuple[Tensor, int]]:
        """Take the blocks' outputs off the states, and pass on what the head reads."""
        size, done = head.weight.shape[1], 0
        is_scored = np.isin(self.wanted, self.scored)
        for part, tokens in states:
            span = slice(done, done := done + len(part))
            if len(part):
                for pooling in self.poolings.values():
                    pooling.add(self.wanted[span], part[:, size:])
            rows = upload(np.flatnonzero(is_scored[span]), part.device)
            yield part[rows, :size].to(head.weight.dtype), tokens


def _within(
    nodes: np.ndarray, calls: np.ndarray, their_nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The calls whose node is among `nodes`, and its index there."""
    inside = (nodes[0] <= their_nodes) & (their_nodes <= nodes[-1])
    return calls[inside], np.searchsorted(nodes, their_nodes[inside])


def _regroup(states: Iterable[tuple[Tensor, int]]) -> Iterator[tuple[Tensor, int]]:
    held: list[Tensor] = []
    tokens = 0
    for hidden, count in states:
        held.append(hidden)
        tokens += count
        if sum(map(len, held)) >= _HEAD_ROWS:
            yield torch.cat(held), tokens
            held, tokens = [], 0
    if held:
        yield torch.cat(held), tokens
