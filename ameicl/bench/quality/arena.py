"""What every method in a comparison gets: the same engine, data, test rows and stored scores."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ameicl.data.splits import classes_of
from ameicl.data.task import Example
from ameicl.engine.job import Job, Readings
from ameicl.engine.tokens import with_tokenizer
from ameicl.errors import InputError
from ameicl.programs.program import Program
from ameicl.run.settings import Settings
from ameicl.scoring.apply import apply
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.scorer import Computed
from ameicl.valuation.problem import Trial
from ameicl.valuation.sampling import (
    ascending_prompt,
    balanced_prompts,
    best_of_each_class,
    distinct_prompts,
)

Prompt = Sequence[Example]
Classifier = Callable[[Prompt, Sequence[Example]], np.ndarray]  # -> logits [queries, classes]


@dataclass(frozen=True)
class Protocol:
    prompts: int = 50  # evaluated for each method
    pool_prompts: int = 1000  # R, for CondAcc, Datamodels, DemoShapley and TopPrompts
    subsets: int = 100  # of the paper's method
    many_shots: int = 32  # at most
    dataicl_prompts: bool = False  # only require every class to appear, as DataICL does


@dataclass(frozen=True, eq=False)
class Selection:
    """What a method chose: prompts for the stable-set protocol, and maybe one best prompt."""

    prompts: Sequence[Prompt]
    single: Prompt | None = None
    classify: Classifier | None = None  # for methods that do not just read the label logits
    details: dict[str, Any] = field(default_factory=dict)
    stable_set: Prompt | None = None  # what `prompts` were drawn from
    ordered: Sequence[Prompt] = ()  # the same protocol, in the method's own order
    # Arrays with an entry for each of the pool's examples.
    values: np.ndarray | None = None  # higher is better
    stderr: np.ndarray | None = None  # of values that are effects in points of accuracy
    doubt: np.ndarray | None = None  # higher if the label is likelier to be wrong
    eps: float | None = None  # if the values also count robust accuracy


class Arena:
    def __init__(
        self, pool: FittedPool, test: Sequence[Example], settings: Settings, protocol: Protocol
    ) -> None:
        if not pool.layout.answers:
            raise InputError("the benchmarks need a task with classes, not free-text answers")
        if not pool.shots:
            raise InputError("the benchmarks need --shots 1 or more; `zero-shot` is a method")
        if len(settings.instructions) > 1:
            raise InputError("all methods get the same wording, so give at most one --instruction")
        self.pool = pool
        self.task = pool.layout.task
        self.problem = pool.problem
        self.scorer = pool.scorer
        self.engine = with_tokenizer(pool.engine, "this benchmark")
        self.test = test
        self.settings = settings
        self.protocol = protocol
        self.dev = np.arange(self.problem.dev)
        self.dev_gold = self.problem.gold[self.dev]
        self.adaptive_tokens: int | None = None  # what that method spent here, once it has run

    def rng(self, purpose: str) -> np.random.Generator:
        digest = hashlib.sha256(purpose.encode()).digest()
        return np.random.default_rng([self.settings.seed, int.from_bytes(digest[:4], "big")])

    def on_dev(self, prompts: np.ndarray) -> Trial:
        queries = np.tile(self.dev, (len(prompts), 1))
        return Trial("dev", prompts, queries, *self.pool.score(prompts, queries))

    def demonstrations(self, prompt: Sequence[int] | np.ndarray) -> Prompt:
        return self.pool.program(prompt).demonstrations

    def program(self, prompt: Prompt) -> Program:
        return Program(self.pool.layout, prompt, self.pool.answer_tokens)

    def derive(self, job: Job, calls: int, reduce: Callable[[Readings], np.ndarray]) -> np.ndarray:
        """Run any job, and store `calls` rows of numbers that are derived from its readings."""
        digest = hashlib.sha256(repr((calls, job.gold, job.normalize, job.hidden)).encode())
        for context, labels in zip(job.contexts, job.labels, strict=True):
            digest.update(b"\xff\xff\xff\xff".join([context, *labels.tokens, b""]))

        def compute(_: list[int]) -> Computed:
            readings = self.engine.run(job)
            data = reduce(readings).astype("<f4").tobytes()
            return [data], readings.computed_tokens, readings.cached_tokens

        (data,) = self.scorer.stored([digest.digest()[:16]], [calls], compute)
        return np.frombuffer(data, "<f4").astype(float).reshape(calls, -1)

    def accuracies(self, trial: Trial) -> np.ndarray:
        return np.asarray((trial.logits.argmax(axis=-1) == self.dev_gold).mean(axis=1))

    def pool_prompts(self, count: int) -> np.ndarray:
        """DataICL's random prompts, each set in two orders. Fewer are the start of more."""
        problem, rng, prompts = self.problem, self.rng("pool"), []
        for _ in range(-(-count // 2)):
            if problem.classes == 2:
                chosen = rng.choice(problem.size, problem.shots, replace=False)
            else:
                chosen = balanced_prompts(rng, problem.by_class(), problem.shots, 1)[0]
            other = rng.permutation(chosen)
            prompts += [chosen, np.roll(chosen, 1) if (other == chosen).all() else other]
        return np.array(prompts[:count])

    def scored_pool(self) -> Trial:
        return self.on_dev(self.pool_prompts(self.protocol.pool_prompts))

    def draw(self, subset: np.ndarray | None = None) -> np.ndarray:
        """The protocol's prompts from a subset, or from the whole pool."""
        problem, rng, count = self.problem, self.rng("evaluation"), self.protocol.prompts
        members = problem.by_class(subset)
        if not self.protocol.dataicl_prompts:
            return distinct_prompts(rng, members, problem.shots, count)
        drawn = distinct_prompts(rng, [np.concatenate(members)], problem.shots, 50 * count)
        classes = np.array([len(set(labels)) for labels in problem.labels[drawn].tolist()])
        return np.asarray(drawn[classes == classes.max()][:count])

    def select(
        self, prompts: np.ndarray, single: np.ndarray | None = None, **details: Any
    ) -> Selection:
        show = self.demonstrations
        return Selection(
            list(map(show, prompts)), None if single is None else show(single), details=details
        )

    def checked(self, numbers: ArrayLike, name: str = "values") -> np.ndarray:
        """As an array of one finite number for each example."""
        wanted = f"{name} must be {self.problem.size} finite numbers, one for each example"
        try:
            array = np.asarray(numbers, float)
        except (TypeError, ValueError):
            raise InputError(f"{wanted}, not {type(numbers).__name__}") from None
        if array.shape != (self.problem.size,) or not np.isfinite(array).all():
            finite = np.isfinite(array).sum()
            raise InputError(f"{wanted}; got the shape {array.shape}, with {finite} finite")
        return array

    def ranks(self, scores: np.ndarray) -> np.ndarray:
        """From 0 for the lowest score. Ties fall at random."""
        return np.lexsort((self.rng("ties").random(len(scores)), scores)).argsort()

    def in_own_order(self, prompts: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Ascending value, as in the paper."""
        return np.take_along_axis(prompts, self.ranks(values)[prompts].argsort(), axis=1)

    def stable(
        self, subset: np.ndarray, single: np.ndarray, values: np.ndarray, **details: Any
    ) -> Selection:
        """A stable set's prompts, in random order and in the method's own."""
        prompts = self.draw(subset)
        return replace(
            self.select(prompts, single, **details),
            stable_set=self.demonstrations(subset),
            ordered=list(map(self.demonstrations, self.in_own_order(prompts, values))),
            values=values,
        )

    def by_scores(
        self,
        scores: ArrayLike,
        stderr: ArrayLike | None = None,
        doubt: ArrayLike | None = None,
        **details: Any,
    ) -> Selection:
        """The stable set and the single prompt that these scores give."""
        values, members = self.checked(scores), self.problem.by_class()
        ranks = self.ranks(values)
        subset = best_of_each_class(members, ranks, self.problem.stable_per_class)
        single = ascending_prompt(members, ranks, self.problem.shots)
        return replace(
            self.stable(subset, single, values, **details),
            stderr=None if stderr is None else self.checked(stderr, "stderr"),
            doubt=None if doubt is None else self.checked(doubt, "doubt"),
        )

    def logits(self, prompt: Prompt, queries: Sequence[Example]) -> np.ndarray:
        return apply(self.scorer, self.program(prompt), queries).logits

    def accuracy(self, selection: Selection, prompt: Prompt, test: Sequence[Example]) -> float:
        counted = ~np.array(list(map(self.program(prompt).shows, test)))
        logits = (selection.classify or self.logits)(prompt, test)
        return 100 * float((logits.argmax(axis=1) == classes_of(self.task, test))[counted].mean())

    def blank(self, text: str) -> Example:
        """A query with this text in its first field, and nothing in the others."""
        like = self.pool.queries[0]
        fields = dict.fromkeys(like.fields, "") | {next(iter(like.fields)): text}
        return replace(like, fields=fields, options=0)
