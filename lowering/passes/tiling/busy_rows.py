"""Of a large table into which rows are scattered, find the few *busy* rows, which take too many terms for an f32 sum.

                                      count[row[i]] += 1
    table[row[i], :] += x[i]    ->    place[r] = 1, 2, ... for each r whose count is over the limit, or else 0
                                      table[row[i], :] += x[i]               where place[row[i]] == 0
                                      wide[place[row[i]] - 1, :] += f64(x[i])   elsewhere
                                      table[rows[k], :] += f32(wide[k, :])

No element takes more terms than its row's count. The counts have a known total, which bounds the number of busy rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.placement import may_not_end
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, buffer_of
from lowering.ir.rewrite import Substitution
from lowering.ir.shapes import varying
from lowering.ir.types import F32, F64, I32, INDEX, Buffer, Shape
from lowering.ops.access import access, access_shape
from lowering.rewriting.conflicts import separates
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import Level, can_follow, counters_of, reopen, sums_of
from lowering.simplify.linear import affine
from lowering.thresholds import CACHED, PIECES, VECTOR


@dataclass(frozen=True)
class Visits:
    """The rows that one store adds to: one for each element of `shape`, in each iteration of the `levels`."""

    levels: list[Level]
    row: Node
    shape: Shape

    @property
    def total(self) -> int:
        tiles = {level.params[1]: level.step for level in self.levels if isinstance(level.op, ops.Sweep)}
        return math.prod(level.steps for level in self.levels) * elements(self.shape, tiles)

    def count(self, counts: Buffer) -> None:
        def body(mapped: Substitution, _: list[Level]) -> None:
            rows = build.broadcast(mapped(self.row), mapped.shape(self.shape))
            build.store(counts, [rows], build.const(1, I32), combine=ops.ADD)

        reopen(self.levels, body)


def _visits(statement: Node, store: Node, nest: Sequence[Level | None]) -> Visits | None:
    """If the store adds whole runs of columns, and an earlier statement can tell to which rows."""
    levels = [level for level in nest if level is not None and level.is_static]
    (row, *columns), shape, counters = access(store)[1], access_shape(store), counters_of(levels)
    last = len(shape) - 1
    if len(levels) < len(nest) or not columns or affine(row) or last in varying(row.shape):
        return None
    if not (run := affine(columns[-1])) or run.steps != {last: 1}:
        return None
    sizes = {length for length in shape[:last] if isinstance(length, Node)}
    if not row.free <= counters or not sizes <= counters or may_not_end(row) or not can_follow(statement, [row]):
        return None
    used = row.free | sizes
    counted = [x for x in levels if not (used.isdisjoint(x.params) and separates(x, columns[-1], counters))]
    return Visits(counted, row, (*shape[:last], 1)) if columns[-1].free <= counters else None


class BusyRows:
    """Making one emits the statements that find the rows."""

    def __init__(self, maker: Materialiser, table: Buffer, visits: Sequence[Visits], limit: int) -> None:
        rows, most = table.shape[0], max(sum(own.total for own in visits) // limit, 1)
        self.table, self.wide = table, maker.temporary(table.name, F64, (most, *table.shape[1:]))
        counts, places = (maker.temporary(name, I32, (rows,)) for name in ("count", "place"))
        busy = maker.temporary("busy", I32, (most,))
        for own in visits:
            own.count(counts)

        def number(row: Node, found: Node) -> list[Node]:
            is_busy = build.load(counts.finished(), [row]) > limit
            build.store(places, [row], build.cast(build.select(is_busy, found + 1, 0), I32))
            build.store(busy, [found], build.cast(row, I32), is_busy)
            return [found + build.cast(is_busy, INDEX)]

        build.loop(0, rows, [build.index(0)], number)
        self.places, self.busy = places.finished(), busy.finished()

    def add(self, store: Node, args: Sequence[Node]) -> Node:
        """What takes the place of a store, given its new arguments."""
        value, valid, row, *columns = args
        place = build.cast(build.load(self.places, [row]), INDEX)
        build.store(self.wide, [place - 1, *columns], build.cast(value, F64), valid & (place > 0), ops.ADD)
        return build.restate(store, [value, valid & (place <= 0), row, *columns])

    def finish(self) -> None:
        """A place that no row took adds zeros to the first."""
        columns = build.coordinates(self.table.shape[1:])

        def add(place: Node) -> None:
            row = build.cast(build.load(self.busy, [place]), INDEX)
            total = build.load(self.wide.finished(), [place, *columns])
            build.store(self.table, [row, *columns], build.cast(total, F32), combine=ops.ADD)

        build.loop(0, self.wide.shape[0], (), add)


def busy_rows(maker: Materialiser, statement: Node, table: Buffer, limit: int) -> BusyRows | None:
    """None where an f64 copy of the whole table is as cheap, or the rows cannot be counted."""
    if table.symbols or table.size <= CACHED or not VECTOR <= table.size // table.shape[0] <= CACHED:
        return None
    found = [_visits(statement, store, nest) for store, nest in sums_of(statement) if buffer_of(store) is table]
    visits = [own for own in found if own is not None]
    if len(visits) < len(found) or sum(own.total for own in visits) >= min(table.shape[0] * limit // PIECES, 1 << 31):
        return None
    return BusyRows(maker, table, visits, limit)
