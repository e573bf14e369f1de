"""Run an activation that follows no norm on our kernel, where that is faster than torch's."""

from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._runtime.internals import is_dense, is_observed
from .._runtime.router import run
from ..modules.binding import BINDERS
from ..modules.norm_act import activation_obstacle
from .layers import ACTIVATION_FUNCTIONS, has_usual_layout

# The number of elements from which the CPU kernel makes up for its host time.
_FASTER_FROM: dict[type, int] = {nn.SiLU: 2**17, nn.Mish: 2**12}


def has_kernel(module: nn.Module) -> bool:
    return type(module) in _FASTER_FROM


def try_lone(callee: Any, x: Any) -> Tensor | None:
    """`callee(x)`, or None where torch should compute it."""
    act: Any = ACTIVATION_FUNCTIONS.get(callee) if type(callee) is FunctionType else callee
    # Our kernels never overwrite their input, on which the model may rely.
    if type(act) not in _FASTER_FROM or act.inplace or not is_dense(x) or is_compiling():
        return None
    is_large = x.is_cpu and x.is_floating_point() and x.numel() >= _FASTER_FROM[type(act)]
    if not (is_large and has_usual_layout(x)) or is_observed() or activation_obstacle(act):
        return None
    return run(x, *BINDERS[type(act)](act))
