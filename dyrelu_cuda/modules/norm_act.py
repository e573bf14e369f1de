"""A norm, a residual and an activation as one op."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.jit import is_tracing

from .._ops import pointwise
from .._runtime.internals import children
from .._runtime.patches import runs_as_shipped, watch
from .._runtime.router import run
from .binding import BINDERS
from .dyrelu import _DyReLU
from .max_affine import MaxAffine
from .norms import TORCH_NORMS, reader_for

IDENTITY = nn.Identity()
watch([*BINDERS, *TORCH_NORMS, nn.Linear])


class _NormAct(nn.Module):
    _norm_name: str

    def __init__(self, norm: nn.Module, channels: int, act: nn.Module) -> None:
        super().__init__()
        if not isinstance(act, tuple(BINDERS)):
            names = ", ".join(dict.fromkeys(kind.__name__ for kind in BINDERS))
            raise TypeError(f"act must be one of {names}, got {type(act).__name__}")
        own = getattr(act, "channels", None)
        if own not in (None, channels):
            raise ValueError(f"act must have {self._norm_name}'s {channels} channels, got {own}")
        self.add_module(self._norm_name, norm)
        self.act = act

    def forward(
        self,
        x: Tensor,
        slopes: Tensor | None = None,
        intercepts: Tensor | None = None,
        attention: Tensor | None = None,
        *,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`act(norm(x) + residual)`. The other three are for a `MaxAffine`."""
        parts = children(self)
        norm, act = parts[self._norm_name], parts["act"]
        if isinstance(act, MaxAffine):
            return norm_act(norm, act, x, slopes, intercepts, attention, residual=residual)
        # To torch.fx, every argument of the traced module is given.
        if not (slopes is intercepts is attention is None or isinstance(x, Proxy)):
            raise TypeError(f"{type(act).__name__} takes x alone; give a residual by keyword")
        return norm_act(norm, act, x, residual=residual)


class BatchNormAct(_NormAct):
    """`act(bn(x) + residual)` in fused kernels, which never keep the normalised tensor."""

    _norm_name = "bn"
    bn: nn.Module

    def __init__(self, bn: nn.Module, act: nn.Module) -> None:
        if isinstance(bn, nn.GroupNorm) or not any(map(reader_for, type(bn).__mro__)):
            raise TypeError(
                "bn must be a BatchNorm1d, 2d or 3d, a SyncBatchNorm or a FrozenBatchNorm2d, "
                f"got {type(bn).__name__}"
            )
        super().__init__(bn, getattr(bn, "num_features", None) or len(bn.weight), act)  # type: ignore[arg-type]


class GroupNormAct(_NormAct):
    """`act(norm(x) + residual)` in fused kernels, which never keep the normalised tensor."""

    _norm_name = "norm"
    norm: nn.GroupNorm

    def __init__(self, norm: nn.GroupNorm, act: nn.Module) -> None:
        if not isinstance(norm, nn.GroupNorm):
            raise TypeError(f"norm must be a GroupNorm, got {type(norm).__name__}")
        super().__init__(norm, norm.num_channels, act)


def norm_obstacle(norm: Any) -> str | None:
    """Why the kernels cannot stand in for a call of this norm as it is now, or None if they can."""
    if reader_for(type(norm)) is None:
        return f"{type(norm).__name__} is not a plain BatchNorm or GroupNorm"
    return None if runs_as_shipped(norm) else "the norm has hooks, or is patched"


def activation_obstacle(act: Any) -> str | None:
    if type(act) not in BINDERS:
        return f"{type(act).__name__} has no kernel after a norm"
    if not runs_as_shipped(act):
        return "the activation has hooks, or is patched"
    if isinstance(act, _DyReLU) and not act.has_plain_layers():
        return "the activation's linear layers are wrapped or have hooks"
    return None


def norm_act(norm: Any, act: Any, x: Tensor, *args: Any, residual: Any = None) -> Tensor:
    """`act(norm(x) + residual, *args)` for any two callables, fused as far as that is possible."""
    u = None
    if norm_obstacle(norm) is None and isinstance(x, Tensor) and not is_tracing():
        whole = activation_obstacle(act) is None
        y = try_fused(norm, act, x, args, residual) if whole else None
        if y is not None:
            return y
        _check_addition(x, residual)
        if residual is not None or not whole:
            u = try_fused(norm, IDENTITY, x)
    u = norm(x) if u is None else u
    return act(u if residual is None else _add_if_given(u, residual), *args)


def try_fused(
    norm: Any,
    act: Any,
    x: Tensor,
    args: tuple[Any, ...] = (),
    residual: Any = None,
    kind: type | None = None,
) -> Tensor | None:
    """`act(norm(x) + residual, *args)`, or None, with nothing changed, if the modules must run.

    Both are free of obstacles, and nothing is tracing. `kind` is the class to read `norm` as, if
    not its own.
    """
    read = reader_for(kind or type(norm))
    found = read(norm, x) if read else None
    if found is None:
        return None
    stage, x = found
    if residual is not None and not is_like(residual, x):
        return None
    op, tensors = BINDERS[type(act)](act, *args)
    if op.takes_norm(tensors):
        return run(x, op, tensors, stage, residual)
    op.check(x, *tensors)  # Before the norm updates its statistics.
    u = run(x, *pointwise.bind("identity"), stage, residual)
    return None if u is None else run(u, op, tensors)


def is_like(residual: Any, x: Tensor) -> bool:
    """Whether the kernels can add it to x as it is."""
    return (
        isinstance(residual, Tensor)
        and residual.dtype == x.dtype
        and residual.shape == x.shape
        and residual.device == x.device
        and residual.layout == x.layout
    )


def _check_addition(x: Tensor, residual: Any) -> None:
    """Raises now what adding the residual would raise after the norm has updated its statistics."""
    if not isinstance(residual, Tensor | int | float | None):
        raise TypeError(f"residual must be a tensor or a number, got {type(residual).__name__}")
    if isinstance(residual, Tensor):
        torch.broadcast_shapes(x.shape, residual.shape)
        if residual.device != x.device and (residual.dim() or not residual.is_cpu):
            raise ValueError(f"residual must be on x's device, {x.device}, got {residual.device}")


@torch.fx.wrap
def _add_if_given(u: Tensor, residual: Any) -> Tensor:
    """One node to torch.fx, which cannot know whether the traced module will get a residual."""
    return u if residual is None else u + residual
