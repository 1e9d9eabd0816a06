"""Emits loop nests: elementwise ones, register-blocked sums, running sums and transposed copies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from lowering.backends.native import arithmetic, dots
from lowering.backends.native.fusion import Nest, summed_operands
from lowering.backends.native.lanes import register_block, sides, width
from lowering.backends.native.llvm import Value, constant, register_element
from lowering.backends.native.prefetch import Stream, cursors, prefetch
from lowering.backends.native.reader import ORIGIN, Point, Position, Reader, Storage
from lowering.ir.cascade import LONGEST_CHAIN
from lowering.ir.elementwise import neutral
from lowering.ir.linear import Linear
from lowering.ir.nodes import Node, inputs, postorder
from lowering.ir.types import F32, F64, I64, INDEX, DType

Finish = Callable[[Point], None]
Piece = Callable[[dict[int, Position], dict[int, int], list[Value]], Sequence[Value] | None]
"""Given where a block starts in each dimension, its lengths and the carried values, it gives the next ones."""
_CHAINS = 8
"""Independent accumulators that hide an instruction's latency."""


class Nests:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.f, self.cpu = reader, reader.f, reader.cpu
        self.streams: dict[Nest, list[Stream]] = {}

    def blocks(
        self, shape: Sequence[int], cuts: Sequence[tuple[int, int]], body: Piece, carried: Sequence[Value] = ()
    ) -> list[Value]:
        """For each (dimension, side), outermost first: a loop over the whole blocks, and then the rest."""

        def enter(depth: int, starts: dict[int, Position], lengths: dict[int, int], values: list[Value]) -> list[Value]:
            if depth == len(cuts):
                return list(body(starts, lengths, values) or ())
            dim, side = cuts[depth]
            whole = shape[dim] // side * side

            def piece(start: Position, length: int, values: list[Value]) -> list[Value]:
                with self.reader.nested():
                    return enter(depth + 1, {**starts, dim: start}, {**lengths, dim: length}, values)

            if whole > side:
                values = self.f.count(0, whole, side, values, lambda i, own: piece(Position(i), side, own))
            elif whole:
                values = piece(ORIGIN, side, values)
            return piece(Position(None, whole), shape[dim] - whole, values) if whole < shape[dim] else values

        with self.reader.nested():
            return enter(0, {}, {}, list(carried))

    def points(
        self, rank: int, starts: dict[int, Position], lengths: dict[int, int], lane: int | None, lanes: int
    ) -> list[Point]:
        """The vectors of a block, the last of its dimensions fastest."""
        found = []
        for offsets in itertools.product(*(range(0, n, lanes if d == lane else 1) for d, n in lengths.items())):
            moved = dict(zip(lengths, offsets))
            index = tuple(starts.get(d, ORIGIN).plus(moved.get(d, 0)) for d in range(rank))
            found.append(
                Point(index, lane, lanes, min(lanes, lengths[lane] - moved[lane]))
                if lane in lengths and lane is not None
                else Point(index)
            )
        return found

    def lanes(self, nest: Nest) -> int:
        return 1 if nest.lane is None else width(nest.shape[nest.lane], self.cpu)

    def each(self, shape: Sequence[int], lane: int | None, finish: Finish, unrolled: int = 4) -> None:
        lanes = 1 if lane is None else width(shape[lane], self.cpu)
        cuts = [(d, 1) for d, n in enumerate(shape) if d != lane and n != 1]

        def body(starts: dict[int, Position], lengths: dict[int, int], _: list[Value]) -> None:
            for point in self.points(len(shape), starts, lengths, lane, lanes):
                finish(point)

        self.blocks(shape, cuts if lane is None else [*cuts, (lane, lanes * unrolled)], body)

    def run(self, nest: Nest, finish: Finish) -> None:
        if nest.summed is not None:
            return self.total(nest, nest.summed, finish)
        self.each(nest.shape, nest.lane, finish, 4 if nest.cost < 40 and nest.frequency > 0.1 else 1)

    def combine(self, op: str, dtype: DType, a: Value, b: Value) -> Value:
        held = I64 if dtype is INDEX else dtype
        return arithmetic.apply(self.f, self.cpu, op, [a, b], held, held)

    def widened(self, value: Value, source: DType, dtype: DType) -> Value:
        if register_element(source) == register_element(dtype) or source is INDEX:
            return self.reader.resized(value, register_element(dtype))
        key = (value, source, dtype)
        if key not in self.reader.known:
            self.reader.known[key] = arithmetic.apply(
                self.f, self.cpu, "cast", [value], source, I64 if dtype is INDEX else dtype
            )
        return self.reader.known[key]

    def layout(self, nest: Nest, node: Node) -> dict[int, int]:
        """How many elements along each dimension have their sums in registers at once."""
        lane, lanes = nest.lane, self.lanes(nest)
        if lane is None or nest.frequency < 0.1:
            return {} if lane is None or lane >= nest.outer_rank else {lane: lanes}
        down, across = sides(nest, lane)
        rows, columns = (1 if d is None else -(-nest.shape[d] // (lanes if d == lane else 1)) for d in (down, across))
        if node.op == "contract":
            rows, columns, _ = register_block(rows, columns, self.cpu.registers // (2 if node.dtype.bits == 64 else 1))
            if lane >= nest.outer_rank:
                rows, columns = min(rows, 4), min(columns, 4 if self.cpu.registers > 16 else 2)
        else:
            rows, columns = 1, min(columns, 4 if nest.cost < 40 else 1) if across == lane else 1
        order = [(across, columns), (down, rows)]
        # The inner loop reads its operand again and again, so one that outgrows the cache belongs to the outer loop.
        if down is not None and across is not None and nest.shape[down] > nest.shape[across]:
            read = 4 * nest.shape[down] * math.prod(nest.shape[nest.outer_rank :])
            order = order[:: -1 if read > self.cpu.second_cache // 2 else 1]
        return {d: n * (lanes if d == lane else 1) for d, n in order if d is not None}

    def total(self, nest: Nest, node: Node, finish: Finish) -> None:
        reader, shape, lane, lanes = self.reader, nest.shape, nest.lane, self.lanes(nest)
        operands, _ = summed_operands(node, nest.summed_dims, nest.outer_rank)
        op, dtype, element = node.attrs.get("combine", "add"), node.dtype, register_element(node.dtype)
        unit = constant(neutral(op, dtype), element, lanes)
        kept = self.layout(nest, node)
        outer = [(d, 1) for d in range(nest.outer_rank) if d not in kept and shape[d] != 1]
        summed = sorted((d for d in range(nest.outer_rank, len(shape)) if shape[d] != 1), key=lambda d: d == lane)
        is_horizontal = lane is not None and lane >= nest.outer_rank
        packed = node.attrs.get("packed")
        joined = None if is_horizontal else _joined_sum(nest, node)

        def step(total: Value, point: Point) -> Value:
            values = [reader.read(x, point.seen_by(x, dims)) for x, dims in operands]
            if not packed:
                values = [self.widened(value, x.dtype, dtype) for value, (x, _) in zip(values, operands)]
            values = [reader.splat(value, lanes) for value in values]
            if is_horizontal and (tail := reader.tail(point)) is not None:
                values = [self.f.select(tail, x, constant(0, "i32", lanes) if packed else unit) for x in values]
            if packed:
                return dots.accumulate(self.f, self.cpu, packed, total, *values)
            if node.op == "reduce":
                return self.combine(op, dtype, total, values[0])
            if dtype.is_float:
                return self.f.intrinsic("fmuladd", *values, total)
            return self.f.binary("add", total, self.f.binary("mul", *values))

        def block(starts: dict[int, Position], lengths: dict[int, int], _: list[Value]) -> None:
            # The vectors stay in registers while the rows pass, which is what `register_block` has room for.
            ordered = sorted(reversed(lengths), key=lambda d: d == lane)
            points = self.points(len(shape), starts, {d: lengths[d] for d in ordered}, lane, lanes)
            each = lanes if is_horizontal else 1
            steps = -(-shape[summed[-1]] // each) if summed else 1
            ways = max(1, min(_CHAINS // len(points), steps, 1 if nest.frequency < 0.1 or nest.cost > 40 else 4))
            unrolled = (
                2
                if ways == 1 and node.op == "contract" and steps % 2 == 0 and nest.frequency >= 0.1 and len(points) > 8
                else ways
            )

            side, number, count = each * unrolled, constant(0), 1
            for d, own_side in [*outer, *kept.items()] if self.streams.get(nest) else ():
                share = reader.op("udiv", reader.total(*reader.terms(Linear(), Point(), [(starts[d], 1)])), own_side)
                number, count = reader.total(((number, n := -(-shape[d] // own_side)), (share, 1)), 0), count * n
            streams = self.streams.get(nest, ()) if summed and nest.frequency >= 0.1 else ()
            fetched = [x for own in streams for x in cursors(reader, own, number, count, -(-steps // unrolled))]

            def add(places: dict[int, Position], sizes: dict[int, int], totals: list[Value]) -> list[Value]:
                totals = list(totals)
                for start, stride in fetched:
                    moved = reader.terms(Linear(), Point(), [(places[summed[-1]], stride // side)])
                    prefetch(reader, reader.pointer(start, "i8", *moved))
                for way, inner in enumerate(self.points(len(shape), places, sizes, lane, lanes)):
                    for k, point in enumerate(points, way % ways * len(points)):
                        index = point.at[: nest.outer_rank] + inner.at[nest.outer_rank :]
                        totals[k] = step(totals[k], (inner if is_horizontal else point)._replace(at=index))
                return totals

            own = [point.seen_by(node, nest.summed_dims) for point in points]
            first = [unit if joined is None else reader.splat(reader.read(joined[1], point), lanes) for point in own]
            cuts = [(d, side if d == summed[-1] else 1) for d in summed]
            totals = self.blocks(shape, cuts, add, first + [unit] * (len(points) * (ways - 1)))
            for k, (point, place) in enumerate(zip(points, own)):
                total = totals[k]
                for other in totals[k + len(points) :: len(points)]:
                    total = self.combine(op, dtype, total, other)
                while is_horizontal and total.lanes > 1:
                    halves = (
                        self.f.shuffle(total, None, range(n, n + total.lanes // 2)) for n in (0, total.lanes // 2)
                    )
                    total = self.combine(op, dtype, *halves)
                reader.known[node if joined is None else joined[0], place] = total
                finish(point._replace(at=point.at[: nest.outer_rank]))

        self.blocks(shape, [*outer, *kept.items()], block)

    def running(self, nest: Nest, storage: Storage) -> None:
        node, shape, lanes = nest.node, nest.shape, self.lanes(nest)
        axis, op, element = node.attrs["axis"], node.attrs["combine"], register_element(node.dtype)
        is_long = op == "add" and node.dtype is F32 and shape[axis] > LONGEST_CHAIN
        held = F64 if is_long else node.dtype

        def line(start: Point) -> None:
            def step(count: Value, carried: list[Value]) -> list[Value]:
                with self.reader.nested():
                    place = self.f.binary("sub", constant(shape[axis] - 1), count) if node.attrs["reverse"] else count
                    point = start._replace(at=(*start.at[:axis], Position(place), *start.at[axis + 1 :]))
                    value = self.reader.splat(
                        self.reader.resized(self.reader.read(node.args[0], point), element), lanes
                    )
                    total = self.combine(op, held, carried[0], self.widened(value, node.dtype, held))
                    self.reader.keep(storage, point, self.widened(total, held, node.dtype))
                    return [total]

            self.f.count(0, shape[axis], 1, [constant(neutral(op, held), register_element(held), lanes)], step)

        self.each((*shape[:axis], 1, *shape[axis + 1 :]), nest.lane, line, 1)

    def copy(self, node: Node, lane: int | None, target: Storage) -> None:
        """Copy a value that is best read along `lane`, through square blocks that are transposed in registers."""
        reader, shape, across = self.reader, [int(n) for n in node.shape if isinstance(n, int)], target.lane
        if lane is None or across is None or lane == across:
            return self.each(shape, across, lambda point: reader.keep(target, point, reader.read(node, point)))
        side = min(width(shape[lane], self.cpu), width(shape[across], self.cpu))

        def block(starts: dict[int, Position], lengths: dict[int, int], _: list[Value]) -> None:
            points = self.points(len(shape), starts, lengths, lane, side)
            rows = [reader.splat(reader.resized(reader.read(node, point), target.element), side) for point in points]
            rows += rows[-1:] * (side - len(rows))
            for level in reversed(range(int(math.log2(side)))):
                gap = 1 << level
                low = [side + k - gap if k & gap else k for k in range(side)]
                for k in (k for k in range(side) if not k & gap):
                    pair = rows[k], rows[k + gap]
                    rows[k], rows[k + gap] = (
                        self.f.shuffle(*pair, low),
                        self.f.shuffle(*pair, [pick + gap for pick in low]),
                    )
            for point, row in zip(self.points(len(shape), starts, lengths, across, side), rows):
                reader.keep(target, point, row)

        others = [(d, 1) for d, n in enumerate(shape) if d not in (lane, across) and n != 1]
        self.blocks(shape, [*others, (across, side), (lane, side)], block)


def _joined_sum(nest: Nest, node: Node) -> tuple[Node, Node] | None:
    """For `rescaled + contraction`, the sum and its other term, from which the accumulators can start."""
    total = nest.node
    if (
        total.op != "add"
        or node not in total.args
        or total.shape != node.shape
        or math.prod(nest.shape[nest.outer_rank :]) > 256
    ):
        return None
    other = total.args[total.args[0] is node]
    return None if other.op == "param" or node in postorder([other], inputs) else (total, other)
