"""A model spread over two devices, of which the second is simulated so that scores stay real."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import send_to_device
from support import few_shot, threads, tiny_model, tiny_tokenizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ameicl.engine.hf.engine import HFEngine

FIRST, SECOND = torch.device("cpu"), torch.device("meta")


def device_of(tensor):
    return SECOND if getattr(tensor, "on_second", False) else FIRST


class TwoDevices(TorchFunctionMode):
    """Marked tensors say that they lie on `SECOND`, and refuse to meet the others."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__:
            return device_of(args[0])
        given = tree_leaves((args, kwargs))
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        named = [each for each in given if isinstance(each, torch.device)]
        args, kwargs = tree_map(
            lambda x: FIRST if isinstance(x, torch.device) else x, (args, kwargs or {})
        )
        result = function(*args, **kwargs)
        if function in (torch.Tensor.to, torch.Tensor.cpu):
            target = named[0] if named else device_of(tensors[-1])
            target = FIRST if function is torch.Tensor.cpu else target
            result = result.clone() if target != device_of(args[0]) else result
        else:
            devices = {device_of(each) for each in tensors if each.ndim}
            if len(devices) > 1 or (function is torch.Tensor.numpy and SECOND in devices):
                raise RuntimeError(f"{function.__name__} got a tensor on the wrong device")
            target = next(iter([*named, *devices]), FIRST)
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and target == SECOND:
                each.on_second = True
        return result


class Placed(ModelHook):
    """What `device_map` does to a module: its inputs follow its weights."""

    def __init__(self, device):
        self.device = device

    def pre_forward(self, module, *args, **kwargs):
        return send_to_device((args, kwargs), self.device)


def spread(model, tied):
    places = {"model.layers.1": SECOND, "model.norm": SECOND, "lm_head": FIRST if tied else SECOND}
    for name, device in places.items():
        add_hook_to_module(module := model.get_submodule(name), Placed(device))
        for parameter in module.parameters():
            parameter.on_second = device == SECOND
    model.register_forward_hook(lambda _, __, output: send_to_device(output, FIRST))
    model.hf_device_map = {"model.embed_tokens": FIRST} | places
    return model


@pytest.mark.parametrize("tied", [True, False])
def test_two_devices_give_the_readings_of_one(tied):
    one = HFEngine(tiny_model("llama", tie_word_embeddings=tied), tiny_tokenizer())
    (job,) = one.jobs(*few_shot(), [" billing", " shipping problem"], [0, 1, 0, 1, 0])
    job = replace(job, top=True, hidden=True, layers=(1,), keep=[job.contexts[0][:200]])
    expected = one.run(job).arrays
    model = spread(tiny_model("llama", tie_word_embeddings=tied), tied)
    with threads(1), TwoDevices():  # the simulation holds for one thread
        with pytest.raises(RuntimeError, match="wrong device"):
            model.model.norm.weight + model.model.embed_tokens.weight
        two = HFEngine(model, tiny_tokenizer(), pass_tokens=128)
        assert "(packed" in two.name
        for got in (two.run(job), two.run(job)):
            for name, array in expected.items():
                np.testing.assert_allclose(got.arrays[name], array, atol=1e-3)
