"""Engines behind a URL score with the model that they connected to, or refuse."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from stand_ins import VLLM, Ameicl, listening
from support import example_rows, few_shot, tiny_model, tiny_tokenizer

import ameicl
from ameicl.engine.fingerprint import same_revision
from ameicl.engine.job import Job, Labels, pack
from ameicl.run.reopen import spec_of

TEXTS = (*few_shot(2, 3), [" billing", " shipping problem"])
ELSEWHERE = "/models/in/a/container"


def model(change=0.0):
    made = tiny_model("llama", max_position_embeddings=512)
    head = made.lm_head.weight.data
    head += change * torch.randn(head.shape, generator=torch.Generator().manual_seed(1))
    return made


@pytest.fixture
def server(tiny_folder):
    stand_in = VLLM(model(), tiny_folder)
    with listening(stand_in) as stand_in.url:
        yield stand_in


def revision(server):
    with ameicl.load_engine(engine=server.url) as engine:
        return engine.info.revision


@pytest.mark.parametrize("names_its_model", [True, False])
@pytest.mark.parametrize("change", ["model", "revision", "dtype"])
def test_an_ameicl_server_that_changes_is_refused(change, names_its_model, tiny_engine):
    server = Ameicl(tiny_engine.info, names_its_model)
    with listening(server) as url, ameicl.load_engine(engine=url) as engine:
        engine.score(["a"], ["b"], [" c"])
        server.info = replace(server.info, **{change: "other"})
        with pytest.raises(ameicl.EngineError, match="no longer serves"):
            engine.score(["a"], ["b"], [" c"])


def test_an_ameicl_servers_folder_is_not_taken_for_ours_of_the_same_name(tiny_engine):
    for info in (tiny_engine.info, replace(tiny_engine.info, revision="other")):
        with listening(Ameicl(info, True)) as url, ameicl.load_engine(engine=url) as engine:
            assert bool(engine.spec.for_robustness(info.model)) == (info == tiny_engine.info)


@pytest.mark.parametrize("change", ["weights", "dtype", "unannounced dtype", "logits"])
def test_a_vllm_server_that_changes_is_refused_in_a_run_and_between_runs(change, server):
    if change == "unannounced dtype":
        server.settings = None
    with ameicl.load_engine(engine=server.url) as engine:
        engine.score(*TEXTS)
        if change == "logits":
            server.logit_shift = 0
        else:
            server.model = model(0.05) if change == "weights" else model().bfloat16()
            server.settings = "vllm-0.32.0-ffffffff" if change == "dtype" else server.settings
            assert not same_revision(engine.info.revision, revision(server))
        with pytest.raises(ameicl.EngineError, match=r"other weights|logits"):
            engine.score(*TEXTS)


def test_rounding_and_harmless_restarts_are_not_a_change(server):
    with ameicl.load_engine(engine=server.url) as engine:
        server.noise = 0.02
        engine.score(*TEXTS)
        noisy = revision(server)
        assert noisy != engine.info.revision
        assert same_revision(noisy, engine.info.revision)
        server.noise, server.settings = 0, "vllm-0.33.0-ffffffff"
        engine.score(*TEXTS)


@pytest.mark.parametrize("shift", [0, -100])
def test_logits_are_not_taken_for_log_probabilities(shift, server):
    server.logit_shift = shift
    with pytest.raises(ameicl.EngineError, match="--logprobs-mode raw_logprobs"):
        ameicl.load_engine(engine=server.url)


@pytest.mark.parametrize("room", [1, 64])
def test_batches_shrink_to_the_servers_queue(room, server, tiny_engine):
    server.room = room
    job = Job([pack([0, n]) for n in range(260)], [Labels.of_tokens([5, 6])] * 260)
    with ameicl.load_engine(engine=server.url, retries=2) as engine:
        got = engine.run(job).logprobs
    np.testing.assert_allclose(got, tiny_engine.run(job).logprobs, atol=1e-3)


def test_a_local_copy_stands_in_for_the_servers_folder(server, tiny_folder, tiny_engine):
    server.root = ELSEWHERE
    with pytest.raises(ameicl.InputError, match="--local-copy"):
        ameicl.load_engine(engine=server.url)
    with ameicl.load_engine(engine=server.url, local_copy=tiny_folder) as engine:
        got = engine.score(*TEXTS).logprobs
        with engine.spec.for_robustness(engine.info.model).opened() as replayer:
            assert replayer.has_hidden_states
    np.testing.assert_allclose(got, tiny_engine.score(*TEXTS).logprobs, atol=1e-3)
    server.model = model(0.1)
    with pytest.raises(ameicl.InputError, match="does not give the scores"):
        ameicl.load_engine(engine=server.url, local_copy=tiny_folder)


def test_a_copy_with_another_tokenizer_is_refused(server, tmp_path):
    server.model.config.save_pretrained(tmp_path)
    tiny_tokenizer().train_new_from_iterator(["other words"], 300).save_pretrained(tmp_path)
    with pytest.raises(ameicl.InputError, match="does not use the tokenizer"):
        ameicl.load_engine(engine=server.url, local_copy=str(tmp_path))


def test_other_weights_of_the_same_name_give_no_robustness(server):
    server.model = model(0.1)
    with ameicl.load_engine(engine=server.url) as engine:
        replayer = engine.spec.for_robustness(engine.info.model)
    with pytest.raises(ameicl.InputError, match="does not give the scores"):
        replayer.load()


@pytest.mark.parametrize("with_copy", [False, True])
def test_a_lora_is_scored_but_never_replayed_by_its_base(with_copy, server, tiny_folder):
    server.adapters = {"tuned": model(0.005)}  # close enough to pass for the base
    copy = tiny_folder if with_copy else None
    with (
        ameicl.load_engine("tuned", server.url, local_copy=copy) as tuned,
        ameicl.load_engine(engine=server.url) as base,
    ):
        assert np.abs(tuned.score(*TEXTS).logprobs - base.score(*TEXTS).logprobs).max() > 0.01
        assert tuned.info.model != base.info.model
        assert tuned.spec.for_robustness(tuned.info.model) is None


def test_without_local_weights_values_are_clean_and_say_so(server, tmp_path):
    server.model.config.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with ameicl.load_engine(engine=server.url, local_copy=str(tmp_path)) as engine:
        result = ameicl.value(example_rows()[:12], example_rows("dev")[:3], engine=engine)
    assert result.values.robustness.isna().all()
    assert "clean scores only" in repr(result)


def test_a_run_resumes_and_is_used_only_with_the_weights_that_made_it(
    server, tiny_folder, tiny_engine, tmp_path
):
    pool, dev = example_rows()[:12], example_rows("dev")[:3]
    server.root = ELSEWHERE

    def value():
        with ameicl.load_engine(engine=server.url, local_copy=tiny_folder) as engine:
            return ameicl.value(pool, dev, engine=engine, out=tmp_path)

    result = value()
    server.noise = 0.01
    assert value().prompt == result.prompt
    for engine in (None, tiny_engine, spec_of(result, engine=server.url)):
        ameicl.evaluate(result, dev, engine, prompts=1)
    server.model, server.root = model(0.02), tiny_folder
    with pytest.raises(ameicl.InputError, match="another revision"):
        ameicl.value(pool, dev, engine=server.url, out=tmp_path)
