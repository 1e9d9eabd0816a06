"""Gathers from one row of a table, as permutations of registers. On x86 those take a fraction of a gather's time.

A short row is loaded whole. Places that are computed from coordinates, as in a resizing, mostly lie close together, so
a long row gives the window that begins at the first of them. A lane whose place is out of bounds gets any element.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from lowering import ops
from lowering.analysis.matrices import reads_memory
from lowering.analysis.patterns import is_computed
from lowering.analysis.verifier import is_inside
from lowering.backends.native.addresses import flattened, strides_of
from lowering.backends.native.llvm import LlvmFunction, Register, integers, memory_element
from lowering.backends.native.memory import NOWHERE, VectorAddress
from lowering.backends.native.points import Point
from lowering.backends.native.values import Values
from lowering.ir.nodes import Node, buffer_of
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer
from lowering.ops.access import access
from lowering.simplify.linear import linear
from lowering.thresholds import PIECES, VECTOR


def _picked(f: LlvmFunction, vectors: Sequence[Register], places: Register) -> Register:
    if len(vectors) == 1:
        name = "llvm.x86.avx512.permvar.si.512" if places.lanes == VECTOR else "llvm.x86.avx2.permd"
        found = f.call(name, [f.convert("bitcast", vectors[0], "i32"), places], "i32", places.lanes)
        return f.convert("bitcast", found, vectors[0].element)
    half = 1 << (len(vectors) - 1).bit_length() - 1
    is_later = f.binary("icmp ne", f.binary("and", places, half * places.lanes), 0)
    return f.select(is_later, _picked(f, vectors[half:], places), _picked(f, vectors[:half], places))


def _is_lookup(values: Values, load: Node, point: Point) -> bool:
    if not isinstance(load.op, ops.Load) or not values.cpu.has("avx2") or load.dtype.bits != 32:
        return False
    if point.lane is None or point.lanes != values.cpu.vector_bytes // 4 or buffer_of(load).symbols:
        return False
    (*rows, last), length = access(load)[1], buffer_of(load).shape[-1]
    if any(point.lane in varying(row.shape) for row in rows) or point.lane not in varying(last.shape):
        return False
    return not is_computed(last) and (0 < length <= PIECES * VECTOR or (length < 1 << 31 and not reads_memory(last)))


def looked_up(
    values: Values, pointers: Mapping[Buffer, Register], load: Node, point: Point, gathered: Callable[[], Register]
) -> Register | None:
    """None if the load is no such lookup. `gathered` emits it in the usual way."""
    if not _is_lookup(values, load, point):
        return None
    f, buffer, (*rows, last), lanes = values.f, buffer_of(load), access(load)[1], point.lanes
    element, length = memory_element(load.dtype), buffer.shape[-1]
    places = values.splat(values.evaluate(linear(last), point, "i32"), lanes)
    row = values.pointer(pointers[buffer.home], element, *values.terms(flattened(rows, strides_of(buffer)), point))

    def window(start: Register, size: int, places: Register) -> Register:
        for index, end in zip(rows, buffer.shape):
            if not is_inside([index], (end,)):  # no mask protects these loads
                start = f.select(values.op("icmp ult", values.evaluate(linear(index), point), end), start, NOWHERE)

        def part(first: int) -> Register:
            live = integers([int(first + k < size) for k in range(lanes)], "i1") if first + lanes > size else None
            return VectorAddress(values.pointer(start, element, (), first), element, lanes).read(f, live)

        return _picked(f, list(map(part, range(0, size, lanes))), places)

    if length <= PIECES * VECTOR:
        return window(row, length, places)
    size = 2 * lanes
    first = f.intrinsic("umin", f.shuffle(places, None, [0]), length - size)
    within = f.binary("sub", places, f.splat(first, lanes))

    def near() -> list[Register]:
        with values.nested():
            return [window(values.pointer(row, element, ((values.resized(first, "i64"), 1),), 0), size, within)]

    def far() -> list[Register]:
        with values.nested():
            return [gathered()]

    return f.branch(f.any(f.binary("icmp uge", within, size)), far, near)[0]
