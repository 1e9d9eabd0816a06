"""Which blocks a plan runs, and how much arithmetic, found from its control alone."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from intent.inspection.points import Carried, ControlBuffers, Points
from lowering import ops
from lowering.analysis.placement import Block, Step, is_rare, place
from lowering.analysis.verifier import MAX_ELEMENTS
from lowering.backends.reference import Interpreter, every
from lowering.ir.intervals import lower, upper
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.types import NumpyArray
from lowering.limits import deep_recursion
from lowering.ops import control
from lowering.ops.contraction import label_sizes

KINDS = ("full", "mixed")
RESOLUTION = 128
"""The most cells along a side of a block map."""


@dataclass(frozen=True)
class BlockCounts:
    """Pairs of a tile and a chunk: those never visited, those run without a mask, and those run with one."""

    skipped: int = 0
    full: int = 0
    mixed: int = 0

    @property
    def total(self) -> int:
        return self.skipped + self.full + self.mixed

    def __str__(self) -> str:
        return f"{self.skipped:,} skipped, {self.full:,} full, {self.mixed:,} mixed"


def cell_edges(length: int, most: int = RESOLUTION) -> NumpyArray:
    """Where each of at most `most` nearly equal cells begins, and where the last one ends."""
    cells = min(length, most)
    return np.array([k * length // max(cells, 1) for k in range(cells + 1)])


@dataclass(eq=False)
class FoldMap:
    """The blocks of one fold. Its map has a row for each tile of one loop, and a column for each chunk."""

    axis: Node
    """The counter of that loop."""
    chunks: int
    varies_with: tuple[str, ...] = ()
    """Other counters that change the map. It is drawn for their first values."""

    def __post_init__(self) -> None:
        self.tiles = upper(self.axis) - lower(self.axis) + 1
        self.rows, self.columns = cell_edges(self.tiles), cell_edges(self.chunks)
        self.cells = {kind: np.zeros((len(self.rows) - 1, len(self.columns) - 1), np.int64) for kind in KINDS}
        """How many blocks of each kind a cell of the map holds."""

    def draw(self, kind: str, tile: NumpyArray, begin: NumpyArray, end: NumpyArray) -> None:
        row = np.searchsorted(self.rows, tile - lower(self.axis), side="right") - 1
        begin, end = np.clip(begin, 0, self.chunks), np.clip(end, 0, self.chunks)
        if (end - begin == 1).all():
            np.add.at(self.cells[kind], (row, np.searchsorted(self.columns, begin, side="right") - 1), 1)
        else:
            np.add.at(self.cells[kind], row, np.diff(np.clip(self.columns, begin[:, None], end[:, None])))


@dataclass(frozen=True)
class Census:
    blocks: BlockCounts
    folds: tuple[FoldMap, ...] = ()
    """Those that have a map."""


def _opens_fold(node: Node) -> bool:
    return isinstance(node.op, ops.Loop) and node.op.chunks is not None


def _chunks(node: Node) -> int | None:
    """Of a loop that opens a fold of fixed length."""
    return node.op.chunks if isinstance(node.op, ops.Loop) and isinstance(node.op.chunks, int) else None


def _is_marked(node: Node) -> bool:
    return _opens_fold(node) or (isinstance(node.op, ops.Loop | ops.If) and bool(node.op.blocks))


def _first_loop(node: Node) -> Node | None:
    """The loop with `chunks` whose fold this one continues. The loops of two folds may stand in any order."""
    if _opens_fold(node):
        return node
    earlier = (
        x.args[0]
        for x in control.initial(node)
        if isinstance(x.op, ops.Result) and isinstance(node.op, ops.Loop) and _is_marked(node)
    )
    return next((_first_loop(loop) for loop in earlier if isinstance(loop.op, ops.Loop) and _is_marked(loop)), None)


def _tally(counts: Counter[str]) -> BlockCounts:
    return BlockCounts(counts["all"] - counts["full"] - counts["mixed"], counts["full"], counts["mixed"])


class _Walk:
    """Follows the control that leads to the nodes that are `wanted`, over the whole grid."""

    def __init__(self, plan: Program, arrays: Sequence[Any], wanted: Callable[[Node], bool]) -> None:
        self.body, self.memory, self.wanted = place(plan.body), ControlBuffers(plan, arrays), wanted
        self.leads = functools.cache(self._leads)
        self.expanded: set[Node] = set()
        """Counters whose every value is visited even if the control ignores them."""

    def _leads(self, block: Block) -> list[Step]:
        usual = (step for step in block.steps if not is_rare(step.node))
        return [step for step in usual if self.wanted(step.node) or any(map(self.leads, step.blocks))]

    def controls(self, block: Block) -> Iterator[Node]:
        for step in self.leads(block):
            if step.blocks and self.follows(step):
                yield from control.head(step.node)
            for inner in step.blocks:
                yield from self.controls(inner)

    def follows(self, step: Step) -> bool:
        return True

    def run(self) -> None:
        with np.errstate(all="ignore"):
            for step in self.leads(self.body):
                self.step(step, Points(self.memory, step.node, np.ones(1, np.int64), {}))

    def block(self, block: Block, points: Points) -> None:
        for step in self.leads(block) if len(points) else ():
            self.step(step, points)

    def step(self, step: Step, points: Points) -> None:
        if isinstance(step.node.op, ops.While):
            raise Carried
        if isinstance(step.node.op, ops.If):
            condition = points.scalars(step.node.args[0])
            for position, chosen in enumerate((condition, ~condition)):
                self.branch(step, position, points.pick(np.flatnonzero(chosen)))
        else:
            begin, end = map(points.scalars, step.node.args[:2])
            self.loop(step, points, begin, np.maximum(end - begin, 0))

    def branch(self, step: Step, position: int, points: Points) -> None:
        self.block(step.blocks[position], points)

    def loop(self, step: Step, points: Points, begin: NumpyArray, trips: NumpyArray) -> None:
        (body,), counter = step.blocks, step.node.regions[0].params[0]
        if not self.leads(body):
            return
        if counter in self.expanded or any(counter in value.free for value in self.controls(body)):
            for inner in points.iterations(counter, begin, trips):
                self.block(body, inner)
        else:
            running = np.flatnonzero(trips)
            inner = points.pick(running)
            inner.weight = inner.weight * trips[running]
            self.block(body, inner)


class _BlockWalk(_Walk):
    def __init__(self, plan: Program, arrays: Sequence[Any]) -> None:
        super().__init__(plan, arrays, _is_marked)
        self.counts: Counter[str] = Counter()
        self.folds: dict[Node, FoldMap] = {}
        self.current: FoldMap | None = None
        self.tested: Node | None = None
        self.axes: dict[Node, Node] = {}
        self.choose_axes(self.body, ())
        self.expanded = set(self.axes.values())

    def choose_axes(self, block: Block, around: tuple[Node, ...]) -> None:
        """The rows of a fold's map follow the innermost loop around it on which its control depends."""
        for step in self.leads(block):
            node = step.node
            if _chunks(node) is not None:
                used = frozenset().union(*(value.free for value in self.controls(block)))
                self.axes[node] = max(reversed(around), key=lambda x: (x in used, upper(x) > lower(x)))
            counters = node.regions[0].params[:1] if isinstance(node.op, ops.Loop) else ()
            bounded = tuple(x for x in counters if upper(x) - lower(x) < MAX_ELEMENTS)
            for inner in step.blocks:
                self.choose_axes(inner, around + bounded)

    def block(self, block: Block, points: Points) -> None:
        outer = self.current, self.tested
        super().block(block, points)
        self.current, self.tested = outer

    def count(self, kind: str, points: Points, begin: NumpyArray, trips: NumpyArray) -> None:
        blocks = int((points.weight * trips).sum())
        self.counts[kind] += blocks
        fold = self.current
        if fold is None:  # its length is a runtime value, so it has no map and is not said to skip anything
            self.counts["all"] += blocks
        if fold is None or not blocks:
            return
        others = [x for x in points.counters if x is not fold.axis and x is not self.tested]
        fold.varies_with = tuple(counter.name or "i" for counter in others)
        shown = np.logical_and.reduce([trips > 0, *(points.counters[x] == lower(x) for x in others)])
        fold.draw(kind, points.counters[fold.axis][shown], begin[shown], (begin + trips)[shown])

    def loop(self, step: Step, points: Points, begin: NumpyArray, trips: NumpyArray) -> None:
        node, blocks = step.node, step.node.op_as(ops.Loop).blocks
        if (chunks := _chunks(node)) is not None:
            self.counts["all"] += chunks * int(points.weight.sum())
            if node not in self.folds:
                self.folds[node] = FoldMap(self.axes[node], chunks)
        if (first := _first_loop(node)) is not None:
            self.current = self.folds.get(first)
        if blocks is not None and blocks in KINDS:
            self.count(blocks, points, begin, trips)
        outer = self.tested
        if blocks is ops.Blocks.TESTED:
            self.tested = node.regions[0].params[0]
            self.expanded.add(self.tested)
        super().loop(step, points, begin, trips)
        self.tested = outer

    def branch(self, step: Step, position: int, points: Points) -> None:
        kind = (step.node.op_as(ops.If).blocks or (None, None))[position]
        if kind and self.tested is not None:
            self.count(kind, points, points.counters[self.tested], np.ones(len(points), np.int64))
        super().branch(step, position, points)


