"""Engine replicas as Ray actors. Placement, restarts and retries are Ray's."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import ray

from ameicl.engine.base import Engine
from ameicl.engine.encoding import Encoder
from ameicl.engine.factory import EngineSpec
from ameicl.engine.job import Job, Readings, length, shared_lengths
from ameicl.errors import AmeiclError, EngineError, InputError, first_line

_RESTARTS = 8


class _Replica:
    def __init__(self, spec: EngineSpec, threads: int | None) -> None:
        self._spec, self._threads = spec, threads
        self._loaded: Engine | None = None

    def _engine(self) -> Engine:
        # Not in __init__, whose errors Ray would answer with restarts.
        if self._loaded is None:
            import torch

            if self._threads:
                torch.set_num_threads(self._threads)
            self._loaded = self._spec.load()
        return self._loaded

    def describe(self) -> tuple[Any, ...]:
        e = self._engine()
        return os.getpid(), e.name, e.info, e.has_hidden_states, e.batch_tokens

    def run(self, job: Job) -> Readings:
        return self._engine().run(job)

    def cost(self, job: Job) -> int:
        return self._engine().cost(job)


class RayEngine(Engine):
    """Cuts each job into one part for each replica, between prefixes where it can."""

    def __init__(self, spec: EngineSpec) -> None:
        self.encoder = Encoder(spec.checkpoint.tokenizer)
        self._started_ray = not ray.is_initialized()
        if self._started_ray:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            local = {
                "address": "local",
                "include_dashboard": False,
                "_node_ip_address": "127.0.0.1",
            }
            where: dict[str, Any] = {"address": spec.ray_address} if spec.ray_address else local
            try:
                ray.init(**where, log_to_driver=False, logging_level="error")
            except (ConnectionError, ValueError) as error:
                raise EngineError(f"cannot reach Ray: {first_line(error)}") from error
        self._spec = spec
        self._replicas: list[Any] = []
        try:
            self._start(spec)
        except BaseException:
            self.close()
            raise

    def _start(self, spec: EngineSpec) -> None:
        resources = ray.cluster_resources()
        gpus = 0 if spec.device == "cpu" else int(resources.get("GPU", 0))
        cpus = int(resources.get("CPU", 0))
        room = gpus // spec.gpus if gpus else cpus
        workers = spec.workers or (room if gpus else len(ray.nodes()))
        if not 0 < workers <= room:
            raise InputError(f"Ray has room for {room} copies of the model, not {workers}")
        options = dict(spec.options)
        threads = options.pop("threads", None if gpus else cpus // workers)
        replica = ray.remote(_Replica).options(
            num_gpus=spec.gpus if gpus else 0,
            num_cpus=threads or 1,
            max_restarts=_RESTARTS,
            max_task_retries=_RESTARTS,
        )
        alone = replace(spec, workers=None, ray_address=None, options=options)
        self._replicas = [replica.remote(alone, threads) for _ in range(workers)]
        described = _get([each.describe.remote() for each in self._replicas])
        self.pids = [pid for pid, *_ in described]
        _, name, self.info, self.has_hidden_states, batch_tokens = described[0]
        self.batch_tokens = batch_tokens * workers
        self.name = f"{workers} Ray workers running {name}"

    def _parts(self, job: Job) -> list[np.ndarray]:
        order = sorted(range(len(job)), key=job.contexts.__getitem__)
        shared = np.array(shared_lengths([job.contexts[i] for i in order]))
        new = np.array([length(job.contexts[i]) for i in order]) - shared
        before = np.cumsum(new) - new
        shares = new.sum() * np.arange(1, len(self._replicas)) / len(self._replicas)
        # A cut costs the tokens that its two sides share, and the imbalance that it leaves.
        cuts = sorted({int((shared + np.abs(before - share)).argmin()) for share in shares} - {0})
        return np.split(np.array(order), cuts)

    def _each(self, method: str, job: Job) -> list[tuple[Any, Any]]:
        if not self._replicas:
            self._start(self._spec)
        parts = self._parts(job)
        pairs = zip(self._replicas, parts, strict=False)
        results = _get([getattr(each, method).remote(job.take(part)) for each, part in pairs])
        return list(zip(parts, results, strict=True))

    def _cost(self, job: Job) -> int:
        return sum(tokens for _, tokens in self._each("cost", job))

    def _run(self, job: Job) -> Readings:
        return Readings.merge(self._each("run", job))

    def release(self) -> None:
        while self._replicas:
            ray.kill(self._replicas.pop())

    def close(self) -> None:
        self.release()
        if self._started_ray:
            self._started_ray = False
            ray.shutdown()


def _get(references: list[Any]) -> list[Any]:
    try:
        return list(ray.get(references))
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, AmeiclError):
            raise cause from None
        raise EngineError(f"a Ray worker failed: {first_line(cause)}") from error
