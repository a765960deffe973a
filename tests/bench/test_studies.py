"""Every study, for real, on a tiny model."""

import json

import numpy as np
import pytest
from benching import SIZES, bench
from support import EXAMPLE, example_rows, tiny_model, tiny_tokenizer

from ameicl.bench.quality.studies import STUDIES
from ameicl.bench.quality.study_runner import with_typos
from ameicl.data.task import Example

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """One folder, so that the studies share their scores."""
    return tmp_path_factory.mktemp("studies")


def of_paper(records):
    return [record for record in records if record["method"] == "paper"]


@pytest.mark.parametrize("name", sorted(STUDIES.keys() - {"ood", "transfer"}))
def test_a_study_has_a_record_for_each_level(out, name, tmp_path, tiny_folder):
    folder = EXAMPLE
    if name == "multiple-choice":
        folder = tmp_path
        for split in ("train", "dev"):
            rows = [
                {"question": r["text"], "choices": [r["label"], str(n)], "answer": n % 2}
                for n, r in enumerate(example_rows(split))
            ]
            (folder / f"{split}.json").write_text(json.dumps(rows))
    records = bench(out, tiny_folder, "study", name, folder, *SIZES)
    if name == "length-perplexity":
        assert len(records) == 30
        assert min(record["perplexity"] for record in records) > 1
    else:
        levels = [str(record["level"]) for record in of_paper(records)]
        assert len(set(levels)) == len(levels) >= (1 if name == "multiple-choice" else 2)


def test_ood_tests_the_same_selection_on_the_other_rows(out, tmp_path, tiny_folder):
    # Each text stands under each of the three labels, so any prompt gets exactly a third right.
    labels = {row["label"] for row in example_rows()}
    rows = [{"text": text, "label": label} for text in ("one", "two") for label in labels]
    (tmp_path / "test.json").write_text(json.dumps(rows))
    records = bench(out, tiny_folder, "study", "ood", EXAMPLE, *SIZES, "--other", tmp_path)
    same, other = of_paper(records)
    assert (same["test_rows"], other["test_rows"]) == (9, 6)
    assert other["accuracies"] == pytest.approx([100 / 3] * 2, abs=1e-3)
    assert same["prompt_rows"] == other["prompt_rows"]


def test_transfer_tests_the_same_selection_on_the_other_model(out, tmp_path, tiny_folder):
    tiny_model("gpt2", n_positions=512).save_pretrained(folder := tmp_path / "other")
    tiny_tokenizer().save_pretrained(folder)
    sizes = (*SIZES, "--test-size", 54, "--prompts", 4)
    records = bench(out, tiny_folder, "study", "transfer", EXAMPLE, *sizes, "--other", folder)
    same, other = of_paper(records)
    assert (same["model"], other["model"]) == (tiny_folder, str(folder))
    assert same["prompt_rows"] == other["prompt_rows"]
    # Vanilla prompts do not depend on the model, so each model can also score them directly.
    (direct,) = bench(out, folder, "compare", EXAMPLE, *sizes, "--methods", "vanilla")
    here, there = (record["accuracies"] for record in records if record["method"] == "vanilla")
    assert here != there == direct["runs"][0]["accuracies"]


def test_typing_errors_swap_letters_in_some_long_words():
    words = ["parcel", "is", "late"] * 200
    example = Example(0, {"text": " ".join(words)}, "shipping", "")
    typed = with_typos(example, np.random.default_rng(0)).fields["text"].split()
    assert list(map(sorted, typed)) == list(map(sorted, words))
    assert 70 < sum(a != b for a, b in zip(typed, words, strict=True)) < 130
