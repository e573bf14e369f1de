"""One form for a call to any op, shared by the router and the native code.

A call is `(op, tensors, numbers)`. The functions here encode a user's arguments, and
`run_reference` decodes. The ops in csrc/ops/ read the same encoding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from . import _checks as check
from . import reference

Call = tuple[str, Sequence[Tensor], Sequence[float]]


class Norm(NamedTuple):
    """A BatchNorm to run before the activation."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    use_batch_statistics: bool
    momentum: float
    eps: float


def pointwise(op: str) -> Call:
    return op, (), ()


def parametric(op: str, value: float | Tensor) -> Call:
    """A pointwise op with one parameter: a number, or a tensor that may be per channel."""
    if type(value) is not float and isinstance(value, Tensor):
        return op, (value,), ()
    return op, (), (check.number(check.PARAMETER_NAMES[op], value),)


def max_affine(slopes: Tensor, intercepts: Tensor | None, attention: Tensor | None) -> Call:
    if intercepts is None:
        check.floating("slopes", slopes)
        intercepts = slopes.new_zeros(1, 1, *slopes.shape[-1:])
    lines = (slopes, intercepts)
    return "max_affine", lines if attention is None else (*lines, attention), ()


def dyrelu(
    weights: Sequence[Tensor],
    gate: str,
    init_slopes: Sequence[float],
    init_intercepts: Sequence[float],
    lambda_a: float,
    lambda_b: float,
    temperature: float = reference.TEMPERATURE,
    divisor: float = reference.DIVISOR,
) -> Call:
    check.gate(gate)
    k = len(init_slopes)
    check.pieces(k)
    if len(init_intercepts) != k:
        raise ValueError(f"init_intercepts must have k={k} values, got {len(init_intercepts)}")
    numbers = [
        1.0 if gate == "hard" else 0.0,
        check.number("lambda_a", lambda_a),
        check.number("lambda_b", lambda_b),
        check.positive("temperature", temperature),
        check.positive("divisor", divisor),
        *[check.number("init_slopes", value) for value in init_slopes],
        *[check.number("init_intercepts", value) for value in init_intercepts],
    ]
    return "dyrelu", weights, numbers


def run_reference(x: Tensor, call: Call) -> Tensor:
    op, tensors, numbers = call
    if op == "dyrelu":
        hard, lambda_a, lambda_b, temperature, divisor, *initial = numbers
        k = len(initial) // 2
        return reference.dyrelu(
            x,
            *tensors,
            gate="hard" if hard else "sigmoid",
            init_slopes=initial[:k],
            init_intercepts=initial[k:],
            lambda_a=lambda_a,
            lambda_b=lambda_b,
            temperature=temperature,
            divisor=divisor,
        )
    function = getattr(reference, op, None) or getattr(F, op)  # relu and relu6 are torch's own
    result: Tensor = function(x, *tensors, *numbers)
    return result
