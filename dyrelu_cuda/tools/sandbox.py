"""Run a model on an example, and leave no trace of the run."""

import contextlib
import copy
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.internals import tree_leaves, tree_map_only


@contextlib.contextmanager
def sandbox(model: nn.Module, example_input: Any) -> Iterator[None]:
    """Give the modules copies of their attributes, and afterwards put the originals back.

    That covers weights, buffers, children, training flags and the caches that a `forward` fills.
    The random state of torch and Python is restored too.
    """
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise ValueError("the model has lazy modules without weights; run it once first")
    devices = {tensor.device for tensor in [*tensors_in(example_input), *model.parameters()]}
    copies: dict[int, Any] = {}
    with contextlib.ExitStack() as undo, torch.inference_mode(False):
        undo.callback(random.setstate, random.getstate())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for module in list(model.modules()):
            # A scripted module keeps its state in C++, where only these two reach it.
            undo.callback(setattr, module, "training", module.training)
            if isinstance(module, torch.jit.ScriptModule):
                for name, buffer in module.named_buffers(recurse=False):
                    undo.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())
            else:
                state = vars(module)
                undo.callback(state.update, dict(state))
                undo.callback(state.clear)
                state.update({name: _copy(value, copies) for name, value in state.items()})
        yield


def run_example(model: nn.Module, example_input: Any) -> Any:
    """Call the model on a copy of the example. A tuple is unpacked."""
    arguments = example_input if isinstance(example_input, tuple) else (example_input,)
    return model(*tree_map_only(Tensor, Tensor.clone, arguments))


def tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Copy tensors and the containers around them, keeping what was shared shared."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) in (Tensor, nn.Parameter):
        twin = value.detach().clone()
        twin = nn.Parameter(twin, False) if type(value) is nn.Parameter else twin
        vars(twin).update(vars(value))
        copies[id(value)] = twin.requires_grad_(value.requires_grad)
    elif type(value) in (dict, OrderedDict, defaultdict, list, deque, set):
        twin = copies[id(value)] = copy.copy(value)
        if not isinstance(value, set):
            for key in value if isinstance(value, dict) else range(len(value)):
                twin[key] = _copy(value[key], copies)
    return copies.get(id(value), value)
