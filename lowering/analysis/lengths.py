"""Bounds that hold in a valid call: what runs along an array, with no mask, is no longer than that array."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from lowering import build, ops
from lowering.analysis.guards import implied
from lowering.ir.intervals import lower, upper
from lowering.ir.nodes import Node, Program, Region, canonical_order, constant, postorder
from lowering.ir.rewrite import Substitution
from lowering.ir.types import Dim
from lowering.ops import control
from lowering.ops.access import access, indexed_shape
from lowering.simplify.linear import Linear, affine, linear

_DEEPEST = 5


def always_runs(node: Node) -> bool:
    """Whether a piece of control flow enters its first region in every call."""
    return isinstance(node.op, ops.Counted) and lower(control.length(node)) > 0


def _unconditional(region: Region) -> Iterator[Node]:
    """What every run of a region computes. A fold counts as entered: where it is not, its length is 0."""

    def needs(node: Node) -> tuple[Node, ...]:
        is_entered = isinstance(node.op, ops.Chunked) or always_runs(node)
        return node.operands + (node.regions[0].roots if is_entered else ())

    return postorder(region.roots, needs)


def _checked_indices(region: Region) -> Iterator[tuple[Node, int]]:
    """The indices that must be in bounds whenever the region runs, each with the most that its axis holds."""
    for node in _unconditional(region):
        if isinstance(node.op, ops.Memory | ops.Take) and constant(access(node)[0]) is True:
            yield from zip(access(node)[1], map(upper, indexed_shape(node)))


def most_steps(loop: Node, steps: Node) -> int:
    """A bound on the length of a `loop` or a `sweep`, whose position may walk along an array."""
    (region,), most = loop.regions, upper(steps)
    for index, length in _checked_indices(region):
        moving = linear(index).split(lambda atom: not atom.rank and not atom.free.isdisjoint(region.bound))[0]
        rest = linear(index).split(lambda atom: atom.rank > 0)[0]
        if list(moving.terms) == [region.params[0]] and all(affine(atom) for atom in rest.terms):
            most = min(most, length)
    return most


def capacities(body: Region) -> dict[Node, int]:
    """The runtime lengths that an array bounds, wherever they are used, more tightly than their own intervals do."""
    needed: dict[Node, float] = {}

    @functools.cache
    def visit(region: Region, outer: frozenset[tuple[Node, int]]) -> None:
        known = dict(outer)
        for index, most in _checked_indices(region):
            pattern = affine(index)
            for length in (index.shape[axis] for axis in pattern.steps) if pattern else ():
                if isinstance(length, Node):
                    known[length] = min(known.get(length, most), most)
        for node in postorder(region.roots, lambda node: node.operands):
            for length in node.lengths:
                needed[length] = max(needed.get(length, 0), known.get(length, math.inf))
            for inner in node.regions:
                visit(inner, frozenset(known.items()))

    if any(node.lengths for node in body.reached):
        visit(body, frozenset())
    return {length: int(most) for length, most in needed.items() if most < upper(length)}


class _LengthClamper(Substitution):
    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Bounded):
            return build.minimum(self(node.args[0]), node.op.capacity)
        return node if isinstance(node.op, ops.Load | ops.Result) else super().visit(node)


def longest(length: int | Node) -> int:
    """The most that a length can be in a valid call."""
    if isinstance(length, int):
        return length
    with build.setting(simplifying=True):
        return min(upper(length), upper(_LengthClamper()(length)))


def _greatest(form: Linear, depth: int) -> int:
    """An upper bound that looks into minima, maxima and quotients, whose operands may cancel with the other terms."""
    best = form.bounds[1]
    for atom, factor in form.terms.items() if depth else ():
        rest = form - Linear(0, {atom: factor})
        if atom.op in (ops.MINIMUM, ops.MAXIMUM):
            arms = [_greatest(rest + linear(arm) * factor, depth - 1) for arm in atom.args]
            best = min(best, min(arms) if (atom.op is ops.MINIMUM) == (factor > 0) else max(arms))
        elif atom.op is ops.FLOORDIV and (divisor := constant(atom.args[1]) or 0) > 0:
            # divisor * (x // divisor) lies between x - divisor + 1 and x.
            dividend = linear(atom.args[0]) - Linear(0 if factor > 0 else divisor - 1)
            best = min(best, _greatest(rest * divisor + dividend * factor, depth - 1) // divisor)
    return best


def proved_bound(length: Node) -> int:
    """The most that a length can be in any call: 64 for `min(start + 64, n) - start`, which intervals do not see."""
    return _greatest(linear(length), _DEEPEST)


def note_ends(program: Program) -> None:
    """Tell each counter where its loop ends. Whatever uses a counter stays inside that loop, so `is_under` may ask."""
    for node in program.body.reached:
        if isinstance(node.op, ops.Loop):
            node.regions[0].params[0].cache["end"] = node.args[1]


def _is_negative(form: Linear, depth: int) -> bool:
    if form.bounds[1] < 0 or not depth:
        return form.bounds[1] < 0
    # What depends on the innermost loop goes first, since its bound may cancel with the other terms.
    for atom, factor in sorted(form.terms.items(), key=lambda term: canonical_order(term[0]), reverse=True):
        rest = form - Linear(0, {atom: factor})
        if "end" in atom.cache and factor > 0:
            return _is_negative(rest + (linear(atom.cache["end"]) - Linear(1)) * factor, depth - 1)
        if atom.op in (ops.MINIMUM, ops.MAXIMUM) or (isinstance(atom.op, ops.Extent) and factor > 0):
            arms = [linear(arm) for arm in atom.args] + [Linear(1)] * isinstance(atom.op, ops.Extent)
            join = any if (atom.op is ops.MINIMUM) == (factor > 0) else all
            return join(_is_negative(rest + arm * factor, depth - 1) for arm in arms)
        if atom.op is ops.FLOORDIV and (divisor := constant(atom.args[1]) or 0) > 0:
            dividend = linear(atom.args[0]) - Linear(0 if factor > 0 else divisor - 1)
            return _is_negative(rest * divisor + dividend * factor, depth - 1)
    return False


def is_under(index: Node, length: Dim, valid: Node) -> bool:
    """Whether an index is less than a length wherever a mask holds."""
    if upper(index) < lower(length) or (isinstance(length, int) and constant(valid) is True):
        return upper(index) < lower(length)
    excess = linear(index) - linear(build.index(length))
    return any(_is_negative(excess + fact, 3 * _DEEPEST) for fact in (Linear(), *implied(valid)))
