"""Fusing `forward` methods for classes whose behaviour we know.

They decide on every call, so that hooks, edits and folding after `fuse` are respected.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._runtime.internals import has_hooks
from ..modules.norm_act import activation_obstacle, norm_act, obstacle, try_fused


def fused_forward_for(cls: type[nn.Module]) -> Callable[..., Any] | None:
    if is_sequential(cls):
        return _sequential_forward
    if is_timm_norm_act(cls):
        return _timm_forward(cls.forward)
    return None


def is_sequential(cls: type[nn.Module]) -> bool:
    return cls.forward is nn.Sequential.forward


def is_timm_norm_act(cls: type[nn.Module]) -> bool:
    return cls.__name__ == "BatchNormAct2d" and cls.__module__.startswith("timm.")


def timm_obstacle(norm: nn.Module) -> str | None:
    if type(norm.drop) is not nn.Identity or has_hooks(norm.drop):
        return "`drop` runs between the norm and the activation"
    return activation_obstacle(norm.act)


def _sequential_forward(self: nn.Sequential, input: Any) -> Any:
    layers = list(self)
    while layers:
        layer = layers.pop(0)
        if layers and obstacle(layer, layers[0]) is None:
            input = norm_act(layer, layers.pop(0), input)
        else:
            input = layer(input)
    return input


def _timm_forward(stock_forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: nn.BatchNorm2d, x: Tensor) -> Tensor:
        y = None if timm_obstacle(self) else try_fused(self, self.act, x, kind=nn.BatchNorm2d)
        return stock_forward(self, x) if y is None else y

    return forward
