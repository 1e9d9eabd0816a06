"""Emits `argsort`, `sort` and `least`. Short lines go one in each lane, and the others in turn, across the lanes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lowering import build, ops
from lowering.backends.native.fusion import LoopNest
from lowering.backends.native.lanes import width
from lowering.backends.native.llvm import LlvmFunction, Register, constant, integers, like, register_element
from lowering.backends.native.nests import Nests, PieceBody
from lowering.backends.native.network import block_of, network_sort
from lowering.backends.native.points import ORIGIN, Allocate, Point, Position, Storage
from lowering.backends.native.radix import element_at, load_at, radix_sort
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node
from lowering.ir.types import I32, I64, DType, Type
from lowering.ops.ordering import INFINITY_BITS
from lowering.schedule.cost.sorting import MOST_EXCHANGED, exchanges, takes_network

Entry = Sequence[Register]
"""Keys and their places."""


class _Lines:
    def __init__(self, nests: Nests, nest: LoopNest, storage: Storage, allocate: Allocate) -> None:
        self.nests, self.nest, self.storage, self.allocate = nests, nest, storage, allocate
        self.reader, self.f, self.axis = nests.reader, nests.f, nest.node.rank - 1

    def array(self, dtype: DType, length: int) -> Storage:
        """Scratch that every line uses in turn."""
        return self.allocate(build.param(Type(dtype, (1,) * self.axis + (length,))), self.axis)

    def points(self, line: Point, start: Position, length: int, lanes: int) -> list[Point]:
        starts = {**dict(enumerate(line.at)), self.axis: start}
        return self.nests.points(self.axis + 1, starts, {self.axis: length}, self.axis, lanes)

    def read(self, node: Node, point: Point) -> Register:
        value = self.reader.resized(self.reader.read(node, point), register_element(node.dtype))
        return self.reader.splat(value, point.lanes)

    def along(self, length: int, side: int, body: PieceBody, carried: Sequence[Register] = ()) -> list[Register]:
        return self.nests.blocks((1,) * self.axis + (length,), [(self.axis, side)], body, carried)

    def each_line(self, body: Callable[[Point], None]) -> None:
        self.nests.each((*self.nest.shape[:-1], 1), None, body)

    def each_vector(self, line: Point, lanes: int, body: Callable[[Point], None]) -> None:
        def piece(starts: dict[int, Position], lengths: dict[int, int], _: list[Register]) -> None:
            body(*self.points(line, starts[self.axis], lengths[self.axis], lanes))

        self.along(self.nest.shape[-1], lanes, piece)

    def call(self, name: str, routine: LlvmFunction, *arrays: Storage) -> None:
        self.f.declarations |= {**routine.declarations, "\n".join([*routine.lines, "}"]): None}
        starts = ", ".join(str(self.reader.origin(array)) for array in arrays)
        self.f.line(f"call void @{name}({starts}, i64 {self.nest.shape[-1]})")

    def precedes(self, a: Entry, b: Entry) -> Register:
        f = self.f
        wins_tie = f.binary("and", f.binary("icmp eq", a[0], b[0]), f.binary("icmp slt", a[1], b[1]))
        return f.binary("or", f.binary("icmp slt", a[0], b[0]), wins_tie)


class _Exchanges(_Lines):
    """A sorting network in registers."""

    def emit(self) -> None:
        self.nests.each((*self.nest.shape[:-1], 1), self.nest.lane, self.lines, unrolled=1)

    def lines(self, first: Point) -> None:
        f, (keys,) = self.f, self.nest.node.args
        points = [first._replace(at=(*first.at[:-1], ORIGIN.plus(k))) for k in range(self.nest.shape[-1])]
        entries = [(self.read(keys, point), constant(k, "i32", first.lanes)) for k, point in enumerate(points)]
        for low, high in exchanges(len(entries)):
            a, b = entries[low], entries[high]
            stays = self.precedes(a, b)
            entries[low] = f.intrinsic("smin", a[0], b[0]), f.select(stays, a[1], b[1])
            entries[high] = f.intrinsic("smax", a[0], b[0]), f.select(stays, b[1], a[1])
        for point, (_, place) in zip(points, entries):
            self.reader.keep(self.storage, point, place)


class _Sort(_Lines):
    """A word holds half a key above its place. Keys of 64 bits are sorted by their lower halves, then by the upper."""

    def emit(self) -> None:
        self.keys, self.length = self.nest.node.args[0], self.nest.shape[-1]
        is_short = takes_network(self.length, self.keys.dtype, self.reader.cpu.vector_bytes // 4)
        self.words = self.array(I64, self.length + block_of(64))
        self.spare = None if is_short else self.array(I64, self.length)
        self.uppers = self.array(I32, self.length) if self.keys.dtype is I64 else None
        if self.length:
            self.each_line(self.line)

    def keep_word(self, point: Point, half: Register, place: Register) -> None:
        upper, lower = (self.f.convert("zext", x, "i64") for x in (half, place))
        self.reader.keep(self.words, point, self.f.binary("or", self.f.binary("shl", upper, 32), lower))

    def place(self, point: Point) -> Register:
        return self.f.convert("trunc", self.reader.fetch(self.words, point), "i32")

    def pack(self, point: Point) -> None:
        f, keys, at = self.f, self.read(self.keys, point), point.at[self.axis]
        keys = f.binary("xor", keys, self.keys.dtype.limits[0])  # unsigned, in the same order
        if self.uppers:
            self.reader.keep(self.uppers, point, f.binary("lshr", keys, 32))
        first = f.binary("add", at.counter or constant(0), at.offset)
        places = f.splat(f.convert("trunc", first, "i32"), point.lanes)
        places = f.binary("add", places, integers(range(point.lanes))) if point.lanes > 1 else places
        self.keep_word(point, self.reader.resized(keys, "i32"), places)

    def pack_again(self, uppers: Storage, point: Point) -> None:
        place = self.place(point)
        self.keep_word(point, load_at(self.f, self.reader.origin(uppers), "i32", place), place)

    def sort(self) -> None:
        if self.spare:
            self.call("radix_sort", radix_sort(), self.words, self.spare)
        else:
            self.call("network_sort_64", network_sort(64), self.words)

    def line(self, line: Point) -> None:
        lanes = width(self.length, self.reader.cpu)
        self.each_vector(line, lanes, self.pack)
        self.sort()
        if self.uppers:
            self.each_vector(line, 1, functools.partial(self.pack_again, self.uppers))
            self.sort()
        self.each_vector(line, lanes, lambda point: self.reader.keep(self.storage, point, self.place(point)))


class _Values(_Lines):
    """The keys are sorted, and turned back into values. Then any zeros and NaNs get their own bits again, in order."""

    def emit(self) -> None:
        self.op, self.length = self.nest.node.op_as(ops.Sort), self.nest.shape[-1]
        self.words = self.array(I32, self.length + block_of(32))
        self.flip = I32.limits[self.op.descending]
        """It makes unsigned words of keys, in the order that is wanted."""
        self.has_twins = self.f.variable(constant(False, "i1", width(self.length, self.reader.cpu)))
        """Whether some lane has met a value whose key does not give it back."""
        if self.length:
            self.each_line(self.line)

    def signed(self, negative: Register, size: Register) -> Register:
        return self.f.select(self.f.binary("icmp slt", negative, 0), self.f.binary("sub", like(size, 0), size), size)

    def key(self, bits: Register) -> Register:
        f, size = self.f, self.f.binary("and", bits, I32.limits[1])
        is_nan = f.binary("icmp sgt", size, INFINITY_BITS)
        return f.select(is_nan, like(bits, I32.limits[1]), self.signed(bits, size)) if self.op.floats else bits

    def value(self, key: Register) -> Register:
        f = self.f
        return f.binary("or", f.binary("and", key, I32.limits[0]), self.signed(key, key)) if self.op.floats else key

    def pack(self, point: Point) -> None:
        f, bits = self.f, self.read(self.nest.node.args[0], point)
        self.reader.keep(self.words, point, f.binary("xor", key := self.key(bits), self.flip))
        differs = self.reader.both(f.binary("icmp ne", self.value(key), bits), self.reader.tail(point))
        assert differs is not None
        self.has_twins.set(f.binary("or", self.has_twins.get(), differs))

    def unpack(self, point: Point) -> None:
        self.reader.keep(
            self.storage, point, self.value(self.f.binary("xor", self.reader.fetch(self.words, point), self.flip))
        )

    def restore(self, line: Point, key: int) -> None:
        """The values that have this key."""
        f, words, word = self.f, self.reader.origin(self.words), key ^ self.flip
        first = self.reader.address(self.storage, line)

        def is_earlier(place: list[Register]) -> Register:
            """The network has left the greatest word behind the line."""
            return f.binary("icmp ult", load_at(f, words, "i32", place[0]), word)

        def copy(starts: dict[int, Position], _: dict[int, int], place: list[Register]) -> list[Register]:
            bits = self.read(self.nest.node.args[0], Point((*line.at[:-1], starts[self.axis])))
            with f.when(has_key := f.binary("icmp eq", self.key(bits), key)):
                f.line(f"store {bits}, {element_at(f, first, 'i32', place[0])}")
            return [f.binary("add", place[0], f.convert("zext", has_key, "i64"))]

        self.along(self.length, 1, copy, f.repeat([constant(0)], is_earlier, lambda x: [f.binary("add", x[0], 1)]))

    def line(self, line: Point) -> None:
        lanes = self.has_twins.initial.lanes
        self.each_vector(line, lanes, self.pack)
        self.call("network_sort_32", network_sort(32), self.words)
        self.each_vector(line, lanes, self.unpack)
        with self.f.when(self.f.any(self.has_twins.take())), self.reader.nested():
            for key in (0, I32.limits[1]) if self.op.floats else ():
                self.restore(line, key)


class _Insertion(_Lines):
    """The entries that are kept stay in registers. One test passes over several vectors that cannot displace any."""

    def emit(self) -> None:
        node, cpu = self.nest.node, self.reader.cpu
        op, self.count, self.length = node.op_as(ops.Least), self.nest.shape[-1], upper(node.args[2].shape[-1])
        self.lanes = width(self.length, cpu)
        self.side = 4 * self.lanes
        twin, other = op.twin(node), self.allocate(op.twin(node), self.axis)
        self.homes = (other, self.storage) if op.places else (self.storage, other)
        self.waiting = [self.array(x.dtype, max(self.side, 2)) for x in node.args[2:]]
        self.each_line(self.line)
        self.reader.stored[twin] = [other]

    def bits(self, mask: Register, point: Point) -> Register:
        """A bit for each live lane."""
        bits = self.f.convert("zext", self.f.convert("bitcast", mask, f"i{mask.lanes}", 1), "i64")
        return self.f.binary("and", bits, (1 << point.live) - 1)

    def last(self, kept: list[Register], lanes: int) -> Entry:
        return [self.f.shuffle(x, None, [(self.count - 1) % x.lanes] * lanes) for x in kept[-2:]]

    def inserted(self, kept: list[Register], entry: Entry) -> list[Register]:
        """Each lane keeps its entry, or takes the new one, or takes its neighbour's."""
        f, lanes, found = self.f, kept[0].lanes, []
        new = before = [f.splat(x, lanes) for x in entry]
        for own in zip(kept[::2], kept[1::2]):
            moved = [f.shuffle(a, b, range(lanes - 1, 2 * lanes - 1)) for a, b in zip(before, own)]
            moves, changes = self.precedes(new, moved), self.precedes(new, own)
            found += [f.select(changes, f.select(moves, a, b), c) for a, b, c in zip(moved, new, own)]
            before = list(own)
        return found

    def insert_all(self, points: Sequence[Point], kept: list[Register]) -> list[Register]:
        f, reader, last, pending = self.f, self.reader, self.last(kept, self.lanes), constant(0)
        with reader.nested():
            for k, point in enumerate(points):
                entries = [self.read(x, point) for x in self.nest.node.args[2:]]
                for array, x in zip(self.waiting, entries):
                    reader.keep(array, point._replace(at=(*point.at[:-1], Position(None, k * self.lanes))), x)
                own = self.bits(self.precedes(entries, last), point)
                pending = f.binary("or", f.binary("shl", own, k * self.lanes), pending)
            starts = [self.reader.origin(array) for array in self.waiting]

        def insert(carried: list[Register]) -> list[Register]:
            left, lane = carried[0], f.call("llvm.cttz.i64", [carried[0], constant(1, "i1")], "i64")
            entry = [load_at(f, start, array.element, lane) for start, array in zip(starts, self.waiting)]
            return [f.binary("and", left, f.binary("sub", left, 1)), *self.inserted(carried[1:], entry)]

        return f.repeat([pending, *kept], lambda carried: f.binary("icmp ne", carried[0], 0), insert)[1:]

    def line(self, line: Point) -> None:
        f, args = self.f, self.nest.node.args

        def piece(starts: dict[int, Position], lengths: dict[int, int], kept: list[Register]) -> list[Register]:
            points, keys = self.points(line, starts[self.axis], lengths[self.axis], self.lanes), []
            for point in points:
                own, tail = self.read(args[2], point), self.reader.tail(point)
                keys.append(own if tail is None else f.select(tail, own, like(own, args[2].dtype.limits[1])))
            least = functools.reduce(lambda a, b: f.intrinsic("smin", a, b), keys)
            may_enter = self.bits(f.binary("icmp sle", least, self.last(kept, self.lanes)[0]), points[0])
            return f.branch(f.binary("icmp ne", may_enter, 0), lambda: self.insert_all(points, kept), lambda: kept)

        vectors = self.points(line, ORIGIN, self.count, width(self.count, self.reader.cpu))
        kept = self.along(self.length, self.side, piece, [self.read(x, point) for point in vectors for x in args[:2]])
        for k, value in enumerate(kept):
            self.reader.keep(self.homes[k % 2], vectors[k // 2], value)


def put_in_order(nests: Nests, nest: LoopNest, storage: Storage, allocate: Allocate) -> None:
    """A `least` stores its twin as well."""
    sort = _Exchanges if nest.shape[-1] <= MOST_EXCHANGED else _Sort
    {ops.Argsort: sort, ops.Sort: _Values, ops.Least: _Insertion}[type(nest.node.op)](
        nests, nest, storage, allocate
    ).emit()
