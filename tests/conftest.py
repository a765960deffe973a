import importlib.util
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

# Triton reads this when it is imported, which importing transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from support import EXAMPLE, tiny_model, tiny_tokenizer

import ameicl
from ameicl.programs import embedding

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell would ignore it
embedding.DEFAULT_EMBEDDER = embedding.TFIDF  # which needs no download

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=40, database=None
    )
    settings.load_profile("seeded")
else:  # `pytest -m gpu` must work on a GPU machine that has only pytest
    collect_ignore = [
        str(path)
        for path in Path(__file__).parent.rglob("test_*.py")
        if path.name not in ("test_gpu.py", "test_kernels.py")
    ]


# `-m quick`: these, less their slow tests, download nothing and take under a minute together.
QUICK = (
    *("data/", "programs/", "scoring/", "reporting/", "kernels/test_linear", "bench/test_methods"),
    *("engine/test_chat", "engine/test_states", "run/test_predict", "run/test_other_engines"),
    *(f"valuation/test_{name}" for name in ("objectives", "paper", "sampling", "surrogate")),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    missing = {"gpu": not torch.cuda.is_available(), "vllm": not importlib.util.find_spec("vllm")}
    for item in items:
        name = item.path.relative_to(Path(__file__).parent).as_posix()
        if name.startswith(QUICK) and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.quick)
        for mark, is_missing in missing.items():
            if is_missing and item.get_closest_marker(mark):
                item.add_marker(pytest.mark.skip(reason=f"needs {mark}"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model("llama", max_position_embeddings=512).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_engine(tiny_folder):
    return ameicl.load_engine(tiny_folder, "hf", "float32")


@pytest.fixture(scope="session")
def files():
    return [str(EXAMPLE / f"{name}.csv") for name in ("train", "dev", "test")]


@pytest.fixture(scope="session")
def tiny_run(tiny_engine, files, tmp_path_factory):
    return ameicl.value(
        *files, engine=tiny_engine, out=tmp_path_factory.mktemp("run"), budget=30_000
    )


@pytest.fixture
def counted(tiny_engine, monkeypatch):
    """The jobs that reach the model."""
    jobs, real = [], tiny_engine._run
    monkeypatch.setattr(tiny_engine, "_run", lambda job: jobs.append(job) or real(job))
    return jobs


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run.path, tmp_path / "run")
