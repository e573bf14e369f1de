"""Find the reads of a local variable after which a function never reads that value again."""

import ast
from collections.abc import Iterator

Names = frozenset[str]


def last_reads(function: ast.FunctionDef) -> set[ast.Name]:
    """Some last reads may be missed. Holds for the variables that no nested scope mentions."""
    scanner = _Scanner()
    scanner.scan(function.body, Names(), Names(), Names())
    return scanner.last_reads


class _Scanner:
    def __init__(self) -> None:
        self.last_reads: set[ast.Name] = set()

    def scan(self, block: list[ast.stmt], live: Names, loop: Names, always: Names) -> Names:
        """Walk a block backwards, from the names live after it to those live before it.

        `loop` is live wherever `break` and `continue` lead, `always` wherever an exception does.
        """
        for statement in reversed(block):
            live = self._scan_statement(statement, live, loop, always)
        return live

    def _scan_statement(self, node: ast.stmt, live: Names, loop: Names, always: Names) -> Names:
        match node:
            case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
                self._record(node, (live - {name}) | always)
                return (live - {name}) | _reads(node)
            case ast.Return():
                self._record(node, always)
                return _reads(node)
            case ast.Expr() | ast.Assign():
                self._record(node, live | always)
            case ast.Break() | ast.Continue():
                return loop
            case ast.If(test, body, orelse):
                arms = (self.scan(arm, live, loop, always) for arm in (body, orelse))
                return _reads(test).union(*arms)
            case ast.Match(_, cases):
                arms = (self.scan(case.body, live, loop, always) for case in cases)
                return (live | _reads(node)).union(*arms)
            case ast.With(items, body):
                return live | _reads(*items) | self.scan(body, live, loop, always)
            case ast.For(_, header, body, orelse) | ast.While(header, body, orelse):
                live |= _reads(header) | self.scan(orelse, live, loop, always)
                live |= self.scan(body, live, live, always)
                # The second pass knows what the next iteration reads, and corrects the first.
                return live | self.scan(body, live, live, always)
            case ast.Try(body, handlers, orelse, finalbody):
                always |= _reads(*handlers, *finalbody) | (live | loop if handlers else Names())
                return always | self.scan(body + orelse, live, loop, always)
        return live | _reads(node)

    def _record(self, statement: ast.stmt, live: Names) -> None:
        for read in _read_nodes(statement):
            self.last_reads.discard(read)
            if read.id not in live and _most_mentions(statement, read.id) == 1:
                self.last_reads.add(read)


def _read_nodes(root: ast.AST) -> Iterator[ast.Name]:
    for node in ast.walk(root):
        match node:
            case ast.AugAssign(ast.Name() as name) | (ast.Name(ctx=ast.Load()) as name):
                yield name


def _reads(*nodes: ast.AST) -> Names:
    return Names(read.id for node in nodes for read in _read_nodes(node))


def _most_mentions(node: ast.AST, name: str) -> int:
    """How often one evaluation can read `name`: only one arm of `a if test else b` runs."""
    match node:
        case ast.Name(ctx=ast.Load()):
            return int(node.id == name)
        case ast.AugAssign(ast.Name(target), _, value):
            return int(target == name) + _most_mentions(value, name)
        case ast.IfExp(test, body, orelse):
            arms = (_most_mentions(arm, name) for arm in (body, orelse))
            return _most_mentions(test, name) + max(arms)
    return sum(_most_mentions(child, name) for child in ast.iter_child_nodes(node))
