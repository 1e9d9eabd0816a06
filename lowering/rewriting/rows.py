"""Cutting what a stage stores into groups of rows, each of which can be computed alone."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Region, postorder
from lowering.ir.types import Shape
from lowering.ops.access import access_shape
from lowering.rewriting.slicing import Slicer


def row_axis(shape: Shape) -> int | None:
    """The first that is longer than 1."""
    return next((axis for axis, length in enumerate(shape) if length != 1), None)


def common_rows(shapes: Sequence[Shape]) -> int:
    """The length of every shape's row axis. 0 if they differ, or have none."""
    lengths = {next((length for length in shape if length != 1), 0) for shape in shapes}
    only = lengths.pop() if len(lengths) == 1 else 0
    return only if isinstance(only, int) else 0


def some_rows(stores: Sequence[Node], first: Node, count: int) -> Region | None:
    """The stores of `count` rows. None if those cannot be had without computing the others. Loops are left unpruned."""
    slots = [[(arg, row_axis(access_shape(store))) for arg in store.args] for store in stores]
    slicer = Slicer(build.span(first, count), [slot for own in slots for slot in own])
    if any(isinstance(node.op, ops.Contract | ops.Result) for node in postorder(slicer.blocked)):
        return None

    def body() -> None:
        for store, own in zip(stores, slots):
            build.restate(store, [slicer.cut(*slot) for slot in own])

    return build.region((), body)
