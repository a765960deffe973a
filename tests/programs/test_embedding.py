"""Embedders, with a tiny sentence-transformers model in a folder."""

import socket

import numpy as np
import pytest
import torch
from support import example_rows, tiny_tokenizer
from test_classifiers import pool_of
from transformers import AutoTokenizer, BertConfig, BertModel

from ameicl.errors import InputError
from ameicl.programs import embedding
from ameicl.programs.embedding import load_embedder
from ameicl.programs.neighbours import neighbours_program
from ameicl.programs.storage import from_bytes, to_bytes
from ameicl.programs.tfidf import Tfidf
from ameicl.scoring.apply import apply
from ameicl.scoring.survey import survey
from ameicl.valuation.objectives import ACCURACY


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=700, num_hidden_layers=1, max_position_embeddings=32, **sizes)
    BertModel(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tmp_path, pad_token="</s>").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_every_part_of_a_long_text_counts(folder):
    words = ["refund"] * 200
    texts = [" ".join([*words[:at], "card", *words[at + 1 :]]) for at in (0, 100, 199)]
    plain, *changed = load_embedder(str(folder)).vectors([" ".join(words), *texts])
    assert not any(np.array_equal(plain, each) for each in changed)
    np.testing.assert_allclose(np.linalg.norm(changed, axis=1), 1, atol=1e-2)


@pytest.mark.slow
def test_each_text_is_embedded_once_and_stored_programs_keep_their_embedder(
    folder, tiny_engine, monkeypatch
):
    embedder, pool = load_embedder(str(folder)), pool_of(tiny_engine, example_rows())
    embedded, real = [], embedding._Model._embed
    monkeypatch.setattr(
        embedding._Model, "_embed", lambda self, texts: embedded.extend(texts) or real(self, texts)
    )
    programs = list(survey(pool, embedder, ACCURACY, 0).programs.values())
    programs.append(neighbours_program(pool, embedder, np.zeros(len(pool.queries), bool)))
    for program in programs:
        stored = from_bytes(to_bytes(program), pool.layout)
        before, after = (apply(pool.scorer, p, pool.queries).logits for p in (program, stored))
        np.testing.assert_array_equal(before, after)
    assert len(programs) == 4
    assert len(embedded) == len(pool.queries)

    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    embedding._model.cache_clear()
    with pytest.raises(InputError, match="has changed"):
        apply(pool.scorer, stored, pool.queries)


def test_without_a_network_tfidf_stands_in_for_the_default_only(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/config.json"
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_: url)
        monkeypatch.setattr(embedding, "DEFAULT_EMBEDDER", "some/embedder")
        embedder = load_embedder(None)
        assert embedder.name == "tfidf"
        assert "some/embedder" in embedder.note
        with pytest.raises(InputError, match="cannot get the embedder"):
            load_embedder("some/embedder")


def test_tfidf_reads_scripts_without_spaces():
    texts = ["我的卡丢了", "请给我退款"]
    tfidf = Tfidf.fit(texts)
    likeness = (tfidf.vectors(["退款还没到"]) @ tfidf.vectors(texts).T).toarray()[0]
    assert likeness[1] > likeness[0] == 0
