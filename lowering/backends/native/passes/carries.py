"""Keep in buffers the large values that the steps of a stencil carry, so that all workers can share a step.

    u = for i in range(n), carrying u = x:            t[:] = x
      yield f(u[left], u[right])               ->     for i in range(n):  t[:] = f(t[left], t[right])
                                                      u = t[:]

A value whose lines change independently is better cut into tiles, each of which takes all its steps in the cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.shapes import varying
from lowering.ops import control
from lowering.ops.access import access
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.slicing import Slicer
from lowering.thresholds import WORTH_A_WORKER


def _is_stencil(loop: Node) -> bool:
    (body,) = loop.regions
    carried = set(body.params[1:])
    if not carried or not all(x.rank and all(isinstance(length, int) for length in x.shape) for x in carried):
        return False
    changing = postorder(body.results, within=lambda node: not carried.isdisjoint(node.free))
    if any(node.op.is_heavy or node.regions for node in changing):
        return False

    def is_shifted(x: Node, axis: int) -> bool:
        """Whether a cut along it ends at the indices of a `take` from a carried value."""
        reached = Slicer(build.span(0, 1), [(x, axis)]).reached
        takes = ((own, k) for own, k in reached if isinstance(own.op, ops.Take) and carried & own.args[0].free)
        return any(k in varying(index.shape) for own, k in takes for index in access(own)[1])

    joined = (tuple(x.shape[axis] for axis in varying(x.shape) if is_shifted(x, axis)) for x in body.results)
    return any(2 * elements(shape) >= WORTH_A_WORKER for shape in joined)


class _Keeper(Materialiser):
    def __init__(self, loops: set[Node]) -> None:
        super().__init__()
        self.loops = loops

    def control(self, node: Node) -> Sequence[Node]:
        if node not in self.loops or len(build.state.regions) != self.root:
            return super().control(node)
        head, initial = self.all(control.head(node)), self.all(control.initial(node))
        homes = [self.home(x, (), name=param.name) for x, param in zip(initial, node.regions[0].params[1:])]

        def store(values: Sequence[Node]) -> None:
            for home, value in zip(homes, values):
                home.store(value)

        def load() -> list[Node]:
            return [home.load(source=home.buffer) for home in homes]

        store(initial)
        build.control(ops.Loop(), head, [lambda counter: store(self.inline(node.regions[0], [counter, *load()]))])
        return load()


def store_carries(program: Program) -> Program:
    loops = set(filter(_is_stencil, nodes_with(program, ops.Loop)))
    return _Keeper(loops).program(program) if loops else program
