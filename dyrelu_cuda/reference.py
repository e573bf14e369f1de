"""Every function of `dyrelu_cuda.functional` in plain PyTorch.

These define the results: the kernels are tested against them, and they run wherever a kernel
cannot (export, `torch.func`, double backward, other devices). They check no arguments.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _defaults as default

__all__ = [
    "dyrelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "lisht",
    "max_affine",
    "mish",
    "squeeze_excite",
    "swish",
]

Function = Callable[[Tensor], Tensor]

# Every gate is exactly constant beyond this argument, in float64 too. Clamping to it changes no
# result, and keeps `0 * inf` out of values and gradients.
_SATURATED = 800.0


def widen(x: Tensor) -> Tensor:
    """`x` in the type that all arithmetic on it uses."""
    return x if x.dtype == torch.float64 else x.float()


def max_affine(
    x: Tensor,
    slopes: Tensor,
    intercepts: Tensor | None = None,
    attention: Tensor | None = None,
    *,
    base: str = default.BASE,
) -> Tensor:
    wide = widen(x)

    def piece(k: int) -> Tensor:
        over_space = (..., k) + (None,) * (x.dim() - 2)
        line = wide * slopes[over_space].to(wide.dtype)
        return line if intercepts is None else line + intercepts[over_space].to(wide.dtype)

    best = piece(0)
    for k in range(1, slopes.shape[2]):
        other = piece(k)
        if base == "relu":  # Not torch.maximum, which splits the gradient on a tie.
            best = torch.where((other <= best) | best.isnan(), best, other)
        else:
            best = other + _BASES[base](best - other)
    if attention is not None:
        best = best * attention.to(wide.dtype)
    return best.to(x.dtype)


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
    wide = widen(x)
    terms = dyrelu_terms(
        wide,
        partial(_linear, weight=fc1_weight, bias=fc1_bias),
        partial(_linear, weight=fc2_weight, bias=fc2_bias),
        None if attention_weight is None else partial(_linear, weight=attention_weight),
        gate=gate,
        init_slopes=init_slopes,
        init_intercepts=init_intercepts,
        lambda_a=lambda_a,
        lambda_b=lambda_b,
        temperature=temperature,
        divisor=divisor,
    )
    return max_affine(wide, *terms, base=base).to(x.dtype)


def dyrelu_terms(
    x: Tensor,
    fc1: Function,
    fc2: Function,
    score: Function | None,
    *,
    gate: str,
    init_slopes: Sequence[float],
    init_intercepts: Sequence[float],
    lambda_a: float,
    lambda_b: float,
    temperature: float,
    divisor: float,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The slopes, intercepts and attention that DY-ReLU hands to `max_affine`."""
    k = len(init_slopes)
    rows = _rows(x)
    with without_autocast(x):
        terms = fc2(F.relu(fc1(_pool(rows))))
        scores = None if score is None else score(rows.transpose(1, 2)).squeeze(2)
    # tanh(t / 2) is 2 sigmoid(t) - 1 without the cancellation.
    gated = F.hardtanh(terms / 3) if gate == "hard" else torch.tanh(terms / 2)
    slopes = [init + lambda_a * gated[:, j :: 2 * k] for j, init in enumerate(init_slopes)]
    intercepts = [
        init + lambda_b * gated[:, k + j :: 2 * k] for j, init in enumerate(init_intercepts)
    ]
    attention = None
    if scores is not None:
        if not _is_empty(x):
            scores = scores - scores.detach().amax(1, keepdim=True)
        shares = torch.softmax(scores / temperature, 1)
        attention = (shares * math.prod(x.shape[2:]) / divisor).clamp(max=1.0)
        attention = attention.reshape(x.shape[0], 1, *x.shape[2:])
    return torch.stack(slopes, 2), torch.stack(intercepts, 2), attention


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
    wide = widen(x)
    with without_autocast(x):
        hidden = _linear(_pool(_rows(wide)), fc1_weight, fc1_bias)
        hidden = swish(hidden) if activation == "silu" else F.relu(hidden)
        logits = _linear(hidden, fc2_weight, fc2_bias)
    gain = hardsigmoid(logits) if gate == "hard" else torch.sigmoid(logits)
    return (wide * gain[(...,) + (None,) * (x.dim() - 2)]).to(x.dtype)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def swish(x: Tensor, beta: float | Tensor = default.BETA) -> Tensor:
    if _is_plainly_positive(beta):
        low = widen(x).clamp(min=-_SATURATED / beta)
        return (low * torch.sigmoid((low * beta).clamp(max=_SATURATED))).to(x.dtype)
    return _self_gated(x, torch.sigmoid, beta)


def lisht(x: Tensor, beta: float | Tensor = default.BETA) -> Tensor:
    if _is_plainly_positive(beta):
        wide = widen(x)
        return (wide * torch.tanh((wide * beta).clamp(-_SATURATED, _SATURATED))).to(x.dtype)
    return _self_gated(x, torch.tanh, beta)


def mish(x: Tensor) -> Tensor:
    low = widen(x).clamp(min=-_SATURATED)
    return (low * torch.tanh(F.softplus(low.clamp(max=_SATURATED)))).to(x.dtype)


def hardswish(x: Tensor) -> Tensor:
    wide = widen(x)
    return (wide.clamp(min=-3.0) * hardsigmoid(wide)).to(x.dtype)


def hardsigmoid(x: Tensor) -> Tensor:
    # Not F.hardsigmoid, which has no second derivative.
    return ((F.hardtanh(widen(x), -3.0, 3.0) + 3) / 6).to(x.dtype)


def leaky_relu(x: Tensor, slope: float | Tensor) -> Tensor:
    wide = widen(x)
    if not isinstance(slope, Tensor):
        return F.leaky_relu(wide, slope).to(x.dtype)
    with without_autocast(x):  # Not torch.where, whose mask would be stored for backward.
        return F.prelu(wide, slope.to(wide.dtype).reshape(-1)).to(x.dtype)


_BASES: dict[str, Function] = {
    "relu6": F.relu6,
    "swish": swish,
    "hardswish": hardswish,
    "mish": mish,
}


def _rows(x: Tensor) -> Tensor:
    return x.flatten(2) if x.dim() > 2 else x.unsqueeze(2)


def _is_empty(x: Tensor) -> bool:
    return not torch.jit.is_tracing() and x.numel() == 0


def _pool(rows: Tensor) -> Tensor:
    # A mean of nothing is NaN, and would reach the weights' gradients.
    return rows.sum(2) if _is_empty(rows) else rows.mean(2)


def _linear(v: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    matrix = weight if weight.dim() == 2 else weight.flatten(1)
    return F.linear(v, matrix.to(v.dtype), None if bias is None else bias.to(v.dtype))


def _is_plainly_positive(beta: float | Tensor) -> bool:
    """The usual case, which needs fewer clamps and so compiles to the plain formula's speed."""
    return not isinstance(beta, Tensor) and beta > 1e-30


def _self_gated(x: Tensor, gate: Function, beta: float | Tensor) -> Tensor:
    """`x * gate(beta * x)` for a `beta` of any sign."""
    wide = widen(x)
    largest = torch.finfo(wide.dtype).max
    finite = wide.clamp(-largest, largest)
    opening = gate((finite * per_channel(beta, wide)).clamp(-_SATURATED, _SATURATED))
    return (torch.where(opening == 0, finite, wide) * opening).to(x.dtype)


def per_channel(value: float | Tensor, x: Tensor) -> float | Tensor:
    if not isinstance(value, Tensor):
        return value
    return value.to(x.dtype).reshape((-1,) + (1,) * (x.dim() - 2) if x.dim() else ())
