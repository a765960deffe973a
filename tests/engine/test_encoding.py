"""Spliced token ids equal those of the text tokenised as one string."""

import os
from functools import cache

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import GPT2, SMOL, example_rows, tiny_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ameicl.engine.encoding import Encoder
from ameicl.engine.job import length, unpack

PIECES = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "the",
    " the",
    "ing",
    "bill",
    "'s",
    "'",
    "12",
    "345",
    ":",
    ".",
    "é",
    "日本",
    "<s>",
    "<|endoftext|>",
]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


def _trained(pre_tokenizer):
    backend = Tokenizer(models.BPE(unk_token="?"))
    backend.pre_tokenizer = pre_tokenizer
    corpus = [row["text"] + " one of the best of the\n" for row in example_rows()] + PIECES
    backend.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=400, special_tokens=["?"], show_progress=False)
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@cache
def encoder(name):
    made = {
        "tiny": tiny_tokenizer,
        "sentencepiece": lambda: _trained(pre_tokenizers.Metaspace(prepend_scheme="first")),
        "merges across words": lambda: _trained(None),
    }
    return Encoder(made[name]() if name in made else AutoTokenizer.from_pretrained(name))


@pytest.mark.parametrize("name", ["tiny", "sentencepiece", "merges across words", GPT2, SMOL])
@settings(max_examples=400)
@given(texts, texts, st.lists(texts.filter(str.strip), min_size=1, max_size=3))
def test_pieces_give_the_ids_of_the_whole(name, prefix, query, labels):
    def ids(text):
        return encoder(name).tokenizer(text, split_special_tokens=True)["input_ids"]

    wholes = [ids(prefix + query + label) for label in labels]
    starts = [len(os.path.commonprefix([ids(prefix + query), whole])) for whole in wholes]
    assume(all(start < len(whole) for start, whole in zip(starts, wholes, strict=True)))
    (context,), (found,) = encoder(name).calls(prefix, [query], [tuple(labels)])
    assert [unpack(context + tokens) for tokens in found.tokens] == wholes
    assert length(context) == min(starts)


def test_only_marked_spellings_are_special_tokens():
    tiny = encoder("tiny")
    assert 1 not in unpack(tiny.encode("a </s> b"))
    (context,), _ = tiny.calls(tiny.mark_special("<s>a</s>") + "</s>", ["b"], [(" c",)])
    assert unpack(context).count(0) == unpack(context).count(1) == 1
