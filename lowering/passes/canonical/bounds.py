"""Mark each runtime length with the most that it can be in a valid call, while the accesses that show it are plain.

    x[0:n]      ->      x[0 : bounded(n, capacity=1000)]

Later passes mask accesses, and a masked one says nothing of its length. The mark keeps its operand's value, so an
access past the end still reads NaN. Only `pad`, which must give every value room, takes it at its word.

A bound that holds in every call needs no mark. It becomes a minimum, so that intervals see it.

    min(start + 64, n) - start      ->      min(min(start + 64, n) - start, 64)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from lowering import build, ops
from lowering.analysis.lengths import capacities, proved_bound
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import ByRule, Rewriter


def with_marks(program: Program, numbers: Mapping[Node, int], mark: Callable[[Node, int], Node]) -> Program:
    """Each value that has a number is used through its `mark`."""

    def rule(new: Rewriter, node: Node) -> Node | None:
        return mark(Rewriter.visit(new, node), numbers[node]) if node in numbers else None

    return ByRule(rule).program(program) if numbers else program


def mark_bounds(program: Program) -> Program:
    lengths = {length for node in program.body.reached for length in node.lengths}
    proved = {length: most for length in lengths if (most := max(proved_bound(length), 0)) < upper(length)}
    program = with_marks(program, proved, build.minimum)
    unmarked = {
        length: most for length, most in capacities(program.body).items() if not isinstance(length.op, ops.Bounded)
    }
    return with_marks(program, unmarked, lambda length, most: build.emit(ops.Bounded(max(most, 1)), length))
