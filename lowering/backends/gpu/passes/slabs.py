"""Where a block of pair values feeds sums too wide for registers, store a *slab* of them, and use plain products.

    sweep tokens, sweep words:                     for slab of words:
      p = f(x[tokens] @ w[words].T)                  sweep tokens, sweep words:  pairs[tokens, words] = f(...)
      dx[tokens, :] += p @ w[words]        ->        dx[:, :]    += pairs @ w[slab]
      dw[words, :]  += p.T @ x[tokens]               dw[slab, :] += pairs.T @ x

A sweep gives one result however it is cut, so the sums may take all tokens and a slab of words at once. Pairs are
stored in 16 bits if the products would round them to that. A strong zero is stored as -0, and no other value is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.rounding import operand_type
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, inputs, postorder
from lowering.ir.rewrite import Substitution, substitute
from lowering.ir.types import BF16, F32, I32, DType, Type
from lowering.ops import control
from lowering.ops.access import adds
from lowering.rewriting.materialise import Home, Materialiser, Place
from lowering.rewriting.nests import Level, reopen, replay, statements
from lowering.rewriting.stages import by_turns
from lowering.schedule.sites import Scheduler, Site

SLAB_BYTES = 1 << 27
"""The limit on memory that the docs state."""
_MINUS_ZERO = -1 << 31

Pair = tuple[Node, Node]
"""An operand and its live mask."""


@dataclass(frozen=True)
class _Nest:
    """Parallel loops of fixed lengths around two sweeps, in which some sums are wide."""

    outer: tuple[Level, ...]
    rows: Level
    columns: Level
    loop: Node
    """The inner sweep."""
    products: dict[Node, int]
    """Each wide product, and which of its operands holds the pairs."""

    @property
    def stores(self) -> tuple[Node, ...]:
        return self.loop.regions[0].effects

    @property
    def leading(self) -> tuple[int, ...]:
        return tuple(constant(level.length) for level in (*self.outer, self.rows))

    def is_wide(self, store: Node) -> bool:
        return not self.products.keys().isdisjoint(postorder(store.args[:1], inputs))


def _wide_products(stores: Sequence[Node], sizes: Sequence[Node], widest: int) -> Iterator[tuple[Node, int]]:
    for node in postorder((store.args[0] for store in stores), inputs):
        if isinstance(node.op, ops.Contract) and node.dtype is F32:
            is_wide = math.prod(length for length in node.shape if isinstance(length, int)) > widest
            for side, x in enumerate(node.args[:2]):
                is_pairs = x.rank == 2 and set(x.shape) == set(sizes) and x.dtype is F32 and not is_light(x)
                if is_wide and is_pairs and is_light(node.args[1 - side]):
                    yield node, side


def _nest_of(statement: Node, widest: int) -> _Nest | None:
    """Only for a statement that does nothing but add, so that its stores may be made in any order."""
    effects = list(statements(Region((), (statement,), ())))
    if not all(adds(own) or (control.is_parallel(own) and Level.of(own).is_static) for own, _ in effects):
        return None
    for loop, around in effects:
        if not around or not isinstance(loop.op, ops.Sweep) or not all(map(adds, loop.regions[0].effects)):
            continue
        *outer, rows = [level for level in around if level is not None]
        if isinstance(rows.op, ops.Sweep) and all(isinstance(x.op, ops.Loop) for x in outer):
            sizes = rows.params[1], loop.regions[0].params[1]
            if products := dict(_wide_products(loop.regions[0].effects, sizes, widest)):
                return _Nest(tuple(outer), rows, Level.of(loop), loop, products)
    return None


def _encoded(value: Node, live: Node, dtype: DType) -> Node:
    x = build.cast(value, dtype)
    if constant(live) is True:
        return x
    bits = _bits(x)
    kept = build.select(build.equal(bits, _MINUS_ZERO), 0, bits)
    return build.cast(build.bitcast(build.select(live, kept, _MINUS_ZERO), F32), dtype)


def _bits(x: Node) -> Node:
    return build.bitcast(build.cast(x, F32), I32)


def _is_live(stored: Node) -> Node:
    return ~build.equal(_bits(stored), _MINUS_ZERO)


class _FromSlab(Substitution):
    def __init__(self, known: Mapping[Node, Node], nest: _Nest, loads: Mapping[Pair, Node]) -> None:
        super().__init__(known)
        self.products, self.loads = nest.products, loads

    def visit(self, node: Node) -> Node:
        if node not in self.products:
            return super().visit(node)
        side, args = self.products[node], list(node.args)
        stored = self.loads[args[side], args[2 + side]]
        args[1 - side], args[3 - side] = self.all(args[1 - side :: 2])
        args[side], args[2 + side] = stored, args[2 + side] if constant(args[2 + side]) is True else _is_live(stored)
        return self.remake(node, args)


class _Slabs(Materialiser):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler, self.machine = scheduler, scheduler.machine

    def statement(self, statement: Node) -> None:
        nest = _nest_of(statement, self.machine.widest_sum) if statement.free <= {statement} else None
        wide = [buffer_of(own) for own in nest.stores if nest.is_wide(own)] if nest else []
        names = ", ".join(f"'{buffer.name}'" for buffer in wide)
        if nest and self.scheduler.agrees(Site.of("slabs", f"the sums into {names}", wide), True):
            replay([statement], {nest.loop: nest.loop})  # all but that loop
            self.notes.append(f"the sums into {names} are plain products of a slab that an earlier stage stores")
            self.in_slabs(nest)
        else:
            self.lookup(statement)

    def stored_as(self, nest: _Nest) -> dict[Pair, DType]:
        found: dict[Pair, DType] = {}
        for product, side in nest.products.items():
            pair = product.args[side], product.args[2 + side]
            rounds = operand_type(product, [BF16], not self.machine.rounds_products) == (BF16, False)
            found[pair] = BF16 if rounds and found.get(pair, BF16) is BF16 else F32
        return found

    def in_slabs(self, nest: _Nest) -> None:
        """A slab is a multiple of the widest tile."""
        dtypes, length, tile = self.stored_as(nest), constant(nest.columns.length), self.machine.widest_sum
        column_bytes = math.prod(nest.leading) * sum(dtype.bytes for dtype in dtypes.values())
        width = max(SLAB_BYTES // max(column_bytes, 1) // tile, 1) * tile
        count = length // width if length >= 2 * width else 0

        def step(number: Node) -> None:
            number.name = "slab"
            self.slab(nest, dtypes, number * width, width, [by_turns(number)])

        build.loop(0, count, (), step)
        if rest := length - count * width:
            self.slab(nest, dtypes, build.index(count * width), rest, [])

    def slab(self, nest: _Nest, dtypes: Mapping[Pair, DType], first: Node, width: int, turn: Sequence[Node]) -> None:
        (start, size), rows = nest.columns.params, nest.rows.params
        shape, homes = (*(2 for _ in turn), *nest.leading, width), {}
        for pair, dtype in dtypes.items():
            spans = {rows[1]: build.span(*rows), size: build.span(start - first, size)}
            block = (build.along(span, pair[0].shape.index(length), 2) for length, span in spans.items())
            place = Place(shape, (*turn, *(level.params[0] - level.args[0] for level in nest.outer), *block), ())
            homes[pair] = Home(self.temporary("pairs", dtype, shape), place, Type(dtype, pair[0].shape))

        def outer_counters(mapped: Substitution) -> dict[Node, Node]:
            return {level.params[0]: mapped(level.params[0]) for level in nest.outer}

        def fill(mapped: Substitution, opened: list[Level]) -> None:
            offset, length = opened[-1].params
            known = outer_counters(mapped) | dict(zip(rows, opened[-2].params)) | {start: first + offset, size: length}
            replay([store for store in nest.stores if not nest.is_wide(store)], known)
            for pair, home in homes.items():
                value, live = substitute(pair, known)
                home.store(_encoded(value, live, dtypes[pair]), Substitution(known))

        def add(store: Node, mapped: Substitution) -> None:
            whole = {rows[0]: build.index(0), rows[1]: nest.rows.length, start: first, size: build.index(width)}
            known = outer_counters(mapped) | whole
            loads = {pair: home.load(Substitution(known)) for pair, home in homes.items()}
            _FromSlab(known, nest, loads).effects(Region((), (store,), ()))

        reopen([*nest.outer, nest.rows, Level(nest.columns.op, (build.index(width),), nest.columns.params)], fill)
        for store in filter(nest.is_wide, nest.stores):
            alone = Level(ops.Loop(parallel=True), (build.index(0), build.index(1)), (build.param(start.type),))
            reopen(nest.outer or [alone], lambda mapped, _: add(store, mapped))


def stage_slabs(program: Program, scheduler: Scheduler) -> Program:
    return _Slabs(scheduler).program(program)
