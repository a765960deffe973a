"""Every path of the Hugging Face engine against a plain forward pass."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ARCHITECTURES, GPT2, SMOL, few_shot, plain_scores, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertLMHeadModel

import ameicl
from ameicl.engine.hf import fuse
from ameicl.engine.hf.engine import HFEngine
from ameicl.engine.hf.trunk import Trunk
from ameicl.engine.job import Job, Labels, pack

LABELS = [" billing", " shipping", " billing question", " billing problem today", "!"]
PACKED = {
    "gpt2",
    "opt",
    "llama",
    "qwen3",
    "mistral",
    "gemma2",
    "granite",
    "cohere",
    "mixtral",
    "phi3",
    "gemma3_text",
    "gemma3",
    "mistral3",
    "qwen3_vl",
    "llama4_text",
    "llama4",
}


@pytest.fixture(scope="module")
def windowed():
    engine = HFEngine(tiny_model("mistral"), tiny_tokenizer(), pass_tokens=64, cache_bytes=200_000)
    return tiny_model("mistral"), engine


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_scores_equal_a_plain_forward_pass(kind, packed, tmp_path):
    prefixes, queries = few_shot(2, 3)
    expected = plain_scores(tiny_model(kind), tiny_tokenizer(), ["", *prefixes], queries, LABELS)
    tiny_model(kind).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    engine = ameicl.load_engine(str(tmp_path), "hf", "float32", packed=packed, pass_tokens=128)
    if kind != "gptj":  # which is packed from some version of transformers on
        assert ("(packed" in engine.name) == (packed and kind in PACKED)
    np.testing.assert_allclose(
        engine.score(["", *prefixes], queries, LABELS).logprobs, expected, atol=1e-3
    )


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_architecture_runs_in_bfloat16(kind, tmp_path):
    texts, model = (*few_shot(2, 3), LABELS), tiny_model(kind).bfloat16()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    own = plain_scores(model, tiny_tokenizer(), *texts)
    exact = plain_scores(model.float(), tiny_tokenizer(), *texts)
    engine = ameicl.load_engine(str(tmp_path), "hf", "bfloat16")
    assert kind not in PACKED or "(packed" in engine.name
    assert np.abs(engine.score(*texts).logprobs - exact).mean() < 2 * np.abs(own - exact).mean()


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_models(name):
    prefixes, queries = few_shot(1, 2)
    prefixes += ["Ends in a blank line.\n\n", "A <|endoftext|> is text, "]
    queries += ["\nTeam: "]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    labels = [" billing", "shipping", " lost_or_stolen"]
    expected = plain_scores(model, AutoTokenizer.from_pretrained(name), prefixes, queries, labels)
    for dtype, tolerance in (("float32", 1e-3), ("bfloat16", 0.5)):
        with ameicl.load_engine(name, "hf", dtype) as engine:
            assert "(packed" in engine.name
            np.testing.assert_allclose(
                engine.score(prefixes, queries, labels).logprobs, expected, atol=tolerance
            )


@given(
    st.lists(
        st.tuples(st.integers(0, 90), st.lists(st.integers(2, 4), min_size=1, max_size=30)),
        min_size=1,
        max_size=10,
    )
)
def test_any_tree_in_any_state_of_the_cache(windowed, calls):
    model, engine = windowed
    sequences = [[5 + n % 3 for n in range(shared)] + own for shared, own in calls]
    job = Job(
        list(map(pack, sequences)),
        [Labels.of_tokens([7, 9])] * len(calls),
        top=True,
        keep=[pack(s[:-2]) for s in sequences],
    )
    readings = engine.run(job)
    with torch.no_grad():
        expected = torch.stack(
            [model(torch.tensor([s])).logits[0, -1].log_softmax(-1) for s in sequences]
        )
    np.testing.assert_allclose(readings.logprobs, expected[:, [7, 9]], atol=1e-3)
    np.testing.assert_allclose(readings.arrays["top_logprob"], expected.amax(-1), atol=1e-3)
    assert readings.computed_tokens <= job.necessary_tokens()
    assert engine._path.cache.size <= 200_000


def test_shared_tokens_are_computed_once(windowed):
    _, engine = windowed
    engine.forget_prefixes()
    prefix = pack(range(2, 102))
    job = Job(
        [prefix + pack([3, n, n]) for n in range(50)], [Labels.of_tokens([7])] * 50, keep=[prefix]
    )
    assert engine.run(job).computed_tokens == engine.cost(job) == 100 + 1 + 50 * 2
    assert engine.run(job).computed_tokens == 1 + 50 * 2


@pytest.mark.parametrize("kind", ["gpt_neo", "bloom"])
def test_the_unpacked_path_reuses_prefixes(kind):
    engine = HFEngine(tiny_model(kind), tiny_tokenizer())
    (job,) = engine.jobs(*few_shot(2, 12), LABELS[:2])
    assert engine.run(job).computed_tokens == engine.cost(job) < 1.6 * job.necessary_tokens()


@pytest.mark.parametrize("kind", ["gpt2", "gptj", "opt", "gemma2", "cohere"])
def test_direction_equals_autograd(kind):
    (prefix,), queries = few_shot(1, 3)
    labels, gold = [" the billing", " the shipping team", " the technical"], [2, 0, 1]
    model, tokenizer = tiny_model(kind), tiny_tokenizer()
    got = HFEngine(tiny_model(kind), tokenizer).score([prefix], queries, labels, gold).direction[0]
    tokens = [tokenizer(label, add_special_tokens=False)["input_ids"][1] for label in labels]
    states = []
    for query, answer, direction in zip(queries, gold, got, strict=True):
        states.clear()
        with model.get_output_embeddings().register_forward_pre_hook(
            lambda _, x: states.append(x[0])
        ):
            logits = model(torch.tensor([tokenizer(prefix + query + " the")["input_ids"]])).logits[
                0, -1
            ]
        step, *slopes = (
            torch.autograd.grad(output, states[0], retain_graph=True)[0][0, -1]
            for output in (-logits.log_softmax(-1)[tokens[answer]], *logits[tokens])
        )
        np.testing.assert_allclose(direction, torch.stack(slopes) @ step, atol=1e-3)


def test_layers_are_fused_and_the_last_skips_rows():
    model = tiny_model("llama")
    HFEngine(model, tiny_tokenizer())
    first, last = model.model.layers
    assert isinstance(first.mlp, fuse.FeedForward)
    assert isinstance(first.input_layernorm, fuse.RMSNorm)
    assert isinstance(last.mlp, fuse.ScoredRowsOnly)
    assert not isinstance(last.self_attn.k_proj, fuse.ScoredRowsOnly)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")],
)
def test_running_out_of_memory_halves_the_pass(monkeypatch, error):
    engine = HFEngine(tiny_model("llama"), tiny_tokenizer())
    expected = engine.score(*few_shot(), LABELS).logprobs
    forward = Trunk.__call__

    def limited(self, tokens, **arguments):
        if tokens.numel() > 130:
            raise error
        return forward(self, tokens, **arguments)

    monkeypatch.setattr(Trunk, "__call__", limited)
    np.testing.assert_allclose(engine.score(*few_shot(), LABELS).logprobs, expected, atol=1e-3)


def test_nan_is_an_error():
    model = tiny_model("gpt2")
    model.transformer.wpe.weight.data[50:] = torch.nan
    with pytest.raises(ameicl.EngineError, match="NaN"):
        HFEngine(model, tiny_tokenizer()).score(*few_shot(), LABELS)


def test_a_bidirectional_model_is_refused():
    config = BertConfig(
        vocab_size=700,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    with pytest.raises(ameicl.InputError, match="not a causal"):
        HFEngine(BertLMHeadModel(config), tiny_tokenizer())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["word " * 600], ["a"], [" b"]), r"has \d{3,} tokens .* holds 512"),
        ((["a"], ["b"], [""]), "adds no token"),
        ((["a"], ["b"], []), "labels is empty"),
        (("a", ["b"], [" c"]), "list of strings"),
        ((["a\ud800"], ["b"], [" c"]), "not valid Unicode"),
        ((["a"], ["b"], [" c"], [1]), "gold label 1"),
    ],
)
def test_bad_input_names_its_cause(tiny_engine, arguments, message):
    with pytest.raises(ameicl.InputError, match=message):
        tiny_engine.score(*arguments)


def test_no_queries(tiny_engine):
    assert tiny_engine.score(["a"], [], [" b"]).logprobs.shape == (1, 0, 1)


_RAGGED_JOBS = """
import sys, numpy, ameicl
from support import few_shot
ameicl.tune_process()
engine, rng = ameicl.load_engine(sys.argv[1], "hf", "float32"), numpy.random.default_rng(0)
for count in (60, 240):
    for _ in range(count):
        texts = (rng.choice(each, rng.integers(1, 6)).tolist() for each in few_shot(16, 40))
        engine.score(*texts, [" billing", " shipping problem"])
    print(int(open("/proc/self/statm").read().split()[1]) // 256)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")
def test_memory_does_not_grow_with_the_shapes_met(tiny_folder):
    # In a process of its own, since the caches are sized on first use.
    printed = subprocess.check_output(
        [sys.executable, "-c", _RAGGED_JOBS, tiny_folder], cwd=Path(__file__).parents[1]
    )
    early_mb, late_mb = map(int, printed.split())
    assert late_mb < early_mb + 40


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")
def test_a_long_cached_prefix_is_exact_and_its_memory_goes_back():
    def resident_mb():
        return int(Path("/proc/self/statm").read_text().split()[1]) / 256

    wide = {"head_dim": 2048, "max_position_embeddings": 512, "initializer_range": 0.02}
    engine = HFEngine(tiny_model("llama", **wide), tiny_tokenizer())
    prefix = list(range(2, 402))
    job = Job([pack([*prefix, 5])], [Labels.of_tokens([7, 9])], keep=[pack(prefix)])
    engine.run(job)
    hit = engine.run(job)
    with torch.no_grad():
        logits = tiny_model("llama", **wide)(torch.tensor([[*prefix, 5]])).logits[0, -1]
    assert hit.computed_tokens == 1
    np.testing.assert_allclose(hit.logprobs[0], logits.log_softmax(-1)[[7, 9]], atol=1e-3)
    cached_mb, before = engine._path.cache.size / 2**20, resident_mb()
    engine.forget_prefixes()
    assert cached_mb > 10 and before - resident_mb() > 0.9 * cached_mb
