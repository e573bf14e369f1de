"""Has `torch.compile` call the kernels where they beat what it makes of the reference."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from .._ops.norm import Norm
from .._ops.op import Op, Tensors
from ..loader import kernels_for
from . import registered
from .internals import is_transformed

# The element count from which a kernel beats the reference (`python -m benchmarks compiled`).
# Inductor merges the other ops into their neighbours at no cost. A device without measurements has
# no entry, and keeps the reference.
KERNEL_WINS_FROM = {
    "cpu": {
        "dyrelu": 2**15,
        "max_affine": 2**15,
        "mish": 2**17,
        "swish": 2**20,
        "silu": 2**20,
        "lisht": 2**20,
        "squeeze_excite": 2**22,
        "norm": 2**20,
    }
}


def try_kernel(
    x: Tensor, op: Op, tensors: Tensors, norm: Norm | None, residual: Tensor | None
) -> Tensor | None:
    smallest = _smallest_for_kernel(op.name, x.device.type, norm is not None)
    # Only a static size may decide, or each side of the limit would compile anew.
    if smallest is None or x.numel() == 0 or statically_known_true(x.numel() < smallest):
        return None
    if not _has_kernels(x.device.type, x.dtype, op.functor):
        return None

    inputs = [x, *tensors, *((norm.weight, norm.bias, residual) if norm else ())]
    given = tuple(tensor is not None for tensor in inputs)
    settings, running = None, []
    if norm:
        options = norm.options
        settings = (options.groups, options.from_input, options.eps, norm.momentum)
        running = [t for t in (norm.running_mean, norm.running_var) if t is not None]
    call = _describe(type(op).__name__, _literal(op.arguments()), _literal(settings), given)
    results = registered.forward(call, [t for t in inputs if t is not None], running)
    if norm and norm.options.from_input:
        for buffer, updated in zip(running, results[len(results) - len(running) :], strict=True):
            buffer.copy_(updated.detach())
        if norm.batches_tracked is not None:
            norm.batches_tracked.add_(1)
    return results[0]


def _literal(value: Any) -> Any:
    """Dynamo may be treating a number as a variable. This ties the graph to its present value."""
    if isinstance(value, tuple):
        return tuple(_literal(item) for item in value)
    return guard_scalar(value) if isinstance(value, int | float) else value


# Dynamo runs these rather than tracing them. So they see the true export flag, and may build.
@torch.compiler.assume_constant_result
def _smallest_for_kernel(name: str, device_type: str, has_norm: bool) -> int | None:
    if torch.compiler.is_exporting() or is_transformed():
        return None
    sizes = KERNEL_WINS_FROM.get(device_type, {})
    return sizes.get(name, sizes.get("norm") if has_norm else None)


@torch.compiler.assume_constant_result
def _has_kernels(device_type: str, dtype: torch.dtype, functor: str) -> bool:
    return kernels_for(device_type, dtype, functor) is not None


@torch.compiler.assume_constant_result
def _describe(*literals: Any) -> str:
    return repr(literals)
