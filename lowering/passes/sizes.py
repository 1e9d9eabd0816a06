"""Give every sweep and fold the `step` that `schedule.sizes` chooses. Any step gives the same result.

    sweep over 1000      ->      sweep over 1000, step 64
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering.ir import build
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.options import Options
from lowering.schedule.sizes import choose_steps
from lowering.targets import Target


class _Sizer(Rewriter):
    def __init__(self, steps: dict[Node, int]) -> None:
        super().__init__()
        self.steps = steps

    def control(self, node: Node) -> Sequence[Node]:
        if node.op not in ("sweep", "fold"):
            return super().control(node)
        attrs = {**node.attrs, "step": self.steps[node]}
        return build.control(node.op, self.all(node.args), list(map(self.body, node.regions)), **attrs)


def apply_sizes(program: Program, target: Target, options: Options) -> Program:
    steps = choose_steps(program, target, options)
    largest: dict[str, int] = {}
    for loop, step in steps.items():
        kind = "tile" if loop.attrs.get("role") == "tile" else "chunk"
        largest[kind] = max(largest.get(kind, 0), step)
    return _Sizer(steps).program(program, settings={**program.settings, **largest})
