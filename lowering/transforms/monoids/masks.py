"""Spell out that the exponential of a masked score is zero, so that its block can be skipped.

    s = select(c, x, -1e30)                     seen = c | hint(is_exposed)
    top = max(s)                    ->          top = max(select(seen, s, -inf))
    weights = exp(s - top)                      weights = select(seen, exp(s - top), 0)

A row is *exposed* if its masked scores may count after all: if it sees nothing, or if bounds on its scores cannot show
that every masked one is so far below every other that its exponential underflows. Such a row is computed as written.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.exponents import growth, infinity, scores_of
from lowering.analysis.predicates import is_cheap
from lowering.ir.nodes import Node, Program, cached, constant, postorder
from lowering.ir.rewrite import Rewriter, replaced, substitute
from lowering.ir.shapes import varies
from lowering.ir.types import BOOL, F64, accumulator
from lowering.ops import strong
from lowering.ops.movement import unviewed
from lowering.transforms.monoids.magnitudes import Magnitudes, Unbounded
from lowering.transforms.monoids.peaks import Peak, is_extreme, outside_folds, peaks, row_values
from lowering.transforms.monoids.rows import over_axis

_UNDERFLOW, _UNDERFLOW_OF_F64 = 256, 1536
"""An exponent this far down gives zero, even after the least logarithm is taken off it."""


@dataclass(frozen=True)
class _Visibility:
    visible: Node
    if_visible: Mapping[Node, Node]
    if_hidden: Mapping[Node, Node]
    """Substitutions that give the score in either case, or a bound that errs towards the other case."""


@cached
def _booleans(x: Node) -> tuple[Node, ...]:
    """Those from which elementwise steps lead to a float, in the layout of that float."""
    if x.dtype is BOOL:
        return (x,) if x.rank else ()
    if x.dtype.is_float and isinstance(x.op, ops.Elementwise | ops.Broadcast):
        return tuple(dict.fromkeys(own for arg in x.args for own in _booleans(arg)))
    return tuple(build.view(own, x.op.dims) for own in _booleans(x.args[0])) if isinstance(x.op, ops.View) else ()


def _given(x: Node, known: Mapping[Node, Node]) -> Node:
    """`x` with other values for some of its elementwise parts, which are named in the layout of `x`."""

    @functools.cache
    def rebuilt(node: Node, dims: tuple[int | None, ...]) -> Node:
        placed = build.view(node, dims) if node.rank else node
        if placed in known:
            return known[placed]
        if isinstance(node.op, ops.View):
            return rebuilt(node.args[0], tuple(None if k is None else node.op.dims[k] for k in dims))
        if not node.rank or not node.dtype.is_float or not isinstance(node.op, ops.Elementwise | ops.Broadcast):
            return placed
        args = [rebuilt(arg, dims) for arg in node.args]
        return args[0] if isinstance(node.op, ops.Broadcast) else build.emit(node.op, *args)

    return build.broadcast(rebuilt(x, tuple(range(x.rank))), x.shape)


@cached
def _offsets(node: Node) -> tuple[float, float]:
    """The least and the greatest constant that a value seems to have added to it. It is a guess, and proves nothing."""
    if (number := constant(node)) is not None:
        return float(number), float(number)
    if node.op is ops.SELECT:
        lows, highs = zip(*map(_offsets, node.args[1:]))
        return min(lows), max(highs)
    factors = node.op.coefficients(node)
    if isinstance(node.op, ops.Cast | ops.Movement) or (not factors and _is_by_a_scalar(node, 1)):
        factors = (1,)
    elif not factors and node.op is ops.MUL and _is_by_a_scalar(node, 0):
        factors = (0, 1)
    ends = [sorted(factor * end for end in _offsets(arg)) for arg, factor in zip(node.args, factors or ()) if factor]
    return sum(low for low, _ in ends), sum(high for _, high in ends)


def _is_by_a_scalar(node: Node, position: int) -> bool:
    return node.op in (ops.MUL, ops.DIV) and not node.args[position].rank


def _gap(peak: Peak) -> float:
    """How far below the others a score underflows. Only a constant that lowers it by twice that can be shown to."""
    is_wide = any(node.dtype is F64 for node in peak.rates)
    return (_UNDERFLOW_OF_F64 if is_wide else _UNDERFLOW) / min(peak.rates.values())


def _conditions(scores: Node, far: float) -> Iterator[_Visibility]:
    """The masks that are booleans, whether they select a fill or are multiplied into an addend."""
    for node in filter(is_cheap, _booleans(scores)):
        cases = [{node: build.full(node.type, value)} for value in (False, True)]
        offsets = [_offsets(_given(scores, case))[1] for case in cases]
        for value in (False, True):
            if offsets[not value] < min(-far, offsets[value]):
                yield _Visibility(node if value else ~node, cases[value], cases[not value])


def _addends(scores: Node) -> Iterator[Node]:
    def terms(node: Node) -> tuple[Node, ...]:
        return node.args if node.op is ops.ADD or isinstance(node.op, ops.Cast | ops.Broadcast) else ()

    return (node for node in postorder([scores], terms) if not terms(node))


def _float_masks(scores: Node, axis: int, far: float) -> Iterator[_Visibility]:
    """The addends such as `(1 - mask) * -1e9`, whose mask is an array of numbers."""
    for addend in filter(is_cheap, _addends(scores)):
        product = unviewed(addend)
        factor = max(abs(constant(arg) or 0) for arg in product.args) if product.op is ops.MUL else 0
        if far <= factor < math.inf and varies(addend, axis):
            level = build.const(-factor / 2, addend.dtype)
            visible = ~(addend <= level)
            least = over_axis(build.select(visible, addend, 0), ops.MINIMUM, axis)
            yield _Visibility(visible, {addend: least}, {addend: level})


def _is_exposed(peak: Peak, masks: list[_Visibility]) -> Node:
    """Whether bounds fail to show that the masked scores of a row underflow. Doubling them covers all rounding."""
    magnitudes = Magnitudes(accumulator(peak.scores.dtype))

    def ends(known: Mapping[Node, Node]) -> tuple[Node, Node]:
        return magnitudes.of(_given(peak.scores, known), peak.axis)

    lowest = ends(functools.reduce(operator.or_, (dict(mask.if_visible) for mask in masks)))[0]
    highest = functools.reduce(ops.MAXIMUM, (ends(mask.if_hidden)[1] for mask in masks))
    return ~(highest < (ops.MINIMUM(lowest, 0) - _gap(peak)) * 2)


@dataclass(frozen=True)
class _Hiding:
    peak: Peak
    counted: Node
    """Where the scores are not -inf."""
    seen: Node
    """Where their exponentials are not zero."""


def _hiding(peak: Peak, finite_too: bool) -> _Hiding | None:
    far = 2 * _gap(peak)
    masks = list(_conditions(peak.scores, far))
    literal = [own for own in masks if infinity(_given(peak.scores, own.if_hidden)) < 0]
    masks = (masks or list(_float_masks(peak.scores, peak.axis, far))) if finite_too else literal
    is_exposed = build.const(False, BOOL)
    if len(masks) > len(literal):
        try:
            is_exposed = _is_exposed(peak, masks)
        except Unbounded:
            masks = literal
    if not masks:
        return None
    with build.setting(source=masks[0].visible.source):
        visible = functools.reduce(operator.and_, (mask.visible for mask in masks))
        is_exposed = is_exposed | ~over_axis(visible, ops.OR, peak.axis)
        seen = visible | ops.HINT(is_exposed)
    return _Hiding(peak, visible if len(masks) == len(literal) else seen, seen)


class _Hider(Rewriter):
    """Gives masked exponentials strong zeros, and spells those out as far as the next sums."""

    def __init__(self, program: Program, hidings: Sequence[_Hiding]) -> None:
        super().__init__()
        self.hidings = {node: own for own in hidings for node in (own.peak.extreme, *own.peak.rates)}
        self.following = {node for own in hidings for node in own.peak.rates}
        for node in outside_folds(program):
            pairs = (arg for arg in node.args if not isinstance(arg.op, ops.Reduction))
            if not node.regions and not self.following.isdisjoint(pairs):
                self.following.add(node)

    def visit(self, node: Node) -> Node:
        if (hiding := self.hidings.get(node)) is not None:
            scores = self(hiding.peak.scores)
            hidden = {scores: build.select(self(hiding.counted), scores, -math.inf)}
            if node is hiding.peak.extreme:
                return substitute([super().visit(node)], hidden)[0]
            rows = {own: own for own in self.all(row_values(node, hiding.peak))}
            return build.select(self(hiding.seen), substitute([super().visit(node)], rows | hidden)[0], 0)
        if node not in self.following or node.effect or not node.dtype.is_float:
            return super().visit(node)
        args = self.all(node.args)
        if isinstance(node.op, ops.Contract):
            masks = [strong.both(mask, strong.live(operand)) for operand, mask in zip(args[:2], args[2:])]
            return build.contract(node.op.spec, args[0], args[1], node.dtype, *masks)
        if node.op in (ops.MUL, ops.DIV):
            return (build.multiply if node.op is ops.MUL else build.divide)(*args)
        return self.remake(node, args)


def hidden(program: Program, is_finite_too: Callable[[Peak], bool]) -> Program:
    """The program with its masks spelt out: those of -inf, and for some peaks the finite ones too."""
    if any(node.op is ops.HINT for node in outside_folds(program)):
        return program
    found = (_hiding(peak, is_finite_too(peak)) for peak in peaks(program) if peak.function is ops.MAXIMUM)
    hidings = [own for own in found if own is not None]
    return _Hider(program, hidings).program(program) if hidings else program


def needless_hints(peak: Peak, pairs: Sequence[Node]) -> dict[Node, Node]:
    """Masks without their exposed rows, where the scores are -inf anyway. Relative to a finite top, they give zero."""
    found = {}
    for mask in (node for node in postorder(pairs) if node.op is ops.OR and node.args[1].op is ops.HINT):
        visible = mask.args[0]
        if constant(_given(peak.scores, {visible: build.full(visible.type, False)})) == -math.inf:
            found[mask] = build.broadcast(visible, mask.shape)
    return found


def with_masks_inside(program: Program) -> Program:
    """`select(c, exp(x - top), 0)` may as well take `select(c, x, fill)` for x, of which `top` is the maximum."""
    nodes, found = outside_folds(program), {}
    masked = [scores for scores in map(scores_of, filter(is_extreme, nodes)) if scores.op is ops.SELECT]
    for node in (node for node in nodes if node.op is ops.SELECT and growth(node.args[1])):
        condition, exponential, otherwise = node.args
        for scores in (own for own in masked if own.args[0] is condition and own.shape == node.shape):
            if exponential.args[0].op is ops.SUB and exponential.args[0].args[0] is scores.args[1]:
                gap = scores - exponential.args[0].args[1]
                found[node] = build.select(condition, build.emit(exponential.op, gap), otherwise)
    return replaced(program, found)
