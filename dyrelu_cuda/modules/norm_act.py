"""BatchNorm and the activation after it, as one op."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .. import _calls
from .. import _checks as check
from .._router import try_kernel
from .dyrelu import DyReLUA, DyReLUB, DyReLUC
from .hooks import has_global_hooks, has_hooks
from .loss_driven import LossDynamicReLU
from .swish import HardSigmoid, HardSwish, LiSHT, Mish, Swish

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_OUR_ACTIVATIONS = (DyReLUA, DyReLUB, Swish, LiSHT, HardSwish, HardSigmoid, Mish, LossDynamicReLU)
_TORCH_ACTIVATIONS: dict[type[nn.Module], _calls.Call] = {
    nn.ReLU: ("relu", (), ()),
    nn.ReLU6: ("relu6", (), ()),
    nn.SiLU: ("swish", (), (1.0,)),
    nn.Hardswish: ("hardswish", (), ()),
    nn.Mish: ("mish", (), ()),
}


class BatchNormAct(nn.Module):
    """`act(bn(x))` in fused kernels that keep only `x` for backward.

    A pair that cannot be fused at the time of a call (`DyReLUC`, `SyncBatchNorm`, a hook on either
    module) runs one after the other.
    """

    def __init__(self, bn: nn.Module, act: nn.Module) -> None:
        super().__init__()
        if not isinstance(bn, (*_NORMS, nn.SyncBatchNorm)):
            raise TypeError(f"bn must be a BatchNorm1d, 2d or 3d, got {type(bn).__name__}")
        activations = (*_OUR_ACTIVATIONS, DyReLUC, *_TORCH_ACTIVATIONS)
        if not isinstance(act, activations):
            names = ", ".join(dict.fromkeys(kind.__name__ for kind in activations))
            raise TypeError(f"act must be one of {names}, got {type(act).__name__}")
        channels = getattr(act, "channels", None)
        if channels not in (None, bn.num_features):
            raise ValueError(f"act must have bn's {bn.num_features} channels, got {channels}")
        self.bn = bn
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        return norm_act(self.bn, self.act, x)


def obstacle(bn: Any, act: Any) -> str | None:
    """Why `act(bn(x))` cannot be fused as the two modules stand, or None if it can."""
    if type(bn) not in _NORMS:
        return f"{type(bn).__name__} is not a plain BatchNorm"
    return "the BatchNorm has hooks" if has_hooks(bn) else activation_obstacle(act)


def activation_obstacle(act: Any) -> str | None:
    if type(act) not in _OUR_ACTIVATIONS and type(act) not in _TORCH_ACTIVATIONS:
        return f"{type(act).__name__} has no kernel with BatchNorm"
    if has_hooks(act) or has_global_hooks():
        return "the activation has hooks"
    if isinstance(act, (DyReLUA, DyReLUB)) and not act.has_plain_layers():
        return "the activation's linear layers are wrapped or have hooks"
    return None


def norm_act(bn: Any, act: Any, x: Tensor) -> Tensor:
    """`act(bn(x))` for any two callables, fused where that is possible."""
    y: Tensor | None = _try_fused(bn, act, x) if obstacle(bn, act) is None else None
    return act(bn(x)) if y is None else y


def fused_norm_act(bn: _BatchNorm, act: Any, x: Tensor) -> Tensor:
    """`act` after the normalisation of `bn`, whatever its own `forward` adds to that."""
    y: Tensor | None = _try_fused(bn, act, x) if activation_obstacle(act) is None else None
    return act(_BatchNorm.forward(bn, x)) if y is None else y


def _try_fused(bn: _BatchNorm, act: Any, x: Tensor) -> Tensor | None:
    if isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing():
        return None
    check.floating("x", x)
    bn._check_input_dim(x)
    check.channels(x, bn.num_features)
    call = _TORCH_ACTIVATIONS.get(type(act)) or act._call()

    training = bn.training
    tracking = training and bn.track_running_stats
    mean, var = (bn.running_mean, bn.running_var) if tracking or not training else (None, None)
    use_batch_statistics = training or mean is None
    if use_batch_statistics and x.numel() == x.shape[1]:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {x.shape}"
        )
    batches = bn.num_batches_tracked if tracking else None
    momentum = bn.momentum
    if momentum is None and batches is not None:
        if torch.compiler.is_compiling() or not (batches.is_cpu or batches.is_cuda):
            return None
        momentum = 1.0 / (float(batches) + 1.0)
    norm = _calls.Norm(bn.weight, bn.bias, mean, var, use_batch_statistics, momentum or 0.0, bn.eps)
    y = try_kernel(x, call, norm)
    if y is not None and batches is not None:
        batches.add_(1)
    return y
