"""Jobs as next-token requests, the only kind that vLLM answers from its prefix cache.

Asking vLLM for a prompt's own log-probabilities bypasses that cache, and its top-k lists miss
unlikely labels. So each node of the label trie is one request that names the tokens it needs.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ameicl.engine.job import WIDTH, Ids, Job, Readings, blank_logprobs, length, shared_lengths
from ameicl.engine.tokens import TokenEngine

MOST_TOKEN_IDS = 128  # in one request, in the oldest supported vLLM

Request = tuple[Ids, tuple[int, ...]]


@dataclass(frozen=True)
class Answers:
    logprobs: list[dict[int, float]]  # for each request: its tokens, and the likeliest one
    cached_tokens: int


class NextTokenEngine(TokenEngine):
    block_size: int  # only whole blocks of this many tokens are cached

    @abstractmethod
    def _ask(self, requests: list[Request]) -> Answers:
        """Answer requests, which are sorted so that shared prefixes are neighbours."""

    def _expected_hits(self, requests: list[Request]) -> int:
        """Cached tokens, in any order of arrival, if the cache starts cold and evicts nothing."""
        sizes = np.array([length(ids) for ids, _ in requests])
        shared = np.minimum(shared_lengths([ids for ids, _ in requests]), sizes - 1)
        shared[1:] = np.minimum(shared[1:], sizes[:-1] - 1)
        return int((shared // self.block_size).sum()) * self.block_size

    def _cost(self, job: Job) -> int:
        requests = _requests(job)
        return sum(length(ids) for ids, _ in requests) - self._expected_hits(requests)

    def _run(self, job: Job) -> Readings:
        return self._read(job, self._ask)

    @staticmethod
    def _read(job: Job, ask: Callable[[list[Request]], Answers]) -> Readings:
        requests = _requests(job)
        answers = ask(requests)
        after: dict[Ids, dict[int, float]] = {}
        for (ids, _), logprobs in zip(requests, answers.logprobs, strict=True):
            after.setdefault(ids, {}).update(logprobs)
        scores = blank_logprobs(job)
        for row, context, labels in zip(scores, job.contexts, job.labels, strict=True):
            for label, path, offset, token in labels.reads.T.tolist():
                row[label] += after[context + labels.paths[path][: offset * WIDTH]][token]
        arrays = {"logprobs": scores}
        if job.top:
            best = [max(after[ids].items(), key=lambda item: item[1]) for ids in job.contexts]
            arrays["top_token"], arrays["top_logprob"] = map(np.array, zip(*best, strict=True))
        total = sum(length(ids) for ids, _ in requests)
        return Readings(arrays, total - answers.cached_tokens, answers.cached_tokens)


def _requests(job: Job) -> list[Request]:
    wanted: dict[Ids, set[int]] = {}
    for labels, calls in job.by_labels():
        nodes: dict[Ids, set[int]] = {b"": {0}} if job.top else {}
        for _, path, offset, token in labels.reads.T.tolist():
            nodes.setdefault(labels.paths[path][: offset * WIDTH], set()).add(token)
        for call in calls.tolist():
            for stem, tokens in nodes.items():
                wanted.setdefault(job.contexts[call] + stem, set()).update(tokens)
    return [
        (ids, tuple(sorted(wanted[ids])[start : start + MOST_TOKEN_IDS]))
        for ids in sorted(wanted)
        for start in range(0, len(wanted[ids]), MOST_TOKEN_IDS)
    ]
