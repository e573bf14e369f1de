"""Get a function's syntax tree, proven to be the code that runs, and compile it again."""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType


@dataclass
class Source:
    """A private copy of a function's syntax tree: edit `definition`, then `compile()`."""

    function: FunctionType
    definition: ast.FunctionDef
    # The whole top-level statement is compiled, so that `super()`, closures and private names
    # mean what they did. It is never executed.
    statement: ast.stmt

    def copy(self) -> "Source":
        return Source(self.function, *copy.deepcopy((self.definition, self.statement)))

    def compile(self) -> FunctionType:
        """The edited function. It keeps its file and lines, for tracebacks and debuggers."""
        old = self.function
        code = _compile([ast.fix_missing_locations(self.statement)], like=old.__code__)
        assert code is not None
        new = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, old.__closure__)
        new.__kwdefaults__ = old.__kwdefaults__
        functools.update_wrapper(new, old)
        del new.__dict__["__wrapped__"]  # whoever unwraps must not get the unedited function
        return new


def read(function: FunctionType) -> Source | None:
    """Return None if the source is missing, or no longer compiles to the running code."""
    code = function.__code__
    linecache.checkcache(code.co_filename)  # the file may have been edited and reloaded
    found = _locate(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))
    return Source(function, *found).copy() if found else None


def names_used(function: FunctionType) -> set[str]:
    """Return the attributes and globals that a function mentions. Needs no source."""
    return {name for code in _nested_code(function.__code__) for name in code.co_names}


def self_name(method: ast.FunctionDef) -> str | None:
    """The name of the first argument, if it means the module throughout the method."""
    arguments = [*method.args.posonlyargs, *method.args.args]
    name = arguments[0].arg if arguments else None
    bindings = sum(
        (isinstance(node, ast.arg) and node.arg == name)
        or (isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load))
        for node in ast.walk(method)
    )
    return name if bindings == 1 else None


@functools.lru_cache(maxsize=256)
def _locate(code: CodeType, text: str) -> tuple[ast.FunctionDef, ast.stmt] | None:
    statements = _parse(text)
    for statement in statements:
        for node in ast.walk(statement):
            if not (isinstance(node, ast.FunctionDef) and node.name == code.co_name):
                continue
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            # Notebooks compile each statement alone, imports a whole file; the bytecode differs.
            if first_line == code.co_firstlineno and any(
                _compile(unit, like=code) == code for unit in ([statement], statements)
            ):
                return node, statement
    return None


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the file's own warnings were shown on import
            return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _compile(statements: list[ast.stmt], like: CodeType) -> CodeType | None:
    """Compile the statements, and return the code of the function that stands where `like` did."""
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.Module(statements, type_ignores=[])
            module = compile(tree, like.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return None
    for code in _nested_code(module):
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
    return None


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
