"""Pairs that are concatenated and then reduced along that axis, as the reductions of each part.

    sum(exp(concatenate([a, b]) - top))      ->      sum(exp(a - top)) + sum(exp(b - top))

Each part then keeps its own product and its own mask. A concatenation stays if anything needs it whole.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from intent.fusing import gains
from intent.fusing.pairs import Pairs
from intent.importing.arithmetic import ELEMENTWISE
from intent.importing.custom import is_elementwise
from intent.importing.graph import Equation, Graph, Value, is_float, needed, traced
from lowering.limits import deep_recursion

_MOST_PARTS = 4
_COMBINES: dict[str, Callable[[Any, Any], Any]] = {
    "reduce_sum": lax.add, "reduce_prod": lax.mul, "reduce_max": lax.max, "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and, "reduce_or": lax.bitwise_or,
}  # fmt: skip


class _NeededWhole(Exception):
    pass


def _landing(equation: Equation, axis: int) -> int | None:
    """Where an operand's axis lies in the result, if each element only moves or is worked on alone.

    A custom function was traced for the whole, and cannot take a part.
    """
    if equation.name == "transpose":
        return list(equation.params["permutation"]).index(axis)
    if equation.name == "broadcast_in_dim":
        return int(equation.params["broadcast_dimensions"][axis])
    return axis if equation.name in ELEMENTWISE else None


def _shared_extreme(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """The extreme of the parts' extremes. The elements that equal it share its derivative evenly, in any part."""

    @jax.custom_jvp
    def extreme(tops: Sequence[Any], counts: Sequence[Any]) -> Any:
        return functools.reduce(combine, tops)

    @extreme.defjvp
    def derivative(primals: Any, tangents: Any) -> tuple[Any, Any]:
        (tops, counts), (changes, _) = primals, tangents
        top = extreme(tops, counts)
        equals = [jnp.where(own == top, count, 0) for own, count in zip(tops, counts)]
        return top, sum(change * (own / sum(equals)).astype(top.dtype) for change, own in zip(changes, equals))

    return extreme


