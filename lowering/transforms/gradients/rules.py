"""The linear maps that both directions of differentiation are built from. Each keeps strong zeros strong."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.ir import build, strong
from lowering.ir.nodes import Node, constant
from lowering.ir.types import BOOL, Shape, Type, accumulator


def widened(x: Node) -> Node:
    """Derivatives of 16-bit floats are kept in f32."""
    return build.cast(x, accumulator(x.dtype)) if x.dtype.is_float else x


def zeros(like: Node) -> Node:
    return build.full(Type(accumulator(like.dtype), like.shape), 0)


def scaled(change: Node, partial: Node | int | None) -> Node | None:
    if not isinstance(partial, Node):
        return None if partial is None else change if partial == 1 else -change
    return build.select(partial, change, 0) if partial.dtype is BOOL else strong.multiply(change, partial)


def added(a: Node | None, b: Node | None) -> Node | None:
    if a is None or b is None:
        return b if a is None else a
    put = b.args[0] if b.op == "view" else b
    if put.op != "put" or constant(put.args[0]) != 0 or a.shape != b.shape:
        return a + b
    # Adding a few elements must not cost a pass over all of them.
    dims = b.attrs["dims"] if b.op == "view" else tuple(range(b.rank))
    onto = build.view(a, (dims.index(k) if k in dims else None for k in range(put.rank)))
    return build.view(build.emit("put", onto, *put.args[1:], **put.attrs), dims)


def summed_to(x: Node, whole: Shape, shape: Shape) -> Node:
    """The transpose of stretching `shape` to `whole`."""
    axes = [k for k, length in enumerate(whole) if not shape or (shape[k] == 1 and length != 1)]
    total = build.reduce(build.broadcast(x, whole), "add", axes)
    return build.unreduce(total, axes) if shape else total


def weights(node: Node, x: Node, y: Node) -> Node:
    """The derivative of a product, maximum or minimum `y` of `x` with respect to each element. Equals share it."""
    axes, one = node.attrs["axes"], build.const(1, x.dtype)
    if node.attrs["combine"] == "mul":
        return _product_of_others(x, axes)
    hit = build.equal(x, build.unreduce(y, axes))
    return build.select(hit, one / build.unreduce(build.reduce(build.select(hit, one, 0), "add", axes), axes), 0)


def _shifted(x: Node, axis: int, reverse: bool) -> Node:
    """Each element's predecessor along an axis, or with `reverse` its successor; 1 where there is none."""
    length = x.shape[axis]
    places = build.along(build.span(1 if reverse else -1, length), axis, x.rank)
    valid = places < length if reverse else places >= 0
    return build.select(valid, build.take(build.leading(x, axis), [places], valid, inside=True), 1)


def _product_of_others(x: Node, axes: Sequence[int]) -> Node:
    """Of all that come before, times all that come after. A division would fail at zeros, and where `x` underflows."""
    others = build.const(1, x.dtype)
    for axis in axes:
        for reverse in (False, True):
            running = build.emit("cumulate", x, combine="mul", axis=axis, reverse=reverse)
            others = others * _shifted(running, axis, reverse)
        x = build.unreduce(build.reduce(x, "mul", [axis]), [axis])
    return others


def cumulated(x: Node, node: Node, combine: str = "add", backwards: bool = False) -> Node:
    return build.emit(
        "cumulate", x, combine=combine, axis=node.attrs["axis"], reverse=node.attrs["reverse"] != backwards
    )


def leaders(node: Node, x: Node, y: Node) -> Node:
    """For a running maximum or minimum `y` of `x`, the position that each value came from."""
    reverse, length = node.attrs["reverse"], x.shape[node.attrs["axis"]]
    places = build.select(
        build.equal(x, y), build.coordinate(x.shape, node.attrs["axis"]), length - 1 if reverse else 0
    )
    return cumulated(places, node, "minimum" if reverse else "maximum")


def _recurrence(gains: Node, terms: Node, axis: int, reverse: bool) -> Node:
    """Every `h = gain * h + term` along an axis, from `h = 0`."""
    order = (axis, *(k for k in range(terms.rank) if k != axis))
    gains, terms = build.view(gains, order), build.view(build.broadcast(terms, gains.shape), order)
    length, *rest = terms.shape

    def step(count: Node, h: Node, found: Node) -> list[Node]:
        place = [build.index(length) - 1 - count if reverse else count]
        gain, term = (build.take(x, place, inside=True) for x in (gains, terms))
        h = build.select(count > 0, gain * h, 0) + term
        return [h, build.put(found, place, h, inside=True)]

    first = [build.full(Type(terms.dtype, tuple(rest)), 0), zeros(terms)]
    return build.view(build.loop(0, length, first, step)[1], map(order.index, range(terms.rank)))


def running_product(node: Node, x: Node, change: Node, transposed: bool) -> Node:
    """The derivative of a running product. It never divides, so it and its derivatives are right at zeros."""
    axis, reverse = node.attrs["axis"], node.attrs["reverse"]
    before = _shifted(cumulated(x, node, "mul"), axis, reverse)
    if transposed:
        return before * _recurrence(_shifted(x, axis, not reverse), change, axis, not reverse)
    return _recurrence(x, strong.multiply(change, before), axis, reverse)
