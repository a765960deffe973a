"""The decoder blocks' outputs, against transformers' own `hidden_states`."""

import numpy as np
import pytest
import torch
from support import threads, tiny_model, tiny_tokenizer

import ameicl
from ameicl.engine import base, tokens
from ameicl.engine.hf.engine import HFEngine
from ameicl.engine.hf.trunk import Trunk
from ameicl.engine.job import Job, Labels, pack

LABELS = Labels((pack([7]), pack([9, 11, 13])))
DEEPER = {
    "llama": {"num_hidden_layers": 4},
    "gpt2": {"num_hidden_layers": 3},
    "opt": {"num_hidden_layers": 3},
    "bloom": {"num_hidden_layers": 3},
}


def job_and_texts(layers):
    """Queries that share their start, repeat or hold one another, under two long prefixes."""
    rng = np.random.default_rng(0)
    prefixes = rng.integers(2, 700, (2, 70)).tolist()
    queries = [[5, 6, *rng.integers(2, 700, size).tolist()] for size in range(0, 36, 4)]
    texts = [prefix + query for query in [*queries, queries[3]] for prefix in prefixes]
    first = [0 if call == 7 else 70 + call % 2 for call in range(len(texts))]
    keep = [pack([*prefix, 5, 6]) for prefix in prefixes]
    contexts = list(map(pack, texts))
    return Job(contexts, [LABELS] * len(texts), keep=keep, layers=layers, pooled_from=first), texts


@torch.no_grad()
def check(readings, model, job, texts, atol=1e-3):
    for call, text in enumerate(texts):
        output = model(torch.tensor([text]), output_hidden_states=True)
        states = torch.stack([output.hidden_states[layer][0] for layer in job.layers]).float()
        mean = states[:, job.pooled_from[call] :].mean(dim=1)
        np.testing.assert_allclose(readings.arrays["states"][call], states[:, -1], atol=atol)
        np.testing.assert_allclose(readings.arrays["mean_states"][call], mean, atol=atol)
        expected = output.logits[0, -1].log_softmax(-1)[7]
        np.testing.assert_allclose(readings.logprobs[call, 0], expected, atol=atol)
    assert readings.arrays["states"].dtype == readings.arrays["mean_states"].dtype == np.float32


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    "kind", [*DEEPER, "gemma3", "qwen3_vl", "qwen3_5", "llama4_text", "falcon_h1", "gpt_neo"]
)
def test_states_equal_hidden_states(kind, packed):
    changes = DEEPER.get(kind, {})
    engine = HFEngine(tiny_model(kind, **changes), tiny_tokenizer(), packed=packed, pass_tokens=64)
    assert engine.layers == changes.get("num_hidden_layers", 2)
    job, texts = job_and_texts(tuple(range(engine.layers - 1, 0, -1)))
    cold, warm = engine.run(job), engine.run(job)
    for readings in (cold, warm):
        check(readings, tiny_model(kind, **changes), job, texts)
    assert (warm.computed_tokens < cold.computed_tokens) == ("(packed" in engine.name)
    assert cold.computed_tokens == engine.cost(job)


@pytest.mark.parametrize("packed", [True, False])
def test_states_on_two_lanes(packed):
    job, texts = job_and_texts((1,))
    with threads(2):
        engine = HFEngine(tiny_model("llama"), tiny_tokenizer(), packed=packed, pass_tokens=64)
        assert engine._path.lanes.count == 2
        readings = engine.run(job)
    check(readings, tiny_model("llama"), job, texts)


def test_states_survive_slicing_and_running_out_of_memory(monkeypatch):
    engine = HFEngine(tiny_model("llama", **DEEPER["llama"]), tiny_tokenizer(), pass_tokens=128)
    forward, passes = Trunk.__call__, []

    def fails_once(self, tokens, **arguments):
        passes.append(tokens)
        if len(passes) == 2:
            raise MemoryError
        return forward(self, tokens, **arguments)

    monkeypatch.setattr(Trunk, "__call__", fails_once)
    monkeypatch.setattr(tokens, "_SLICE_TOKENS", 1000)
    job, texts = job_and_texts((1, 3))
    check(engine.run(job), tiny_model("llama", **DEEPER["llama"]), job, texts)


def test_states_come_beside_other_readings_and_leave_no_hook():
    model = tiny_model("llama").bfloat16()
    engine, contexts = HFEngine(model, tiny_tokenizer()), [pack([3, 4, n]) for n in range(5)]
    plain, tapped = (
        engine.run(
            Job(contexts, [LABELS] * 5, [0] * 5, top=True, hidden=True, layers=layers)
        ).arrays
        for layers in ((), (1,))
    )
    assert tapped.pop("states").shape == (5, 1, 32)
    np.testing.assert_equal(tapped, plain)
    assert not model.model.layers[0]._forward_hooks


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": (2,)}, "between 1 and 1"),
        ({"layers": (0,)}, "between 1 and 1"),
        ({"pooled_from": [0]}, "needs layers"),
        ({"layers": (1,), "pooled_from": [2]}, "outside 2 tokens"),
    ],
)
def test_bad_layers_name_their_cause(tiny_engine, fields, message):
    with pytest.raises(ameicl.InputError, match=message):
        tiny_engine.run(Job([pack([3, 4])], [LABELS], **fields))


def test_a_model_without_a_list_of_blocks_gives_no_states():
    model = tiny_model("llama")
    model.model.layers = torch.nn.Sequential(*model.model.layers)
    engine = HFEngine(model, tiny_tokenizer())
    assert engine.layers == 0
    with pytest.raises(ameicl.InputError, match="cannot be found"):
        engine.run(Job([pack([3, 4])], [LABELS], layers=(1,)))


def test_a_request_is_pooled_over_its_query_alone(tiny_engine):
    request = base.Request("Text: my card\nLabel: billing\n", ["Text: a refund"], [(" a",)])
    job = tiny_engine.job([request], pooled=True, layers=(1,))
    (context,), (first,) = job.contexts, job.pooled_from
    assert context[first * 4 :] == tiny_engine.encoder.encode("Text: a refund")
