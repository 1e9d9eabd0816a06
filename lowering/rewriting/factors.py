"""A block as a *core* times vectors and scalars, which can then be applied where that is cheapest.

These rewrites change the order of multiplications, and multiply by 0 where a select gave 0. So a result may be NaN or
infinite where it was not, and only a pass that notices this may use them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from lowering import build, ops
from lowering.analysis.matrices import is_thin, reads_memory
from lowering.analysis.rounding import is_cleared
from lowering.ir.nodes import Node, cached, constant, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import F32
from lowering.ops.contraction import labels, relabelled

_DEEPEST = 4
"""Steps that a factor goes into a block. Each is computed again if something else uses it too."""


@dataclass(frozen=True)
class Factored:
    core: Node
    """In f32, or in the 16 bits from which it was widened."""
    factors: Mapping[int | None, Node] = field(default_factory=dict)
    """At most one along each axis. A scalar, under None, stands only while there is no other."""

    def times(self, factor: Node) -> Factored:
        factors = dict(self.factors)
        axis = next(iter(varying(factor.shape) or factors), None)
        for joined in dict.fromkeys((None, axis)):
            factor = factors.pop(joined) * factor if joined in factors else factor
        return Factored(self.core, {**factors, axis: factor})

    def selected(self, mask: Node) -> Factored:
        """The mask picks among the factors, so that what they hold where it is false does no harm."""
        axis = next(iter(varying(mask.shape) or self.factors), None)
        rest: dict[int | None, Node] = {own: x for own, x in self.factors.items() if own not in (None, axis)}
        factor = self.factors.get(axis, self.factors.get(None, build.const(1, F32)))
        return Factored(self.core, {**rest, axis: build.select(mask, factor, 0)})

    @property
    def node(self) -> Node:
        if not self.factors:
            return self.core
        x = build.cast(self.core, F32)
        for factor in self.factors.values():
            inside = _absorbed(x, factor)
            x = x * factor if inside is None else inside
        return x


def _absorbed(x: Node, factor: Node, depth: int = _DEEPEST) -> Node | None:
    """The product, if the vectors in `x` can take the factor: `(block * a + b) * c` is `block * (a * c) + b * c`."""
    if is_thin(x):
        return x * factor if is_thin(x * factor) else None
    parts = [_absorbed(arg, factor, depth - 1) for arg in x.args] if depth and x.op in (ops.ADD, ops.MUL) else [None]
    if x.op is ops.MUL:
        return next((part * other for part, other in zip(parts, x.args[::-1]) if part is not None), None)
    return None if parts[0] is None or parts[1] is None else parts[0] + parts[1]


def _hides_nan(mask: Node, x: Node) -> bool:
    """Whether a select is likely to be there for that purpose: it covers padding, or guards a division."""
    steps = postorder([x], within=lambda node: isinstance(node.op, ops.Elementwise) and not is_thin(node))
    return not reads_memory(mask) or any(node.op_as(ops.Elementwise).is_partial for node in steps)


@cached
def factored(x: Node) -> Factored:
    if is_thin(x) or not x.dtype.is_float or x.dtype.bits > 32:
        return Factored(x)
    if isinstance(x.op, ops.Cast) and x.dtype is F32 and x.args[0].dtype.is_narrow_float:
        return factored(x.args[0])
    if x.op is ops.MUL and x.dtype is F32:
        return _product(x)
    if x.op is ops.SELECT and is_thin(x.args[0]) and not is_cleared(x):
        condition, a, b = x.args
        for mask, chosen, other in ((condition, a, b), (~condition, b, a)):
            if constant(other) == 0 and chosen.shape == x.shape:
                inner = factored(chosen)
                if inner.core.dtype.is_narrow or not _hides_nan(mask, inner.core):
                    return inner.selected(mask)
    return Factored(x)


def _product(x: Node) -> Factored:
    blocks, vectors = [factored(arg) for arg in x.args if not is_thin(arg)], list(filter(is_thin, x.args))
    if not blocks:
        return Factored(x)
    core = blocks[0].core if vectors else build.cast(blocks[0].core, F32) * build.cast(blocks[1].core, F32)
    factors = [*(factor for block in blocks for factor in block.factors.values()), *vectors]
    return functools.reduce(Factored.times, factors, Factored(core)) if core.shape == x.shape else Factored(x)


def with_bare_operands(product: Node) -> Node:
    """A contraction whose 16-bit operands have given their factors to its result, or to the other operand."""
    *names, out = labels(product)
    operands, outside = [factored(x) for x in product.args[:2]], []
    args = list(product.args[:2])
    for side, other in ((0, 1), (1, 0)):
        own = operands[side]
        inner = {axis: x for axis, x in own.factors.items() if axis is not None and names[side][axis] not in out}
        has_room = not inner or operands[other].core.dtype is F32
        if not own.core.dtype.is_narrow or not own.factors or not has_room:
            continue
        args[side] = own.core
        outside += [relabelled(x, names[side], out) for axis, x in own.factors.items() if axis not in inner]
        for factor in inner.values():
            operands[other] = operands[other].times(relabelled(factor, names[side], names[other]))
            args[other] = operands[other].node
    bare = build.emit(product.op, *args, *product.args[2:])
    return functools.reduce(Factored.times, outside, Factored(bare)).node
