"""DY-ReLU-A, B and C as one op: the shape of fc2 tells A from B, and C has attention."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _defaults as default
from .. import reference
from . import checks as check
from . import hyper_function
from .max_affine import functor_for
from .norm import Norm
from .op import BackwardCall, Op, ReplayCall, Results, Tensors


class DyReLU(Op):
    """Its tensors are fc1's and fc2's weight and bias, and the attention's weight or None."""

    name = "dyrelu"
    replay_reads_tensors = False

    def __init__(
        self,
        gate: str,
        init_slopes: Sequence[float],
        init_intercepts: Sequence[float],
        lambda_a: float,
        lambda_b: float,
        temperature: float = default.TEMPERATURE,
        divisor: float = default.DIVISOR,
        base: str = default.BASE,
    ) -> None:
        k = len(init_slopes)
        self.functor = functor_for(k, base)
        self.base = base
        if len(init_intercepts) != k:
            raise ValueError(f"init_intercepts must have k={k} values, got {len(init_intercepts)}")
        self.gate = check.choice("gate", gate, "sigmoid", "hard")
        self.init_slopes = tuple(check.number("init_slopes", v) for v in init_slopes)
        self.init_intercepts = tuple(check.number("init_intercepts", v) for v in init_intercepts)
        self.lambda_a = check.number("lambda_a", lambda_a)
        self.lambda_b = check.number("lambda_b", lambda_b)
        self.temperature = check.positive("temperature", temperature)
        self.divisor = check.positive("divisor", divisor)

    def options(self) -> dict[str, Any]:
        return self.line_options() | {"base": self.base}

    def line_options(self) -> dict[str, Any]:
        """Those that decide the lines and the attention."""
        return {
            "gate": self.gate,
            "init_slopes": self.init_slopes,
            "init_intercepts": self.init_intercepts,
            "lambda_a": self.lambda_a,
            "lambda_b": self.lambda_b,
            "temperature": self.temperature,
            "divisor": self.divisor,
        }

    def arguments(self) -> tuple[Any, ...]:
        return tuple(self.options().values())

    def check(self, x: Tensor, *tensors: Any) -> None:
        fc1_weight, fc1_bias, fc2_weight, fc2_bias, attention_weight = tensors
        hyper_function.check_weights(x, fc1_weight, fc2_weight, terms=2 * len(self.init_slopes))
        check.shaped(x, "fc1.bias", fc1_bias, (fc1_weight.shape[0],))
        check.shaped(x, "fc2.bias", fc2_bias, (fc2_weight.shape[0],))
        if attention_weight is not None:
            check.shaped(x, "attention.weight", attention_weight, (1, x.shape[1]))

    def reference(self, x: Tensor, *tensors: Any) -> Tensor:
        return reference.dyrelu(x, *tensors, **self.options())

    def forward(
        self, kernels: Any, x: Tensor, norm: Norm | None, residual: Tensor | None, tensors: Tensors
    ) -> Results:
        return kernels.dyrelu_forward(x, norm, residual, self, *tensors)

    def replay(self, kernels: Any, call: ReplayCall, tensors: Tensors) -> Tensor:
        return kernels.dyrelu_replay(*call, self, *tensors)

    def backward(self, kernels: Any, call: BackwardCall, tensors: Tensors) -> list[Tensor | None]:
        return kernels.dyrelu_backward(*call, self, *tensors)

    def saved_size(self, x: Tensor, has_norm: bool, *tensors: Any) -> int:
        fc1_weight, _, fc2_weight, _, attention_weight = tensors
        width = hyper_function.saved_per_sample(fc1_weight, fc2_weight)
        width += x.shape[1] if has_norm else 0  # The means of x less the norm's mean.
        width += 0 if attention_weight is None else math.prod(x.shape[2:])
        return x.shape[0] * width

    def takes_norm(self, tensors: Tensors) -> bool:
        return tensors[4] is None
