"""A method that is set on one module instance, so that the module's class can stay as it is."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from .._runtime.internals import calls_forward_only


@dataclass(frozen=True)
class Method:
    """What runs in place of a class's method, for as long as that method stays the same."""

    name: str
    original: FunctionType
    code: CodeType  # reloaders swap it inside the function
    # The method without fusion: `original`, unless `replace_activations` had to change it.
    plain: Callable[..., Any]
    # Called as `lazy(module, run, x, ...)`, where `x` and the result may be pending.
    lazy: Callable[..., Any] | None
    recomputes: bool

    def is_current(self, module: nn.Module) -> bool:
        function = getattr(type(module), self.name)
        return function is self.original and function.__code__ is self.code


class Binding:
    """Ties a method to its module. Weakly, or a deleted model would wait for the collector."""

    def __init__(self, module: nn.Module, method: Method | None) -> None:
        self.reference = weakref.ref(module)
        self.method = method

    def module(self) -> nn.Module:
        module = self.reference()
        if module is None:
            raise ReferenceError(
                "a method of a converted module was called after the module was deleted; "
                "keep the module, not only its method"
            )
        return module


class Override(functools.partial[Any]):
    """`function` bound to a `Binding`. Dynamo and `torch.export` understand a partial.

    The rest makes it pass for a bound method with libraries that inspect or wrap `forward`.
    """

    name: str  # of the attribute that it was made for
    plan: tuple[Any, ...]
    restore: Callable[..., Any]  # `restore(module, plan, name)` makes it anew when it is loaded

    def bound_to(self, module: nn.Module) -> "Override":
        twin = Override(self.func, Binding(module, self.args[0].method))
        vars(twin).update(vars(self))
        return twin

    @property
    def __self__(self) -> nn.Module:
        return self.args[0].module()

    @property
    def __func__(self) -> Callable[..., Any]:
        return self.func

    @property
    def __wrapped__(self) -> MethodType:
        method = self.args[0].method
        return MethodType(method.plain if method else self.func, self.__self__)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__globals__", "__annotations__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.restore, (self.__self__, self.plan, self.name)


def binding_of(value: Any) -> Binding | None:
    """Not `type(value) is Override`, because to Dynamo it is a plain partial."""
    if isinstance(value, functools.partial) and value.args and type(value.args[0]) is Binding:
        return value.args[0]
    return None


def lazy_method(callee: Any, recomputing: bool) -> tuple[Callable[..., Any], nn.Module] | None:
    """The `Method.lazy` that does all that calling `callee` would, and the module to give it."""
    is_module = isinstance(callee, nn.Module)
    binding = binding_of(callee.__dict__.get("forward") if is_module else callee)
    if binding is None or (is_module and not calls_forward_only(callee)):
        return None
    module, method = binding.reference(), binding.method
    if module is None or method is None or method.lazy is None or not method.is_current(module):
        return None
    # Recomputation begins where a method is entered in the usual way.
    return None if method.recomputes and not recomputing else (method.lazy, module)
