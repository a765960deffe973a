"""Tell weights apart by their scores, since a vLLM server does not say which it runs.

A fingerprint is a few log-probabilities after a fixed text. It is written after the checkpoint's
revision, as `REVISION+scores:...`, so that it is stored with every run.
"""

import base64
from dataclasses import dataclass

import numpy as np

from ameicl.engine.encoding import Encoder
from ameicl.engine.job import Job, Labels, pack, unpack
from ameicl.engine.tokens import TokenEngine
from ameicl.errors import InputError

_MARK = "+scores:"
_TEXT = "The film was a quiet surprise, and I would gladly see it again with all of my friends."
_LENGTHS = (5, 10, 15)  # below any cache block, so that the prompts are always computed afresh
_TOKENS = 8

# Mean differences in log-probability that rounding explains.
_REPEATED = 0.004  # the same arithmetic, up to the fingerprint's own 16 bits
_REBATCHED = 0.05  # a 16-bit trunk, beside other clients' requests
_REIMPLEMENTED = 0.15  # another library or dtype


class OtherWeights(InputError):
    """A model does not score as a fingerprint says."""


def probe(encoder: Encoder) -> Job:
    """The job whose scores make a fingerprint."""
    tokens = unpack(encoder.start(encoder.encode(_TEXT)))
    labels = Labels.of_tokens(tokens[-_TOKENS:])
    return Job([pack(tokens[:n]) for n in _LENGTHS], [labels] * len(_LENGTHS), top=True)


@dataclass(frozen=True, eq=False)
class Fingerprint:
    scores: np.ndarray
    step: float  # between neighbouring logits of a 16-bit head; otherwise 0
    settings: str  # a digest of the server's model name, revision, dtype and options, or empty

    @classmethod
    def of(cls, logprobs: np.ndarray, settings: str = "") -> "Fingerprint":
        """From the scores of `probe`."""
        gaps = logprobs - logprobs[:, :1]
        steps = (s for s in 0.5 ** np.arange(1, 7) if np.allclose(gaps, (gaps / s).round() * s))
        return cls(logprobs.ravel().astype("<f2"), float(next(steps, 0)), settings)

    def _gap(self, other: "Fingerprint") -> float:
        gap = np.abs(self.scores.astype(float) - other.scores).mean()
        return float(gap - max(self.step, other.step) / 2)

    def repeats(self, other: "Fingerprint") -> bool:
        """Whether two servers' scores may be mixed. Under other settings, a difference as small
        as rounding may be another dtype."""
        alike = self.settings and self.settings == other.settings
        return self._gap(other) <= (_REBATCHED if alike else _REPEATED)

    def is_of(self, engine: TokenEngine) -> bool:
        """Whether `engine` runs these weights, in any dtype."""
        logprobs = engine.run(probe(engine.encoder)).logprobs
        return self._gap(Fingerprint.of(logprobs)) <= _REIMPLEMENTED

    def after(self, revision: str) -> str:
        numbers = np.append(self.scores, self.step).astype("<f2").tobytes()
        return f"{revision}{_MARK}{base64.urlsafe_b64encode(numbers).decode()}:{self.settings}"


def split_revision(revision: str | None) -> tuple[str | None, Fingerprint | None]:
    """The checkpoint's own revision, and the fingerprint after it."""
    own, mark, rest = (revision or "").partition(_MARK)
    if not mark:
        return revision, None
    encoded, _, settings = rest.partition(":")
    try:
        numbers = np.frombuffer(base64.urlsafe_b64decode(encoded), "<f2")
        scores = numbers[:-1].reshape(len(_LENGTHS) * _TOKENS)
    except ValueError:
        raise InputError(f"the revision {revision!r} is damaged") from None
    return own or None, Fingerprint(scores, float(numbers[-1]), settings)


def same_revision(a: str, b: str) -> bool:
    """Whether two values of `ModelInfo.revision` stand for the same weights."""
    (own_a, scores_a), (own_b, scores_b) = split_revision(a), split_revision(b)
    return scores_a.repeats(scores_b) if scores_a and scores_b else own_a == own_b
