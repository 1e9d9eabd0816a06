"""The table from JAX's primitives to the builder, and the importer that reads equations through it."""

from __future__ import annotations

import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from intent.importing import draws, indexing
from intent.importing.arithmetic import ELEMENTWISE, convert
from intent.importing.graph import Equation, Graph, Value
from intent.importing.reshapes import reshaped
from intent.importing.types import NotImportable, dtype_of
from lowering import build, ops
from lowering.analysis.work import estimate, is_light
from lowering.errors import IntentError
from lowering.ir.nodes import Node
from lowering.ir.types import BF16, F16, F32, Dim, DType, Shape, accumulator
from lowering.ops.contraction import relabelled

REDUCTIONS = {
    "reduce_sum": ops.ADD, "reduce_prod": ops.MUL, "reduce_max": ops.MAXIMUM, "reduce_min": ops.MINIMUM,
    "reduce_or": ops.OR, "reduce_and": ops.AND,
}  # fmt: skip
ARG_REDUCTIONS = {"argmax": ops.MAXIMUM, "argmin": ops.MINIMUM}
_ALGORITHMS = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: BF16,
    lax.DotAlgorithmPreset.F16_F16_F32: F16,
    lax.DotAlgorithmPreset.F32_F32_F32: F32,
}
"""Those that only sum in f32, with the type of their operands."""
_HIGHEST_DERIVATIVE = 3
_RUNNING = {"cumsum": ops.ADD, "cumprod": ops.MUL}


def _wide(x: Node) -> Node:
    return build.cast(x, accumulator(x.dtype)) if x.dtype.is_float else x


def _reduce(x: Node, combine: ops.Function, axes: Sequence[int]) -> Node:
    terms = _wide(x) if combine in (ops.ADD, ops.MUL) else x
    return build.cast(build.reduce(terms, combine, axes), x.dtype)


def _arg_reduce(x: Node, combine: ops.Function, axis: int, dtype: DType) -> Node:
    """The first of equals, and the first NaN if there is one."""
    x = ops.STOP_GRADIENT(x)
    is_found = build.equal(x, build.unreduce(build.reduce(x, combine, [axis]), [axis])) | ~build.equal(x, x)
    places = build.select(is_found, build.coordinate(x.shape, axis), build.index(x.shape[axis]) - 1)
    return build.cast(build.reduce(places, ops.MINIMUM, [axis]), dtype)


def _dot(a: Node, b: Node, dtype: DType, dimension_numbers: Any, precision: Any) -> Node:
    is_as_typed = isinstance(precision, tuple | None) or _ALGORITHMS.get(precision) is a.dtype is b.dtype
    if not is_as_typed or not dtype.is_float:
        raise NotImportable("this product is of integers, or names an algorithm that changes its operands")
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    left, right = string.ascii_letters[: a.rank], list(string.ascii_letters[a.rank : a.rank + b.rank])
    for own, other in zip((*a_summed, *a_batch), (*b_summed, *b_batch)):
        right[other] = left[own]
    a, b = (x if x.dtype.is_float else convert(x, dtype) for x in (a, b))
    wide = max((accumulator(own) for own in (dtype, a.dtype, b.dtype)), key=lambda own: own.bits)
    batch = "".join(left[k] for k in a_batch)
    return build.cast(_product([(a, left), (b, "".join(right))], batch, wide), dtype)


def _product(operands: list[tuple[Node, str]], batch: str, dtype: DType) -> Node:
    """In JAX's layout, as a view of one that suits tiles: a computed operand gives the rows, and long axes come last.

    The order of the operands says nothing about the program, since `jnp.einsum` picks it.
    """
    (a, left), (b, right) = operands
    rows, columns = ("".join(x for x in own if x not in other) for own, other in ((left, right), (right, left)))
    wanted = batch + rows + columns
    if is_light(a) and not is_light(b):
        (b, right), (a, left) = operands
        rows, columns = columns, rows
    lengths = dict(zip(left + right, map(estimate, a.shape + b.shape)))
    out = "".join([batch, *sorted(rows, key=lengths.__getitem__), *sorted(columns, key=lengths.__getitem__)])
    return relabelled(build.strong_contract(f"{left},{right}->{out}", a, b, dtype), out, wanted)


def _structural(name: str, args: Sequence[Node], shape: Shape, dtype: DType, params: Mapping[str, Any]) -> Node:
    match name:
        case "iota":
            return build.cast(build.coordinate(shape, params["dimension"]), dtype)
        case "broadcast_in_dim":
            dims = list(params["broadcast_dimensions"])
            places = (dims.index(k) if k in dims else None for k in range(len(shape)))
            return build.view(args[0], places) if args[0].rank else args[0]
        case "transpose":
            return build.view(args[0], params["permutation"])
        case "reshape" | "squeeze":
            order = params["dimensions"] if name == "reshape" else None
            return reshaped(args[0] if order is None else build.view(args[0], order), shape)
        case "dot_general":
            return _dot(args[0], args[1], dtype, params["dimension_numbers"], params["precision"])
        case "slice":
            return indexing.sliced(args[0], shape, **params)
        case "rev":
            return indexing.reversed_along(args[0], **params)
        case "dynamic_slice":
            return indexing.dynamic_slice(*args, shape=shape, **params)
        case "gather":
            return indexing.gather(*args, shape=shape, **params)
        case "concatenate":
            return indexing.concatenate(*args, shape=shape, dimension=params["dimension"])
    if name in REDUCTIONS:
        return _reduce(args[0], REDUCTIONS[name], params["axes"])
    if name in ARG_REDUCTIONS:
        return _arg_reduce(args[0], ARG_REDUCTIONS[name], params["axes"][0], dtype)
    if name in _RUNNING:
        return build.cast(build.cumulate(_wide(args[0]), _RUNNING[name], params["axis"], params["reverse"]), dtype)
    raise NotImportable(f"Intent has no rule for the primitive '{name}'")


