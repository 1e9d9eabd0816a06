"""Spell out the masks of contractions, so that a back end sees only plain ones.

    contract(p, v, live = mask)      ->      if all(finite(v)): contract(p, v)
                                             else:              the same sum without its dead terms

A dead element is zero, so its terms vanish unless the other operand holds NaN or infinity. The test wraps the whole
block, which leaves the common path as it would be without the rule.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from lowering import build, ops
from lowering.analysis.placement import certain
from lowering.analysis.predicates import conjuncts
from lowering.ir.nodes import Node, Program, Region, constant
from lowering.ir.rewrite import ByRule, Rewriter, Substitution
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL
from lowering.ops.contraction import labels, relabelled, summed_labels
from lowering.passes.tiling.ties import in_order
from lowering.schedule.sites import Scheduler


def _is_finite(x: Node) -> Node:
    return ops.ABS(x) < math.inf


def _is_masked(node: Node) -> bool:
    return isinstance(node.op, ops.Contract) and any(constant(mask) is not True for mask in node.args[2:])


class _Selects(Rewriter):
    """A mask that the other operand or the result can carry needs no test."""

    def visit(self, node: Node) -> Node:
        if not _is_masked(node):
            return super().visit(node)
        args, (*own, out) = self.all(node.args), labels(node)
        outside = build.const(True, BOOL)
        for side, other in ((0, 1), (1, 0)):
            kept = build.const(True, BOOL)
            for part in conjuncts(args[2 + side]):
                used = {own[side][k] for k in varying(part.shape)}
                if used <= set(own[other]):
                    args[other] = build.select(relabelled(part, own[side], own[other]), args[other], 0)
                elif used <= set(out):
                    outside = outside & relabelled(part, own[side], out)
                else:
                    kept = kept & part
            args[2 + side] = kept
        return build.select(outside, self.remake(node, args), 0)


def term_by_term(node: Node) -> Node:
    (*own, out), summed = labels(node), summed_labels(node)
    operands = (relabelled(x, names, [*summed, *out]) for x, names in zip(node.args, own * 2))
    return build.reduce(node.op_as(ops.Contract).term(*operands), ops.ADD, range(len(summed)))


def in_a_loop(node: Node) -> Node:
    """One term at a time, each computed afresh from its loads, so that little is held."""
    return in_order(node, each=1)


def _by_counting(node: Node) -> Node:
    """Contract the finite parts. Count the live terms that are not finite, and sum the signs of the infinite ones."""

    def contract(a: Node, b: Node) -> Node:
        return build.contract(node.op_as(ops.Contract).spec, a, b, node.dtype)

    def number(mask: Node, like: Node) -> Node:
        return build.broadcast(build.select(mask, build.const(1, like.dtype), 0), like.shape)

    def sign(x: Node) -> Node:
        return number(x > 0, x) - number(x < 0, x)

    a, b, a_live, b_live = node.args
    clean = contract(*(build.select(_is_finite(x), x, 0) for x in (a, b)))
    count = contract(number(a_live, a), number(~_is_finite(b), b)) + contract(
        number(~_is_finite(a), a), number(b_live, b)
    )
    signs = contract(sign(a), build.select(_is_finite(b), 0, sign(b))) + contract(
        build.select(_is_finite(a), 0, sign(a)), sign(b)
    )
    unbounded = build.select(build.equal(ops.ABS(signs), count), signs * math.inf, math.nan)
    return build.select(count > 0, unbounded, clean)


def _plain(node: Node) -> Node:
    return build.contract(node.op_as(ops.Contract).spec, node.args[0], node.args[1], node.dtype)


def _is_safe(contractions: Sequence[Node]) -> Node:
    risky = dict.fromkeys(n.args[1 - k] for n in contractions for k in (0, 1) if constant(n.args[2 + k]) is not True)
    tests = (build.reduce(_is_finite(x), ops.AND) for x in risky if x.dtype.is_float)
    return functools.reduce(operator.and_, tests, build.const(True, BOOL))


class _Spelling(Substitution):
    def __init__(self, chosen: Sequence[Node], spell: Callable[[Node], Node]) -> None:
        super().__init__()
        self.chosen, self.spell = chosen, spell

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        return self.spell(new) if node in self.chosen and _is_masked(new) else new


class _Tests(Rewriter):
    def __init__(self, careful: Callable[[Node], Node]) -> None:
        super().__init__()
        self.careful = careful
        self.tested: set[Node] = set()

    def inline(self, region: Region, args: Sequence[Node]) -> list[Node]:
        nodes = certain(region)
        masked = [n for n in nodes if _is_masked(n) and (not region.params or not n.free.isdisjoint(region.bound))]
        masked = [node for node in masked if node not in self.memo and node not in self.tested]
        own = [node for node in nodes if not node.free.isdisjoint(region.bound)]
        if not masked or any(node.regions or (isinstance(node.op, ops.Load) and node.effect) for node in own):
            return super().inline(region, args)
        self.tested.update(masked)
        inner = Region((), region.effects, region.results)
        bodies = [lambda spell=spell: _Spelling(masked, spell).inline(inner, ()) for spell in (_plain, self.careful)]
        safe = _Spelling(masked, _plain)(_is_safe(masked))
        return super().inline(
            build.region(region.params, lambda *_: build.control(ops.If(likely=True), [safe], bodies)), args
        )

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if not _is_masked(new):
            return new
        return build.branch(_is_safe([new]), lambda: [_plain(new)], lambda: [self.careful(new)], ops.If(likely=True))[0]


def _unmasked(new: Rewriter, node: Node) -> Node | None:
    rebuilt = Rewriter.visit(new, node)
    return _plain(rebuilt) if _is_masked(rebuilt) else rebuilt


def strong_zero(program: Program, scheduler: Scheduler, careful: Callable[[Node], Node] = _by_counting) -> Program:
    """`careful` spells a masked contraction behind the test, in the way that costs the back end least."""
    if not any(map(_is_masked, program.body.reached)):
        return program
    if "strong_zero" in scheduler.options.disabled:
        return ByRule(_unmasked).program(program)
    return _Tests(careful).program(_Selects().program(program))
