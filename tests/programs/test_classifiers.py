"""The readout, the baselines and the neighbours, on a tiny model."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score
from support import example_rows

from ameicl.errors import InputError
from ameicl.programs.embedding import load_embedder
from ameicl.programs.neighbours import neighbours_program, vote_only
from ameicl.programs.storage import from_bytes, to_bytes
from ameicl.run.inputs import read_inputs
from ameicl.run.pipeline import fit_pool
from ameicl.run.settings import Settings
from ameicl.scoring.apply import apply, rows_of, tokens_for
from ameicl.scoring.scorer import ProgramScorer
from ameicl.scoring.store import Store
from ameicl.scoring.survey import survey, survey_tokens
from ameicl.valuation.objectives import ACCURACY

TFIDF = load_embedder("tfidf")


def topical(count, shares=(0.5, 0.5), seed=0, purity=0.8):
    """Each class has words of its own, of which a text has the share `purity`."""
    rng, rows = np.random.default_rng(seed), []
    for label in rng.choice(len(shares), count, p=shares):
        topics = np.where(rng.random(5) < purity, label, rng.integers(len(shares), size=5))
        words = [f"{chr(97 + t % 26)}{t}x{rng.integers(8)}" for t in topics]
        rows.append({"text": " ".join(words), "label": f"kind {chr(97 + label)}"})
    return rows


def pool_of(engine, rows, dev=None, store=None, **settings):
    settings = Settings(**settings)
    return fit_pool(read_inputs(rows, dev, None, settings), engine, store or Store(None), settings)


def all_programs(pool):
    near = neighbours_program(pool, TFIDF, np.zeros(len(pool.queries), bool))
    found = survey(pool, TFIDF, ACCURACY, 0)
    return found.programs | {"neighbours": near, "vote": vote_only(near)}


def unseen(pool, rows):
    like = pool.queries[0]
    return [replace(like, fields={"text": r["text"]}, **r) for r in rows]


def test_every_program_labels_new_rows_and_survives_storage(tiny_engine):
    pool = pool_of(tiny_engine, topical(150))
    new = unseen(pool, topical(60, seed=1))
    programs = all_programs(pool)
    assert set(programs) == {"readout", "tfidf", "neighbours", "vote"}
    for name, program in programs.items():
        outcome, data = apply(pool.scorer, program, new), to_bytes(program)
        assert outcome.score(ACCURACY) > 85, name
        assert (tokens_for(pool.scorer, program, new) == 0) == (name in ("tfidf", "vote"))
        again = from_bytes(data, pool.layout)
        assert to_bytes(again) == data
        np.testing.assert_array_equal(apply(pool.scorer, again, new).logits, outcome.logits)
    with pytest.raises(InputError, match="damaged"):
        from_bytes(data[:-40], pool.layout)


def test_the_survey_costs_what_it_said_and_an_update_pays_for_new_rows(tiny_engine, counted):
    rows, dev, store = example_rows(), example_rows("dev"), Store(None)
    pool = pool_of(tiny_engine, rows[:-3], dev, store)
    planned = survey_tokens(pool, 0)
    assert set(survey(pool, TFIDF, ACCURACY, 0, use_model=False).programs) == {"tfidf"}
    assert not counted
    survey(pool, TFIDF, ACCURACY, 0)
    assert 0.8 * planned < pool.scorer.usage.tokens <= planned
    counted.clear()
    survey(pool_of(tiny_engine, rows[5:], dev, store), TFIDF, ACCURACY, 0)
    assert sum(map(len, counted)) == 3


def test_held_out_scores_are_at_chance_on_random_labels_even_with_repeated_texts(tiny_engine):
    dev = topical(100, purity=0, seed=1) * 3
    pool = pool_of(tiny_engine, topical(40, purity=0), dev)
    for scores in survey(pool, TFIDF, ACCURACY, 0).held_out.values():
        assert ACCURACY.score(scores, pool.problem.gold) < 60
        assert np.exp(scores).max(axis=1).mean() < 0.65


def test_flipped_labels_are_doubted_and_mended(tiny_engine):
    rows = topical(240, (0.34, 0.33, 0.33))
    truth = {row["text"]: row["label"] for row in rows}
    for row in rows[::10]:
        row["label"] = "kind b" if row["label"] == "kind a" else "kind a"
    pool = pool_of(tiny_engine, rows, topical(20, (0.34, 0.33, 0.33), seed=1))
    found = survey(pool, TFIDF, ACCURACY, 0)
    true = np.array([pool.layout.task.index[truth[e.text]] for e in pool.examples])
    wrong = true != pool.problem.labels
    assert roc_auc_score(wrong, found.doubt) > 0.95
    assert found.doubt[wrong].mean() > 0.6 > 0.1 > found.doubt[~wrong].mean()
    assert (found.suggested == true)[wrong].mean() > 0.8
    assert found.readout_margins[wrong].mean() < 0 < found.readout_margins[~wrong].mean()


def test_balanced_decisions_find_the_rare_class_and_leave_the_probabilities(tiny_engine):
    pool = pool_of(tiny_engine, topical(300, (0.9, 0.1), purity=0.3))
    new = unseen(pool, topical(300, (0.9, 0.1), 1, purity=0.3))
    plain, balanced = (
        apply(pool.scorer, survey(pool, TFIDF, objective, 0).programs["readout"], new)
        for objective in (ACCURACY, replace(ACCURACY, name="balanced-accuracy"))
    )
    recalls = [(o.logits.argmax(axis=1) == 1)[o.gold == 1].mean() for o in (plain, balanced)]
    assert recalls[1] > recalls[0] + 0.2
    np.testing.assert_allclose(balanced.probabilities, plain.probabilities, atol=1e-4)
    assert plain.probabilities[:, 1].mean() == pytest.approx(pool.problem.gold.mean(), abs=0.03)


def test_six_rows_with_a_class_of_one(tiny_engine):
    rows = [{"text": f"row {n}", "label": label} for n, label in enumerate("aaabbc")]
    pool = pool_of(tiny_engine, rows)
    for program in all_programs(pool).values():
        assert np.isfinite(apply(pool.scorer, program, pool.queries, held_out=True).logits).all()


def test_an_unlabelled_pool_is_judged_by_the_dev_rows_alone(tiny_engine):
    rows = topical(40)
    texts = [{"text": row["text"]} for row in rows]
    pool = pool_of(tiny_engine, texts, topical(80, seed=1), unlabelled=True, pairing="all")
    found, truth = survey(pool, TFIDF, ACCURACY, 0), {r["text"]: r["label"] for r in rows}
    assert len(found.held_out["readout"]) == len(found.dev_doubt) == 80
    assert roc_auc_score([e.label != truth[e.text] for e in pool.examples], found.doubt) > 0.95


def test_an_option_that_a_row_lacks_gets_no_probability(tiny_engine):
    rows = [
        {"question": f"which {n}?", "options": ["up", "down", "out"][: 2 + n % 2], "answer": letter}
        for n, letter in enumerate("ACBCACBA" * 3)
    ]
    pool = pool_of(tiny_engine, rows)
    two = [query for query in pool.queries if query.options == 2]
    for program in all_programs(pool).values():
        assert softmax(apply(pool.scorer, program, two).logits, axis=1)[:, 2].max() < 1e-9


def test_without_hidden_states_the_readout_reads_the_labels(tiny_engine, monkeypatch):
    pool = pool_of(tiny_engine, topical(30))
    deep = survey(pool, TFIDF, ACCURACY, 0).programs["readout"]
    monkeypatch.setattr(tiny_engine, "has_hidden_states", False)
    with pytest.raises(InputError, match="needs hidden states"):
        apply(pool.scorer, deep, pool.queries)
    found = survey(pool, TFIDF, ACCURACY, 0)
    assert set(found.programs["readout"].linear.weights) == {"labels", "tfidf"}
    assert np.isfinite(found.margins).all()


def test_many_long_labels_are_not_scored(tiny_engine, counted):
    found = survey(pool_of(tiny_engine, topical(120, [1 / 12] * 12)), TFIDF, ACCURACY, 0)
    assert np.isnan(found.margins).all()
    assert {job.width for job in counted} == {1}


def test_neighbours_stand_nearest_last_and_only_their_labels_are_scored(tiny_engine, counted):
    pool = pool_of(tiny_engine, topical(200, [0.2] * 5, purity=0.9))
    program = neighbours_program(pool, TFIDF, np.zeros(len(pool.queries), bool))
    asked = pool.queries[:40]
    for (prompt, _), query in zip(rows_of(pool.scorer, program, asked), asked, strict=True):
        assert prompt.demonstrations[-1].text == query.text
    rows = rows_of(pool.scorer, program, asked, held_out=True)
    assert not any(prompt.shows(query) for prompt, (query,) in rows)
    among = [len({e.label for e in prompt.demonstrations}) for prompt, _ in rows]
    assert min(among) == 1 < max(among)
    assert apply(pool.scorer, program, asked, held_out=True).counted.all()
    scored = [len(labels.tokens) for job in counted for labels in job.labels]
    assert scored == [count for count in among if count > 1]
    assert not apply(pool.scorer, vote_only(program), asked).counted.any()


def test_excluded_rows_are_left_out_unless_their_class_would_be_empty(tiny_engine):
    pool = pool_of(tiny_engine, topical(40))
    excluded = pool.problem.gold == 0
    gone = np.flatnonzero(~excluded)[0]
    excluded[gone] = True
    kept = set(neighbours_program(pool, TFIDF, excluded).rows)
    assert set(pool.queries) - kept == {pool.queries[gone]}


def test_free_text_neighbours_fit_the_window(tiny_engine):
    rows = [{"text": f"{'refund card ' * 30}{n}", "label": f"it is {n}"} for n in range(20)]
    pool = pool_of(tiny_engine, rows, metric="exact", shots=1)
    program = neighbours_program(pool, TFIDF, np.zeros(len(pool.queries), bool))
    new = unseen(pool, [{"text": "card " * size, "label": "it is"} for size in (3, 2000)])
    calls = rows_of(pool.scorer, program, new)
    short, long = (len(prompt.demonstrations) for prompt, _ in calls)
    assert 8 > short > long > 0
    assert len(pool.scorer.generate(calls)) == 2
    assert apply(pool.scorer, program, new).shortened == 1


def test_a_large_job_gives_the_same_answers_and_keeps_no_states(tiny_engine, monkeypatch):
    pool = pool_of(tiny_engine, topical(40))
    new, scorer = unseen(pool, topical(25, seed=1)), ProgramScorer(tiny_engine, Store(None))
    readout = survey(pool, TFIDF, ACCURACY, 0).programs["readout"]
    whole = apply(pool.scorer, readout, new)
    monkeypatch.setattr("ameicl.scoring.apply._QUERIES_AT_ONCE", 10)
    np.testing.assert_allclose(apply(scorer, readout, new).logits, whole.logits, atol=0.01)
    assert scorer.store.is_empty()


def test_rows_beyond_the_training_sample_are_judged_too(tiny_engine, monkeypatch):
    monkeypatch.setattr("ameicl.scoring.survey._RIDGE_ROWS", 40)
    monkeypatch.setattr("ameicl.scoring.survey._MOST_SCORES", 200)
    monkeypatch.setattr("ameicl.scoring.survey._ROWS_AT_ONCE", 64)
    pool = pool_of(tiny_engine, topical(300))
    found = survey(pool, TFIDF, ACCURACY, 0)
    for scores in found.held_out.values():
        assert ACCURACY.score(scores, pool.problem.gold) > 90
    assert (found.suggested == pool.problem.labels).mean() > 0.9


def test_the_model_counts_for_more_where_the_vote_is_unreliable(tiny_engine):
    changed = []
    for purity in (0.7, 0):
        pool = pool_of(tiny_engine, topical(80, purity=purity))
        program = neighbours_program(pool, TFIDF, np.zeros(len(pool.queries), bool))
        both, vote = (
            apply(pool.scorer, each, pool.queries, held_out=True).probabilities
            for each in (program, vote_only(program))
        )
        changed.append((program.vote.model_weight, np.abs(both - vote).mean()))
    (low, little), (high, much) = changed
    assert low < 0.5 and high > 1.5
    assert 0 < little < much