def _slopes(equation: Equation) -> dict[int, Graph]:
    """For each float operand of a function with a custom derivative: that derivative, along a tangent of ones."""
    types = [own.aval for own in equation.operands]

    def slope(position: int, *arrays: Any) -> Any:
        def of_one(x: Any) -> Any:
            return equation.run([*arrays[:position], x, *arrays[position + 1 :]])[0]

        return jax.jvp(of_one, [arrays[position]], [jnp.ones_like(arrays[position])])[1]

    moving = (k for k, own in enumerate(equation.operands) if jnp.issubdtype(own.aval.dtype, jnp.floating))
    with equation.original.ctx.manager:
        return {
            k: Graph.of(jax.make_jaxpr(lambda *arrays: slope(k, *arrays))(*types))
            for k in moving
            if equation.operands[k].number is None
        }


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


class Importer:
    """Builds the node of each value that it is asked for. `leaf` gives those that it is not to compute."""

    def __init__(
        self,
        leaf: Callable[[Value], Node | None],
        lengths: Mapping[str, Node] | None = None,
        depth: int = 0,
    ) -> None:
        """`lengths` gives JAX's symbolic dimensions. `depth` counts the custom derivatives around these equations."""
        self.leaf, self.lengths, self.depth = leaf, lengths or {}, depth
        self.nodes: dict[Value, Node] = {}

    def length(self, size: Any) -> Dim:
        if isinstance(size, int):
            return size
        if str(size) not in self.lengths:
            raise NotImportable("this shape is computed from a length that is known only at run time")
        return self.lengths[str(size)]

    def __call__(self, value: Value) -> Node:
        if value not in self.nodes:
            if value.number is not None:
                found = build.const(value.number, dtype_of(value.aval.dtype))
            elif (found := self.leaf(value)) is None:  # type: ignore[assignment]
                assert value.maker is not None
                found = self.located(value.maker, value)
            self.nodes[value] = found
        return self.nodes[value]

    def located(self, equation: Equation, result: Value) -> Node:
        args, source = [self(operand) for operand in equation.operands], equation.source or build.here()
        try:
            with build.setting(source=source, locate=None):
                shape = tuple(map(self.length, result.shape))
                return build.broadcast(self.equation(equation, result, args, shape), shape)
        except IntentError as error:
            raise NotImportable(error.message, source) from None

    def equation(self, equation: Equation, result: Value, args: Sequence[Node], shape: Shape) -> Node:
        name, dtype = equation.name, dtype_of(getattr(result.aval, "dtype", None))
        if name in ELEMENTWISE:
            return ELEMENTWISE[name](*args, **equation.params)
        if name == "custom_jvp_call":
            return self.custom(equation, args, shape)
        if draws.is_draw(equation):
            return draws.random_bits(args[0], shape, equation.params["shape"], dtype)
        if name == "dim_as_value":
            return build.cast(build.index(self.length(equation.params["dim"])), dtype)
        return _structural(name, args, shape, dtype, equation.params)

    def outputs(self, graph: Graph, args: Iterable[Node], deeper: int = 0) -> list[Node]:
        inner = Importer(dict(zip(graph.inputs, args)).get, self.lengths, self.depth + deeper)
        return [inner(value) for value in graph.outputs]

    def custom(self, equation: Equation, args: Sequence[Node], shape: Shape) -> Node:
        """The value, with the slopes that its own rule gives. That rule may call the function again without end, so
        a derivative beyond the highest is NaN."""
        if not is_elementwise(equation):
            raise NotImportable("this function has a custom derivative, and is not elementwise")
        (value,) = self.outputs(Graph.of(equation.params["call_jaxpr"]), args)
        if not value.dtype.is_float:
            return value
        value = ops.STOP_GRADIENT(value)
        for position, slope in self.slopes(equation, args).items():
            x, slope = (_beside(build.cast(own, value.dtype), shape) for own in (args[position], slope))
            value = ops.Sloped()(value, x, slope)
        return value

    def slopes(self, equation: Equation, args: Sequence[Node]) -> dict[int, Node]:
        try:
            graphs = _slopes(equation)
        except Exception as error:  # the user's rule may raise anything, and JAX runs it only for a gradient
            raise NotImportable(f"this function's custom derivative raises {type(error).__name__}") from error
        if not all(map(_only_elementwise, graphs.values())):
            raise NotImportable("this function's custom derivative is not elementwise")
        if self.depth == _HIGHEST_DERIVATIVE:
            return {position: build.const(float("nan"), args[position].dtype) for position in graphs}
        return {position: self.outputs(graph, args, deeper=1)[0] for position, graph in graphs.items()}


def _beside(x: Node, shape: Shape) -> Node:
    return build.view(x, (*[None] * (len(shape) - x.rank), *range(x.rank))) if x.rank else x
