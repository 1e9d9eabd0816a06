"""The table from JAX's primitives to the builder, and the importer that reads equations through it."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from jax import lax

from intent.importing import custom, draws, indexing, zeros
from intent.importing.arithmetic import ELEMENTWISE, convert
from intent.importing.custom import is_elementwise
from intent.importing.graph import Equation, Value, is_float
from intent.importing.nans import Watched
from intent.importing.reshapes import reshaped
from intent.importing.types import NotImportable, dtype_of
from lowering import build, ops
from lowering.analysis.work import estimate, is_light
from lowering.errors import IntentError
from lowering.ir.nodes import Node, postorder
from lowering.ir.rewrite import substitute
from lowering.ir.types import BF16, BOOL, F16, F32, I32, Dim, DType, Shape, Type, accumulator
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
_MOST_NODES = 2000
"""Slices of slices can multiply the size of an expression at every step."""


def _wide(x: Node) -> Node:
    return build.cast(x, accumulator(x.dtype)) if x.dtype.is_float else x


def _reduce(combine: ops.Function, x: Node, axes: Sequence[int], **_: Any) -> Node:
    if x.dtype is BOOL:
        combine = {ops.MAXIMUM: ops.OR, ops.MINIMUM: ops.AND}.get(combine, combine)
    terms = _wide(x) if combine in (ops.ADD, ops.MUL) else x
    return build.cast(build.reduce(terms, combine, axes), x.dtype)


def _arg_reduce(combine: ops.Function, x: Node, axes: Sequence[int], dtype: DType, **_: Any) -> Node:
    """The first of equals, and the first NaN if there is one."""
    x, (axis,) = convert(x, I32) if x.dtype is BOOL else ops.STOP_GRADIENT(x), axes
    is_found = build.equal(x, build.unreduce(build.reduce(x, combine, [axis]), [axis])) | ~build.equal(x, x)
    places = build.select(is_found, build.coordinate(x.shape, axis), build.index(x.shape[axis]) - 1)
    return build.cast(build.reduce(places, ops.MINIMUM, [axis]), dtype)


def _dot(a: Node, b: Node, dtype: DType, dimension_numbers: Any, precision: Any, is_watched: bool, **_: Any) -> Node:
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
    return build.cast(_product([(a, left), (b, "".join(right))], batch, wide, is_watched), dtype)


def _product(operands: list[tuple[Node, str]], batch: str, dtype: DType, is_watched: bool) -> Node:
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
    product = build.strong_contract(f"{left},{right}->{out}", a, b, dtype)
    return relabelled(zeros.with_hidden_nans(product, operands, out) if is_watched else product, out, wanted)


def _broadcast(x: Node, shape: Shape, broadcast_dimensions: Sequence[int], **_: Any) -> Node:
    dims = list(broadcast_dimensions)
    return build.view(x, (dims.index(k) if k in dims else None for k in range(len(shape)))) if x.rank else x


def _reshape(x: Node, shape: Shape, dimensions: Sequence[int] | None, **_: Any) -> Node:
    return reshaped(x if dimensions is None else build.view(x, dimensions), shape)


def _running(combine: ops.Function, x: Node, axis: int, reverse: bool, **_: Any) -> Node:
    return build.cast(build.cumulate(_wide(x), combine, axis, reverse), x.dtype)


INDEXING: dict[str, Callable[..., Node]] = {
    "slice": indexing.sliced,
    "rev": indexing.reversed_along,
    "dynamic_slice": indexing.dynamic_slice,
    "gather": indexing.gather,
    "concatenate": indexing.concatenate,
}
ALONG_AXES: dict[str, Callable[..., Node]] = {
    "iota": lambda shape, dtype, dimension, **_: build.cast(build.coordinate(shape, dimension), dtype),
    "broadcast_in_dim": _broadcast,
    "transpose": lambda x, permutation, **_: build.view(x, permutation),
    "reshape": _reshape,
    "squeeze": lambda x, shape, **_: reshaped(x, shape),
    "dot_general": _dot,
    "cumsum": functools.partial(_running, ops.ADD),
    "cumprod": functools.partial(_running, ops.MUL),
    **{name: functools.partial(_reduce, combine) for name, combine in REDUCTIONS.items()},
    **{name: functools.partial(_arg_reduce, combine) for name, combine in ARG_REDUCTIONS.items()},
    **INDEXING,
}
"""Each takes the operands, the primitive's parameters, the result's `shape` and `dtype`, and `is_watched`."""


def _sums_behind(x: Node) -> Iterator[Node]:
    def operands(node: Node) -> Sequence[Node]:
        return () if isinstance(node.op, ops.Combining) else node.args

    return (node for node in postorder([x], operands) if isinstance(node.op, ops.Combining))


class Importer:
    """Builds the node of each value that it is asked for. `leaf` gives those that it is not to compute."""

    def __init__(
        self,
        leaf: Callable[[Value], Node | None],
        lengths: Mapping[str, Node] | None = None,
        watched: Watched | None = None,
        compared: Collection[Value] = (),
    ) -> None:
        """`lengths` gives JAX's symbolic dimensions, and `compared` the sums that are compared with themselves."""
        self.leaf, self.lengths, self.watched, self.compared = leaf, lengths or {}, watched or Watched(), compared
        self.nodes: dict[Value, Node] = {}

    def length(self, size: Any) -> Dim:
        if isinstance(size, int):
            return size
        if str(size) not in self.lengths:
            raise NotImportable("this shape is computed from a length that is known only at run time")
        return self.lengths[str(size)]

    def __call__(self, wanted: Value) -> Node:
        pending = [wanted]
        while pending:
            if (value := pending.pop()) in self.nodes:
                continue
            if value.number is not None:
                self.nodes[value] = build.full(Type(dtype_of(value.aval.dtype), value.shape), value.number)
            elif (given := self.leaf(value)) is not None:
                self.nodes[value] = given
            else:
                assert value.maker is not None
                if missing := [x for x in value.maker.operands if x not in self.nodes]:
                    pending += [value, *missing[::-1]]
                else:
                    self.nodes[value] = self.located(value.maker, value)
        return self.nodes[wanted]

    def located(self, equation: Equation, result: Value) -> Node:
        args, source = [self.nodes[x] for x in equation.operands], equation.source or build.here()
        try:
            with build.setting(source=source, locate=None):
                shape = tuple(map(self.length, result.shape))
                return build.broadcast(self.equation(equation, result, args, shape), shape)
        except IntentError as error:
            raise NotImportable(error.message, source) from None

    def equation(self, equation: Equation, result: Value, args: Sequence[Node], shape: Shape) -> Node:
        name, dtype = equation.name, dtype_of(getattr(result.aval, "dtype", None))
        is_watched = result in self.watched.anywhere and is_float(result)
        if is_watched and name in zeros.KEEPING_NAN:
            plain = functools.partial(ELEMENTWISE[name], **equation.params)
            return zeros.KEEPING_NAN[name](plain, args[0], args[1], result in self.watched.directly)
        if name in ELEMENTWISE:
            return ELEMENTWISE[name](*args, **equation.params)
        if name == "custom_jvp_call":
            return self.custom(equation, list(map(zeros.without_zeros, args)) if is_watched else args, shape)
        if draws.is_draw(equation):
            return draws.random_bits(args[0], shape, equation.params["shape"], dtype)
        if name == "dim_as_value":
            return build.cast(build.index(self.length(equation.params["dim"])), dtype)
        if name not in ALONG_AXES:
            raise NotImportable(f"Intent has no rule for the primitive '{name}'")
        params = {**equation.params, "shape": shape, "dtype": dtype, "is_watched": is_watched}
        rule = functools.partial(ALONG_AXES[name], **params)
        return self.indexed(rule, args) if name in INDEXING or (name == "reshape" and self.compared) else rule(*args)

    def indexed(self, rule: Callable[..., Node], args: Sequence[Node]) -> Node:
        """A part is computed for itself, unless it comes from a sum that must keep its bits."""
        sums = {node for value in self.compared if value in self.nodes for node in _sums_behind(self.nodes[value])}
        whole = {x: build.param(x.type) for x in args if sums and not sums.isdisjoint(postorder([x]))}
        found = rule(*(whole.get(x, x) for x in args))
        if sum(1 for _ in postorder([found])) > _MOST_NODES:
            raise NotImportable(f"its parts of parts need more than {_MOST_NODES:,} operations")
        return substitute([found], {param: x for x, param in whole.items()})[0] if whole else found

    def custom(self, equation: Equation, args: Sequence[Node], shape: Shape) -> Node:
        if not is_elementwise(equation):
            raise NotImportable("this function has a custom derivative, and is not elementwise")
        args = [build.view(x, (*[None] * (len(shape) - x.rank), *range(x.rank))) if x.rank else x for x in args]
        return custom.imported(equation, args)
