"""Methods that change how a query is answered, not which examples are kept."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from ameicl.bench.quality.arena import Arena, Prompt, Selection
from ameicl.bench.quality.methods.metric_based import embeddings
from ameicl.data.task import Example
from ameicl.engine.job import Job
from ameicl.programs.embedding import load_embedder
from ameicl.scoring.apply import apply, fit_queries, rows_of
from ameicl.scoring.survey import survey
from ameicl.valuation.objectives import ACCURACY

CONTENT_FREE = ("N/A", "", "[MASK]")
Embed = Callable[[Arena, Sequence[Example]], np.ndarray]


def calibrated(logits: np.ndarray, content_free: np.ndarray) -> np.ndarray:
    """Divide each label's probability by its mean on the content-free queries."""
    return np.asarray(logits - np.log(softmax(content_free, axis=1).mean(axis=0)))


def calib(arena: Arena) -> Selection:
    blanks = [arena.blank(text) for text in CONTENT_FREE]
    selection = arena.select(arena.draw())
    for prompt in selection.prompts:  # these calls are the method's cost
        arena.logits(prompt, blanks)

    def classify(prompt: Prompt, queries: Sequence[Example]) -> np.ndarray:
        return calibrated(arena.logits(prompt, queries), arena.logits(prompt, blanks))

    return replace(selection, classify=classify)


def channel(arena: Arena) -> Selection:
    """The label comes first, and the model scores the query's text under each label."""
    template, engine = arena.pool.layout.template, arena.engine
    head, tail = template.parts[0], template.parts[-1]
    cue = tail.rpartition("\n")[2].strip() if "\n" in tail else "Label:"
    lead = head.rstrip(" ")

    def text(example: Example) -> str:
        return template.render(example.fields)[len(lead) :].removesuffix(f"\n{cue}")

    def classify(prompt: Prompt, queries: Sequence[Example]) -> np.ndarray:
        prefix = "".join(f"{cue} {each.label}\n{lead}{text(each)}\n" for each in prompt)
        asked = [f"{cue} {label}\n{lead}" for label in arena.task.labels] * len(queries)
        fitted = fit_queries(arena.scorer, [arena.program(prompt)], queries)
        texts = [(text(query),) for query in fitted for _ in arena.task.labels]
        job = Job(*engine.encoder.calls(prefix, asked, texts))
        return arena.derive(job, len(queries), lambda readings: readings.logprobs)

    return replace(arena.select(arena.draw()), classify=classify)


def readout(arena: Arena) -> Selection:
    """The classifier that `ameicl value` fits to what the model computes for the pool's rows."""
    embedder = load_embedder(arena.settings.embedder)
    found = survey(arena.pool, embedder, ACCURACY, arena.settings.seed)

    def classify(_: Prompt, queries: Sequence[Example]) -> np.ndarray:
        return apply(arena.scorer, found.programs["readout"], queries).logits

    return Selection([], [], classify, {"embedder": embedder.name}, doubt=found.doubt)


def nearest_last(pool: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    """For unit vectors, each query's nearest rows of the pool, with the nearest of all last."""
    return np.argsort(queries @ pool.T, axis=1, kind="stable")[:, -count:]


def knn(arena: Arena, embed: Embed = embeddings) -> Selection:
    examples, shots = arena.pool.examples, arena.problem.shots
    pool = embed(arena, examples)
    embed(arena, arena.test)  # part of the method's cost

    def classify(_: Prompt, queries: Sequence[Example]) -> np.ndarray:
        rows = []
        for query, near in zip(
            queries, nearest_last(pool, embed(arena, queries), shots + 1), strict=True
        ):
            prompt = [examples[i] for i in near if examples[i].content != query.content][-shots:]
            rows += rows_of(arena.scorer, arena.program(prompt), [query])
        return arena.scorer.score(rows)[0]

    return Selection([[]], classify=classify)
