"""What is legal after each of the three phases. The pipeline checks these forms for every plan that it makes.

| form | holds |
|---|---|
| canonical | Only what computes values: no custom derivative and no question about the target. Nothing is on the grid |
| tiled | Only stages, each a nest of loops on the grid. Every sweep and fold has its step |
| plan | Only stages, with no sweep, no fold and no masked contraction. Every value has a fixed shape |

`analysis/verifier.py` also proves a plan's types, its order of effects and its bounds, which takes longer. It runs
for a plan that was read from a text, and in the tests after every pass.
"""

from __future__ import annotations

from lowering import ops
from lowering.analysis.placement import holds_stages
from lowering.analysis.verifier import unplanned
from lowering.ir.nodes import Node, Program
from lowering.ops import control


def _is_not_canonical(node: Node) -> bool:
    return isinstance(node.op, ops.CustomJVP) or control.is_grid(node)


def _is_not_tiled(node: Node) -> bool:
    return isinstance(node.op, ops.Compared) or (isinstance(node.op, ops.Chunked) and not node.op.step)


def check_form(program: Program, form: str) -> None:
    is_illegal = {"canonical": _is_not_canonical, "tiled": _is_not_tiled, "plan": unplanned}[form]
    stages = (own for x in program.body.effects for own in (x.regions[0].effects if holds_stages(x) else [x]))
    off_the_grid = [stage for stage in stages if form != "canonical" and not control.is_grid(stage)]
    for node in (*off_the_grid, *filter(is_illegal, program.body.reached)):
        raise AssertionError(f"{program.name} is not in the {form} form, since it has {node!r} from {node.source}")
