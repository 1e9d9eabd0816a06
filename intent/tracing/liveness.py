"""Which variables a statement binds, and which are read after it. Only those become results of control flow."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

Names: TypeAlias = frozenset[str]
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
NOTHING: Names = frozenset()


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of one scope. Inner functions and classes are listed but not entered."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)


def bound(roots: Iterable[ast.AST]) -> Names:
    names: set[str] = set()
    for node in own_nodes(roots):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                names.add(name)
            case ast.MatchMapping(rest=str(name)):
                names.add(name)
    return frozenset(names)


def read(roots: Iterable[ast.AST]) -> Names:
    names: set[str] = set()
    for node in (node for root in roots for node in ast.walk(root)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.Nonlocal):
            names.update(node.names)
    return frozenset(names)


def jumps(statement: ast.AST, in_loop: bool = False) -> bool:
    """Whether a `return`, `break` or `continue` may leave the statement."""
    if isinstance(statement, ast.Return) or (isinstance(statement, ast.Break | ast.Continue) and not in_loop):
        return True
    if isinstance(statement, (*SCOPES, ast.expr)):
        return False
    body = statement.body if isinstance(statement, ast.For | ast.While) else ()
    return any(jumps(part, in_loop or part in body) for part in ast.iter_child_nodes(statement))


def blocks(statement: ast.stmt) -> Iterator[tuple[ast.AST, str]]:
    """The owners and field names of the statement lists directly inside a `try`, `with` or `match`."""
    for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield from ((owner, field) for field in ("body", "orelse") if getattr(owner, field, None))


class LiveNames:
    """A backward pass over structured code."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.after: dict[ast.stmt, Names] = {}
        """What may be read after a statement, by the code that follows or by the target of a jump inside it."""
        self.head: dict[ast.stmt, Names] = {}
        """What may be read after an iteration of a loop."""
        self._exposed: dict[ast.stmt, Names] = {}
        self._block(body, NOTHING, NOTHING, record=True)

    def _block(self, body: Sequence[ast.stmt], live: Names, target: Names, record: bool) -> Names:
        jumped = [jumps(statement) for statement in body]
        for position in reversed(range(len(body))):
            if record:
                self.after[body[position]] = live | target if any(jumped[: position + 1]) else live
            live = self._statement(body[position], live, target, record)
        return live

    def _statement(self, node: ast.stmt, live: Names, target: Names, record: bool) -> Names:
        match node:
            case ast.Break() | ast.Continue():
                return target
            case ast.Return():
                return read([node])
            case ast.If():
                arms = [self._block(arm, live, target, record) for arm in (node.body, node.orelse)]
                return read([node.test]).union(*arms)
            case ast.For() | ast.While():
                if node not in self._exposed:
                    inside = self._block(node.body, NOTHING, NOTHING, record=False)
                    own = inside - bound([node.target]) if isinstance(node, ast.For) else inside | read([node.test])
                    self._exposed[node] = own
                head = self._exposed[node] | live | self._block(node.orelse, live, target, record)
                if record:
                    self.head[node] = head
                    self._block(node.body, head, head, record)
                return head | read([node.iter, node.target]) if isinstance(node, ast.For) else head
            case ast.Try() | ast.TryStar() | ast.With() | ast.Match():
                live = live | read([node]) | target
                for owner, field in blocks(node) if record else ():
                    self._block(getattr(owner, field), live, target, record)
                return live
            case ast.AnnAssign(value=None):
                return live
        return (live - bound([node])) | read([node])
