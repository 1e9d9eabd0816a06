"""Store a concatenation part by part. As one value, every part would be computed for all its elements.

    y[:, 0:5] = select(j < 2, f(j), g(j - 2))      ->      y[:, 0:2] = f(j);  y[:, 2:5] = g(j)

A few parts of one element each stay together, and are woven into their records.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from lowering import build, ops
from lowering.analysis.patterns import turn
from lowering.analysis.predicates import conjuncts
from lowering.analysis.work import elements, is_light
from lowering.ir.nodes import Node, Program, constant
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX
from lowering.ops.access import access, access_shape, is_ordered
from lowering.ops.movement import unviewed
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.slicing import chunks_of
from lowering.simplify.linear import affine
from lowering.thresholds import ENOUGH_ITEMS, NEAR, VECTOR


def _seams(value: Node) -> Iterator[tuple[int, int]]:
    """The axis and the place of each edge of a part that is no constant."""
    while value.op is ops.SELECT:
        condition, part, value = value.args
        for mask in conjuncts(condition) if constant(part) is None else ():
            test, axes = unviewed(mask), varying(mask.shape)
            is_edge = test.op in (ops.LT, ops.LE) and test.args[0].dtype is INDEX and len(axes) == 1
            if is_edge and (place := turn(test.args[0], test.args[1], test.op is ops.LT)) is not None:
                yield axes[0], place


def _parts(store: Node) -> tuple[int, list[range]] | None:
    value, shape = store.args[0], access_shape(store)
    seams = set(_seams(value)) if is_light(value) and not is_ordered(store) else ()
    if len(axes := {axis for axis, _ in seams}) != 1 or not all(map(affine, access(store)[1])):
        return None
    if not isinstance(length := shape[axis := axes.pop()], int) or elements(shape) < VECTOR * length:
        return None
    ends = sorted({0, length, *(place for _, place in seams if 0 < place < length)})
    has_two = value.args[2].op is ops.SELECT or constant(value.args[2]) is None
    is_woven = elements(shape[axis:]) <= NEAR
    is_wanted = has_two and not is_woven and 2 < len(ends) <= ENOUGH_ITEMS
    return (axis, list(itertools.starmap(range, itertools.pairwise(ends)))) if is_wanted else None


def split_at_seams(program: Program) -> Program:
    found = {store: own for store in nodes_with(program, ops.Store) if (own := _parts(store))}

    def rule(new: Rewriter, node: Node) -> Node | None:
        if node not in found:
            return None
        assert node.origin is not None
        node.origin.is_idle = True  # each part is an access of its own
        (axis, parts), args = found[node], new.all(node.args)
        cuts = (chunks_of([(arg, axis) for arg in args], build.span(part.start, len(part))) for part in parts)
        return [build.emit(node.op, *own) for own in cuts][-1]

    return ByRule(rule).program(program) if found else program
