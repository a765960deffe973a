"""Label words, the race between wordings, and answers that fall outside the labels."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score
from support import example_rows
from talker import LABELS, PLAIN, SAYS, WORDS, generated, rows, talker, talking_engine

from ameicl.programs.layout import Layout
from ameicl.run.inputs import read_inputs
from ameicl.run.settings import Settings
from ameicl.scoring.apply import apply
from ameicl.scoring.generation import apply_generated, most_tokens
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.scorer import ProgramScorer
from ameicl.scoring.store import Store
from ameicl.scoring.wording import choose_wording, race_tokens
from ameicl.valuation.objectives import ACCURACY, MACRO_F1, MEAN_SCORE


def fitted(engine, records, dev=None, shots=None, **options):
    settings = Settings(**options)
    splits = read_inputs(records, dev, None, settings).splits
    layout = Layout.for_engine(splits.task, engine, settings.chat)
    scorer = ProgramScorer(engine, Store(None), settings.metric)
    return FittedPool.fit(splits, scorer, layout, shots)


def talking_pool(chat, kinds="ABCDE", shots=3, **options):
    template = None if chat else PLAIN
    data = rows(30, 0, kinds), rows(40, 100, kinds)
    return fitted(talking_engine(), *data, shots, chat=chat, template=template, **options)


def in_words(pool):
    words = [WORDS[LABELS.index(label)] for label in pool.layout.task.labels]
    layout = Layout.for_engine(pool.splits.task, pool.engine, pool.layout.chat, words)
    return pool.with_layout(layout)


def test_a_stated_budget_bounds_the_race():
    pool = talking_pool(True)
    assert race_tokens(pool, [], 30_000) == 3000 < race_tokens(pool, [])
    choose_wording(pool, [], ACCURACY, 0, 30_000)
    assert 0 < pool.scorer.usage.tokens <= 3000


def test_an_ordinary_task_on_a_plain_model_costs_nothing(tiny_engine, counted):
    pool = fitted(tiny_engine, example_rows())
    assert race_tokens(pool, []) == 0
    assert choose_wording(pool, [], ACCURACY, 0) == (pool, [])
    alone, _ = choose_wording(pool, ["Sort."], ACCURACY, 0)
    assert alone.layout.prefix([]) == "Sort.\n\n"
    assert not counted


@pytest.mark.parametrize("shots", [0, 3])
@pytest.mark.parametrize("chat", [True, False])
def test_the_wording_that_the_model_says_wins(chat, shots):
    pool = talking_pool(chat, shots=shots)
    most = race_tokens(pool, [])
    assert pool.scorer.usage.tokens == 0
    chosen, scores = choose_wording(pool, [], ACCURACY, 0)
    assert 0 < pool.scorer.usage.tokens <= most
    assert chosen.layout.label_of == dict(zip(WORDS, LABELS, strict=True))
    assert (chosen.shots, scores) == (shots, [])
    shown = str(chosen.layout.prefix(chosen.examples))
    assert "report fraud" in shown
    assert "Fraud" not in shown


@pytest.mark.parametrize(("kinds", "counts"), [("ABC", False), ("ABCDE", True), ("DE", False)])
def test_answers_outside_the_labels_count_where_the_model_gives_some_but_not_only_those(
    kinds, counts
):
    words = dict(zip(LABELS, WORDS, strict=True))
    pool = talking_pool(True, kinds, labels=words)
    assert choose_wording(pool, [], ACCURACY, 0)[0].counts_outside == counts
    assert 0 < pool.scorer.usage.tokens <= race_tokens(pool, [])


@pytest.mark.parametrize("count", [2, 5, 40])
@pytest.mark.parametrize("metric", [None, "loglik"])
def test_the_best_instruction_wins_within_the_bound(metric, count, tiny_engine, monkeypatch):
    pool = fitted(tiny_engine, example_rows(), shots=2, metric=metric)
    instructions, real = [f"Rule {n}." for n in range(count)], pool.scorer.score

    def score(asked, *options):
        """The second instruction lifts each right answer."""
        logits, index = real(asked, *options)[0] - 100, pool.layout.task.index
        gold = [index.get(query.label, 0) for _, queries in asked for query in queries]
        logits[range(len(gold)), gold] += 99 * (asked[0][0].layout.task.instruction == "Rule 1.")
        return logits, None

    monkeypatch.setattr(pool.scorer, "score", score)
    chosen, scores = choose_wording(pool, instructions, MEAN_SCORE if metric else ACCURACY, 0)
    assert chosen.layout.task.instruction == scores[0][0] == "Rule 1."
    assert sorted(dict(scores)) == sorted(instructions)
    assert scores[0][1] > max(score for _, score in scores[1:])
    assert pool.scorer.usage.tokens <= race_tokens(pool, instructions)


@pytest.mark.parametrize("chat", [True, False])
def test_the_search_counts_what_generation_gets_wrong(chat):
    pool = in_words(talking_pool(chat))
    prompt, dev = np.array([[0, 1, 2]]), np.arange(pool.problem.dev)
    gold = pool.problem.gold[dev]
    outcome, _ = apply_generated(pool.scorer, pool.program(prompt[0]), pool.splits.dev)
    restricted, counted = (
        each.score(prompt, dev[None])[0][0].argmax(axis=1) == gold
        for each in (pool, replace(pool, counts_outside=True))
    )
    assert counted.tolist() == ACCURACY.per_call(outcome.logits, gold).tolist()
    assert counted.sum() < restricted.sum()


@pytest.mark.parametrize("chat", [True, False])
def test_generation_equals_transformers_in_under_two_passes(chat):
    pool = in_words(talking_pool(chat))
    program, queries, scorer = pool.program([0, 1, 2]), pool.splits.dev, pool.scorer
    apply(scorer, program, queries)
    one_pass = scorer.usage.tokens
    outcome, invalid = apply_generated(scorer, program, queries)
    assert scorer.usage.tokens - one_pass < 1.5 * one_pass
    layout, tokenizer, texts = program.layout, talker()[1], []
    for query in queries:
        start = layout.prefix(program.demonstrations)
        if chat:
            turns = [*(t._asdict() for t in start), {"role": "user", "content": query.text}]
            ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        else:
            ids = tokenizer(f"{start}{query.text}=")["input_ids"]
        texts.append(generated(ids, most_tokens(program)).partition("\n")[0].strip())
    assert set(texts) == set(SAYS.values())
    said, gold = [layout.label_of.get(text, "") for text in texts], [q.label for q in queries]
    assert outcome.score(ACCURACY) == pytest.approx(100 * accuracy_score(gold, said))
    f1 = f1_score(gold, said, labels=LABELS, average="macro")
    assert outcome.score(MACRO_F1) == pytest.approx(100 * f1)
    assert invalid.tolist() == [text not in WORDS for text in texts]


@pytest.mark.parametrize("guess", range(3))
def test_a_wrong_draft_changes_no_answer(guess):
    pool = in_words(talking_pool(True))
    request = pool.layout.request(pool.examples[:3], pool.queries[:10])
    whole = pool.engine.generate([request], 12).texts
    drafted = pool.engine.generate([request], 12, [guess] * 10).texts
    assert [x if x in WORDS else None for x in drafted] == [
        x if x in WORDS else None for x in whole
    ]
