"""A pool fitted to a model: the valuation problem, and the scorer that answers for it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from ameicl.data.splits import Splits, classes_of
from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.errors import InputError
from ameicl.programs.context import ContextWindow
from ameicl.programs.layout import Layout
from ameicl.programs.program import Generated, Program, Restricted
from ameicl.scoring.scorer import ProgramScorer, Row
from ameicl.scoring.unanswered import mark_unanswered
from ameicl.valuation.features import text_features
from ameicl.valuation.problem import Problem, Trial
from ameicl.valuation.sampling import balanced_prompts

_SPARE_ANSWER_TOKENS = 4  # that free text may run past the longest reference
# Probability outside the labels is spread over many answers, of which the likeliest has this share.
# It best predicts what SmolLM2-135M-Instruct generates on Banking77.
_LIKELIEST_OUTSIDE = 0.2


def likeliest_outside(logprobs: np.ndarray) -> np.ndarray:
    """Roughly, each call's log-probability of the likeliest answer that is no label."""
    rest = np.maximum(-np.expm1(logsumexp(logprobs, axis=-1)), 1e-6)
    return np.asarray(np.log(_LIKELIEST_OUTSIDE * rest))


def with_outside(logprobs: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """Logits [..., calls, classes] in which the gold label leads only if it beats both the other
    labels and the likeliest answer that is no label."""
    is_gold = gold[..., None] == np.arange(logprobs.shape[-1])
    rival = np.where(is_gold, -np.inf, logprobs).max(axis=-1)
    return logprobs - is_gold * np.maximum(likeliest_outside(logprobs) - rival, 0)[..., None]


@dataclass(frozen=True, eq=False)
class FittedPool:
    """Turns the valuation's indices into programs and queries. Its examples are shortened so that
    `shots` of them and a query fit the context window."""

    splits: Splits
    scorer: ProgramScorer
    window: ContextWindow
    shots: int
    answer_tokens: int  # room for the longest answer
    examples: list[Example]  # the candidates
    queries: list[Example]  # the dev rows, then the candidates whose labels can be trusted
    shortened: int
    body_sizes: np.ndarray  # tokens of the candidates, then of the dev rows
    answer_sizes: np.ndarray
    # A default budget counts necessary tokens, so that it buys as many scores on every engine. A
    # stated one counts the engine's own.
    counts_necessary: bool = True
    # The classes of examples that have left the pool, by key. Old prompts still show them.
    retired: Mapping[str, int] = field(default_factory=dict)
    # Whether `score` lets an answer that is no label beat the right one, as it can in generation.
    counts_outside: bool = False

    @classmethod
    def fit(
        cls, splits: Splits, scorer: ProgramScorer, layout: Layout, shots: int | None
    ) -> "FittedPool":
        window, count = ContextWindow(layout, scorer.engine), len(splits.candidates)
        everything = [*splits.candidates, *splits.dev]
        by_label = {x: window.answer_tokens(str(x)) for x in {e.label for e in everything}}
        answers = np.array([by_label[example.label] for example in everything])
        bodies = np.array(list(map(window.body_tokens, everything)))
        classes = len(layout.task.labels)
        longest = int(answers.max()) + (0 if classes else _SPARE_ANSWER_TOKENS)
        if shots is None:
            fitting = window.shots_that_fit(float(np.percentile(bodies, 95)), longest)
            shots = 4 if classes <= 2 else min(classes, max(fitting, 4))
        if shots > count:
            raise InputError(f"{shots} shots need more than the pool's {count} examples")
        room = window.room([], shots + 1, longest)
        fitted = [
            example if size <= room else window.shortened(example, room)
            for example, size in zip(everything, bodies, strict=True)
        ]
        examples, queries = fitted[:count], fitted[count:] + [fitted[i] for i in splits.trusted]
        sizes = int((bodies > room).sum()), bodies.clip(max=room), answers
        return cls(splits, scorer, window, shots, longest, examples, queries, *sizes)

    def with_layout(self, layout: Layout) -> "FittedPool":
        """The same examples and number of shots in other words."""
        return replace(
            self.fit(self.splits, self.scorer, layout, self.shots),
            counts_necessary=self.counts_necessary,
            retired=self.retired,
            counts_outside=self.counts_outside,
        )

    def relabelled(self, guesses: np.ndarray) -> "FittedPool":
        """With a guessed class for each candidate, in place of a random one. A class that is never
        guessed keeps one of its examples, since every prompt shows it."""
        drawn, classes = self.problem.labels[: len(guesses)], guesses.copy()
        while len(lacking := np.setdiff1d(drawn, classes)):
            classes[np.argmax(drawn == lacking[0])] = lacking[0]
        labels = (self.layout.task.labels[each] for each in classes.tolist())
        rows = [replace(row, label=next(labels)) for row in self.splits.candidates]
        return replace(self, splits=replace(self.splits, candidates=rows)).with_layout(self.layout)

    @property
    def layout(self) -> Layout:
        return self.window.layout

    @property
    def engine(self) -> Engine:
        return self.scorer.engine

    @cached_property
    def problem(self) -> Problem:
        task, count = self.layout.task, len(self.examples)
        labels = classes_of(task, self.examples)
        tokens = (self.body_sizes + self.answer_sizes + self.window.turn_tokens)[:count]
        features = text_features([example.content for example in self.examples], tokens)
        asked = np.array([*range(count, len(self.body_sizes)), *self.splits.trusted])
        own = (self.body_sizes + (0 if task.labels else self.answer_sizes))[asked]
        return Problem(
            labels=np.array([*labels, *self.retired.values()]),
            classes=max(len(task.labels), 1),
            shots=self.shots,
            gold=classes_of(task, self.queries),
            dev=len(self.splits.dev),
            sources=np.where(asked < count, asked, -1),
            example_tokens=tokens,
            query_tokens=self._call_tokens(own),
            features=np.pad(features, ((0, len(self.retired)), (0, 0))),
            retired=len(self.retired),
        )

    def _call_tokens(self, own: np.ndarray) -> np.ndarray:
        """Scale queries' own tokens to what a call costs, with its labels and shared wording."""
        calls, count = min(32, len(self.splits.dev)), len(self.examples)
        starts = range(min(4, count) if self.shots else 1)
        programs = [self._searched(range(count)[i : i + self.shots]) for i in starts]
        many, one = (
            self.scorer.cost([(each, self.queries[:n]) for each in programs], self.counts_necessary)
            / len(programs)
            for n in (calls, 1)
        )
        return np.maximum(own + (many - one - own[1:calls].sum()) / max(calls - 1, 1), 1.0)

    def program(self, prompt: Sequence[int] | np.ndarray) -> Program:
        rule = Restricted() if self.layout.answers else Generated()
        return Program(self.layout, [self.examples[i] for i in prompt], self.answer_tokens, rule)

    def _searched(self, prompt: Sequence[int]) -> Program:
        program = self.program(prompt)
        return replace(program, layout=self._ended) if self.counts_outside else program

    @cached_property
    def _ended(self) -> Layout:
        return self.layout.with_ending(self.engine)

    def rows(self, prompts: np.ndarray, queries: np.ndarray) -> list[Row]:
        return [
            (self._searched(prompt), [self.queries[i] for i in asked])
            for prompt, asked in zip(prompts.tolist(), queries.tolist(), strict=True)
        ]

    def cost(self, prompts: np.ndarray, queries: np.ndarray) -> int:
        return self.scorer.cost(self.rows(prompts, queries), self.counts_necessary)

    def score(
        self,
        prompts: np.ndarray,
        queries: np.ndarray,
        robust: bool = False,
        engine: Callable[[], Engine] | None = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Logits [prompts, calls, classes], with directions if they are wanted and can be had,
        from this engine or the one that `engine` supplies."""
        robust &= bool(self.layout.answers) and (self.engine.has_hidden_states or bool(engine))
        rows, shape = self.rows(prompts, queries), (*queries.shape, -1)
        logits, direction = self.scorer.score(rows, robust, self.counts_outside, engine)
        asked = (query for _, some in rows for query in some)
        mark_unanswered(self.engine, self.layout.task, logits, asked)
        if self.counts_outside:
            logits = with_outside(logits, self.problem.gold[queries].ravel())
        return logits.reshape(shape), None if direction is None else direction.reshape(shape)

    def as_scored(self, trial: Trial) -> Trial:
        """A trial that `score` gave under `counts_outside`, with its right labels not lowered."""
        robust = trial.direction is not None and self.engine.has_hidden_states
        logits, _ = self.scorer.score(self.rows(trial.prompts, trial.queries), robust, True)
        return replace(trial, logits=logits.reshape(trial.logits.shape))

    def random_prompts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        if not self.shots:
            return np.zeros((count, 0), int)
        return balanced_prompts(rng, self.problem.by_class(), self.shots, count)

    def measured_rate(self) -> float:
        """Charged tokens per second, timed on prompts with few queries and with many."""
        problem, rng = self.problem, np.random.default_rng(0)
        tokens = seconds = 0.0
        for timed, calls in ((False, 20), (True, 6), (True, 100), (True, 20)):
            queries = rng.permutation(problem.dev)[:calls]
            each = problem.prompt_tokens + problem.query_tokens[queries].sum()
            count = max(1, round(self.engine.batch_tokens / (3 if timed else 8) / each))
            prompts, asked = self.random_prompts(rng, count), np.tile(queries, (count, 1))
            start = time.perf_counter()
            self.score(prompts, asked, robust=True)
            seconds += timed * (time.perf_counter() - start)
            tokens += timed * self.cost(prompts, asked)
        return tokens / seconds
