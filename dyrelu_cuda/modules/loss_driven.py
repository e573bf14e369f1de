"""The Dynamic ReLU of 2019, whose negative slope follows the training loss."""

import math
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor, nn

from .. import functional, reference
from .._ops import checks as check
from .._runtime.internals import attribute, is_plain_host_value


class LossDynamicReLU(nn.Module):
    """`x` where `x > 0`, else `slope * x`.

    The slope is `alpha * beta`, or `alpha * exp(-beta)` if `exponential`. The buffer `beta` starts
    at 1; `update` sets it to the size of the loss.
    """

    beta: Tensor

    def __init__(self, alpha: float = 0.02, exponential: bool = False) -> None:
        super().__init__()
        self.alpha = check.number("alpha", alpha)
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must be between 0 and 1, both excluded, got {alpha}")
        self.exponential = check.flag("exponential", exponential)
        self.register_buffer("beta", reference.widen(torch.ones(())))

    def reset_parameters(self) -> None:
        self.beta.fill_(1.0)

    def update(self, loss: float | Tensor) -> None:
        """Sets `beta` to `abs(loss)` if that is finite, without waiting for the GPU."""
        beta = self.beta
        if isinstance(loss, Tensor):
            if loss.numel() != 1:
                raise ValueError(f"loss must have one element, got shape {tuple(loss.shape)}")
            loss = loss.detach().reshape(())
        elif isinstance(loss, Real):
            loss = torch.tensor(float(loss), dtype=torch.float64, device="cpu")
        else:
            raise TypeError(f"loss must be a number or a tensor, got {type(loss).__name__}")
        size = loss.to(beta.dtype).abs()
        # A copy from the host would wait for the device; a fill does not.
        size = torch.full_like(beta, size.item()) if size.is_cpu else size.to(beta.device)
        beta.copy_(torch.where(size.isfinite(), size, beta))

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(x, self.slope)

    @property
    def slope(self) -> float | Tensor:
        """A copy, so that no update reaches a pending backward: a number where that is free."""
        beta = attribute(self, "beta")
        if is_plain_host_value(beta) and 0 <= (size := beta.item()) < math.inf:
            return (math.exp(-size) if self.exponential else size) * self.alpha
        return (torch.exp(-beta) if self.exponential else beta) * self.alpha

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        def keep_precision(beta: Tensor) -> Tensor:
            converted = fn(beta)
            narrowed = converted.dtype.itemsize < torch.float32.itemsize
            return beta.to(converted.device, torch.float32) if narrowed else converted

        super()._apply(keep_precision, recurse)
        return self

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, exponential={self.exponential}"


def update_loss(model: nn.Module, loss: float | Tensor) -> None:
    """Calls `update(loss)` on every `LossDynamicReLU` in `model`."""
    for module in model.modules():
        if isinstance(module, LossDynamicReLU):
            module.update(loss)
