"""Slide several steps of a stencil down each strip of rows, so that they find each other's rows in the cache.

    for each step:                        for each round of steps:
      b[rows] = f(a[rows ± 1])     ->       parallel strip:  for i in strip:  each store of the round does one row
      a[rows] = f(b[rows ± 1])              parallel strip:  the same, for the rows that were left around its first

No store touches a written buffer further than `reach` rows from its own, counting around the ends. The n-th store of a
round stays `n * reach` rows behind the first, so all that it reads is ready, and no earlier store still needs what it
overwrites. For the same reason it first leaves out so many rows at each end of a strip.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowering import build, ops
from lowering.analysis.patterns import cases
from lowering.analysis.work import elements, trips
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, postorder
from lowering.ir.rewrite import Rewriter, inline
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer
from lowering.ops import control
from lowering.ops.access import access, access_shape
from lowering.rewriting.cuts import cuts
from lowering.schedule.sites import Scheduler, Site
from lowering.thresholds import PIECES, SHORT_AXIS, TOLERATED_SHARE, WORTH_A_WORKER


@dataclass(frozen=True)
class _Statement:
    """A store with its loads."""

    rows: range
    region: Region
    """It does one of those rows, given its number among them."""
    reach: int


def _statement(effects: Sequence[Node], written: Sequence[Buffer], height: int) -> _Statement | None:
    store = effects[-1]
    shape, first = access_shape(store), access(store)[1][0]
    is_light = not any(node.op.is_heavy or node.regions for node in postorder(store.args))
    if store.op_as(ops.Store).combine or not is_light or not all(isinstance(length, int) for length in shape):
        return None
    if any(own.effect and own not in effects for effect in effects for own in effect.free):
        return None
    if not varying(first.shape):
        count, whole = 1, Region(tuple(control.chunk_params(build.index(1))), tuple(effects), ())
    elif (cut := next(cuts(effects, ()), None)) is not None and cut.name == "0" and isinstance(cut.length, int):
        count, whole = cut.length, cut.region
    else:
        return None
    number = control.counter(build.index(0), build.index(count))
    region = build.region([number], lambda _: inline(whole, [number, build.index(1)]))
    indices = [access(own)[1][0] for own in region.effects if buffer_of(own) in written]
    found = [None if varying(index.shape) or index.free - {number} else cases(index) for index in indices]
    if not region.effects or not isinstance(region.effects[-1].op, ops.Store) or any(own is None for own in found):
        return None
    touched = np.array([np.broadcast_to(np.ravel(own), count) for own in found if own is not None])
    rows = range(touched[-1, 0], touched[-1, 0] + count)
    if rows.start < 0 or rows.stop > height or (touched[-1] != rows).any():
        return None
    apart = (touched - touched[-1]) % height
    return _Statement(rows, region, int(np.minimum(apart, height - apart).max()))


class _Steps:
    """An ordered loop, as statements that can go row by row. It has none if any cannot."""

    def __init__(self, loop: Node) -> None:
        self.loop, (body,) = loop, loop.regions
        self.statements: list[_Statement] = []
        self.written = written = buffers([loop], ops.Store)
        if loop.types or not written or not all(isinstance(effect.op, ops.Memory) for effect in body.effects):
            return
        if any(own.symbols or not own.shape or own.size < SHORT_AXIS * max(own.shape[0], 1) for own in written):
            return
        self.height = max(buffer.shape[0] for buffer in written)
        ends = [k + 1 for k, effect in enumerate(body.effects) if isinstance(effect.op, ops.Store)]
        found = [_statement(body.effects[begin:end], written, self.height) for begin, end in zip([0, *ends], ends)]
        self.statements = [own for own in found if own] if all(found) else []
        self.reach = max((own.reach for own in self.statements), default=0)
        self.lag = self.reach * len(self.statements)
        """The rows by which a step stays behind the one before it."""

    def choose(self, scheduler: Scheduler) -> int:
        """The steps in a round. 0 leaves the loop as it is."""
        machine, loop = scheduler.machine, self.loop
        if not self.statements or not self.lag or trips(loop) < 2:
            return 0
        stores = (effect for effect in loop.regions[0].effects if isinstance(effect.op, ops.Store))
        row = sum(buffer.bytes for buffer in buffers([loop])) / self.height
        rows = min(machine.near_bytes / 2 / row - 2 * self.reach, self.height / machine.workers / PIECES)
        most = min(self.height // machine.workers // (2 * self.lag), trips(loop))
        is_large = 2 * max(elements(access_shape(store)) for store in stores) >= WORTH_A_WORKER
        is_even = max(len(own.rows) for own in self.statements) >= (1 - TOLERATED_SHARE) * self.height
        guess = min(max(int(rows // self.lag), 0), most) if is_large and is_even else 0
        ways = [0, *(count for count in (guess // PIECES, guess // 2, 2 * guess or 1) if 0 < count <= most)]
        return scheduler.decide(Site.at("skew", "the loop", loop, build.dim(control.length(loop))), guess, ways)

    def emit(self, begin: Node, end: Node, each: int, workers: int) -> None:
        """Strips are as many as leave most rows to the first stage, and twice as high as a round's lag at least."""
        height, counter = self.height, self.loop.regions[0].params[0]
        strips = workers * min(max(height // (workers * PIECES * each * self.lag), 1), PIECES)

        def stage(first: Node, count: Node, is_rest: bool, strip: Node) -> None:
            top = strip * height // strips

            def step(ahead: Node, turn: Node) -> None:
                for position, statement in enumerate(self.statements):
                    behind = turn * self.lag + position * self.reach
                    row = (top + ahead - behind) % height if is_rest else top + ahead - behind
                    is_due = ahead < 2 * behind if is_rest else ahead >= 2 * behind
                    rows = statement.rows
                    number = build.minimum(build.maximum(row - rows.start, 0), len(rows) - 1)
                    do = partial(inline, statement.region, [number], {counter: first + turn})
                    build.branch(is_due & (row >= rows.start) & (row < rows.stop), do, lambda: ())

            length = 2 * self.lag * count if is_rest else (strip + 1) * height // strips - top
            build.loop(0, length, (), lambda ahead: build.loop(0, count, (), partial(step, ahead)))

        def one_round(number: Node) -> None:
            first = begin + number * each
            for is_rest in (False, True):
                build.parallel(0, strips, partial(stage, first, build.minimum(end - first, each), is_rest))

        build.loop(0, build.ceil_div(end - begin, each), (), one_round)


class _Skewer(Rewriter):
    def __init__(self, chosen: dict[Node, tuple[_Steps, int]], workers: int) -> None:
        super().__init__()
        self.chosen, self.workers = chosen, workers

    def control(self, node: Node) -> Sequence[Node]:
        if node not in self.chosen:
            return super().control(node)
        steps, each = self.chosen[node]
        steps.emit(self(node.args[0]), self(node.args[1]), each, self.workers)
        return ()


def skew(program: Program, scheduler: Scheduler) -> Program:
    loops = (_Steps(x) for x in program.body.effects if isinstance(x.op, ops.Loop) and not x.op.parallel)
    chosen = {own.loop: (own, each) for own in loops if (each := own.choose(scheduler))}
    return _Skewer(chosen, scheduler.machine.workers).program(program) if chosen else program
