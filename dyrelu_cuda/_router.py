"""Chooses, for every op, between the reference, a registered op and the kernels."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from ._autograd import PLAIN_TYPES, apply_fused, is_observed
from ._call_checks import check_tensors
from ._calls import Call, Norm, run_reference
from .loader import kernels_for


def run(x: Tensor, call: Call) -> Tensor:
    y = try_kernel(x, call, None)
    return run_reference(x, call) if y is None else y


def try_kernel(x: Tensor, call: Call, norm: Norm | None) -> Tensor | None:
    """The kernels' result, or None, with nothing changed, where standard operators have to run."""
    if is_compiling():
        from . import _compiled  # Not at the top: it imports Dynamo, which takes a second.

        check_tensors(x, call)
        return _compiled.try_kernel(x, call, norm)

    op, tensors, numbers = call
    inputs: tuple[Any, ...] = (x, *tensors, norm.weight, norm.bias) if norm else (x, *tensors)
    plain, needs_grad = x is not None, False
    for tensor in inputs:
        if type(tensor) in PLAIN_TYPES:
            needs_grad = needs_grad or tensor.requires_grad
        elif tensor is not None:
            plain = False
    kernels = None
    if plain and not is_observed() and x.numel():
        kernels = (
            kernels_for("cpu") if x.is_cpu else None if x.is_meta else kernels_for(x.device.type)
        )
    if kernels is None:
        check_tensors(x, call)
        return None

    try:
        if needs_grad and is_grad_enabled():
            return apply_fused(kernels, call, norm, *inputs)
        return kernels.forward(op, x, tensors, numbers, norm)[0]
    except (TypeError, ValueError) as error:
        refusal = error
    check_tensors(x, call)  # Its message is the better one, where it has one.
    raise refusal
