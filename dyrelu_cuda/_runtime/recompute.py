"""Saved-tensor hooks that drop each fused op's output, for backward to make it again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from .._ops.op import Tensors
from . import internals
from .autograd import Settings
from .saved import Kept, Packed, Replayed, Saved, View

# How many ops in a row may be replayed for one tensor. Two reach through squeeze-and-excitation.
# Without a limit, a residual block would need all the blocks before it at once.
_MAX_DEPTH = 2

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


class _Output(NamedTuple):
    replayed: Replayed
    dtype: torch.dtype
    stream: object


class Recomputation:
    """The pack hook, for one call of a model."""

    def __init__(self, outer: Hooks | None) -> None:
        self._outer = outer  # Torch calls only the innermost hooks, so these get what we keep.
        self._outputs: WeakKeyDictionary[UntypedStorage, _Output] = WeakKeyDictionary()

    def offer(self, y: Tensor, settings: Settings, tensors: Tensors) -> None:
        """Takes note of the output that `FusedActivation` has just made under these hooks."""
        kernels, op, norm = settings
        statistics, saved, x, *inputs = internals.packed_tensors(y)
        residual = inputs[-1] if norm else None
        if residual and kernels.gradient_from_output:  # The op itself keeps y.
            return
        sources = x, residual, statistics, saved
        replayed = Replayed(kernels, op, norm.options if norm else None, tensors, sources)
        if replayed.depth <= _MAX_DEPTH:
            internals.watch_for_writes(y)
            self._outputs[y.untyped_storage()] = _Output(replayed, y.dtype, _stream_of(y))

    def __call__(self, tensor: Tensor) -> Saved:
        if internals.is_dense(tensor) and (output := self._outputs.get(tensor.untyped_storage())):
            is_same = tensor.dtype == output.dtype and internals.is_unwritten(tensor)
            if is_same and _stream_of(tensor) == output.stream:
                return View(output.replayed, tensor)
            self._forget(tensor.untyped_storage())
        if self._outer is None:
            return Kept(tensor)
        pack, unpack = self._outer
        return Packed(pack(tensor), unpack)

    def finish(self) -> None:
        for storage in list(self._outputs):
            self._forget(storage)

    def _forget(self, storage: UntypedStorage) -> None:
        del self._outputs[storage]
        internals.stop_watching(storage)  # Or `record_stream` would not recognise the memory.


def can_begin() -> bool:
    """False if it has begun already, or if there would be no output to drop."""
    if not (internals.is_plain_eager() and torch.is_grad_enabled()):
        return False
    hooks = internals.innermost_hooks(False)
    return internals.allows_hooks() and not (hooks and type(hooks[0]) is Recomputation)


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    """Outputs are dropped only where they were made under the very same hooks.

    So a checkpointed region saves the same tensors in both its runs, whoever made its input.
    """
    pack = Recomputation(internals.innermost_hooks(False))
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.read()):
            yield
    finally:
        pack.finish()


def _stream_of(tensor: Tensor) -> object:
    """Backward runs each layer on its forward's stream, and no other would wait for a replay."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
