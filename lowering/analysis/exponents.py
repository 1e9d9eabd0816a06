"""Which exponentials are taken relative to a maximum, as `exp(s - max(s))` is, and so cannot overflow.

All that is said here holds in the rows whose maximum is finite. A minimum serves as well, with the signs reversed.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from lowering import build, ops
from lowering.analysis.digits import Origins
from lowering.analysis.predicates import conditions
from lowering.ir.degree import Degree
from lowering.ir.nodes import Node, Program, constant, postorder
from lowering.ir.rewrite import Substitution
from lowering.ir.shapes import varying
from lowering.ops.reductions import reduces_by

TrueMasks = frozenset[Node]
"""Masks that are true at the element in question."""
Placing = tuple[int | None, ...]
"""For each dimension of a value, the axis of the exponential along which it lies."""


@dataclass(frozen=True)
class Relative:
    """An exponential is at most `exp(rate * (scores - extreme))`, once some logarithms leave its exponent."""

    extreme: Node
    rate: float
    is_less: bool
    """Whether it may be less, because what it subtracts may lie beyond the extreme."""
    logarithms: float
    """How many natural logarithms of row values the exponent adds or subtracts."""
    is_rounded: bool
    """Whether the two sides are rounded before they meet. For large scores the exponent may then pass 0."""
    is_detached: bool
    """Whether the scores reach it with another derivative than their own."""


class Regular(Substitution):
    """Assumes that the `watched` values are nearer 0 than `far`, which removes the guards for empty rows."""

    def __init__(self, known: Mapping[Node, Node], watched: Iterable[Node], far: float) -> None:
        super().__init__(known)
        self.watched, self.far = set(watched), far

    def is_watched(self, node: Node) -> bool:
        def sources(own: Node) -> tuple[Node, ...]:
            keeps_size = isinstance(own.op, ops.View | ops.Broadcast) or own.op in (ops.ABS, ops.STOP_GRADIENT)
            return own.args if keeps_size or own.op in (ops.MAXIMUM, ops.MINIMUM) else ()

        return not self.watched.isdisjoint(postorder([node], sources))

    def is_below(self, number: float, value: Node) -> bool | None:
        """Whether a number is known to lie below a value, or above it. None if neither is known."""
        return number < 0 if abs(number) >= self.far and self.is_watched(value) else None

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if new.op not in (ops.LT, ops.LE, ops.EQ, ops.MAXIMUM, ops.MINIMUM) or not new.args[0].dtype.is_float:
            return new
        if new.op is ops.EQ and new.args[0] is new.args[1] and self.is_watched(new.args[0]):
            return build.full(new.type, True)
        for side, number in enumerate(map(constant, new.args)):
            other = new.args[1 - side]
            if number is not None and (is_below := self.is_below(number, other)) is not None:
                if new.op in (ops.MAXIMUM, ops.MINIMUM):
                    return build.broadcast(other, new.shape) if is_below == (new.op is ops.MAXIMUM) else new
                return build.full(new.type, new.op is not ops.EQ and is_below == (side == 0))
        return new


def holds(mask: Node, known: TrueMasks) -> bool:
    def is_known(part: Node) -> bool:
        return part in known or (part.op is ops.SELECT and holds(part.args[0], known) and holds(part.args[1], known))

    return all(map(is_known, conditions(mask)))


def chosen(x: Node, known: TrueMasks) -> Node:
    """The arm of some selects that the masks pick."""
    while x.op is ops.SELECT and holds(x.args[0], known):
        x = x.args[1]
    return x


def growth(node: Node) -> float:
    """For an exponential, the natural logarithm of its base. For any other node, 0."""
    degree = node.op.degree(node, Degree(shift=1)) if len(node.args) == 1 else None
    return degree.scale if degree else 0.0


def sums_in_exponents(
    program: Program, is_wanted: Callable[[Node], object] = growth, kept: Container[Node] = ()
) -> set[Node]:
    """The float sums that the wanted exponentials are made from, through products and memory too, up to `kept` values.

    A softmax's own total is left out: its logarithm is too small for the last bits to matter.
    """
    origins, weights = Origins(program), filter(is_wanted, program.body.reached)

    def is_total(node: Node) -> bool:
        return any(map(growth, postorder(node.args, within=lambda x: isinstance(x.op, ops.Elementwise | ops.Movement))))

    reached = postorder(weights, origins, lambda node: node.dtype.is_float and node not in kept)
    return {x for x in reached if isinstance(x.op, ops.Contract) or (reduces_by(x, ops.ADD) and not is_total(x))}


def _logarithms(node: Node) -> float:
    """For a logarithm, how many natural ones it amounts to. For any other node, 0."""
    degree = node.op.degree(node, Degree(scale=1)) if len(node.args) == 1 else None
    return degree.shift if degree else 0.0


def scores_of(extreme: Node) -> Node:
    (x,) = extreme.args
    return x.args[0] if x.op is ops.STOP_GRADIENT else x


@dataclass(frozen=True)
class _Exponent:
    """A sum of multiples of the scores and of the extreme, of logarithms, and of unknowns that are not negative."""

    scores: float = 0.0
    extreme: float = 0.0
    logarithms: float = 0.0
    excesses: Mapping[tuple[Node, Placing], float] = field(default_factory=dict)
    """The factor of each unknown, by the step that adds it, such as `maximum(extreme, x)`."""
    is_rounded: bool = False
    is_detached: bool = False

    @property
    def is_top(self) -> bool:
        return (self.scores, self.extreme, self.logarithms, self.is_rounded) == (0, 1, 0, False)

    @property
    def is_balanced(self) -> bool:
        return math.isclose(self.scores, -self.extreme, rel_tol=1e-6)

    @property
    def signs(self) -> set[int]:
        """In which directions the unknowns move it."""
        return {1 if factor > 0 else -1 for factor in self.excesses.values() if factor}

    def __mul__(self, factor: float) -> _Exponent:
        return _Exponent(
            self.scores * factor,
            self.extreme * factor,
            self.logarithms * abs(factor),
            {step: own * factor for step, own in self.excesses.items()},
            self.is_rounded or (abs(factor) != 1 and not self.is_balanced),
            self.is_detached,
        )

    def __add__(self, other: _Exponent) -> _Exponent:
        total = _Exponent(
            self.scores + other.scores,
            self.extreme + other.extreme,
            self.logarithms + other.logarithms,
            {**self.excesses, **{step: own + self.excesses.get(step, 0) for step, own in other.excesses.items()}},
            self.is_rounded or other.is_rounded,
            self.is_detached or other.is_detached,
        )
        cancels = not self.excesses.keys().isdisjoint(other.excesses)
        return total if total.is_balanced and not cancels else replace(total, is_rounded=True)


class _ExponentReader:
    """Reads values as forms of one extreme and its scores."""

    def __init__(self, extreme: Node, known: TrueMasks, far: float) -> None:
        self.extreme, self.known, self.far = extreme, known, far
        self.scores, self.op = chosen(scores_of(extreme), known), extreme.op_as(ops.Reduce)
        self.read = functools.cache(self._read)

    def _read(self, node: Node, places: Placing) -> _Exponent | None:
        if node.rank and all(places[k] == k for k in varying(node.shape)) and node.rank == self.extreme.args[0].rank:
            node = chosen(node, self.known)
            if node is self.scores:
                return _Exponent(scores=1)
        if node is self.extreme:
            return _Exponent(extreme=1) if self.lines_up(node, places) else None
        if isinstance(node.op, ops.View):
            return self.read(node.args[0], _inner(node, places))
        if (factors := node.op.coefficients(node)) is not None:
            return self.sum(node, factors, places)
        if any(places[k] in self.op.axes for k in varying(node.shape)):
            return None
        if count := _logarithms(node):
            return _Exponent(logarithms=count)
        if node.op is self.op.combine:
            return self.raised(node, places)
        return self.guarded(node, places) if node.op is ops.SELECT else None

    def sum(self, node: Node, factors: Iterable[float], places: Placing) -> _Exponent | None:
        terms = [(self.read(arg, places), factor) for arg, factor in zip(node.args, factors) if factor]
        forms = [form * factor for form, factor in terms if form is not None]
        if len(forms) < len(terms):
            return None
        total = functools.reduce(operator.add, forms)
        detaches = any(form.scores for form in forms) and not node.op.is_linear(list(map(bool, factors)))
        return replace(total, is_detached=True) if detaches else total

    def tops(self, nodes: Iterable[Node], places: Placing) -> dict[Node, _Exponent]:
        return {node: form for node in nodes if (form := self.read(node, places)) is not None and form.is_top}

    def raised(self, node: Node, places: Placing) -> _Exponent | None:
        """The extreme, or something beyond it."""
        form = next(iter(self.tops(node.args, places).values()), None)
        sign = 1 if self.op.combine is ops.MAXIMUM else -1
        if form is None or any((constant(arg) or 0) * -sign >= self.far for arg in node.args):
            return form
        return replace(form, excesses={**form.excesses, (node, places): sign})

    def guarded(self, node: Node, places: Placing) -> _Exponent | None:
        condition, *arms = node.args
        tops = self.tops(arms, places)
        regular = Regular({}, [self.extreme, *tops], self.far)(condition)
        is_own = self.extreme not in postorder([condition], _steps) or self.tests_own_row(condition, places)
        if is_own and (taken := constant(regular)) is not None:
            return tops.get(arms[not taken])
        if self.is_somewhere(condition, places):
            return tops.get(arms[0])
        signs = {sign for form in tops.values() for sign in form.signs}
        if len(tops) < 2 or len(signs) > 1:
            return None
        return _Exponent(extreme=1, excesses={(node, places): sum(signs)})

    def tests_own_row(self, node: Node, places: Placing) -> bool:
        """Whether a condition takes the extreme only from the row in question."""
        reached = postorder([(node, places)], lambda slot: [(arg, _inner(*slot)) for arg in _steps(slot[0])])
        return all(self.lines_up(*slot) for slot in reached if slot[0] is self.extreme)

    def is_somewhere(self, flag: Node, places: Placing) -> bool:
        """Whether a flag says that the row has an element at which a known mask holds."""
        if isinstance(flag.op, ops.View):
            return self.is_somewhere(flag.args[0], _inner(flag, places))
        if flag.op is ops.OR:
            return any(self.is_somewhere(arg, places) for arg in flag.args)
        is_any = reduces_by(flag, ops.OR) and flag.args[0].rank == self.extreme.args[0].rank
        return is_any and self.lines_up(flag, places) and holds(flag.args[0], self.known)

    def lines_up(self, reduction: Node, places: Placing) -> bool:
        kept = [k for k in range(reduction.args[0].rank) if k not in reduction.op_as(ops.Reduce).axes]
        return all(kept[k] == places[k] for k in varying(reduction.shape))


def _steps(node: Node) -> tuple[Node, ...]:
    return node.args if isinstance(node.op, ops.Elementwise | ops.View | ops.Broadcast) else ()


def _inner(node: Node, places: Placing) -> Placing:
    """The places of a node's arguments."""
    if not isinstance(node.op, ops.View):
        return places
    return tuple(None if k is None else places[k] for k in node.op.inverse(node.args[0].rank))


