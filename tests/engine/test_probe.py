"""The probe catches models and kernels that would go wrong only in a real job."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import few_shot, plain_scores, tiny_model, tiny_tokenizer, tree_case

from ameicl.engine.hf import choice
from ameicl.engine.hf.engine import HFEngine
from ameicl.engine.hf.lanes import Lanes
from ameicl.kernels import REFERENCE, attention, triton_kernels

LABELS = [" billing", " shipping problem"]


def check_exact(build, prefixes, queries, **options):
    engine = HFEngine(build(), tiny_tokenizer(), **options)
    expected = plain_scores(build(), tiny_tokenizer(), prefixes, queries, LABELS)
    got = engine.score(prefixes, queries, LABELS)
    np.testing.assert_allclose(got.logprobs, expected, atol=1e-3)
    return engine, got


@pytest.mark.parametrize("shots", [1, 8])  # texts below and past the step
def test_llama_4_is_exact_past_the_row_where_it_scales_queries(shots):
    def build():
        return tiny_model("llama4_text", floor_scale=150, attn_scale=1.0)

    engine, got = check_exact(build, *few_shot(3, 6, shots))
    assert "(packed" in engine.name and got.computed_tokens > 300


def test_llama_4_never_reaches_that_row_in_a_gpu_sized_pass():
    model = tiny_model("llama4_text").bfloat16()  # whose tolerance would let the error through
    engine = HFEngine(model, tiny_tokenizer(), pass_tokens=choice.GPU_PASS_TOKENS)
    assert engine._path.pass_tokens == engine._longest_shared == 8191


@pytest.mark.parametrize("shots", [1, 16])
def test_an_unknown_model_that_goes_by_row_numbers_is_exact(shots):
    def late_rows_doubled(module, inputs, output):
        return output * (1 + (torch.arange(output.shape[1]) >= 300))[:, None]

    def build():
        model = tiny_model("llama")
        model.model.embed_tokens.register_forward_hook(late_rows_doubled)
        return model

    engine, got = check_exact(build, *few_shot(4, 6, shots))
    assert engine._path.pass_tokens == 256 and got.computed_tokens > 600


@pytest.mark.parametrize("strength", [1.0, 0.02])
def test_a_recurrent_state_does_not_leak_between_queries_in_bfloat16(strength):
    model = tiny_model("falcon_h1", ssm_out_multiplier=strength).bfloat16()
    assert HFEngine(model, tiny_tokenizer()).name == "hf (unpacked, cpu, bfloat16)"


@pytest.mark.parametrize(("rows", "labels"), [(64, 0), (0, 16)])
def test_a_head_kernel_that_fails_at_size_is_dropped_aloud(rows, labels, monkeypatch, caplog):
    def head(hidden, weights, perturb=None):
        if len(hidden) > rows and perturb and len(perturb.labels) > labels:
            raise RuntimeError("out of resource: shared memory")
        return REFERENCE.head(hidden, weights, perturb)

    kernels = [replace(REFERENCE, name="Triton", head=head), REFERENCE]
    monkeypatch.setattr(choice, "_kernels", lambda trunk: kernels)
    monkeypatch.setattr(logging.getLogger("ameicl"), "propagate", True)
    assert "PyTorch kernels" in HFEngine(tiny_model("llama"), tiny_tokenizer()).name
    (warning,) = {each.message for each in caplog.records if each.levelno == logging.WARNING}
    assert "shared memory" in warning


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs in Triton's interpreter")
def test_the_triton_kernels_pass_the_probe(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(choice, "_kernels", lambda trunk: [triton_kernels()])
    monkeypatch.setattr(Lanes, "count", 1)  # as on a GPU; the interpreter is not thread-safe
    engine, _ = check_exact(lambda: tiny_model("gemma2"), *few_shot(1, 2, 1), pass_tokens=64)
    assert "Triton" in engine.name


def test_the_fallback_takes_many_tiles_at_once_off_the_cpu(monkeypatch):
    monkeypatch.setattr(attention, "_GATHERED_KEYS", 1)
    (*_, layout, _, _, _), _ = tree_case(lambda *shape: torch.ones(shape), 2, 2, 8, None, None, 0)
    moved = layout.to(torch.device("meta"))
    monkeypatch.setattr(moved.counts, "tolist", layout.counts.tolist)
    on_cpu, elsewhere = (attention._tile_groups(x, None, 2, torch.float32) for x in (layout, moved))
    assert len(elsewhere) == 2 < len(on_cpu)
