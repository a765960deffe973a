"""Tiny models, the plain forward pass that every fast path is held to, and small helpers."""

import csv
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from ameicl.engine.hf.packed import _layout
from ameicl.engine.hf.trie import Trie
from ameicl.engine.job import pack

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "ameicl" / "example"
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public task files")
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
COMMAND = [sys.executable, "-m", "ameicl"]

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 48,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
_GEMMA3 = _LLAMA | {
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 8,
}
_MULTI_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
_VISION = _SMALL | {"intermediate_size": 16, "image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_LLAMA4 = _LLAMA | {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0]}
_QWEN3_5 = _LLAMA | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ARCHITECTURES = {
    "gpt2": _SMALL,
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "window_size": 12,
        "attention_types": [[["global", "local"], 1]],
    },
    "gptj": _SMALL | {"rotary_dim": 4},
    "opt": _SMALL
    | {"ffn_dim": 48, "word_embed_proj_dim": 24, "do_layer_norm_before": False, "init_std": 0.2},
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 12},
    "gemma2": _LLAMA
    | {
        "sliding_window": 12,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 8,
    },
    "granite": _LLAMA | {"logits_scaling": 4.0},
    "cohere": _LLAMA | {"logit_scale": 0.25},
    "mixtral": _LLAMA | {"num_local_experts": 3},
    "phi3": _SMALL
    | {
        "intermediate_size": 48,
        "max_position_embeddings": 512,
        "original_max_position_embeddings": 48,
        "rope_parameters": _LONG_ROPE,
    },
    "bloom": _SMALL,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "gemma3_text": _GEMMA3,
    "gemma3": {"text_config": _GEMMA3, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": _LLAMA | {"model_type": "ministral3"}, "vision_config": _VISION},
    "qwen3_vl": {
        "text_config": _LLAMA | {"rope_parameters": _MULTI_ROPE},
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": _QWEN_VISION},
    "gpt_oss": _LLAMA | {"sliding_window": 12, "num_local_experts": 3, "num_experts_per_tok": 2},
    "llama4_text": _LLAMA4,
    "llama4": {
        "text_config": _LLAMA4,
        "vision_config": _VISION
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16),
    },
    "falcon_h1": _LLAMA
    | {
        "lm_head_multiplier": 0.25,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
    },
}


def example_rows(split="train"):
    with (EXAMPLE / f"{split}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def few_shot(prompts=3, queries=5, shots=3):
    rows = example_rows()
    lines = [f"Ticket: {row['text']}\nTeam: {row['label']}\n" for row in rows]
    prefixes = ["".join(lines[start : start + shots]) for start in range(prompts)]
    return prefixes, [f"Ticket: {row['text']}\nTeam:" for row in rows[-queries:]]


@cache
def tiny_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        [f"Text: {r['text']}\nLabel: {r['label']}\n\n" for r in example_rows()], trainer
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def tiny_model(kind, **changes):
    """The same random weights every time, with norms and biases moved off their trivial start."""
    tokens = {"vocab_size": 700, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    settings = deepcopy(ARCHITECTURES[kind])
    text = settings.get("text_config", settings)
    text |= {"initializer_range": 0.2} | text | tokens | changes
    config = AutoConfig.for_model(kind, **settings)
    auto = AutoModelForCausalLM if text is settings else AutoModelForImageTextToText
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        # Only the eager attention applies Gemma 2's soft cap.
        options = {"attn_implementation": "eager"} if kind == "gemma2" else {}
        model = auto.from_config(config, **options).eval()
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def plain_scores(model, tokenizer, prefixes, queries, labels):
    """One forward pass for each text, tokenised as one string."""
    scores = np.zeros((len(prefixes), len(queries), len(labels)))
    for p, q in np.ndindex(scores.shape[:2]):
        context, *wholes = (
            tokenizer(prefixes[p] + queries[q] + label, split_special_tokens=True)["input_ids"]
            for label in ["", *labels]
        )
        start = len(os.path.commonprefix([context, *wholes]))
        for label, whole in enumerate(wholes):
            logits = model(torch.tensor([whole], device=model.device)).logits[0]
            logprobs = logits.float().log_softmax(-1)
            scores[p, q, label] = sum(
                logprobs[at - 1, whole[at]].item() for at in range(start, len(whole))
            )
    return scores


def tree_case(noise, heads, kv_heads, dim, window, softcap, past):
    """Arguments of a tree attention kernel, and its float32 result worked out row by row."""
    rng = np.random.default_rng(0)
    trie = Trie(
        [pack([1] * rng.integers(60, 90) + rng.integers(2, 4, 14).tolist()) for _ in range(9)]
    )
    rows = np.arange(len(trie))[past:]
    nodes = np.concatenate([trie.path(rows[0])[:-1], rows])
    slot = np.zeros(len(trie), int)
    slot[nodes] = np.arange(len(nodes))
    query = noise(heads, len(rows), dim).transpose(0, 1)
    key, value = noise(2, len(nodes), kv_heads, dim)
    expected = []
    for row, node in enumerate(rows):
        seen = slot[trie.path(node)[-(window or 0) :]]
        k, v = (x[seen].float().repeat_interleave(heads // kv_heads, 1) for x in (key, value))
        scores = torch.einsum("hd,khd->hk", query[row].float(), k) * 0.2
        scores = scores if softcap is None else (scores / softcap).tanh() * softcap
        expected.append(torch.einsum("hk,khd->hd", scores.softmax(-1), v))
    layout = _layout(trie, nodes, rows, slot, query.device)
    return (query, key, value, layout, 0.2, window, softcap), torch.stack(expected)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


@contextmanager
def serving(log, *arguments, **environment):
    """A real `ameicl serve` on a free loopback port: yields its URL and process."""
    with log.open("w") as file:
        command = [*COMMAND, "serve", "--port", "0", *arguments]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | environment)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving on (\S+)\n", log.read_text())

    try:
        yield wait_for(address)[1], process
    finally:
        process.kill()
        process.wait()
