"""How axes flow through ops. Slicing, sharding and padding all work from these rules.

An op's `flow` takes one axis of its result, and gives for each argument the dimension that becomes that axis, or None
for an argument without it. If an element depends on others along the axis, it gives None as a whole.

An op's `padding` gives, for its leading arguments, the dimensions along which it mixes elements, and a value that
changes nothing there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from lowering.ir.nodes import Node
from lowering.ir.shapes import access, labels
from lowering.ir.table import OPS
from lowering.ir.types import Shape

Flow: TypeAlias = Sequence[int | None] | None


def operand_axes(node: Node, axis: int) -> Flow:
    """The op's flow, without the dimensions of 1 that only stretch."""
    rule = OPS[node.op].flow
    found = rule(node, axis) if rule else None
    if found is None:
        return None
    return [own if own is not None and x.rank and x.shape[own] != 1 else None for x, own in zip(node.args, found)]


def in_place(node: Node, axis: int) -> Flow:
    return [axis] * len(node.args)


def made_here(node: Node, axis: int) -> Flow:
    return [None] * len(node.args)


def viewed(node: Node, axis: int) -> Flow:
    return [node.attrs["dims"][axis]]


def reshaped(node: Node, axis: int) -> Flow:
    """An axis survives if it has the same length, and as many elements before it."""

    def before(shape: Shape, end: int) -> tuple[int, list[int]]:
        runtime = sorted(d.serial for d in shape[:end] if isinstance(d, Node))
        return math.prod(d for d in shape[:end] if isinstance(d, int)), runtime

    old, new = node.args[0].shape, node.shape
    return next(([k] for k, d in enumerate(old) if d == new[axis] and before(old, k) == before(new, axis)), None)


def taken(node: Node, axis: int) -> Flow:
    count = len(access(node)[1])
    return [count + axis if node.args[0].rank > count else None] + [axis] * (len(node.args) - 1)


def put(node: Node, axis: int) -> Flow:
    count = len(access(node)[1])
    return None if axis < count else [axis] + [axis - count] * (len(node.args) - 1)


def reduced(node: Node, axis: int) -> Flow:
    return [[k for k in range(node.args[0].rank) if k not in node.attrs["axes"]][axis]]


def cumulated(node: Node, axis: int) -> Flow:
    return None if axis == node.attrs["axis"] else [axis]


def contracted(node: Node, axis: int) -> Flow:
    *sides, out = labels(node)
    return [names.index(out[axis]) if out[axis] in names else None for names in sides * 2]
