"""Which sums a program compares with themselves, as `d == d.min()` does.

The order of a sum's terms is the compiler's, so one that is computed twice may differ in its last bits. That is
harmless, unless the two copies meet in a comparison whose sides should be exactly equal. A difference under a root, a
logarithm or a fraction bar is such a comparison too: `sqrt(d - d.min())` is NaN if the least is a bit below itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from lowering import ops
from lowering.ir.nodes import Node, Program, buffer_of, constant, postorder
from lowering.ir.types import BOOL, INDEX, Buffer
from lowering.ops import control
from lowering.ops.reductions import reduces_by

Found = tuple[Node, Node]
"""A top-level statement, and a node that it computes."""


def is_sum(node: Node) -> bool:
    """Whether a node rounds in an order that is not fixed: a float sum or product, or a fold's field that is one."""
    if not node.types or node.regions or not node.dtype.is_float:
        return False
    if isinstance(node.op, ops.Result):
        return isinstance(node.args[0].op, ops.Chunked) and _accumulates(node.args[0], node.op.index)
    return isinstance(node.op, ops.Combining) and node.op.function in (ops.ADD, ops.MUL)


def _accumulates(loop: Node, field: int) -> bool:
    carried = control.carriers([loop])
    steps = postorder([loop.regions[-1].results[field]], within=lambda node: not node.free.isdisjoint(carried))
    return any(
        (isinstance(node.op, ops.Contract) or node.op in (ops.ADD, ops.SUB, ops.MUL, ops.FMA)) and node.dtype.is_float
        for node in steps
    )


def _may_pick(node: Node) -> bool:
    """Whether it is a sum whose terms a mask may hide, all but one. It then has the bits of that term."""
    if isinstance(node.op, ops.Contract):
        return any(set(own) <= set(other) for own, other in itertools.permutations(node.op.labels[:2]))
    terms = node.args[0] if reduces_by(node, ops.ADD) else None
    return terms is not None and terms.op in (ops.SELECT, ops.MUL) and len(set(terms.args)) > 1


def _rounds_anew(node: Node) -> bool:
    return is_sum(node) and not _may_pick(node)


def _may_hold_a_float(node: Node) -> bool:
    """An integer can hold a float's bits, which order as the float does."""
    return node.dtype not in (BOOL, INDEX)


def _hides_a_zero(node: Node) -> bool:
    """Whether it makes a number far from 0 of one that is near."""
    return node.op in (ops.EXP, ops.EXP2, ops.SIGMOID, ops.COS)


def _delicate_differences(nodes: Sequence[Node]) -> list[Node]:
    """Those from which elementwise steps lead to the edge of a function's domain.

    In `sqrt(1 - exp(a - b))` the inner one counts too, and so does the quotient in `sqrt(1 - a / b)`.
    """

    def is_step(node: Node) -> bool:
        return isinstance(node.op, ops.Elementwise | ops.Movement) and node.dtype.is_float

    def keeps_bits(node: Node) -> bool:
        """As a step does, and whatever picks one of its elements."""
        return not node.regions and bool(node.types) and node.dtype.is_float and not _rounds_anew(node)

    partial = (node for node in nodes if isinstance(node.op, ops.Function) and node.op.is_partial)
    edges = [node.args[node.op is ops.DIV] for node in partial]
    near = postorder(edges, within=lambda node: is_step(node) and not _hides_a_zero(node))
    behind = postorder([node for node in near if node.op in (ops.SUB, ops.NEG)], within=keeps_bits)
    return [node for node in behind if node.op in (ops.SUB, ops.DIV)]


class _Provenance:
    """Follows floats back through control flow and memory, as far as the nodes that `stops` names."""

    def __init__(self, program: Program, stops: Callable[[Node], bool]) -> None:
        self.stops = stops
        self.comparisons: list[Found] = []
        self.differences: list[Found] = []
        self.stored: dict[Buffer, list[Found]] = {}
        self.carriers = control.carriers(program.body.reached)
        for statement in program.body.effects:
            nodes = list(postorder([statement]))
            self.differences += [(statement, node) for node in _delicate_differences(nodes)]
            for node in nodes:
                if node.op in (ops.LT, ops.LE, ops.EQ) and _may_hold_a_float(node.args[0]):
                    self.comparisons.append((statement, node))
                elif isinstance(node.op, ops.Store):
                    self.stored.setdefault(buffer_of(node), []).append((statement, node.args[0]))

    def operands(self, found: Found) -> Iterable[Found]:
        statement, node = found
        if self.stops(node):
            return ()
        if isinstance(node.op, ops.Load):
            return self.stored.get(buffer_of(node).home, ())
        field = control.field_of(node, self.carriers)
        values = control.sources(*field) if field else node.args
        return [(statement, value) for value in values if _may_hold_a_float(value)]

    def reached(self, start: Found, ends: Callable[[Node], bool] = lambda node: False) -> set[Found]:
        return set(postorder([start], lambda found: () if ends(found[1]) else self.operands(found)))

    def sides(self) -> Iterator[tuple[set[Found], set[Found]]]:
        """Of each comparison, what its two sides come from. `a - b == 0` compares a with b."""
        for statement, comparison in self.comparisons:
            sides = [side for side in comparison.args if constant(side) is None]
            if len(sides) == 1 and sides[0].op is ops.SUB:
                sides = list(sides[0].args)
            if len(sides) == 2:
                yield self.reached((statement, sides[0])), self.reached((statement, sides[1]))
        for statement, difference in self.differences:
            left, right = (self.reached((statement, side), _hides_a_zero) for side in difference.args)
            yield left, right


def compared_sums(program: Program) -> list[Node]:
    """The sums that reach both sides of a comparison, unless each element only meets itself."""
    found: set[Node] = set()
    for left, right in _Provenance(program, _rounds_anew).sides():
        shared = {node for _, node in left if is_sum(node)} & {node for _, node in right}
        between = {node for _, node in left ^ right if not is_sum(node)}
        if any(not isinstance(node.op, ops.Elementwise | ops.Const | ops.Span) for node in between):
            found |= shared
    return [node for node in program.body.reached if node in found] if found else []


def parted(program: Program) -> set[int]:
    """The numbers of the `compared` marks of which two copies meet in a comparison."""

    def stops(node: Node) -> bool:
        """A sum that picks may be a loop by now."""
        return isinstance(node.op, ops.Compared) or (_rounds_anew(node) and not isinstance(node.op, ops.Result))

    found = set()
    for left, right in _Provenance(program, stops).sides():
        copies = [[own for own in side if isinstance(own[1].op, ops.Compared)] for side in (left, right)]
        for a in copies[0]:
            found |= {a[1].op_as(ops.Compared).number for b in copies[1] if a != b and a[1].op == b[1].op}
    return found
