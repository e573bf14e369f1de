"""What stands in the autograd graph for a saved tensor while outputs are being recomputed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._ops.norm import NormOptions
from .._ops.op import Op, Tensors
from .internals import edit_count


class Saved(ABC):
    """A tensor that backward fetches once, and holds only until its last reader has had it."""

    depth = 0  # The longest row of replays that it takes.
    readers = 1
    _reads = 0
    _fetched: Tensor | None = None

    def read(self) -> Tensor:
        tensor = self._fetched
        tensor = self._fetch() if tensor is None else tensor
        self._reads += 1
        self._fetched = tensor if self._reads % self.readers else None
        return tensor

    @abstractmethod
    def _fetch(self) -> Tensor: ...


class Kept(Saved):
    """The tensor itself. Autograd leaves its check for edits in place to whoever has hooks."""

    def __init__(self, tensor: Tensor) -> None:
        # An op's own output would form a cycle with the graph, which nothing frees.
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._edits = edit_count(tensor)

    def read(self) -> Tensor:
        return self._fetch()  # Every reader checks anew.

    def _fetch(self) -> Tensor:
        tensor = self._tensor
        if edit_count(tensor) != self._edits:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at "
                f"version {edit_count(tensor)}; expected version {self._edits} instead"
            )
        return tensor


class Packed(Saved):
    """What somebody else's pack hook made of the tensor."""

    def __init__(self, packed: Any, unpack: Callable[[Any], Tensor]) -> None:
        self._packed, self._unpack = packed, unpack

    def _fetch(self) -> Tensor:
        return self._unpack(self._packed)


class Replayed(Saved):
    """A fused op's output, made again from what that op has saved for its own backward."""

    readers = 0

    def __init__(
        self,
        kernels: Any,
        op: Op,
        norm: NormOptions | None,
        tensors: Tensors,
        sources: tuple[Any, ...],  # x, the residual, the statistics and the saved tables, or None
    ) -> None:
        self._kernels, self._op, self._norm, self._sources = kernels, op, norm, sources
        # FSDP may have freed a parameter's memory when a later layer's backward needs the output.
        if op.replay_reads_tensors:
            tensors = tuple(None if t is None else t.detach().clone() for t in tensors)
        self._tensors = tensors
        self.depth = 1 + max(source.depth for source in sources if source)

    def add_reader(self) -> None:
        if not self.readers:
            for source in filter(None, self._sources):
                source.readers += 1
        self.readers += 1

    def _fetch(self) -> Tensor:
        x, *others = (source and source.read() for source in self._sources)
        return self._op.replay(self._kernels, (x, self._norm, *others), self._tensors)  # type: ignore[arg-type]


class View(Saved):
    """One layer's view of a replayed output: the whole of it, a slice, or another shape."""

    def __init__(self, output: Replayed, tensor: Tensor) -> None:
        output.add_reader()
        self._output, self.depth = output, output.depth
        self._geometry = tensor.shape, tensor.stride(), tensor.storage_offset()

    def _fetch(self) -> Tensor:
        return self._output.read().as_strided(*self._geometry)
