"""The activations as functions. `dyrelu_cuda.reference` has each one in plain PyTorch.

Each first offers itself to `__torch_function__`, as torch's own functions do, so that `torch.fx`
records it as one node.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from . import _calls, reference
from ._router import run

__all__ = reference.__all__


def max_affine(
    x: Tensor, slopes: Tensor, intercepts: Tensor | None = None, attention: Tensor | None = None
) -> Tensor:
    """`attention[n, 0, s] * max_k(slopes[n, c, k] * x[n, c, s] + intercepts[n, c, k])`.

    `slopes` and `intercepts` have shape `(N or 1, C or 1, K)`, with K from 1 to 8, and `attention`
    has shape `(N, 1, *spatial)`. On a tie the lowest k takes the whole gradient.
    """
    arguments = (x, slopes, intercepts, attention)
    if has_torch_function_variadic(*arguments):
        return handle_torch_function(max_affine, arguments, *arguments)
    if torch.jit.is_tracing():  # the checks would read sizes that the trace has to keep open
        return reference.max_affine(*arguments)
    return run(x, _calls.max_affine(slopes, intercepts, attention))


def dyrelu(
    x: Tensor,
    fc1_weight: Tensor,
    fc1_bias: Tensor,
    fc2_weight: Tensor,
    fc2_bias: Tensor,
    attention_weight: Tensor | None = None,
    *,
    gate: str = "sigmoid",
    init_slopes: Sequence[float] = (1.0, 0.0),
    init_intercepts: Sequence[float] = (0.0, 0.0),
    lambda_a: float = 1.0,
    lambda_b: float = 0.5,
    temperature: float = reference.TEMPERATURE,
    divisor: float = reference.DIVISOR,
) -> Tensor:
    """A whole DY-ReLU layer, with K = `len(init_slopes)` pieces.

    It is variant A if `fc2_weight` has 2K rows, B if it has 2KC, and C with `attention_weight`.
    """
    weights: tuple[Tensor, ...] = (fc1_weight, fc1_bias, fc2_weight, fc2_bias)
    if attention_weight is not None:
        weights += (attention_weight,)
    options: dict[str, Any] = {
        "gate": gate,
        "init_slopes": init_slopes,
        "init_intercepts": init_intercepts,
        "lambda_a": lambda_a,
        "lambda_b": lambda_b,
        "temperature": temperature,
        "divisor": divisor,
    }
    if has_torch_function_variadic(x, *weights):
        return handle_torch_function(dyrelu, (x, *weights), x, *weights, **options)
    if torch.jit.is_tracing():
        return reference.dyrelu(x, *weights, **options)
    return run(x, _calls.dyrelu(weights, **options))


def swish(x: Tensor, beta: float | Tensor = 1.0) -> Tensor:
    """`x * sigmoid(beta * x)`. A tensor `beta` has shape `(1,)`, or `(C,)` for dimension 1."""
    if has_torch_function_variadic(x, beta):
        return handle_torch_function(swish, (x, beta), x, beta)
    return run(x, _calls.parametric("swish", beta))


def lisht(x: Tensor, beta: float | Tensor = 1.0) -> Tensor:
    """`x * tanh(beta * x)`. A tensor `beta` has shape `(1,)`, or `(C,)` for dimension 1."""
    if has_torch_function_variadic(x, beta):
        return handle_torch_function(lisht, (x, beta), x, beta)
    return run(x, _calls.parametric("lisht", beta))


def leaky_relu(x: Tensor, slope: float | Tensor) -> Tensor:
    """`x` where `x > 0`, else `slope * x`. A tensor `slope` has shape `(1,)` or `(C,)`."""
    if has_torch_function_variadic(x, slope):
        return handle_torch_function(leaky_relu, (x, slope), x, slope)
    return run(x, _calls.parametric("leaky_relu", slope))


def hardswish(x: Tensor) -> Tensor:
    """`x * relu6(x + 3) / 6`."""
    if has_torch_function_variadic(x):
        return handle_torch_function(hardswish, (x,), x)
    return run(x, _calls.pointwise("hardswish"))


def hardsigmoid(x: Tensor) -> Tensor:
    """`relu6(x + 3) / 6`."""
    if has_torch_function_variadic(x):
        return handle_torch_function(hardsigmoid, (x,), x)
    return run(x, _calls.pointwise("hardsigmoid"))


def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    if has_torch_function_variadic(x):
        return handle_torch_function(mish, (x,), x)
    return run(x, _calls.pointwise("mish"))
