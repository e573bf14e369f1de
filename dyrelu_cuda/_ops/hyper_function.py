"""The two linear layers with which DY-ReLU and squeeze-and-excitation compute their gate."""

import math

from torch import Tensor

from . import checks as check


def check_weights(x: Tensor, fc1_weight: Tensor, fc2_weight: Tensor, terms: int) -> None:
    """fc2 makes `terms` numbers for the whole sample, or for each of its channels."""
    check.feature_map(x)
    for name, weight in (("fc1.weight", fc1_weight), ("fc2.weight", fc2_weight)):
        check.beside(x, name, weight)
        if weight.dim() < 2 or math.prod(weight.shape[2:]) != 1:
            raise ValueError(f"{name} must be a matrix, got shape {tuple(weight.shape)}")
    hidden, channels = fc1_weight.shape[:2]
    check.channels(x, channels)
    outputs, inputs = fc2_weight.shape[:2]
    if (outputs != terms and outputs != terms * channels) or inputs != hidden:
        raise ValueError(
            f"fc2.weight must have shape ({terms} or {terms * channels}, {hidden}), "
            f"got {tuple(fc2_weight.shape)}"
        )


def saved_per_sample(fc1_weight: Tensor, fc2_weight: Tensor) -> int:
    """The pooled channels, the hidden units and the gate."""
    return fc1_weight.shape[1] + fc1_weight.shape[0] + fc2_weight.shape[0]
