"""The one walker. It lists what each stage does, and where: its loops, its arithmetic and its accesses.

It takes a logical program, a tiled one or a plan. Lengths stay symbols, so one inventory serves every choice of steps,
and `trips` says how often each of its places runs.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from lowering import build, ops
from lowering.analysis.boxes import Boxes
from lowering.analysis.liveness import Liveness
from lowering.analysis.patterns import stays_near
from lowering.analysis.placement import Block, holds_stages, place
from lowering.analysis.predicates import assuming, skipping_masks
from lowering.analysis.work import elements, estimate
from lowering.errors import Source
from lowering.ir.nodes import Node, Region, buffer_of, cached, postorder
from lowering.ir.shapes import joint_shape, varying
from lowering.ir.types import INDEX, Buffer, Dim, Shape, Type
from lowering.ops import control
from lowering.ops.access import access, access_shape
from lowering.ops.movement import unviewed
from lowering.rewriting.conflicts import conflicts
from lowering.rewriting.nests import Level
from lowering.schedule.trips import Spot, Trips, Turn
from lowering.simplify.linear import affine, linear


@dataclass(frozen=True, eq=False)
class Traffic:
    """A load or a store."""

    place: Spot
    node: Node
    shape: Shape
    """Of the distinct elements that it touches at once."""
    run: tuple[tuple[Dim, int, Turn | None], ...]
    """Of the buffer's dimensions, last first, while it walks them in order: how much it takes, their length, and the
    innermost loop that moves along each."""
    moves_with: frozenset[Turn]

    @property
    def buffer(self) -> Buffer:
        return buffer_of(self.node).home

    @property
    def is_prefetched(self) -> bool:
        """Only a finished plan says so."""
        return isinstance(self.node.op, ops.Load | ops.Store) and self.node.op.prefetch

    @functools.cached_property
    def is_scattered(self) -> bool:
        return not all(affine(index) or _is_in_pieces(index) for index in access(self.node)[1])

    @functools.cached_property
    def box(self) -> Shape:
        """What its elements lie within."""
        pairs = zip(access(self.node)[1], self.buffer.shape)
        return tuple(d for index, length in pairs for d in (index.shape if affine(index) else [length]))


def _dimensions(node: Node) -> Iterator[tuple[Node, int]]:
    """Each index, and the length of its dimension. One like `256 * block + place` stands for two."""
    for index, length in zip(access(node)[1], buffer_of(node).shape):
        pattern, axes = affine(index), varying(index.shape)
        inner = index.shape[axes[-1]] if len(axes) == 2 else None
        if pattern and isinstance(inner, int) and [pattern.steps.get(axis) for axis in axes] == [inner, 1]:
            yield build.coordinate(index.shape, axes[0]), length // inner
            yield build.coordinate(index.shape, axes[1]), inner
        else:
            yield index, length


def _is_in_pieces(index: Node) -> bool:
    """Whether it is no slice, and yet runs through neighbours."""
    axes = varying(index.shape)
    return not affine(index) and len(axes) == 1 and stays_near(linear(index), axes[0])


def _traffic(node: Node, where: Spot) -> Traffic:
    indices = access(node)[1]
    free = frozenset[Node]().union(*(index.free for index in indices))
    shape, run = joint_shape(index.shape for index in indices), []
    for index, length in list(_dimensions(node))[::-1]:
        pattern, axes = affine(index), varying(index.shape)
        is_walked = pattern is not None and len(axes) == 1 and abs(pattern.steps.get(axes[0], 0)) <= 2
        if axes and not is_walked and not _is_in_pieces(index):
            break
        loop = next((own for own in where.nest[::-1] if not index.free.isdisjoint(own.params)), None)
        run.append((index.shape[axes[0]] if axes else 1, length, loop))
    moving = frozenset(loop for loop in where.nest if not free.isdisjoint(loop.params))
    return Traffic(where, node, shape, tuple(run), moving)


@cached
def _guard(loop: Node) -> tuple[Node, Node, frozenset[Node]] | None:
    """As `project` will find them: whether a chunk may matter, whether it needs no mask, and what is then known."""
    if not isinstance(loop.op, ops.Chunked) or not (masks := skipping_masks(loop)):
        return None
    must, may = (functools.reduce(operator.and_, ends) for ends in zip(*map(Boxes().of, masks)))
    return may, must, frozenset().union(*(assuming(mask, True) for mask in masks))


def _first_test(loop: Node) -> Node | None:
    """Of a plan's loop that tests its blocks."""
    if not isinstance(loop.op, ops.Loop) or loop.op.blocks is not ops.Blocks.TESTED:
        return None
    body = loop.regions[0]
    owners = {*body.effects, *(x.args[0] for x in body.results if isinstance(x.op, ops.Result))}
    return branch.args[0] if len(owners) == 1 and isinstance((branch := owners.pop()).op, ops.If) else None


