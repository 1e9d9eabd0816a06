"""Keep a sum equal to itself, where the program compares it with itself and the passes would compute it twice.

    d = sum(gaps * gaps, axis=2)                d = gaps[:, :, 0] ** 2 + gaps[:, :, 1] ** 2 + ...
    nearest = d == min(d, axis=1)       ->      nearest = d == min(d, axis=1)

Arg-reductions and the derivatives of minima and maxima are such comparisons. Each sum that needs care gets a `compared`
mark, and the passes that cut values are tried. Mostly one copy of the mark serves both sides, and nothing more is
done. If not, the sum is stored by an earlier statement. One that is too large to store has its terms added one after
another, which gives the same bits however it is cut.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

from lowering import build, ops
from lowering.analysis.lengths import longest
from lowering.analysis.ties import compared_sums, is_sum, parted
from lowering.analysis.work import elements
from lowering.errors import Unsupported
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import LONGEST_CHAIN
from lowering.ops import control
from lowering.ops.functions import neutral
from lowering.ops.reductions import reduced_axes
from lowering.passes.canonical.bounds import with_marks
from lowering.rewriting.cascade import Cascade
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.slicing import term_at

_MOST_STORED = 1 << 22
"""The limit on memory that the docs state."""
_TERMS_A_STEP = 8
_MOST_ROUNDS = 8
"""Settling one sum changes the cuts, which may part another."""


def in_order(reduction: Node, each: int, position: Sequence[Node] = ()) -> Node:
    """Combines its terms, `each` in a step, in an order that depends on its lengths alone.

    `position` picks those at one place along its first axes.
    """
    combine, axes = reduction.op_as(ops.Reduction).function, reduced_axes(reduction)[len(position) :]
    if not axes:
        return build.broadcast(term_at(reduction, position), reduction.shape)
    length, unit = axes[0].length, build.full(reduction.type, neutral(combine, reduction.dtype))
    width = each if isinstance(length, int) else 1
    steps, left = divmod(length, width) if isinstance(length, int) else (length, 0)

    def terms(first: Node, count: int) -> list[Node]:
        return [in_order(reduction, each, [*position, first + k]) for k in range(count)]

    def step(number: Node, running: Node, *state: Node) -> list[Node]:
        return cascade.advanced([functools.reduce(combine, terms(number * width, width), running), *state])

    cascade = Cascade(longest(steps), [unit], lambda a, b: [combine(a[0], b[0])], LONGEST_CHAIN)
    (total,) = cascade.total(build.loop(0, steps, [unit, *cascade.initial], step))
    return functools.reduce(combine, terms(build.index(steps) * width, left), total)


class _Settler(Materialiser):
    def __init__(self, sums: Collection[Node]) -> None:
        super().__init__()
        self.sums = sums

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if node not in self.sums:
            return new
        if self.can_materialise(new) and elements(new.shape) * self.items <= _MOST_STORED:
            self.notes.append(f"the sum at {node.source} is compared with itself, so it is computed once and stored")
            return self.materialise([new])[0]
        self.notes.append(f"the sum at {node.source} is compared with itself, so its terms are added in a fixed order")
        return _Orderer()(new)


class _Orderer(Rewriter):
    """Fixes the order of every sum that a value depends on."""

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Cumulate) and is_sum(node):
            return node.op.one_by_one(self(node.args[0]))
        if not isinstance(node.op, ops.Reduction) or not is_sum(node):
            return super().visit(node)
        args = self.all(node.args)
        with build.setting(simplifying=False):
            plain = self.remake(node, args)
        return in_order(plain, _TERMS_A_STEP)

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Chunked):
            return super().control(node)
        first, one = self.all(control.initial(node)), build.index(1)

        def step(position: Node, *carried: Node) -> list[Node]:
            if isinstance(node.op, ops.Sweep):
                return self.inline(node.regions[0], [position, one, *carried])
            return self.inline(node.regions[1], [*carried, *self.inline(node.regions[0], [position, one])])

        return build.loop(0, self(node.args[0]), first, step)


def keep_ties(program: Program, cut: Callable[[Program], Program]) -> Program:
    """`cut` runs the passes that may compute a value twice. `drop_marks` must follow them."""
    for _ in range(_MOST_ROUNDS):
        sums = compared_sums(program)
        if not sums:
            return program
        numbers = {node: number for number, node in enumerate(sums)}
        marked = with_marks(program, numbers, lambda total, number: build.emit(ops.Compared(number), total))
        broken = parted(cut(marked))
        if not broken:
            return marked
        program = _Settler({sums[number] for number in broken}).program(program)
    raise Unsupported("this sum is compared with itself, and no plan keeps its copies equal", sums[min(broken)].source)


def drop_marks(program: Program) -> Program:
    unmarker = ByRule(lambda new, node: new(node.args[0]) if isinstance(node.op, ops.Compared) else None)
    return unmarker.program(program) if nodes_with(program, ops.Compared) else program
