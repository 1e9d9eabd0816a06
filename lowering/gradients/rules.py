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
    axes = node.attrs["axes"]

    def spread(value: Node, combine: str) -> Node:
        return build.unreduce(build.reduce(value, combine, axes), axes)

    one = build.const(1, x.dtype)
    if node.attrs["combine"] != "mul":
        hit = build.equal(x, build.unreduce(y, axes))
        return build.select(hit, one / spread(build.select(hit, one, 0), "add"), 0)
    zero = build.equal(x, 0)
    safe, count = build.select(zero, one, x), spread(build.select(zero, one, 0), "add")
    alone = build.equal(count, build.select(zero, one, 0))
    return build.select(alone, spread(safe, "mul") / safe, 0)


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


def running_product(node: Node, x: Node, change: Node, transposed: bool) -> Node:
    """The derivative of a running product, without dividing by an element that is zero."""
    one, zero = build.const(1, x.dtype), build.equal(x, 0)
    safe, seen = build.select(zero, one, x), cumulated(build.select(zero, one, 0), node)
    others, first = cumulated(safe, node, "mul"), zero & build.equal(seen, 1)
    terms: Sequence[tuple[Node, Node]] = ((build.equal(seen, 0), ~zero), (build.equal(seen, 1), first))
    total = build.const(0, x.dtype)
    for out, own in terms:
        if transposed:
            total = total + build.select(
                own, cumulated(build.select(out, change * others, 0), node, backwards=True) / safe, 0
            )
        else:
            total = total + build.select(out, cumulated(build.select(own, change / safe, 0), node) * others, 0)
    return total
