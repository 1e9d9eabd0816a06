"""Emits a reduction or a contraction, a block of results at a time. Their sums stay in registers until they are done.

for each block of results:
  for each term:
    totals[k] += a * b        one for each vector of the block
  finish(totals[k])
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from lowering import ops
from lowering.analysis.bytes import byte_bounds
from lowering.backends.native import dots
from lowering.backends.native.arithmetic import extreme_ignoring_nan, extreme_of
from lowering.backends.native.fusion import LoopNest, summed_operands
from lowering.backends.native.lanes import sides
from lowering.backends.native.llvm import Register, constant, like, register_element
from lowering.backends.native.nests import Finish, Nests
from lowering.backends.native.points import Point, Position, element_of, scaled
from lowering.backends.native.prefetch import Cursor, Stream, cursors
from lowering.backends.native.versions import versioned
from lowering.ir.intervals import fits_32_bits
from lowering.ir.nodes import Node, inputs, postorder
from lowering.ir.types import I16, I32, INDEX, LONGEST_CHAIN, U8, DType
from lowering.ops.functions import neutral
from lowering.schedule.cost.lanes import CHAINS, register_block
from lowering.thresholds import PIECES


def _even(count: int, most: int) -> int:
    """The side of the fewest pieces, all of nearly one size."""
    return -(-count // -(-count // most))


def _narrow_terms(node: Node) -> DType | None:
    """Of a sum of small integers: a narrower type, in which a few of the terms can be added before they are widened."""
    x = node.args[0]
    if not isinstance(node.op, ops.Reduce) or node.op.combine is not ops.ADD or not isinstance(x.op, ops.Cast):
        return None
    if not node.dtype.is_integer or node.dtype.bits < 32 or x.args[0].dtype.bits > 8 or x.args[0].dtype.is_float:
        return None
    low, high = byte_bounds(x.args[0])
    return U8 if low >= 0 and PIECES * high <= U8.limits[1] else I16


class Sum:
    def __init__(self, nests: Nests, nest: LoopNest, node: Node, lanes: int) -> None:
        self.nests, self.nest, self.node = nests, nest, node
        self.reader, self.f, self.cpu = nests.reader, nests.f, nests.cpu
        self.lanes, self.op = lanes, node.op_as(ops.Reduction).function
        self.operands, _ = summed_operands(node, nest.summed_dims, nest.outer_rank)
        is_place = node.dtype is INDEX and self.op.picks and fits_32_bits(node.args[0]) and all(nest.shape)
        self.dtype = I32 if is_place else node.dtype
        """Of the totals. Indices take half the lanes of a register if they fit."""
        self.unit = self.unit_of(self.lanes)
        self.is_horizontal = nest.lane is not None and nest.lane >= nest.outer_rank
        """Whether the lanes hold different terms of one sum, and not one term of different sums."""
        self.registers = max(4 * lanes // self.cpu.vector_bytes, 1)
        """That one total takes."""
        summed = (d for d in range(nest.outer_rank, len(nest.shape)) if nest.shape[d] != 1)
        self.summed = sorted(summed, key=lambda d: d == nest.lane)
        kept = self.layout()
        self.cuts = [(d, 1) for d in range(nest.outer_rank) if d not in kept and nest.shape[d] != 1] + [*kept.items()]
        self.shares_operands = nest.contracts and len(kept) > 1
        """Then its loads are few beside its products, and so are their masks."""
        self.is_extreme = node.dtype.is_float and self.op in (ops.MAXIMUM, ops.MINIMUM)
        self.narrow = _narrow_terms(node)
        self.joined = None if self.is_horizontal or nest.sums_scores else self.joined_sum()

    def unit_of(self, lanes: int) -> Register:
        return constant(neutral(self.op, self.dtype), register_element(self.dtype), lanes)

    def emit(self, streams: Sequence[Stream], finish: Finish) -> None:
        self.nests.blocks(self.nest.shape, self.cuts, lambda at, lengths, _: self.block(at, lengths, streams, finish))

    def layout(self) -> dict[int, int]:
        """How many elements along each dimension have their sums in registers at once."""
        nest, lane, lanes = self.nest, self.nest.lane, self.lanes
        if lane is None or nest.is_rare:
            return {} if lane is None or self.is_horizontal else {lane: lanes}
        down, across = sides(nest, lane)
        rows, columns = (1 if d is None else -(-nest.shape[d] // (lanes if d == lane else 1)) for d in (down, across))
        if isinstance(self.node.op, ops.Contract):
            registers = self.cpu.registers // (2 if self.node.dtype.bits == 64 else 1)
            rows, columns, _ = register_block(rows, columns, registers)
            if self.is_horizontal:
                rows, columns = min(rows, 4), min(columns, 4 if self.cpu.registers > 16 else 2)
        else:
            # Rows that lack an operand's dimension share its loads.
            is_shared = any(lane in dims and down not in dims for _, dims in nest.reads)
            most = CHAINS * nest.copies // PIECES // self.registers
            columns = _even(columns, max(most, 1)) if across == lane else 1
            rows = min(rows, max(most // columns // (1 + self.is_horizontal), 1)) if is_shared else 1
        order = [(across, columns), (down, rows)]
        # The inner loop reads its operand again and again, so one that outgrows the cache belongs to the outer loop.
        if down is not None and across is not None and nest.shape[down] > nest.shape[across]:
            read = 4 * nest.shape[down] * math.prod(nest.shape[nest.outer_rank :])
            order = order[:: -1 if read > self.cpu.second_cache // 2 else 1]
        return {d: n * (lanes if d == lane else 1) for d, n in order if d is not None}

    def joined_sum(self) -> tuple[Node, Node] | None:
        """For `rescaled + contraction`, the sum and its other term, from which the accumulators can start."""
        total, node = self.nest.node, self.node
        if total.op is not ops.ADD or node not in total.args or total.shape != node.shape:
            return None
        if math.prod(self.nest.shape[self.nest.outer_rank :]) > LONGEST_CHAIN:
            return None
        other = total.args[total.args[0] is node]
        return None if isinstance(other.op, ops.Param) or node in postorder([other], inputs) else (total, other)

    def unrolling(self, vectors: int, steps: int) -> tuple[int, int]:
        """How many accumulators each vector of a block gets, and how many terms one turn of the loop adds."""
        is_one_chain = self.nest.sums_scores and not self.is_horizontal
        ways = 1 if is_one_chain else max(1, min(CHAINS // (vectors * self.registers), steps, self.nest.copies))
        pairs_up = ways == 1 and isinstance(self.node.op, ops.Contract) and steps % 2 == 0 and not self.nest.is_rare
        if pairs_up and vectors > CHAINS:
            return ways, 2
        together = 2 if self.is_extreme else PIECES if self.narrow else 1
        return ways, ways * min(together, steps // ways, self.nest.copies)

    def prefetched(self, streams: Sequence[Stream], starts: dict[int, Position], turns: int) -> list[Cursor]:
        """This block's share of what the next chunk will read."""
        reader, number, count = self.reader, constant(0), 1
        for d, side in self.cuts if streams else ():
            share = reader.op("udiv", reader.total(*scaled([(starts[d], 1)])), side)
            blocks = -(-self.nest.shape[d] // side)
            number, count = reader.total(((number, blocks), (share, 1)), 0), count * blocks
        if self.nest.is_rare or not self.summed:
            return []
        return [cursor for stream in streams for cursor in cursors(reader, stream, number, count, turns)]

    def term(self, point: Point) -> list[Register]:
        """Its operands. Lanes past the end of a row hold what changes nothing."""
        reader, dtype = self.reader, self.dtype
        packed = self.node.op.packing if isinstance(self.node.op, ops.Dot) else None
        values = [reader.read(x, point.seen_by(x, dims)) for x, dims in self.operands]
        if not packed:
            values = [reader.widened(value, x.dtype, dtype) for value, (x, _) in zip(values, self.operands)]
        values = [reader.splat(value, self.lanes) for value in values]
        if self.is_horizontal and (tail := reader.tail(point)) is not None:
            values = [self.f.select(tail, x, constant(0, "i32", self.lanes) if packed else self.unit) for x in values]
        return values

    def added(self, total: Register, points: Sequence[Point]) -> Register:
        f, op = self.f, self.node.op
        terms = map(self.term, points)
        if self.is_extreme:
            return extreme_of(f, self.cpu, self.op, [value for (value,) in terms], total)
        if self.narrow and len(points) > 1:
            parts = (f.convert("trunc", value, register_element(self.narrow)) for (value,) in terms)
            joined = reduce(partial(f.binary, "add"), parts)
            return f.binary("add", total, self.reader.widened(joined, self.narrow, self.dtype))
        for values in terms:
            if isinstance(op, ops.Dot):
                total = dots.accumulate(f, self.cpu, op.packing, total, *values)
            elif isinstance(op, ops.Reduce):
                total = self.reader.combine(self.op, self.dtype, values[0], total)
            elif self.dtype.is_float:
                total = f.intrinsic("fmuladd", *values, total)
            else:
                total = f.binary("add", total, f.binary("mul", *values))
        return total

    def merged(self, accumulators: list[Register]) -> Register:
        f, combine = self.f, partial(self.reader.combine, self.op, self.dtype)
        total = vector = reduce(combine, accumulators)
        if not self.is_horizontal or total.lanes == 1:
            return total
        # One test of all the lanes for NaN is quicker than one in each step.
        combine = partial(extreme_ignoring_nan, f, self.cpu, self.op) if self.is_extreme else combine
        while (half := total.lanes // 2) > 0:
            total = combine(*(f.shuffle(total, None, range(start, start + half)) for start in (0, half)))
        if not self.is_extreme:
            return total
        return f.select(f.any(f.binary("fcmp uno", vector, vector)), like(total, math.nan), total)

    def block(
        self, starts: dict[int, Position], lengths: dict[int, int], streams: Sequence[Stream], finish: Finish
    ) -> None:
        nests, nest, reader, summed, joined = self.nests, self.nest, self.reader, self.summed, self.joined
        # The vectors stay in registers while the rows pass, which is what `register_block` has room for.
        ordered = sorted(reversed(lengths), key=lambda d: d == nest.lane)
        points = nests.points(len(nest.shape), starts, {d: lengths[d] for d in ordered}, nest.lane, self.lanes)
        terms_a_step = self.lanes if self.is_horizontal else 1
        steps = -(-nest.shape[summed[-1]] // terms_a_step) if summed else 1
        ways, unrolled = self.unrolling(len(points), steps)
        side = terms_a_step * unrolled
        fetched = self.prefetched(streams, starts, -(-steps // unrolled))

        def turn(places: dict[int, Position], sizes: dict[int, int], totals: list[Register]) -> list[Register]:
            for start, stride in fetched:
                moved = scaled([(places[summed[-1]], stride // side)])
                reader.prefetch(reader.pointer(start, "i8", *moved), 2)
            terms = []
            for way, inner in enumerate(nests.points(len(nest.shape), places, sizes, nest.lane, self.lanes)):
                for k, point in enumerate(points, way % ways * len(points)):
                    index = point.at[: nest.outer_rank] + inner.at[nest.outer_rank :]
                    terms.append((k, (inner if self.is_horizontal else point)._replace(at=index)))

            def add() -> list[Register]:
                sums = list(totals)
                if self.is_extreme or self.narrow:
                    for k in dict.fromkeys(k for k, _ in terms):
                        sums[k] = self.added(sums[k], [point for own, point in terms if own == k])
                else:
                    for k, point in terms:
                        sums[k] = self.added(sums[k], [point])
                return sums

            return add() if self.shares_operands else versioned(reader, [(nest, point) for _, point in terms], add)

        results = [point.seen_by(self.node, nest.summed_dims) for point in points]
        first = [reader.splat(reader.read(joined[1], own), self.lanes) if joined else self.unit for own in results]
        cuts = [(d, side if d == summed[-1] else 1) for d in summed]
        totals = nests.blocks(nest.shape, cuts, turn, first + [self.unit] * (len(points) * (ways - 1)))
        for k, (point, result) in enumerate(zip(points, results)):
            reader.known[joined[0] if joined else self.node, result] = reader.resized(
                self.merged(totals[k :: len(points)]), element_of(self.node)
            )
            finish(point._replace(at=point.at[: nest.outer_rank]))
