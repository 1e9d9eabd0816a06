"""Where a table sends whole blocks to the rows of a buffer, let each row *own* its sum, and fetch its blocks.

    parallel e:                                 order, starts = the table's entries, sorted by their rows
      y[table[e], :, :] += f(e)       ->        parallel row:
                                                  y[row, :, :] += sum of f(e), e in order[starts[row] : starts[row + 1]]

No two workers then add into one place, and no term passes through memory. The entries are sorted by counting, for
each, those that come before it. That is quadratic, and pays where a block has about as many elements as the table has
entries, as pages do. The statement does nothing else to the buffer, so only the order of the additions changes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.placement import may_not_end
from lowering.analysis.work import elements, is_light
from lowering.backends.gpu.passes.scatters import scattered
from lowering.ir.nodes import Node, Program, buffer_of, constant, postorder
from lowering.ir.rewrite import Substitution, substitute
from lowering.ir.shapes import varying
from lowering.ir.types import F32, F64, I32, INDEX, Buffer, Type
from lowering.machine import Machine
from lowering.ops.access import access, access_shape
from lowering.rewriting.batching import Batcher, Divergent
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import Level, can_follow, reopen, sums_of
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler, Site
from lowering.thresholds import ENOUGH_ITEMS

_OPS_OF_A_COUNT = ops.EQ, ops.LT, ops.LT, ops.AND, ops.OR, ops.ADD
_MOST_ENTRIES = 1 << 30


@dataclass(frozen=True)
class _ScatterTable:
    """Its entries are the iterations of some loops, of which a sweep takes `granule` elements at a time."""

    levels: tuple[Level, ...]
    granule: int
    index: Node
    valid: Node
    rows: int

    def count(self, level: Level) -> int:
        return constant(level.length) // (self.granule if isinstance(level.op, ops.Sweep) else 1)

    @property
    def entries(self) -> int:
        return math.prod(map(self.count, self.levels))

    def entry(self) -> Node:
        return build.param(build.index(0).type, (0, self.entries - 1), "entry")

    def counters(self, entry: Node) -> dict[Node, Node]:
        known: dict[Node, Node] = {}
        for level in reversed(self.levels):
            digit, entry = entry % self.count(level), entry // self.count(level)
            is_sweep = isinstance(level.op, ops.Sweep)
            own = [digit * self.granule, build.index(self.granule)] if is_sweep else [level.args[0] + digit]
            known.update(zip(level.params, own))
        return known

    def keys(self) -> Node | None:
        """Each entry's row, which is out of bounds if its whole block is masked. None if an entry has several."""
        entry = self.entry()
        index, valid = substitute([self.index, self.valid], self.counters(entry))
        while isinstance(index.op, ops.Broadcast):
            index = index.args[0]
        if not varying(index.shape):
            row = build.minimum(build.maximum(build.reshape(index, ()), -1), self.rows)
            key = build.select(build.reduce(valid, ops.OR, range(valid.rank)), row, self.rows)
            with contextlib.suppress(Divergent):
                return Batcher({entry: build.span(0, self.entries)}, (self.entries,)).whole(key)
        return None

    def only_picks_the_row(self, store: Node) -> bool:
        entry = self.entry()
        others = substitute((x for x in access(store)[1] if x is not self.index), self.counters(entry))
        return access(store)[1].count(self.index) == 1 and not any(entry in x.free for x in others)

    def pays(self, store: Node, others: Sequence[Level], machine: Machine) -> bool:
        """Whether sorting the table, and computing the terms with no matrix unit, is quicker than storing those."""
        (block,) = (own.params[1] for own in self.levels if isinstance(own.op, ops.Sweep))
        work, buffer = Work(store.args[:1], {block: self.granule}), buffer_of(store)
        size = elements(access_shape(store), work.lengths)
        repeats = math.prod(own.steps for own in others if isinstance(own.op, ops.Loop))
        sorting = (self.entries + self.rows) * sum(op.cost for op in _OPS_OF_A_COUNT)
        # A stored term is written and read, and its addition reads and writes the buffer.
        storing = 4 * repeats * size * buffer.dtype.bytes / machine.memory_bandwidth
        is_cheap = size >= machine.lanes and (sorting + repeats * work.total) / machine.lanes <= storing
        # A row takes its entries one after another. Single rows are often very uneven, as those of an embedding are.
        is_spread = self.granule > 1 and self.rows * repeats >= min(self.entries, ENOUGH_ITEMS)
        # Every row is visited, which costs nothing more only if the buffer would otherwise be filled with zeros.
        return is_cheap and is_spread and (buffer.initial is None or self.rows <= self.entries)


