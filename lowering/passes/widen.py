"""Sum in f64 where a statement may add very many terms into one element of an f32 buffer.

    for i in range(10**7):                for i in range(10**7):
      bins[place[i]] += x[i]      ->        wide[place[i]] += f64(x[i])
                                          bins[:] += f32(wide[:])

Histograms and the gradients of shared parameters are such sums. The statement must do nothing else to the buffer, so
only the order and the rounding of the additions change.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.work import Work
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, postorder
from lowering.ir.types import F32, F64, Buffer
from lowering.ops.access import access, access_shape
from lowering.passes.whole import add_whole
from lowering.rewriting.cuts import stores_of
from lowering.rewriting.nests import Level, NestRewriter, replay, sums_of
from lowering.schedule.scheduler import Scheduler
from lowering.simplify.linear import affine
from lowering.targets import Target

_CHAINS_ALLOWED = 4
"""A second buffer costs memory, so a sum in memory may be this many times as long as one in registers."""
_CHAINS_OF_PRODUCTS = 16
"""And longer where it adds whole blocks of products, whose speed rests on the traffic to that buffer."""


def _is_long(store: Node, nest: Sequence[Level | None], chain: int) -> bool:
    """Whether an element takes too many terms. With scattered indices any one may take them all."""
    levels, size = [level for level in nest if level is not None], buffer_of(store).size
    tiles = {level.params[1]: level.step for level in levels if isinstance(level.op, ops.Sweep)}
    terms = math.prod(level.steps for level in levels) * Work((), tiles).elements(access_shape(store))
    if not all(map(affine, access(store)[1])):
        return terms > max(size, _CHAINS_ALLOWED * chain)
    adds_products = any(isinstance(node.op, ops.Contract) for node in postorder(store.args[:1]))
    return terms > (_CHAINS_OF_PRODUCTS if adds_products else _CHAINS_ALLOWED) * chain * size


def _has_products(statement: Node) -> bool:
    return any(isinstance(node.op, ops.Contract) for node in postorder([statement]))


def _adds_rounded(statement: Node, body: Region) -> bool:
    """Whether its terms are products, or were stored by statements that compute products."""
    values = [store.args[0] for store in stores_of([statement])]
    homes = {buffer_of(x).home if isinstance(x.op, ops.Load) else None for x in values}
    return _has_products(statement) or homes <= set(buffers(filter(_has_products, body.effects), ops.Store))


def _long_sums(statement: Node, body: Region, target: Target) -> list[Buffer]:
    if not target.has_f64 or (target.rounds_products and _adds_rounded(statement, body)):
        return []
    sums = sums_of(statement)
    chain = target.longest_chain
    long = [buffer_of(node) for node, nest in sums if node.args[0].dtype is F32 and _is_long(node, nest, chain)]
    return list(dict.fromkeys(long))


class _Widener(NestRewriter):
    def __init__(self, body: Region, target: Target) -> None:
        super().__init__()
        self.top, self.target = body, target
        self.wide: dict[Buffer, Buffer] = {}

    def effects(self, region: Region) -> None:
        if region is not self.top:
            return super().effects(region)
        for statement in region.effects:
            long = _long_sums(statement, region, self.target)
            self.wide = {own: self.temporary(own.name, F64, own.shape) for own in long}
            self.lookup(statement)
            for buffer, wide in self.wide.items():
                replay(add_whole(buffer, wide, self.target))

    def visit(self, node: Node) -> Node:
        if not isinstance(node.op, ops.Store) or buffer_of(node) not in self.wide:
            return super().visit(node)
        value, *place = self.all(node.args)
        return build.restate(node, [build.cast(value, F64), *place], node.op.moved_to(self.wide[node.op.buffer]))


def widen_sums(program: Program, scheduler: Scheduler) -> Program:
    is_needed = any(_long_sums(statement, program.body, scheduler.target) for statement in program.body.effects)
    return _Widener(program.body, scheduler.target).program(program) if is_needed else program
