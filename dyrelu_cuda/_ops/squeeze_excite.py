"""Squeeze-and-excitation: DY-ReLU-B with one piece and no intercept."""

from typing import Any

from torch import Tensor

from .. import reference
from . import checks as check
from . import hyper_function
from .activations import GAIN_FUNCTOR
from .norm import Norm
from .op import BackwardCall, Op, ReplayCall, Results, Tensors


class SqueezeExcite(Op):
    """Its tensors are fc1's and fc2's weight and bias. Either bias may be None."""

    name = "squeeze_excite"
    functor = GAIN_FUNCTOR
    replay_reads_tensors = False

    def __init__(self, activation: str, gate: str) -> None:
        self.activation = check.choice("activation", activation, "relu", "silu")
        self.gate = check.choice("gate", gate, "sigmoid", "hard")

    def arguments(self) -> tuple[Any, ...]:
        return self.activation, self.gate

    def check(self, x: Tensor, *tensors: Any) -> None:
        fc1_weight, fc1_bias, fc2_weight, fc2_bias = tensors
        hyper_function.check_weights(x, fc1_weight, fc2_weight, terms=1)
        for name, weight, bias in (("fc1", fc1_weight, fc1_bias), ("fc2", fc2_weight, fc2_bias)):
            if bias is not None:
                check.shaped(x, f"{name}.bias", bias, (weight.shape[0],))

    def reference(self, x: Tensor, *tensors: Any) -> Tensor:
        return reference.squeeze_excite(x, *tensors, activation=self.activation, gate=self.gate)

    def forward(
        self, kernels: Any, x: Tensor, norm: Norm | None, residual: Tensor | None, tensors: Tensors
    ) -> Results:
        return kernels.squeeze_excite_forward(x, norm, residual, self, *tensors)

    def replay(self, kernels: Any, call: ReplayCall, tensors: Tensors) -> Tensor:
        return kernels.squeeze_excite_replay(*call, self, *tensors)

    def backward(self, kernels: Any, call: BackwardCall, tensors: Tensors) -> list[Tensor | None]:
        return kernels.squeeze_excite_backward(*call, self, *tensors)

    def saved_size(self, x: Tensor, has_norm: bool, *tensors: Any) -> int:
        fc1_weight, _, fc2_weight, _ = tensors
        width = hyper_function.saved_per_sample(fc1_weight, fc2_weight)
        width += fc1_weight.shape[0] if self.activation == "silu" else 0  # Its input too.
        return x.shape[0] * width

    def takes_norm(self, tensors: Tensors) -> bool:
        return False
