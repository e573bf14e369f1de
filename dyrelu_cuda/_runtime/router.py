"""Chooses, for every op, between the kernels, a registered op and the reference."""

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.jit import is_tracing

from .._ops.checks import DTYPES
from .._ops.norm import Norm
from .._ops.op import Op, Tensors
from ..loader import kernels_for
from .autograd import apply_fused, synchronised_reference
from .internals import PLAIN_TYPES, is_observed


def run(x: Tensor, op: Op, tensors: Tensors) -> Tensor:
    y = try_kernel(x, op, tensors)
    return op.reference(x, *tensors) if y is None else y


def try_kernel(
    x: Tensor, op: Op, tensors: Tensors, norm: Norm | None = None, residual: Tensor | None = None
) -> Tensor | None:
    """`op(norm(x) + residual)`, or None, with nothing changed, where standard operators must run.

    A residual has x's shape and dtype. A norm that has ranks always gives a result: other ranks
    may be on the kernels, whose collectives are not those of torch's module.
    """
    if is_compiling():
        from . import compiled  # Not at the top: it imports Dynamo, which takes a second.

        _check(x, op, tensors, norm)
        if norm and norm.options.ranks:  # A graph has to see the collectives, to order its own.
            return synchronised_reference(x, op, tensors, norm, residual)[0]
        return compiled.try_kernel(x, op, tensors, norm, residual)

    plain = type(x) in PLAIN_TYPES and not is_observed()
    needs_grad = plain and x.requires_grad
    weight, bias = (norm.weight, norm.bias) if norm else (None, None)
    for tensor in (residual, weight, bias, *tensors) if norm else tensors:
        if type(tensor) in PLAIN_TYPES:
            needs_grad = needs_grad or tensor.requires_grad  # type: ignore[union-attr]
        elif tensor is not None:
            plain = False
    kernels = None
    if plain and (dtype := x.dtype) in DTYPES and x.numel():
        if x.is_cpu:
            kernels = kernels_for("cpu", dtype, op.functor)
        elif not x.is_meta:
            kernels = kernels_for("cuda" if x.is_cuda else x.device.type, dtype, op.functor)
    if kernels is None:
        _check(x, op, tensors, norm)
        if not (norm and norm.options.ranks):
            return None
        if not plain:
            return synchronised_reference(x, op, tensors, norm, residual)[0]
        return apply_fused(None, op, norm, x, residual, weight, bias, *tensors)

    try:
        if needs_grad and is_grad_enabled():
            return apply_fused(kernels, op, norm, x, residual, weight, bias, *tensors)
        return op.forward(kernels, x, norm, residual, tensors)[0]
    except (TypeError, ValueError) as error:
        refusal = error
    _check(x, op, tensors, norm)  # Its message is the better one, where it has one.
    raise refusal


def _check(x: Tensor, op: Op, tensors: Tensors, norm: Norm | None) -> None:
    if is_tracing():  # The checks would read sizes that the trace has to keep open.
        return
    if norm:
        norm.check(x)
    op.check(x, *tensors)
