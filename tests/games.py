"""Synthetic scorers, whose examples' effects are planted and so are known."""

import numpy as np

from ameicl.valuation.objectives import ACCURACY
from ameicl.valuation.problem import Problem, Valuation
from ameicl.valuation.sampling import balanced_prompts


class Game:
    """Each example shifts the labels' bias and the classes' separation, beside order and noise."""

    def __init__(
        self, size=200, classes=2, shots=4, seed=0, dev=100, shares=None, effect=1.0, separation=0.5
    ):
        rng = self.rng = np.random.default_rng(seed)
        labels = (
            np.arange(size) % classes if shares is None else rng.choice(classes, size, p=shares)
        )
        gold = np.r_[
            np.arange(dev) % classes if shares is None else rng.choice(classes, dev, p=shares),
            labels,
        ]
        self.problem = Problem(
            labels,
            classes,
            shots,
            gold,
            dev,
            np.r_[np.full(dev, -1), np.arange(size)],
            np.full(size, 20),
            np.full(len(gold), 16.0),
            rng.normal(size=(size, 3)),
        )
        self.bias = effect * rng.normal(0, 0.2, (size, classes))
        self.gain = effect * rng.normal(0, 0.12, size)
        self.difficulty = effect * rng.normal(0, 0.5, (len(gold), classes))
        self.effect, self.separation, self.tokens = effect, separation, 0

    def separations(self, prompts):
        return self.separation + self.gain[prompts].sum(axis=1)

    def logits(self, prompts, queries):
        problem, rng = self.problem, self.rng
        onehot = np.eye(problem.classes)
        recency = 0.2 * self.effect * onehot[problem.labels[prompts[:, -1]]]
        bias = (
            self.bias[prompts].sum(axis=1)
            + recency
            + self.effect * rng.normal(0, 0.15, recency.shape)
        )
        separation = self.separations(prompts)
        clean = bias[:, None] + separation[:, None, None] * onehot[problem.gold[queries]]
        return clean + self.difficulty[queries] + rng.normal(0, 0.1, clean.shape)

    def cost(self, prompts, queries):
        return 20 * prompts.size + 16 * queries.size

    def score(self, prompts, queries, robust):
        assert not (prompts[:, :, None] == self.problem.sources[queries][:, None]).any()
        assert (np.diff(np.sort(prompts), axis=1) > 0).all()
        self.tokens += self.cost(prompts, queries)
        direction = -np.eye(self.problem.classes)[self.problem.gold[queries]]
        return self.logits(prompts, queries), direction if robust else None

    def valuation(self, seed=0, objective=ACCURACY, prior=()):
        return Valuation(self.problem, self, objective, seed, prior)

    def accuracy(self, prompts, queries=None):
        queries = np.arange(self.problem.dev) if queries is None else queries
        asked = np.tile(queries, (len(prompts), 1))
        return ACCURACY.score(self.logits(prompts, asked), self.problem.gold[queries]).mean()

    def fresh_accuracy(self, prompts):
        return self.accuracy(
            np.resize(prompts, (60, self.problem.shots)),
            np.arange(min(len(self.problem.gold), 600)),
        )

    def random_prompts(self, count, examples=None):
        return balanced_prompts(
            self.rng, self.problem.by_class(examples), self.problem.shots, count
        )

    def true_values(self, examples):
        """By simulation: the change in dev accuracy when one replaces a member of its class."""
        prompts, values = self.random_prompts(600), []
        for example in examples:
            others = prompts[(prompts != example).all(axis=1)]
            mates = self.problem.labels[others] == self.problem.labels[example]
            changed = others.copy()
            changed[
                np.arange(len(others)), (mates * self.rng.random(mates.shape)).argmax(axis=1)
            ] = example
            values.append(self.accuracy(changed) - self.accuracy(others))
        return np.array(values)


class PairsGame(Game):
    """Not additive: a prompt is as good as its two extremes, and neighbours of a kind clash."""

    def separations(self, prompts):
        gains, kinds = self.gain[prompts], prompts // 2 % 3
        clashes = (kinds[:, 1:] == kinds[:, :-1]).sum(axis=1)
        return (self.separation + 2 * (gains.min(axis=1) + gains.max(axis=1))) * 0.7**clashes
