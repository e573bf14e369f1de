"""SyncBatchNorm's two collectives, for the kernels and in plain PyTorch.

Forward, each rank fills its own row of a (ranks, channels, 4) table with a count, a pivot, and the
sums of x - pivot and of its square. Backward, each adds its share of a (2, channels) table: the
shift and the factor of x - mean in x's gradient. Both are one all-reduce.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..reference import per_channel


@dataclass(slots=True)
class Ranks:
    group: Any  # A process group, or None for the default one.
    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)


def ranks_of(group: Any) -> Ranks | None:
    """None where there is no other process to synchronise with."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    size = dist.get_world_size(group)
    return Ranks(group, dist.get_rank(group), size) if size > 1 else None


def gather_statistics(x: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of all ranks' x: the mean, what rounding took from it, the variance and the count."""
    table = x.new_zeros(ranks.size, x.shape[1], 4)
    if x.numel():
        pivot = x.mean(_other_dims(x))
        count = torch.full_like(pivot, x.numel() // x.shape[1])
        table[ranks.rank] = torch.stack([count, pivot, *_sums(x - per_channel(pivot, x))], 1)
    ranks.all_reduce(table.view(ranks.size, -1))
    counts, pivots, sums, squares = table.unbind(2)
    count = counts.sum(0)
    per_element = 1 / count.clamp(min=1)
    mean = (counts * per_element * pivots).sum(0)
    steps = pivots - mean
    moved_sums = sums + counts * steps
    error = moved_sums.sum(0) * per_element
    variance = (squares + steps * (sums + moved_sums)).sum(0) * per_element - error * error
    return mean, error, variance.clamp(min=0), count


def normalise_over_ranks(
    x: Tensor, ranks: Ranks, mean: Tensor, mean_error: Tensor, inverse_std: Tensor, count: Tensor
) -> Tensor:
    """Normalises x by known statistics, with the gradients that they have as functions of x."""
    count = count.clamp(min=1)
    centred = x - per_channel(mean, x)
    own_sum, own_squares = _sums(centred)
    # With half the squares, the totals' gradients are the kernels' shift and factor. The known
    # value of that total includes the norm's eps.
    known = count * torch.stack([mean_error, (inverse_std**-2 + mean_error**2) / 2])
    totals = _SumOverRanks.apply(torch.stack([own_sum, own_squares / 2]), known, ranks) / count
    shift = totals[0]
    return (centred - per_channel(shift, x)) * per_channel(torch.rsqrt(2 * totals[1] - shift**2), x)


class _SumOverRanks(torch.autograd.Function):
    """The sum of every rank's `own`. Where its value is `known`, only backward communicates."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, known: Tensor | None, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        total = (own if known is None else known).clone(memory_format=torch.contiguous_format)
        if known is None:
            ranks.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _SumOverRanks.apply(grad, None, ctx.ranks), None, None


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _sums(centred: Tensor) -> tuple[Tensor, Tensor]:
    dims = _other_dims(centred)
    return centred.sum(dims), centred.square().sum(dims)