class _Splitter:
    def __init__(self, graph: Graph, pairs: Pairs, concatenation: Equation) -> None:
        self.graph, self.pairs, self.own = graph, pairs, set(graph.equations)
        axis = concatenation.params["dimension"]
        self.spans = _spans(concatenation)
        self.axes = {concatenation.results[0]: axis}
        """The values that consist of those parts, each with the axis along which they lie."""
        self.parts: dict[tuple[Value, int, range], Value] = {}
        self.equations: list[Equation] = []

    def split(self) -> Graph:
        """Raises `_NeededWhole` before it changes any equation."""
        copies: dict[Equation, Equation] = {}
        for equation in self.graph.equations:
            if joined := [x for x in equation.operands if x in self.axes]:
                landings = {_landing(equation, self.axes[x]) for x in joined}
                if len(landings) > 1 or self.pairs.is_too_long(equation):
                    raise _NeededWhole
                if (landing := landings.pop()) is not None:
                    self.axes[equation.results[0]] = landing
                else:
                    result = self.from_parts(equation, joined[0], self.axes[joined[0]])
                    (copies[equation],), _ = traced(jnp.copy, [result], equation)
            self.equations.append(equation)
        if not self.axes.keys().isdisjoint(self.graph.outputs):
            raise _NeededWhole
        for equation, copy in copies.items():
            equation.become(copy)
        return Graph(self.graph.inputs, needed(self.equations, self.graph.outputs), self.graph.outputs)

    def emit(self, place: Equation, function: Callable[..., Any], *operands: Value) -> Value:
        equations, result = traced(function, operands, place)
        self.equations += equations
        return result

    def again(self, equation: Equation, *operands: Value, **changes: Any) -> Value:
        return self.emit(equation, lambda *arrays: equation.run(arrays, **changes)[0], *operands)

    def part(self, value: Value, axis: int, span: range, user: Equation) -> Value:
        """An operand that only repeats along the axis serves every part."""
        if not value.shape or value.shape[axis] == 1:
            return value
        if (value, axis, span) not in self.parts:
            self.parts[value, axis, span] = self.computed(value, axis, span) or self.sliced(value, axis, span, user)
        return self.parts[value, axis, span]

    def sliced(self, value: Value, axis: int, span: range, user: Equation) -> Value:
        if value.aval.sharding.spec[axis] is not None:
            raise _NeededWhole
        return self.emit(user, lambda x: lax.slice_in_dim(x, span.start, span.stop, axis=axis), value)

    def computed(self, value: Value, axis: int, span: range) -> Value | None:
        """A part from the parts of its operands. None for a value that is better stored, and sliced."""
        maker = value.maker
        if maker is None or maker not in self.own:
            return None
        if value.aval.sharding.spec[axis] is not None:
            raise _NeededWhole
        if maker.name == "concatenate" and maker.params["dimension"] == axis:
            return dict(zip(_spans(maker), maker.operands)).get(span)
        if not any(value in kind for kind in (self.axes, self.pairs, self.pairs.laid_out, self.pairs.spelt)):
            return None
        shape = (*value.shape[:axis], len(span), *value.shape[axis + 1 :])
        match maker.name:
            case "iota":
                first = span.start if maker.params["dimension"] == axis else 0
                return self.emit(maker, lambda: maker.run((), shape=shape)[0] + first)
            case "transpose":
                return self.again(maker, self.part(maker.operands[0], maker.params["permutation"][axis], span, maker))
            case "broadcast_in_dim":
                (x,), dimensions = maker.operands, list(maker.params["broadcast_dimensions"])
                x = self.part(x, dimensions.index(axis), span, maker) if axis in dimensions else x
                return self.again(maker, x, shape=shape)
        if maker.name not in ELEMENTWISE:
            return None
        return self.again(maker, *[self.part(x, axis, span, maker) for x in maker.operands])

    def from_parts(self, equation: Equation, whole: Value, axis: int) -> Value:
        """The result of an equation that does away with the axis."""
        params = equation.params
        if equation.name == "dot_general":
            return self.product(equation, whole, axis)
        if equation.name == "slice":
            return self.cut(equation, whole, axis)
        if equation.name in _COMBINES and axis in params["axes"]:
            return self.reduction(equation, [self.part(whole, axis, span, equation) for span in self.spans])
        if equation.name == "gather" and equation.operands[1] not in self.axes:
            return self.gather(equation, whole, axis)
        raise _NeededWhole

    def cut(self, equation: Equation, whole: Value, axis: int) -> Value:
        starts, limits, strides = (equation.params[name] for name in ("start_indices", "limit_indices", "strides"))
        span, lengths = range(starts[axis], limits[axis]), list(equation.results[0].shape)
        lengths[axis] = whole.shape[axis]
        if span not in self.spans or tuple(lengths) != whole.shape or max(strides or [1]) > 1:
            raise _NeededWhole
        return self.part(whole, axis, span, equation)

    def reduction(self, equation: Equation, parts: Sequence[Value]) -> Value:
        combine, axes = _COMBINES[equation.name], equation.params["axes"]
        shares_derivative = equation.name in ("reduce_max", "reduce_min") and self.has_derivative(equation.results[0])

        def reduced(*arrays: Any) -> Any:
            results = [equation.run([x])[0] for x in arrays]
            if not shares_derivative:
                return functools.reduce(combine, results)
            equals = (x == lax.expand_dims(top, axes) for x, top in zip(arrays, results))
            return _shared_extreme(combine)(results, [own.sum(axes, jnp.float32) for own in equals])

        return self.emit(equation, reduced, *parts)

    def has_derivative(self, value: Value) -> bool:
        moving = {value} if is_float(value) else set()
        for equation in self.graph.equations:
            if equation.name != "stop_gradient" and not moving.isdisjoint(equation.operands):
                if not is_elementwise(equation) and equation.name != "broadcast_in_dim":
                    return True
                moving.update(filter(is_float, equation.results))
        return not moving.isdisjoint(self.graph.outputs)

    def product(self, equation: Equation, whole: Value, axis: int) -> Value:
        """Its parts are added before they are rounded."""
        summed, dtype = equation.params["dimension_numbers"][0], equation.results[0].aval.dtype
        side = equation.operands.index(whole)
        if axis not in summed[side] or not is_float(equation.results[0]):
            raise _NeededWhole
        axes = [own[list(summed[side]).index(axis)] for own in summed]
        if any(self.axes.get(x, own) != own for x, own in zip(equation.operands, axes)):
            raise _NeededWhole
        wide, terms = jnp.promote_types(dtype, jnp.float32), []
        for span in self.spans:
            factors = [self.part(x, own, span, equation) for x, own in zip(equation.operands, axes)]
            terms.append(self.again(equation, *factors, preferred_element_type=wide))
        return self.emit(equation, lambda *own: functools.reduce(lax.add, own).astype(dtype), *terms)

    def gather(self, equation: Equation, whole: Value, axis: int) -> Value:
        """The first and the last part answer for the indices that are out of bounds."""
        numbers = equation.params["dimension_numbers"]
        if tuple(numbers.start_index_map) != (axis,) or equation.params["slice_sizes"][axis] != 1:
            raise _NeededWhole
        if whole.shape[axis] > jnp.iinfo(equation.operands[1].aval.dtype).max:
            raise _NeededWhole
        shape = equation.results[0].shape
        indexed = [k for k in range(len(shape)) if k not in numbers.offset_dims]

        def gathered(indices: Any, *arrays: Any) -> Any:
            found = None
            for span, x in zip(self.spans, arrays):
                (own,) = equation.run([x, indices - span.start], unique_indices=False)
                is_earlier = lax.broadcast_in_dim(indices[..., 0] < span.start, shape, indexed)
                found = own if found is None else jnp.where(is_earlier, found, own)
            return found

        parts = [self.part(whole, axis, span, equation) for span in self.spans]
        return self.emit(equation, gathered, equation.operands[1], *parts)


def _spans(concatenation: Equation) -> list[range]:
    lengths = [x.shape[concatenation.params["dimension"]] for x in concatenation.operands]
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))


def _splits(graph: Graph) -> Iterator[Graph]:
    """The last concatenation first, since it may hold earlier ones."""
    concatenations = [own for own in graph.equations if own.name == "concatenate" and len(own.operands) <= _MOST_PARTS]
    pairs = Pairs(graph) if concatenations else None
    for own in concatenations[::-1]:
        if pairs and own.results[0] in pairs and any(gains.is_worth_a_part(x, pairs) for x in own.operands):
            try:
                with deep_recursion():
                    split = _Splitter(graph, pairs, own).split()
            except _NeededWhole:
                continue
            yield split


def with_parts_split(graph: Graph) -> Graph:
    while (split := next(_splits(graph), None)) is not None:
        graph = split
    return graph
