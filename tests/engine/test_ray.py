"""A real local Ray with two workers."""

import os
import signal
import threading

import numpy as np
import pandas as pd
import pytest
from support import few_shot

import ameicl

LABELS = [" billing", " shipping problem"]
pytestmark = pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def workers(tiny_folder):
    with ameicl.load_engine(tiny_folder, "hf", "float32", device="cpu", workers=2) as engine:
        yield engine


def test_work_is_split_between_prefixes(workers, tiny_engine):
    prefixes, queries = few_shot(8, 6)
    got, expected = (e.score(prefixes, queries, LABELS, [0, 1] * 3) for e in (workers, tiny_engine))
    np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-3)
    np.testing.assert_allclose(got.direction, expected.direction, atol=1e-3)
    assert expected.computed_tokens < got.computed_tokens < 1.02 * expected.computed_tokens


def test_a_killed_worker_changes_nothing(workers, tiny_engine, files, monkeypatch):
    jobs, real = [], workers._run

    def run(job):
        jobs.append(job)
        if len(jobs) == 2:
            os.kill(workers.pids[0], signal.SIGSTOP)  # so that it dies holding this job
            threading.Timer(0.5, os.kill, (workers.pids[0], signal.SIGKILL)).start()
        return real(job)

    monkeypatch.setattr(workers, "_run", run)
    got, expected = (ameicl.value(files[0], engine=engine) for engine in (workers, tiny_engine))
    assert got.prompt == expected.prompt
    pd.testing.assert_frame_equal(got.values, expected.values, atol=0.05)


def test_more_workers_than_room_is_an_error(workers, tiny_folder):
    with pytest.raises(ameicl.InputError, match="room for"):
        ameicl.load_engine(tiny_folder, "hf", workers=9999)
