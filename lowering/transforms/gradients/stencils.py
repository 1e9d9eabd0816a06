"""The gradient of a stencil as a stencil: shifted sums into one buffer become one sum of shifted values.

    d_x[0:N-1] += a[:]
    d_x[1:N] += b[:]          ->      d_x[i] += select(i < N - 1, a[i], 0) + select(i >= 1, b[i - 1], 0)

Tiles of the first form overlap, so each worker would need a copy of the buffer.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.predicates import conjuncts
from lowering.analysis.work import elements, is_light
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, Buffer
from lowering.ops.access import access, access_shape, adds
from lowering.ops.dynamic import true_shape
from lowering.rewriting.slicing import gather
from lowering.schedule.features import Work
from lowering.schedule.space.storing import ANY_MACHINE, is_worth_storing
from lowering.simplify.linear import affine


def _shift(store: Node) -> tuple[int, ...] | None:
    """Where a store begins, if it adds an elementwise value to a box that fills most of its buffer."""
    buffer, shape = buffer_of(store), access_shape(store)
    is_box = adds(store) and len(shape) == len(buffer.shape) and all(isinstance(length, int) for length in shape)
    if not is_box or any(arg.free or not is_light(arg) for arg in store.args):
        return None
    if 2 * elements(shape) < buffer.size:
        return None
    starts = []
    for axis, index in enumerate(access(store)[1]):
        pattern = affine(index)
        if pattern is None or pattern.base.terms or pattern.steps != ({} if shape[axis] == 1 else {axis: 1}):
            return None
        starts.append(pattern.base.offset)
    return tuple(starts)


def _stencil(program: Program, buffer: Buffer) -> dict[Node, tuple[int, ...]]:
    """Every access to the buffer, with its shift. Empty unless all have one, they differ, and gathering pays."""
    accesses = {x for x in program.body.reached if isinstance(x.op, ops.Memory) and x.op.buffer is buffer}
    shifts = {x: shift for x in program.body.effects if x in accesses and (shift := _shift(x)) is not None}
    if len(shifts) < len(accesses) or len(set(shifts.values())) < 2:
        return {}
    # What the stores share is computed again for each shift. Otherwise two workers at least each store a copy.
    operations = sum(Work(store.args[:2]).total for store in shifts)
    return {} if is_worth_storing(ANY_MACHINE, 2 * buffer.bytes, 2, operations) else shifts


def _unspread(new: Rewriter, node: Node) -> Node | None:
    """A mask along an axis that the indices do not have would make a load read each element for every place on it."""
    if not isinstance(node.op, ops.Load) or not node.dtype.is_float or node.effect:
        return None
    valid, indices = access(node)
    axes, conditions = {axis for index in indices for axis in varying(index.shape)}, conjuncts(valid)
    own = [condition for condition in conditions if axes.issuperset(varying(condition.shape))]
    if len(own) == len(conditions):
        return None
    mask = functools.reduce(ops.AND, new.all(own), build.const(True, BOOL))
    return build.select(new(valid), build.emit(node.op, mask, *new.all(indices)), 0)


def _term(store: Node, shift: Sequence[int], places: Sequence[Node]) -> Node:
    picks, inside = [place - start for place, start in zip(places, shift)], build.const(True, BOOL)
    for pick, length in zip(picks, access_shape(store)):
        inside = inside & ((pick >= 0) & (pick < length))
    value, valid = (gather(arg, picks, len(picks), inside) for arg in store.args[:2])
    return build.select(inside & valid, ByRule(_unspread)(value), 0)


class _Gatherer(Rewriter):
    def __init__(self, stencils: Sequence[dict[Node, tuple[int, ...]]]) -> None:
        super().__init__()
        self.stencils = {store: stencil for stencil in stencils for store in stencil}

    def effects(self, region: Region) -> None:
        for effect in region.effects:
            if effect not in self.stencils:
                self.lookup(effect)
            elif effect is list(self.stencils[effect])[-1]:
                buffer = buffer_of(effect)
                with build.setting(source=effect.source):
                    places = build.coordinates(true_shape(buffer))
                    terms = (_term(store, shift, places) for store, shift in self.stencils[effect].items())
                    build.store(buffer, places, functools.reduce(ops.ADD, terms), combine=ops.ADD)


def gather_shifts(program: Program) -> Program:
    written = buffers(program.body.roots, ops.Store)
    stencils = [stencil for buffer in written if (stencil := _stencil(program, buffer))]
    return _Gatherer(stencils).program(program) if stencils else program
