"""Which values are used whole: every element of them can reach a result, and none is cropped or passed over."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from lowering import ops
from lowering.analysis.patterns import cases
from lowering.analysis.predicates import conjuncts
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import I64, Dim
from lowering.ops.access import access
from lowering.ops.movement import unviewed

_Box = dict[int, np.ndarray]
"""For some axes of a value, which places are taken. All are along the others."""
_MOST_LISTED = 1 << 22
"""The places of a longer axis would take the compiler too much memory."""


def _can_list(length: Dim) -> TypeGuard[int]:
    return isinstance(length, int) and length <= _MOST_LISTED


def _line(x: Node) -> np.ndarray | None:
    """The elements of an index or a mask that is known at compile time and varies along one axis at most."""
    rows = None if x.free or not all(map(_can_list, x.shape)) else cases(x)
    return None if rows is None else rows[0].astype(x.dtype.numpy)


def _box(take: Node) -> _Box | None:
    """What it takes of the value behind any view, or None if that is no box, or not known."""
    (valid, indices), x = access(take), take.args[0]
    others = [axis - len(indices) for axis in varying(x.shape) if axis >= len(indices)]
    walked = [axis for index in indices for axis in varying(index.shape)]
    if len({*walked, *others}) < len(walked) + len(others):
        return None
    masks = defaultdict[tuple[int, ...], np.ndarray](lambda: np.asarray(True))
    for mask in conjuncts(valid):
        if (line := _line(mask)) is None or not (line.all() or (line.any() and {*varying(mask.shape)} <= {*walked})):
            return None
        masks[*varying(mask.shape)] = masks[*varying(mask.shape)] & line
    box: _Box = {}
    for axis, (index, length) in enumerate(zip(indices, x.shape, strict=False)):
        if (line := _line(index)) is None or not _can_list(length):
            return None
        places, taken = np.broadcast_arrays(line, masks[*varying(index.shape)] & (line >= 0) & (line < length))
        if not taken.any():
            return None
        box[axis] = np.zeros(length, bool)
        box[axis][places[taken]] = True
    if isinstance(x.op, ops.View):
        return {own: line for axis, line in box.items() if (own := x.op.dims[axis]) is not None}
    return box


def _cover(takes: Sequence[Node]) -> bool:
    """Places that the same boxes hold are alike, so it is enough to try one of each kind."""
    boxes = [box for box in map(_box, takes[: I64.bits - 1]) if box is not None]  # each has a bit
    kinds = []
    for axis in {axis for box in boxes for axis in box}:
        holders = sum(box.get(axis, np.asarray(True)).astype(np.int64) << k for k, box in enumerate(boxes))
        kinds.append(np.unique(holders))
    return bool(boxes) and all(np.bitwise_and.reduce([-1, *own]) for own in itertools.product(*kinds))


def used_whole(program: Program) -> set[Node]:
    """The floats that are, if every select, branch and loop uses all of its operands."""
    nodes = list(postorder(program.body.roots))
    whole = {root for region in (program.body, *(own for x in nodes for own in x.regions)) for root in region.roots}
    takes = defaultdict[Node, list[Node]](list)
    for node in reversed(nodes):
        if node not in whole and not _cover(takes[node]):
            continue
        whole.add(node)
        if isinstance(node.op, ops.Take):
            takes[unviewed(node.args[0])].append(node)
        elif node.op is not ops.STOP_GRADIENT:
            whole.update(x for x in node.args if any(own.dtype.is_float for own in x.types))
    return whole
