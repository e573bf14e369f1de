"""The `torch.autograd.Function` behind which every kernel runs in eager mode."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._ops.norm import Norm
from .._ops.op import Op, Tensors
from .internals import direct_apply, is_observed, is_plain_gradient

_SETTINGS = 3  # The arguments that come before the differentiable ones.


class FusedActivation(torch.autograd.Function):
    """`weight` and `bias` are the norm's, and `tensors` the op's.

    A rank of a SyncBatchNorm comes here even without `kernels`, as for an empty batch. All ranks
    then have the same graph, and so the same collectives in a backward of any order.
    """

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Any,
        op: Op,
        norm: Norm | None,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        *tensors: Tensor | None,
    ) -> Tensor:
        saved = None
        if kernels is None:
            assert norm is not None
            y, statistics = synchronised_reference(x, op, tensors, norm, residual)
        else:
            y, statistics, saved = op.forward(kernels, x, norm, residual, tensors)
            if residual is not None and kernels.gradient_from_output:
                residual = y
        ctx.save_for_backward(statistics, saved, x, residual, weight, bias, *tensors)
        ctx.settings = kernels, op, norm and norm.options
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, op, norm = ctx.settings
        if (
            kernels is None
            or torch.is_grad_enabled()
            or is_observed()
            or not is_plain_gradient(grad)
        ):
            return None, None, None, *_differentiate_reference(ctx, grad)
        statistics, saved, x, residual, _, _, *tensors = ctx.saved_tensors
        call = grad, x, norm, residual, statistics, saved, ctx.needs_input_grad[_SETTINGS:]
        return None, None, None, *op.backward(kernels, call, tensors)


def synchronised_reference(
    x: Tensor, op: Op, tensors: Tensors, norm: Norm, residual: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The output and statistics in plain PyTorch, with the collectives that the kernels make."""
    assert norm.options.ranks is not None
    wide = reference.widen(x)
    statistics = norm.synchronise(wide, norm.options.ranks)
    u = norm.options.reference(wide, norm.weight, norm.bias, statistics)
    return op.reference(u if residual is None else u + residual, *tensors).to(x.dtype), statistics


def _differentiate_reference(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    kernels, op, norm = ctx.settings
    statistics, _, *inputs = ctx.saved_tensors
    needed = ctx.needs_input_grad[_SETTINGS:]
    create_graph = torch.is_grad_enabled()
    output = None
    if inputs[1] is not None and kernels and kernels.gradient_from_output:
        output, inputs[1] = inputs[1].detach(), torch.zeros_like(inputs[1], requires_grad=True)
    with torch.enable_grad(), reference.without_autocast(grad):
        # Fresh views, or an input computed from another would have its gradient counted twice.
        views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        x, residual, weight, bias, *tensors = views
        u = reference.widen(x)
        if norm:
            u = norm.reference(u, weight, bias, statistics)
        if residual is not None:
            u = u + residual
        if output is not None:  # The residual was not kept. At the output, the slope is the same.
            u = output + (u - u.detach())
        y = op.reference(u, *tensors).to(x.dtype)
        wanted = [view for view, need in zip(views, needed, strict=True) if need]
        grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph))
    return [next(grads) if need else None for need in needed]


apply_fused = direct_apply(FusedActivation)
