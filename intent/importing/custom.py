"""Functions with a `custom_jvp`. One is imported if it and its rule are elementwise, and the rule gives the function's
own value and a tangent that is linear."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from intent.importing.arithmetic import ELEMENTWISE
from intent.importing.graph import Equation, Graph, Value, is_float
from intent.importing.origins import origin
from intent.importing.types import NotImportable, dtype_of
from lowering import build, ops
from lowering.ir.fingerprint import fingerprint
from lowering.ir.nodes import Node, Program, constant, postorder
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.types import Type, accumulator
from lowering.ops.custom import Rule

_PRODUCTS = {"mul": ops.MUL, "div": ops.DIV}
"""With no strong zeros, since the function or its caller may test for NaN."""
_CHECKED_ORDERS = 3
"""So many orders of a rule are imported at once. Others wait for a derivative that needs them, so in the rule's name
the Python functions that they will come from stand for them."""


def is_elementwise(equation: Equation) -> bool:
    if equation.name != "custom_jvp_call":
        return equation.name in ELEMENTWISE
    is_plain = len(equation.results) == 1 and not equation.params["num_consts"]
    return is_plain and _only_elementwise(Graph.of(equation.params["call_jaxpr"]))


def _only_elementwise(graph: Graph) -> bool:
    def is_stretch(equation: Equation) -> bool:
        if equation.name != "broadcast_in_dim":
            return False
        rank, dims = len(equation.results[0].shape), equation.params["broadcast_dimensions"]
        return tuple(dims) == tuple(range(rank - len(dims), rank))

    return not graph.captured() and all(is_elementwise(own) or is_stretch(own) for own in graph.equations)


def _outputs(graph: Graph, args: Sequence[Node], call: Callable[[Equation, Sequence[Node]], Node]) -> list[Node]:
    """Of an elementwise graph, whatever the shapes of the arguments. `call` imports the custom functions in it."""
    nodes = dict(zip(graph.inputs, args, strict=True))

    def read(values: Sequence[Value]) -> list[Node]:
        return [nodes[x] if x.number is None else build.const(x.number, dtype_of(x.aval.dtype)) for x in values]

    for equation in graph.equations:
        (result,), operands = equation.results, read(equation.operands)
        if equation.name in _PRODUCTS and is_float(result):
            nodes[result] = _PRODUCTS[equation.name](*(build.cast(x, dtype_of(result.aval.dtype)) for x in operands))
        elif equation.name in ELEMENTWISE:
            nodes[result] = ELEMENTWISE[equation.name](*operands, **equation.params)
        else:
            nodes[result] = operands[0] if equation.name == "broadcast_in_dim" else call(equation, operands)
    return read(graph.outputs)


def _value(call: Equation, args: Sequence[Node]) -> Node:
    return _outputs(Graph.of(call.params["call_jaxpr"]), args, _value)[0]


class _Bare(Rewriter):
    """Leaves out what only steers derivatives."""

    def visit(self, node: Node) -> Node:
        is_mark = node.op is ops.STOP_GRADIENT or isinstance(node.op, ops.CustomJVP)
        return self(node.args[0]) if is_mark else super().visit(node)


def _linear_steps(result: Node, tangents: Sequence[Node]) -> list[Node]:
    """The nodes that lead from the tangents to the result."""

    def is_nothing(x: Node) -> bool:
        return x in moving or not x.dtype.is_float or constant(x) == 0

    moving = dict.fromkeys(tangents)
    for node in postorder([result]):
        if any(flags := [arg in moving for arg in node.args]):
            adds_nothing = node.op in (ops.MUL, ops.DIV) or all(map(is_nothing, node.args))
            if not node.op.is_linear(flags) or not adds_nothing:
                raise NotImportable("this function's custom derivative is not linear in its tangent")
            moving[node] = None
    if not is_nothing(result):
        raise NotImportable("this function's custom derivative is not linear in its tangent")
    return list(moving)[len(tangents) :]


def _slope(result: Node, steps: Sequence[Node], tangent: Node) -> Node | None:
    """The other tangents are left out and not set to zero, since their factors may be infinite."""
    changes: dict[Node, Node | None] = {tangent: build.const(1, accumulator(tangent.dtype))}
    for node in steps:
        if not changes.keys().isdisjoint(node.args):
            changes[node] = node.op.tangent(node.args, node, [changes.get(arg) for arg in node.args])
    return changes.get(result)


class _Order(NamedTuple):
    """What a rule gives for scalar operands."""

    operands: list[Node]
    value: Node
    slopes: list[Node | None]


class _CustomCall:
    """A call of a custom function, whose rule is traced when it is first needed."""

    def __init__(self, equation: Equation, has_x64: bool) -> None:
        self.equation, self.has_x64 = equation, has_x64
        self.floats = [k for k, x in enumerate(equation.operands) if is_float(x)]

    @functools.cached_property
    def graph(self) -> Graph:
        """From the operands and the tangents of the floats among them, to the value and its tangent."""
        equation, types = self.equation, [own.aval for own in self.equation.operands]
        if equation.params["symbolic_zeros"]:
            raise NotImportable("this function's custom derivative asks which of its tangents are zero")

        def rule(arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
            def function(*moving: Any) -> Any:
                given = dict(zip(self.floats, moving))
                return equation.run([given.get(k, x) for k, x in enumerate(arrays)])[0]

            return jax.jvp(function, [arrays[k] for k in self.floats], tangents)

        try:
            with equation.original.ctx.manager, jax.enable_x64(self.has_x64):
                graph = Graph.of(jax.make_jaxpr(rule)(types, [types[k] for k in self.floats]))
        except Exception as error:  # the user's rule may raise anything, and JAX runs it only for a gradient
            raise NotImportable(f"this function's custom derivative raises {type(error).__name__}") from error
        if not _only_elementwise(graph):
            raise NotImportable("this function's custom derivative is not elementwise")
        return graph

    @functools.cached_property
    def inner(self) -> list[_CustomCall]:
        calls = (_CustomCall(own, self.has_x64) for own in self.graph.equations if own.name == "custom_jvp_call")
        return [own for own in calls if own.has_derivative]

    @property
    def has_derivative(self) -> bool:
        return bool(self.floats) and is_float(self.equation.results[0])

    def order(self, name: str) -> _Order:
        """The rules that it calls are named after it."""
        rules = {own.equation: _Imported(f"{name}.{k}", own) for k, own in enumerate(self.inner)}

        def call(equation: Equation, args: Sequence[Node]) -> Node:
            y = _value(equation, args)
            return ops.CustomJVP(rules[equation])(y, *args) if equation in rules else y

        params = [build.param(Type(dtype_of(x.aval.dtype))) for x in self.graph.inputs]
        operands, tangents = params[: -len(self.floats)], params[-len(self.floats) :]
        with build.setting(simplifying=True):
            value, change = _outputs(self.graph, params, call)
            bare = _Bare()
            if bare(value) is not bare(_value(self.equation, operands)):
                raise NotImportable("this function's custom derivative computes the value in another way")
            steps = _linear_steps(change, tangents)
            slopes = {k: _slope(change, steps, own) for k, own in zip(self.floats, tangents)}
        return _Order(operands, value, [slopes.get(k) for k in range(len(operands))])

    def described(self, orders: int) -> Any:
        operands, value, slopes = self.order("")
        body = build.region(operands, lambda *_: [value, *(own for own in slopes if own is not None)])
        later = [own.described(orders - 1) if orders > 1 else origin(own.equation) for own in self.inner]
        types = [x.dtype for x in operands]
        return fingerprint(Program("rule", (), (), body)), types, [own is None for own in slopes], later


class _Imported(Rule):
    call: _CustomCall

    def __new__(cls, name: str, call: _CustomCall) -> _Imported:
        rule = super().__new__(cls, name)
        rule.call = call
        return rule

    @functools.cached_property
    def order(self) -> _Order:
        return self.call.order(self)

    def at(self, node: Node, operands: Sequence[Node]) -> Node:
        return substitute([node], dict(zip(self.order.operands, operands, strict=True)))[0]

    def value(self, y: Node, operands: Sequence[Node]) -> Node:
        return self.at(self.order.value, operands)

    def slopes(self, operands: Sequence[Node], transposed: bool = False) -> Sequence[Node | None]:
        return [None if own is None else self.at(own, operands) for own in self.order.slopes]


def imported(equation: Equation, args: Sequence[Node]) -> Node:
    """The arguments are scalars, or have the rank of the result."""
    y, call = _value(equation, args), _CustomCall(equation, bool(jax.enable_x64.value))
    if not call.has_derivative:
        return y
    name = hashlib.sha256(repr(call.described(_CHECKED_ORDERS)).encode()).hexdigest()[:16]
    return ops.CustomJVP(_Imported(name, call))(y, *args)
