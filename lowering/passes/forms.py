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

from collections.abc import Callable, Iterable

from lowering import ops
from lowering.analysis.placement import holds_stages
from lowering.ir.nodes import Node, Program, constant, postorder
from lowering.ops import control


def _refuse(program: Program, form: str, illegal: Iterable[Node]) -> None:
    for node in illegal:
        raise AssertionError(f"{program.name} is not in the {form} form, since it has {node!r} from {node.source}")


def _require_none(program: Program, form: str, is_illegal: Callable[[Node], object]) -> None:
    _refuse(program, form, filter(is_illegal, postorder(program.body.roots)))


def _require_stages(program: Program, form: str) -> None:
    stages = (own for x in program.body.effects for own in (x.regions[0].effects if holds_stages(x) else [x]))
    _refuse(program, form, (stage for stage in stages if not control.is_grid(stage)))


def check_canonical(program: Program) -> None:
    _require_none(
        program, "canonical", lambda node: isinstance(node.op, ops.CustomJVP | ops.Gathers) or control.is_grid(node)
    )


def check_tiled(program: Program) -> None:
    _require_stages(program, "tiled")
    _require_none(
        program,
        "tiled",
        lambda node: isinstance(node.op, ops.Compared) or (isinstance(node.op, ops.Chunked) and not node.op.step),
    )


def _is_unplanned(node: Node) -> bool:
    is_masked = isinstance(node.op, ops.Contract) and not all(constant(live) is True for live in node.args[2:])
    has_runtime_length = any(isinstance(length, Node) for type in node.types for length in type.shape)
    return not node.op.is_planned or is_masked or has_runtime_length


def check_plan(program: Program) -> None:
    _require_stages(program, "plan")
    _require_none(program, "plan", _is_unplanned)
