"""Each norm module that has kernels, and how to read from it what its `forward` would do now."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._ops.norm import Norm, NormOptions
from .._ops.ranks import Ranks, ranks_of
from .._runtime.internals import attribute, qualified_name, weight_and_bias

# Gives the norm, and x in the dtype of the module's output. It gives None for a call that only the
# module itself can make, or refuse in its own words.
Reader = Callable[[Any, Tensor], tuple[Norm, Tensor] | None]


def reader_for(kind: type) -> Reader | None:
    return _READERS.get(kind) or _FOREIGN_READERS.get(qualified_name(kind))


def _read_batch_norm(
    dims: tuple[int, ...], bn: Any, x: Tensor, ranks: Ranks | None = None
) -> tuple[Norm, Tensor] | None:
    if x.dim() not in dims:
        return None
    training = bn.training
    mean = variance = batches = None
    if not training or bn.track_running_stats:
        mean, variance = attribute(bn, "running_mean"), attribute(bn, "running_var")
        batches = attribute(bn, "num_batches_tracked") if training else None
    momentum = bn.momentum
    if momentum is None and batches is not None:
        if ranks is None and (is_compiling() or not (batches.is_cpu or batches.is_cuda)):
            return None
        momentum = 1.0 / (float(batches) + 1.0)
    options = NormOptions(0, training or mean is None, bn.eps, ranks)
    weight, bias = weight_and_bias(bn)
    return Norm(options, weight, bias, mean, variance, batches, momentum or 0.0), x


def _read_sync_batch_norm(bn: nn.SyncBatchNorm, x: Tensor) -> tuple[Norm, Tensor] | None:
    if x.dim() < 2:
        return None
    return _read_batch_norm((x.dim(),), bn, x, ranks_of(bn.process_group) if bn.training else None)


def _read_frozen_batch_norm(bn: Any, x: Tensor) -> tuple[Norm, Tensor] | None:
    tensors = [attribute(bn, name) for name in ("weight", "bias", "running_mean", "running_var")]
    # It is plain arithmetic, so it broadcasts, and promotes x to its buffers' dtype.
    if (
        x.dim() != 4
        or tensors[0].numel() != x.shape[1]
        or any(t.requires_grad for t in tensors[2:])
    ):
        return None
    dtype = x.dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return Norm(NormOptions(0, False, bn.eps, None), *tensors), x.to(dtype)


def _read_group_norm(norm: nn.GroupNorm, x: Tensor) -> tuple[Norm, Tensor] | None:
    if x.dim() < 2 or x.numel() == norm.num_groups:  # torch refuses one value for each group.
        return None
    if not x.is_cpu and x.dtype in _HALF_TYPES and _is_autocast_enabled(x):
        x = x.float()  # As autocast does for a GroupNorm on an accelerator.
    options = NormOptions(norm.num_groups, True, norm.eps, None)
    return Norm(options, *weight_and_bias(norm)), x


def _is_autocast_enabled(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


_HALF_TYPES = (torch.float16, torch.bfloat16)
_READERS: dict[type, Reader] = {
    nn.BatchNorm1d: partial(_read_batch_norm, (2, 3)),
    nn.BatchNorm2d: partial(_read_batch_norm, (4,)),
    nn.BatchNorm3d: partial(_read_batch_norm, (5,)),
    nn.SyncBatchNorm: _read_sync_batch_norm,
    nn.GroupNorm: _read_group_norm,
}
TORCH_NORMS = tuple(_READERS)
# By name, since their packages are not our dependencies. timm uses torchvision's class.
_FOREIGN_READERS: dict[str, Reader] = {
    "torchvision.ops.misc.FrozenBatchNorm2d": _read_frozen_batch_norm,
}
