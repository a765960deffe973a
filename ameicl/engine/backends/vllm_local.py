"""vLLM in this process."""

import gc
import importlib.util
import os
from functools import cached_property
from typing import Any

import torch

from ameicl.engine.backends.next_token import Answers, NextTokenEngine, Request
from ameicl.engine.checkpoint import Checkpoint
from ameicl.engine.encoding import Encoder
from ameicl.engine.job import unpack
from ameicl.errors import EngineError, first_line, require

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
_CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# A GPU's memory is freed for the robustness pass by ending vLLM's own process. Forking it is
# unsafe once this one has touched CUDA.
_GPU_ENVIRONMENT = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


def environment() -> dict[str, str]:
    """Defaults that keep vLLM quiet and off the network."""
    return _ENVIRONMENT | (_GPU_ENVIRONMENT if torch.cuda.is_available() else _CPU_ENVIRONMENT)


def _import_vllm() -> Any:
    for name, value in environment().items():
        os.environ.setdefault(name, value)
    return require("vllm", "vllm")


def is_suitable(checkpoint: Checkpoint) -> bool:
    """Whether vLLM is installed, has a CUDA GPU, and implements this model."""
    if not torch.cuda.is_available() or importlib.util.find_spec("vllm") is None:
        return False
    supported = _import_vllm().ModelRegistry.get_supported_archs()
    return any(name in supported for name in checkpoint.config.architectures or ())


class VLLMEngine(NextTokenEngine):
    batch_tokens = 1 << 14

    def __init__(self, checkpoint: Checkpoint, dtype: str, gpus: int = 1, **options: Any) -> None:
        """`options` go to `vllm.LLM`."""
        self._vllm = _import_vllm()
        self.info = checkpoint.info(dtype)
        self.encoder = Encoder(checkpoint.tokenizer)
        on_gpu = torch.cuda.is_available()
        if on_gpu:
            self.batch_tokens = 1 << 18
        settings = {
            # The smallest block on each device: the default gives a short prefix no hits.
            "block_size": 16 if on_gpu else 32,
            "enable_prefix_caching": True,
            "hf_overrides": {"head_dtype": "float32"},
            "max_logprobs": -1,
            "max_model_len": -1 if on_gpu else self.info.context,  # -1: the longest that fits
            "enforce_eager": not on_gpu,  # compiling for a CPU takes longer than it saves
            "tensor_parallel_size": gpus,
            "generation_config": "vllm",
            **checkpoint.options,
            **options,
        }
        self._settings = settings
        config = self._llm.llm_engine.vllm_config
        self.block_size = config.cache_config.block_size or settings["block_size"]
        self.info = checkpoint.info(dtype, config.model_config.max_model_len)
        self.name = f"vllm {self._vllm.__version__} ({'cuda' if on_gpu else 'cpu'}, {dtype})"

    @cached_property
    def _llm(self) -> Any:
        try:
            return self._vllm.LLM(self.info.model, dtype=self.info.dtype, **self._settings)
        except (ValueError, RuntimeError) as error:
            raise EngineError(f"vLLM cannot run {self.info.model}: {first_line(error)}") from error

    def _ask(self, requests: list[Request]) -> Answers:
        params = {
            tokens: self._vllm.SamplingParams(
                max_tokens=1, temperature=0, detokenize=False, logprob_token_ids=list(tokens)
            )
            for tokens in {tokens for _, tokens in requests}
        }
        outputs = self._llm.generate(
            [{"prompt_token_ids": unpack(ids)} for ids, _ in requests],
            [params[tokens] for _, tokens in requests],
            use_tqdm=False,
        )
        firsts = (output.outputs[0].logprobs[0] for output in outputs)
        return Answers(
            [{token: entry.logprob for token, entry in first.items()} for first in firsts],
            sum(output.num_cached_tokens or 0 for output in outputs),
        )

    def release(self) -> None:
        if torch.cuda.is_available():  # main memory has room for both engines
            self.close()

    def close(self) -> None:
        if llm := self.__dict__.pop("_llm", None):
            llm.llm_engine.engine_core.shutdown()
            del llm
            gc.collect()
            torch.cuda.empty_cache()
