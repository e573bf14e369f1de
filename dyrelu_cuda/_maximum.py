"""The larger of two tensors, where a tie gives the whole gradient to the first and NaN spreads.

`torch.maximum` splits that gradient. No one formula is fast everywhere, so there are several.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._runtime.internals import is_exporting, is_exporting_onnx, is_transformed

Maximum = Callable[[Tensor, Tensor], Tensor]


def first_maximum(first: Tensor, second: Tensor) -> Tensor:
    if not _may_differentiate():
        return torch.maximum(first, second)
    if is_exporting() or is_transformed() or torch.jit.is_tracing():  # They take no Function.
        return torch.where((second <= first) | first.isnan(), first, second)
    return _FirstMaximum.apply(first, second)


def first_maximum_of_bounded(first: Tensor, second: Tensor) -> Tensor:
    """For two lines with small coefficients, whose difference is finite and loses few digits."""
    if is_exporting() and _may_differentiate():  # Runtimes lack `where`, or run it slowly.
        return first + torch.relu(second - first)
    return first_maximum(first, second)


def _may_differentiate() -> bool:
    if is_exporting_onnx():
        return False
    # torch.jit.trace wants the same graph with gradients and without.
    return torch.is_grad_enabled() or is_transformed() or torch.jit.is_tracing()


class _FirstMaximum(torch.autograd.Function):
    """Unlike `torch.where`, it makes no mask in forward, which is slow and which compilers keep."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.save_for_backward(first, second)
        return torch.maximum(first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        first, second = ctx.saved_tensors
        to_second = torch.where(second > first, grad, 0)
        return grad - to_second, to_second
