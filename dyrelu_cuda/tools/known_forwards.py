"""Stand-ins for the `forward` of those layers of other libraries where rewriting finds no chain.

Each takes `(module, run, x)` as a rewritten method does, and `x` and its result may be pending.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .._runtime.internals import children, is_dense
from .._runtime.patches import is_patched
from ..modules import squeeze_excite
from .layers import drops_nothing, has_usual_layout
from .run import Run, unless_refused

Forward = Callable[[Any, Run, Any], Any]


def known_forward(cls: type[nn.Module]) -> Callable[..., Any] | None:
    forward = _find(cls)
    if forward is None:
        return None

    def checked(self: nn.Module, run: Run, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            return forward(self, run, args[0])
        run.flush()
        return type(self).forward(self, *map(run.value, args), **kwargs)

    return checked


def _find(cls: type[nn.Module]) -> Forward | None:
    if squeeze_excite.is_squeeze_excite(cls):
        return _squeeze_excite
    # By name, so that none of these libraries has to be installed.
    match cls.__module__, cls.__name__:
        case "timm.layers.norm_act", "BatchNormAct2d":
            return _norm_act(nn.BatchNorm2d)
        case "timm.layers.norm_act", "SyncBatchNormAct":
            return _norm_act(nn.SyncBatchNorm)
        case "timm.layers.norm_act", "FrozenBatchNormAct2d":
            return _norm_act(sys.modules[cls.__module__].FrozenBatchNorm2d)
        case "timm.layers.norm_act", "GroupNormAct" | "GroupNorm1Act":
            return _norm_act(nn.GroupNorm)
        case "transformers.models.bit.modeling_bit", "BitGroupNormActivation":
            return _norm_act(nn.GroupNorm, ("activation",))
        case "timm.layers.drop", "DropPath":
            return _stochastic_depth("drop_prob")
        case "torchvision.ops.stochastic_depth", "StochasticDepth":
            return _stochastic_depth("p")
    return None


def _squeeze_excite(self: nn.Module, run: Run, x: Any) -> Any:
    x, y = run.finish(x), None
    if is_dense(x) and has_usual_layout(x) and squeeze_excite.obstacle(self) is None:
        y = unless_refused(squeeze_excite.try_fused, self, x)
    return type(self).forward(self, x) if y is None else y


def _norm_act(kind: type[nn.Module], after: tuple[str, ...] = ("drop", "act")) -> Forward:
    """For a norm of the class `kind` that goes on to call its children `after`."""

    def forward(self: Any, run: Run, x: Any) -> Any:
        x, layers = run.finish(x), children(self)
        is_usual = is_dense(x) and x.dim() == 4 and after[0] in layers and after[-1] in layers
        # timm's "fast" norms keep half precision under autocast, where torch's would widen.
        is_fast = self.__dict__.get("_fast_norm")
        if not is_usual or is_fast or is_patched(type(self)) or is_patched(kind):
            return type(self).forward(self, x)
        x = run.defer(self, x, kind)
        for name in after:
            x = run.call(layers[name], x)
        return x

    return forward


def _stochastic_depth(probability: str) -> Forward:
    def forward(self: Any, run: Run, x: Any) -> Any:
        if drops_nothing(getattr(self, probability), self.training) and not is_patched(type(self)):
            return x
        return type(self).forward(self, run.finish(x))

    return forward
