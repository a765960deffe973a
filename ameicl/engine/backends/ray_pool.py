"""Engine replicas as Ray actors. Placement, restarts and retries are Ray's."""

import os
import time
from dataclasses import replace
from typing import Any

import numpy as np

from ameicl.engine.encoding import Encoder
from ameicl.engine.environment import restored_environment
from ameicl.engine.factory import EngineSpec
from ameicl.engine.fingerprint import split_revision
from ameicl.engine.job import Job, Readings, length, shared_lengths
from ameicl.engine.tokens import TokenEngine, with_tokenizer
from ameicl.errors import AmeiclError, EngineError, InputError, first_line, require
from ameicl.process import tune_process

ray: Any = require("ray", "ray")

_RESTARTS = 8
_SETTLING_SECONDS = 5  # Ray's count of free resources lags behind actors that have just ended
_PLACEMENT_SECONDS = 60


class _Replica:
    def __init__(self, spec: EngineSpec, threads: int | None) -> None:
        self._spec, self._threads = spec, threads
        self._loaded: TokenEngine | None = None

    def _engine(self) -> TokenEngine:
        # Not in __init__, whose errors Ray would answer with restarts.
        if self._loaded is None:
            tune_process()  # the process is this worker's own
            import torch

            if self._threads:
                torch.set_num_threads(self._threads)
            self._loaded = with_tokenizer(self._spec.load(), "a Ray worker")
        return self._loaded

    def describe(self) -> tuple[Any, ...]:
        e = self._engine()
        return os.getpid(), e.name, e.info, e.has_hidden_states, e.layers, e.batch_tokens

    def run(self, job: Job) -> Readings:
        return self._engine().run(job)

    def cost(self, job: Job) -> int:
        return self._engine().cost(job)


class RayEngine(TokenEngine):
    """Cuts each job into one part for each replica, between prefixes where it can."""

    def __init__(self, spec: EngineSpec) -> None:
        self.encoder = Encoder(spec.checkpoint.tokenizer)
        self._started_ray = not ray.is_initialized()
        if self._started_ray:
            local = {
                "address": "local",
                "include_dashboard": False,
                "_node_ip_address": "127.0.0.1",
            }
            where: dict[str, Any] = {"address": spec.ray_address} if spec.ray_address else local
            try:
                with restored_environment(RAY_USAGE_STATS_ENABLED="0"):
                    ray.init(**where, log_to_driver=False, logging_level="error")
            except (ConnectionError, ValueError) as error:
                raise EngineError(f"cannot reach Ray: {first_line(error)}") from error
        self._replicas: list[Any] = []
        self._reservation: Any = None
        try:
            self._plan(spec)
            name, self.info, self.has_hidden_states, self.layers, batch_tokens = self._start()
        except BaseException:
            self.close()
            raise
        self.batch_tokens = batch_tokens * self._workers
        self.name = f"{self._workers} Ray workers running {name}"

    def _plan(self, spec: EngineSpec) -> None:
        """Share out the GPUs, or else the cores, that are free."""
        total = ray.cluster_resources()
        gpus = spec.gpus if spec.device != "cpu" and total.get("GPU") else 0
        kind, each = ("GPU", gpus) if gpus else ("CPU", 1)
        deadline = time.monotonic() + _SETTLING_SECONDS
        while (free := ray.available_resources()).get(kind, 0) < total.get(kind, 0):
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        room = int(free.get(kind, 0)) // each
        nodes = sum(node["Alive"] for node in ray.nodes())
        self._workers = spec.workers or max(1, room if gpus else min(room, nodes))
        if self._workers > room:
            raise InputError(
                f"Ray has room for {room} copies of the model, not {self._workers}: "
                f"{free.get(kind, 0):g} of its {total.get(kind, 0):g} {kind}s are free"
            )
        options = dict(spec.options)
        self._threads = options.pop("threads", None if gpus else room // self._workers)
        self._share = {"CPU": self._threads or 1, "GPU": gpus}
        # `load` checks a served revision's fingerprint once, for all the replicas.
        revision, _ = split_revision(spec.revision)
        self._alone = replace(
            spec, workers=None, ray_address=None, revision=revision, options=options
        )

    def _start(self) -> tuple[Any, ...]:
        """Start the replicas, and describe their engine."""
        workers = self._workers
        self._reservation = ray.util.placement_group([self._share] * workers, strategy="SPREAD")
        replica = ray.remote(_Replica).options(
            num_gpus=self._share["GPU"],
            num_cpus=self._share["CPU"],
            max_restarts=_RESTARTS,
            max_task_retries=_RESTARTS,
            scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                self._reservation
            ),
        )
        self._replicas = [replica.remote(self._alone, self._threads) for _ in range(workers)]
        described = self._get([each.describe.remote() for each in self._replicas])
        self.pids = [pid for pid, *_ in described]
        return tuple(described[0][1:])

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
            self._start()
        parts = self._parts(job)
        pairs = zip(self._replicas, parts, strict=False)
        results = self._get([getattr(each, method).remote(job.take(part)) for each, part in pairs])
        return list(zip(parts, results, strict=True))

    def _get(self, references: list[Any]) -> list[Any]:
        """Wait for as long as the replicas work, but not for long while they have no place."""
        placed = time.monotonic()
        while ray.wait(references, num_returns=len(references), timeout=1)[1]:
            if ray.util.placement_group_table(self._reservation)["state"] == "CREATED":
                placed = time.monotonic()
            elif time.monotonic() - placed > _PLACEMENT_SECONDS:
                self.release()
                raise EngineError(
                    f"Ray found no place in {_PLACEMENT_SECONDS} s for {self._workers} workers, "
                    f"each with {self._share['GPU']} GPUs and {self._share['CPU']} cores of a node"
                )
        return _results(references)

    def _cost(self, job: Job) -> int:
        return sum(tokens for _, tokens in self._each("cost", job))

    def _run(self, job: Job) -> Readings:
        return Readings.merge(self._each("run", job))

    def release(self) -> None:
        while self._replicas:
            ray.kill(self._replicas.pop())
        if self._reservation:
            ray.util.remove_placement_group(self._reservation)
            self._reservation = None

    def close(self) -> None:
        self.release()
        if self._started_ray:
            self._started_ray = False
            ray.shutdown()


def _results(references: list[Any]) -> list[Any]:
    try:
        return list(ray.get(references))
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, AmeiclError):
            raise cause from None
        raise EngineError(f"a Ray worker failed: {first_line(cause)}") from error
