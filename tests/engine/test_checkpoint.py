"""Finding, identifying and loading a model's files."""

import hashlib
import json
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError
from support import few_shot, plain_scores, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, PreTrainedModel

import ameicl
from ameicl.engine import digest
from ameicl.engine.base import ModelInfo
from ameicl.engine.checkpoint import Checkpoint, has_local_weights, loading, same_weights

TEXTS = (*few_shot(2, 2), [" billing", " shipping problem"])


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


def info(folder):
    return Checkpoint.open(str(folder), None, False).info("float32")


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_a_bit(path, at):
    """In place, and with the modification time put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_any_changed_bit_changes_the_revision(folder):
    weights = folder / "extra.safetensors"
    weights.write_bytes(bytes(16 << 20))
    sampled, before = digest.sampled_digest(folder), info(folder)
    flip_a_bit(weights, 5000)
    assert digest.sampled_digest(folder) == sampled
    assert not same_weights(info(folder), before.revision)
    flip_a_bit(weights, 5000)
    assert same_weights(info(folder), before.revision)


@pytest.mark.skipif(os.name != "posix", reason="needs the inode's change time")
def test_a_large_file_is_read_again_only_if_it_may_have_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "cached_assets_path", lambda *_: tmp_path)
    monkeypatch.setattr(digest, "_WORTH_REMEMBERING", 100)
    reads, whole = [], digest._hash
    monkeypatch.setattr(digest, "_hash", lambda path: reads.append(path) or whole(path))
    (weights := tmp_path / "model.safetensors").write_bytes(bytes(1000))
    monkeypatch.setattr(digest, "_SETTLED_SECONDS", 600)
    fresh = {digest.folder_digest(tmp_path) for _ in range(2)}
    assert len(reads) == 2
    monkeypatch.setattr(digest, "_SETTLED_SECONDS", 0.05)
    time.sleep(0.1)
    assert {digest.folder_digest(tmp_path) for _ in range(3)} == fresh
    assert len(reads) == 3
    flip_a_bit(weights, 500)
    time.sleep(0.1)
    assert digest.folder_digest(tmp_path) not in fresh


def test_the_digest_in_an_older_run_folder_is_recognised(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    stored = hashlib.sha256(b"model.safetensors 7weights").hexdigest()[:40]
    loaded = ModelInfo(str(tmp_path), digest.folder_digest(tmp_path), "float32", 8, 8)
    assert same_weights(loaded, stored)
    assert not same_weights(replace(loaded, revision="loaded before a change"), stored)
    flip_a_bit(tmp_path / "model.safetensors", 3)
    assert not same_weights(replace(loaded, revision=digest.folder_digest(tmp_path)), stored)


def test_weights_are_found_by_commit_or_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, full, bare = tmp_path / "models--a--b", "1" * 40, "2" * 40
    for name in (f"{full}/config.json", f"{full}/model.safetensors", f"{bare}/config.json"):
        (repository / "snapshots" / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / "snapshots" / name).touch()
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(full)
    assert all(has_local_weights("a/b", revision) for revision in (None, full, "v1"))
    assert not any(has_local_weights("a/b", revision) for revision in (bare, "v2"))
    assert not any(map(has_local_weights, ("a/c", "/no/such/folder")))
    (repository / "refs" / "main").write_text(bare)
    assert not has_local_weights("a/b")


def test_a_gated_model_says_how_to_get_access():
    advice = r"https://huggingface.co/a/b, then run `hf auth login`"
    with pytest.raises(ameicl.InputError, match=advice), loading("a/b"):
        raise OSError("A gated repo.\nMore lines.") from GatedRepoError.__new__(GatedRepoError)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "(?i)awq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "(?i)gptq"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": "vit"}, "ViTConfig"),
        ({"hidden_act": "unheard_of"}, "unheard_of"),
        ({"intermediate_size": 50}, "mismatch"),
    ],
)
def test_a_model_that_cannot_load_is_an_input_error(folder, changes, message):
    change_json(folder / "config.json", **changes)
    with pytest.raises(ameicl.InputError, match=message):
        ameicl.load_engine(str(folder), "hf", "float32")


def test_truncated_weights_are_an_input_error(folder):
    os.truncate(folder / "model.safetensors", 5000)
    with pytest.raises(ameicl.InputError, match="cannot load"):
        ameicl.load_engine(str(folder), "hf", "float32")


def test_a_model_that_does_not_fit_is_an_engine_error(tiny_folder, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "to", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(ameicl.EngineError, match="does not fit"):
        ameicl.load_engine(tiny_folder, "hf", "float32")


def test_a_mistral_tokenizer_loads_beside_mistral_common(tmp_path):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    tiny_model("mistral").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    shutil.copy(next(data.glob("tekken*.json")), tmp_path / "tekken.json")
    assert Checkpoint.open(str(tmp_path), None, False).tokenizer.is_fast


def save_adapter(base, folder, **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", "all-linear"), ("gpt2", ["c_attn", "lm_head"]), ("gemma2", ["embed_tokens"])],
)
def test_a_lora_adapter_scores_as_in_peft(kind, targets, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tiny_model(kind).save_pretrained(base)
    tiny_tokenizer().save_pretrained(base)
    model = save_adapter(base, adapter, target_modules=targets)
    model.set_attn_implementation("eager")
    engine = ameicl.load_engine(str(adapter), "hf", "float32")
    expected = plain_scores(model, tiny_tokenizer(), *TEXTS)
    assert np.abs(expected - plain_scores(tiny_model(kind), tiny_tokenizer(), *TEXTS)).max() > 0.1
    np.testing.assert_allclose(engine.score(*TEXTS).logprobs, expected, atol=1e-3)
    assert "(packed" in engine.name and has_local_weights(str(adapter))
    flip_a_bit(base / "model.safetensors", 50_000)
    assert not same_weights(info(adapter), engine.info.revision)


def test_an_adapter_is_never_applied_in_part_or_left_out(folder, tmp_path, monkeypatch):
    save_adapter(folder, adapter := tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    for targets in (["q_proj"], ["q_proj", "v_proj", "k_proj"]):
        change_json(adapter / "adapter_config.json", target_modules=targets)
        with pytest.raises(ameicl.InputError, match="does not fit its model"):
            ameicl.load_engine(str(adapter), "hf", "float32")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ameicl.InputError, match="peft is not installed"):
        ameicl.load_engine(str(adapter), "hf", "float32")
