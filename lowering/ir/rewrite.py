"""Rebuilding a graph: the base of every pass, and substitution."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lowering.ir import builder
from lowering.ir.leaves import Param, Result
from lowering.ir.nodes import Node, Program, Region, inputs
from lowering.ir.op import Memory, Op, Shaped
from lowering.ir.types import Buffer, Shape


def _as_it_is(node: Node) -> Any:
    return builder.results_as_they_are(node) if node.regions else node


class Rewriter:
    """Maps old nodes to new ones, once each. A pass overrides `visit` for values and `control` for control flow.

    An effect is rebuilt only with the region that lists it. One from around the part being rebuilt stays as it is:
    a copy would be a second access, at another time.
    """

    def __init__(self, known: Mapping[Node, Node] | None = None) -> None:
        self.memo: dict[Node, Any] = dict(known or {})
        self.notes: list[str] = []
        self.entered: set[Node] = set()
        """The effects of the regions that are being rebuilt."""

    def leave_captures(self, region: Region) -> None:
        """For rebuilding one region alone. What it takes from around it keeps its identity, which types may hold."""
        self.memo.update((node, _as_it_is(node)) for node in region.captures)

    def rebuilds(self, effect: Node) -> bool:
        return effect in self.entered

    def __call__(self, node: Node) -> Node:
        return self.lookup(node)

    def lookup(self, node: Node) -> Any:
        """The new value; for control flow, its new results."""
        if node in self.memo:
            return self.memo[node]
        if node.effect and not self.rebuilds(node):
            return _as_it_is(node)
        state = builder.state
        saved = state.source
        if node.source is None or node.source is saved:
            new = self.control(node) if node.regions else self.visit(node)
        else:
            state.source = node.source
            try:
                new = self.control(node) if node.regions else self.visit(node)
            finally:
                state.source = saved
        if (name := node.name) and isinstance(new, Node) and not new.name:
            new.name = name
        self.memo[node] = new
        return new

    def all(self, nodes: Iterable[Node]) -> list[Node]:
        return [self.lookup(node) for node in nodes]

    def shape(self, shape: Shape) -> Shape:
        return tuple([d if isinstance(d, int) else builder.dim(self(d)) for d in shape])

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, Param):
            return node
        if isinstance(node.op, Result):
            return self.lookup(node.args[0])[node.op.index]
        return self.remake(node, self.all(node.args))

    def remake(self, node: Node, args: Sequence[Node], op: Op | None = None) -> Node:
        """The node on new arguments, and perhaps with another op."""
        if op is None and isinstance(node.op, Shaped) and (shape := self.shape(node.op.shape)) != node.op.shape:
            op = node.op.with_shape(shape)
        return builder.restate(node, args, op) if node.effect else builder.emit(op or node.op, *args)

    def control(self, node: Node) -> Sequence[Node]:
        return builder.control(node.op, self.all(node.args), [self.body(region) for region in node.regions])

    def body(self, region: Region) -> Callable[..., list[Node]]:
        return lambda *args: self.inline(region, args)

    def inline(self, region: Region, args: Sequence[Node]) -> list[Node]:
        """Rebuild a region's effects in the open region, and return its results."""
        mark = len(self.memo)
        self.entered.update(region.effects)
        for old, new in zip(region.params, args, strict=True):
            self.memo[old] = new
            if isinstance(new.op, Param) and old.name:
                new.name = old.name
        self.effects(region)
        results = self.all(region.results)
        added, bound = itertools.islice(reversed(self.memo), max(len(self.memo) - mark, 0)), region.bound
        for node in [node for node in added if not node.free.isdisjoint(bound)]:
            del self.memo[node]
        return results

    def effects(self, region: Region) -> None:
        self.entered.update(region.effects)
        for effect in region.effects:
            self.lookup(effect)

    def program(self, program: Program, **changes: Any) -> Program:
        body = builder.region((), self.body(program.body))
        notes = tuple(dict.fromkeys((*program.notes, *self.notes)))
        return dataclasses.replace(program, **{"body": body, "notes": notes, **changes})


class ByRule(Rewriter):
    """For a pass with no state of its own. `rule(rewriter, node)` gives a node's replacement, or None to rebuild it."""

    def __init__(self, rule: Callable[[Rewriter, Node], Node | None]) -> None:
        super().__init__()
        self.rule = rule

    def visit(self, node: Node) -> Node:
        return super().visit(node) if (new := self.rule(self, node)) is None else new


class Substitution(Rewriter):
    """Replaces the known nodes, and leaves whatever does not depend on them as the very same object."""

    def unchanged(self, node: Node) -> bool:
        if node.effect:
            return False
        for value in inputs(node):
            if not (self.unchanged_control(value) if value.regions else self.lookup(value) is value):
                return False
        return True

    def unchanged_control(self, node: Node) -> bool:
        return all(new.args[:1] == (node,) for new in self.lookup(node))

    def visit(self, node: Node) -> Node:
        return node if self.unchanged(node) else super().visit(node)

    def control(self, node: Node) -> Sequence[Node]:
        return _as_it_is(node) if self.unchanged(node) else super().control(node)


def substitute(nodes: Iterable[Node], known: Mapping[Node, Node]) -> list[Node]:
    return Substitution(known).all(nodes)


def inline(region: Region, args: Sequence[Node], known: Mapping[Node, Node] | None = None) -> list[Node]:
    """Call a region on `args`, in the open region."""
    return Substitution(known).inline(region, args)


def replaced(program: Program, replacements: Mapping[Node, Node]) -> Program:
    """Each replacement is written in the program's own values, and is rewritten in turn."""
    replacer = ByRule(lambda new, node: new(replacements[node]) if node in replacements else None)
    return replacer.program(program) if replacements else program


def copied(program: Program) -> Program:
    """The same on new buffers. It shares no name and no source with what was built before, or will be."""

    @functools.cache
    def renewed(buffer: Buffer) -> Buffer:
        return dataclasses.replace(buffer, initial=buffer.initial and renewed(buffer.initial))

    def moved(new: Rewriter, node: Node) -> Node | None:
        op = node.op
        return new.remake(node, new.all(node.args), op.moved_to(renewed(op.buffer))) if isinstance(op, Memory) else None

    inputs, outputs = tuple(map(renewed, program.inputs)), tuple(map(renewed, program.outputs))
    with builder.setting(simplifying=False):
        return ByRule(moved).program(program, inputs=inputs, outputs=outputs)
