"""How one node is written, with holes for its operands."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lowering.ir.nodes import Node, cached
from lowering.ir.shapes import access, varying
from lowering.ir.structural import REDUCTIONS
from lowering.ir.table import Kind
from lowering.ir.types import Buffer, Dim, DType, Shape, Type
from lowering.text.syntax import ATOM, COMPARISON, INFIX, MASKS, PREFIX, UNARY, literal_dtype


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
    return f"{node.dtype}({_number(node.attrs['value'], node.dtype)})"


def length(dim: Dim, precedence: int = 0) -> Pieces:
    return [Hole(dim, precedence) if isinstance(dim, Node) else str(dim)]


def _shape(shape: Shape) -> Pieces:
    return ["[", *joined(map(length, shape)), "]"]


def annotation(type: Type) -> Pieces:
    return [type.dtype.name, *(_shape(type.shape) if type.shape else ())]


def call(name: str, parts: Iterable[Pieces]) -> Pieces:
    return [name + "(", *joined(parts), ")"]


def _is_true(node: Node) -> bool:
    return node.op == "const" and node.attrs["value"] is True


def _masks(node: Node) -> list[Pieces]:
    named = MASKS.get(node.op, {}).items()
    return [
        [f"{keyword}=", Hole(node.args[position])] for position, keyword in named if not _is_true(node.args[position])
    ]


def _slices(indices: Sequence[Node], lengths: Shape) -> list[Pieces] | None:
    """`start :+ length` for each index that varies, if they are spans that run along the result's axes in order."""
    parts: list[Pieces] = []
    passed = 0
    for index, whole in zip(indices, lengths):
        span, dims = (index.args[0], index.attrs["dims"]) if index.op == "view" and index.rank > 1 else (index, (0,))
        if span.op != "span" or 0 not in dims[passed:]:
            if varying(index.shape):
                return None
            parts.append([Hole(index)])
            continue
        start, axis = span.args[0], dims.index(0)
        is_whole = start.op == "const" and start.attrs["value"] == 0 and span.shape[0] == whole
        parts += [["None"]] * (axis - passed)
        parts.append([":"] if is_whole else [Hole(start), " :+ ", *length(span.shape[0])])
        passed = axis + 1
    return parts + [["None"]] * (max(index.rank for index in indices) - passed) if passed else None


def _place(node: Node, without: Iterable[str]) -> Pieces:
    buffer, indices = node.attrs["buffer"], access(node)[1]
    parts = _slices(indices, buffer.shape) or [[Hole(index)] for index in indices]
    return [buffer, "[", *joined([*parts, *_masks(node), *keywords(node.attrs, ("buffer", *without))]), "]"]


def _subscript(node: Node) -> list[str] | None:
    """A view that only adds or drops dimensions of 1, as NumPy would write it."""
    dims = node.attrs["dims"]
    named = [k for k in dims if k is not None]
    if named != sorted(named) or len(node.attrs) > 1 or node.args[0].op == "const":
        return None
    parts: list[str] = []
    passed = 0
    for k in dims:
        parts += ["None"] if k is None else ["0"] * (k - passed) + [":"]
        passed = passed if k is None else k + 1
    return parts + ["0"] * (node.args[0].rank - passed)


def _elementwise(node: Node) -> tuple[Pieces, int]:
    args, first = node.args, int(node.op == "select")
    typed = any(arg.op != "const" for arg in args[first:])

    def operand(position: int, precedence: int = 0) -> Pieces:
        arg = args[position]
        if arg.op == "const" and typed and position >= first:
            return [_number(arg.attrs["value"], arg.dtype)]
        return [Hole(arg, precedence)]

    if node.op == "cast":
        inner: Pieces = [_typed_literal(args[0])] if args[0].op == "const" else operand(0)
        return call(node.dtype.name, [inner, *keywords(node.attrs, ["dtype"])]), ATOM
    if node.op in INFIX and not node.attrs:
        sign, level = INFIX[node.op]
        return [*operand(0, level + (level == COMPARISON)), f" {sign} ", *operand(1, level + 1)], level
    if node.op in UNARY and not node.attrs and typed:
        return [UNARY[node.op], *operand(0, ATOM)], PREFIX
    return call(node.op, [*map(operand, range(len(args))), *keywords(node.attrs)]), ATOM


@cached
def spell(node: Node) -> tuple[Pieces, int]:
    """The text of a node without regions, and how tightly it binds."""
    attrs, name = node.attrs, node.op
    plain: list[Pieces] = [[Hole(arg)] for k, arg in enumerate(node.args) if k not in MASKS.get(node.op, ())]
    # `inside` is a promise, and a text can be edited: the parser works it out again.
    shown = {"shape", "inside"}
    match node.op:
        case "const":
            bare = literal_dtype(attrs["value"]) is node.dtype
            return [_number(attrs["value"], node.dtype) if bare else _typed_literal(node)], ATOM
        case "load":
            return _place(node, ()), ATOM
        case "store":
            sign = {None: " = ", "add": " += "}.get(attrs["combine"])
            return [*_place(node, ["combine"] if sign else ()), sign or " = ", *plain[0]], 0
        case "view" if (parts := _subscript(node)) is not None:
            return [Hole(node.args[0], ATOM), "[" + ", ".join(parts) + "]"], ATOM
        case "span":
            plain.append(length(node.shape[0]))
        case "broadcast" | "reshape":
            plain.append(_shape(node.shape))
        case "reduce":
            name = REDUCTIONS[attrs["combine"]]
            shown.add("combine")
        case "contract":
            plain.insert(0, [attribute(attrs["spec"])])
            shown.add("spec")
        case _ if node.kind is Kind.ELEMENTWISE:
            return _elementwise(node)
    return call(name, [*plain, *_masks(node), *keywords(attrs, shown)]), ATOM
