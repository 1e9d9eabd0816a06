"""A block as a *core* times vectors and scalars, which can then be applied where that is cheapest.

These rewrites change the order of multiplications, and multiply by 0 where a select gave 0. So a result may be NaN or
infinite where it was not, and only a pass that notices this may use them.

Underflow would not be noticed. So a factor that could cause it is made NaN, by a test of the vector alone, and a factor
stays where it is if no such test would do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from lowering import build, ops
from lowering.analysis.exponents import growth
from lowering.analysis.matrices import is_thin, reads_memory
from lowering.analysis.rounding import is_cleared
from lowering.ir.nodes import Node, cached, constant, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import F32
from lowering.ops.contraction import labels, relabelled

_DEEPEST = 4
"""Steps that a factor goes into a block. Each is computed again if something else uses it too."""
_LEAST_NORMAL = 2.0**-126
_MOST_DELAYED = 2.0**24
"""Factors that come later than written scale up a denormal's rounding. Up to here it stays under the least normal."""
_LEAST_ADVANCED = 2.0**-12
"""A normal number that is scaled down by no more keeps the digits of TF32."""
_LEAST_OF_WEIGHTS = 2.0**-26
"""Of a factor that moves to an exponential, which is flushed near there anyway: the reciprocal of a very long sum."""


def _is_made_of(x: Node, is_part: Callable[[Node], bool]) -> bool:
    """Whether it multiplies, and picks among, only such parts."""
    if is_part(x):
        return True
    is_step = x.op in (ops.MUL, ops.SELECT) or isinstance(x.op, ops.View | ops.Broadcast)
    return is_step and all(_is_made_of(arg, is_part) for arg in x.args[x.op is ops.SELECT :])


def _is_flag(x: Node) -> bool:
    return _is_made_of(x, lambda part: constant(part) in (-1, 0, 1))


def _as_masked_scalar(x: Node) -> tuple[Node, Node] | None:
    """A flag and a scalar whose product is the vector."""
    if _is_flag(x) or not x.rank:
        return (x, build.const(1, F32)) if x.rank else (build.const(1, F32), x)
    if x.op is ops.SELECT and constant(x.args[2]) == 0 and (inner := _as_masked_scalar(x.args[1])):
        return build.select(x.args[0], inner[0], 0), inner[1]
    if x.op is ops.MUL and (a := _as_masked_scalar(x.args[0])) and (b := _as_masked_scalar(x.args[1])):
        return a[0] * b[0], joined(a[1], b[1])
    return None


def _is_exponential(x: Node) -> bool:
    """It may be masked, and scaled by a constant."""
    while x.op in (ops.MUL, ops.SELECT) and constant(x.args[-1]) is not None:
        x = x.args[-2]
    return bool(growth(x))


def _within(factor: Node, least: float = 0, most: float = math.inf) -> Node:
    """NaN where it is neither 0 nor of such a size."""
    if _is_flag(factor):
        return factor
    size = ops.ABS(factor)
    return build.select((size >= least) | build.equal(factor, 0) if least else size <= most, factor, math.nan)


def joined(a: Node, b: Node) -> Node:
    """The product of two factors, or NaN where it underflows."""
    if any(_is_flag(x) or abs(constant(x) or 0) >= 1 for x in (a, b)):
        return a * b
    is_sound = (ops.ABS(a * b) >= _LEAST_NORMAL) | build.equal(a, 0) | build.equal(b, 0)
    return build.select(is_sound, a * b, math.nan)


def _delayed(factors: Sequence[Node]) -> list[Node]:
    """Those that will multiply a step which the written order did not have."""
    count = sum(not _is_flag(factor) for factor in factors)
    return [_within(factor, most=_MOST_DELAYED ** (1 / max(count, 1))) for factor in factors]


def _is_spoiled(factors: Iterable[Node]) -> bool:
    """Whether a test is known to fail."""
    return any(math.isnan(constant(factor) or 0) for factor in factors)


