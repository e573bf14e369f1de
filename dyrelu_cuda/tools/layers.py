"""What `Run` knows about the things that a model calls. Anything else could do anything."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._ops.activations import ACTIVATIONS
from .._runtime.internals import attribute
from .._runtime.patches import comes_from, runs_as_shipped, watch

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# For each dropout, the number of input dimensions at which it has no more to do than drop.
_DROPOUTS = {nn.Dropout: None, nn.Dropout1d: 3, nn.Dropout2d: 4, nn.Dropout3d: 5}
_DROPOUT = F.dropout

CONVOLUTIONS = {nn.Conv1d, nn.Conv2d, nn.Conv3d}
# These write to nothing, and read only their arguments and weights. Shortcuts are made of them.
_HARMLESS_MODULES = {
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
    *(nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d, nn.ConstantPad2d, nn.ReflectionPad2d),
    *(nn.Identity, nn.Linear, nn.Upsample, nn.PixelShuffle, nn.PixelUnshuffle),
}
_HARMLESS_FUNCTIONS = {
    *(F.conv1d, F.conv2d, F.conv3d, F.linear, F.pad, F.interpolate),
    *(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d, F.max_pool1d, F.max_pool2d, F.max_pool3d),
}
# Common layers with which `Run` has nothing to do unless a norm is pending.
ORDINARY = {*_HARMLESS_MODULES, *_DROPOUTS, nn.LayerNorm, nn.GELU, nn.ReLU, nn.AdaptiveAvgPool2d}
_COLLECTIONS = {list, tuple, range, type({}.values()), type({}.items())}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MODULE_ITERATORS = (nn.Sequential.__iter__, nn.ModuleList.__iter__)

# Each spelling of an activation as a function (F.relu, F.relu_, torch.relu), with its module.
ACTIVATION_FUNCTIONS: dict[Any, nn.Module] = {
    function: row.torch_module()
    for row in ACTIVATIONS
    if row.torch_module and row.torch_function
    for namespace in (F, torch)
    for suffix in ("", "_")
    if comes_from(
        function := getattr(namespace, row.torch_function.__name__ + suffix, None), ["torch"]
    )
}

FUNCTION_NAMES = {f.__name__ for f in (_DROPOUT, *_HARMLESS_FUNCTIONS, *ACTIVATION_FUNCTIONS)}

watch([*CONVOLUTIONS, *_DROPOUTS, *_HARMLESS_MODULES])


def has_usual_layout(x: Tensor) -> bool:
    """For any other, torch's output and a kernel's might be laid out differently."""
    if x.is_contiguous():
        return True
    layout = _CHANNELS_LAST.get(x.dim())
    return layout is not None and x.is_contiguous(memory_format=layout)


def input_obstacle(norm: nn.Module, x: Tensor) -> str | None:
    """Why our op, though it takes this input, would not do quite what torch's norm does."""
    if not has_usual_layout(x):
        return "its input is neither contiguous nor channels-last"
    state = attribute(norm, "weight")
    state = getattr(norm, "running_mean", None) if state is None else state
    if state is None or state.dtype == x.dtype:
        return None
    is_mixed_precision = state.dtype == torch.float32 and x.element_size() == 2
    return None if is_mixed_precision else "its input and its parameters have other dtypes"


def is_plain_collection(items: Any) -> bool:
    """Whether iterating over `items` runs none of the model's own code."""
    if isinstance(items, nn.Module):
        return getattr(type(items), "__iter__", None) in _MODULE_ITERATORS
    return type(items) in _COLLECTIONS


def is_identity(callee: Any, x: Any, args: Arguments, kwargs: Keywords) -> bool:
    """Whether the call would return a tensor shaped like `x` as it is."""
    if callee is _DROPOUT:
        return drops_nothing(*args, **kwargs)
    kind = type(callee)
    if args or kwargs or not (kind is nn.Identity or kind in _DROPOUTS):
        return False
    if kind is not nn.Identity and not (
        drops_nothing(callee.p, callee.training) and _DROPOUTS[kind] in (None, x.dim())
    ):
        return False
    return runs_as_shipped(callee)


def is_harmless(callee: Any) -> bool:
    """Whether the call can run ahead of a pending norm without either noticing."""
    if isinstance(callee, nn.Module):
        return type(callee) in _HARMLESS_MODULES and runs_as_shipped(callee)
    return _is_function(callee) and callee in _HARMLESS_FUNCTIONS


def activation_for(callee: Any, args: Arguments, kwargs: Keywords) -> nn.Module | None:
    """The module that does what this call of a function does to a pending value."""
    module = ACTIVATION_FUNCTIONS.get(callee) if _is_function(callee) else None
    if module is None or (not args and not kwargs):
        return module
    if isinstance(callee, BuiltinFunctionType):
        return None
    if not args and list(kwargs) == ["inplace"]:
        return module  # nobody else has a pending value, so overwriting it changes nothing
    return type(module)(*args, **kwargs)  # F.leaky_relu(x, 0.1) is nn.LeakyReLU(0.1)(x)


def drops_nothing(p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    return p == 0 or (0 < p <= 1 and not training)


def _is_function(callee: Any) -> bool:
    return isinstance(callee, (FunctionType, BuiltinFunctionType))
