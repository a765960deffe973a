"""Read every row of a pool once, and learn from that the readout, the baselines, and which labels
are doubtful."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import log_softmax

from ameicl.data.splits import classes_of
from ameicl.data.task import Example
from ameicl.programs import fitting
from ameicl.programs.embedding import Embedder
from ameicl.programs.program import Program, Restricted, plain_text
from ameicl.programs.readout import Linear, LinearProgram, Reading, text_features
from ameicl.programs.tfidf import Tfidf
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.scorer import possible
from ameicl.scoring.states import fitted_request, read_features
from ameicl.valuation.objectives import Objective

_SHOTS = 4
_CHEAP_LABEL_TOKENS = 8  # that scoring the labels may add to a call
_RIDGE_ROWS = 6000  # its time grows with their cube
_FEWEST_OF_A_CLASS = 4  # in a sample
_MOST_SCORES = 10_000_000  # rows or terms, times classes, in a logistic regression
_ROWS_AT_ONCE = 2048
_LARGE_POOL, _LARGE_POOL_WIDTH = 20_000, 512  # bounds the states that are stored
# Answers that divide the probabilities by the prior to this power suit the objective.
_PRIOR_POWERS = {"balanced-accuracy": 1.0, "macro-f1": 0.5}


@dataclass(frozen=True, eq=False)
class Survey:
    programs: dict[str, Program]  # "tfidf", and if they can be had "embedding" and "readout"
    held_out: dict[str, np.ndarray]  # their log-probabilities [queries, classes], with offsets
    # For each candidate. A margin is the logit of its label less the best other.
    margins: np.ndarray  # the model's own, or NaN where the labels were not scored
    readout_margins: np.ndarray  # held out
    doubt: np.ndarray  # the chance that its label is wrong
    suggested: np.ndarray  # the likeliest class
    dev_doubt: np.ndarray
    dev_suggested: np.ndarray


def survey_tokens(pool: FittedPool, seed: int) -> int:
    """About what `survey` computes, without calling the model."""
    reader, rows = _Reader.of(pool, seed), _Rows.of(pool, seed)
    distinct = list({plain_text(row): row for row in rows.examples}.values())
    sample = distinct[:: -(-len(distinct) // _ROWS_AT_ONCE)]
    request = fitted_request(pool.scorer, reader.prompt, reader.reading, sample)[0]
    tokens = pool.engine.estimate([request], pool.counts_necessary) * len(distinct) / len(sample)
    prompts = len(reader.prompt.demonstrations) + tokens * 2 / pool.engine.batch_tokens
    return round(tokens + prompts * pool.engine.prefix_tokens(request.prefix))


def survey(
    pool: FittedPool, embedder: Embedder, objective: Objective, seed: int, use_model: bool = True
) -> Survey:
    """For a task with classes. Without `use_model`, the baselines alone judge the labels."""
    rows, classes = _Rows.of(pool, seed), len(pool.layout.task.labels)
    train = rows.train[: _MOST_SCORES // classes]
    tfidf = Tfidf.fit([rows.examples[i].text for i in train], _MOST_SCORES // classes)
    used = None if embedder.is_tfidf else embedder
    prior = fitting.log_prior(rows.gold[train], classes)
    power = _PRIOR_POWERS.get(objective.name, 0) * (not pool.layout.task.multiple_choice)
    rule = Restricted((-power * prior).tolist() if power else None)
    blank = LinearProgram(pool.layout, [], pool.answer_tokens, rule, linear=Linear({}, prior))

    programs, scores = {}, {}
    texts = text_features(rows.examples, used, tfidf)
    for name in sorted(texts, reverse=True):
        fit = fitting.logistic(name, texts[name][train], rows.gold[train], classes)
        own: dict[str, Any] = {"tfidf": tfidf} if name == "tfidf" else {"embedder": used}
        programs[name] = replace(blank, linear=fit.linear, **own)
        scores[name] = np.empty((len(rows.gold), classes), np.float32)
        for part in rows.parts():
            scores[name][part] = fit.linear({name: texts[name][part]})
        scores[name][train] = fit.held_out

    reader = _Reader.of(pool, seed) if use_model else None
    baselines = [(programs[name].linear, scores[name]) for name in programs]
    linear, logits, margins = _stacked(rows, train[:_RIDGE_ROWS], reader, texts, baselines, prior)
    if reader:
        shown, scores["readout"] = reader.prompt.demonstrations, logits
        readout = replace(blank, demonstrations=shown, linear=linear, reading=reader.reading)
        programs["readout"] = replace(readout, embedder=used, tfidf=tfidf)
    for each in (logits, *(scores[name] for name in texts)):
        rows.settle(each)
    judged = _judged(rows, logits, train[:_RIDGE_ROWS], pool.splits.labelled)
    for each in scores.values():
        for part in rows.parts():
            each[part] = log_softmax(each[part] - power * prior, axis=1)
    held_out = {name: each[: len(pool.queries)] for name, each in scores.items()}
    dev = [each[: len(pool.splits.dev)] for each in judged[1:]]
    per_candidate = (each[rows.candidates] for each in (margins, *judged))
    return Survey(dict(programs), held_out, *per_candidate, *dev)


@dataclass(frozen=True, eq=False)
class _Rows:
    """The pool's queries, then its other candidates, none of them shortened."""

    examples: list[Example]
    gold: np.ndarray
    queries: int
    candidates: np.ndarray  # where each stands
    first: np.ndarray  # for each, the first row with its text
    train: np.ndarray  # the queries that are the first with their texts, in random order

    @classmethod
    def of(cls, pool: FittedPool, seed: int) -> "_Rows":
        splits, task = pool.splits, pool.layout.task
        others = np.setdiff1d(np.arange(len(pool.examples)), splits.trusted).tolist()
        order = [*splits.trusted, *others]
        examples = [*splits.dev, *(splits.candidates[i] for i in order)]
        gold = classes_of(task, [*pool.queries, *(pool.examples[i] for i in others)])
        places: dict[str, int] = {}
        first = np.array([places.setdefault(plain_text(e), at) for at, e in enumerate(examples)])
        train = np.random.default_rng([seed, 14]).permutation(np.unique(first[: len(pool.queries)]))
        # Any sample from the start then has a few rows of every class.
        train = train[np.argsort(fitting.turns(gold[train]) >= _FEWEST_OF_A_CLASS, kind="stable")]
        candidates = len(splits.dev) + np.argsort(order)
        return cls(examples, gold, len(pool.queries), candidates, first, train)

    def parts(self) -> Iterator[slice]:
        return (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(self.gold), _ROWS_AT_ONCE))

    def settle(self, logits: np.ndarray) -> None:
        """Give a repeated text its first row's held-out logits, and rule out absent options."""
        repeats = np.flatnonzero(self.first != np.arange(len(self.first)))
        logits[repeats] = logits[self.first[repeats]]
        for part in self.parts():
            logits[part] = possible(logits[part], self.examples[part])


