"""The activations that torch lacks, as a careful user would write them: no guards, no upcasts.

Parameters are float32 and are rounded to the input's dtype before they meet it.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

Maximum = Callable[[Tensor, Tensor, Tensor], Tensor]


def over_space(values: Tensor, x: Tensor) -> Tensor:
    """Make `(N, C)` or `(C,)` values broadcast against `x`."""
    return values.to(x.dtype).reshape(*values.shape, *[1] * (x.dim() - 2))


def lines(x: Tensor, slopes: Tensor, intercepts: Tensor) -> list[Tensor]:
    return [
        torch.addcmul(over_space(intercept, x), over_space(slope, x), x)
        for slope, intercept in zip(slopes.unbind(-1), intercepts.unbind(-1), strict=True)
    ]


def chained_maximum(x: Tensor, slopes: Tensor, intercepts: Tensor) -> Tensor:
    """The fastest eager form."""
    return functools.reduce(torch.maximum, lines(x, slopes, intercepts))


def dynamic_form(base: str, x: Tensor, slopes: Tensor, intercepts: Tensor) -> Tensor:
    first, second = lines(x, slopes, intercepts)
    return second + getattr(nn.functional, {"swish": "silu"}.get(base, base))(first - second)


def permuted_maximum(x: Tensor, slopes: Tensor, intercepts: Tensor) -> Tensor:
    """The usual form: space in front, all K pieces in one tensor, then `max`."""
    pieces = x.movedim((0, 1), (-2, -1)).unsqueeze(-1) * slopes.to(x.dtype) + intercepts.to(x.dtype)
    return pieces.max(dim=-1).values.movedim((-2, -1), (0, 1))


class MaxAffine(nn.Module):
    """Calls `maximum` with coefficients that need gradients, as a hyper-function's do."""

    def __init__(self, batch: int, channels: int, k: int, maximum: Maximum) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.zeros(batch, channels, k))
        self.intercepts = nn.Parameter(torch.zeros(batch, channels, k))
        self.maximum = maximum

    def forward(self, x: Tensor) -> Tensor:
        return self.maximum(x, self.slopes, self.intercepts)


class DyReLU(nn.Module):
    """DY-ReLU-A, B or C with the default options."""

    init_slopes: Tensor

    def __init__(self, variant: str, channels: int, k: int, maximum: Maximum) -> None:
        super().__init__()
        hidden = max(channels // 8, 4)
        self.k = k
        self.maximum = maximum
        self.fc1 = nn.Linear(channels, hidden)
        self.fc2 = nn.Linear(hidden, 2 * k * (1 if variant == "a" else channels))
        self.attention = nn.Linear(channels, 1, bias=False) if variant == "c" else None
        self.register_buffer("init_slopes", torch.eye(k)[0], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        pooled = x.flatten(2).mean(2).to(self.fc1.weight.dtype)
        gate = 2 * self.fc2(self.fc1(pooled).relu()).sigmoid() - 1
        slopes, intercepts = gate.view(x.shape[0], -1, 2 * self.k).chunk(2, dim=-1)
        y = self.maximum(x, self.init_slopes + slopes, 0.5 * intercepts)
        if self.attention is None:
            return y
        logits = torch.bmm(self.attention.weight.to(x.dtype).expand(len(x), 1, -1), x.flatten(2))
        weights = (logits.float() / 10).softmax(-1) * (logits.shape[-1] / 3)
        return y * weights.clamp(max=1).to(x.dtype).view(len(x), 1, *x.shape[2:])


class SwishBeta(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(over_space(self.beta, x) * x)


class LiSHT(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.tanh(x)


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
