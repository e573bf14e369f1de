"""Runs torchvision's and timm's squeeze-and-excitation modules as one op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.jit import is_tracing

from .._ops.squeeze_excite import SqueezeExcite
from .._runtime.internals import (
    attribute,
    children,
    is_observed,
    is_subclass,
    qualified_name,
    weight_and_bias,
)
from .._runtime.patches import is_patched, runs_as_shipped
from .._runtime.router import run


class _Names(NamedTuple):
    """What a class calls its children."""

    fc1: str
    activation: str
    fc2: str
    gate: str
    pool: str | None = None
    norm: str | None = None


# By name, since their packages are not our dependencies.
_CLASSES = {
    "torchvision.ops.misc.SqueezeExcitation": _Names(
        "fc1", "activation", "fc2", "scale_activation", pool="avgpool"
    ),
    "timm.layers.squeeze_excite.SEModule": _Names("fc1", "act", "fc2", "gate", norm="bn"),
    "timm.models._efficientnet_blocks.SqueezeExcite": _Names(
        "conv_reduce", "act1", "conv_expand", "gate"
    ),
}
_ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
}
_GATES = {
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
    "torch.nn.modules.activation.Hardsigmoid": "hard",
    "timm.layers.activations.Sigmoid": "sigmoid",
}
_OPS = {
    (activation, gate): SqueezeExcite(activation, gate)
    for activation in _ACTIVATIONS.values()
    for gate in _GATES.values()
}


def is_squeeze_excite(kind: type) -> bool:
    return qualified_name(kind) in _CLASSES


def obstacle(module: Any) -> str | None:
    """Why the kernels cannot stand in for this module's `forward` now, or None if they can."""
    names, parts = _CLASSES[qualified_name(type(module))], children(module)
    used = [parts.get(name) for name in names if name]
    if is_patched(type(module)):
        return "its class is patched"
    if not all(part is not None and runs_as_shipped(part) for part in used):
        return "one of its layers has hooks, is patched, or is no module"
    if not (_is_pointwise(parts[names.fc1]) and _is_pointwise(parts[names.fc2])):
        return "its layers are not plain 1×1 convolutions"
    if qualified_name(type(parts[names.activation])) not in _ACTIVATIONS:
        return "its hidden activation is not ReLU or SiLU"
    if qualified_name(type(parts[names.gate])) not in _GATES:
        return "its gate is not a sigmoid or a hard sigmoid"
    if names.norm and type(parts[names.norm]) is not nn.Identity:
        return "it has a norm"
    if module.add_maxpool if names.norm else names.pool and not _is_mean(parts[names.pool]):
        return "it does not pool by the mean"
    return None


def try_fused(module: Any, x: Tensor) -> Tensor | None:
    """`module(x)` for one without obstacles, or None if the module itself must run."""
    if not isinstance(x, Tensor) or is_tracing() or x.dim() != 4:
        return None
    if not is_compiling() and is_observed():  # It would see the reference, not the module's layers.
        return None
    names, parts = _CLASSES[qualified_name(type(module))], children(module)
    fc1, fc2 = parts[names.fc1], parts[names.fc2]
    weights = weight_and_bias(fc1) + weight_and_bias(fc2)
    if weights[0].dtype != x.dtype and not _autocast_keeps(x):
        return None
    activation = _ACTIVATIONS[qualified_name(type(parts[names.activation]))]
    return run(x, _OPS[activation, _GATES[qualified_name(type(parts[names.gate]))]], weights)


def _autocast_keeps(x: Tensor) -> bool:
    """Whether autocast computes the gate in x's own dtype, which the product then has too."""
    device = x.device.type
    return (
        not x.is_meta
        and torch.is_autocast_enabled(device)
        and torch.get_autocast_dtype(device) == x.dtype
    )


def _is_pointwise(conv: Any) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.kernel_size == (1, 1)
        and conv.padding == (0, 0)
        and conv.groups == 1
        and not is_subclass(attribute(conv, "weight"))
    )


def _is_mean(pool: Any) -> bool:
    return type(pool) is nn.AdaptiveAvgPool2d and pool.output_size in (1, (1, 1))
