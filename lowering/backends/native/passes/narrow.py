"""Give a product two bf16 operands where it has one, on a processor that multiplies those twice as fast.

    contract(exp(s - top), v: bf16)      ->      contract(bf16(exp(s - top)), v)

An operand that was only widened from bf16, as a cotangent is, loses nothing. Others are rounded only where all that
comes of the product is rounded to 16 bits anyway, and the precision is not "highest":

- A weight, which is proved to lie in [0, 1]. If it can, its total takes the rounded value too: they still add up to 1.
- In a backward pass, a multiple of an exponential. Each term then moves by as much as when its weight is rounded.

A cotangent whose rows were scaled is not rounded again. The scale goes to the result, or to the other operand.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.digits import Unseen, seen_in_full
from lowering.analysis.matrices import sides
from lowering.analysis.rounding import is_weight
from lowering.ir.nodes import Node, Program, constant, postorder
from lowering.ir.rewrite import ByRule, Rewriter, replaced
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, F32
from lowering.ops.contraction import labels
from lowering.ops.reductions import reduces_by
from lowering.schedule.sites import Scheduler
from lowering.thresholds import MANY_USES


def _carried(x: Node) -> Node | None:
    """The value whose elements, or zeros, `x` has."""
    if isinstance(x.op, ops.View | ops.Broadcast) or (isinstance(x.op, ops.Cast) and x.dtype is F32):
        return x.args[0]
    numbers = [constant(arg) for arg in x.args[1:]] if x.op is ops.SELECT else []
    return x.args[2 - numbers.index(0)] if 0 in numbers else None


def _source(x: Node) -> Node:
    return x if x.dtype is BF16 or (inner := _carried(x)) is None else _source(inner)


def _is_exact(x: Node) -> bool:
    return _source(x).dtype is BF16


def _narrowed(x: Node) -> Node:
    """A value that bf16 holds exactly, without its widening."""
    if x.dtype is BF16 or constant(x) == 0:
        return build.cast(x, BF16)
    if x.op is ops.SELECT:
        return build.select(x.args[0], *map(_narrowed, x.args[1:]))
    return _narrowed(x.args[0]) if isinstance(x.op, ops.Cast) else build.emit(x.op, _narrowed(x.args[0]))


def _has_exponential(x: Node) -> bool:
    """As one of its factors."""
    inner = _source(x)
    return any(map(_has_exponential, inner.args)) if inner.op is ops.MUL else inner.op in (ops.EXP, ops.EXP2)


def _is_large_product(node: Node) -> bool:
    """With fewer rows or columns, packing the operands costs more than the instruction saves."""
    return isinstance(node.op, ops.Contract) and node.dtype is F32 and min(sides(node)) >= MANY_USES


def _unscaled(x: Node) -> tuple[Node, Node] | None:
    """A block that bf16 holds and a scale along one of its axes, whose product is `x`."""
    if x.op is ops.SELECT and (inner := _carried(x)) is not None and (parts := _unscaled(inner)):
        block, scale = (build.select(x.args[0], *(own if y is inner else y for y in x.args[1:])) for own in parts)
    elif x.op is ops.MUL:
        scale, block = sorted(x.args, key=lambda own: len(varying(own.shape)))
    else:
        return None
    return (block, scale) if _is_exact(block) and block.shape == x.shape and len(varying(scale.shape)) == 1 else None


def _with_scale_moved(product: Node, side: int) -> Node | None:
    if (parts := _unscaled(product.args[side])) is None:
        return None
    (block, scale), args, (*operands, out) = parts, list(product.args), labels(product)
    (axis,) = varying(scale.shape)
    label, args[side] = operands[side][axis], block

    def along(names: str) -> Node:
        return build.view(scale, [axis if name == label else None for name in names])

    if label in out:
        return build.emit(product.op, *args) * along(out) if _is_exact(args[1 - side]) else None
    if label not in operands[1 - side] or not _has_exponential(args[1 - side]):
        return None
    args[1 - side] *= along(operands[1 - side])
    return build.emit(product.op, *args)


def _without_scales(program: Program, products: Sequence[Node]) -> Program:
    moved = ((node, _with_scale_moved(node, side)) for node in products for side in (0, 1))
    return replaced(program, {node: new for node, new in moved if new is not None})


def narrow_products(program: Program, scheduler: Scheduler) -> Program:
    if not any(buffer.dtype is BF16 for buffer in program.inputs):
        return program
    may_round = scheduler.options.precision != "highest"
    is_backward = any(isinstance(buffer, Unseen) and buffer.dtype is BF16 for buffer in program.inputs)
    if may_round and is_backward:
        products = filter(_is_large_product, postorder(program.body.roots))
        seen = seen_in_full(program)
        program = _without_scales(program, [node for node in products if node not in seen])
    seen = seen_in_full(program)

    def rounded_operand(node: Node) -> Node | None:
        wide = [x for x in node.args[:2] if not _is_exact(x)]
        if not may_round or node in seen or len(wide) != 1:
            return None
        return wide[0] if is_weight(wide[0]) or (is_backward and _has_exponential(wide[0])) else None

    rounded = {node: rounded_operand(node) for node in filter(_is_large_product, postorder(program.body.roots))}
    weights = {x for x in rounded.values() if x is not None and is_weight(x)}

    def narrow(new: Rewriter, node: Node) -> Node | None:
        if reduces_by(node, ops.ADD) and node.args[0] in weights and node not in seen:
            terms, *masks = new.all(node.args)
            return new.remake(node, [build.cast(build.cast(terms, BF16), terms.dtype), *masks])
        if node not in rounded or not (rounded[node] is not None or all(map(_is_exact, node.args[:2]))):
            return None
        if rounded[node] is not None:
            new.notes.append(f"the contraction at {node.source} rounds its weights to bf16")
        pair = [new(_narrowed(x)) if _is_exact(x) else build.cast(new(x), BF16) for x in node.args[:2]]
        return new.remake(node, [*pair, *new.all(node.args[2:])])

    return ByRule(narrow).program(program)
