"""An engine without a model, for counting tokens."""

import numpy as np

from ameicl.engine.base import ModelInfo
from ameicl.engine.encoding import Encoder
from ameicl.engine.job import Job, Readings, blank_logprobs
from ameicl.engine.tokens import TokenEngine


class CountingEngine(TokenEngine):
    """Counts a job's tokens and answers with noise, so that a method runs without its model."""

    has_hidden_states = True
    batch_tokens = 1 << 14
    name = "token count only"

    def __init__(self, info: ModelInfo, encoder: Encoder) -> None:
        self.info, self.encoder = info, encoder
        self._rng = np.random.default_rng(0)

    def _run(self, job: Job) -> Readings:
        blank = blank_logprobs(job)
        arrays = {"logprobs": blank - self._rng.exponential(size=blank.shape)}
        arrays |= {"direction": np.zeros(blank.shape), "hidden": self._rng.random((len(job), 2))}
        return Readings(arrays, job.necessary_tokens())
