"""List a module class's methods, and those among them that `forward` uses."""

import inspect
from collections.abc import Iterator
from types import FunctionType

from torch import nn

from .source import names_used


def methods(cls: type) -> dict[str, FunctionType]:
    """Return the plain methods that an instance can override, those that `forward` uses first."""
    resolved: dict[str, object] = {}
    for name, member in _members(cls):
        resolved.setdefault(name, member)
    plain = {name: member for name, member in resolved.items() if isinstance(member, FunctionType)}
    used = used_by_forward(cls)
    return dict(sorted(plain.items(), key=lambda item: item[1] not in used))


def used_by_forward(cls: type) -> set[FunctionType]:
    """Return `forward` and the methods it mentions, directly or through one another."""
    names = {"forward"}
    used: set[FunctionType] = set()
    members = [(name, _unwrapped(member)) for name, member in _members(cls)]
    while new := {f for name, f in members if name in names and isinstance(f, FunctionType)} - used:
        used |= new
        names.update(*map(names_used, new))
    return used


def _members(cls: type) -> Iterator[tuple[str, object]]:
    for base in cls.__mro__:
        if base not in nn.Module.__mro__:
            yield from ((name, member) for name, member in vars(base).items() if name != "__init__")


def _unwrapped(member: object) -> object:
    if isinstance(member, property):
        member = member.fget
    return inspect.unwrap(member) if isinstance(member, FunctionType) else member
