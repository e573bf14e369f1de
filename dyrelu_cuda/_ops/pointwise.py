"""The activations of the table, whose parameters are numbers or tensors of shape (1,) or (C,)."""

from typing import Any

from torch import Tensor

from . import checks as check
from .activations import ACTIVATIONS, BY_NAME
from .norm import Norm
from .op import BackwardCall, Op, ReplayCall, Results, Tensors


class Pointwise(Op):
    def __init__(self, name: str, constants: tuple[float | None, ...]) -> None:
        """`constants` has one entry for each parameter: None for one that comes as a tensor."""
        self.name = name
        self.functor = BY_NAME[name].functor
        self.constants = constants

    def arguments(self) -> tuple[Any, ...]:
        return self.name, self.constants

    def check(self, x: Tensor, *tensors: Any) -> None:
        check.floating("x", x)
        for name, value in zip(BY_NAME[self.name].parameters, self._values(tensors), strict=True):
            if not isinstance(value, Tensor):
                continue
            check.beside(x, name, value)
            if value.dim() > 1:
                raise ValueError(f"{name} must have shape (1,) or (C,), got {tuple(value.shape)}")
            if value.dim() and value.shape[0] != 1:
                check.channels(x, value.shape[0])

    def reference(self, x: Tensor, *tensors: Any) -> Tensor:
        return BY_NAME[self.name].reference(x, *self._values(tensors))

    def forward(
        self, kernels: Any, x: Tensor, norm: Norm | None, residual: Tensor | None, tensors: Tensors
    ) -> Results:
        return kernels.pointwise_forward(x, norm, residual, self, tensors)

    def replay(self, kernels: Any, call: ReplayCall, tensors: Tensors) -> Tensor:
        return kernels.pointwise_replay(*call, self, tensors)

    def backward(self, kernels: Any, call: BackwardCall, tensors: Tensors) -> list[Tensor | None]:
        return kernels.pointwise_backward(*call, self, tensors)

    def _values(self, tensors: Tensors) -> list[float | Tensor]:
        given = iter(tensors)
        return [next(given) if constant is None else constant for constant in self.constants]


# The usual calls need no new op.
WITHOUT_CONSTANTS = {
    row.name: Pointwise(row.name, (None,) * len(row.parameters)) for row in ACTIVATIONS
}


def bind(name: str, *values: Any) -> tuple[Pointwise, Tensors]:
    """The op and its tensors, for these values of the named activation's parameters."""
    constants: list[float | None] = []
    tensors = []
    for parameter, value in zip(BY_NAME[name].parameters, values, strict=True):
        if type(value) is not float and isinstance(value, Tensor):
            constants.append(None)
            tensors.append(value)
        else:
            constants.append(check.number(parameter, value))
    return Pointwise(name, tuple(constants)), tuple(tensors)


def bind_one(name: str, value: float | Tensor) -> tuple[Pointwise, Tensors]:
    """The same for one parameter, in less time."""
    if type(value) is not float and isinstance(value, Tensor):
        return WITHOUT_CONSTANTS[name], (value,)
    row = BY_NAME[name]
    value = check.number(row.parameters[0], value)
    if value == 1 and row.at_one:
        return WITHOUT_CONSTANTS[row.at_one], ()
    return Pointwise(name, (value,)), ()
