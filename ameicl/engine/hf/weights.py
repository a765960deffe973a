"""Load a checkpoint's weights onto their devices, with its LoRA adapter merged in."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.quantizers import AutoHfQuantizer

from ameicl.engine import hardware
from ameicl.engine.checkpoint import ADAPTER_CONFIG, Checkpoint, loading
from ameicl.errors import EngineError, InputError, require


def load_model(checkpoint: Checkpoint, dtype: str, device: str, gpus: int = 1) -> Any:
    name = checkpoint.name
    if checkpoint.base or Path(name, ADAPTER_CONFIG).exists():
        require("peft", "lora")  # without it, transformers passes over an adapter in silence
    if checkpoint.base:
        model = load_model(checkpoint.base, dtype, device, gpus)
        with loading(name):
            return _with_adapter(model, checkpoint)
    with loading(name, checkpoint.options["revision"]):
        model, report = _auto_class(checkpoint.config).from_pretrained(
            name,
            dtype=hardware.DTYPES[dtype],
            output_loading_info=True,
            **(hardware.spread_over(gpus) if gpus > 1 else {}),
            **checkpoint.options,
        )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{name} lacks weights of a causal model: {missing[0]}")
        if "disk" in getattr(model, "hf_device_map", {}).values():
            raise EngineError(f"{name} does not fit in the free memory of {gpus} GPUs")
        return model if gpus > 1 else model.to(device)


def check_loadable(checkpoint: Checkpoint) -> None:
    """Raise what `load_model` would for an unknown class or a missing package, using no memory."""
    if checkpoint.base:
        require("peft", "lora")
        return check_loadable(checkpoint.base)
    with loading(checkpoint.name), torch.device("meta"):
        if quantization := getattr(checkpoint.config, "quantization_config", None):
            quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
        trusted = checkpoint.options["trust_remote_code"]
        _auto_class(checkpoint.config).from_config(checkpoint.config, trust_remote_code=trusted)


def _auto_class(config: Any) -> Any:
    """Some models that also read images, such as Mistral 3, have no class for text alone."""
    if (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _with_adapter(model: Any, adapter: Checkpoint) -> Any:
    from peft import PeftConfig, PeftModel

    revision = adapter.options["revision"]
    config = PeftConfig.from_pretrained(adapter.name, revision=revision)
    if config.is_prompt_learning or config.task_type not in (None, "CAUSAL_LM"):
        raise InputError(f"{adapter.name} is not a LoRA adapter for causal language modelling")
    config.inference_mode = True
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    adapted = PeftModel(model, config)
    report = adapted.load_adapter(adapter.name, "default", revision=revision)
    if unmatched := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(f"the adapter {adapter.name} does not fit its model, at {unmatched[0]}")
    if getattr(model, "hf_quantizer", None):  # merging would round the adapter away
        return model
    wrapped = (model.get_output_embeddings(), model.get_input_embeddings()) != (head, embedding)
    if wrapped and head.weight is embedding.weight:  # merging into one would change the other
        head.weight = nn.Parameter(head.weight.clone())
    return adapted.merge_and_unload()
