"""Integer expressions as a constant plus multiples of atoms, so that `q - k` and `(a + 64) - a` cancel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lowering import ops
from lowering.ir.builder import index, setting
from lowering.ir.intervals import bounds, is_exact
from lowering.ir.nodes import Node, cached, canonical_order
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX
from lowering.ops.elementwise import cast
from lowering.ops.movement import span, unviewed, view


@dataclass(frozen=True)
class Linear:
    """Atoms are `index` nodes: scalars, or tensors of the expression's rank."""

    offset: int = 0
    terms: Mapping[Node, int] = field(default_factory=dict)

    def __add__(self, other: Linear) -> Linear:
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Linear(self.offset + other.offset, {atom: factor for atom, factor in terms.items() if factor})

    def __mul__(self, factor: int) -> Linear:
        return Linear(self.offset * factor, {atom: own * factor for atom, own in self.terms.items() if factor})

    def __sub__(self, other: Linear) -> Linear:
        return self + other * -1

    def split(self, chosen: Callable[[Node], bool]) -> tuple[Linear, Linear]:
        """The terms whose atom is `chosen`, and the rest with the offset."""
        picked = Linear(0, {atom: factor for atom, factor in self.terms.items() if chosen(atom)})
        return picked, self - picked

    @property
    def bounds(self) -> tuple[int, int]:
        ends = [sorted(factor * end for end in bounds(atom)) for atom, factor in self.terms.items()]
        return self.offset + sum(end[0] for end in ends), self.offset + sum(end[1] for end in ends)

    def node(self) -> Node:
        """The canonical spelling: equal forms give one node."""
        with setting(simplifying=False):
            total = None
            for atom, factor in sorted(self.terms.items(), key=lambda term: (term[1] < 0, canonical_order(term[0]))):
                term = atom if abs(factor) == 1 else atom * abs(factor)
                if total is None and factor < 0:
                    return (self * -1 + Linear(self.offset)).node().__rsub__(self.offset)
                total = term if total is None else total + term if factor > 0 else total - term
            if total is None:
                return index(self.offset)
            return total + self.offset if self.offset > 0 else total - -self.offset if self.offset else total


@cached
def linear(node: Node) -> Linear:
    """The form of an integer node. A span is its start plus a coordinate; an op that may wrap is an atom."""
    with setting(simplifying=True):
        return _linear(node)


def _linear(node: Node) -> Linear:
    args = node.args
    match node.op:
        case ops.Const():
            return Linear(int(node.op.value))
        case ops.Span():
            return linear(args[0]) + Linear(0, {} if node.shape == (1,) else {span(0, node.shape[0]): 1})
        case ops.Broadcast():
            return linear(args[0])
        case ops.View():
            inner = linear(args[0])
            total = Linear(inner.offset)
            for atom, factor in inner.terms.items():
                total += Linear(0, {view(atom, node.op.dims) if atom.rank else atom: factor})
            return total
        case ops.Cast() if args[0].dtype.is_integer and is_exact(node) and args[0].dtype.name != "u64":
            return linear(args[0])
        # Index arithmetic is exact by the language's rule; other types may wrap.
        case ops.ADD | ops.SUB | ops.NEG | ops.MUL if node.dtype is INDEX or is_exact(node):
            forms = [linear(arg) for arg in args]
            if node.op is ops.NEG:
                return forms[0] * -1
            if node.op is not ops.MUL:
                return forms[0] + forms[1] if node.op is ops.ADD else forms[0] - forms[1]
            for scale, other in (forms, forms[::-1]):
                if not scale.terms:
                    return other * scale.offset
    if node.dtype is INDEX:
        return Linear(0, {node: 1})
    with setting(simplifying=False):
        return Linear(0, {cast(node, INDEX): 1})


def coordinate_axis(atom: Node) -> int | None:
    """The dimension along which an atom counts 0, 1, 2, ..., if it is such a coordinate."""
    inner = unviewed(atom)
    return varying(atom.shape)[0] if isinstance(inner.op, ops.Span) and varying(atom.shape) else None


@dataclass(frozen=True)
class Affine:
    """An index that is `base + sum(step * coordinate)`."""

    base: Linear
    steps: Mapping[int, int]


@cached
def affine(node: Node) -> Affine | None:
    moving, base = linear(node).split(lambda atom: atom.rank > 0)
    steps: dict[int, int] = {}
    for atom, factor in moving.terms.items():
        axis = coordinate_axis(atom)
        if axis is not None:
            steps[axis] = factor
        elif varying(atom.shape):
            return None
        else:
            base += Linear(0, {view(atom, ()): factor})
    return Affine(base, steps)
