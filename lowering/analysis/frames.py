"""Whether a fold is a plain sum once its chunks share one reference point.

A summary splits into a frame (fields combined only by max, min, or and select) and a payload. The fold is additive if
the payload scales by exp(c * d) when the frame's reference point moves by d, and `combine` only brings both sides to
the joint reference point and adds them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.ir.degree import STILL, Degree
from lowering.ir.nodes import Node, cached, constant, inputs, postorder
from lowering.ir.rewrite import Substitution, substitute
from lowering.ops import control

_PICKING = (ops.MAXIMUM, ops.MINIMUM, ops.OR, ops.AND, ops.NOT, ops.SELECT, ops.LT, ops.LE, ops.EQ, ops.STOP_GRADIENT)
_HUGE = 1e20


@dataclass(frozen=True)
class Additive:
    frame: tuple[int, ...]
    payload: tuple[int, ...]
    reference: int | None
    """The frame's field that the payload is relative to. A plain sum has none."""
    anchors: tuple[Node, ...]
    """The nodes of `summarize` that stand for that field: itself, or itself made finite."""
    scales: Mapping[int, float]
    regular: Mapping[int, bool]
    """The value of each boolean field of the frame in a summary that is not empty."""


class Regular(Substitution):
    """Assumes that the `watched` values are nearer 0 than `far`, which removes the guards for empty summaries."""

    def __init__(self, known: Mapping[Node, Node], watched: Iterable[Node], far: float) -> None:
        super().__init__(known)
        self.watched, self.far = set(watched), far

    def is_watched(self, node: Node) -> bool:
        if (
            isinstance(node.op, ops.View | ops.Broadcast)
            or node.op in (ops.ABS, ops.MAXIMUM, ops.MINIMUM, ops.STOP_GRADIENT)
        ) and node not in self.watched:
            return any(map(self.is_watched, node.args))
        return node in self.watched

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if new.op in (ops.LT, ops.LE, ops.EQ, ops.MAXIMUM, ops.MINIMUM) and new.args[0].dtype.is_float:
            if new.op is ops.EQ and new.args[0] is new.args[1] and self.is_watched(new.args[0]):
                return build.full(new.type, True)
            for side, other in ((0, 1), (1, 0)):
                extreme = constant(new.args[side])
                if extreme is None or abs(extreme) < self.far or not self.is_watched(new.args[other]):
                    continue
                if new.op in (ops.MAXIMUM, ops.MINIMUM):
                    return (
                        build.broadcast(new.args[other], new.shape) if (extreme < 0) == (new.op is ops.MAXIMUM) else new
                    )
                return build.full(new.type, new.op is not ops.EQ and (extreme < 0) == (side == 0))
        return new


def degrees(roots: Sequence[Node], moving: Mapping[Node, Degree], slightly: bool = False) -> list[Degree | None]:
    """How each root moves when the `moving` nodes do. If they move `slightly`, it is as a derivative sees it."""
    found: dict[Node, Degree | None] = dict(moving)
    for node in postorder(roots, inputs, lambda node: node not in moving):
        own = [found[value] for value in inputs(node)]
        known = [degree for degree in own if degree is not None]
        is_flat = slightly and (node.op is ops.STOP_GRADIENT or not any(type.dtype.is_float for type in node.types))
        if is_flat or all(degree == STILL for degree in own):
            found[node] = STILL
        else:
            found[node] = None if len(known) < len(own) else node.op.degree(node, *known[: len(node.args)])
    return [found[root] for root in roots]


def _only_picks(node: Node) -> bool:
    return node.op in _PICKING or isinstance(node.op, ops.Movement | ops.Param) or not node.free


def _frame_fields(fold: Node) -> list[int]:
    sides, results = control.carried(fold), fold.regions[1].results
    frame = [k for k, result in enumerate(results) if all(map(_only_picks, postorder([result])))]
    while True:
        allowed = {param for k in frame for param in sides[k]}
        closed = [k for k in frame if results[k].free & fold.regions[1].bound <= allowed]
        if closed == frame:
            return frame
        frame = closed


def only_picks(fold: Node) -> bool:
    """Whether `combine` only chooses among its operands' floats, and so rounds nothing."""
    frame = _frame_fields(fold)
    return all(k in frame for k, type in enumerate(fold.types) if type.dtype.is_float)


def unguarded(node: Node) -> Node:
    """A reference point, without what stands in for it in an empty summary."""
    while True:
        numbers = [constant(arg) for arg in node.args]
        if node.op is ops.STOP_GRADIENT:
            node = node.args[0]
        elif node.op is ops.SELECT and numbers[1:].count(None) == 1:
            node = node.args[1 + numbers[1:].index(None)]
        elif (
            node.op in (ops.MAXIMUM, ops.MINIMUM)
            and numbers.count(None) == 1
            and any(abs(x or 0) >= _HUGE for x in numbers)
        ):
            node = node.args[numbers.index(None)]
        else:
            return node


