"""A data set fitted to a model: the valuation problem, and the scorer that answers for it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ameicl.data.prompter import Prompter
from ameicl.data.splits import Splits, classes_of
from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.engine.job import Job, length
from ameicl.errors import InputError
from ameicl.run.answers import Metric
from ameicl.run.scoring import Row, Scoring
from ameicl.run.store import Store
from ameicl.valuation.features import text_features
from ameicl.valuation.problem import Problem, Stage, Trial
from ameicl.valuation.sampling import balanced_prompts

_SEAM_TOKENS = 2  # joining two texts can add this many
_ROBUST_STAGES = ("pilot", "race", "subsets")  # those that values are fitted on


@dataclass(frozen=True)
class Retired:
    """Examples that have left the pool. Old prompts still show them, so they stay in the model."""

    keys: Sequence[str] = ()
    classes: Sequence[int] = ()


class Workbench:
    """Examples too long for `shots` of them and a query to fit are shortened here."""

    def __init__(
        self,
        splits: Splits,
        engine: Engine,
        store: Store,
        shots: int | None = None,
        chat: bool | None = None,
        metric: Metric | None = None,
        retired: Retired = Retired(),
    ) -> None:
        chat = bool(engine.encoder.tokenizer.chat_template) if chat is None else chat
        self.splits = splits
        self.retired = retired
        self.prompter = prompter = Prompter(splits.task, engine.encoder, chat)
        self.task = prompter.task
        everything = [*splits.candidates, *splits.dev]
        answers = {e.label: prompter.count(prompter.answer(str(e.label))) for e in everything}
        sizes = np.array([prompter.count(prompter.body(e)) for e in everything])
        answer_sizes = np.array([answers[e.label] for e in everything])
        answer_tokens = int(answer_sizes.max()) + (0 if self.task.labels else 4)
        self.scoring = Scoring(engine, prompter, store, metric, answer_tokens)

        room = (
            engine.info.context - prompter.count(prompter.prefix([])) - length(engine.encoder.bos)
        )
        around = prompter.turn_tokens + _SEAM_TOKENS
        classes = len(self.task.labels)
        if shots is None:
            fitting = int(room // (np.percentile(sizes, 95) + answer_tokens + around)) - 1
            shots = 4 if classes <= 2 else min(classes, max(fitting, 4))
        if shots > len(splits.candidates):
            raise InputError(
                f"{shots} shots need more than the pool's {len(splits.candidates)} examples"
            )
        self.shots = shots
        cap = room // (shots + 1) - around - answer_tokens
        fitted = [
            e if n <= cap else prompter.shortened(e, cap)
            for e, n in zip(everything, sizes, strict=True)
        ]
        self.shortened = int((sizes > cap).sum())
        self.examples = fitted[: len(splits.candidates)]
        self.queries = fitted[len(self.examples) :] + [self.examples[i] for i in splits.trusted]
        self._body_tokens = sizes.clip(max=cap)
        self._answer_tokens = answer_sizes
        self._measure: Callable[[Job], int] = Job.necessary_tokens
        self.robust = engine.has_hidden_states and classes > 0

    def charge(self, measure: Callable[[Job], int]) -> None:
        """Choose how a job counts against the budget."""
        if measure != self._measure:
            self._measure = measure
            self.__dict__.pop("problem", None)

    def measured_rate(self) -> float:
        """Charged tokens per second, timed on prompts with few queries and with many."""
        problem, rng = self.problem, np.random.default_rng(0)
        tokens = seconds = 0.0
        for timed, calls in ((False, 20), (True, 6), (True, 100), (True, 20)):
            queries = rng.permutation(problem.dev)[:calls]
            each = problem.prompt_tokens + problem.query_tokens[queries].sum()
            count = max(1, round(self.scoring.engine.batch_tokens / (3 if timed else 8) / each))
            prompts = balanced_prompts(rng, problem.by_class(), self.shots, count)
            asked, start = np.tile(queries, (count, 1)), time.perf_counter()
            self("race", prompts, asked)
            seconds += timed * (time.perf_counter() - start)
            tokens += timed * self.cost(prompts, asked)
        return tokens / seconds

    @cached_property
    def problem(self) -> Problem:
        splits, count = self.splits, len(self.examples)
        labels = classes_of(self.task, self.examples)
        tokens = (self._body_tokens + self._answer_tokens + self.prompter.turn_tokens)[:count]
        features = text_features([e.content for e in self.examples], labels, tokens)
        asked = np.concatenate([np.arange(count, len(self._body_tokens)), splits.trusted]).astype(
            int
        )
        own = (self._body_tokens + (0 if self.task.labels else self._answer_tokens))[asked]
        gone = len(self.retired.keys)
        return Problem(
            labels=np.concatenate([labels, self.retired.classes]).astype(int),
            classes=max(len(self.task.labels), 1),
            shots=self.shots,
            gold=classes_of(self.task, self.queries),
            dev=len(splits.dev),
            sources=np.where(asked < count, asked, -1),
            example_tokens=tokens,
            query_tokens=self._call_tokens(own),
            features=np.pad(features, ((0, gone), (0, 0))),
            retired=gone,
        )

    def _call_tokens(self, own: np.ndarray) -> np.ndarray:
        """Scale queries' own tokens to what a call costs, with its labels and shared wording."""
        some = np.arange(min(32, len(self.splits.dev)))
        prompts = [self.examples[i : i + self.shots] for i in range(4) if i < len(self.examples)]
        many, one = (
            self.scoring.cost([(p, self.queries[:n]) for p in prompts], self._measure)
            / len(prompts)
            for n in (len(some), 1)
        )
        added = (many - one - own[some[1:]].sum()) / max(len(some) - 1, 1)
        return np.maximum(own + added, 1.0)

    def rows(self, prompts: np.ndarray, queries: np.ndarray) -> list[Row]:
        return [
            ([self.examples[i] for i in prompt], [self.queries[i] for i in asked])
            for prompt, asked in zip(prompts.tolist(), queries.tolist(), strict=True)
        ]

    def cost(self, prompts: np.ndarray, queries: np.ndarray) -> int:
        return self.scoring.cost(self.rows(prompts, queries), self._measure)

    def __call__(self, stage: Stage, prompts: np.ndarray, queries: np.ndarray) -> Trial:
        robust = self.robust and stage in _ROBUST_STAGES
        return Trial(
            stage, prompts, queries, *self.scoring.score(self.rows(prompts, queries), robust)
        )

    def replayed(self, trial: Trial, engine: Callable[[], Engine]) -> Trial:
        """The trial with robustness directions from another engine."""
        _, direction = self.scoring.score(self.rows(trial.prompts, trial.queries), True, engine)
        return replace(trial, direction=direction)

    def demonstrations(self, prompt: np.ndarray) -> list[Example]:
        return [self.examples[index] for index in prompt]
