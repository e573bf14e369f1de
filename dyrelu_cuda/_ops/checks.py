"""Argument checks, with messages that name what was given and what is needed."""

from math import inf
from numbers import Integral, Real

import torch
from torch import Tensor

_LOWEST = -inf
DTYPES = frozenset((torch.float32, torch.float16, torch.bfloat16, torch.float64))


def floating(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {tensor.dtype}")


def feature_map(x: Tensor) -> None:
    floating("x", x)
    if not 2 <= x.dim() <= 5:
        raise ValueError(
            f"x must have shape (N, C, *spatial) with 0 to 3 spatial dimensions, "
            f"got {tuple(x.shape)}"
        )


def beside(x: Tensor, name: str, tensor: Tensor) -> None:
    floating(name, tensor)
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, got {tensor.device}")


def shaped(x: Tensor, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    beside(x, name, tensor)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape} for x of shape {tuple(x.shape)}, "
            f"got {tuple(tensor.shape)}"
        )


def channels(x: Tensor, expected: int) -> None:
    if x.dim() < 2 or x.shape[1] != expected:
        raise ValueError(
            f"x must have {expected} channels in dimension 1, got shape {tuple(x.shape)}"
        )


def choice(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        others = ", ".join(map(repr, choices[:-1]))
        raise ValueError(f"{name} must be {others} or {choices[-1]!r}, got {value!r}")
    return value


def number(name: str, value: float) -> float:
    """`value` as a finite float."""
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    if not _LOWEST < value < inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return value


def positive(name: str, value: float) -> float:
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return float(value)


def count(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value
