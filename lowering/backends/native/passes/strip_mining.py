"""Let a loop that walks along many rows at once, a column in each step, move its columns a strip at a time.

    for t in range(n):                          for strip in range(n / 64):
      level = f(level, x[rows, t])       ->       columns = x[rows, strip * 64 :+ 64].T
      y[rows, t] = level                          for k in range(64): level = f(level, columns[k]); levels[k] = level
                                                  y[rows, strip * 64 :+ 64] = levels.T

A column would be gathered or scattered, and a strip is transposed in registers. Reading early and writing late change
nothing, since the loop touches that memory nowhere else. What it reads of the last few steps' stores, it carries.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from lowering import build, ops
from lowering.analysis.placement import may_not_end
from lowering.analysis.work import elements, trips
from lowering.backends.native.passes.exits import exit_flag, goes_on
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, postorder
from lowering.ir.rewrite import Rewriter, Substitution, inline, substitute
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, Buffer, Type
from lowering.ops import control
from lowering.ops.access import access, access_shape, indexed_shape
from lowering.ops.dynamic import is_fixed
from lowering.rewriting.nests import nodes_with
from lowering.schedule.sites import Scheduler, Site
from lowering.schedule.space.sizes import wants_tree
from lowering.simplify.linear import linear
from lowering.thresholds import CACHED, NEAR, SHORT_AXIS, VECTOR

_STRIP = SHORT_AXIS


def _direction(node: Node, body: Region) -> int:
    """1 or -1 for an access to the same rows in each step, and to the next column. Otherwise 0."""
    valid, indices = access(node)
    if not indices or indices[-1].rank or not any(varying(index.shape) for index in indices):
        return 0
    own, rest = linear(indices[-1]).split(lambda atom: atom is body.params[0])
    lengths = (length for length in access_shape(node) if isinstance(length, Node))
    if not all(x.free <= body.free and not may_not_end(x) for x in (valid, *indices[:-1], *rest.terms, *lengths)):
        return 0
    is_small = elements(tuple(n for n in access_shape(node) if is_fixed(n))) * _STRIP <= CACHED
    step = own.terms.get(body.params[0], 0)
    return step if abs(step) == 1 and is_small and buffer_of(node).shape[-1] > NEAR else 0


def _age(load: Node, store: Node, body: Region) -> int | None:
    """How many steps ago the store wrote what the load reads; negative if it has yet to."""
    (valid, (*rows, last)), (stored_valid, (*stored_rows, stored_last)) = access(load), access(store)
    gap = linear(stored_last) - linear(last)
    if gap.terms or rows != stored_rows or constant(valid) is not True or constant(stored_valid) is not True:
        return None
    return gap.offset * _direction(store, body) or -(body.effects.index(load) < body.effects.index(store))


def _gap(load: Node, other: Node) -> int | None:
    """How many columns behind the other a load reads, if it is near enough for one strip to serve both."""
    (valid, (*rows, last)), (other_valid, (*other_rows, other_last)) = access(load), access(other)
    gap = linear(last) - linear(other_last)
    is_alike = buffer_of(load) is buffer_of(other) and valid is other_valid and rows == other_rows
    return gap.offset if is_alike and not gap.terms and abs(gap.offset) <= VECTOR else None


@dataclass
class _Columns:
    """A loop's accesses that move by strips."""

    loads: list[Node]
    stores: list[Node]
    recalled: dict[Node, tuple[Node, int]]
    """The loads of what a store wrote, with their age."""


def _columns(body: Region, temporaries: Collection[Buffer]) -> _Columns:
    """A temporary is left to `slots`, which can lay it out by columns."""
    found, by_buffer = _Columns([], [], {}), dict[Buffer, list[Node]]()
    for node in postorder(body.roots):
        if isinstance(node.op, ops.Memory):
            by_buffer.setdefault(buffer_of(node).home, []).append(node)
    for buffer, accesses in by_buffer.items():
        stores = [node for node in accesses if isinstance(node.op, ops.Store)]
        moving = [node for node in accesses if (not node.effect or node in body.effects) and _direction(node, body)]
        if not stores:
            found.loads += [node for node in moving if not node.effect or buffer not in temporaries]
        elif len(stores) == 1 and moving == accesses and buffer not in temporaries and buffer.dtype is not BOOL:
            ages = {node: _age(node, stores[0], body) for node in accesses if node not in stores}
            if stores[0].op_as(ops.Store).combine is None and all(x is not None and x <= NEAR for x in ages.values()):
                found.stores += stores
                found.loads += [node for node, age in ages.items() if age is not None and age < 0]
                found.recalled |= {x: (stores[0], age) for x, age in ages.items() if age is not None and age >= 0}
    return found


