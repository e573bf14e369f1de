"""Notice when a module's class, or a function that its `forward` calls, has been patched.

A kernel stands in for what a library ships, so it must step aside when that has been replaced.
"""

import inspect
from collections.abc import Container, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from .internals import calls_forward_only, constant_when_compiled

# Each attribute that a `forward` looks up, as (owner, name, the library's own value).
Dependencies = tuple[tuple[Any, str, Any], ...]

_PATCHED = object()  # stands for a value that was not the library's own even when first seen
_watched: dict[type, Dependencies] = {}
_seen: dict[type, Dependencies] = {}


def runs_as_shipped(module: torch.nn.Module) -> bool:
    """Whether a call of this module would run its library's code, and nothing else."""
    is_replaced = "forward" in module.__dict__
    return not is_replaced and calls_forward_only(module) and not is_patched(type(module))


def is_patched(kind: type) -> bool:
    """Whether this class's `forward` would no longer run as its library shipped it."""
    dependencies = _watched.get(kind)
    return _is_patched_now(kind) if dependencies is None else _any_changed(dependencies)


def watch(kinds: Iterable[type]) -> None:
    """Let code that is already compiled notice a patch of these classes too. Call it on import."""
    _watched.update({kind: _seen[kind] for kind in kinds if not _is_patched_now(kind)})


def _any_changed(dependencies: Dependencies) -> bool:
    for owner, name, value in dependencies:  # noqa: SIM110 (a generator takes twice as long)
        if getattr(owner, name) is not value:
            return True
    return False


def comes_from(function: Any, libraries: Container[str]) -> bool:
    """Judged by the function's globals, which `functools.wraps` does not copy."""
    if isinstance(function, FunctionType):
        return _library(function.__globals__.get("__name__", "")) in libraries
    return isinstance(function, BuiltinFunctionType)


@constant_when_compiled
def _is_patched_now(kind: type) -> bool:
    if kind in _seen and not _any_changed(_seen[kind]):
        return False
    _seen[kind] = _dependencies(kind)
    return _any_changed(_seen[kind])


def _dependencies(kind: type) -> Dependencies:
    libraries = {_library(base.__module__) for base in kind.__mro__}
    found: dict[tuple[Any, str], Any] = {}
    queue = [(kind, "forward")]
    while queue:
        owner, name = queue.pop()
        if (owner, name) not in found:
            value = getattr(owner, name)
            found[owner, name] = value if comes_from(value, libraries) else _PATCHED
            # Our own modules run on the same kernels with a norm as without.
            if comes_from(value, libraries - {_library(__name__)}):
                queue += _lookups(value, kind)
    return tuple((owner, name, value) for (owner, name), value in found.items())


def _lookups(function: Any, kind: type) -> Iterator[tuple[Any, str]]:
    """The methods of `kind`, and the functions of torch and of its own file, that it names."""
    if not isinstance(function, FunctionType):
        return
    home, names = inspect.getmodule(function), function.__code__.co_names
    if home is F:  # F.relu calls torch.relu and torch.relu_. The rest checks arguments.
        owners: list[Any] = [torch]
        names = tuple(name for name in names if name.startswith(function.__name__))
    else:
        owners = [kind, home, *(m for name, m in (("F", F), ("torch", torch)) if name in names)]
    for name in names:
        for owner in owners:
            value = inspect.getattr_static(owner, name, None)
            # `x.float()` and `float(x)` name a method that every module has.
            if inspect.isroutine(value) and not hasattr(torch.nn.Module, name):
                yield owner, name


def _library(module: str) -> str:
    return module.partition(".")[0]
