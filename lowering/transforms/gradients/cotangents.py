"""Adding cotangents up."""

from __future__ import annotations

from lowering import build, ops
from lowering.ir.nodes import Node, constant
from lowering.ir.types import Shape


def added(a: Node | None, b: Node | None) -> Node | None:
    if a is None or b is None:
        return b if a is None else a
    view = b.op if isinstance(b.op, ops.View) else ops.View(tuple(range(b.rank)))
    put = b.args[0] if isinstance(b.op, ops.View) else b
    if not isinstance(put.op, ops.Put) or constant(put.args[0]) != 0 or a.shape != b.shape:
        return a + b
    # Adding a few elements must not cost a pass over all of them.
    return build.view(build.emit(put.op, build.view(a, view.inverse(put.rank)), *put.args[1:]), view.dims)


def summed_to(x: Node, whole: Shape, shape: Shape) -> Node:
    """The transpose of stretching `shape` to `whole`."""
    axes = [k for k, length in enumerate(whole) if not shape or (shape[k] == 1 and length != 1)]
    total = build.reduce(build.broadcast(x, whole), ops.ADD, axes)
    return build.unreduce(total, axes) if shape else total
