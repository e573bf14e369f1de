"""Compiled blocks that always, or never, call our kernels, whatever the shipped thresholds say."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest import mock

from torch import Tensor, nn

from dyrelu_cuda._runtime import compiled


def threshold_set_to(elements: int | None) -> AbstractContextManager[object]:
    """Makes graphs that are traced meanwhile call the kernels from this size; with None, never."""
    return mock.patch.multiple(compiled, _smallest_for_kernel=lambda *_: elements)


# Dynamo reuses a graph for any module of the same types, so each choice has a type of its own.
class WithKernels(nn.Sequential):
    pass


class WithReference(nn.Sequential):
    pass


class Pinned(nn.Module):
    """Calls a compiled block, and so traces it, under the given threshold."""

    def __init__(self, block: Callable[[Tensor], Tensor], threshold: int | None) -> None:
        super().__init__()
        self.block = block
        self.threshold = threshold

    def forward(self, x: Tensor) -> Tensor:
        with threshold_set_to(self.threshold):
            return self.block(x)
