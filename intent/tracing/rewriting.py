"""Rewrites a function's control flow into calls that act as plain Python on static values.

```
if x > 0:               def __arm0__():
    y = x                   nonlocal y
else:                       y = x
    break               def __arm1__():
out[i] = y                  __flow__.jump("break")
                        __flow__.branch(x > 0, __arm0__, __arm1__, live)
                        def __rest__():
                            out[i] = y
                        __flow__.guard(__rest__, live)
```

A jump sets a flag, and what follows it runs under a guard. Every variable becomes a cell, which `Flow` reads and
sets. Inner functions are left alone: they are rewritten when they are called.
"""

from __future__ import annotations
import __future__

import ast
import copy
import inspect
import warnings
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

from intent.tracing.liveness import SCOPES, LiveNames, blocks, bound, jumps, own_nodes, read
from intent.tracing.sources import Definition, parameter_names

HOOKS, FLOW = "__intent__", "__flow__"
BLOCK = "<block>"
"""The qualified name of the functions that stand for a part of the user's function."""
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_JUMPS = (ast.Return, ast.Break, ast.Continue)


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _names(names: Iterable[str]) -> ast.expr:
    return ast.Tuple([ast.Constant(name) for name in sorted(names)], ast.Load())


def _arguments(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _thunk(value: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(_arguments(), value), value)


def _first_line(node: Any, place: ast.stmt | ast.expr) -> Any:
    """Python reports a call at its last line, so generated calls span only the first line of what they replace."""
    node.lineno = node.end_lineno = place.lineno
    node.col_offset = place.col_offset
    node.end_col_offset = place.end_col_offset if place.end_lineno == place.lineno else place.col_offset
    return node


def _call(owner: str, method: str, place: ast.stmt | ast.expr, *args: ast.expr) -> ast.Call:
    return _first_line(ast.Call(ast.Attribute(_load(owner), method, ast.Load()), list(args), []), place)


def _do(method: str, place: ast.stmt, *args: ast.expr) -> ast.stmt:
    return _first_line(ast.Expr(_call(FLOW, method, place, *args)), place)


def _define(name: str, args: ast.arguments, body: list[ast.stmt], place: ast.stmt | ast.expr) -> ast.stmt:
    node: Any = ast.parse(f"def {name}(): pass").body[0]  # the fields of a definition differ between versions
    node.args, node.body = args, body or [ast.Pass()]
    return _first_line(node, place)


class _ExpressionRewriter(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, SCOPES):
            return node
        # An assignment expression would bind its name in the lambda that delays it.
        lazy = isinstance(node, ast.BoolOp | ast.IfExp) or (isinstance(node, ast.Compare) and len(node.ops) > 1)
        if lazy and any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
            return self.generic_visit(node)
        return super().visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        *others, result = map(self.visit, node.values)
        for value in reversed(others):
            result = _call(HOOKS, "both" if isinstance(node.op, ast.And) else "either", node, value, _thunk(result))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call(HOOKS, "negate", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _call(HOOKS, "conditional", node, node.test, _thunk(node.body), _thunk(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)

        def link(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
            if not isinstance(op, ast.In | ast.NotIn):
                return ast.copy_location(ast.Compare(left, [op], [right]), node)
            found = _call(HOOKS, "contains", node, left, right)
            return found if isinstance(op, ast.In) else _call(HOOKS, "negate", node, found)

        if len(node.ops) == 1:
            return link(node.left, node.ops[0], node.comparators[0])
        links = [
            ast.Tuple([ast.Lambda(_arguments("a", "b"), link(_load("a"), op, _load("b"))), _thunk(right)], ast.Load())
            for op, right in zip(node.ops, node.comparators)
        ]
        return _call(HOOKS, "chain", node, node.left, *links)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = _call(HOOKS, "callee", node.func, node.func)
        return node


def _absorb_rest(body: list[ast.stmt]) -> None:
    """`if c: return a` and what follows become one `if` and `else`, which needs no flag at run time."""
    for position, node in enumerate(body):
        if isinstance(node, ast.If) and not node.orelse and isinstance(node.body[-1], _JUMPS):
            node.orelse = body[position + 1 :]
            del body[position + 1 :]
        if isinstance(node, ast.If | ast.For | ast.While):
            _absorb_rest(node.body)
            _absorb_rest(node.orelse)


class _StatementRewriter:
    def __init__(self, definition: ast.FunctionDef) -> None:
        self.definition, body = definition, definition.body
        body.append(_first_line(ast.Return(None), body[-1]))
        _absorb_rest(body)
        self.liveness = LiveNames(body)
        self.expression = _ExpressionRewriter().visit
        own = list(own_nodes(body))
        self.globals = {name for node in own if isinstance(node, ast.Global) for name in node.names}
        self.outer = {name for node in own if isinstance(node, ast.Nonlocal) for name in node.names}
        self.variables = (bound(body) | self.outer | set(parameter_names(definition))) - self.globals
        inner = [node for node in own if isinstance(node, SCOPES)]
        self.captured = (read(inner) & self.variables) | self.outer
        self.shared = read(part for node in inner for part in ast.walk(node) if isinstance(part, ast.Nonlocal))

    def function(self) -> list[ast.stmt]:
        place = self.definition
        cells = _thunk(_first_line(ast.Tuple([_load(name) for name in sorted(self.variables)], ast.Load()), place))
        flow = _call(HOOKS, "Flow", place, cells, _names(self.captured))
        # A binding that never runs keeps each variable local to the function, though only blocks assign it.
        stores: list[ast.expr] = [ast.Name(name, ast.Store()) for name in sorted(self.variables)]
        return [
            *([ast.Nonlocal(sorted(self.outer))] if self.outer else []),
            *([ast.Global(sorted(self.globals))] if self.globals else []),
            *([ast.If(ast.Constant(False), [ast.Assign(stores, ast.Constant(None))], [])] if stores else []),
            ast.Assign([ast.Name(FLOW, ast.Store())], flow),
            _do("name", place, _names(parameter_names(place))),
            *self.block(place.body),
            ast.Return(_call(FLOW, "result", place)),
        ]

    def part(self, name: str, body: list[ast.stmt], place: ast.stmt, *parameters: str) -> ast.stmt:
        declared: list[ast.stmt] = [ast.Global(sorted(self.globals))] if self.globals else []
        if names := bound(body) & self.variables:
            declared.append(ast.Nonlocal(sorted(names)))
        return _define(name, _arguments(*parameters), declared + body, place)

    def live(self, names: frozenset[str]) -> ast.expr:
        return _names(names & self.variables)

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for position, node in enumerate(body):
            leaves = jumps(node)
            done += self.statement(node)
            if isinstance(node, _JUMPS):
                break
            if leaves and position + 1 < len(body):
                return done + self.guarded(body[position + 1 :])
        return done

    def guarded(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        rest = self.part("__rest__", self.block(body), body[0])
        return [rest, _do("guard", body[0], _load("__rest__"), self.live(self.liveness.after[body[-1]]))]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return [ast.copy_location(ast.Pass(), node)]
            case ast.Break() | ast.Continue():
                return [_do("jump", node, ast.Constant(type(node).__name__.lower()))]
            case ast.Return():
                return [_do("jump", node, ast.Constant("return"), self.expression(node.value or ast.Constant(None)))]
            case ast.If():
                arms = [self.part("__arm0__", self.block(node.body), node)]
                arms.append(self.part("__arm1__", self.block(node.orelse), node))
                args = self.expression(node.test), _load("__arm0__"), _load("__arm1__")
                return [*arms, _do("branch", node, *args, self.live(self.liveness.after[node]))]
            case ast.For() | ast.While():
                return self.loop(node)
            case ast.Try() | ast.TryStar() | ast.With() | ast.Match():
                for owner, field in list(blocks(node)):
                    setattr(owner, field, (self.guarded if field == "orelse" else self.block)(getattr(owner, field)))
                if not isinstance(node, ast.Try) or not node.handlers:
                    return [node]
                mark = f"__before{node.lineno}__"
                node.orelse.insert(0, _do("tried", node, _load(mark)))
                return [ast.Assign([ast.Name(mark, ast.Store())], _call(FLOW, "operations", node)), node]
            case ast.Raise():
                return [_do("raising", node), self.expression(node)]
            case ast.Assert():
                node.test = _call(HOOKS, "asserted", node, self.expression(node.test))
                return [node]
            case ast.AnnAssign(value=ast.expr() as value):
                return self.statement(ast.copy_location(ast.Assign([node.target], value), node))
            case ast.Assign() | ast.AugAssign():
                names = bound([node])
                stores = (part for part in own_nodes([node]) if isinstance(getattr(part, "ctx", None), ast.Store))
                outside = [f"the global '{name}'" for name in sorted(names & self.globals)]
                outside += [f"the attribute '{part.attr}'" for part in stores if isinstance(part, ast.Attribute)]
                checks = [_do("side_effect", node, ast.Constant(target)) for target in outside]
                return [*checks, self.expression(node), *([_do("name", node, self.live(names))] if names else [])]
        return [self.expression(node)]

    def loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        assigned = bound([node.target if isinstance(node, ast.For) else node.test, *node.body]) | self.shared
        sets = [self.live(names) for names in (assigned, self.liveness.head[node], self.liveness.after[node])]
        if isinstance(node, ast.For):
            names = self.live(bound([node.target]))
            first = [_first_line(ast.Assign([node.target], _load("__item__")), node), _do("name", node, names)]
            parts = [self.part("__body__", first + self.block(node.body), node, "__item__")]
            driver = self.expression(node.iter)
            if isinstance(node.iter, ast.Call):
                driver.func.func.attr = "iterated"
        else:
            test = ast.copy_location(ast.Return(self.expression(node.test)), node.test)
            parts = [self.part("__body__", self.block(node.body), node), self.part("__test__", [test], node)]
            driver = _load("__test__")
        otherwise: ast.expr = ast.Constant(None)
        if node.orelse:
            parts.append(self.part("__else__", self.block(node.orelse), node))
            otherwise = _load("__else__")
        hook = "for_loop" if isinstance(node, ast.For) else "while_loop"
        call = _call(HOOKS, hook, node, _load(FLOW), driver, _load("__body__"), otherwise, *sets)
        return [*parts, _first_line(ast.Expr(call), node)]


def _renamed(code: CodeType, name: str) -> CodeType:
    """Tracebacks show the blocks under the name of their function."""
    generated = code.co_name in ("__arm0__", "__arm1__", "__rest__", "__body__", "__test__", "__else__")
    constants = tuple(_renamed(part, name) if isinstance(part, CodeType) else part for part in code.co_consts)
    code = code.replace(co_consts=constants)
    return code.replace(co_name=name, co_qualname=BLOCK) if generated else code


def rewrite(definition: Definition, original: CodeType) -> CodeType | None:
    """Code with the same parameters and free variables, and `HOOKS` as one more; None where none can be made."""
    identifiers = (getattr(node, "attr", None) or getattr(node, "id", "") for node in ast.walk(definition))
    mangled = any(name.startswith("__") and not name.endswith("__") for name in identifiers)
    in_class = original.co_qualname.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")
    if original.co_flags & _SUSPENDS or "__class__" in original.co_freevars or (mangled and in_class):
        return None
    definition = copy.deepcopy(definition)
    if isinstance(definition, ast.Lambda):
        body: list[ast.stmt] = [
            ast.copy_location(ast.Return(_ExpressionRewriter().visit(definition.body)), definition.body)
        ]
    else:
        body = _StatementRewriter(definition).function()
    inner = _define("__function__", definition.args, body, definition)
    module = ast.Module([_define("__closure__", _arguments(HOOKS, *original.co_freevars), [inner], definition)], [])
    flags = original.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(ast.fix_missing_locations(module), original.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError:  # a jump out of `finally`
        return None
    for name in ("__closure__", "__function__"):
        code = next(part for part in code.co_consts if isinstance(part, CodeType) and part.co_name == name)
    return _renamed(code, original.co_name).replace(co_name=original.co_name, co_qualname=original.co_qualname)
