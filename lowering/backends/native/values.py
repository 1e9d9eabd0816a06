"""Emits the code for one vector of a value, computing on the spot whatever is not in memory."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from lowering import ops
from lowering.analysis.bytes import counted_bits
from lowering.backends.native import arithmetic
from lowering.backends.native.addresses import is_never_kept
from lowering.backends.native.llvm import LlvmFunction, Register, constant, integers, register_element
from lowering.backends.native.memory import VectorAddress
from lowering.backends.native.points import ORIGIN, AddressTerms, Point, Position, Storage, element_of, scaled
from lowering.cpus import Cpu
from lowering.ir.intervals import fits_32_bits, upper
from lowering.ir.nodes import Node
from lowering.ir.types import I16, I32, I64, INDEX, DType
from lowering.ops.reductions import spread
from lowering.scoping import assigned
from lowering.simplify.linear import Linear, coordinate_axis


class Values(ABC):
    def __init__(self, f: LlvmFunction, cpu: Cpu) -> None:
        self.f, self.cpu = f, cpu
        self.scalars: ChainMap[Node, Register] = ChainMap()
        self.lengths: dict[str, Register] = {}
        self.stored: ChainMap[Node, list[Storage]] = ChainMap()
        self.known: dict[object, Register] = {}
        """What the code so far has computed on every path to here."""

    @abstractmethod
    def load(self, node: Node, point: Point) -> Register: ...

    def nested(self) -> AbstractContextManager[None]:
        return assigned(self, known=dict(self.known))

    def once(self, key: object, emit: Callable[[], Register]) -> Register:
        if key not in self.known:
            self.known[key] = emit()
        return self.known[key]

    def op(self, instruction: str, a: Register, b: Register | float) -> Register:
        if isinstance(b, Register):
            lanes = max(a.lanes, b.lanes)
            a, b = self.splat(a, lanes), self.splat(b, lanes)
        return self.once((instruction, a, b), lambda: self.f.binary(instruction, a, b))

    def splat(self, value: Register, lanes: int) -> Register:
        return value if value.lanes == lanes else self.once((value, lanes), lambda: self.f.splat(value, lanes))

    def resized(self, value: Register, element: str) -> Register:
        if value.element == element:
            return value
        if value.lanes == 1 and not value.text.startswith("%"):
            return constant(int(value.text), element)
        instruction = "sext" if element == "i64" else "trunc"
        return self.once((value, element), lambda: self.f.convert(instruction, value, element))

    def apply(self, op: ops.Op, args: Sequence[Register], operand: DType, result: DType, held: DType = I64) -> Register:
        """Indices are `held` in that type."""
        operand, result = (held if dtype is INDEX else dtype for dtype in (operand, result))
        return arithmetic.apply(self.f, self.cpu, op, args, operand, result)

    def combine(self, op: ops.Function, dtype: DType, a: Register, b: Register) -> Register:
        return self.apply(op, [a, b], dtype, dtype)

    def widened(self, value: Register, source: DType, dtype: DType) -> Register:
        if register_element(source) == register_element(dtype) or source is INDEX:
            return self.resized(value, register_element(dtype))
        return self.once((value, source, dtype), lambda: self.apply(ops.Cast(dtype), [value], source, dtype))

    def read(self, node: Node, point: Point) -> Register:
        """The value has one lane if it does not change along the point's."""
        if not node.rank and node in self.scalars:
            return self.scalars[node]
        point = point.seen_by(node)
        if (node, point) not in self.known:
            places = self.stored.get(node, [])
            best = next((own for own in places if own.lane == point.lane), None)
            # A load with a copy for another lane can still be read where it lies.
            if places and (best or not isinstance(node.op, ops.Load) or node.effect or point.lane is None):
                self.known[node, point] = self.fetch(best or places[0], point)
            else:
                self.known[node, point] = self.resized(self.compute(node, point), element_of(node))
        return self.known[node, point]

    def places(self, node: Node) -> list[Storage]:
        if node in self.stored or not isinstance(node.op, ops.View):
            return self.stored.get(node, [])
        return [own.viewed(node.op.dims) for own in self.places(node.args[0])]

    def compute(self, node: Node, point: Point) -> Register:
        args = node.args
        match node.op:
            case ops.Const():
                return constant(node.op.value, element_of(node))
            case ops.Length():
                return self.lengths[node.op.symbol]
            case ops.Broadcast() | ops.Copy() | ops.HINT:
                return self.read(args[0], point)
            case ops.View():
                dims = node.op.dims
                inner = point.seen_by(args[0], [dims.index(k) if k in dims else None for k in range(args[0].rank)])
                return self.read(args[0], inner)
            case ops.Span():
                first = self.op("add", self.read(args[0], point), self.total(*scaled([(point.at[0], 1)])))
                first = self.resized(first, element_of(node))
                return self.op("add", first, integers(range(point.lanes), first.element)) if point.lane == 0 else first
            case ops.Extent():
                least = self.f.intrinsic("smax", self.read(args[0], point), 1)
                return self.f.intrinsic("smin", least, node.op.capacity)
            case ops.Load() | ops.Take():
                return self.load(node, point)
            case ops.Pack():
                return self.packed(args[0], node.op.axis, point)
            case ops.Reduce():
                return self.written_out(node, node.op, point)
        if (path := counted_bits(node)) and not any(x in self.stored or (x, point) in self.known for x in path[1:]):
            return self.f.intrinsic("ctpop", self.read(path[0], point))
        return self.elementwise(node, [self.read(arg, point) for arg in args])

    def written_out(self, node: Node, op: ops.Reduce, point: Point) -> Register:
        (x,), terms = node.args, []
        (dims,) = spread(node, range(node.rank), range(node.rank, x.rank), None)
        for place in np.ndindex(*(upper(x.shape[axis]) for axis in op.axes)):
            own = point._replace(at=(*point.at, *(ORIGIN.plus(k) for k in place))).seen_by(x, dims)
            terms.append(self.splat(self.resized(self.read(x, own), register_element(node.dtype)), point.lanes))
        if node.dtype.is_float and op.combine in (ops.MAXIMUM, ops.MINIMUM):
            return arithmetic.extreme_of(self.f, self.cpu, op.combine, terms[1:], terms[0])
        return functools.reduce(functools.partial(self.combine, op.combine, node.dtype), terms)

    def packed(self, x: Node, axis: int, point: Point) -> Register:
        """Neighbours along an axis, side by side in 32 bits."""
        f, count, (counter, offset) = self.f, 4 // x.dtype.bytes, point.at[axis]
        first = Position(counter and self.op("mul", counter, count), offset * count)

        def bits(place: Point, step: int) -> Register:
            index = (*place.at[:axis], first.plus(step), *place.at[axis + 1 :])
            value = self.splat(self.read(x, place._replace(at=index)), place.lanes)
            return self.apply(ops.Bitcast(I16), [value], x.dtype, I16) if x.dtype.is_float else value

        if point.lane == axis:
            run = bits(Point(point.at, axis, point.lanes * count, point.live * count), 0)
            return f.convert("bitcast", run, "i32", point.lanes)
        parts = [f.binary("shl", f.convert("zext", bits(point, k), "i32"), k * x.dtype.bits) for k in range(count)]
        return functools.reduce(functools.partial(f.binary, "or"), parts)

    def elementwise(self, node: Node, values: Sequence[Register]) -> Register:
        indices = [own for own in (node, *node.args) if own.dtype is INDEX]
        sees_width = isinstance(node.op, ops.Bitcast) or node.op in (ops.SHL, ops.SHR)
        held = I32 if node.rank and not sees_width and all(map(fits_32_bits, indices)) else I64
        sized = (self.resized(x, f"i{held.bits}") if arg.dtype is INDEX else x for x, arg in zip(values, node.args))
        args = [self.splat(x, max(value.lanes for value in values)) for x in sized]
        return self.apply(node.op, args, node.args[-1].dtype, node.dtype, held)

    def terms(self, form: Linear, point: Point) -> tuple[AddressTerms, int]:
        """A form at the point's first lane, except for atoms that are no coordinates: those may be vectors."""
        found, positions = [], []
        for atom, factor in form.terms.items():
            if (axis := coordinate_axis(atom)) is not None:
                positions.append((point.at[axis], factor))
            else:
                with assigned(self, stored=ChainMap() if is_never_kept(atom) else self.stored):
                    found.append((self.resized(self.read(atom, point), "i64"), factor))
        counters, offset = scaled(positions)
        return (*found, *counters), form.offset + offset

    def total(self, terms: AddressTerms, offset: int) -> Register:
        total = None
        for value, factor in terms:
            term = value if factor == 1 else self.op("mul", value, factor)
            total = term if total is None else self.op("add", total, term)
        return constant(offset) if total is None else self.op("add", total, offset) if offset else total

    def evaluate(self, form: Linear, point: Point, element: str = "i64") -> Register:
        value = self.resized(self.total(*self.terms(form, point)), element)
        if point.lane is None:
            return value
        step = sum(factor for atom, factor in form.terms.items() if coordinate_axis(atom) == point.lane)
        return self.op("add", value, integers([step * k for k in range(point.lanes)], element)) if step else value

    def pointer(self, base: Register, element: str, terms: AddressTerms, offset: int) -> Register:
        for part in [self.total(terms, 0)] * bool(terms) + [constant(offset)] * bool(offset):
            text, lanes = f"getelementptr {element}, {base}, {part}", max(part.lanes, base.lanes)
            base = self.once(text, lambda: self.f.op(text, "ptr", lanes))
        return base

    def origin(self, storage: Storage) -> Register:
        return self.pointer(storage.base, "i8", (), storage.start)

    def address(self, storage: Storage, point: Point) -> Register:
        return self.pointer(self.origin(storage), storage.stored, *scaled(list(zip(point.at, storage.strides))))

    def fetch(self, storage: Storage, point: Point) -> Register:
        where = self.address(storage, point)
        if point.lane is not None and point.lane != storage.lane:
            steps = [storage.strides[point.lane] * min(k, point.live - 1) for k in range(point.lanes)]
            where = self.pointer(where, storage.stored, ((integers(steps, "i64"), 1),), 0)
        bits = VectorAddress(where, storage.stored, point.lanes).read(self.f, None)
        return self.f.binary("icmp ne", bits, 0) if storage.element == "i1" else bits

    def keep(self, storage: Storage, point: Point, value: Register) -> None:
        value = self.splat(self.resized(value, storage.element), point.lanes)
        bits = self.f.convert("zext", value, "i8") if storage.element == "i1" else value
        self.f.line(f"store {bits}, {self.address(storage, point)}, align 1")
