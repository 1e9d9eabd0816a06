"""Whether a fold is a plain sum once its chunks share one reference point.

A summary splits into a frame (fields combined only by max, min, or and select) and a payload. The fold is additive if
the payload scales by exp(c * d) when the frame's reference point moves by d, and `combine` only brings both sides to
the joint reference point and adds them. A fold may have several reference points, as two softmaxes do: each is then
moved by itself.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.exponents import Regular
from lowering.analysis.motion import AT_REST, Motion, applied, motions, shifted
from lowering.ir.nodes import Node, cached, constant, inputs, postorder
from lowering.ir.rewrite import substitute
from lowering.ir.types import BOOL
from lowering.ops import control

HUGE = 1e20
"""A constant this large, beside a reference point, stands for an empty summary."""


@dataclass(frozen=True)
class ReferencePoint:
    """A field of the frame that the payload is relative to."""

    field: int
    anchors: tuple[Node, ...]
    """The nodes of `summarize` that stand for that field: itself, or itself made finite."""
    payload: Mapping[int, Motion]
    """How each field of the payload scales."""


@dataclass(frozen=True)
class Additive:
    frame: tuple[int, ...]
    payload: tuple[int, ...]
    references: tuple[ReferencePoint, ...]
    """A plain sum has none."""
    regular: Mapping[int, bool]
    """The value of each boolean field of the frame in a summary that is not empty."""


def _only_picks(node: Node) -> bool:
    is_test = isinstance(node.op, ops.Elementwise) and node.dtype is BOOL
    return node.op.picks or is_test or isinstance(node.op, ops.Param) or not node.free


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
    numbers = [constant(arg) for arg in node.args]
    if node.op is ops.STOP_GRADIENT:
        return unguarded(node.args[0])
    if node.op is ops.SELECT and numbers[1:].count(None) == 1:
        return unguarded(node.args[numbers.index(None, 1)])
    is_clamp = node.op in (ops.MAXIMUM, ops.MINIMUM) and numbers.count(None) == 1
    return unguarded(node.args[numbers.index(None)]) if is_clamp and any(abs(x or 0) >= HUGE for x in numbers) else node


def _stands_for(node: Node, core: Node) -> bool:
    if node.regions or node.dtype is not core.dtype:
        return False
    inner = unguarded(node)
    return inner is core or (isinstance(inner.op, ops.View) and inner is not node and unguarded(inner.args[0]) is core)


def _anchors(fold: Node, fields: Sequence[int], payload: Sequence[int]) -> dict[Node, int]:
    """The outermost uses of some fields, guarded or not, on the way from the payload. With each, its field."""
    results = fold.regions[0].results
    cores = {field: unguarded(results[field]) for field in fields}

    def field_of(node: Node) -> int | None:
        return next((field for field, core in cores.items() if _stands_for(node, core)), None)

    reached = postorder([results[k] for k in payload], lambda node: inputs(node) if field_of(node) is None else ())
    return {node: field for node in reached if (field := field_of(node)) is not None}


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


def _shift_of(anchor: Node, field: Node) -> Motion:
    """How an anchor moves with its field."""
    inner = unguarded(anchor)
    return shifted(field) if inner is unguarded(field) else applied(inner, [shifted(field)]) or AT_REST


def _references(fold: Node, fields: Sequence[int], payload: Sequence[int]) -> list[ReferencePoint] | str:
    """How `summarize` scales the payload with each of these fields."""
    results, names = fold.regions[0].results, control.fields(fold)
    if len({unguarded(results[field]) for field in fields}) < len(fields):
        return "two reference points are one value"
    anchors, found = _anchors(fold, fields, payload), []
    for field in fields:
        moving = {
            anchor: _shift_of(anchor, results[field]) if own == field else AT_REST for anchor, own in anchors.items()
        }
        scales = {}
        for k, motion in zip(payload, motions([results[k] for k in payload], moving)):
            if motion is None or motion.degree.shift:
                return f"field '{names[k]}' does not scale with '{names[field]}'"
            scales[k] = motion
        found.append(ReferencePoint(field, tuple(anchor for anchor, own in anchors.items() if own == field), scales))
    return found


def _fault_in_combine(fold: Node, proof: Additive) -> str | None:
    """Where `combine` does anything but bring both sides to the joint reference points, and add them."""
    sides, names = control.carried(fold), control.fields(fold)
    flags = {param: build.full(param.type, value) for k, value in proof.regular.items() for param in sides[k]}
    points = [param for reference in proof.references for param in sides[reference.field]]
    merged = Regular(flags, points, HUGE).all(fold.regions[1].results)
    joints: dict[Node, Node] = {}
    for reference in proof.references:
        extreme = merged[reference.field]
        if extreme.op not in (ops.MAXIMUM, ops.MINIMUM) or set(extreme.args) != set(sides[reference.field]):
            return f"field '{names[reference.field]}' is not combined by a maximum or a minimum"
        joints[extreme] = joints[build.emit(extreme.op, *extreme.args[::-1])] = build.param(extreme.type)
    totals = substitute([merged[k] for k in proof.payload], joints)

    for reference in proof.references:
        earlier, later = (
            {point: shifted(point)} | {sides[k][side]: motion for k, motion in reference.payload.items()}
            for side, point in enumerate(sides[reference.field])
        )
        joint = joints[merged[reference.field]]
        for moving in (earlier, later, {joint: shifted(joint)}):
            for k, motion in zip(proof.payload, motions(totals, moving)):
                if motion is None or not motion.matches(reference.payload[k] if joint in moving else AT_REST):
                    return f"combine does more to field '{names[k]}' than rescale and add it"

    at_zero = {param: build.full(param.type, 0) for param in (*points, *joints.values())}
    for k, total in zip(proof.payload, substitute(totals, at_zero)):
        if total.op is not ops.ADD or set(total.args) != set(sides[k]) or constant(control.initial(fold)[k]) != 0:
            return f"combine does not add field '{names[k]}'"
    return None


def _candidates(fold: Node, frame: Sequence[int], payload: Sequence[int]) -> list[list[int]]:
    """Which fields could be the reference points: none, any one, or all that `combine` rescales by."""
    sides, combine = control.carried(fold), fold.regions[1]
    floats = [k for k in frame if fold.types[k].dtype.is_float]
    used = [k for k in floats if any(sides[k][0] in combine.results[j].free for j in payload)]
    return [[], *([k] for k in floats), *([used] if len(used) > 1 else [])]


@cached
def additive(fold: Node) -> Additive | str:
    """The proof, or why there is none."""
    frame = tuple(_frame_fields(fold))
    payload = tuple(k for k in range(len(fold.types)) if k not in frame)
    if not payload:
        return "no field is a sum"
    empty = [constant(value) for value in control.initial(fold)]
    regular = {k: not empty[k] for k in frame if isinstance(empty[k], bool)}
    for fields in _candidates(fold, frame, payload):
        references = _references(fold, fields, payload)
        if isinstance(references, str):
            fault = references
            continue
        proof = Additive(frame, payload, tuple(references), regular)
        if (found := _fault_in_combine(fold, proof)) is None:
            return proof
        fault = found
    return fault


def payload_at(fold: Node, proof: Additive, frame: Mapping[int, Node]) -> dict[Node, Node]:
    """The substitution that makes `summarize` give its payload relative to another frame."""
    summarize = fold.regions[0]
    return {
        anchor: at_reference(anchor, summarize.results[reference.field], frame[reference.field], summarize.bound)
        for reference in proof.references
        for anchor in reference.anchors
    }


def without_terms(node: Node, zeros: set[Node]) -> Node | None:
    """A sum without its terms in `zeros`; None if no term is left. It is linear in them if the fold is additive."""
    if node in zeros or constant(node) == 0:
        return None
    if node.free.isdisjoint(zeros):
        return node
    parts = [without_terms(arg, zeros) for arg in node.args]
    if node.op is ops.ADD and None in parts:
        return parts[0] if parts[1] is None else parts[1]
    if None in parts and (node.op is not ops.SELECT or parts[1:] == [None, None]):
        return None
    args = [build.const(0, arg.dtype) if part is None else part for arg, part in zip(node.args, parts)]
    return build.broadcast(build.emit(node.op, *args), node.shape)
