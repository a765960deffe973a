"""The Hugging Face engine: clean scores and robustness directions from one forward pass."""

import gc
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ameicl.engine import hardware
from ameicl.engine.base import ModelInfo
from ameicl.engine.checkpoint import Checkpoint, context_window, loading
from ameicl.engine.encoding import Encoder
from ameicl.engine.hf.choice import (
    CPU_PASS_TOKENS,
    FEWEST_PASS_TOKENS,
    GPU_PASS_TOKENS,
    choose_path,
    fit_pass,
)
from ameicl.engine.hf.packed import PackedPath
from ameicl.engine.hf.probe import PROBE_TEXT, Path, Probe, length_limit
from ameicl.engine.hf.reads import Reads
from ameicl.engine.hf.trunk import Trunk, upload
from ameicl.engine.hf.unpacked import UnpackedPath
from ameicl.engine.hf.weights import load_model
from ameicl.engine.job import Ids, Job, Readings, length, unpack
from ameicl.engine.tokens import TokenEngine
from ameicl.errors import EngineError, InputError
from ameicl.kernels import REFERENCE


class _NoExactPath(EngineError):
    pass


class HFEngine(TokenEngine):
    """Takes over `model`: its layers are swapped for faster ones in place."""

    has_hidden_states = True

    @torch.inference_mode()
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        info: ModelInfo | None = None,
        *,
        packed: bool = True,
        fused: bool = True,
        pass_tokens: int | None = None,
        cache_bytes: int = 1 << 30,
    ) -> None:
        self.encoder = Encoder(tokenizer)
        self._trunk = trunk = Trunk(model.eval())
        self.info = info or ModelInfo(
            type(model).__name__,
            "in memory",
            str(model.dtype).removeprefix("torch."),
            context_window(model.config),
            len(trunk.head.weight),
        )
        self.layers = len(trunk.blocks)  # decoder blocks; 0 if they cannot be found
        on_cpu = trunk.device.type == "cpu"
        pass_tokens = pass_tokens or (CPU_PASS_TOKENS if on_cpu else GPU_PASS_TOKENS)
        self.batch_tokens = 16 * pass_tokens
        self._gram = lru_cache(4)(
            lambda labels: trunk.head.gram(upload(np.array(labels), trunk.head.weight.device))
        )
        self._plain = UnpackedPath(trunk, pass_tokens, reuse=False)
        weights = model.num_parameters()  # swapped layers no longer count theirs
        with loading(self.info.model):
            probe = self._probe()
            path = choose_path(probe, self._plain, packed, fused, cache_bytes)
            if path is None:
                raise _NoExactPath(f"no scoring path matches the forward pass of {self.info.model}")
            self._path = path
            fast = path if isinstance(path, PackedPath) else None
            self._kernels = fast.kernels if fast else REFERENCE
            self._longest_shared = length_limit(trunk.config, fast.windows if fast else None)
            if fast:
                self._longest_shared = min(self._longest_shared, fit_pass(probe, fast, weights))
        self.name = f"hf ({self._path.name}, {trunk.device.type}, {self.info.dtype})"

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, dtype: str, device: str, gpus: int = 1, **options: Any
    ) -> "HFEngine":
        model = load_model(checkpoint, dtype, device, gpus)
        try:
            return cls(model, checkpoint.tokenizer, checkpoint.info(dtype), **options)
        except _NoExactPath:  # such as a model that reads a swapped layer's weights itself
            if not options.get("fused", True):
                raise
        del model
        return cls.load(checkpoint, dtype, device, gpus, **options | {"fused": False})

    def _probe(self) -> Probe:
        probe = Probe(self._trunk, unpack(self.encoder.start(self.encoder.encode(PROBE_TEXT))))
        if not probe.head_matches():
            raise InputError(f"the output head of {self.info.model} is of an unsupported kind")
        if not probe.is_causal():
            raise InputError(f"{self.info.model} is not a causal language model")
        return probe

    def check(self, job: Job) -> None:
        super().check(job)
        if not all(0 < layer < self.layers for layer in job.layers):
            raise InputError(f"layers must lie between 1 and {self.layers - 1}: {job.layers}")
        if job.pooled_from is not None:
            if not job.layers or len(job.pooled_from) != len(job):
                raise InputError("pooled_from needs layers, and one position for each call")
            for first, context in zip(job.pooled_from, job.contexts, strict=True):
                if not 0 <= first < length(context):
                    raise InputError(f"pooled_from {first} is outside {length(context)} tokens")

    def _path_for(self, reads: Reads) -> Path:
        return self._path if reads.trie.depth.max() < self._longest_shared else self._plain

    def _cost(self, job: Job) -> int:
        reads = Reads(job)
        return self._path_for(reads).cost(reads.trie, reads.wanted)

    @torch.inference_mode()
    def _run(self, job: Job) -> Readings:
        reads = Reads(job)
        path = self._path_for(reads)
        while True:
            try:
                with self._trunk.tapping(job.layers):
                    states = path.hidden_states(reads.trie, reads.wanted, job.keep)
                    return reads.read(states, self._trunk.head, self._kernels, self._gram)
            except (RuntimeError, MemoryError) as error:
                if not hardware.is_out_of_memory(error):
                    raise
                if path.pass_tokens <= FEWEST_PASS_TOKENS:
                    raise EngineError(f"{self.info.model} ran out of memory") from None
            path.pass_tokens //= 2
            self.forget_prefixes()
            reads = Reads(job)  # without the sums of the failed try

    def cached_length(self, context: Ids) -> int:
        return self._path.cache.longest(context)[0] if isinstance(self._path, PackedPath) else 0

    def forget_prefixes(self) -> None:
        if isinstance(self._path, PackedPath):
            self._path.cache.clear()

    def close(self) -> None:
        for name in ("_path", "_plain", "_gram", "_trunk"):
            self.__dict__.pop(name, None)
        gc.collect()
        torch.cuda.empty_cache()
