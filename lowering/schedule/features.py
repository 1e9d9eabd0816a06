"""What a stage does, in the terms that the cost model counts: its loops, its arithmetic and its accesses.

Lengths stay symbols, so one inventory serves every choice of steps.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lowering import build, ops
from lowering.analysis.placement import Block, holds_stages, place
from lowering.analysis.work import estimate
from lowering.errors import Source
from lowering.ir.nodes import Node, Region, buffer_of
from lowering.ir.shapes import joint_shape, varying
from lowering.ir.types import INDEX, Dim, Shape, Type
from lowering.ops import control
from lowering.ops.access import access, access_shape
from lowering.rewriting.conflicts import conflicts
from lowering.rewriting.nests import Level
from lowering.simplify.linear import affine

_TYPICAL_TURNS = 8
"""Of a `while`."""
_RARELY = 1e-3


@dataclass(frozen=True, eq=False)
class Turns:
    """A loop. `size` is the length of its chunk, if it goes in chunks, and `step` the most that that is."""

    length: Dim
    params: frozenset[Node] = frozenset()
    size: Node | None = None
    step: int = 0


Nest: TypeAlias = tuple[Turns, ...]


@dataclass(frozen=True)
class Site:
    """Where something runs: inside which loops, and in what share of their turns."""

    nest: Nest
    chance: float = 1


@dataclass(frozen=True)
class Traffic:
    """A load or a store."""

    site: Site
    node: Node
    shape: Shape
    """Of the distinct elements that it touches at once."""
    run: tuple[tuple[Dim, int], ...]
    """Of the buffer's dimensions, last first, while it walks them in order: how much it takes, and their length."""
    moves_with: frozenset[Turns]
    continues_in: Turns | None
    """The loop whose next turn goes on where this run ends."""

    @property
    def is_scattered(self) -> bool:
        return not all(map(affine, access(self.node)[1]))


def _turns(op: ops.Op, length: Node, params: Sequence[Node]) -> Turns:
    if isinstance(op, ops.Chunked):
        return Turns(build.dim(length), frozenset(params[:2]), params[1], op.step)
    return Turns(build.dim(length), frozenset(params[:1]))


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


def _traffic(node: Node, site: Site) -> Traffic:
    indices = access(node)[1]
    free = frozenset[Node]().union(*(index.free for index in indices))
    shape, run, last = joint_shape(index.shape for index in indices), [], None
    for index, length in list(_dimensions(node))[::-1]:
        pattern, axes = affine(index), varying(index.shape)
        is_walked = pattern is not None and len(axes) == 1 and abs(pattern.steps[axes[0]]) <= 2
        if axes and not is_walked:
            break
        run.append((index.shape[axes[0]] if axes else 1, length))
        if run[-1][0] != length:
            last = next((turns for turns in site.nest[::-1] if not turns.params.isdisjoint(index.free)), None)
            if not isinstance(run[-1][0], Node):
                break
    moving = frozenset(turns for turns in site.nest if not turns.params.isdisjoint(free))
    return Traffic(site, node, shape, tuple(run), moving, last)


class Inventory:
    """Of the `effects` inside some parallel loops, which would be one launch."""

    def __init__(self, levels: Sequence[Level], effects: Sequence[Node], repeats: int = 1) -> None:
        self.effects, self.repeats = effects, repeats
        self.outer = tuple(_turns(level.op, level.length, level.params) for level in levels)
        self.shared = {
            turns: set() if level.op.grid else conflicts(level, levels, effects)
            for turns, level in zip(self.outer, levels)
            if level.is_static and not level.is_serial
        }
        """The loops that could go on the grid, each with the buffers that its iterations would both add to."""
        self.is_placed = any(level.op.grid for level in levels)
        self.arithmetic: defaultdict[tuple[Site, Shape, Source | None], float] = defaultdict(float)
        """Vector instructions for each element."""
        self.sums: list[tuple[Site, Node]] = []
        self.held: list[tuple[Site, Type]] = []
        self.traffic: list[Traffic] = []
        self.loops: list[Site] = []
        self.folds: list[Turns] = []
        """Those that could be split among idle workers."""
        self._enter(place(Region((), tuple(effects), ())), Site(self.outer))

    def _enter(self, block: Block, site: Site) -> None:
        for step in block.steps:
            node = step.node
            if step.blocks:
                self._control(node, step.blocks, site)
            elif isinstance(node.op, ops.Memory):
                self.traffic.append(_traffic(node, site))
            elif isinstance(node.op, ops.Combining):
                self.sums.append((site, node))
                self.held.append((site, node.type))
            elif isinstance(node.op, ops.Indexing):
                is_regular = all(map(affine, access(node)[1]))
                self.arithmetic[site, access_shape(node), node.source] += 2 if is_regular else 32
            elif node.op.cost and node.dtype is not INDEX:
                self.arithmetic[site, node.shape, node.source] += node.op.cost

    def _control(self, node: Node, blocks: Sequence[Block], site: Site) -> None:
        if isinstance(node.op, ops.If):
            for block, chance in zip(blocks, (1, _RARELY) if node.op.likely else (0.5, 0.5)):
                self._enter(block, Site(site.nest, site.chance * chance))
            return
        is_counted = isinstance(node.op, ops.Counted)
        turns = _turns(node.op, control.length(node), node.regions[0].params) if is_counted else Turns(_TYPICAL_TURNS)
        if isinstance(node.op, ops.Fold) and site.nest == self.outer and not self.is_placed:
            self.folds.append(turns)
        inner = Site((*site.nest, turns), site.chance)
        self.loops.append(inner)
        self.held += [(inner, type) for type in node.types if type.shape]
        for block in blocks:
            self._enter(block, inner)

    @property
    def entries(self) -> int:
        return 1 + len(self.arithmetic) + len(self.sums) + len(self.traffic)

    @property
    def source(self) -> Source | None:
        return next((effect.source for effect in self.effects if effect.source), None)


def inventories(effects: Sequence[Node], levels: Sequence[Level] = (), repeats: int = 1) -> Iterator[Inventory]:
    """One for each stage that these statements are, or will be."""
    for is_parallel, run in itertools.groupby(effects, control.is_parallel):
        if is_parallel:
            for loop in run:
                yield from inventories(loop.regions[0].effects, [*levels, Level.of(loop)], repeats)
            continue
        own = list(run)
        for loop in filter(holds_stages, own):
            yield from inventories(loop.regions[0].effects, (), repeats * max(estimate(control.length(loop)), 1))
        if rest := [effect for effect in own if not holds_stages(effect)]:
            yield Inventory(levels, rest, repeats)