@cached
def chain(loop: Node) -> list[Node]:
    """The dearest run of ops that each turn of a loop must finish, one after another, before the next can."""
    body, longest = loop.regions[-1], dict[Node, tuple[float, list[Node]]]()
    longest.update((params[0], (0, [])) for params in control.carried(loop) if params)
    for node in body.nodes:
        if earlier := [longest[arg] for arg in node.args if arg in longest]:
            cost, nodes = max(earlier, key=lambda own: own[0])
            longest[node] = cost + node.op.cost, [*nodes, node]
    return max((longest[x] for x in body.results if x in longest), key=lambda own: own[0], default=(0, []))[1]


@cached
def is_gathered(node: Node) -> bool:
    """Whether an access has computed indices along its last axis, and so moves no whole vectors."""
    last = varying(access_shape(node))[-1:]
    computed = (index for index in access(node)[1] if not affine(index) and not _is_in_pieces(index))
    return any(axis in last for index in computed for axis in varying(index.shape))


@cached
def sums_rows(node: Node) -> bool:
    """Whether a reduction runs along the rows of a block that lies in memory, and so across the lanes."""
    x = node.args[0]
    if node.rank and node.op.flow(node, node.rank - 1) == [x.rank - 1]:
        return False
    parts = postorder([x], within=lambda own: own.rank == x.rank and isinstance(own.op, ops.Elementwise | ops.Load))
    loads = (own for own in parts if isinstance(own.op, ops.Load) and own.shape == x.shape)
    return not node.rank or not all(map(is_gathered, loads))


class Inventory:
    """Of the `effects` inside some parallel loops, which are or will be one launch."""

    def __init__(self, launch: Spot, inside: Spot, effects: Sequence[Node], skips: bool) -> None:
        self.launch, self.inside, self.effects, self.skips = launch, inside, effects, skips
        self.nodes: defaultdict[Spot, list[Node]] = defaultdict(list)
        """All but control flow."""
        self.loops: list[Turn] = []
        """Those within an item."""
        self._enter(place(Region((), tuple(effects), ())), inside, {})

    def _enter(self, block: Block, where: Spot, masked: dict[Node, Spot]) -> None:
        """`masked` has the masks that only some chunks need, each with the place of those."""
        for step in block.steps:
            node = step.node
            if not step.blocks:
                self.nodes[masked.get(node.args[0] if node.op is ops.SELECT else node, where)].append(node)
            elif isinstance(node.op, ops.If) and node.op.likely:
                self._enter(step.blocks[0], Spot(where), masked)
            elif isinstance(node.op, ops.If):
                for inner, holds in zip(step.blocks, (True, False)):
                    self._enter(inner, Spot(where, condition=node.args[0], holds=holds), masked)
            else:
                guard = _guard(node) if self.skips else None
                self.loops.append(Turn(where, loop=node, guard=guard[0] if guard else _first_test(node)))
                body, own = cast(Spot, self.loops[-1]), masked
                if guard:
                    body = Spot(body, condition=guard[0])
                    own = dict.fromkeys(guard[2], Spot(body, condition=guard[1], holds=False))
                for inner in step.blocks:
                    self._enter(inner, body, own)

    def of_kind(self, kind: type) -> list[tuple[Spot, Node]]:
        return [(where, node) for where, nodes in self.nodes.items() for node in nodes if isinstance(node.op, kind)]

    @functools.cached_property
    def arithmetic(self) -> dict[tuple[Spot, Shape, Source | None], float]:
        """Vector instructions for each element, of the elementwise ops but for those of addresses."""
        found: defaultdict[tuple[Spot, Shape, Source | None], float] = defaultdict(float)
        for where, node in self.of_kind(ops.Elementwise):
            if node.op.cost and node.dtype is not INDEX:
                found[where, node.shape, node.source] += node.op.cost
        return found

    @functools.cached_property
    def blockwise(self) -> list[tuple[Spot, Node]]:
        """The ops that combine or move the elements of a block."""
        kinds = ops.Combining, ops.Ordering, ops.Indexing, ops.Copy, ops.Pack
        return [own for kind in kinds for own in self.of_kind(kind)]

    @functools.cached_property
    def held(self) -> list[tuple[Spot, Type]]:
        """The blocks that are written to scratch memory: sums, and what loops carry. A `put` changes only a part."""
        sums = ((where, node) for where, node in self.blockwise if isinstance(node.op, ops.Combining))
        results = ((own, x) for own in self.loops for x in own.loop.regions[-1].results if x.rank)
        carried = ((own, x) for own, x in results if not isinstance(unviewed(x).op, ops.Put))
        return [(where, node.type) for where, node in (*sums, *carried)]

    @functools.cached_property
    def transposed(self) -> list[tuple[Spot, Node]]:
        """The loads that are copied to scratch memory, to be read the other way."""
        views = ((where, x) for where, x in self.of_kind(ops.View) if isinstance(x.args[0].op, ops.Load))
        orders = ((where, x, [k for k in x.op_as(ops.View).dims if k is not None]) for where, x in views)
        return [(where, x) for where, x, order in orders if order != sorted(order)]

    @functools.cached_property
    def traffic(self) -> list[Traffic]:
        return [_traffic(node, where) for where, node in self.of_kind(ops.Memory)]

    @functools.cached_property
    def shared(self) -> dict[Turn, set[Buffer]]:
        """The loops that could go on the grid, each with the buffers that its iterations would both add to."""
        outer = {own: Level.of(own.loop) for own in self.inside.nest[len(self.launch.nest) :]}
        return {
            own: set() if level.op.grid else conflicts(level, list(outer.values()), self.effects)
            for own, level in outer.items()
            if level.is_fixed and not level.is_serial
        }

    @property
    def folds(self) -> list[Turn]:
        """Those that could be split among idle workers."""
        is_placed = any(control.is_grid(own.loop) for own in self.inside.nest)
        folds = (own for own in self.loops if isinstance(own.loop.op, ops.Fold))
        return [] if is_placed else [own for own in folds if own.nest[:-1] == self.inside.nest]

    @property
    def entries(self) -> int:
        return 1 + len(self.arithmetic) + len(self.blockwise) + len(self.traffic)


