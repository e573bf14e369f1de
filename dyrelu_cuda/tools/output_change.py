"""Measure what an edit of a model would do to its prediction, without making the edit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .fusion import unfuse
from .sandbox import sandbox
from .trial_run import Watcher, dense_tensors


def describe_change(model: nn.Module, example_input: Any, edit: Callable[[], None]) -> str | None:
    """How the output in eval mode changes, or None if rounding would explain it."""
    before = _predict(model, example_input)
    with sandbox(model, example_input):
        edit()
        after = _predict(model, example_input)
    if [old.shape for old in before] != [new.shape for new in after]:
        return "in shape"
    errors = [_relative_error(old, new) for old, new in zip(before, after, strict=True)]
    # Many layers amplify rounding, so half the digits are left to it.
    beyond = [e for e, old in zip(errors, before, strict=True) if e > _coarsest_eps(old) ** 0.5]
    return f"by {max(beyond):.2g} (relative L2)" if beyond else None


def _predict(model: nn.Module, example_input: Any) -> list[Tensor]:
    with sandbox(model, example_input):
        output = Watcher().run_once(unfuse(model), example_input)
    return [y for y in dense_tensors(output) if y.is_floating_point() and not y.is_meta]


def _relative_error(old: Tensor, new: Tensor) -> float:
    """Over the elements that were finite. It is NaN where all of them are 0 both times."""
    old, new = (y[old.isfinite()].cpu().double() for y in (old, new))
    return float((new - old).nan_to_num(torch.inf).norm() / old.norm())


def _coarsest_eps(output: Tensor) -> float:
    """On a GPU, float32 convolutions round to TF32, whose precision is float16's."""
    is_tf32 = output.is_cuda and output.dtype == torch.float32
    return torch.finfo(torch.float16 if is_tf32 else output.dtype).eps
