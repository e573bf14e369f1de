"""The Swish family. `inplace` lets them stand where `nn.SiLU` does; they never overwrite."""

import torch
from torch import Tensor, nn

from .. import _defaults as default
from .. import functional
from .._ops import checks as check
from .._runtime.internals import attribute


class _Pointwise(nn.Module):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = check.flag("inplace", inplace)

    def extra_repr(self) -> str:
        return "inplace=True" if self.inplace else ""


class _WithBeta(_Pointwise):
    beta: float | Tensor

    def __init__(
        self,
        inplace: bool = False,
        *,
        beta: float | Tensor = default.BETA,
        learnable: bool = False,
        channels: int | None = None,
    ) -> None:
        super().__init__(inplace)
        self.learnable = check.flag("learnable", learnable)
        self.channels = None if channels is None else check.count("channels", channels)
        if isinstance(beta, Tensor):
            check.floating("beta", beta)
            if beta.dim() > 1 or beta.numel() not in (1, channels or max(beta.numel(), 1)):
                raise ValueError(
                    f"beta must have shape (1,) or ({channels or 'C'},), got {tuple(beta.shape)}"
                )
            self._initial_beta: float | Tensor = beta.detach().clone()
            values = beta.new_empty(channels or beta.numel())
        else:
            self._initial_beta = check.number("beta", beta)
            values = torch.empty(channels or 1)
        if learnable:
            self.beta = nn.Parameter(values)
        elif isinstance(beta, Tensor):
            self.register_buffer("beta", values, persistent=False)
        else:
            self.beta = self._initial_beta
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if isinstance(self.beta, Tensor):
            with torch.no_grad():
                self.beta[:] = self._initial_beta

    def extra_repr(self) -> str:
        parts = [super().extra_repr()]
        if self.learnable:
            parts.append("learnable=True")
        else:
            beta = self.beta
            parts.append(f"beta={beta!r}" if not isinstance(beta, Tensor) else "beta=<tensor>")
        if self.channels is not None:
            parts.append(f"channels={self.channels}")
        return ", ".join(filter(None, parts))


class Swish(_WithBeta):
    """`x * sigmoid(beta * x)`; `beta` may be learnt, once or for each of `channels`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.swish(x, attribute(self, "beta"))


class LiSHT(_WithBeta):
    """`x * tanh(beta * x)`; `beta` may be learnt, once or for each of `channels`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.lisht(x, attribute(self, "beta"))


class HardSwish(_Pointwise):
    """`x * relu6(x + 3) / 6`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardswish(x)


class HardSigmoid(_Pointwise):
    """`relu6(x + 3) / 6`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardsigmoid(x)


class Mish(_Pointwise):
    """`x * tanh(softplus(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.mish(x)