def _anchors(fold: Node, reference: int, payload: Sequence[int]) -> list[Node]:
    """The outermost uses of the reference field, guarded or not, on the way from the payload."""
    results = fold.regions[0].results
    core = unguarded(results[reference])

    def is_anchor(node: Node) -> bool:
        if node.regions or node.dtype is not core.dtype:
            return False
        inner = unguarded(node)
        return inner is core or (
            isinstance(inner.op, ops.View) and inner is not node and unguarded(inner.args[0]) is core
        )

    reached = postorder([results[k] for k in payload], lambda node: () if is_anchor(node) else inputs(node))
    return list(filter(is_anchor, reached))


def at_reference(anchor: Node, field: Node, value: Node, chunk: frozenset[Node]) -> Node:
    """What replaces an anchor when the reference `field` takes another `value`.

    The author's own guard stays, if it looks at nothing else in the `chunk`. Another gives way to a test for infinity.
    """
    core = unguarded(field)
    stand_in = build.param(core.type)
    (guard,) = substitute([anchor], {core: stand_in})
    if guard.free.isdisjoint(chunk):
        return substitute([guard], {stand_in: value})[0]
    inner = unguarded(anchor)
    value = build.select(build.equal(ops.ABS(value), math.inf), 0, value)
    return value if inner is core else build.view(value, inner.op_as(ops.View).dims)


def _scales(fold: Node, reference: int | None, payload: list[int], regular: dict[int, bool]) -> Additive | str:
    (summarize, combine), sides, names = fold.regions, control.carried(fold), control.fields(fold)
    frame = tuple(k for k in range(len(sides)) if k not in payload)
    flags = {param: build.full(param.type, value) for k, value in regular.items() for param in sides[k]}
    pair = () if reference is None else sides[reference]
    merged = Regular(flags, pair, _HUGE).all(combine.results)
    anchors, scales = [], dict.fromkeys(payload, 0.0)
    joined = [merged[k] for k in payload]
    if reference is not None:
        anchors = _anchors(fold, reference, payload)
        shifted = dict.fromkeys(anchors, Degree(shift=1))
        for k, degree in zip(payload, degrees([summarize.results[k] for k in payload], shifted)):
            if degree is None or degree.shift:
                return f"field '{names[k]}' does not scale with '{names[reference]}'"
            scales[k] = degree.scale
        if merged[reference].op not in (ops.MAXIMUM, ops.MINIMUM) or set(merged[reference].args) != set(pair):
            return f"field '{names[reference]}' is not combined by a maximum or a minimum"
        joint = build.param(pair[0].type)
        joined = substitute(
            joined,
            dict.fromkeys([merged[reference], build.emit(merged[reference].op, *merged[reference].args[::-1])], joint),
        )
        moves = [
            {pair[side]: Degree(shift=1), **{sides[k][side]: Degree(scale=scales[k]) for k in payload}}
            for side in (0, 1)
        ]
        for moving, expected in ((moves[0], 0), (moves[1], 0), ({joint: Degree(shift=1)}, 1)):
            for k, degree in zip(payload, degrees(joined, moving)):
                if degree is None or not degree.matches(Degree(scale=expected * scales[k])):
                    return f"combine does more to field '{names[k]}' than rescale and add it"
        joined = substitute(joined, {param: build.full(param.type, 0) for param in (*pair, joint)})
    for k, total in zip(payload, joined):
        if total.op is not ops.ADD or set(total.args) != set(sides[k]) or constant(control.initial(fold)[k]) != 0:
            return f"combine does not add field '{names[k]}'"
    return Additive(frame, tuple(payload), reference, tuple(anchors), scales, regular)


@cached
def additive(fold: Node) -> Additive | str:
    """The proof, or why there is none."""
    frame = _frame_fields(fold)
    payload = [k for k in range(len(fold.types)) if k not in frame]
    if not payload:
        return "no field is a sum"
    empty = [constant(value) for value in control.initial(fold)]
    regular = {k: not empty[k] for k in frame if isinstance(empty[k], bool)}
    outcome = _scales(fold, None, payload, regular)
    if isinstance(outcome, Additive):
        return outcome
    for reference in frame:
        if fold.types[reference].dtype.is_float and isinstance(
            outcome := _scales(fold, reference, payload, regular), Additive
        ):
            break
    return outcome


def payload_at(fold: Node, proof: Additive, frame: Mapping[int, Node]) -> dict[Node, Node]:
    """The substitution that makes `summarize` give its payload relative to another frame."""
    if proof.reference is None:
        return {}
    field = fold.regions[0].results[proof.reference]
    chunk = fold.regions[0].bound
    return {anchor: at_reference(anchor, field, frame[proof.reference], chunk) for anchor in proof.anchors}
