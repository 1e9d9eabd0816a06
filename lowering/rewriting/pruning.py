"""Rebuilding a region through the simplifier, without asides and without carried values that nothing reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lowering import build, ops
from lowering.analysis.liveness import Liveness
from lowering.ir.nodes import Node, Program, Region
from lowering.ir.rewrite import Rewriter
from lowering.ops import control


class Pruner(Rewriter):
    def __init__(self, region: Region, keeps_asides: bool = False) -> None:
        super().__init__()
        self.keeps_asides = keeps_asides
        self.live = Liveness(region.roots).fields

    def visit(self, node: Node) -> Node:
        return node if isinstance(node.op, ops.Aside) and not self.keeps_asides else super().visit(node)

    def control(self, node: Node) -> Any:
        kept = sorted(self.live.get(node, range(len(node.types))))
        dead = {param for k, params in enumerate(control.carried(node)) if k not in kept for param in params}

        def narrowed(region: Region) -> Callable[..., Sequence[Node]]:
            results = [region.results[k] for k in kept] if region in control.yielding(node) else region.results
            params = tuple(param for param in region.params if param not in dead)
            return self.body(Region(params, region.effects, tuple(results)))

        op = node.op_as(ops.Control).keeping(kept)
        args = [*control.head(node), *(value for k, value in enumerate(control.initial(node)) if k in kept)]
        return dict(zip(kept, build.control(op, self.all(args), list(map(narrowed, node.regions)))))


def prune(program: Program) -> Program:
    return Pruner(program.body).program(program)


def without_dead_values(program: Program) -> Program:
    """For a program that has just been simplified. The slicer leaves whole values carried beside the cut ones."""
    pruner = Pruner(program.body)
    return pruner.program(program) if any(len(own) < len(x.types) for x, own in pruner.live.items()) else program
