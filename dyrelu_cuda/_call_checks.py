"""Checks the tensors of a call, in the terms of the user's arguments.

The native ops refuse all that these do, in less time. So these run only for a call that they
have refused, or that goes another way.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _checks as check
from ._calls import Call


def check_tensors(x: Tensor, call: Call) -> None:
    op, tensors, numbers = call
    check.floating("x", x)
    if op == "dyrelu":
        _check_dyrelu(x, tensors, terms_per_group=len(numbers) - 5)
    elif op == "max_affine":
        _check_max_affine(x, *tensors)
    elif tensors:
        _check_parameter(x, check.PARAMETER_NAMES[op], tensors[0])


def _check_parameter(x: Tensor, name: str, value: Tensor) -> None:
    check.beside(x, name, value)
    shape = value.shape
    if len(shape) > 1:
        raise ValueError(f"{name} must have shape (1,) or (C,), got {tuple(shape)}")
    if shape and not torch.jit.is_tracing() and shape[0] != 1:
        check.channels(x, shape[0])


def _check_max_affine(
    x: Tensor, slopes: Tensor, intercepts: Tensor, attention: Tensor | None = None
) -> None:
    check.feature_map(x)
    for name, table in (("slopes", slopes), ("intercepts", intercepts)):
        check.beside(x, name, table)
        if table.dim() != 3 or any(
            table.shape[d] != 1 and table.shape[d] != x.shape[d] for d in (0, 1)
        ):
            raise ValueError(
                f"{name} must have shape ({x.shape[0]} or 1, {x.shape[1]} or 1, K) "
                f"for x of shape {tuple(x.shape)}, got {tuple(table.shape)}"
            )
    k = slopes.shape[2]
    check.pieces(k)
    if intercepts.shape[2] != k:
        raise ValueError(f"intercepts must have {k} pieces like slopes, got {intercepts.shape[2]}")
    if attention is not None:
        check.shaped(x, "attention", attention, (x.shape[0], 1, *x.shape[2:]))


def _check_dyrelu(x: Tensor, weights: Sequence[Tensor], terms_per_group: int) -> None:
    fc1_weight, fc1_bias, fc2_weight, fc2_bias, *attention_weight = weights
    check.feature_map(x)
    for name, weight in (("fc1.weight", fc1_weight), ("fc2.weight", fc2_weight)):
        check.beside(x, name, weight)
        if weight.dim() != 2:
            raise ValueError(f"{name} must be a matrix, got shape {tuple(weight.shape)}")
    hidden, channels = fc1_weight.shape
    check.channels(x, channels)
    check.shaped(x, "fc1.bias", fc1_bias, (hidden,))
    terms, shared, per_channel = fc2_weight.shape[0], terms_per_group, terms_per_group * channels
    if (terms != shared and terms != per_channel) or fc2_weight.shape[1] != hidden:
        raise ValueError(
            f"fc2.weight must have shape ({shared} or {per_channel}, {hidden}), "
            f"got {tuple(fc2_weight.shape)}"
        )
    check.shaped(x, "fc2.bias", fc2_bias, (terms,))
    if attention_weight:
        check.shaped(x, "attention.weight", attention_weight[0], (1, channels))
