"""The GPU benchmark. Models have real shapes and random weights, and token ids are made up."""

import gc
import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ameicl.bench.measure import flops_per_token, matmul_gflops, peak_memory_gb, timed
from ameicl.bench.speed.peers import check_agreement
from ameicl.bench.speed.plain import plain_loop
from ameicl.engine import hardware
from ameicl.engine.checkpoint import loading
from ameicl.engine.factory import EngineSpec
from ameicl.engine.hf.engine import HFEngine
from ameicl.engine.job import Job, Labels, Readings, pack
from ameicl.engine.tokens import with_tokenizer
from ameicl.errors import EngineError, InputError
from ameicl.kernels import REFERENCE, triton_kernels
from ameicl.kernels.head import HeadWeights, Perturbation


def _llama(
    kind: str, vocab: int, size: int, inner: int, layers: int, heads: int, kv_heads: int
) -> dict[str, Any]:
    return {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": size,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
    }


SHAPES = {
    "gpt2-large": {"model_type": "gpt2", "n_embd": 1280, "n_layer": 36, "n_head": 20},
    "qwen3-0.6b": _llama("qwen3", 151936, 1024, 3072, 28, 16, 8),
    "llama-3-8b": _llama("llama", 128256, 4096, 14336, 32, 32, 8),
    "tiny": _llama("llama", 3000, 64, 128, 2, 2, 1),
}
_LABELS = (11, 12)
_REPEATS = 3


def _tokenizer() -> Any:
    backend = Tokenizer(models.WordLevel({chr(code): code - 32 for code in range(32, 127)}, " "))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def _job(rng: np.random.Generator, vocab: int, prompts: int, queries: int) -> Job:
    """Like four-shot SST-2: prefixes of 80 tokens, queries of 17."""

    def ids(low: int, high: int) -> bytes:
        return pack(rng.integers(vocab, size=rng.integers(low, high)).tolist())

    asked = [ids(6, 29) for _ in range(queries)]
    contexts = [
        prefix + query for prefix in (ids(50, 111) for _ in range(prompts)) for query in asked
    ]
    return Job(contexts, [Labels.of_tokens(_LABELS)] * len(contexts))


def _reset_peak() -> float:
    gc.collect()
    if not torch.cuda.is_initialized():
        return peak_memory_gb()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated() / 1e9


def _engines(
    shape: str, device: str, dtype: str, limit: float, folder: str
) -> Iterator[dict[str, Any]]:
    # Small weights keep a deep random model from amplifying rounding errors.
    config = AutoConfig.for_model(**SHAPES[shape], initializer_range=0.01)
    with torch.device(device), loading(shape):
        model = AutoModelForCausalLM.from_config(config, dtype=hardware.DTYPES[dtype]).eval()
    flops, draw = flops_per_token(model), partial(_job, np.random.default_rng(0), config.vocab_size)
    check = draw(3, 24)
    expected = plain_loop(model, check)

    def measure(peer: str, run: Callable[[Job], Readings], prompts: int) -> dict[str, Any]:
        check_agreement([{"plain": expected, peer: run(check)}], dtype)
        run(draw(prompts, 100))
        _reset_peak()
        runs = [timed(partial(run, draw(prompts, 100))) for _ in range(_REPEATS)]
        rate = float(np.median([readings.computed_tokens / seconds for seconds, readings in runs]))
        return {
            "shape": shape,
            "peer": peer,
            "tokens_per_s": rate,
            "queries_per_s": 100 * prompts / np.median([seconds for seconds, _ in runs]),
            "share_of_limit": rate * flops / 1e9 / limit,
            "limit_gflops": limit,
            "peak_gb": None if peer == "vllm" else peak_memory_gb(),  # vLLM reserves its own
        }

    prompts = 2 if device == "cpu" else 40
    yield measure("plain", partial(plain_loop, model), 2)
    if with_vllm := device != "cpu" and importlib.util.find_spec("vllm"):
        model.save_pretrained(folder)
        _tokenizer().save_pretrained(folder)
    with HFEngine(model, _tokenizer()) as engine:
        del model
        if device != "cpu" and "Triton" not in engine.name:
            raise EngineError(f"the probe ruled out the Triton kernels for {shape}: {engine.name}")
        yield measure("ameicl", engine.run, prompts)
        yield measure(
            "ameicl with robustness",
            lambda job: engine.run(replace(job, gold=[0] * len(job))),
            prompts,
        )
    if with_vllm:
        with EngineSpec(
            folder, "vllm", dtype, options={"gpu_memory_utilization": 0.6}
        ).load() as vllm:
            yield measure("vllm", with_tokenizer(vllm, "this benchmark").run, prompts)


def _heads(shape: str, device: str, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    config = AutoConfig.for_model(**SHAPES[shape])
    rows = 64 if device == "cpu" else 4096
    weight = torch.randn(config.vocab_size, config.hidden_size, device=device, dtype=dtype) * 0.04
    hidden = torch.randn(rows, config.hidden_size, device=device, dtype=dtype)
    head, labels = HeadWeights(weight), torch.tensor(_LABELS, device=device)
    perturb = Perturbation(
        labels, head.gram(labels), torch.zeros(rows, dtype=torch.long, device=device)
    )
    kernels = REFERENCE if device == "cpu" else triton_kernels()

    def autograd() -> Tensor:
        leaf = hidden.clone().requires_grad_()
        F.cross_entropy(
            F.linear(leaf, weight).float(), labels[perturb.gold], reduction="sum"
        ).backward()
        assert leaf.grad is not None
        return leaf.grad.float() @ weight[labels].float().T

    def unfused() -> Tensor:
        logits = F.linear(hidden, weight).float()
        shares = (logits - logits.logsumexp(dim=-1, keepdim=True)).exp()
        return shares @ perturb.gram - perturb.gram[labels[perturb.gold]]

    expected = autograd()
    peers: dict[str, Callable[[], Any]] = {
        "fused head": lambda: kernels.head(hidden, head, perturb).direction,
        "unfused closed form": unfused,
        "autograd": autograd,
    }
    for peer, run in peers.items():
        if (run() - expected).norm() > 0.02 * expected.norm():
            raise EngineError(f"the {peer} disagrees with autograd on the {shape} shape")
        before = _reset_peak()
        seconds = np.median([timed(run)[0] for _ in range(5 * _REPEATS)])
        yield {
            "shape": shape,
            "peer": peer,
            "rows": rows,
            "head_ms": 1000 * seconds,
            "extra_gb": peak_memory_gb() - before,
        }


def gpu_bench(shapes: Sequence[str] | None, device: str) -> list[dict[str, Any]]:
    shapes = shapes or [shape for shape in SHAPES if shape != "tiny"]
    if unknown := set(shapes) - set(SHAPES):
        raise InputError(f"unknown shape {unknown.pop()!r}; choose from {', '.join(SHAPES)}")
    if device != "cpu" and not torch.cuda.is_available():
        raise InputError("no CUDA GPU is visible")
    dtype = hardware.resolve_dtype("auto", device)
    limit = matmul_gflops(hardware.DTYPES[dtype], device)
    records = []
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            records += [
                *_engines(shape, device, dtype, limit, folder),
                *_heads(shape, device, hardware.DTYPES[dtype]),
            ]
    return records
