"""Give a product two bf16 operands where it has one, on a processor that multiplies those twice as fast.

    contract(exp(s - top), v: bf16)      ->      contract(bf16(exp(s - top)), v)

An operand that was only widened from bf16, as a cotangent is, loses nothing. One that is proved to lie in [0, 1] is
rounded where all that comes of the product is rounded to 16 bits anyway, unless the precision is "highest". No other is
touched.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.analysis.digits import seen_in_full
from lowering.analysis.matrices import sides
from lowering.analysis.rounding import is_weight, narrowest
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import BF16, F32
from lowering.schedule.sites import Scheduler
from lowering.thresholds import MANY_USES


def _narrowed(x: Node) -> Node:
    """A value that bf16 holds exactly, without its widening."""
    if x.dtype is BF16:
        return x
    if isinstance(x.op, ops.Cast):
        return _narrowed(x.args[0])
    if x.op is ops.SELECT:
        return build.select(x.args[0], _narrowed(x.args[1]), 0)
    return build.emit(x.op, _narrowed(x.args[0]))


def narrow_products(program: Program, scheduler: Scheduler) -> Program:
    if not any(buffer.dtype is BF16 for buffer in program.inputs):
        return program
    seen = seen_in_full(program)

    def narrow(new: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Contract) or node.dtype is not F32:
            return None
        exact, args = [narrowest(x) is BF16 for x in node.args[:2]], new.all(node.args)
        may_round = scheduler.options.precision != "highest" and node not in seen
        rounds = may_round and exact.count(True) == 1 and is_weight(node.args[exact.index(False)])
        # With fewer rows or columns, packing the operands costs more than the instruction saves.
        if min(sides(node)) < MANY_USES or not (all(exact) or rounds):
            return None
        if rounds:
            new.notes.append(f"the contraction at {node.source} rounds its weights, which lie in [0, 1], to bf16")
        pair = [new(_narrowed(x)) if own else build.cast(arg, BF16) for x, arg, own in zip(node.args, args, exact)]
        return new.remake(node, [*pair, *args[2:]])

    return ByRule(narrow).program(program)
