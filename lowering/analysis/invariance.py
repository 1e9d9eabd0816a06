"""Whether a program's results stay the same when a fold's reference point moves. Then its cotangent is zero."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.analysis.frames import Additive, Regular, degrees
from lowering.ir import build
from lowering.ir.degree import STILL, Degree
from lowering.ir.nodes import Node, constant

_TINY = 1e-6


def _is_positive(node: Node) -> bool:
    if node.op == "select" and constant(node.args[2]) == 0:
        return _is_positive(node.args[1])
    return node.op in ("exp", "exp2") or (node.op == "reduce" and _is_positive(node.args[0]))


class _NotEmpty(Regular):
    """Also assumes that sums of exponentials are positive, as they are in any summary that is not empty."""

    def __init__(self, flags: dict[Node, Node], reference: Node, positive: Sequence[Node]) -> None:
        super().__init__(flags, [reference])
        self.positive = positive

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        for side in (0, 1) if new.op in ("lt", "le", "eq", "maximum") else ():
            floor, other = constant(new.args[side]), new.args[1 - side]
            if (
                floor is not None
                and 0 <= floor <= _TINY
                and (other.args[0] if other.op == "view" else other) in self.positive
            ):
                return (
                    build.broadcast(other, new.shape)
                    if new.op == "maximum"
                    else build.full(new.type, new.op != "eq" and side == 0)
                )
        return new


def is_invariant(fold: Node, proof: Additive, consumers: Sequence[Node]) -> bool:
    """Empty summaries are left aside: no input moves their reference point."""
    assert proof.reference is not None
    results = build.results(fold)
    flags = {results[k]: build.full(results[k].type, value) for k, value in proof.regular.items()}
    positive = [results[k] for k in proof.payload if _is_positive(fold.regions[0].results[k])]
    moving = {results[proof.reference]: Degree(shift=1)} | {
        results[k]: Degree(scale=proof.scales[k]) for k in proof.payload
    }
    regular = _NotEmpty(flags, results[proof.reference], positive).all(consumers)
    return all(degree == STILL for degree in degrees(regular, moving))
