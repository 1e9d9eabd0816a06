"""Rewriting a plan stage by stage, where one stage may become several."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.placement import Stage, stages
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program
from lowering.ir.types import Buffer, DType
from lowering.rewriting.nests import with_filled

Known = Mapping[Node, Node]


def extents(counters: Sequence[Node]) -> tuple[int, ...]:
    """Of loops that start at 0 or later."""
    return tuple(upper(counter) + 1 for counter in counters)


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


class StageRewriter:
    """A pass overrides `rewrite`, which emits the stages that take the place of one."""

    def __init__(self, plan: Program) -> None:
        self.plan = plan
        self.names = {buffer.name for buffer in (*plan.inputs, *plan.outputs, *plan.temporaries)}
        self.notes: list[str] = []
        self.filled: list[Buffer] = []
        self.step: tuple[Node, ...] = ()
        """The counter of the loop of stages that is open, if one is."""

    def rewrite(self, stage: Stage) -> None:
        raise NotImplementedError

    def keep(self, stage: Stage) -> None:
        build.state.regions[-1].append(stage.loops[0])

    def launch(self, counters: Sequence[Node], body: Callable[[Known], object]) -> None:
        """A stage whose grid has the ranges of these counters. The body is told which coordinate stands for each."""

        def enter(known: Known) -> None:
            if len(known) >= max(len(counters), 1):
                body(known)
                return
            old = counters[len(known)] if counters else build.param(build.index(0).type, (0, 0))

            def inside(coordinate: Node) -> None:
                coordinate.name = old.name
                enter({**known, old: coordinate})

            build.loop(0, upper(old) + 1, (), inside, ops.Loop(parallel=True, grid=True))

        enter({})

    def table(self, name: str, dtype: DType, shape: Sequence[int], is_filled: bool = True) -> Table:
        choices = (f"{name}_{k}" for k in itertools.count(1))
        unique = next(choice for choice in choices if choice not in self.names)
        self.names.add(unique)
        buffer = Buffer(unique, dtype, (*(2 for _ in self.step), *shape), writable=True)
        if is_filled and not self.step:
            self.filled.append(buffer)
        return Table(buffer, buffer.finished(), tuple(map(by_turns, self.step)))

    def run(self) -> Program:
        def each(group: Sequence[Stage]) -> None:
            for stage in group:
                self.rewrite(stage)

        def body() -> None:
            for repeat, own in itertools.groupby(stages(self.plan), lambda stage: stage.repeat):
                self.step = () if repeat is None else repeat.regions[0].params
                if repeat is None:
                    each(list(own))
                else:
                    build.assemble(
                        repeat.op_as(ops.Loop), repeat.args, [build.region(self.step, lambda _: each(list(own)))]
                    )

        region = build.region((), body)
        notes = tuple(dict.fromkeys((*self.plan.notes, *self.notes)))
        return with_filled(dataclasses.replace(self.plan, body=region, notes=notes), self.filled)
