"""Any contraction, as products of matrices where it has their shape, and as sums of products elsewhere."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

from lowering import ops
from lowering.analysis.rounding import operand_type
from lowering.backends.accelerator.arrays import Arrays
from lowering.ir.nodes import Node
from lowering.ir.op import Array
from lowering.ir.types import F32, DType, accumulator
from lowering.ops.contraction import label_sizes, labels
from lowering.thresholds import SHORT_SUM

_EXACT_BYTE_TERMS = 256


@dataclass(frozen=True)
class Unit:
    """A target's matrix unit."""

    halves: tuple[DType, ...]
    rounded_f32: str
    """What becomes of f32 operands at the default precision."""
    merges_axes: bool
    products: int
    """The most products to hold at once, where the unit is not used."""


@dataclass(frozen=True)
class Matrices:
    """The labels that make up the rows, the columns and the sum. There is a loop over any others."""

    rows: str
    columns: str
    summed: str
    operands: DType
    is_exact: bool


def matrices(node: Node, unit: Unit, exact: bool) -> Matrices | None:
    (left, right, out), sizes = labels(node), cast(Mapping[str, int], label_sizes(node))
    groups = [
        "".join(k for k in own if k not in other and sizes[k] > 1)
        for own, other in ((left, right), (right, left), (left, out))
    ]
    if not all(groups) or (chosen := operand_type(node, unit.halves, exact)) is None:
        return None
    rows, columns, summed = (group if unit.merges_axes else max(group, key=sizes.__getitem__) for group in groups)
    terms = math.prod(sizes[k] for k in summed)
    if terms <= SHORT_SUM or (not node.dtype.is_float and terms > _EXACT_BYTE_TERMS * _signs(node)):
        return None
    return Matrices(rows, columns, summed, *chosen)


def _signs(node: Node) -> int:
    """A signed byte has half the magnitude, so twice as many terms stay exact."""
    return math.prod(2 if arg.dtype.kind == "signed" else 1 for arg in node.args[:2])


def describe(node: Node, unit: Unit, exact: bool) -> str:
    found, (a, b) = matrices(node, unit, exact), (arg.dtype for arg in node.args[:2])
    if found is None:
        how = "is not rounded, and does not use the matrix unit"
    elif found.is_exact:
        how = f"takes its operands as {found.operands}, without rounding"
    else:
        how = f"rounds its operands to {unit.rounded_f32 if found.operands is F32 else found.operands}"
    return f"the contraction of {a} with {b}{f' at {node.source}' if node.source else ''} {how}"


class _Labelled(NamedTuple):
    array: Array
    labels: str


class _Contraction:
    def __init__(self, arrays: Arrays, node: Node, unit: Unit, exact: bool, in_order: bool) -> None:
        self.in_order = in_order
        self.arrays, self.unit, self.matrices = arrays, unit, matrices(node, unit, exact)
        self.sizes, self.dtype = cast(Mapping[str, int], label_sizes(node)), accumulator(node.dtype)

    def size(self, names: str) -> int:
        return math.prod(self.sizes[k] for k in names)

    def arranged(self, x: Array, own: str, wanted: str) -> Array:
        return self.arrays.view(x, [own.index(k) if k in own else None for k in wanted])

    def without(self, x: _Labelled, label: str, position: Array) -> _Labelled:
        if label not in x.labels:
            return x
        picked, rest = self.arrays.pick(x.array, x.labels.index(label), position), x.labels.replace(label, "")
        return _Labelled(self.arranged(picked, x.labels, rest), rest)

    def run(self, a: _Labelled, b: _Labelled, out: str) -> Array:
        names = "".join(dict.fromkeys(a.labels + b.labels))
        if found := self.matrices:
            extra = [k for k in names if k not in found.rows + found.columns + found.summed]
            return self.loop(a, b, out, extra[0]) if extra else self.product(a, b, out, found)
        room = 0 if self.in_order else self.unit.products  # or the block's size would choose the order
        if self.size(names) <= max(room, *map(self.size, (a.labels, b.labels, out))):
            return self.terms(a, b, out)
        return self.loop(a, b, out, min(names, key=lambda k: (k in out, self.sizes[k])))

    def loop(self, a: _Labelled, b: _Labelled, out: str, label: str) -> Array:
        arrays, rest, count = self.arrays, out.replace(label, ""), self.sizes[label]
        zeros = arrays.broadcast(arrays.constant(0, self.dtype, wide=True), [self.sizes[k] for k in out])

        def piece(k: Array) -> Array:
            return self.arranged(self.run(self.without(a, label, k), self.without(b, label, k), rest), rest, out)

        if label in out:
            return arrays.gathered(count, out.index(label), piece, zeros, self.dtype)
        first = arrays.entering(zeros)
        return arrays.repeat(0, count, lambda k, total: arrays.apply(ops.ADD, self.dtype, total, piece(k)), first)

    def terms(self, a: _Labelled, b: _Labelled, out: str) -> Array:
        # The larger operand keeps its layout.
        small, large = sorted((a.labels, b.labels), key=self.size)
        order = "".join(k for k in small if k not in large) + large
        products = self.arrays.apply(ops.MUL, self.dtype, self.arranged(*a, order), self.arranged(*b, order))
        summed = [k for k, name in enumerate(order) if name not in out]
        total = self.arrays.summed(products, summed, self.dtype, self.in_order)
        return self.arranged(total, "".join(k for k in order if k in out), out)

    def product(self, a: _Labelled, b: _Labelled, out: str, found: Matrices) -> Array:
        def matrix(x: _Labelled, free: str) -> tuple[Array, int]:
            groups = (found.summed, free) if x.labels[0] in found.summed else (free, found.summed)
            flat = self.arrays.reshape(self.arranged(*x, "".join(groups)), list(map(self.size, groups)))
            return flat, groups.index(found.summed)

        (x, first), (y, second) = matrix(a, found.rows), matrix(b, found.columns)
        total = self.arrays.dot(x, y, (first, second), found.operands, found.is_exact)
        order = found.rows + found.columns
        total = self.arrays.reshape(self.arrays.cast(total, F32, self.dtype), [self.sizes[k] for k in order])
        return self.arranged(total, order, out)


def contract(arrays: Arrays, node: Node, values: tuple[Array, Array], unit: Unit, exact: bool, in_order: bool) -> Array:
    work, (*own, out) = _Contraction(arrays, node, unit, exact, in_order), labels(node)

    def long(names: str) -> str:
        return "".join(k for k in names if work.sizes[k] > 1)

    def operand(arg: Node, x: Array, names: str) -> _Labelled:
        wanted = work.dtype if work.matrices is None else arg.dtype if arg.dtype is work.matrices.operands else F32
        return _Labelled(work.arranged(arrays.cast(x, arg.dtype, wanted), names, long(names)), long(names))

    a, b = map(operand, node.args, values, own)
    return arrays.cast(work.arranged(work.run(a, b, long(out)), long(out), out), work.dtype, node.dtype)
