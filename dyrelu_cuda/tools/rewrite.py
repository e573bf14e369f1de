"""Rewrite a method so that its calls and additions go through a `Run`, which may put a norm off.

    out = self.bn(out)          out = run.call(self.bn, out)
    out += x                    out = run.iadd(out, run.value(x))
    taps.append(x)              run.flush() or taps.append(run.value(x))
    return self.act(out)        return run.call(self.act, out)

The rewriting decides nothing about fusion. It upholds two rules, on which `Run` relies:

- A pending value has one owner. It only ever sits in a local variable that no nested scope sees,
  and is handed on only by that variable's last read. Any other read gets the tensor.
- Whatever could change or observe state, unless it goes through `Run`, comes after `run.flush()`.
"""

import ast
from typing import Any

from .layers import FUNCTION_NAMES
from .liveness import last_reads
from .source import self_name

# Expressions that only look things up or test them.
_LOOKUPS = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List),
    *(ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp),
)
_QUESTIONS = ("getattr", "hasattr", "isinstance", "len", "is_scripting", "is_grad_enabled")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # a pending norm updates them
# These may run at any later time, so they stay as they are.
_DEFERRED_SCOPES = (ast.Lambda, ast.GeneratorExp, ast.ClassDef, ast.AsyncFunctionDef)
_SCOPES = (*_DEFERRED_SCOPES, ast.FunctionDef, ast.ListComp, ast.SetComp, ast.DictComp)
_SEE_LOCALS = ("locals", "vars", "eval", "exec", "breakpoint")


def add_run(method: ast.FunctionDef) -> bool:
    """Make `method(self, x, ...)` into `method(self, run, x, ...)`, or return False if unable.

    `x` and the result may then be pending values.
    """
    arguments = method.args
    named = [*arguments.posonlyargs, *arguments.args]
    if len(named) < 2 or not self_name(method) or not _can_rewrite(method):
        return False
    rewriter = _Rewriter(method, method, depth=0)
    method.body = rewriter.block(method.body)
    if named[1].arg not in rewriter.owners:
        method.body.insert(0, rewriter.unwrap(named[1].arg))
    if not arguments.posonlyargs:
        arguments.posonlyargs.append(arguments.args.pop(0))
    arguments.posonlyargs.insert(1, ast.arg(rewriter.run))
    return True