@dataclass(frozen=True, eq=False)
class _Reader:
    pool: FittedPool
    prompt: Program
    reading: Reading

    @classmethod
    def of(cls, pool: FittedPool, seed: int) -> "_Reader":
        """The prompt shows dev rows, drawn by their hashes, so a change to the pool leaves it."""
        engine, window = pool.engine, pool.window

        def draw(row: Example) -> bytes:
            return hashlib.sha256(f"{seed} {row.key}".encode()).digest()

        short = (e for e in pool.splits.dev if window.body_tokens(e) < engine.info.context // 16)
        drawn = sorted(short, key=draw)
        turns = fitting.turns(classes_of(pool.layout.task, drawn))
        shown = [drawn[at] for at in sorted(np.argsort(turns, kind="stable")[:_SHOTS])]
        extra = sum(window.answer_tokens(label) - 1 for label in pool.layout.task.labels)
        depth = engine.layers if engine.has_hidden_states else 0
        reading = Reading(
            labels=extra <= _CHEAP_LABEL_TOKENS or not engine.has_hidden_states,
            hidden=engine.has_hidden_states,
            layers=tuple(sorted({depth // 2, depth * 2 // 3} - {0})),
            width=_LARGE_POOL_WIDTH if len(pool.examples) > _LARGE_POOL else None,
        )
        return cls(pool, Program(pool.layout, shown, pool.answer_tokens), reading)

    def features(self, rows: Sequence[Example]) -> dict[str, np.ndarray]:
        """A row that the prompt shows is read without itself, or it would see its own label."""
        groups: dict[str | None, list[int]] = {}
        for at, row in enumerate(rows):
            groups.setdefault(plain_text(row) if self.prompt.shows(row) else None, []).append(at)
        features: dict[str, np.ndarray] = {}
        for text, places in groups.items():
            shown = [row for row in self.prompt.demonstrations if plain_text(row) != text]
            some, prompt = [rows[at] for at in places], replace(self.prompt, demonstrations=shown)
            request = fitted_request(self.pool.scorer, prompt, self.reading, some)[0]
            for name, block in read_features(self.pool.scorer, request, self.reading, some).items():
                if name not in features:
                    features[name] = np.empty((len(rows), block.shape[1]), np.float32)
                features[name][places] = block
        return features


def _stacked(
    rows: _Rows,
    train: np.ndarray,
    reader: _Reader | None,
    texts: dict[str, Any],
    baselines: list[tuple[Linear, np.ndarray]],
    prior: np.ndarray,
) -> tuple[Linear, np.ndarray, np.ndarray]:
    """A weighted sum of a ridge regression on everything, the baselines, the model's own logits and
    the prior. With it come every row's logits as if it were unseen, and the model's margins."""

    def features(some: np.ndarray) -> dict[str, Any]:
        read = reader.features([rows.examples[i] for i in some]) if reader else {}
        return read | {name: block[some] for name, block in texts.items()}

    known, gold, classes = features(train), rows.gold[train], len(prior)
    ridge = fitting.ridge(known, gold, classes)
    plain = [Linear({}, prior)]
    if "labels" in known:
        identity = np.eye(classes, dtype=np.float32)
        plain.insert(0, Linear({"labels": identity}, -known["labels"].mean(axis=0)))

    def members(some: np.ndarray, x: dict[str, Any], first: np.ndarray) -> np.ndarray:
        others = (np.broadcast_to(linear(x), first.shape) for linear in plain)
        return np.array([first, *(scores[some] for _, scores in baselines), *others], np.float32)

    logits = np.empty((len(rows.gold), classes), np.float32)
    margins = np.full(len(rows.gold), np.nan)
    scores, half = members(train, known, ridge.held_out), fitting.folds_of(gold, 2)
    for own in (half == 0, half == 1):
        shares = fitting.stack(scores[:, ~own], gold[~own])
        logits[train[own]] = np.tensordot(shares, scores[:, own], 1)
    shares = fitting.stack(scores, gold)
    if "labels" in known:
        margins[train] = _margins(known["labels"], gold)
    rest = np.setdiff1d(np.arange(len(logits)), train)
    for start in range(0, len(rest), _ROWS_AT_ONCE):
        x = features(some := rest[start : start + _ROWS_AT_ONCE])
        logits[some] = np.tensordot(shares, members(some, x, ridge.linear(x)), 1)
        if "labels" in x:
            margins[some] = _margins(x["labels"], rows.gold[some])
    linears = [ridge.linear, *(linear for linear, _ in baselines), *plain]
    return Linear.mix(shares, linears), logits, margins


def _margins(logits: np.ndarray, gold: np.ndarray) -> np.ndarray:
    is_gold = np.arange(logits.shape[1]) == gold[:, None]
    return logits[is_gold] - np.where(is_gold, -np.inf, logits).max(axis=1)


def _judged(
    rows: _Rows, logits: np.ndarray, train: np.ndarray, labelled: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's margin, the doubt on its label, and its likeliest class."""
    doubt_of = fitting.doubt(logits[train], rows.gold[train])
    margins, doubt = np.empty((2, len(logits)))
    for part in rows.parts():
        gold = rows.gold[part]
        margins[part], doubt[part] = _margins(logits[part], gold), doubt_of(logits[part], gold)
        if not labelled:  # a made-up label is no evidence for itself
            made_up = np.arange(part.start, part.start + len(gold)) >= rows.queries
            own = np.exp(log_softmax(logits[part], axis=1)[np.arange(len(gold)), gold])
            doubt[part] = np.where(made_up, 1 - own, doubt[part])
    return margins, doubt, logits.argmax(axis=1)
