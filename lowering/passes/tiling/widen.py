"""Sum in f64 where a statement may add very many terms into one element of an f32 buffer.

    for i in range(10**7):                for i in range(10**7):
      bins[place[i]] += x[i]      ->        wide[place[i]] += f64(x[i])
                                          bins[:] += f32(wide[:])

Histograms and the gradients of shared parameters are such sums. The statement must do nothing else to the buffer, so
only the order and the rounding of the additions change.

A sum of 16-bit numbers is left as it is if so many workers get a copy of its buffer that each adds only a few terms.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.analysis.work import TYPICAL_LENGTH, elements
from lowering.ir.nodes import Node, Origin, Program, Region, buffer_of, buffers, postorder
from lowering.ir.types import F32, F64, Buffer
from lowering.ops.access import access, access_shape
from lowering.ops.dynamic import true_shape
from lowering.passes.tiling.busy_rows import BusyRows, busy_rows
from lowering.passes.tiling.distribute import add_whole, distribute
from lowering.rewriting.cuts import stores_of
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import Level, replay, statements, sums_of
from lowering.schedule.sites import Scheduler
from lowering.simplify.linear import affine

_CHAINS_ALLOWED = 4
"""A second buffer costs memory, so a sum in memory may be this many times as long as one in registers."""
_CHAINS_OF_PRODUCTS = 16
"""And longer where it adds whole blocks of products, whose speed rests on the traffic to that buffer."""


def _terms(store: Node, nest: Sequence[Level | None]) -> int:
    levels = [level for level in nest if level is not None]
    tiles = {level.params[1]: level.step for level in levels if isinstance(level.op, ops.Sweep)}
    return math.prod(level.steps for level in levels) * elements(access_shape(store), tiles)


def _is_long(store: Node, nest: Sequence[Level | None], statement: Node, chain: int) -> bool:
    """Whether an element takes too many terms. With scattered indices any one may take them all.

    A `while` counts as any other loop of an unknown length.
    """
    whiles = (node for node in postorder([statement]) if isinstance(node.op, ops.While) and node.effect)
    depth = sum(any(own is store for own, _ in statements(loop.regions[1])) for loop in whiles)
    terms, size = _terms(store, nest) * TYPICAL_LENGTH**depth, buffer_of(store).size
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


def _long_sums(statement: Node, body: Region, scheduler: Scheduler) -> list[Node]:
    machine, chain = scheduler.machine, scheduler.blocking.longest_chain
    if not machine.has_f64 or (machine.rounds_products and _adds_rounded(statement, body)):
        return []
    sums = ((node, nest) for node, nest in sums_of(statement) if node.args[0].dtype is F32)
    return [node for node, nest in sums if _is_long(node, nest, statement, chain)]


def _adds_narrow(store: Node) -> bool:
    """Whether its terms come from 16-bit floats, whose rounding outweighs that of two short sums."""
    return any(
        isinstance(node.op, ops.Load) and node.rank and node.dtype.is_narrow_float for node in postorder([store])
    )


def _short_in_copies(stores: Sequence[Node], program: Program, scheduler: Scheduler) -> set[Origin | None]:
    """Of the stores that will go to a few private copies, each of which takes a few terms."""
    sizes = {own.origin: buffer_of(own).size for own in stores if _adds_narrow(own)}
    if scheduler.machine.caches_stores or not sizes:
        return set()
    trial, chain, long = scheduler.trial(), scheduler.blocking.longest_chain, set()
    for node, nest in statements(distribute(program, trial).body):
        if node.origin in sizes:
            size, is_even = buffer_of(node).size, None not in nest and all(map(affine, access(node)[1]))
            if not is_even or size > chain * sizes[node.origin] or _terms(node, nest) > chain * size:
                long.add(node.origin)
    return sizes.keys() - long


class _Widener(Materialiser):
    def __init__(self, scheduler: Scheduler, long: Mapping[Node, Sequence[Node]], counts_rows: bool) -> None:
        super().__init__()
        self.scheduler, self.long, self.counts_rows = scheduler, long, counts_rows
        self.busy: dict[Buffer, BusyRows] = {}
        self.wide: dict[Buffer, Buffer] = {}

    def statement(self, statement: Node) -> None:
        long = dict.fromkeys(map(buffer_of, self.long[statement]))
        limit = _CHAINS_ALLOWED * self.scheduler.blocking.longest_chain
        self.busy = {own: rows for own in long if self.counts_rows and (rows := busy_rows(self, statement, own, limit))}
        self.wide = {own: self.temporary(own.name, F64, true_shape(own)) for own in long if own not in self.busy}
        self.lookup(statement)
        for rows in self.busy.values():
            rows.finish()
        for buffer, wide in self.wide.items():
            replay(add_whole(buffer, wide, self.scheduler))

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Store) and buffer_of(node) in self.busy:
            return self.busy[buffer_of(node)].add(node, self.all(node.args))
        if not isinstance(node.op, ops.Store) or buffer_of(node) not in self.wide:
            return super().visit(node)
        value, *place = self.all(node.args)
        return build.restate(node, [build.cast(value, F64), *place], node.op.moved_to(self.wide[node.op.buffer]))


def widen_sums(program: Program, scheduler: Scheduler, counts_rows: bool = False) -> Program:
    """`counts_rows` lets a large table have only its busy rows in f64."""
    found = {statement: _long_sums(statement, program.body, scheduler) for statement in program.body.effects}
    short = _short_in_copies([store for stores in found.values() for store in stores], program, scheduler)
    long = {statement: [own for own in stores if own.origin not in short] for statement, stores in found.items()}
    return _Widener(scheduler, long, counts_rows).program(program) if any(long.values()) else program
