"""The kernels as the two registered ops that a compiled graph calls.

An op's schema has no place for options, so they come as one string, `call`. It is the text of the
arguments of `_Call`.
"""

import ast
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._ops.dyrelu import DyReLU
from .._ops.max_affine import MaxAffine
from .._ops.norm import Norm, NormOptions
from .._ops.op import Op
from .._ops.pointwise import Pointwise
from .._ops.squeeze_excite import SqueezeExcite
from ..loader import KernelsUnavailableError, kernels_for

_FAMILIES = {family.__name__: family for family in (DyReLU, MaxAffine, Pointwise, SqueezeExcite)}
# The kernels take either layout, so Inductor need not convert to the one that it traced.
_TAGS = (torch.Tag.flexible_layout,)


class _Call:
    def __init__(
        self,
        family: str,
        arguments: tuple[Any, ...],
        norm: tuple[int, bool, float, float] | None,  # groups, from_input, eps, momentum
        given: tuple[bool, ...],  # of x, the op's tensors and a norm's weight, bias and residual
    ) -> None:
        self.op: Op = _FAMILIES[family](*arguments)
        self.norm = NormOptions(*norm[:3], ranks=None) if norm else None
        self.momentum = norm[3] if norm else 0.0
        self.given = given

    def with_gaps(self, values: Sequence[Any], gap: Any = None) -> list[Any]:
        """One value for each input, from one for each input that was given."""
        remaining = iter(values)
        return [next(remaining) if given else gap for given in self.given]

    def split(self, inputs: list[Tensor]) -> tuple[Tensor, tuple[Any, ...], Any, Any, Any]:
        """x, the op's tensors, the norm's weight and bias, and the residual."""
        x, *tensors, weight, bias, residual = self.with_gaps(inputs) + (
            [] if self.norm else [None] * 3
        )
        return x, tuple(tensors), weight, bias, residual

    def has_residual(self) -> bool:
        return self.norm is not None and self.given[-1]

    def is_like_x(self, index: int) -> bool:
        """Whether this one of the given inputs is x or the residual."""
        return index == 0 or (self.has_residual() and index == sum(self.given) - 1)

    def kernels(self, x: Tensor) -> Any:
        kernels = kernels_for(x.device.type, x.dtype, self.op.functor)
        if kernels is None:
            raise KernelsUnavailableError("This graph calls kernels that cannot be built here.")
        return kernels

    def updates(self, running: list[Tensor]) -> list[Tensor]:
        return running if self.norm and self.norm.from_input else []


@functools.cache
def _parse(call: str) -> _Call:
    return _Call(*ast.literal_eval(call))


@torch.library.custom_op("dyrelu_cuda::forward", mutates_args=(), tags=_TAGS)
def forward(call: str, inputs: list[Tensor], running: list[Tensor]) -> list[Tensor]:
    """The output, what backward needs, and the new running statistics if the norm updates them."""
    parsed = _parse(call)
    x, tensors, weight, bias, residual = parsed.split(inputs)
    updated = [buffer.clone() for buffer in parsed.updates(running)]
    mean, variance = updated or running or (None, None)
    options = parsed.norm
    norm = Norm(options, weight, bias, mean, variance, None, parsed.momentum) if options else None
    y, *kept = parsed.op.forward(parsed.kernels(x), x, norm, residual, tensors)
    return [_laid_out_like(x, y), *(t for t in kept if t is not None), *updated]


@forward.register_fake
def _declare_forward(call: str, inputs: list[Tensor], running: list[Tensor]) -> list[Tensor]:
    parsed = _parse(call)
    x, tensors, *_ = parsed.split(inputs)
    shapes: list[Any] = [parsed.norm.statistics_shape(x)] if parsed.norm else []
    saved_size = parsed.op.saved_size(x, parsed.norm is not None, *tensors)
    shapes += [] if saved_size is None else [(saved_size,)]
    wide = torch.promote_types(x.dtype, torch.float32)
    kept = [x.new_empty(shape, dtype=wide) for shape in shapes]
    return [torch.empty_like(x), *kept, *map(torch.empty_like, parsed.updates(running))]


@torch.library.custom_op("dyrelu_cuda::backward", mutates_args=(), tags=_TAGS)
def backward(
    call: str, grad: Tensor, inputs: list[Tensor], kept: list[Tensor], needed: list[bool]
) -> list[Tensor]:
    """The gradient of each of the inputs that needs one."""
    parsed = _parse(call)
    x, tensors, _, _, residual = parsed.split(inputs)
    statistics, saved, *_ = (*kept, None) if parsed.norm else (None, *kept, None)
    needs = tuple(parsed.with_gaps(needed, False))
    common = grad, x, parsed.norm, residual, statistics, saved, needs
    grads = parsed.op.backward(parsed.kernels(x), common, tensors)
    # Copies of the small ones, which may share memory or be wider than their input.
    return [
        _laid_out_like(x, gradient)
        if parsed.is_like_x(index)
        else of.new_empty(of.shape).copy_(gradient)
        for index, (gradient, of) in enumerate(
            zip(compress(grads, parsed.given), inputs, strict=True)
        )
        if gradient is not None
    ]


@backward.register_fake
def _declare_backward(
    call: str, grad: Tensor, inputs: list[Tensor], kept: list[Tensor], needed: list[bool]
) -> list[Tensor]:
    return [
        torch.empty_like(inputs[0]) if _parse(call).is_like_x(index) else of.new_empty(of.shape)
        for index, (need, of) in enumerate(zip(needed, inputs, strict=True))
        if need
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.call, (x, *others), running = inputs
    parsed = _parse(ctx.call)
    if parsed.has_residual() and parsed.kernels(x).gradient_from_output:
        others[-1] = output[0]
    kept = output[1 : len(output) - len(parsed.updates(running))]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, *others, *kept)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    _, needed, running = ctx.needs_input_grad
    saved = list(ctx.saved_tensors)
    found = iter(backward(ctx.call, grads[0], saved[: len(needed)], saved[len(needed) :], needed))
    return None, [next(found) if need else None for need in needed], [None] * len(running)


forward.register_autograd(_differentiate, setup_context=_save)


def _laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """`result` with the strides of `empty_like(x)`, which the kernels give for usual layouts."""
    if result.stride() == x.stride():
        return result
    strides = torch.empty_like(x, device="meta").stride()
    return result if result.stride() == strides else torch.empty_like(x).copy_(result)