class _CountingRun(Interpreter):
    def __init__(self, plan: Program, arrays: Sequence[Any]) -> None:
        memory = ControlBuffers(plan, arrays)
        super().__init__(
            {buffer: memory.allocate(buffer) for buffer in plan.inputs + plan.outputs + plan.temporaries}, every(1)
        )
        self.counts: Counter[str] = Counter()
        self.kinds: dict[Region, str | None] = {}
        self.fixed = False
        """Whether the fold that is running has a fixed number of chunks."""

    def control(self, node: Node, args: list[NumpyArray]) -> list[NumpyArray]:
        self.counts["all"] += _chunks(node) or 0
        if (first := _first_loop(node)) is not None:
            self.fixed = _chunks(first) is not None
        marks = node.op.blocks if isinstance(node.op, ops.Loop | ops.If) else None
        blocks = "grid" if control.is_grid(node) else marks
        self.kinds.update(zip(node.regions, blocks if isinstance(blocks, tuple) else [blocks]))
        return super().control(node, args)

    def call(self, region: Region, args: Sequence[Any]) -> list[NumpyArray]:
        kind, fixed = self.kinds.get(region), self.fixed
        if kind in KINDS:
            self.counts.update([kind] if fixed else [kind, "all"])
        if kind == "grid":  # the reference would compute once what every core must compute for itself
            self.frames = [(bound, {x: own[x] for x in bound if x in own}) for bound, own in self.frames]
        results = super().call(region, args)
        self.fixed = fixed
        return results


