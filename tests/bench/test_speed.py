"""The speed benchmarks, on a tiny model."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from benching import bench
from support import serving

from ameicl.bench.speed import serving as serving_bench
from ameicl.bench.speed.peers import check_agreement
from ameicl.engine.job import Readings
from ameicl.errors import EngineError


@pytest.mark.slow
def test_speed_and_gpu_commands(tiny_folder, tmp_path):
    shapes = ("--shapes", "3x5", "--repeats", "1", "--peers", "ameicl,plain")
    *peers, host = bench(tmp_path, tiny_folder, "speed", *shapes)
    assert peers[0]["tokens_per_query"] < peers[1]["tokens_per_query"] / 2
    assert host["host_tokens_per_s"] > 0
    assert len(bench(tmp_path, None, "gpu", "--shapes", "tiny", "--device", "cpu")) == 6


def test_each_request_is_timed_on_its_own():
    def request(path, body):
        time.sleep(body["wait"])
        return SimpleNamespace(json=lambda: {"data": [{"score": body["wait"]}] * 4})

    waits = [0.5, 0.0, 0.0]
    bodies = [{"wait": wait} for wait in waits]
    seconds, scores = serving_bench._send([SimpleNamespace(request=request)], "model", bodies)
    assert seconds[0] >= 0.5 > seconds[1:].max()
    assert scores.tolist() == np.repeat(waits, 4).tolist()


@pytest.mark.slow
def test_the_serve_benchmark_reports_known_latencies(tiny_folder, tmp_path, monkeypatch):
    send, warm_up, measured = serving_bench._send, np.full(16, 60.0), np.linspace(0, 1, 16)
    seconds = iter([warm_up, measured])
    monkeypatch.setattr(serving_bench, "_send", lambda *given: (next(seconds), send(*given)[1]))
    with serving(tmp_path / "log", "--model", tiny_folder) as (url, _):
        sizes = ("--requests", "16", "--repeats", "1")
        local, served = bench(tmp_path, tiny_folder, "serve", "--url", url, *sizes)
    assert (local["peer"], served["peer"]) == ("in process", "ameicl server 1")
    assert (served["p50_ms"], served["p99_ms"], local["p50_ms"]) == (500, 990, None)


def test_peers_must_agree_over_all_turns():
    def turns(*errors):
        exact = Readings({"logprobs": np.full((3, 2), -1.0)})
        return [{"a": exact, "b": Readings({"logprobs": np.full((1, 2), e - 1)})} for e in errors]

    check_agreement(turns(0.45, 0.0, 0.1), "bfloat16")
    with pytest.raises(EngineError, match=r"b and a disagree by 0\.4"):
        check_agreement(turns(0.5, 0.3), "bfloat16")