def inventories(effects: Sequence[Node], skips: bool = True, times: int = 1) -> Iterator[Inventory]:
    """One for each stage that these statements are, or will be. Without `skips`, a fold runs all its chunks."""

    def within(effects: Sequence[Node], launch: Spot, inside: Spot) -> Iterator[Inventory]:
        if isinstance(inside, Turn) and control.is_grid(inside.loop) and not any(map(control.is_grid, effects)):
            yield Inventory(launch, inside, effects, skips)
            return
        for is_parallel, run in itertools.groupby(effects, control.is_parallel):
            own = list(run)
            for loop in own if is_parallel else filter(holds_stages, own):
                turn = Turn(inside, loop=loop)
                yield from within(loop.regions[0].effects, launch if is_parallel else turn, turn)
            if not is_parallel and (rest := [effect for effect in own if not holds_stages(effect)]):
                yield Inventory(launch, inside, rest, skips)

    start = Spot(times=times)
    return within(effects, start, start)


class Work(Liveness):
    """The operations that some values or effects take on any machine, for a first guess.

    A loop over chunks takes its whole axis at once. `lengths` gives the sizes of the chunks that are open around it.
    """

    def __init__(self, roots: Sequence[Node], lengths: Mapping[Node, int] | None = None) -> None:
        super().__init__(roots)
        self.roots, self.lengths = roots, lengths

    @functools.cached_property
    def runs(self) -> defaultdict[Node, float]:
        stage, found = Inventory(Spot(), Spot(), self.roots, skips=False), defaultdict[Node, float](float)
        chunked = (own for own in stage.loops if isinstance(own.loop.op, ops.Chunked))
        trips = Trips(stage.loops, {own.params[1]: max(estimate(own.loop.args[0]), 1) for own in chunked})
        for where, node in stage.of_kind(ops.Op):
            found[node] += trips.runs(where)
        return found

    def of(self, node: Node) -> float:
        return node.op.cost and node.op.cost * elements(node.op.domain(node), self.lengths) * self.runs[node]

    @functools.cached_property
    def total(self) -> float:
        return sum(map(self.of, self.nodes))
