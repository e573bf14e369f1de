"""Find the places where a class's methods call a child, and give each place its own child."""

import ast
from collections.abc import Collection, Iterable, Sequence
from types import FunctionType

from .source import Source, names_used, read, self_name

# ("relu", "relu_1") makes the second call site of `self.relu` call `self.relu_1`.
Splits = tuple[tuple[str, ...], ...]


def read_callers(functions: Iterable[FunctionType], children: Collection[str]) -> list[Source]:
    """Read each function that mentions one of `children`, where its source can be had."""
    unique = dict.fromkeys(functions)  # one function can have two names
    sources = (read(f) for f in unique if not names_used(f).isdisjoint(children))
    return [source for source in sources if source and self_name(source.definition)]


def call_sites(method: ast.FunctionDef, child: str) -> list[ast.Attribute]:
    """Return the `self.child` of each `self.child(...)`, top to bottom and inner calls first."""
    owner = self_name(method)
    calls = [node for node in ast.walk(method) if isinstance(node, ast.Call)]
    sites = []
    for call in sorted(calls, key=lambda call: (call.end_lineno, call.end_col_offset)):
        match call.func:
            case ast.Attribute(ast.Name(name), attr) as site if (name, attr) == (owner, child):
                sites.append(site)
    return sites


def apply_splits(sources: Sequence[Source], splits: Splits, cls: type) -> None:
    for names in splits:
        sites = [site for source in sources for site in call_sites(source.definition, names[0])]
        if len(sites) != len(names):
            raise RuntimeError(
                f"{cls.__qualname__} was converted with {len(names)} calls of "
                f"self.{names[0]}, but {len(sites)} are found now: "
                f"the source of {cls.__module__} is missing or has changed"
            )
        for site, name in zip(sites, names, strict=True):
            site.attr = name


def most_sites_in_one_run(method: ast.FunctionDef, child: str) -> int:
    """Count the call sites on the path through `if` and `return` that has the most of them."""
    sites = set(call_sites(method, child))

    def count(node: ast.AST) -> int:
        return len(sites.intersection(ast.walk(node)))

    def most(block: list[ast.stmt], after: int) -> int:
        for statement in reversed(block):
            if isinstance(statement, ast.If):
                arms = (most(arm, after) for arm in (statement.body, statement.orelse))
                after = count(statement.test) + max(arms)
            else:
                after = count(statement) + (0 if isinstance(statement, ast.Return) else after)
        return after

    return most(method.body, 0)
