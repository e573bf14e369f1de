"""Every function of `dyrelu_cuda.functional` in plain PyTorch.

These define the results: the kernels are tested against them, and they run wherever a kernel
cannot (export, `torch.func`, double backward, other devices). They check no arguments.

An export gets torch's own Swish, h-Swish, h-sigmoid and Mish, since runtimes have fused kernels for
those patterns. They lack our guards for infinite input.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _defaults as default
from ._maximum import Maximum, first_maximum, first_maximum_of_bounded
from ._runtime.internals import is_deploying, is_plain_eager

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


class Lines(NamedTuple):
    """One tensor for each piece, shaped to broadcast over x. There may be no intercepts."""

    slopes: list[Tensor]
    intercepts: list[Tensor]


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
    lines = Lines(*([] if t is None else _columns(t, t.shape, wide) for t in (slopes, intercepts)))
    return _apply(wide, lines, attention, base, first_maximum).to(x.dtype)


def _apply(
    x: Tensor, lines: Lines, attention: Tensor | None, base: str, maximum: Maximum
) -> Tensor:
    first, *others = (_line(x, *terms) for terms in zip_longest(*lines))
    if base == "relu":
        y = reduce(maximum, others, first)
    else:
        y = others[0] + _BASES[base](first - others[0])
    return y if attention is None else y * attention.to(x.dtype)


def _line(x: Tensor, slope: Tensor, intercept: Tensor | None) -> Tensor:
    if intercept is None:
        return x * slope
    if not is_plain_eager():
        return x * slope + intercept
    if x.is_cpu and x.is_contiguous():  # There addcmul uses no vectors.
        return (x * slope).add_(intercept)
    return torch.addcmul(intercept, x, slope)


def _columns(table: Tensor, shape: Sequence[int], x: Tensor) -> list[Tensor]:
    """Each `[:, :, k]` of the table in this shape, to broadcast over x, without a gather."""
    table = table.to(x.dtype).reshape(*shape, *[1] * (x.dim() - 3))
    # Strided columns would keep a channels-last loop from using vectors.
    return [(c if x.dim() > 2 else c.squeeze(2)).contiguous() for c in table.split(1, 2)]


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
    lines, attention = dyrelu_terms(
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
    return _apply(wide, lines, attention, base, first_maximum_of_bounded).to(x.dtype)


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
) -> tuple[Lines, Tensor | None]:
    """The lines and the attention that the hyper-function chooses for x."""
    k = len(init_slopes)
    with without_autocast(x):
        terms = fc2(F.relu(fc1(_pool(x))))
        scores = None if score is None else score(_rows(x).transpose(1, 2)).squeeze(2)
    starts, scales = (*init_slopes, *init_intercepts), (lambda_a,) * k + (lambda_b,) * k
    groups = terms.shape[1] // (2 * k)
    # The fewest nodes. A strict export would give these constants names that it cannot load.
    if gate == "sigmoid" and is_deploying() and not torch.compiler.is_dynamo_compiling():
        lows = terms.new_tensor(
            [start - scale for start, scale in zip(starts, scales, strict=True)] * groups
        )
        values = (
            torch.sigmoid(terms) * terms.new_tensor([2 * scale for scale in scales] * groups) + lows
        )
        columns = _columns(values, (-1, groups, 2 * k), x)
    else:
        # tanh(t / 2) is 2 sigmoid(t) - 1 without the cancellation.
        gated = F.hardtanh(terms / 3) if gate == "hard" else torch.tanh(terms / 2)
        columns = list(map(_scaled, _columns(gated, (-1, groups, 2 * k), x), scales, starts))
    attention = None
    if scores is not None:
        if not _is_empty(x):
            scores = scores - scores.detach().amax(1, keepdim=True)
        shares = torch.softmax(scores / temperature, 1)
        attention = (shares * math.prod(x.shape[2:]) / divisor).clamp(max=1.0)
        attention = attention.reshape(x.shape[0], 1, *x.shape[2:])
    return Lines(columns[:k], columns[k:]), attention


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
        hidden = _linear(_pool(wide), fc1_weight, fc1_bias)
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
    if is_deploying():
        wide = widen(x)
        is_silu = not isinstance(beta, Tensor) and beta == 1
        y = F.silu(wide) if is_silu else wide * torch.sigmoid(wide * per_channel(beta, wide))
        return y.to(x.dtype)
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
    if is_deploying():
        return F.mish(x)
    low = widen(x).clamp(min=-_SATURATED)
    return (low * torch.tanh(F.softplus(low.clamp(max=_SATURATED)))).to(x.dtype)


def hardswish(x: Tensor) -> Tensor:
    if is_deploying():
        return F.hardswish(x)
    wide = widen(x)
    return (wide.clamp(min=-3.0) * hardsigmoid(wide)).to(x.dtype)


def hardsigmoid(x: Tensor) -> Tensor:
    if is_deploying():
        return F.hardsigmoid(x)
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


def _pool(x: Tensor) -> Tensor:
    if x.dim() == 2:
        return x
    space = list(range(2, x.dim()))
    # A mean of nothing is NaN, and would reach the weights' gradients.
    return x.sum(space) if _is_empty(x) else x.mean(space)


def _scaled(gate: Tensor, scale: float, start: float) -> Tensor:
    """`start + scale * gate`, without the steps that do nothing: each is a node in an export."""
    gate = gate if scale == 1 else gate * scale
    return gate if start == 0 else gate + start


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
