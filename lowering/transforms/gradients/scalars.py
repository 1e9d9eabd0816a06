"""The gradients of several scalars that meet the same pairs, as a kernel's scales do, in one pass over those.

    d_a += sum(f(pairs))                rows_a[:] = sum(f(pairs), axis=1)
    d_b += sum(g(pairs))        ->      rows_b[:] = sum(g(pairs), axis=1)
                                        d_a += sum(rows_a),  d_b += sum(rows_b)

A scalar has no axis along which the stores could be cut together, so each would compute the pairs for itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, Program, buffer_of, postorder
from lowering.ops.access import adds
from lowering.ops.reductions import reduces_by
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import largest
from lowering.thresholds import WORTH_A_WORKER


def _is_total(node: Node) -> bool:
    is_fixed = reduces_by(node, ops.ADD) and not node.free and all(isinstance(d, int) for d in node.args[0].shape)
    return is_fixed and elements(node.shape) == 1 and elements(node.args[0].shape) > 1


def _pairs(total: Node) -> set[Node]:
    """The values in it that are much larger than any array that it reads."""
    values = [x for x in postorder([total], lambda own: () if own.regions else own.args) if x.types and not x.regions]
    read = max((elements(x.shape) for x in values if isinstance(x.op, ops.Load)), default=0)
    return {x for x in values if isinstance(x.op, ops.Function) and elements(x.shape) > max(read, WORTH_A_WORKER)}


class _ByRows(Materialiser):
    def __init__(self, totals: Sequence[Node]) -> None:
        super().__init__()
        self.totals = totals

    def visit(self, node: Node) -> Node:
        if node not in self.totals:
            return super().visit(node)
        rows = []
        for terms in (total.args[0] for total in self.totals):
            longest = max(range(terms.rank), key=lambda axis: elements(terms.shape[axis : axis + 1]))
            rows.append(build.reduce(terms, ops.ADD, [axis for axis in range(terms.rank) if axis != longest]))
        for total, stored in zip(self.totals, self.materialise(rows)):
            self.memo[total] = build.broadcast(build.reduce(stored, ops.ADD, [0]), total.shape)
        return self.memo[node]


def scalars_by_rows(program: Program) -> Program:
    """For a program that reads only its inputs."""
    stores = [own for own in program.body.effects if isinstance(own.op, ops.Store) and adds(own)]
    sums = [largest(own.args[:1], _is_total) for own in stores if buffer_of(own).size == 1 and not program.temporaries]
    pairs = {total: _pairs(total) for own in sums for total in own}
    uses = Counter(x for own in sums for x in set[Node]().union(*map(pairs.__getitem__, own)))
    totals = [total for total in pairs if any(uses[x] > 1 for x in pairs[total])]
    return _ByRows(totals).program(program) if totals else program
