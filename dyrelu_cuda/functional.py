"""The activations as functions. `dyrelu_cuda.reference` has each one in plain PyTorch.

Each first offers itself to `__torch_function__`, as torch's own functions do, so that `torch.fx`
records it as one node.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from . import _defaults as default
from . import reference
from ._ops import dyrelu as _dyrelu
from ._ops import max_affine as _max_affine
from ._ops import pointwise as _pointwise
from ._ops import squeeze_excite as _squeeze_excite
from ._runtime.router import run

__all__ = reference.__all__


def max_affine(
    x: Tensor,
    slopes: Tensor,
    intercepts: Tensor | None = None,
    attention: Tensor | None = None,
    *,
    base: str = default.BASE,
) -> Tensor:
    """`attention[n, 0, s] * max_k(slopes[n, c, k] * x[n, c, s] + intercepts[n, c, k])`.

    `slopes` and `intercepts` have shape `(N or 1, C or 1, K)`, with K from 1 to 8, and `attention`
    has shape `(N, 1, *spatial)`. On a tie the lowest k takes the whole gradient.

    Another `base`, f, needs K = 2, and puts `l2 + f(l1 - l2)` in the place of `max(l1, l2)`.
    """
    arguments = (x, slopes, intercepts, attention)
    if has_torch_function_variadic(*arguments):
        return handle_torch_function(max_affine, arguments, *arguments, base=base)
    return run(x, *_max_affine.bind(slopes, intercepts, attention, base=base))


def dyrelu(
    x: Tensor,
    fc1_weight: Tensor,
    fc1_bias: Tensor,
    fc2_weight: Tensor,
    fc2_bias: Tensor,
    attention_weight: Tensor | None = None,
    *,
    base: str = default.BASE,
    gate: str = default.GATE,
    init_slopes: Sequence[float] = default.INIT_SLOPES,
    init_intercepts: Sequence[float] = default.INIT_INTERCEPTS,
    lambda_a: float = default.LAMBDA_A,
    lambda_b: float = default.LAMBDA_B,
    temperature: float = default.TEMPERATURE,
    divisor: float = default.DIVISOR,
) -> Tensor:
    """A whole DY-ReLU layer, with K = `len(init_slopes)` pieces.

    It is variant A if `fc2_weight` has 2K rows, B if it has 2KC, and C with `attention_weight`.
    """
    op = _dyrelu.DyReLU(
        gate, init_slopes, init_intercepts, lambda_a, lambda_b, temperature, divisor, base
    )
    return _run_dyrelu(x, op, (fc1_weight, fc1_bias, fc2_weight, fc2_bias, attention_weight))


def _run_dyrelu(x: Tensor, op: _dyrelu.DyReLU, weights: tuple[Any, ...]) -> Tensor:
    """For the modules too, whose options are checked already."""
    if has_torch_function_variadic(x, *weights):
        return handle_torch_function(dyrelu, (x, *weights), x, *weights, **op.options())
    return run(x, op, weights)


def squeeze_excite(
    x: Tensor,
    fc1_weight: Tensor,
    fc1_bias: Tensor | None,
    fc2_weight: Tensor,
    fc2_bias: Tensor | None,
    *,
    activation: str = default.HIDDEN_ACTIVATION,
    gate: str = default.GATE,
) -> Tensor:
    """`x * gate(fc2(activation(fc1(mean of x over space))))`.

    `activation` is "relu" or "silu", and `gate` is "sigmoid" or "hard". The weights are matrices,
    or those of pointwise convolutions.
    """
    weights = (fc1_weight, fc1_bias, fc2_weight, fc2_bias)
    if has_torch_function_variadic(x, *weights):
        options: dict[str, Any] = {"activation": activation, "gate": gate}
        return handle_torch_function(squeeze_excite, (x, *weights), x, *weights, **options)
    return run(x, _squeeze_excite.SqueezeExcite(activation, gate), weights)


def swish(x: Tensor, beta: float | Tensor = default.BETA) -> Tensor:
    """`x * sigmoid(beta * x)`. A tensor `beta` has shape `(1,)`, or `(C,)` for dimension 1."""
    if has_torch_function_variadic(x, beta):
        return handle_torch_function(swish, (x, beta), x, beta)
    op, tensors = _pointwise.bind_one("swish", beta)
    return run(x, op, tensors)


def lisht(x: Tensor, beta: float | Tensor = default.BETA) -> Tensor:
    """`x * tanh(beta * x)`. A tensor `beta` has shape `(1,)`, or `(C,)` for dimension 1."""
    if has_torch_function_variadic(x, beta):
        return handle_torch_function(lisht, (x, beta), x, beta)
    op, tensors = _pointwise.bind_one("lisht", beta)
    return run(x, op, tensors)


def leaky_relu(x: Tensor, slope: float | Tensor) -> Tensor:
    """`x` where `x > 0`, else `slope * x`. A tensor `slope` has shape `(1,)` or `(C,)`."""
    if has_torch_function_variadic(x, slope):
        return handle_torch_function(leaky_relu, (x, slope), x, slope)
    op, tensors = _pointwise.bind_one("leaky_relu", slope)
    return run(x, op, tensors)


def hardswish(x: Tensor) -> Tensor:
    """`x * relu6(x + 3) / 6`."""
    if has_torch_function_variadic(x):
        return handle_torch_function(hardswish, (x,), x)
    return run(x, _pointwise.WITHOUT_CONSTANTS["hardswish"], ())


def hardsigmoid(x: Tensor) -> Tensor:
    """`relu6(x + 3) / 6`."""
    if has_torch_function_variadic(x):
        return handle_torch_function(hardsigmoid, (x,), x)
    return run(x, _pointwise.WITHOUT_CONSTANTS["hardsigmoid"], ())


def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    if has_torch_function_variadic(x):
        return handle_torch_function(mish, (x,), x)
    return run(x, _pointwise.WITHOUT_CONSTANTS["mish"], ())
