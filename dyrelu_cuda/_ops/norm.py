"""The norm before an activation: BatchNorm, frozen, synchronised or not, and GroupNorm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..reference import per_channel
from . import checks as check
from .ranks import Ranks, gather_statistics, normalise_over_ranks

# The planes of the kernels' statistics, as in csrc/math/stages.h.
_MEAN, _INVERSE_STD, _MEAN_ERROR, _COUNT = 0, 3, 4, 5
_PLANES = 6


@dataclass(slots=True)
class NormOptions:
    """What backward needs too. It holds no tensor, which would escape autograd's hooks there."""

    groups: int  # Of a GroupNorm; 0 in a BatchNorm.
    from_input: bool  # Whether the statistics are x's own, rather than the running ones.
    eps: float
    ranks: Ranks | None  # The processes that share a SyncBatchNorm's batch.

    def statistics_shape(self, x: Tensor) -> tuple[int, int, int]:
        return _PLANES, x.shape[0] if self.groups else 1, x.shape[1]

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor
    ) -> Tensor:
        """The norm again in plain PyTorch, given the `statistics` that its kernel found.

        Not F.batch_norm, whose CPU gradient is wrong for some strides in dimensions of size 1.
        """
        planes = statistics[:, 0]
        if self.ranks is not None:
            known = (planes[index] for index in (_MEAN, _MEAN_ERROR, _INVERSE_STD, _COUNT))
            y = normalise_over_ranks(x, self.ranks, *known)
        elif not self.from_input:
            y = (x - per_channel(planes[_MEAN], x)) * per_channel(planes[_INVERSE_STD], x)
        else:
            sets = x.reshape(x.shape[0], self.groups or x.shape[1], -1)
            dims = [2] if self.groups else [0, 2]
            variance, mean = torch.var_mean(sets, dims, correction=0, keepdim=True)
            y = ((sets - mean) * torch.rsqrt(variance + self.eps)).reshape(x.shape)
        y = y if weight is None else y * per_channel(weight, y)
        return y if bias is None else y + per_channel(bias, y)


@dataclass(slots=True)
class Norm:
    options: NormOptions
    weight: Tensor | None
    bias: Tensor | None
    # A BatchNorm's buffers, where it reads or updates them.
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches_tracked: Tensor | None = None
    momentum: float = 0.0

    def check(self, x: Tensor) -> None:
        """Raises for an x that does not fit, in the user's own terms."""
        check.floating("x", x)
        options = self.options
        for name in ("running_mean", "running_var", "weight", "bias"):
            values = getattr(self, name)
            if values is not None:
                check.beside(x, name, values)
                check.channels(x, values.numel())
        if options.groups and x.shape[1] % options.groups:
            raise ValueError(
                f"x must have a multiple of {options.groups} channels, got shape {tuple(x.shape)}"
            )
        over_own_batch = options.from_input and not options.groups and options.ranks is None
        if over_own_batch and x.numel() == x.shape[1]:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {x.shape}"
            )

    def synchronise(self, x: Tensor, ranks: Ranks) -> Tensor:
        """The kernels' statistics and their update of the buffers, in plain PyTorch."""
        mean, mean_error, variance, count = gather_statistics(x.detach(), ranks)
        unbiased = variance * count / (count - 1)
        for running, batch in ((self.running_mean, mean), (self.running_var, unbiased)):
            if running is not None:
                blended = (1 - self.momentum) * running + self.momentum * batch
                running.copy_(torch.where(count > 0, blended, running))
        if self.batches_tracked is not None:
            self.batches_tracked.add_(1)
        inverse_std = torch.rsqrt(variance + self.options.eps)
        planes = {_MEAN: mean, _INVERSE_STD: inverse_std, _MEAN_ERROR: mean_error, _COUNT: count}
        unused = torch.zeros_like(mean)
        return torch.stack([planes.get(index, unused) for index in range(_PLANES)])[:, None]