class _Strips:
    def __init__(self, args: Sequence[Node], body: Region, columns: _Columns) -> None:
        (self.begin, self.end, *self.initial), self.body, self.columns = args, body, columns
        self.width = min(_STRIP, upper(self.end - self.begin))
        ages = columns.recalled.values()
        self.history = [
            (x, age)
            for x in columns.stores
            for age in range(1, NEAR + 1)
            if any(own is x and age <= most for own, most in ages)
        ]
        """What the loop carries of each store, by age."""

    def at(self, node: Node, step: Node) -> list[Node]:
        return substitute(access(node)[1], {self.body.params[0]: step})

    def row(self, node: Node, k: Node) -> Node:
        """Where a step's column lies in its strip, whose columns are in the order of memory."""
        return k if _direction(node, self.body) > 0 else self.width - 1 - k

    def strip(self, node: Node, first: Node, size: Node, more: int = 0) -> list[Node]:
        """The mask and the indices of an access to all its columns, and to some `more` behind them."""
        rank, rises = len(access_shape(node)), _direction(node, self.body) > 0
        *rows, last = self.at(node, first if rises else first + self.width - 1)
        across = build.along(build.span(0, self.width + more), 0, 1 + rank)
        valid, *rows = (build.unreduce(x, [0]) if x.rank else x for x in (access(node)[0], *rows))
        return [valid & (across < size + more if rises else self.width - size <= across), *rows, last + across]

    def recalled(self, load: Node, step: Node, value: Node) -> Node:
        """Out of bounds, nothing was stored."""
        fill = build.const(float("nan") if load.dtype.is_float else 0, load.dtype)
        for index, length in zip(self.at(load, step), indexed_shape(load)):
            value = build.select((index >= 0) & (index < length), value, fill)
        return build.broadcast(value, load.shape)

    def steps(self, first: Node, size: Node, carried: Sequence[Node]) -> Sequence[Node]:
        body, columns, fields = self.body, self.columns, len(self.initial)
        strips: dict[Node, tuple[Node, int]] = {}
        for load in columns.loads:
            if load not in strips:
                gaps = {x: gap for x in columns.loads if x not in strips and (gap := _gap(x, load)) is not None}
                leftmost, least = min(gaps.items(), key=lambda own: own[1])
                valid, *indices = self.strip(leftmost, first, size, max(gaps.values()) - least)
                strip = build.load(buffer_of(load), indices, valid)
                strips |= {x: (strip, gap - least) for x, gap in gaps.items()}

        def step(k: Node, *values: Node) -> list[Node]:
            known = {
                x: build.broadcast(build.take(own, [self.row(x, k) + gap], inside=True), x.shape)
                for x, (own, gap) in strips.items()
            }
            history = dict(zip(self.history, values[fields:]))
            new = Substitution(known | dict(zip(body.params, [first + k, *values[:fields]])))
            new.entered.update(body.effects)
            for effect in body.effects:
                if effect in columns.stores:
                    history[effect, 0] = build.broadcast(new(effect.args[0]), access_shape(effect))
                elif effect in columns.recalled:
                    new.memo[effect] = self.recalled(effect, first + k, history[columns.recalled[effect]])
                else:
                    new.lookup(effect)
            kept = zip(columns.stores, values[len(carried) :])
            grown = [build.put(own, [self.row(x, k)], history[x, 0], inside=True) for x, own in kept]
            return [*new.all(body.results), *(history[x, age - 1] for x, age in self.history), *grown]

        # Adding to a negative zero keeps the sign of any zero.
        empty = [build.full(Type(x.args[0].dtype, (self.width, *access_shape(x))), -0.0) for x in columns.stores]
        results = build.loop(0, size, [*carried, *empty], step)
        for store, values in zip(columns.stores, results[len(carried) :]):
            build.restate(store, [values, *self.strip(store, first, size)])
        return results[: len(carried)]

    def run(self) -> Sequence[Node]:
        begin, end, flag = self.begin, self.end, exit_flag(self.body)

        def strip(number: Node, *carried: Node) -> Sequence[Node]:
            first = begin + number * self.width
            steps = partial(self.steps, first, build.minimum(end - first, self.width), carried)
            return steps() if flag is None else build.branch(goes_on(carried[flag]), steps, lambda: carried)

        earlier = (
            build.broadcast(build.load(buffer_of(x), self.at(x, begin - age)), access_shape(x))
            for x, age in self.history
        )
        first = [*self.initial, *earlier]
        return build.loop(0, build.ceil_div(end - begin, self.width), first, strip)[: len(self.initial)]


class _StripMiner(Rewriter):
    def __init__(self, program: Program, scheduler: Scheduler, loops: Collection[Node]) -> None:
        super().__init__()
        self.temporaries, self.scheduler, self.loops = program.temporaries, scheduler, loops

    def control(self, node: Node) -> Sequence[Node]:
        if node not in self.loops:
            return super().control(node)
        args = self.all(node.args)
        (params,) = node.op_as(ops.Loop).params(args)
        body = build.region(params, self.body(node.regions[0]))
        columns = _columns(body, self.temporaries)
        site = Site.at("strips", "the columns of the loop", node, build.dim(control.length(node)))
        if (columns.loads or columns.stores) and self.scheduler.agrees(site, True):
            return _Strips(args, body, columns).run()
        return build.control(node.op, args, [lambda *own: inline(body, own)])


def strip_mine(program: Program, scheduler: Scheduler) -> Program:
    tiles = {node.regions[0].params[1]: 1 for node in nodes_with(program, ops.Chunked)}

    def has_columns(loop: Node) -> bool:
        """A tile will be cut to fit. Any other runtime length is padded to the most that it can be."""
        if control.is_parallel(loop) or trips(loop) <= NEAR:
            return False
        (body,) = loop.regions
        columns = [node for node in postorder(body.roots) if isinstance(node.op, ops.Memory) and _direction(node, body)]
        return bool(columns) and all(elements(access_shape(node), tiles) * _STRIP <= CACHED for node in columns)

    trees = [fold.regions[0] for fold in nodes_with(program, ops.Fold) if wants_tree(fold, scheduler.machine)]
    loops = set(filter(has_columns, nodes_with(program, ops.Loop))).difference(*(own.nodes for own in trees))
    return _StripMiner(program, scheduler, loops).program(program) if loops else program
