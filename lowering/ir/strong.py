"""The strong-zero rule, made explicit.

A zero that `select` picks annihilates whatever it multiplies. The tracer and the derivative rules build products
through this file, which spells the rule out as more selects and as masks on contractions. Nothing later needs to know
of it: any rewrite that keeps values keeps the rule.
"""

from __future__ import annotations

from lowering.ir import build
from lowering.ir.nodes import Node, cached, constant
from lowering.ir.shapes import labels
from lowering.ir.types import BOOL, DType


def _is_zero(node: Node) -> bool:
    while node.op in ("cast", "broadcast", "view", "reshape", "neg"):
        node = node.args[0]
    return constant(node) == 0


def _both(a: Node | None, b: Node | None) -> Node | None:
    return b if a is None or a is b else a if b is None else a & b


@cached
def live(node: Node) -> Node | None:
    """A mask that is false at the node's strong zeros, or None if it has none. It broadcasts to the node's shape."""
    args = node.args
    if node.dtype is BOOL:
        return None
    match node.op:
        case "select":
            condition, a, b = args
            if _is_zero(b):
                return build.const(False, BOOL) if _is_zero(a) else _both(condition, live(a))
            if _is_zero(a):
                return _both(~condition, live(b))
            masks = live(a), live(b)
            if masks[0] is not None or masks[1] is not None:
                return build.select(condition, *(build.const(True, BOOL) if m is None else m for m in masks))
        case "cast" | "neg" | "broadcast" | "stop_gradient":
            return live(args[0])
        case "mul":
            return _both(live(args[0]), live(args[1]))
        case "add" | "sub":
            left, right = live(args[0]), live(args[1])
            if left is not None and right is not None:
                return left if left is right else left | right
        case "view" if (mask := live(args[0])) is not None:
            return build.view(mask, node.attrs["dims"]) if mask.rank else mask
        case "reshape" if (mask := live(args[0])) is not None:
            return build.emit("reshape", build.broadcast(mask, args[0].shape), **node.attrs)
        case "take" if (mask := live(args[0])) is not None:
            # Out of bounds a boolean reads as false: ask for the dead elements, so that NaN there stays live.
            return ~build.emit("take", build.broadcast(~mask, args[0].shape), *args[1:], **node.attrs)
        case "reduce" if node.attrs["combine"] == "add" and (mask := live(args[0])) is not None:
            return build.reduce(build.broadcast(mask, args[0].shape), "or", node.attrs["axes"])
        case "contract":
            *operands, out = labels(node)
            found = None
            for own, operand, mask in zip(operands, args[:2], args[2:]):
                if constant(mask) is not True:
                    kept = [label for label in own if label in out]
                    summed = [axis for axis, label in enumerate(own) if label not in out]
                    some = build.reduce(build.broadcast(mask, operand.shape), "or", summed)
                    found = _both(found, build.view(some, (kept.index(k) if k in kept else None for k in out)))
            return found
    return None


def _bare(node: Node) -> Node:
    """The node without its outermost mask, which the caller applies again."""
    return node.args[1] if node.op == "select" and _is_zero(node.args[2]) else node


def _masked(mask: Node | None, plain: Node, bare: Node) -> Node:
    return plain if mask is None else build.broadcast(build.select(mask, bare, 0), plain.shape)


def multiply(a: Node, b: Node) -> Node:
    return _masked(_both(live(a), live(b)) if a.dtype.is_float else None, a * b, _bare(a) * _bare(b))


def divide(a: Node, b: Node) -> Node:
    return _masked(live(a), a / b, _bare(a) / b)


def contract(spec: str, a: Node, b: Node, dtype: DType) -> Node:
    return build.contract(spec, a, b, dtype, *((live(a), live(b)) if dtype.is_float else ()))
