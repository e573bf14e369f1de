"""The one table of pointwise activations, and the list of all the kernels' functors.

Fusion with a norm, the converters, `python -m dyrelu_cuda`, the tests and the benchmarks all read
this table.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    functor: str  # Its C++ type, in csrc/math/activations.h.
    reference: Callable[..., Tensor]  # Takes x, then the parameters.
    parameters: tuple[str, ...] = ()  # In the functor's order. Our module has these attributes.
    module: str | None = None  # Our module's name in `dyrelu_cuda.modules`.
    torch_module: type[nn.Module] | None = None
    torch_parameters: tuple[str, ...] = ()  # That module's attributes for the parameters.
    torch_function: Callable[..., Tensor] | None = None
    # The row that computes the same in less time, if the one parameter is the number 1.
    at_one: str | None = None


ACTIVATIONS = (
    Activation("swish", "Swish", reference.swish, ("beta",), module="Swish", at_one="silu"),
    Activation("silu", "SiLU", reference.swish, torch_module=nn.SiLU, torch_function=F.silu),
    Activation("lisht", "LiSHT", reference.lisht, ("beta",), module="LiSHT"),
    Activation(
        "mish", "Mish", reference.mish, module="Mish", torch_module=nn.Mish, torch_function=F.mish
    ),
    Activation(
        "hardswish",
        "HardSwish",
        reference.hardswish,
        module="HardSwish",
        torch_module=nn.Hardswish,
        torch_function=F.hardswish,
    ),
    Activation("hardsigmoid", "HardSigmoid", reference.hardsigmoid, module="HardSigmoid"),
    Activation(
        "leaky_relu",
        "LeakyReLU",
        reference.leaky_relu,
        ("slope",),
        module="LossDynamicReLU",
        torch_module=nn.LeakyReLU,
        torch_parameters=("negative_slope",),
        torch_function=F.leaky_relu,
    ),
    Activation("relu", "ReLU", F.relu, torch_module=nn.ReLU, torch_function=F.relu),
    Activation(
        "relu6",
        "HardTanh",
        F.hardtanh,
        ("min_val", "max_val"),
        torch_module=nn.ReLU6,
        torch_parameters=("min_val", "max_val"),
        torch_function=F.relu6,
    ),
    Activation("identity", "Identity", torch.clone, torch_module=nn.Identity),
)
BY_NAME = {activation.name: activation for activation in ACTIVATIONS}

# A maximum of K lines runs on the first of these that has room for them.
COMPILED_PIECES = (2, 3, 4, 8)
MAX_AFFINE_FUNCTORS = {
    k: f"MaxAffine<{min(room for room in COMPILED_PIECES if room >= k)}>"
    for k in range(1, COMPILED_PIECES[-1] + 1)
}
# Two lines that meet in the shape of another base than ReLU.
DYNAMIC_FORM_FUNCTORS = {
    "relu6": "DynamicForm<ReLU6>",
    "swish": "DynamicForm<SiLU>",
    "hardswish": "DynamicForm<HardSwish>",
    "mish": "DynamicForm<Mish>",
}
GAIN_FUNCTOR = "Gain"

FUNCTORS = (
    *dict.fromkeys(MAX_AFFINE_FUNCTORS.values()),
    *DYNAMIC_FORM_FUNCTORS.values(),
    *(activation.functor for activation in ACTIVATIONS),
    GAIN_FUNCTOR,
)
