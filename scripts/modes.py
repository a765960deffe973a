"""Measure the modes through the public interface, and write docs/records/modes-CASE.json.

    python scripts/modes.py DATA_FOLDER CASE [SEEDS]

DATA_FOLDER holds the public tasks (see docs/benchmarks.md). A line is saved as it arrives, and
lines that the record has already are not measured again.
"""

import json
import random
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV

import ameicl
from ameicl.bench import output
from ameicl.bench.measure import environment
from ameicl.bench.quality.datasets import find_split
from ameicl.data.table import read_table
from ameicl.programs.embedding import load_embedder
from ameicl.programs.neighbours import vote_only
from ameicl.run.inputs import read_inputs
from ameicl.scoring.apply import apply
from ameicl.scoring.scorer import ProgramScorer
from ameicl.scoring.store import Store
from ameicl.valuation.objectives import ACCURACY

RECORDS = Path(__file__).parent.parent / "docs" / "records"
FIRST_SEED = 1001  # tuning uses those below 100
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-{}-Instruct"
TASKS = ("sst2", "subj", "agnews", "scicite", "banking77")
engine = cache(ameicl.load_engine)


def files(task: str) -> list[Any]:
    return [find_split(Path(sys.argv[1], task), split) for split in ("train", "dev", "test")]


def rows(path: Path) -> list[dict[str, Any]]:
    return read_table(path, "pool").records


@cache
def simple_classifiers(task: str) -> dict[str, float]:
    """Logistic regression on all labelled rows, written without ameicl's own baselines."""
    inputs = read_inputs(*files(task), ameicl.Settings())
    parts = [*inputs.splits.candidates, *inputs.splits.dev], inputs.test
    texts = [[row.fields["text"] for row in part] for part in parts]
    gold = [[row.label for row in part] for part in parts]
    features = {
        f"tfidf {n}": TfidfVectorizer(ngram_range=(1, n), sublinear_tf=True).fit(texts[0]).transform
        for n in (1, 2)
    }
    found = {}
    for name, vectors in (features | {"minilm": load_embedder().vectors}).items():
        search = GridSearchCV(LogisticRegression(solver="newton-cg"), {"C": [1, 10, 100]}, cv=3)
        found[name] = 100 * search.fit(vectors(texts[0]), gold[0]).score(vectors(texts[1]), gold[1])
    return {"tfidf": max(found["tfidf 1"], found["tfidf 2"]), "minilm": found["minilm"]}


def without_search(task: str, model: str, seed: int) -> ameicl.Result:
    """A run of 0 shots. The readout and the neighbours hardly depend on the search."""
    pool, dev, _ = files(task)
    options = {"engine": engine(model), "seed": seed, "shots": 0, "progress": False}
    if dev is None:  # scoring 77 labels on 400 dev rows would take most of the time
        dev, options["budget"] = random.Random(seed).sample(rows(pool), 20), 80_000
    return ameicl.value(pool, dev, **options)


def default_predict(task: str, seed: int) -> dict[str, Any]:
    result = without_search(task, GPT2, seed)
    found = ameicl.predict(result, files(task)[2], engine(GPT2), progress=False)
    (reported,) = (entry for entry in result.record.comparison if entry.name == found.mode)
    figures = {"mode": found.mode, "accuracy": found.accuracy, "reported": reported.accuracy}
    return figures | simple_classifiers(task)


def whole_run(seed: int) -> dict[str, Any]:
    """A default run on SST-2: its fixed prompt with no offsets, and its default mode."""
    pool, dev, test = files("sst2")
    result = ameicl.value(pool, dev, engine=engine(GPT2), seed=seed, progress=False)
    return {
        name: ameicl.predict(result, test, engine(GPT2), offsets, False).accuracy
        for name, offsets in (("prompt", False), ("best", True))
    }


def neighbours(model: str, seed: int) -> dict[str, Any]:
    result = without_search("banking77", model, seed)
    queries = result.task.examples(read_table(files("banking77")[2], "test"))
    scorer, program = ProgramScorer(engine(model), Store(None)), result.program_for("neighbours")
    ways = {"accuracy": program, "vote": vote_only(program)}
    return {name: apply(scorer, each, queries).score(ACCURACY) for name, each in ways.items()}


def uneven(seed: int) -> dict[str, Any]:
    """SST-2 with a ninth as many positive rows as negative ones, in every split."""
    rng, splits = random.Random(seed), []
    for path in files("sst2"):
        common, rare = (
            [r for r in rows(path) if r["output"] == x] for x in ("negative", "positive")
        )
        splits.append(common + rng.sample(rare, round(len(common) / 9)))
    result = ameicl.value(*splits[:2], engine=engine(GPT2), seed=seed, progress=False)
    gold = [row["output"] for row in splits[2]]
    found = {"constant": ["negative"] * len(gold)}
    for name, offsets in (("prompt", False), ("best", True)):
        records = ameicl.predict(result, splits[2], engine(GPT2), offsets, False).records
        found[name] = [record["prediction"] for record in records]
    scores = {name: 100 * f1_score(gold, said, average="macro") for name, said in found.items()}
    return scores | {"objective": result.record.objective, "signal": result.signal}


def intents(seed: int) -> dict[str, Any]:
    """15 of Banking77's intents, and transformers' own `generate` on the exported messages."""
    from transformers import pipeline

    pool, _, test = (path and rows(path) for path in files("banking77"))
    kept = random.Random(seed).sample(sorted({row["category"] for row in pool}), 15)
    pool, test = ([row for row in part if row["category"] in kept] for part in (pool, test))
    model = SMOL.format("135M")
    result = ameicl.value(pool, None, test, engine=engine(model), seed=seed, progress=False)
    messages, figures = json.loads(ameicl.export(result, "messages")), result.record.test
    chats = [[*messages, {"role": "user", "content": row["text"].strip()}] for row in test]
    generate = pipeline("text-generation", model, dtype=result.record.model.dtype)
    written = generate(chats, do_sample=False, max_new_tokens=16, return_full_text=False)
    said = [
        result.program.layout.label_of.get(each[0]["generated_text"].strip()) for each in written
    ]
    return {
        "restricted": figures.accuracy,
        "generated": figures.generated_accuracy,
        "real_generate": 100 * np.mean(np.array(said) == [row["category"] for row in test]),
        "invalid": figures.invalid_answers,
        "best": result.record.comparison[-1].accuracy,
        "tokens": result.tokens,
    }


def lines(case: str) -> Iterator[tuple[dict[str, str], Any]]:
    """What each line of a case is about, and the function that measures it for a seed."""
    if case == "default":
        yield from (({"task": t, "model": GPT2}, partial(default_predict, t)) for t in TASKS)
    elif case == "whole":
        yield {"task": "sst2", "model": GPT2}, whole_run
    elif case == "neighbours":
        models = (GPT2, SMOL.format("360M"))
        yield from (({"task": "banking77", "model": m}, partial(neighbours, m)) for m in models)
    elif case == "uneven":
        yield {"task": "sst2", "model": GPT2}, uneven
    elif case == "intents":
        yield {"task": "banking77", "model": SMOL.format("135M")}, intents
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    ameicl.tune_process()
    path = RECORDS / f"modes-{sys.argv[2]}.json"
    records = json.loads(path.read_text()) if path.exists() else []
    for seed in range(FIRST_SEED, FIRST_SEED + int((sys.argv[3:] or [5])[0])):
        for about, measure in lines(sys.argv[2]):
            line = about | {"seed": seed}
            if not any(line.items() <= record.items() for record in records):
                print(line := line | measure(seed), flush=True)
                output.save(path, records := [*records, line | environment()])
