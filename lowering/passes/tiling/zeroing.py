"""Find the buffers whose every element is written exactly once. They need no zeros first, and an add is a plain store.

The plan's `filled` lists them. On a CPU it also lists those that one stage writes whole before others add to them.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from lowering import build, ops
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, postorder
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer
from lowering.ops import control
from lowering.ops.access import access, access_shape, adds, indexed_shape
from lowering.ops.dynamic import is_fixed
from lowering.rewriting.nests import Level, nodes_with, statements
from lowering.schedule.sites import Scheduler
from lowering.simplify.linear import coordinate_axis, linear
from lowering.thresholds import CACHED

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


class _FillsFirst(Rewriter):
    """Moves the stages that only add to a buffer behind the one that covers it, which then need not add."""

    def __init__(self, program: Program, buffer: Buffer, fill: Node, stage: Node, earlier: Sequence[Node]) -> None:
        super().__init__()
        self.top, self.buffer, self.fill, self.stage, self.earlier = program.body, buffer, fill, stage, earlier

    def effects(self, region: Region) -> None:
        if region is not self.top:
            return super().effects(region)
        self.entered.update(region.effects)
        for effect in (own for own in region.effects if own not in self.earlier):
            self.all([effect, *self.earlier] if effect is self.stage else [effect])

    def visit(self, node: Node) -> Node:
        if node is not self.fill:
            return super().visit(node)
        return self.remake(node, self.all(node.args), ops.Store(self.buffer))


def _fill_first(program: Program, buffer: Buffer, fill: Node) -> Program:
    earlier: list[Node] = []
    for stage in program.body.effects:
        accesses = [node for node in postorder([stage]) if isinstance(node.op, ops.Memory) and node.effect]
        own = [node for node in accesses if buffer_of(node) is buffer]
        if own == [fill] and control.is_grid(stage):
            moved = _FillsFirst(program, buffer, fill, stage, earlier)
            return moved.program(program, filled=(*program.filled, buffer))
        if own and (own != accesses or fill in own or not all(map(adds, own)) or not control.is_grid(stage)):
            break
        earlier += [stage] * bool(own)
    return program


def _covering(program: Program, buffer: Buffer) -> Node | None:
    """The first sum that reaches each of its elements once."""
    sums = ((x, nest) for x, nest in statements(program.body) if adds(x) and buffer_of(x) is buffer)
    return next((store for store, nest in sums if _cover([_box(store, nest)], buffer)), None)


def spare_zeros(program: Program, scheduler: Scheduler) -> Program:
    program = find_fills(program)
    if not scheduler.machine.near_bytes or not any(map(control.is_grid, program.body.effects)):
        return program
    for buffer in program.outputs:
        is_blank = buffer.initial is None and buffer not in program.filled and buffer.size > CACHED
        if is_blank and (fill := _covering(program, buffer)) is not None:
            program = _fill_first(program, buffer, fill)
    return program
