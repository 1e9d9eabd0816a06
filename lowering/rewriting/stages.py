"""Rewriting a plan stage by stage, where one stage may become several."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.placement import Stage, stages
from lowering.analysis.work import estimate
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer, DType, Shape
from lowering.ops import control
from lowering.rewriting.materialise import Home, Materialiser, Place, stored_dtype
from lowering.rewriting.nests import Level, reopen

Known = Mapping[Node, Node]


def extents(counters: Sequence[Node]) -> tuple[int, ...]:
    """Of loops that start at 0 or later."""
    return tuple(upper(counter) + 1 for counter in counters)


def _grid(counters: Sequence[Node], is_cold: bool = False) -> list[Level]:
    """With no counters, it has one item."""
    counters = counters or [control.counter(build.index(0), build.index(1))]
    op = ops.Loop(parallel=True, grid=True, cold=is_cold)
    return [Level(op, (build.index(0), build.index(end)), (own,)) for own, end in zip(counters, extents(counters))]


def by_turns(counter: Node) -> Node:
    """Which of a temporary's two copies a step of a loop of stages uses.

    Loads of a finished temporary are pure. This index is what keeps them inside the step that stored the values.
    """
    return counter % 2


@dataclass(frozen=True)
class Table:
    """A temporary that one stage fills, and later ones read."""

    buffer: Buffer
    done: Buffer
    turn: tuple[Node, ...]

    def store(self, indices: Sequence[Node], value: Node) -> None:
        build.store(self.buffer, [*self.turn, *indices], value)

    def load(self, indices: Sequence[Node], valid: Node | None = None) -> Node:
        return build.load(self.done, [*self.turn, *indices], valid)


class StageRewriter(Materialiser):
    """A pass overrides `rewrite`, which emits the stages that take the place of one."""

    def __init__(self, plan: Program, side: int = 0) -> None:
        """`side` is that from which a product is large."""
        super().__init__()
        self.plan, self.side = plan, side
        self.names = {buffer.name for buffer in (*plan.inputs, *plan.outputs, *plan.temporaries)}
        self.filled = list(plan.filled)
        self.step: tuple[Node, ...] = ()
        """The counter of the loop of stages that is open, if one is."""

    def rewrite(self, stage: Stage) -> None:
        raise NotImplementedError

    def keep(self, stage: Stage) -> None:
        build.state.regions[-1].append(stage.loops[0])

    def launch(self, counters: Sequence[Node], body: Callable[[Known], object], is_cold: bool = False) -> None:
        """A stage whose grid has the ranges of these counters. The body is told which coordinate stands for each."""
        reopen(_grid(counters, is_cold), lambda mapped, _: body({own: mapped(own) for own in counters}))

    def block_indices(self, shape: Shape, counters: Sequence[Node]) -> tuple[Node, ...]:
        """A block's dimensions of 1 take no part, so blocks that differ only in those can share a temporary."""
        return (*map(by_turns, self.step), *counters, *(build.coordinate(shape, axis) for axis in varying(shape)))

    def block_home(self, value: Node, counters: Sequence[Node], name: str = "") -> Home:
        lengths = (estimate(length) for length in value.shape if length != 1)
        buffer = self.table(name or value.name, stored_dtype(value), (*extents(counters), *lengths)).buffer
        return Home(buffer, Place(buffer.shape, self.block_indices(value.shape, counters), ()), value.type)

    def hoist(self, values: Iterable[Node], counters: Sequence[Node], name: str = "") -> dict[Node, Home]:
        """Emit one stage that stores the values, for each value of the counters."""
        homes = {value: self.block_home(value, counters, name) for value in dict.fromkeys(values)}
        if homes:
            self.fill(homes, _grid(counters))
        return homes

    def table(self, name: str, dtype: DType, shape: Sequence[int], is_filled: bool = True) -> Table:
        buffer = self.temporary(name, dtype, (*(2 for _ in self.step), *shape))
        if is_filled and not self.step:
            self.filled.append(buffer)
        return Table(buffer, buffer.finished(), tuple(map(by_turns, self.step)))

    def run(self) -> Program:
        def rewrite_all(group: Iterable[Stage], *_: Node) -> None:
            for stage in group:
                self.rewrite(stage)

        def body() -> None:
            for repeat, group in itertools.groupby(stages(self.plan), lambda stage: stage.repeat):
                self.step = () if repeat is None else repeat.regions[0].params
                if repeat is None:
                    rewrite_all(group)
                else:
                    step = build.region(self.step, functools.partial(rewrite_all, group))
                    build.assemble(repeat.op_as(ops.Loop), repeat.args, [step])

        region = build.region((), body)
        notes = tuple(dict.fromkeys((*self.plan.notes, *self.notes)))
        return dataclasses.replace(self.plan, body=region, notes=notes, filled=tuple(self.filled))
