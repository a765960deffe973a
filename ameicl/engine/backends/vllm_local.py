"""vLLM on this machine, in a child process.

Ending the child frees the GPU whole. It is a fresh interpreter, not one of `multiprocessing`,
which would run the user's script again or fork a process that has touched CUDA.
"""

import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any

from ameicl.engine import hardware
from ameicl.engine.backends.next_token import Answers, NextTokenEngine, Request
from ameicl.engine.checkpoint import Checkpoint
from ameicl.engine.encoding import Encoder
from ameicl.engine.factory import EngineSpec
from ameicl.errors import EngineError, InputError

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the child is the engine's process already
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # for its workers on several GPUs
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# vLLM refuses float16 for these.
_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "shieldgemma2", "glm4")
_EXIT_SECONDS = 10


class Unsupported(InputError):
    """vLLM cannot run what was asked for, though transformers may."""


def environment() -> dict[str, str]:
    """This process's variables, over defaults that keep vLLM quiet and off the network."""
    return _ENVIRONMENT | dict(os.environ)


def load(spec: EngineSpec) -> "VLLMEngine":
    if importlib.util.find_spec("vllm") is None:
        raise InputError("vllm is not installed; install ameicl with the [vllm] extra")
    on_gpu = hardware.resolve_device(None) == "cuda"
    device = "cuda" if on_gpu else "cpu"
    if spec.device not in (None, device, f"{device}:0"):
        raise Unsupported(
            f"vLLM runs on {device} here, not {spec.device}; CUDA_VISIBLE_DEVICES chooses a GPU"
        )
    if spec.checkpoint.base:
        raise Unsupported(f"{spec.model} is an adapter; choose the engine hf, or a vLLM server")
    dtype = hardware.resolve_dtype(spec.dtype, device)
    if dtype == "float16" and spec.checkpoint.config.model_type in _OVERFLOW_IN_FLOAT16:
        if spec.dtype != "auto":
            raise Unsupported(f"vLLM does not run {spec.model} in float16; choose float32")
        dtype = "float32"
    settings = _settings(spec.checkpoint, on_gpu) | {"tensor_parallel_size": spec.gpus}
    # Asked for by name, vLLM may also run a model through its transformers backend.
    native = spec.engine == "auto"
    return VLLMEngine(spec.checkpoint, dtype, device, settings | spec.options, native)


def _settings(checkpoint: Checkpoint, on_gpu: bool) -> dict[str, Any]:
    settings = {
        "enable_prefix_caching": True,
        "hf_overrides": {"head_dtype": "float32"},
        "max_model_len": -1 if on_gpu else checkpoint.info("").context,  # -1: the longest that fits
        "enforce_eager": not on_gpu,  # compiling for a CPU takes longer than it saves
        "generation_config": "vllm",
        "use_tqdm_on_load": False,
        **checkpoint.options,
    }
    # The default block gives a short prefix no hits, but latent attention has sizes of its own.
    text = checkpoint.config.get_text_config()
    if not any(getattr(text, name, None) for name in ("kv_lora_rank", "q_lora_rank")):
        settings["block_size"] = 16 if on_gpu else 32
    return settings


class VLLMEngine(NextTokenEngine):
    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str,
        device: str,
        settings: dict[str, Any],
        native: bool = False,
    ) -> None:
        """`settings` go to `vllm.LLM`. With `native`, vLLM must implement the model itself."""
        self.encoder = Encoder(checkpoint.tokenizer)
        self.batch_tokens = 1 << 18 if device == "cuda" else 1 << 14
        self._settings = {"model": checkpoint.name, "dtype": dtype, **settings}
        self._child = _Child(checkpoint.name)
        if native and not self._child.call("implements", checkpoint.config.architectures or []):
            self.release()
            raise Unsupported(f"vLLM does not implement {checkpoint.name}")
        version, self.block_size, context = self._child.call("load", self._settings)
        self.info = checkpoint.info(dtype, context)
        self.name = f"vllm {version} ({device}, {dtype})"

    def _ask(self, requests: list[Request]) -> Answers:
        if not self._child.stop.alive:
            self._child = _Child(self.info.model)
            self._child.call("load", self._settings)
        answers: Answers = self._child.call("ask", requests)
        return answers

    def release(self) -> None:
        self._child.stop()


class _Child:
    """A `vllm_worker` process, which ends with this object or the program."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "ameicl.engine.backends.vllm_worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment() | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is ours to handle, and its workers end with it
        )
        self.stop = weakref.finalize(self, _end, self._process)

    def call(self, method: str, argument: Any) -> Any:
        try:
            pickle.dump((method, argument), self._process.stdin)
            self._process.stdin.flush()
            result, problem = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.stop()
            problem = f"its process ended with status {self._process.returncode}"
        except BaseException:  # or the next call would read this one's reply
            self._process.terminate()
            self.stop()
            raise
        if problem:
            self.stop()
            raise EngineError(f"vLLM cannot run {self._model}: {problem}")
        return result


def _end(process: Any) -> None:
    with suppress(BrokenPipeError):
        process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    process.stdout.close()