@dataclass(frozen=True)
class Factored:
    core: Node
    """In f32, or in the 16 bits from which it was widened."""
    factors: Mapping[int | None, Node] = field(default_factory=dict)
    """At most one along each axis. A scalar, under None, stands only while there is no other."""

    def times(self, factor: Node) -> Factored:
        factors = dict(self.factors)
        axis = next(iter(varying(factor.shape) or factors), None)
        for own in dict.fromkeys((None, axis)):
            if own in factors:
                factor = joined(self.taken_last(own), factor)
                del factors[own]
        return Factored(self.core, {**factors, axis: factor})

    def taken_last(self, axis: int | None) -> Node:
        """One of the factors, to be applied after the others."""
        passed = list(self.factors.values())[list(self.factors).index(axis) + 1 :]
        return self.factors[axis] if all(map(_is_flag, passed)) else _delayed([self.factors[axis]])[0]

    def selected(self, mask: Node) -> Factored:
        """The mask picks among the factors, so that what they hold where it is false does no harm."""
        axis = next(iter(varying(mask.shape) or self.factors), None)
        rest: dict[int | None, Node] = {own: x for own, x in self.factors.items() if own not in (None, axis)}
        factor = self.taken_last(axis) if axis in self.factors else self.factors.get(None, build.const(1, F32))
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
        return joined(x, factor) if is_thin(x * factor) else None
    if depth and x.op is ops.ADD:
        a, b = (_absorbed(arg, factor, depth - 1) for arg in x.args)
        return None if a is None or b is None else a + b
    if not depth or x.op is not ops.MUL:
        return None
    for part, other in (x.args, x.args[::-1]):
        # A block is then scaled before `other` is applied. Only a scalar is so seldom tiny that a test of it pays.
        early = factor if is_thin(part) else _within(factor, least=_LEAST_ADVANCED)
        may_move = is_thin(part) or (_is_made_of(factor, lambda own: not own.rank) and not _is_spoiled([early]))
        if may_move and (inside := _absorbed(part, early, depth - 1)) is not None:
            return inside * other
    return None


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
    factors = [factor for block in blocks for factor in block.factors.values()]
    found = functools.reduce(Factored.times, [*factors, *vectors] if vectors else _delayed(factors), Factored(core))
    return found if core.shape == x.shape and not _is_spoiled(found.factors.values()) else Factored(x)


def with_bare_operands(product: Node) -> Node:
    """A contraction whose 16-bit operands have given their factors to its result, or to the other operand."""
    *names, out = labels(product)
    operands, outside = [factored(x) for x in product.args[:2]], []
    args = list(product.args[:2])
    for side, other in ((0, 1), (1, 0)):
        own = operands[side]
        inner = {axis: x for axis, x in own.factors.items() if axis is not None and names[side][axis] not in out}
        scalars = []
        for axis, factor in inner.items():
            inner[axis], scalar = _as_masked_scalar(factor) or (factor, build.const(1, F32))
            scalars += [scalar] * (constant(scalar) != 1)
        may_move = all(map(_is_flag, inner.values())) or _is_exponential(operands[other].core)
        has_room = not inner or (operands[other].core.dtype is F32 and may_move)
        if not own.core.dtype.is_narrow or not own.factors or not has_room:
            continue
        args[side] = own.core
        outside += scalars
        outside += [relabelled(x, names[side], out) for axis, x in own.factors.items() if axis not in inner]
        for factor in inner.values():
            moved = relabelled(_within(factor, least=_LEAST_OF_WEIGHTS), names[side], names[other])
            operands[other] = operands[other].times(moved)
            args[other] = operands[other].node
    bare = build.emit(product.op, *args, *product.args[2:])
    found = functools.reduce(Factored.times, _delayed(outside), Factored(bare))
    return product if _is_spoiled(found.factors.values()) else found.node
