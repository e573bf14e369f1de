"""Chooses, for every op, between the kernels, a registered op and the reference."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.jit import is_tracing

from .._ops.checks import DTYPES
from .._ops.norm import Norm
from .._ops.op import Op, Tensors
from ..loader import kernels_for
from .autograd import apply_fused, synchronised_reference
from .internals import PLAIN_TYPES, innermost_hooks, is_observed
from .recompute import Recomputation


def run(
    x: Tensor, op: Op, tensors: Tensors, norm: Norm | None = None, residual: Tensor | None = None
) -> Any:
    """`op(norm(x) + residual)`, where a residual has x's shape and dtype.

    With a norm it gives None, and changes nothing, where the plain modules are to run instead. A
    norm that has ranks always gives a result: other ranks may be on the kernels, whose collectives
    are not those of torch's module.
    """
    if is_compiling():
        from . import compiled  # Not at the top: it imports Dynamo, which takes a second.

        _check(x, op, tensors, norm)
        # A graph has to see the collectives, to order its own.
        if norm and norm.options.ranks is not None:
            return synchronised_reference(x, op, tensors, norm, residual)[0]
        y = compiled.try_kernel(x, op, tensors, norm, residual)
        return op.reference(x, *tensors) if y is None and norm is None else y

    plain = type(x) in PLAIN_TYPES and not is_observed()
    needs_grad = plain and x.requires_grad
    inputs: Tensors = tensors if norm is None else (*tensors, norm.weight, norm.bias, residual)
    for tensor in inputs:
        if type(tensor) in PLAIN_TYPES:
            needs_grad = needs_grad or tensor.requires_grad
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
        if norm is None:
            return op.reference(x, *tensors)
        if norm.options.ranks is None:
            return None
        if not plain:
            return synchronised_reference(x, op, tensors, norm, residual)[0]
        return apply_fused((None, op, norm), x, *inputs)

    try:
        if needs_grad and is_grad_enabled():
            y = apply_fused((kernels, op, norm), x, *inputs)
            if (hooks := innermost_hooks(False)) and type(hooks[0]) is Recomputation:
                hooks[0].offer(y, (kernels, op, norm), tensors)
            return y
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
