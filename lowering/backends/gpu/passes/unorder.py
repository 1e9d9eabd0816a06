"""A loop that only adds into memory is a parallel loop.

    for e in range(8):                       parallel e:
      y[rows[e]] += f(e)            ->         y[rows[e]] += f(e)

Only the order of the additions changes. A value that the loop carries unchanged, as the backward pass of a sum carries
its cotangent, is no obstacle. Such a pass is also turned round, so that it walks up through memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import INDEX, Type
from lowering.ops.access import access, adds
from lowering.rewriting.cuts import stores_of
from lowering.rewriting.nests import statements
from lowering.simplify.linear import linear


def _only_adds(loop: Node) -> bool:
    (body,) = loop.regions
    carries_nothing = body.results == body.params[1:]
    return carries_nothing and bool(body.effects) and all(adds(x) or x.regions for x, _ in statements(body))


def _runs_backwards(body: Region) -> bool:
    indices = (index for store in stores_of(body.effects) for index in access(store)[1])
    return any(linear(x).terms.get(body.params[0], 0) < 0 for x in postorder(indices) if x.types == (Type(INDEX),))


class _Unorderer(Rewriter):
    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Loop) or node.op.parallel or not _only_adds(node):
            return super().control(node)
        (body,), (begin, end, *carried) = node.regions, self.all(node.args)
        effects = Region(body.params, body.effects, ())

        def step(counter: Node) -> None:
            self.inline(effects, [begin + end - 1 - counter if _runs_backwards(body) else counter, *carried])

        build.parallel(begin, end, step)
        return carried


def unorder(program: Program) -> Program:
    return _Unorderer().program(program)
