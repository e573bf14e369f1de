"""What the runtime needs from each family of ops."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from .norm import Norm, NormOptions

Tensors = tuple[Any, ...]  # An op's own tensors, in a fixed order. An optional one may be None.
# The output, the norm's statistics if there is a norm, and the op's saved tables if it has any.
Results = tuple[Tensor, Tensor | None, Tensor | None]
# The arguments of every native replay entry that come before the op's own: x, the norm's options,
# the residual, the statistics and the saved tables.
ReplayCall = tuple[Tensor, NormOptions | None, Tensor | None, Tensor | None, Tensor | None]
# The same for a backward entry: the output's gradient, those five, and which inputs need one.
BackwardCall = tuple[
    Tensor,
    Tensor,
    NormOptions | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    tuple[bool, ...],
]


class Op(ABC):
    """An activation with its options, which are checked when it is made and never change."""

    name: str
    functor: str  # The C++ type in csrc/math/activations.h whose kernels it runs on.
    replay_reads_tensors = True  # If not, it needs only their shapes.

    @abstractmethod
    def arguments(self) -> tuple[Any, ...]:
        """Plain literals from which the constructor makes an equal op."""

    @abstractmethod
    def check(self, x: Tensor, *tensors: Any) -> None:
        """Raises for the tensors that the native entries refuse, in the user's own terms.

        It takes longer than they do, so it runs only for a call that they refuse or do not get.
        """

    @abstractmethod
    def reference(self, x: Tensor, *tensors: Any) -> Tensor: ...

    @abstractmethod
    def forward(
        self, kernels: Any, x: Tensor, norm: Norm | None, residual: Tensor | None, tensors: Tensors
    ) -> Results: ...

    @abstractmethod
    def replay(self, kernels: Any, call: ReplayCall, tensors: Tensors) -> Tensor:
        """An earlier forward's output again, bit for bit, in one sweep."""

    @abstractmethod
    def backward(self, kernels: Any, call: BackwardCall, tensors: Tensors) -> list[Tensor | None]:
        """The gradients of x, `tensors` and, with a norm, its weight and bias and the residual."""

    def saved_size(self, x: Tensor, has_norm: bool, *tensors: Any) -> int | None:
        """How many numbers its saved tables hold, if it has any."""
        return None

    def takes_norm(self, tensors: Tensors) -> bool:
        """Whether it has kernels that run a norm before it."""
        return True
