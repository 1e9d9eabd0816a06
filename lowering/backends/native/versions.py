"""Loop versioning: a block of vectors is emitted twice, and one test says whether it needs masks at all.

Nearly every block lies within the bounds of its arrays, and away from the edges of a tile or a stencil. Masks cost
instructions there, and without AVX-512 a masked access is slow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from lowering import ops
from lowering.backends.native.addresses import are_edges, step_along
from lowering.backends.native.fusion import SCATTERED, LoopNest
from lowering.backends.native.llvm import Register, constant
from lowering.backends.native.points import Point
from lowering.backends.native.reader import Reader
from lowering.ir.nodes import Node, cached
from lowering.ir.nodes import constant as constant_of
from lowering.ops.access import access
from lowering.scoping import assigned
from lowering.simplify.linear import linear
from lowering.thresholds import PIECES


@cached
def _parts(mask: Node) -> list[Node]:
    """What must all hold, and the conjunctions that they make."""
    return [mask, *(part for arg in mask.args for part in _parts(arg))] if mask.op is ops.AND else [mask]


def _accesses(reader: Reader, nest: LoopNest, point: Point) -> Iterator[tuple[Node, Point]]:
    loads = ((tensor.node, dims) for tensor, dims in nest.reads if tensor.is_buffer and SCATTERED not in dims)
    for node, dims in loads:
        if node not in reader.stored:
            yield node, point.seen_by(node, dims)
    if isinstance(nest.node.op, ops.Store) and nest.summed is None:
        yield nest.node, point


def _weakest(test: Node, points: Sequence[Point]) -> Point:
    """The element of a block at which an edge is passed first. Its points differ only in their offsets."""
    excess = linear(test.args[0]) - linear(test.args[1])
    ends = (own.single(k) for own in points for k in (0, own.live - 1))
    return max(ends, key=lambda end: sum((step_along(excess, d) or 0) * own.offset for d, own in enumerate(end.at)))


def versioned(
    reader: Reader, places: Iterable[tuple[LoopNest, Point]], block: Callable[[], Sequence[Register] | None]
) -> list[Register]:
    """`block` emits what the nests do at these points."""

    def accesses() -> Iterator[tuple[Node, Point, bool]]:
        for nest, place in places:
            # In a short row, which way a block goes is a matter of chance.
            is_long = place.lane is not None and nest.shape[place.lane] >= place.lanes * PIECES
            for node, point in () if nest.is_rare else _accesses(reader, nest, place):
                yield node, point, is_long

    places = list(places)
    return _versioned(reader, accesses(), any(place.lanes > 1 for _, place in places), block)


def versioned_loads(
    reader: Reader, load: Node, points: Sequence[Point], block: Callable[[], Sequence[Register]]
) -> list[Register]:
    """For the rows of a transposed copy. Even masks of whole rows are worth a test there."""
    return _versioned(reader, ((load, point, True) for point in points), True, block, rows_pay=True)


def _versioned(
    reader: Reader,
    accesses: Iterable[tuple[Node, Point, bool]],
    has_lanes: bool,
    block: Callable[[], Sequence[Register] | None],
    rows_pay: bool = False,
) -> list[Register]:
    tests: dict[Register, None] = {}
    edges: dict[tuple[Node, Point], None] = {}
    inside: set[tuple[Node, Point]] = set()
    pays = False
    for node, point, is_long in accesses:
        # Where data say that an access is not made, its indices may well be out of bounds.
        is_made = are_edges(access(node)[0]) or constant_of(access(node)[0]) is True
        if is_made and (test := reader.all_inside(node, point)) is not None:
            tests[test], pays = None, pays or has_lanes
            inside.add((node, point))
        for part in _parts(access(node)[0]):
            own = point.seen_by(part)
            if are_edges(part) and (is_long or own.lane is None):
                edges[part, own], pays = None, pays or rows_pay or own.lane is not None
    if not pays:
        return list(block() or ())
    blocks: dict[tuple[Node, tuple[Register | None, ...]], list[Point]] = {}
    for edge, point in (own for own in edges if own[0].op is not ops.AND):
        blocks.setdefault((edge, tuple(position.counter for position in point.at)), []).append(point)
    tests |= {reader.read(edge, _weakest(edge, points)): None for (edge, _), points in blocks.items()}

    def usual() -> Sequence[Register]:
        with reader.nested(), assigned(reader, inside=inside):
            reader.known.update(dict.fromkeys(edges, constant(True, "i1")))
            return block() or ()

    def careful() -> Sequence[Register]:
        with reader.nested(), assigned(reader, is_careful=True):
            return block() or ()

    holds = functools.reduce(functools.partial(reader.op, "and"), tests)
    return reader.f.branch(reader.f.intrinsic("expect", holds, 1), usual, careful)