def _tables(store: Node, levels: Sequence[Level]) -> Iterator[_ScatterTable]:
    """The ways to see a store's one scattered index as a table, from the longest granule down."""
    (index,), (valid, indices) = scattered(store), access(store)
    own = tuple(level for level in levels if not index.free.isdisjoint(level.params))
    sweeps = [level for level in own if isinstance(level.op, ops.Sweep)]
    if len(sweeps) != 1 or not is_light(index):
        return
    if not is_light(valid) or not valid.free <= {param for level in own for param in level.params}:
        valid = build.const(True, valid.dtype)
    divisors = {constant(x.args[1]) for x in postorder([index]) if x.op is ops.FLOORDIV} - {None}
    for granule in sorted({1, *(x for x in divisors if x > 0 and constant(sweeps[0].length) % x == 0)}, reverse=True):
        table = _ScatterTable(own, granule, index, valid, buffer_of(store).shape[indices.index(index)])
        is_sized = min(table.entries, table.rows) > 0 and table.entries + table.rows < _MOST_ENTRIES
        if is_sized and table.only_picks_the_row(store) and table.keys() is not None:
            yield table


def _listed(statement: Node) -> Iterator[tuple[Node, _ScatterTable, tuple[Level, ...]]]:
    """Each such store with its table, and the other loops around it."""
    for store, nest in sums_of(statement):
        levels = [level for level in nest if level is not None and level.is_static and not level.is_serial]
        is_free = len(levels) == len(nest) and store.free <= {store, *(x for own in levels for x in own.params)}
        can_move = is_free and not may_not_end(store) and can_follow(statement, [store])
        if can_move and len(scattered(store)) == 1 and (table := next(_tables(store, levels), None)):
            yield store, table, tuple(level for level in levels if level not in table.levels)


def _read(buffer: Buffer, place: Node, most: int) -> Node:
    return build.minimum(build.maximum(build.cast(build.load(buffer.finished(), [place]), INDEX), 0), most)


class _Owners(Materialiser):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler, self.machine = scheduler, scheduler.machine

    def statement(self, statement: Node) -> None:
        groups: dict[tuple[_ScatterTable, tuple[Level, ...]], list[Node]] = {}
        for store, table, others in _listed(statement):
            site = Site.at("owners", "the table", store, table.entries)
            if self.scheduler.agrees(site, table.pays(store, others, self.machine)):
                self.notes.append(f"each row of the scatter at {store.source} fetches its own terms")
                groups.setdefault((table, others), []).append(store)
                self.memo[store] = store
        self.lookup(statement)
        for (table, others), stores in groups.items():
            with build.setting(source=stores[0].source):
                self.fetch(table, others, stores)

    def sorted(self, table: _ScatterTable) -> tuple[Buffer, Buffer]:
        """The entries in the order of their rows, and the place among them at which each row starts."""
        keys, order = (self.temporary(name, I32, (table.entries,)) for name in ("rows", "order"))
        starts = self.temporary("starts", I32, (table.rows + 1,))
        entries, rows, found = build.span(0, table.entries), build.span(0, table.rows + 1), table.keys()
        assert found is not None
        build.store(keys, [entries], build.cast(found, I32))
        key = build.load(keys.finished(), [entries])
        own, other = build.along(key, 0, 2), build.along(key, 1, 2)

        def count(flags: Node) -> Node:
            return build.reduce(build.cast(flags, I32), ops.ADD, [1])

        is_earlier = build.equal(other, own) & (build.along(entries, 1, 2) < build.along(entries, 0, 2))
        build.store(order, [build.cast(count((other < own) | is_earlier), INDEX)], build.cast(entries, I32))
        build.store(starts, [rows], count(other < build.along(build.cast(rows, I32), 0, 2)))
        return order, starts

    def fetch(self, table: _ScatterTable, others: Sequence[Level], stores: Sequence[Node]) -> None:
        order, starts = self.sorted(table)
        # One row may take every entry. Its sum is in registers, where more digits cost no memory.
        is_long = table.entries > self.scheduler.blocking.longest_chain and not self.machine.rounds_products
        dtypes = [F64 if is_long and own.args[0].dtype is F32 else own.args[0].dtype for own in stores]

        def add(row: Node, mapped: Substitution) -> None:
            around = {param: mapped(param) for level in others for param in level.params}
            anywhere = Substitution(around | table.counters(table.entry()))
            shapes = [anywhere.shape(access_shape(store)) for store in stores]

            def step(place: Node, *totals: Node) -> list[Node]:
                at = Substitution(around | table.counters(_read(order, place, table.entries - 1)))
                terms = (build.select(at(store.args[1]), at(store.args[0]), 0) for store in stores)
                return [total + build.cast(term, total.dtype) for total, term in zip(totals, terms)]

            zeros = [build.full(Type(dtype, shape), 0) for dtype, shape in zip(dtypes, shapes)]
            first, last = (_read(starts, row + k, table.entries) for k in (0, 1))
            totals = build.loop(first, last, zeros, step)
            for store, total in zip(stores, totals):
                place = [row if x is table.index else anywhere(x) for x in access(store)[1]]
                value = build.cast(total, store.args[0].dtype)
                build.restate(store, [value, build.const(True, table.valid.dtype), *place])

        def owner(row: Node) -> None:
            row.name = "row"
            reopen([level.in_any_order() for level in others], lambda mapped, _: add(row, mapped))

        build.parallel(0, table.rows, owner)


def find_owners(program: Program, scheduler: Scheduler) -> Program:
    if not any(any(_listed(own)) for own in program.body.effects):
        return program
    return _Owners(scheduler).program(program)
