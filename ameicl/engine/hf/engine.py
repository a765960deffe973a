"""The Hugging Face engine: clean scores and robustness directions from one forward pass."""

import gc
import importlib.util
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ameicl.engine import hardware
from ameicl.engine.base import ModelInfo
from ameicl.engine.checkpoint import Checkpoint, context_window, loading
from ameicl.engine.encoding import Encoder
from ameicl.engine.hf import fuse
from ameicl.engine.hf.packed import PackedPath
from ameicl.engine.hf.probe import PROBE_TEXT, Probe, length_limit
from ameicl.engine.hf.reads import Reads
from ameicl.engine.hf.trunk import Trunk, upload
from ameicl.engine.hf.unpacked import UnpackedPath
from ameicl.engine.hf.weights import load_model
from ameicl.engine.job import Ids, Job, Readings, unpack
from ameicl.engine.tokens import TokenEngine
from ameicl.errors import EngineError, InputError
from ameicl.kernels import REFERENCE, avx512, avx512_kernels, triton_kernels

_CPU_PASS_TOKENS = 1024
_GPU_PASS_TOKENS = 16384
_FEWEST_PASS_TOKENS = 64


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
        on_cpu = trunk.device.type == "cpu"
        pass_tokens = pass_tokens or (_CPU_PASS_TOKENS if on_cpu else _GPU_PASS_TOKENS)
        self.batch_tokens = 16 * pass_tokens
        self._gram = lru_cache(4)(
            lambda labels: trunk.head.gram(upload(np.array(labels), trunk.head.weight.device))
        )
        self._plain = UnpackedPath(trunk, pass_tokens, reuse=False)
        with loading(self.info.model):
            self._path = self._choose_path(packed, fused, pass_tokens, cache_bytes)
        fast = self._path if isinstance(self._path, PackedPath) else None
        self._kernels = fast.kernels if fast else REFERENCE
        self._longest_shared = length_limit(trunk.config, fast.windows if fast else None)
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

    def _choose_path(
        self, packed: bool, fused: bool, pass_tokens: int, cache_bytes: int
    ) -> PackedPath | UnpackedPath:
        trunk, model = self._trunk, self._trunk.model
        probe = Probe(trunk, unpack(self.encoder.start(self.encoder.encode(PROBE_TEXT))))
        if not probe.head_matches():
            raise InputError(f"the output head of {self.info.model} is of an unsupported kind")
        if not probe.is_causal():
            raise InputError(f"{self.info.model} is not a causal language model")
        # Layers that accelerate moves between devices must stay the objects that it hooked.
        fusable = fused and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
        head = model.get_output_embeddings()
        if fusable:
            fuse.fuse(model, head)
        kernels = [REFERENCE] if packed else []
        if packed and trunk.device.type == "cuda" and importlib.util.find_spec("triton"):
            kernels.insert(0, triton_kernels())
        if packed and avx512.suits(trunk.head.weight):
            kernels.insert(0, avx512_kernels())
        candidates: list[PackedPath | UnpackedPath] = [
            *(PackedPath(trunk, each, pass_tokens, cache_bytes) for each in kernels),
            UnpackedPath(trunk, pass_tokens, reuse=True),
            self._plain,
        ]
        path = next((path for path in candidates if probe.passes(path)), None)
        if fusable and isinstance(path, PackedPath):
            fuse.skip_unscored_rows(model, head, lambda: probe.run(path), len(path.windows))
        if path is None or not probe.passes(path):
            raise _NoExactPath(f"no scoring path matches the forward pass of {self.info.model}")
        return path

    def _path_for(self, reads: Reads) -> PackedPath | UnpackedPath:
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
                states = path.hidden_states(reads.trie, reads.wanted, job.keep)
                return reads.read(states, self._trunk.head, self._kernels, self._gram)
            except (RuntimeError, MemoryError) as error:
                if not hardware.is_out_of_memory(error):
                    raise
                if path.pass_tokens <= _FEWEST_PASS_TOKENS:
                    raise EngineError(f"{self.info.model} ran out of memory") from None
            path.pass_tokens //= 2
            self.forget_prefixes()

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
