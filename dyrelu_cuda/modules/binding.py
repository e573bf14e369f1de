"""Each activation module that has kernels, ours and torch's, and how to read its op from it."""

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from .._ops import max_affine, pointwise
from .._ops.activations import ACTIVATIONS, Activation
from .._ops.op import Op, Tensors
from .._runtime.internals import attribute
from . import loss_driven, swish
from .dyrelu import DyReLUA, DyReLUB, DyReLUC
from .max_affine import MaxAffine

# Takes the module, and the arguments that its call has after x.
Binder = Callable[..., tuple[Op, Tensors]]


def module_of(row: Activation) -> type[nn.Module] | None:
    """Our module for a row of the table."""
    return (vars(swish) | vars(loss_driven))[row.module] if row.module else None


def binder(name: str, attributes: tuple[str, ...]) -> Binder:
    """For a module that holds the named activation's parameters in these attributes."""

    def bind_none(_: nn.Module) -> tuple[Op, Tensors]:
        return pointwise.WITHOUT_CONSTANTS[name], ()

    def bind_one(module: nn.Module) -> tuple[Op, Tensors]:
        return pointwise.bind_one(name, attribute(module, attributes[0]))

    def bind(module: nn.Module) -> tuple[Op, Tensors]:
        if not is_compiling() and set(map(type, values := read(module))) == {float}:
            return _bind_floats(name, *values)
        return pointwise.bind(name, *[attribute(module, each) for each in attributes])

    if len(attributes) < 2:
        return bind_one if attributes else bind_none
    read = attrgetter(*attributes)
    return bind


_bind_floats = lru_cache(pointwise.bind)  # A new op for each call would cost as much as the rest.


def _bind_max_affine(_: MaxAffine, *arguments: Any) -> tuple[Op, Tensors]:
    return max_affine.bind(*arguments)


BINDERS: dict[type, Binder] = {
    **{kind: kind._bind for kind in (DyReLUA, DyReLUB, DyReLUC)},
    MaxAffine: _bind_max_affine,
    **{
        kind: binder(row.name, attributes)
        for row in ACTIVATIONS
        for kind, attributes in [
            (module_of(row), row.parameters),
            (row.torch_module, row.torch_parameters),
        ]
        if kind
    },
}
