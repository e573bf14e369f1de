"""The `torch.autograd.Function` behind which every kernel runs in eager mode."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._ops.norm import Norm
from .._ops.op import Op, Results, Tensors
from .internals import direct_apply, is_observed, is_plain_gradient

# The kernels, the op, and the norm if there is one. Autograd takes time over each argument that is
# no tensor, so these go as one.
Settings = tuple[Any, Op, Norm | None]


class FusedActivation(torch.autograd.Function):
    """After x come the op's tensors and, with a norm, its weight and bias and the residual.

    A rank of a SyncBatchNorm comes here even without kernels, as for an empty batch. All ranks
    then have the same graph, and so the same collectives in a backward of any order.
    """

    @staticmethod
    def forward(ctx: Any, settings: Settings, x: Tensor, *inputs: Any) -> Tensor:
        kernels, op, norm = settings
        if norm is None:
            y, statistics, saved = op.forward(kernels, x, None, None, inputs)
        else:
            tensors, residual = inputs[:-3], inputs[-1]
            if kernels is None:
                y, statistics, saved = synchronised_reference(x, op, tensors, norm, residual)
            else:
                y, statistics, saved = op.forward(kernels, x, norm, residual, tensors)
                if residual is not None and kernels.gradient_from_output:
                    inputs = (*inputs[:-1], y)
        ctx.save_for_backward(statistics, saved, x, *inputs)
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
            return None, *_differentiate_reference(ctx, grad)
        statistics, saved, x, *inputs = ctx.saved_tensors
        tensors, residual = (inputs[:-3], inputs[-1]) if norm else (inputs, None)
        call = grad, x, norm, residual, statistics, saved, ctx.needs_input_grad[1:]
        return None, *op.backward(kernels, call, tensors)


def synchronised_reference(
    x: Tensor, op: Op, tensors: Tensors, norm: Norm, residual: Tensor | None
) -> Results:
    """The op in plain PyTorch, with the collectives that the kernels make."""
    assert norm.options.ranks is not None
    wide = reference.widen(x)
    statistics = norm.synchronise(wide, norm.options.ranks)
    u = norm.options.reference(wide, norm.weight, norm.bias, statistics)
    y = op.reference(u if residual is None else u + residual, *tensors)
    return y.to(x.dtype), statistics, None


def _differentiate_reference(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    kernels, op, norm = ctx.settings
    statistics, _, *inputs = ctx.saved_tensors
    needed = ctx.needs_input_grad[1:]
    create_graph = torch.is_grad_enabled()
    output = None
    if norm and inputs[-1] is not None and kernels and kernels.gradient_from_output:
        output, inputs[-1] = inputs[-1].detach(), torch.zeros_like(inputs[-1], requires_grad=True)
    with torch.enable_grad(), reference.without_autocast(grad):
        # Fresh views, or an input computed from another would have its gradient counted twice.
        views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        x, *tensors = views
        u = reference.widen(x)
        if norm:
            *tensors, weight, bias, residual = tensors
            u = norm.reference(u, weight, bias, statistics)
            u = u if residual is None else u + residual
        if output is not None:  # The residual was not kept. At the output, the slope is the same.
            u = output + (u - u.detach())
        y = op.reference(u, *tensors).to(x.dtype)
        wanted = [view for view, need in zip(views, needed, strict=True) if need]
        grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph))
    return [next(grads) if need else None for need in needed]


apply_fused = direct_apply(FusedActivation)
