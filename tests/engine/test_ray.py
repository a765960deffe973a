"""A real local Ray with two workers."""

import os
import signal
import threading

import numpy as np
import pandas as pd
import pytest
from support import few_shot, wait_for

import ameicl
from ameicl.engine.backends import ray_pool
from ameicl.engine.environment import restored_environment

LABELS = [" billing", " shipping problem"]
pytestmark = pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")


@pytest.fixture(scope="class")
def workers(tiny_folder):
    before = dict(os.environ)
    with ameicl.load_engine(tiny_folder, "hf", "float32", device="cpu", workers=2) as engine:
        assert dict(os.environ) == before
        yield engine


class TestTwoWorkers:
    def test_work_is_split_between_prefixes(self, workers, tiny_engine):
        prefixes, queries = few_shot(8, 6)
        got, expected = (
            e.score(prefixes, queries, LABELS, [0, 1] * 3) for e in (workers, tiny_engine)
        )
        np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-3)
        np.testing.assert_allclose(got.direction, expected.direction, atol=1e-3)
        assert expected.computed_tokens < got.computed_tokens < 1.02 * expected.computed_tokens

    def test_layers_and_their_means_are_read(self, workers, tiny_engine):
        (requests,) = tiny_engine.requests(*few_shot(), LABELS)
        got, expected = (e.read(requests, layers=(1,), pooled=True) for e in (workers, tiny_engine))
        for name in ("states", "mean_states"):
            np.testing.assert_allclose(got.arrays[name], expected.arrays[name], atol=1e-3)

    def test_a_killed_worker_changes_nothing(self, workers, tiny_engine, files, monkeypatch):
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

    def test_more_workers_than_room_is_an_error(self, workers, tiny_folder):
        with pytest.raises(ameicl.InputError, match="room for"):
            ameicl.load_engine(tiny_folder, "hf", workers=9999)


@pytest.fixture
def cluster():
    """A local Ray that counts two GPUs, which no test computes on."""
    with restored_environment(RAY_USAGE_STATS_ENABLED="0"):
        ray_pool.ray.init(
            "local", num_cpus=2, num_gpus=2, include_dashboard=False, _node_ip_address="127.0.0.1"
        )
    yield ray_pool.ray
    ray_pool.ray.shutdown()


def test_busy_gpus_are_neither_counted_nor_waited_for(cluster, tiny_folder, monkeypatch):
    def occupy():
        cluster.get(cluster.util.placement_group([{"GPU": 1}]).ready(), timeout=60)

    monkeypatch.setattr(ray_pool, "_SETTLING_SECONDS", 0)
    occupy()
    wait_for(lambda: cluster.available_resources().get("GPU") == 1)
    with pytest.raises(ameicl.InputError, match="1 of its 2 GPUs are free"):
        ameicl.load_engine(tiny_folder, "hf", workers=2)
    with ameicl.load_engine(tiny_folder, "hf", "float32", ray_address="auto") as engine:
        assert len(engine.pids) == 1
        engine.release()
        occupy()
        monkeypatch.setattr(ray_pool, "_PLACEMENT_SECONDS", 1)
        with pytest.raises(ameicl.EngineError, match="no place"):
            engine.score(["a"], ["b"], LABELS)