class _Rewriter(ast.NodeTransformer):
    """`flow` gives an expression whose result may be pending, `visit` one whose result is not."""

    def __init__(self, method: ast.FunctionDef, function: ast.FunctionDef, depth: int) -> None:
        """`function` is `method`, or one that is nested `depth` levels inside it."""
        self.method, self.depth = method, depth
        self.run = f"_dyrelu_run{depth}"
        self.module, self.variables = self_name(method), _variables(method)
        self.owners = _receivers(function) - _shared_names(function) - {self.module}
        self.last_reads = last_reads(function)

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [_placed(new, old) for old in statements for new in self.statement(old)]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        flush = ast.Expr(self.step("flush"))
        match node:
            case ast.Assign([ast.Name(name)], value) if name in self.owners:
                node.value = self.flow(value)
            case ast.AugAssign(ast.Name(name) as target, ast.Add(), value) if name in self.owners:
                total = self.step("iadd", self.read(target), self.flow(value))
                return [ast.Assign([target], total)]
            case ast.AugAssign(ast.Name(name)) if name in self.owners:
                return [flush, self.unwrap(name), self.visit(node)]
            case ast.Return(ast.expr() as value):
                node.value = (
                    self.step("finish", self.flow(value)) if self.depth else self.flow(value)
                )
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                node.test = self.visit(test)
                node.body, node.orelse = self.block(body), self.block(orelse)
            case ast.For(target, items, body, orelse):
                node.target, node.iter = self.visit(target), self.iterate(items)
                node.body, node.orelse = self.block(body), self.block(orelse)
            case ast.Match(subject, cases):
                node.subject = self.visit(subject)
                for case in cases:
                    case.guard = case.guard and self.visit(case.guard)
                    case.body = self.block(case.body)
            # A norm must run under the modes, and the handlers, that were around its call.
            case ast.With(items, body):
                node.items, node.body = [self.visit(item) for item in items], self.enclosed(body)
                return [flush, node]
            case ast.Try(body, handlers, orelse, finalbody):
                node.body, node.orelse = self.enclosed(body), self.block(orelse)
                node.finalbody = self.block(finalbody)
                for handler in handlers:
                    handler.type = handler.type and self.visit(handler.type)
                    handler.body = self.block(handler.body)
                return [flush, node]
            case ast.FunctionDef(body=body):
                if _can_rewrite(node):
                    inner = _Rewriter(self.method, node, self.depth + 1)
                    start = ast.Assign([ast.Name(inner.run, ast.Store())], self.step("fork"))
                    node.body = [_placed(start, node), *inner.enclosed(body)]
                return [flush, node]
            case (
                ast.Expr(ast.Constant()) | ast.Assert() | ast.Pass() | ast.Break() | ast.Continue()
            ):
                self.generic_visit(node)
            case _:
                return [flush, self.visit(node)]
        return [node]

    def flow(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name():
                return self.read(node)
            case ast.IfExp(test, body, orelse):
                return _placed(
                    ast.IfExp(self.visit(test), self.flow(body), self.flow(orelse)), node
                )
            case ast.BinOp(left, ast.Add(), right):
                return _placed(self.step("add", self.flow(left), self.flow(right)), node)
            case ast.Call(callee, [first, *rest], keywords) if self.may_be_layer(node):
                call = self.step("call", self.callee(callee), self.flow(first))
                call.args += map(self.visit, rest)
                call.keywords += map(self.visit, keywords)
                return _placed(call, node)
        return self.visit(node)

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(name, ast.Load()) if name in self.owners:
                return _placed(self.step("value", node), node)
            case ast.BinOp(op=ast.Add()):
                return _placed(self.step("finish", self.flow(node)), node)
            case ast.Call() if self.may_be_layer(node):
                return _placed(self.step("finish", self.flow(node)), node)
        if not isinstance(node, _DEFERRED_SCOPES):
            self.generic_visit(node)
        if isinstance(node, ast.expr) and _needs_flush(node):
            return _placed(ast.BoolOp(ast.Or(), [self.step("flush"), node]), node)
        return node

    def may_be_layer(self, call: ast.Call) -> bool:
        """Layers are reached through `self` or a variable, unless they are torch's functions."""
        root = _root(call.func)
        name: Any = getattr(call.func, "attr", root)
        if root is None or not call.args or _unpacks(call):
            return False
        # A private name would have to be mangled.
        return not name.startswith("__") if root in self.variables else name in FUNCTION_NAMES

    def callee(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Attribute(owner, name) if getattr(owner, "id", None) != self.module:
                return self.step("attribute", self.visit(owner), ast.Constant(name))
        return self.visit(node)

    def read(self, name: ast.Name) -> ast.expr:
        load = _placed(ast.Name(name.id, ast.Load()), name)
        return load if name in self.last_reads else self.visit(load)

    def iterate(self, items: ast.expr) -> ast.expr:
        match items:
            case ast.Call(ast.Name("enumerate" | "zip" as name), arguments) if not _unpacks(items):
                count = 1 if name == "enumerate" else len(arguments)
                arguments[:count] = map(self.iterate, arguments[:count])
                arguments[count:] = map(self.visit, arguments[count:])
                items.keywords = [self.visit(keyword) for keyword in items.keywords]
                return items
        return _placed(self.step("iterate", self.visit(items)), items)

    def enclosed(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """The block, with nothing left pending however it ends."""
        block = ast.Try(self.block(statements), [], [], [ast.Expr(self.step("flush"))])
        return [_placed(block, statements[0])]

    def unwrap(self, name: str) -> ast.stmt:
        return ast.Assign(
            [ast.Name(name, ast.Store())], self.step("value", ast.Name(name, ast.Load()))
        )

    def step(self, name: str, *arguments: ast.expr) -> ast.Call:
        method = ast.Attribute(ast.Name(self.run, ast.Load()), name, ast.Load())
        return ast.Call(method, list(arguments), [])


def _can_rewrite(function: ast.FunctionDef) -> bool:
    return not any(
        type(node).__name__ in ("Yield", "YieldFrom", "TryStar")
        or (isinstance(node, ast.Name) and node.id in _SEE_LOCALS)
        for node in ast.walk(function)
    )


def _shared_names(function: ast.FunctionDef) -> set[str]:
    """The names that the function has in common with another scope."""
    shared: set[str] = set()
    for node in (node for statement in function.body for node in ast.walk(statement)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            shared.update(node.names)
        elif isinstance(node, _SCOPES):
            shared.update(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))
            shared.update(inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg))
    return shared


def _variables(function: ast.FunctionDef) -> set[str]:
    """The names that the function, or a scope inside it, binds."""
    nodes = list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _receivers(function: ast.FunctionDef) -> set[str]:
    """The variables into which a pending value could flow."""
    names = {arg.arg for arg in (*function.args.posonlyargs, *function.args.args)[1:2]}
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name), ast.Add()):
                names.add(name)
    return names


def _root(node: ast.expr) -> str | None:
    """The `a` of `a.b[i].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _unpacks(node: ast.expr) -> bool:
    return any(isinstance(child, ast.Starred) for child in ast.iter_child_nodes(node))


def _needs_flush(node: ast.expr) -> bool:
    match node:
        case (
            ast.Starred()
            | ast.FormattedValue()
            | ast.Tuple(ctx=ast.Store())
            | ast.List(ctx=ast.Store())
        ):
            return False  # these cannot be wrapped, but what is around them is
        case ast.Attribute(attr=name, ctx=ast.Load()):
            return name in _STATISTICS
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _QUESTIONS:
            return False
    return not isinstance(node, _LOOKUPS) or _unpacks(node)


def _placed(new: Any, old: ast.AST) -> Any:
    return ast.copy_location(new, old)
