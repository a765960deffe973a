"""Scores for labels, from an answer's likeliest tokens or from its text alone."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix

import numpy as np
from scipy.special import logsumexp

from ameicl.engine.backends.endpoint.client import Position

_LEAST = -30.0  # services write -9999 for a token that is all but impossible
_SURE = 0.95  # the share of an answer that is known only to be the likeliest
_NO_ANSWER = -10.0
_TIE = 1e-3
_ORNAMENT = b" \t\r\n*_`\"'"  # that chat models put around a word
_SHARED_LETTERS = 3  # labels that start with this many alike may share a token


@dataclass(frozen=True)
class Reading:
    scores: list[float]  # all equal if the answer pointed to no label
    # The likeliest labels that share their tokens so far, their log-probability, and those tokens.
    tied: list[int] = field(default_factory=list)
    mass: float = 0.0
    stem: str = ""


@dataclass(frozen=True)
class LabelSet:
    """Case and the marks before a word are ignored, unless labels differ only in them."""

    labels: tuple[str, ...]

    def _form(self, text: bytes) -> bytes:
        return text.lstrip() if self._strict else _loose(text)

    @cached_property
    def _strict(self) -> bool:
        forms = {_loose(label.strip().encode()) for label in self.labels}
        return len(forms - {b""}) < len(self.labels)

    @cached_property
    def _forms(self) -> list[bytes]:
        return [self._form(label.strip().encode()) for label in self.labels]

    @cached_property
    def _stems(self) -> list[tuple[bytes, bytes]]:
        """For neighbours in alphabetical order: what they start with alike, and the first one."""
        return [(commonprefix([a, b]) or b"", a) for a, b in pairwise(sorted(self._forms))]

    @cached_property
    def steps(self) -> int:
        """Tokens that are enough to tell the labels apart, with one to spare."""
        return max((len(stem) for stem, _ in self._stems), default=0) + 2

    @cached_property
    def may_tie(self) -> bool:
        """Whether some labels are likely to share their first token."""
        return any(
            len(stem) >= _SHARED_LETTERS
            or not (stem.isalpha() and label[len(stem) :][:1].isalpha())
            for stem, label in self._stems
            if stem
        )

    def from_text(self, text: str) -> Reading:
        """The label that an answer starts with, or else the only one that it names."""
        answer = self._form(text.encode(errors="replace"))
        named = [i for i, form in enumerate(self._forms) if _starts_with(answer, form)]
        if not named:  # inside a sentence, "a" is no option's letter
            named = [
                i
                for i, form in enumerate(self._forms)
                if re.search(rb"(?<![a-z0-9])%b(?![a-z0-9])" % re.escape(form), answer)
                and (len(form) > 1 or re.search(rf"\b{re.escape(self.labels[i])}\b", text))
            ]
            longest = max((self._forms[i] for i in named), key=len, default=b"")
            named = named if all(self._forms[i] in longest for i in named) else []
        if not named:
            return Reading([_NO_ANSWER] * len(self.labels))
        scores = [math.log((1 - _SURE) / len(self.labels))] * len(self.labels)
        scores[max(named, key=lambda i: len(self._forms[i]))] = math.log(_SURE)
        return Reading(scores)

    def from_tokens(
        self,
        positions: Sequence[Position],
        finished: bool,
        among: Sequence[int] | None = None,
        written: bytes = b"",
    ) -> Reading:
        """Follow the answer for as long as it spells labels. Each one that leaves that path has
        the probability of the token by which it leaves, or a bound if that is not listed."""
        alive = list(range(len(self.labels)) if among is None else among)
        scores, path = np.full(len(self.labels), _LEAST), 0.0
        ends: list[tuple[float, list[int], bytes]] = []
        for position in positions:
            options = [(self._form(written + t), written + t, x) for t, x in position.top]
            so_far, written = self._form(written), written + position.token
            taken, bound = self._form(written), _bound(position)
            branches = self._branches(options, so_far, alive)
            unlisted = [i for i in alive if not any(i in each for _, each, _ in branches.values())]
            scores[unlisted] = path + bound
            if taken == so_far:  # an ornament: what follows it counts as well
                ends += [(path + x, each, stem) for x, each, stem in branches.values()]
                path += next((x for t, x in position.top if t == position.token), bound)
                continue
            x, alive, _ = branches.pop(taken, (0.0, [], b""))
            ends += [(path + x, each, stem) for x, each, stem in branches.values()]
            path += x
            if not alive or (len(alive) == 1 and self._forms[alive[0]] == taken):
                break
        if alive and self._form(written):
            whole = [i for i in alive if self._forms[i] == self._form(written)]
            if finished and whole:  # Ollama gives no figures for the end of a turn
                scores[alive], alive = path + math.log((1 - _SURE) / len(alive)), whole
            ends.append((path, alive, written))
        return self._reading(scores, ends)

    def _branches(
        self, options: list[tuple[bytes, bytes, float]], so_far: bytes, alive: list[int]
    ) -> dict[bytes, tuple[float, list[int], bytes]]:
        """Each label takes the token that spells most of it, as a tokenizer would. For each such
        text: its log-probability, the labels, and the text as the model would write it."""
        spelled: dict[bytes, list[tuple[bytes, float]]] = {}
        for form, raw, logprob in options:
            spelled.setdefault(form, []).append((raw, logprob))
        branches: dict[bytes, tuple[float, list[int], bytes]] = {}
        for i in alive:
            label = self._forms[i]
            if label == so_far:  # it ends here, with whatever goes on to no other label
                others = [self._forms[j] for j in alive if j != i]
                going_on = (x for form, _, x in options if _leads_to(form, so_far, others))
                rest = 1 - sum(map(math.exp, going_on))
                branches[b""] = (math.log(max(rest, math.exp(_LEAST))), [i], so_far)
                continue
            parts = (label[:size] for size in range(len(label), len(so_far), -1))
            if part := next((part for part in parts if part in spelled), None):
                raws, logprobs = zip(*spelled[part], strict=True)
                branches.setdefault(part, (float(np.logaddexp.reduce(logprobs)), [], raws[0]))
                branches[part][1].append(i)
        return branches

    def _reading(self, bounds: np.ndarray, ends: list[tuple[float, list[int], bytes]]) -> Reading:
        if not ends:
            return Reading([_NO_ANSWER] * len(self.labels))
        found = np.full(len(self.labels), -np.inf)
        for mass, members, _ in ends:
            found[members] = np.logaddexp(found[members], mass - math.log(len(members)))
        scores = np.where(np.isfinite(found), found, bounds).clip(_LEAST, 0)
        ties = [end for end in ends if len(end[1]) > 1]
        mass, tied, stem = max(ties, default=(0.0, [], b""))
        if not ties and not np.ptp(scores):  # equal scores are kept to mean no answer
            scores[1:] -= _TIE
        return Reading(scores.tolist(), tied, mass, stem.decode(errors="ignore"))

    def after_prefill(self, first: Reading, positions: list[Position], finished: bool) -> Reading:
        """Settle a tie from the answer that continued its stem."""
        second = self.from_tokens(positions, finished, first.tied, first.stem.encode())
        return _settled(first, np.array(second.scores)[first.tied])

    def after_constraint(self, first: Reading, positions: list[Position]) -> Reading:
        """Settle a tie from an answer {"label": "..."} that had to be one of the tied labels."""
        written = b""
        for at, position in enumerate(positions):
            if (opening := re.search(rb':\s*"', written + position.token)) is None:
                written += position.token
                continue
            # The token with the opening quote may hold the start of the label too.
            start = (written + position.token)[opening.end() :]
            second = self.from_tokens(positions[at + 1 :], False, first.tied, start)
            scores = np.array(second.scores)[first.tied]
            if not np.ptp(scores):  # the list may show only tokens that the schema forbids
                rest = start + b"".join(each.token for each in positions[at + 1 :])
                scores = np.array(self.from_text(rest.decode(errors="ignore")).scores)[first.tied]
            return _settled(first, scores - logsumexp(scores))
        return first


def _settled(first: Reading, within: np.ndarray) -> Reading:
    if not np.ptp(within):
        return first
    scores = np.array(first.scores)
    scores[first.tied] = first.mass + within
    return Reading(scores.clip(_LEAST).tolist())


def _loose(text: bytes) -> bytes:
    return (
        text.lstrip(_ORNAMENT)
        .decode(errors="surrogateescape")
        .lower()
        .encode(errors="surrogateescape")
    )


def _starts_with(answer: bytes, label: bytes) -> bool:
    if len(label) == 1 and re.match(rb"[a-z] [a-z]", answer):  # the word "A" or "I"
        return False
    return answer.startswith(label) and not answer[len(label) :][:1].isalnum()


def _leads_to(form: bytes, so_far: bytes, labels: list[bytes]) -> bool:
    return form != so_far and any(label.startswith(form) for label in labels)


def _bound(position: Position) -> float:
    """An unlisted token is less likely than the last one listed, and than all that is left over."""
    lowest = position.top[-1][1]
    left = 1 - sum(math.exp(logprob) for _, logprob in position.top)
    # Rounding can leave nothing over, which says less than the last listed token does.
    return min(lowest, math.log(left) if left > 1e-4 else lowest) - math.log(2)
