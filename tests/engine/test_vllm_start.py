"""What vLLM is asked for on a GPU, seen by a stand-in for the library in the child process."""

import json
import os
import signal

import pytest
from support import tiny_tokenizer
from transformers import AutoConfig

import ameicl
from ameicl.engine import hardware
from ameicl.engine.backends import local

LIBRARY = """
import json, os, pathlib
from types import SimpleNamespace as Space

__version__ = "0"
os.environ["SET_BY_VLLM"] = "1"
print("chatter")
ModelRegistry = Space(get_supported_archs=lambda: ["Known"])


def LLM(**settings):
    seen = settings | {"pid": os.getpid(), "quiet": os.environ["VLLM_NO_USAGE_STATS"]}
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
    config = Space(cache_config=Space(block_size=64), model_config=Space(max_model_len=99))
    return Space(llm_engine=Space(vllm_config=config))
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load a model of some kind on a GPU without bfloat16."""
    (tmp_path / "vllm.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hardware, "resolve_device", lambda device: "cuda")
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: False)

    def load(kind, engine="auto", dtype="auto", architecture="Known"):
        AutoConfig.for_model(kind, architectures=[architecture]).save_pretrained(tmp_path / kind)
        tiny_tokenizer().save_pretrained(tmp_path / kind)
        return ameicl.load_engine(str(tmp_path / kind), engine, dtype)

    load.seen = lambda: json.loads((tmp_path / "seen.json").read_text())
    return load


@pytest.mark.parametrize(
    ("kind", "dtype", "block"),
    [("llama", "float16", 16), ("gemma2", "float32", 16), ("deepseek_v3", "float16", None)],
)
def test_settings_suit_the_model(kind, dtype, block, load):
    before = dict(os.environ)
    with load(kind) as engine:
        assert (engine.info.dtype, engine.info.context, engine.block_size) == (dtype, 99, 64)
    seen = load.seen()
    assert (seen["dtype"], seen.get("block_size"), seen["quiet"]) == (dtype, block, "1")
    assert "max_logprobs" not in seen
    assert dict(os.environ) == before
    with pytest.raises(ProcessLookupError):
        os.kill(seen["pid"], 0)


def test_what_vllm_cannot_run_goes_to_transformers(load, monkeypatch, tiny_engine):
    monkeypatch.setattr(local, "load_hf", lambda spec: tiny_engine)
    monkeypatch.setattr(tiny_engine, "spec", tiny_engine.spec)
    assert load("llama", architecture="Unknown") is tiny_engine
    assert load("gemma2", dtype="float16") is tiny_engine
    with pytest.raises(ameicl.InputError, match="choose float32"):
        load("gemma2", "vllm", "float16")


def test_a_killed_child_is_an_error(load):
    with load("llama") as engine:
        os.kill(load.seen()["pid"], signal.SIGKILL)
        with pytest.raises(ameicl.EngineError, match="ended with status -9"):
            engine.score(["a"], ["b"], [" c"])
