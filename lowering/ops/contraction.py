"""The contraction: an einsum of two operands, which drops the terms that are not live."""

from __future__ import annotations

import functools
import operator
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowering.errors import IntentError, require
from lowering.ir import degree
from lowering.ir.builder import emit
from lowering.ir.degree import Degree
from lowering.ir.nodes import Node, constant
from lowering.ir.op import Args, Array, AxisFlow, Fault, Padding, Primal, Shares
from lowering.ir.shapes import joint_shape
from lowering.ir.types import BOOL, Dim, DType, Shape, Type, accumulator
from lowering.ops import strong
from lowering.ops.access import or_true
from lowering.ops.elementwise import SELECT, cast
from lowering.ops.functions import ADD, OR, Function
from lowering.ops.movement import View, aligned, broadcast, view, with_batch
from lowering.ops.reductions import Reduced, Reduction, reduce


def _places(labels: str, wanted: Sequence[str]) -> tuple[int | None, ...]:
    return tuple(labels.index(label) if label in labels else None for label in wanted)


@dataclass(frozen=True)
class Contract(Reduction):
    """`contract(a, b, a_live, b_live)`. The terms are multiplied and summed in `dtype`."""

    name = "contract"
    arity = 4, 4
    masks = {2: "left_live", 3: "right_live"}
    passes = Fault.NOT_FINITE
    spec: str
    dtype: DType

    @functools.cached_property
    def labels(self) -> tuple[str, str, str]:
        """Of each operand, and of the result."""
        found = re.fullmatch("([A-Za-z]*),([A-Za-z]*)->([A-Za-z]*)", self.spec)
        if found is None:
            raise IntentError('the spec of contract must be a string such as "mk,kn->mn"')
        return found[1], found[2], found[3]

    @property
    def summed(self) -> list[str]:
        left, _, out = self.labels
        return [label for label in left if label not in out]

    @property
    def function(self) -> Function:
        return ADD

    @functools.cached_property
    def _is_well_formed(self) -> bool:
        is_shared = all(sum(label in part for part in self.labels) > 1 for label in "".join(self.labels))
        return is_shared and all(len(set(part)) == len(part) for part in self.labels)

    def type_of(self, args: Args) -> Type:
        a, b, a_live, b_live = args
        left, right, out = self.labels
        if not self._is_well_formed or (len(left), len(right)) != (a.rank, b.rank):
            raise IntentError(f"no contraction {self.spec} of {a.type} and {b.type}")
        sizes = dict(zip(left, a.shape))
        for label, length in zip(right, b.shape):
            if sizes.setdefault(label, length) != length:
                raise IntentError(f"cannot contract {a.type} with {b.type}: lengths differ")
        for operand, live in ((a, a_live), (b, b_live)):
            require(operand.dtype is not BOOL and self.dtype is not BOOL, "cannot contract bool: cast it first")
            require(live.dtype is BOOL and joint_shape([operand.shape, live.shape]) == operand.shape, "bad live mask")
        return Type(self.dtype, tuple(sizes[label] for label in out))

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        """NumPy only: compiled back ends see no masks, and each picks its own precision."""
        wide = np.float64 if self.dtype.is_float else self.dtype.numpy
        a, b = (x.astype(wide) for x in arrays[:2])
        a_live, b_live = arrays[2:]
        if (a_live.all() or np.isfinite(b).all()) and (b_live.all() or np.isfinite(a).all()):
            return np.einsum(self.spec, a, b, optimize=True)
        *sides, out = self.labels
        order, count = [*self.summed, *out], len(self.summed)
        whole = a, b, np.broadcast_to(a_live, a.shape), np.broadcast_to(b_live, b.shape)
        a, b, a_live, b_live = np.broadcast_arrays(
            *(View(_places(own, order)).evaluate(np, x) for x, own in zip(whole, sides * 2))
        )
        total = np.zeros(a.shape[count:], wide)
        for term in np.ndindex(a.shape[:count]):
            total += np.where(a_live[term] & b_live[term], a[term] * b[term], 0)
        return total

    def axes_of(self, label: str) -> list[int | None]:
        return [own.index(label) if label in own else None for own in self.labels[:2] * 2]

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return self.axes_of(self.labels[2][axis])

    def reduced(self, node: Node) -> Sequence[Reduced]:
        return [Reduced(label_sizes(node)[label], self.axes_of(label)) for label in self.summed]

    def term(self, *elements: Node) -> Node:
        a, b, a_live, b_live = elements
        return SELECT(a_live & b_live, cast(a, self.dtype) * cast(b, self.dtype), 0)

    def domain(self, node: Node) -> Shape:
        return tuple(label_sizes(node).values())

    def padding(self, node: Node) -> Sequence[Padding]:
        return [Padding([own.index(label) for label in self.summed], 0) for own in self.labels[:2]]

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        *sides, out = self.labels
        count = len(batch)
        spare = [letter for letter in string.ascii_letters if letter not in self.spec][:count]
        operands, masks, fronts = [], [], []
        for operand, live, own in zip(args[:2], args[2:], sides):
            x, mask = with_batch(operand, batch), aligned(live, batch, len(own))
            x = broadcast(x, joint_shape([x.shape, mask.shape]))
            kept = [k for k in range(x.rank) if k >= count or x.shape[k] != 1]
            operands.append(view(x, kept))
            masks.append(view(mask, kept) if mask.rank else mask)
            fronts.append("".join(spare[k] for k in kept if k < count))
        front = "".join(label for label in spare if label in fronts[0] + fronts[1])
        spec = f"{fronts[0]}{sides[0]},{fronts[1]}{sides[1]}->{front}{out}"
        return relabelled(emit(Contract(spec, self.dtype), *operands, *masks), front + out, [*spare, *out], always=True)

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        terms = []
        for side, change in enumerate(changes[:2]):
            if change is not None:
                own = list(args)
                own[side], own[2 + side] = change, args[2 + side] & or_true(strong.live(change))
                terms.append(emit(self, *own))
        return functools.reduce(operator.add, terms) if terms else None

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        *sides, out = self.labels
        for side in (k for k in (0, 1) if wanted[k]):
            other, other_live = primal(node.args[1 - side]), primal(node.args[3 - side])
            spec = f"{out},{sides[1 - side]}->{sides[side]}"
            share = contract(spec, cotangent, other, cotangent.dtype, strong.live(cotangent), other_live)
            yield side, cast(SELECT(primal(node.args[2 + side]), share, 0), accumulator(node.args[side].dtype))

    def is_linear(self, moving: Sequence[bool]) -> bool:
        return not (moving[0] and moving[1])

    def degree(self, node: Node, *degrees: Degree) -> Degree | None:
        a, b = degrees[:2]
        return None if a.shift or b.shift or not self.dtype.is_float else degree.multiplied(node, a, b)

    def live(self, node: Node) -> Node | None:
        *sides, out = self.labels
        found = None
        for own, operand, mask in zip(sides, node.args[:2], node.args[2:]):
            if constant(mask) is not True:
                some = reduce(broadcast(mask, operand.shape), OR, map(own.index, self.summed))
                kept = "".join(label for label in own if label in out)
                found = strong.both(found, relabelled(some, kept, out, always=True))
        return found


def relabelled(x: Node, labels: str, wanted: Sequence[str], always: bool = False) -> Node:
    """A value whose dimensions have these labels, laid along the `wanted` ones. A scalar stays one, unless `always`."""
    return view(x, _places(labels, wanted)) if x.rank or always else x


def labels(node: Node) -> tuple[str, str, str]:
    return node.op_as(Contract).labels


def label_sizes(node: Node) -> dict[str, Dim]:
    left, right, _ = labels(node)
    return dict(zip(left + right, node.args[0].shape + node.args[1].shape))


def summed_labels(node: Node) -> list[str]:
    return node.op_as(Contract).summed


def contract(spec: str, a: Node, b: Node, dtype: DType, a_live: Node | None = None, b_live: Node | None = None) -> Node:
    return emit(Contract(spec, dtype), a, b, or_true(a_live), or_true(b_live))


def strong_contract(spec: str, a: Node, b: Node, dtype: DType) -> Node:
    """A contraction without the terms in which either factor is a strong zero."""
    return contract(spec, a, b, dtype, *((strong.live(a), strong.live(b)) if dtype.is_float else ()))
