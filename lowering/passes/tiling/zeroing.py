"""Find the buffers whose every element is written exactly once. They need no zeros first, and an add is a plain store.

The plan's `filled` lists them.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from lowering import build, ops
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, buffer_of, constant
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer
from lowering.ops.access import access, access_shape, adds, indexed_shape
from lowering.ops.dynamic import is_fixed
from lowering.rewriting.nests import Level, nodes_with, statements
from lowering.simplify.linear import coordinate_axis, linear

Box = list[range]


def _box(store: Node, nest: Sequence[Level | None]) -> Box | None:
    """The elements that a store writes in all its loops, if they are a box and it writes each once."""
    levels = {level.params[0]: level for level in nest if level is not None and level.is_fixed}
    (valid, indices), shape = access(store), access_shape(store)
    if len(levels) < len(nest) or constant(valid) is not True or store.op_as(ops.Store).combine not in (None, ops.ADD):
        return None
    unused: set[Node | int] = {*levels, *varying(shape)}
    box = []
    for index, length in zip(indices, indexed_shape(store)):
        form, digits = linear(index), list[tuple[int, Any]]()
        first = form.offset
        for atom, factor in form.terms.items():
            axis, level = coordinate_axis(atom), levels.get(atom)
            if (atom if axis is None else axis) not in unused:
                return None
            unused.remove(atom if axis is None else axis)
            if level is not None:
                if (begin := constant(level.args[0]) if isinstance(level.op, ops.Loop) else 0) is None:
                    return None
                first += factor * begin
                digits.append((factor, build.dim(level.length)))
                paired = [k for other, k in form.terms.items() if level.params[-1] in other.shape]
                if isinstance(level.op, ops.Sweep) and paired != [factor]:
                    return None
            elif axis is not None and is_fixed(shape[axis]):
                digits.append((factor, shape[axis]))
            elif not any(levels[own].params[-1] in atom.shape for own in form.terms if own in levels):
                return None
        if isinstance(length, Node) and (first, digits) == (0, [(1, length)]):
            box.append(range(upper(length)))
            continue
        if not all(isinstance(count, int) for count in (length, *(count for _, count in digits))):
            return None
        first += sum(factor * (count - 1) for factor, count in digits if factor < 0)
        reached = 1
        for factor, count in sorted((abs(factor), count) for factor, count in digits):
            reached = reached * count if factor == reached else 0
        if not 0 <= first < first + reached <= upper(length):
            return None
        box.append(range(first, first + reached))
    return None if unused else box


def _cover(boxes: Sequence[Box | None], buffer: Buffer) -> bool:
    """Whether they hold every element, and no two the same one."""
    known = [box for box in boxes if box is not None]
    if len(known) < len(boxes) or sum(math.prod(map(len, box)) for box in known) != buffer.size:
        return False
    pairs = itertools.combinations(known, 2)
    return all(any(a.stop <= b.start or b.stop <= a.start for a, b in zip(*pair)) for pair in pairs)


def find_fills(program: Program, in_parts: bool = True) -> Program:
    """`in_parts` says whether a buffer without zeros keeps what one store wrote while another writes the rest."""
    touches: dict[Buffer, list[Box | None]] = {}
    for effect, nest in statements(program.body):
        if isinstance(effect.op, ops.Memory):
            box = _box(effect, nest) if isinstance(effect.op, ops.Store) else None
            touches.setdefault(buffer_of(effect), []).append(box)
    most = math.inf if in_parts else 1
    filled = [x for x, own in touches.items() if x.initial is None and len(own) <= most and _cover(own, x)]
    sums = {store for store in nodes_with(program, ops.Store) if adds(store) and buffer_of(store) in filled}

    def overwrite(new: Rewriter, node: Node) -> Node | None:
        return new.remake(node, new.all(node.args), ops.Store(buffer_of(node))) if node in sums else None

    program = dataclasses.replace(program, filled=tuple(dict.fromkeys([*program.filled, *filled])))
    return ByRule(overwrite).program(program) if sums else program
