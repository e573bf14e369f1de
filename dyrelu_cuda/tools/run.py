"""Decide, while a rewritten method runs, which norm, residual and activation become one op.

A norm is not computed when it is called: its result is a `Pending`. An identity passes that on,
`+` attaches a residual, and an activation runs all three fused. At most one norm is pending, and
it is computed before anything runs that could tell the difference.
"""

import operator
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.internals import is_dense, only_inlined
from .._runtime.patches import runs_as_shipped
from ..modules.binding import BINDERS
from ..modules.norm_act import IDENTITY, activation_obstacle, is_like, try_fused
from ..modules.norms import TORCH_NORMS, reader_for
from . import layers
from .lone_activations import try_lone
from .override import lazy_method


class Pending:
    """`norm(x)`, or its sum with a residual, perhaps not computed yet."""

    residual: Tensor | None = None
    add: Callable[[Tensor, Tensor], Tensor]  # as the model wrote it
    residual_may_change = False
    value: Tensor | None = None
    is_private = True  # no code of the model's has had `value`

    def __init__(self, norm: nn.Module, x: Tensor, kind: type[nn.Module] | None) -> None:
        self.norm = norm
        self.x: Any = x
        self.kind = kind  # the class whose `forward` to run, if not the norm's own

    def compute(self) -> None:
        """For when no activation follows."""
        norm, x, residual = self.norm, self.x, self.residual
        self.x = self.residual = y = None
        if _gains_without_activation(norm, x):
            self.value = unless_refused(try_fused, norm, IDENTITY, x, (), residual, self.kind)
            if self.value is not None:
                return
        if isinstance(norm, nn.SyncBatchNorm):
            # Another rank may fuse this chain, and our collectives are not those of torch's module.
            y = unless_refused(try_fused, norm, IDENTITY, x, (), None, self.kind)
        if y is None:
            y = self.kind.forward(norm, x) if self.kind else norm(x)
        self.value = y if residual is None else self.add(y, residual)


