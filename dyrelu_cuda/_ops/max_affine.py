"""A maximum of lines whose coefficients the caller supplies."""

from typing import Any

from torch import Tensor

from .. import _defaults as default
from .. import reference
from . import checks as check
from .activations import DYNAMIC_FORM_FUNCTORS, MAX_AFFINE_FUNCTORS
from .norm import Norm
from .op import BackwardCall, Op, ReplayCall, Results, Tensors


class MaxAffine(Op):
    """Its tensors are the slopes, the intercepts or None, and the attention or None."""

    name = "max_affine"

    def __init__(self, k: int, base: str) -> None:
        self.k, self.base = k, base
        self.functor = functor_for(k, base)

    def arguments(self) -> tuple[Any, ...]:
        return self.k, self.base

    def check(self, x: Tensor, *tensors: Any) -> None:
        slopes, intercepts, attention = tensors
        check.feature_map(x)
        _check_table(x, "slopes", slopes)
        if intercepts is not None:
            _check_table(x, "intercepts", intercepts)
            if intercepts.shape[2] != self.k:
                raise ValueError(
                    f"intercepts must have {self.k} pieces like slopes, got {intercepts.shape[2]}"
                )
        if attention is not None:
            check.shaped(x, "attention", attention, (x.shape[0], 1, *x.shape[2:]))

    def reference(self, x: Tensor, *tensors: Any) -> Tensor:
        return reference.max_affine(x, *tensors, base=self.base)

    def forward(
        self, kernels: Any, x: Tensor, norm: Norm | None, residual: Tensor | None, tensors: Tensors
    ) -> Results:
        return kernels.max_affine_forward(x, norm, residual, *tensors)

    def replay(self, kernels: Any, call: ReplayCall, tensors: Tensors) -> Tensor:
        return kernels.max_affine_replay(*call, *tensors)

    def backward(self, kernels: Any, call: BackwardCall, tensors: Tensors) -> list[Tensor | None]:
        return kernels.max_affine_backward(*call, *tensors)

    def takes_norm(self, tensors: Tensors) -> bool:
        return tensors[2] is None


def bind(
    slopes: Tensor,
    intercepts: Tensor | None = None,
    attention: Tensor | None = None,
    *,
    base: str = default.BASE,
) -> tuple[MaxAffine, Tensors]:
    check.floating("slopes", slopes)
    if slopes.dim() != 3:
        raise ValueError(f"slopes must have shape (N or 1, C or 1, K), got {tuple(slopes.shape)}")
    # len() of a range, since int() of a traced size warns, and a symbolic one must become a number.
    return MaxAffine(len(range(slopes.shape[2])), base), (slopes, intercepts, attention)


def functor_for(k: int, base: str) -> str:
    if check.choice("base", base, "relu", *DYNAMIC_FORM_FUNCTORS) != "relu":
        if k != 2:
            raise ValueError(f"the base {base!r} needs k=2 pieces, got {k}")
        return DYNAMIC_FORM_FUNCTORS[base]
    if k not in MAX_AFFINE_FUNCTORS:
        most = max(MAX_AFFINE_FUNCTORS)
        raise ValueError(f"the number of pieces, k, must be from 1 to {most}, got {k}")
    return MAX_AFFINE_FUNCTORS[k]


def _check_table(x: Tensor, name: str, table: Tensor) -> None:
    check.beside(x, name, table)
    if table.dim() != 3 or any(
        table.shape[d] != 1 and table.shape[d] != x.shape[d] for d in (0, 1)
    ):
        raise ValueError(
            f"{name} must have shape ({x.shape[0]} or 1, {x.shape[1]} or 1, K) "
            f"for x of shape {tuple(x.shape)}, got {tuple(table.shape)}"
        )
