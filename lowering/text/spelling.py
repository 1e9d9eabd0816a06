"""How one node is written, with holes for its operands."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

from lowering import ops
from lowering.ir.nodes import Node, buffer_of, cached
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, Buffer, Dim, DType, Shape, Type
from lowering.ops.access import access
from lowering.ops.reductions import REDUCTIONS
from lowering.text.attributes import stated
from lowering.text.syntax import ATOM, COMPARISON, INFIX, PREFIX, UNARY, literal_dtype


@dataclass(frozen=True)
class Hole:
    node: Node
    precedence: int = 0
    """An operand that binds more loosely needs parentheses."""


Pieces: TypeAlias = list[str | Hole | Buffer]


def joined(parts: Iterable[Pieces]) -> Pieces:
    return [piece for position, part in enumerate(parts) for piece in ([", ", *part] if position else part)]


def attribute(value: Any) -> str:
    match value:
        case Enum():
            return attribute(value.value)
        case ops.Function():
            return attribute(value.name)
        case bool():
            return "true" if value else "false"
        case str():
            return json.dumps(value, ensure_ascii=not value.isprintable())
        case tuple():
            return "(" + ", ".join(map(attribute, value)) + ("," if len(value) == 1 else "") + ")"
    return str(value)


def keywords(attrs: Mapping[str, Any], without: Iterable[str] = ()) -> list[Pieces]:
    return [[f"{name}={attribute(attrs[name])}"] for name in sorted(attrs.keys() - set(without))]


def _number(value: bool | int | float, dtype: DType) -> str:
    """The fewest digits that give the value back."""
    if not dtype.is_float or not math.isfinite(value):
        return attribute(value)
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return repr(next(short for short in rounded if dtype.convert(short) == value))


def _typed_literal(node: Node) -> str:
    return f"{node.dtype}({_number(node.op_as(ops.Const).value, node.dtype)})"


def length(dim: Dim, precedence: int = 0) -> Pieces:
    return [Hole(dim, precedence) if isinstance(dim, Node) else str(dim)]


def _shape(shape: Shape) -> Pieces:
    return ["[", *joined(map(length, shape)), "]"]


def annotation(type: Type) -> Pieces:
    return [type.dtype.name, *(_shape(type.shape) if type.shape else ())]


def call(name: str, parts: Iterable[Pieces]) -> Pieces:
    return [name + "(", *joined(parts), ")"]


def _masks(node: Node) -> list[Pieces]:
    given = ((keyword, node.args[position]) for position, keyword in node.op.masks.items())
    return [[f"{keyword}=", Hole(mask)] for keyword, mask in given if mask.op != ops.Const(True, BOOL)]


def _slices(indices: Sequence[Node], lengths: Shape) -> list[Pieces] | None:
    """`start :+ length` for each index that varies, if they are spans that run along the result's axes in order."""
    parts: list[Pieces] = []
    passed = 0
    for index, whole in zip(indices, lengths):
        is_laid_out = isinstance(index.op, ops.View) and index.rank > 1
        span, dims = (index.args[0], index.op_as(ops.View).dims) if is_laid_out else (index, (0,))
        if not isinstance(span.op, ops.Span) or 0 not in dims[passed:]:
            if varying(index.shape):
                return None
            parts.append([Hole(index)])
            continue
        start, axis = span.args[0], dims.index(0)
        is_whole = isinstance(start.op, ops.Const) and start.op.value == 0 and span.shape[0] == whole
        parts += [["None"]] * (axis - passed)
        parts.append([":"] if is_whole else [Hole(start), " :+ ", *length(span.shape[0])])
        passed = axis + 1
    return parts + [["None"]] * (max(index.rank for index in indices) - passed) if passed else None


def _place(node: Node, without: Iterable[str]) -> Pieces:
    buffer, indices = buffer_of(node), access(node)[1]
    parts = _slices(indices, buffer.shape) or [[Hole(index)] for index in indices]
    return [buffer, "[", *joined([*parts, *_masks(node), *keywords(stated(node.op), ("buffer", *without))]), "]"]


def _subscript(node: Node) -> list[str] | None:
    """A view that only adds or drops dimensions of 1, as NumPy would write it."""
    dims = node.op_as(ops.View).dims
    named = [k for k in dims if k is not None]
    if named != sorted(named) or isinstance(node.args[0].op, ops.Const):
        return None
    parts: list[str] = []
    passed = 0
    for k in dims:
        parts += ["None"] if k is None else ["0"] * (k - passed) + [":"]
        passed = passed if k is None else k + 1
    return parts + ["0"] * (node.args[0].rank - passed)


def _elementwise(node: Node) -> tuple[Pieces, int]:
    args, first = node.args, node.op_as(ops.Elementwise).conditions
    typed = any(not isinstance(arg.op, ops.Const) for arg in args[first:])

    def operand(position: int, precedence: int = 0) -> Pieces:
        arg = args[position]
        if isinstance(arg.op, ops.Const) and typed and position >= first:
            return [_number(arg.op.value, arg.dtype)]
        return [Hole(arg, precedence)]

    if isinstance(node.op, ops.Cast):
        inner: Pieces = [_typed_literal(args[0])] if isinstance(args[0].op, ops.Const) else operand(0)
        return call(node.dtype.name, [inner]), ATOM
    if node.op in INFIX:
        sign, level = INFIX[node.op]
        return [*operand(0, level + (level == COMPARISON)), f" {sign} ", *operand(1, level + 1)], level
    if node.op in UNARY and typed:
        return [UNARY[node.op], *operand(0, ATOM)], PREFIX
    return call(node.op.name, [*map(operand, range(len(args))), *keywords(stated(node.op))]), ATOM


@cached
def spell(node: Node) -> tuple[Pieces, int]:
    """The text of a node without regions, and how tightly it binds. An op with no form of its own is a call."""
    op, name = node.op, node.op.name
    plain: list[Pieces] = [[Hole(arg)] for k, arg in enumerate(node.args) if k not in op.masks]
    # `inside` is a promise, and a text can be edited: the parser works it out again.
    shown = {"shape", "inside"}
    match op:
        case ops.Const():
            return [_number(op.value, op.dtype) if literal_dtype(op.value) is op.dtype else _typed_literal(node)], ATOM
        case ops.Elementwise():
            return _elementwise(node)
        case ops.Load():
            return _place(node, ()), ATOM
        case ops.Store():
            sign = " = " if op.combine is None else " += " if op.combine is ops.ADD else None
            return [*_place(node, ["combine"] if sign else ()), sign or " = ", *plain[0]], 0
        case ops.View() if (parts := _subscript(node)) is not None:
            return [Hole(node.args[0], ATOM), "[" + ", ".join(parts) + "]"], ATOM
        case ops.Span():
            plain.append(length(node.shape[0]))
        case ops.Shaped():
            plain.append(_shape(node.shape))
        case ops.Reduce():
            name = REDUCTIONS[op.combine]
            shown.add("combine")
        case ops.Contract():
            plain.insert(0, [attribute(op.spec)])
            shown.add("spec")
    return call(name, [*plain, *_masks(node), *keywords(stated(op), shown)]), ATOM