def relatives(exponential: Node, known: TrueMasks = frozenset(), far: float = math.inf) -> Iterator[Relative]:
    """For each extreme that it is relative to. Rows whose extreme is as large as `far` are left aside."""
    if not (base := growth(exponential)):
        return
    for extreme in postorder(exponential.args, _steps):
        if not reduces_by(extreme, ops.MAXIMUM, ops.MINIMUM) or extreme.args[0].rank != exponential.rank:
            continue
        form = _ExponentReader(extreme, known, far).read(exponential.args[0], tuple(range(exponential.rank)))
        if form is None or not form.is_balanced or 1 in form.signs:
            continue
        if form.scores > 0 if reduces_by(extreme, ops.MAXIMUM) else form.scores < 0:
            rate, logarithms = form.scores * base, form.logarithms * base
            yield Relative(extreme, rate, bool(form.signs), logarithms, form.is_rounded, form.is_detached)


def infinity(x: Node, hidden: Node | None = None) -> int:
    """1 or -1 if each element is that infinity or NaN, wherever the mask `hidden` is false. Otherwise 0."""

    @functools.cache
    def sign(node: Node, mask: Node | None) -> int:
        if not node.dtype.has_infinity:
            return 0
        if (number := constant(node)) is not None:
            return (number == math.inf) - (number == -math.inf)
        if isinstance(node.op, ops.Movement | ops.Cast):
            return sign(node.args[0], mask if isinstance(node.op, ops.Broadcast | ops.Cast) else None)
        if node.op is ops.SELECT:
            condition, taken, otherwise = node.args
            is_hidden = mask is not None and mask in conditions(condition)
            return sign(otherwise, mask) if is_hidden or sign(taken, mask) == sign(otherwise, mask) else 0
        pairs = zip(node.args, node.op.coefficients(node) or ())
        signs = {sign(arg, mask) * (1 if factor > 0 else -1) for arg, factor in pairs if factor} - {0}
        return signs.pop() if len(signs) == 1 else 0

    return sign(x, hidden)
