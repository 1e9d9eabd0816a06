"""Add through a permutation by reading through its inverse, as the gradient of a rotation or of swapped pairs can.

    d_x[(d + 64) % 128] += a[d]
    d_x[d] += b[d]                    ->      d_x[d] += a[(d - 64) % 128] + b[d]

A sum's terms may come in any order. Tiles of the second form never meet, and the buffer needs no zeros first.
"""

from __future__ import annotations

import functools

import numpy as np

from lowering import build, ops
from lowering.analysis.patterns import cases, stays_near
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer
from lowering.ops.access import access, access_shape, adds
from lowering.ops.movement import unviewed
from lowering.rewriting.slicing import gather
from lowering.simplify.linear import affine, linear


def _inverse(index: Node) -> Node | None:
    """Of a vector of indices that is a rotation, or that undoes itself."""
    axes, x = varying(index.shape), unviewed(index)
    if len(axes) != 1 or affine(index) or not stays_near(linear(index), axes[0]):
        return None
    length = index.shape[axes[0]]
    is_wrapped = x.op is ops.MOD and not x.args[1].rank and build.dim(x.args[1]) == length
    if is_wrapped and (turned := affine(x.args[0])) and list(turned.steps.values()) == [1]:
        return (build.coordinate(index.shape, axes[0]) - turned.base.node()) % length
    known = cases(index)
    if known is None or len(known) > 1 or not np.array_equal(np.sort(known[0]), np.arange(known.size)):
        return None
    return index if np.array_equal(known[0][known[0]], np.arange(known.size)) else None


def _in_order(store: Node) -> tuple[Node, tuple[Node, ...]]:
    """Its value and its indices, with each permutation undone."""
    shape, indices = access_shape(store), access(store)[1]
    picks, straight = build.coordinates(shape), dict[int, int]()
    for position, index in enumerate(indices):
        if (inverse := _inverse(index)) is not None and (axis := varying(index.shape)[0]) not in straight.values():
            picks[axis], straight[position] = inverse, axis
    if not straight:
        return store.args[0], indices
    value, *moved = (gather(x, picks, len(shape)) for x in (store.args[0], *indices))
    return value, tuple(build.coordinate(shape, straight[k]) if k in straight else x for k, x in enumerate(moved))


def _sums(program: Program, buffer: Buffer) -> list[Node]:
    """The stores to a buffer, if one permutes, and all are statements that add light values."""
    stores = [x for x in postorder(program.body.roots) if x.effect and getattr(x.op, "buffer", None) is buffer]
    for store in stores:
        is_plain = adds(store) and store in program.body.effects and constant(access(store)[0]) is True
        if not is_plain or any(arg.free or not is_light(arg) for arg in store.args):
            return []
    return stores if any(_inverse(index) is not None for store in stores for index in access(store)[1]) else []


class _Inverter(Rewriter):
    def __init__(self, sums: dict[Buffer, list[Node]]) -> None:
        super().__init__()
        self.sums = {store: stores for stores in sums.values() for store in stores}

    def effects(self, region: Region) -> None:
        self.entered.update(region.effects)
        for effect in region.effects:
            if effect not in self.sums:
                self.lookup(effect)
            elif effect is self.sums[effect][-1]:
                with build.setting(source=effect.source):
                    self.add(self.sums[effect])

    def add(self, stores: list[Node]) -> None:
        """Those that go to the same places become one."""
        terms: dict[tuple[object, tuple[Node, ...]], list[Node]] = {}
        for store in stores:
            assert store.origin is not None
            store.origin.is_idle = True
            value, indices = _in_order(store)
            terms.setdefault((access_shape(store), indices), []).append(build.broadcast(value, access_shape(store)))
        for (_, indices), values in terms.items():
            build.store(buffer_of(stores[0]), indices, functools.reduce(ops.ADD, values), combine=ops.ADD)


def invert_permutations(program: Program) -> Program:
    added = (x for x in program.body.effects if adds(x) and not all(map(affine, access(x)[1])))
    sums = {buffer: _sums(program, buffer) for buffer in map(buffer_of, added) if not buffer.dtype.is_narrow}
    return _Inverter(sums).program(program) if any(sums.values()) else program
