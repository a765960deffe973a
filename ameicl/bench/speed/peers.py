"""Queries per second of the engine and its peers, on the same token ids, dtype and threads.

Each peer lives in a process of its own, so that its peak memory is its own, and the peers take
turns on every repeat, so that a drifting clock speed favours none.
"""

import importlib.util
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from ameicl.bench.measure import flops_per_token, matmul_gflops, peak_memory_gb, timed
from ameicl.bench.speed.loads import Load, Loads
from ameicl.bench.speed.plain import plain_loop
from ameicl.engine import hardware
from ameicl.engine.encoding import Encoder
from ameicl.engine.factory import EngineSpec
from ameicl.engine.hf.packed import PackedPath
from ameicl.engine.hf.reads import Reads
from ameicl.engine.hf.trunk import Trunk
from ameicl.engine.hf.weights import load_model
from ameicl.engine.job import Job, Readings
from ameicl.engine.tokens import with_tokenizer
from ameicl.errors import EngineError, InputError
from ameicl.kernels import REFERENCE
from ameicl.process import tune_process

PEERS = ("ameicl", "ameicl-strings", "ameicl-unpacked", "plain", "vllm-eager", "vllm-compiled")
# The plain loop shares nothing between calls, so a sample of them gives its rate.
_PLAIN_SEQUENCES = 96
# Mean difference in log-probability. Peers keep a 16-bit head, whose logits step by up to 0.5.
_AGREEMENT = {"float32": 1e-3, "bfloat16": 0.3, "float16": 0.1}


_peer: Callable[[Load, Job], Readings]


def _start(name: str, spec: EngineSpec) -> None:
    global _peer
    tune_process()  # for every peer alike
    if name == "plain":
        model = load_model(spec.checkpoint, spec.dtype, str(spec.device))
        _peer = lambda load, job: plain_loop(model, job)  # noqa: E731
        return
    options: dict[str, Any] = {"packed": name != "ameicl-unpacked"}
    if name.startswith("vllm"):
        options = {"enforce_eager": name == "vllm-eager", "hf_overrides": {}}
        if spec.device == "cuda":
            options["gpu_memory_utilization"] = 0.25  # the peers share the GPU
    spec = replace(spec, engine="vllm" if name.startswith("vllm") else "hf", options=options)
    engine = with_tokenizer(spec.load(), "this benchmark")

    def run(load: Load, job: Job) -> Readings:
        if name != "ameicl-strings":
            return engine.run(job)
        scores = engine.score(load.prefixes, load.queries, load.labels)
        return Readings({"logprobs": scores.logprobs.reshape(len(job), -1)}, scores.computed_tokens)

    _peer = run


def _measure(load: Load, job: Job) -> tuple[float, Readings, float]:
    seconds, readings = timed(partial(_peer, load, job))
    return seconds, readings, peak_memory_gb()


def default_peers() -> list[str]:
    with_vllm = ["vllm-eager", "vllm-compiled"] if importlib.util.find_spec("vllm") else []
    return ["ameicl", "ameicl-strings", "plain", *with_vllm]


def speed(
    spec: EngineSpec,
    draw: Callable[[int, int], Load],
    shapes: Sequence[tuple[int, int]],
    peers: Sequence[str],
    repeats: int,
) -> list[dict[str, Any]]:
    """One record for each shape and peer. `draw(prompts, queries)` must give fresh prefixes."""
    if unknown := set(peers) - set(PEERS):
        raise InputError(f"unknown peer {unknown.pop()!r}; choose from {', '.join(PEERS)}")
    device = hardware.resolve_device(spec.device)
    spec = replace(spec, device=device, dtype=hardware.resolve_dtype(spec.dtype, device))
    encoder = Encoder(spec.checkpoint.tokenizer)
    with torch.device("meta"):
        flops = flops_per_token(AutoModelForCausalLM.from_config(spec.checkpoint.config))
    with ExitStack() as stack:
        workers = {}
        for name in peers:
            workers[name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            stack.enter_context(workers[name]).submit(_start, name, spec).result()

        def turn(load: Load) -> dict[str, tuple[float, Readings, float]]:
            job = load.job(encoder)
            sample = job.take(
                range(min(len(job), -(-_PLAIN_SEQUENCES // len(job.labels[0].paths))))
            )
            return {
                name: worker.submit(_measure, load, sample if name == "plain" else job).result()
                for name, worker in workers.items()
            }

        def checked_turns(loads: list[Load]) -> list[dict[str, tuple[float, Readings, float]]]:
            turns = list(map(turn, loads))
            check_agreement([{name: each[name][1] for name in peers} for each in turns], spec.dtype)
            return turns

        records: list[dict[str, Any]] = []
        for prompts, queries in shapes:
            checked_turns([draw(min(prompts, 12), 12)])  # warms up, and checks before timing
            turns = checked_turns([draw(prompts, queries) for _ in range(repeats)])
            limit = matmul_gflops(hardware.DTYPES[spec.dtype], device)
            first = len(records)
            for name in peers:
                seconds, readings, memory = zip(*(each[name] for each in turns), strict=True)
                rates = np.array([len(r.logprobs) for r in readings]) / seconds
                tokens = np.array([r.computed_tokens for r in readings])
                records.append(
                    {
                        "model": spec.model,
                        "dtype": spec.dtype,
                        "shape": f"{prompts} x {queries}",
                        "peer": name,
                        "queries_per_s": float(np.median(rates)),
                        "slowest": rates.min(),
                        "fastest": rates.max(),
                        "tokens_per_query": tokens.sum() / sum(len(r.logprobs) for r in readings),
                        "share_of_limit": float(np.median(tokens / seconds)) * flops / 1e9 / limit,
                        "limit_gflops": limit,
                        "peak_gb": max(memory),
                    }
                )
                records[-1]["our_lead"] = (
                    records[first]["queries_per_s"] / records[-1]["queries_per_s"]
                )
    return records


class _NoModel(Trunk):
    """Stands in for the model, so that only the host's work is timed."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def use_attention(self, name: str) -> None:
        pass

    def __call__(self, tokens: torch.Tensor, **arguments: Any) -> tuple[torch.Tensor, Any]:
        return torch.zeros(*tokens.shape, 1), None


def host_rate(loads: Loads) -> dict[str, Any]:
    """Tokens per second that the host prepares, from strings to each pass's tensors."""
    path = PackedPath(_NoModel(), REFERENCE, 16384, 0)

    def prepare(load: Load) -> int:
        reads = Reads(load.job(loads.encoder))
        return sum(tokens for _, tokens in path.hidden_states(reads.trie, reads.wanted))

    runs = [timed(partial(prepare, loads.draw(100, 100))) for _ in range(5)]
    return {"model": loads.spec.model, "host_tokens_per_s": np.median([n / s for s, n in runs])}


def check_agreement(turns: Sequence[dict[str, Readings]], dtype: str) -> None:
    """Over all turns at once, since on a single query a 16-bit head's rounding can be large."""
    first, *others = turns[0]
    for name in others:
        pairs = [
            pair for t in turns for pair in zip(t[first].logprobs, t[name].logprobs, strict=False)
        ]
        a, b = np.array(pairs).swapaxes(0, 1)
        # Long labels add up the errors of many tokens.
        error = np.mean(np.abs(a - b) / np.maximum(1, np.abs(a) / 10))
        if not error < _AGREEMENT[dtype]:
            raise EngineError(f"{name} and {first} disagree by {error:.3g} in log-probability")
