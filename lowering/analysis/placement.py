"""Gives every node a place and an order.

What a loop does not change is computed before it. What only one branch needs is computed in that branch, and a
loop of no step or one is a branch. Nothing leaves a grid loop, whose iterations run on different cores.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lowering import ops
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program, Region, cached, children, inputs, postorder
from lowering.ops import control


@dataclass(frozen=True, eq=False)
class Step:
    node: Node
    blocks: tuple[Block, ...] = ()
    """One for each of the node's regions."""


@dataclass(frozen=True, eq=False)
class Block:
    """A region's nodes in order. A pure node may stand in several blocks, but never twice on one path."""

    region: Region
    steps: tuple[Step, ...]

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()


@cached
def may_not_end(node: Node) -> bool:
    """A `while` must not be moved out from behind the condition that makes it stop."""
    return isinstance(node.op, ops.While) or any([may_not_end(part) for part in children(node)])


@cached
def _needed_before(node: Node) -> tuple[Node, ...]:
    """What is worth computing before the node, whichever way its control flow goes."""
    least, most = bounds(control.length(node)) if isinstance(node.op, ops.Loop) else (1, 1)
    is_a_branch = least <= 0 and most == 1
    if not node.regions or control.is_grid(node) or is_a_branch:
        return node.operands
    if isinstance(node.op, ops.If):
        taken, otherwise = (certain(region) for region in node.regions)
        return node.operands + tuple(value for value in taken if value in otherwise)
    return tuple(value for value in inputs(node) if value in node.operands or not may_not_end(value))


@cached
def certain(region: Region) -> Mapping[Node, None]:
    """The nodes that a region computes whichever way its branches go."""
    return dict.fromkeys(postorder(region.roots, _needed_before))


def place(region: Region, outer: frozenset[Node] = frozenset()) -> Block:
    """Order a region, given the nodes that are already computed around it."""
    done = {*outer, *region.params}
    needed = certain(region)
    steps: list[Step] = []

    def needs(node: Node) -> tuple[Node, ...]:
        if not node.regions:
            return node.operands
        inside = postorder(inputs(node), inputs, lambda value: value not in done)
        return node.operands + tuple(value for value in inside if value in needed)

    for node in postorder(region.roots, needs, lambda node: node not in done):
        known = frozenset(done) if node.regions else frozenset()
        steps.append(Step(node, tuple([place(part, known) for part in node.regions])))
        done.add(node)
    return Block(region, tuple(steps))


def is_rare(node: Node) -> bool:
    """Whether it is a branch that is marked as nearly always doing nothing."""
    return isinstance(node.op, ops.If) and node.op.likely and not node.regions[0].roots


@dataclass(frozen=True)
class Stage:
    """One launch: a nest of grid loops, from 0 to fixed lengths, around a body."""

    loops: tuple[Node, ...]
    repeat: Node | None = None
    """The ordered loop that launches it, and its neighbours, once in each step."""

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(loop.args[1].op_as(ops.Const).value for loop in self.loops)

    @property
    def coordinates(self) -> tuple[Node, ...]:
        return tuple(loop.regions[0].params[0] for loop in self.loops)

    @property
    def body(self) -> Region:
        return self.loops[-1].regions[0]

    @property
    def is_cold(self) -> bool:
        return self.loops[0].op_as(ops.Loop).cold


def stages(plan: Program) -> list[Stage]:
    """A plan's stages, in order. Each sees what the earlier ones stored, and no value of theirs."""
    found: list[Stage] = []
    for statement in plan.body.effects:
        repeat = statement if holds_stages(statement) else None
        outermost = statement.regions[0].effects if repeat is not None else [statement]
        found += [Stage(nest_of(loop), repeat) for loop in outermost]
    return found


def nest_of(loop: Node) -> tuple[Node, ...]:
    """A loop on the grid, and those inside it."""
    inner = loop.regions[0].effects
    return (loop, *(nest_of(inner[0]) if len(inner) == 1 and control.is_grid(inner[0]) else ()))


def holds_stages(node: Node) -> bool:
    """Whether it is an ordered loop whose every step launches some stages."""
    is_ordered = isinstance(node.op, ops.Loop) and not node.op.parallel
    return is_ordered and any(map(control.is_grid, node.regions[0].effects))