def count_by_running(plan: Program, arrays: Sequence[Any]) -> BlockCounts:
    """Right for any plan, but as slow as the reference."""
    run = _CountingRun(plan, arrays)
    with np.errstate(all="ignore"), deep_recursion():
        run.call(plan.body, ())
    return _tally(run.counts)


def take_census(plan: Program, arrays: Sequence[Any]) -> Census:
    """Inputs that the control does not read may be shapes."""
    with deep_recursion():
        if not any(_is_marked(node) for node in postorder(plan.body.roots)):
            return Census(BlockCounts())
        walk = _BlockWalk(plan, arrays)
        try:
            walk.run()
        except Carried:
            return Census(count_by_running(plan, arrays))
    return Census(_tally(walk.counts), tuple(fold for fold in walk.folds.values() if fold.tiles and fold.chunks))


def _flops(node: Node) -> int:
    if not isinstance(node.op, ops.Contract):
        return 0
    products = math.prod(map(upper, label_sizes(node).values()))
    return 2 * products * (node.op.packing.neighbours if isinstance(node.op, ops.Dot) else 1)


class _FlopWalk(_Walk):
    def __init__(self, plan: Program, arrays: Sequence[Any]) -> None:
        super().__init__(plan, arrays, lambda node: isinstance(node.op, ops.Contract))
        self.flops = 0

    def follows(self, step: Step) -> bool:
        """A test for NaN and infinity reads a whole block, and nearly always picks the plain contraction."""
        node = step.node
        if not isinstance(node.op, ops.If) or _is_marked(node):
            return True
        return not any(type.dtype.is_float and type.shape for value in postorder(node.args) for type in value.types)

    def step(self, step: Step, points: Points) -> None:
        if not step.blocks:
            self.flops += _flops(step.node) * int(points.weight.sum())
        elif self.follows(step):
            super().step(step, points)
        elif isinstance(step.node.op, ops.If) and step.node.op.likely:
            self.block(step.blocks[0], points)
        else:
            cheaper = min(filter(self.leads, step.blocks), key=lambda block: sum(_flops(x.node) for x in block.walk()))
            self.block(cheaper, points)


def count_flops(plan: Program, arrays: Sequence[Any]) -> int | None:
    """Twice the multiplications in the contractions that run, padding included. None if only a run could tell."""
    try:
        with deep_recursion():
            walk = _FlopWalk(plan, arrays)
            walk.run()
    except Carried:
        return None
    return walk.flops