class Run:
    """The state of one call of a fused method, shared with the fused methods that it calls."""

    def __init__(self, recomputes: bool) -> None:
        self.recomputes = recomputes
        self.pending: Pending | None = None
        # By id, the tensors that convolutions keep for backward, and so no working model edits.
        self.kept: dict[int, weakref.ref[Tensor]] = {}

    def fork(self) -> "Run":
        """For a nested function, which may be called at any later time."""
        return Run(self.recomputes)

    def flush(self) -> None:
        """Compute the pending norm, if there is one."""
        pending = self.pending
        if pending is not None:
            self.pending = None
            pending.compute()

    def value(self, x: Any) -> Any:
        """What `x` stands for. Another pending norm may stay pending."""
        if type(x) is not Pending:
            return x
        if x is self.pending:
            self.flush()
        if x.value is None:
            raise RuntimeError(
                "the model reads a norm's output after a `with` block suppressed an exception, "
                "but fuse has not kept it; call unfuse on that module"
            )
        x.is_private = False
        return x.value

    def finish(self, x: Any) -> Any:
        """What `x` stands for, with nothing left pending."""
        self.flush()
        return self.value(x)

    def defer(self, norm: nn.Module, x: Tensor, kind: type[nn.Module] | None = None) -> Pending:
        if self.pending is not None:
            self.flush()
        self.pending = Pending(norm, x, kind)
        return self.pending

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`, for `call`. Dynamo cannot tell the type of a method such as `x.view`."""
        callee = getattr(owner, name)
        # Nor, in torch 2.11, that of the class in `Function.apply`.
        is_known = name != "apply" and isinstance(owner, nn.Module | ModuleType)
        return callee if is_known else partial(callee)

    @only_inlined
    def call(self, callee: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`callee(x, *args, **kwargs)`."""
        kind = type(callee)
        y: Tensor | Pending | None
        if kind in layers.ORDINARY and self.pending is None and type(x) is not Pending:
            return callee(x, *args, **kwargs)
        if kind in layers.CONVOLUTIONS:
            return callee(self._before_convolution(callee, x), *args, **kwargs)

        if kind in BINDERS and kind is not nn.Identity:
            y = self._activate(callee, x, args) if type(x) is Pending and not kwargs else None
        elif kind not in TORCH_NORMS and (found := lazy_method(callee, self.recomputes)):
            lazy, module = found
            return lazy(module, self, x, *args, **kwargs)
        elif kind in TORCH_NORMS or reader_for(kind) is not None:
            x = self.value(x)
            can_defer = not args and not kwargs and is_dense(x) and runs_as_shipped(callee)
            y = self.defer(callee, x) if can_defer else None
        elif type(x) is not Pending:
            y = None
        elif layers.is_identity(callee, x.x if x.value is None else x.value, args, kwargs):
            y = x
        else:
            y = self._activate(layers.activation_for(callee, args, kwargs), x, ())
        if y is not None:
            return y

        x = self.value(x)
        if self.pending is not None and not layers.is_harmless(callee):
            self.flush()
        y = None if args or kwargs else try_lone(callee, x)
        return callee(x, *args, **kwargs) if y is None else y

    def add(self, a: Any, b: Any) -> Any:
        """`a + b`."""
        if self._attach(a, b, operator.add):
            return a
        if self._attach(b, a, _add_reversed):
            return b
        return self.finish(a) + self.value(b)

    def iadd(self, a: Any, b: Any) -> Any:
        """`a += b`. The overwriting can be dropped only where nobody else has `a`."""
        if self._attach(a, b, operator.iadd):
            return a
        if type(a) is Pending and a.is_private and self._attach(b, a, _iadd_reversed):
            return b
        a = self.finish(a)
        a += self.value(b)
        return a

    def iterate(self, items: Any) -> Any:
        """`items`, for a loop. A generator could do anything between two of them."""
        return items if layers.is_plain_collection(items) else self._flushing(items)

    def _flushing(self, items: Any) -> Iterator[Any]:
        self.flush()
        for item in items:
            yield item
            self.flush()

    def _before_convolution(self, conv: nn.Module, x: Any) -> Any:
        if type(x) is Pending:
            x = self.value(x)
        if self.pending is not None and not runs_as_shipped(conv):
            self.flush()
        if type(x) is Tensor and x.requires_grad and _keeps_tensors():
            self.kept[id(x)] = weakref.ref(x)
        return x

    def _activate(self, act: nn.Module | None, x: Pending, args: tuple[Any, ...]) -> Tensor | None:
        """The fused result, which uses `x` up; or None, with nothing changed."""
        if x is not self.pending or act is None:
            return None
        if activation_obstacle(act) is not None or layers.input_obstacle(x.norm, x.x) is not None:
            return None
        residual = x.residual
        # Unlike `+`, the fused op keeps the residual for backward; ReLU keeps its output instead.
        if residual is not None and x.residual_may_change and type(act) is not nn.ReLU:
            residual = residual.clone()
        self.pending = None  # so that nothing computes it again if this raises
        y = unless_refused(try_fused, x.norm, act, x.x, args, residual, x.kind)
        if y is None:
            self.pending = x
        else:
            x.x = x.residual = None
        return y

    def _attach(self, pending: Any, other: Any, add: Callable[..., Tensor]) -> bool:
        """Make `other` the residual of `pending`, or return False if the sum must be computed."""
        if type(pending) is not Pending or pending is not self.pending:
            return False
        is_private = type(other) is Pending and other.is_private
        term, earlier = self.value(other), pending.residual
        if not is_dense(term):
            return False
        # A sum is laid out like its first term, the fused result like the norm's input.
        if add in _REVERSED and term.is_contiguous() != pending.x.is_contiguous():
            return False
        if earlier is None:
            pending.residual, pending.add = term, add
            pending.residual_may_change = not is_private and self._may_change(term)
        elif is_like(term, earlier) and is_like(term, pending.x):
            pending.residual, pending.residual_may_change = earlier + term, False
        else:
            return False
        return True

    def _may_change(self, tensor: Tensor) -> bool:
        """Whether a model that works without us might write to it between now and backward."""
        if not _keeps_tensors():
            return False
        kept = self.kept.get(id(tensor))
        return kept is None or kept() is not tensor


def unless_refused(fused: Callable[..., Tensor | None], *arguments: Any) -> Tensor | None:
    """None for input that our ops refuse: the plain modules take it, or raise their own error."""
    try:
        return fused(*arguments)
    except (TypeError, ValueError):
        return None


def _gains_without_activation(norm: nn.Module, x: Tensor) -> bool:
    """Whether our op should run a norm alone. In training it could keep more than torch's."""
    is_inference = x.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return is_inference and layers.input_obstacle(norm, x) is None


def _keeps_tensors() -> bool:
    """Whether autograd keeps tensors as they are. A compiled graph has no edits in place."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def _add_reversed(y: Tensor, residual: Tensor) -> Tensor:
    return residual + y


def _iadd_reversed(y: Tensor, residual: Tensor) -> Tensor:
    residual += y
    return residual


_REVERSED = (_add_reversed, _iadd_reversed)
