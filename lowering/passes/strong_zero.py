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

from lowering.analysis.placement import certain
from lowering.analysis.predicates import conjuncts
from lowering.ir import build
from lowering.ir.nodes import Node, Program, Region, constant, postorder
from lowering.ir.rewrite import Rewriter, Substitution
from lowering.ir.shapes import label_sizes, labels, summed_labels, varying
from lowering.ir.types import BOOL
from lowering.options import Options
from lowering.rewriting.slicing import gather
from lowering.targets import Target


def _relabelled(x: Node, own: str, wanted: Sequence[str]) -> Node:
    return build.view(x, (own.index(k) if k in own else None for k in wanted)) if x.rank else x


def _is_finite(x: Node) -> Node:
    return build.apply("abs", x) < math.inf


def _is_masked(node: Node) -> bool:
    return node.op == "contract" and any(constant(mask) is not True for mask in node.args[2:])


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
                    args[other] = build.select(_relabelled(part, own[side], own[other]), args[other], 0)
                elif used <= set(out):
                    outside = outside & _relabelled(part, own[side], out)
                else:
                    kept = kept & part
            args[2 + side] = kept
        return build.select(outside, self.remake(node, args), 0)


def _term_by_term(node: Node) -> Node:
    *own, out = labels(node)
    order = [*(label for label in own[0] if label not in out), *out]
    a, b, a_live, b_live = (_relabelled(x, names, order) for x, names in zip(node.args, own * 2))
    terms = build.select(a_live & b_live, build.cast(a, node.dtype) * build.cast(b, node.dtype), 0)
    return build.reduce(terms, "add", range(len(order) - len(out)))


def _in_a_loop(node: Node) -> Node:
    """One term at a time, each computed afresh from its loads, so that little is held."""
    (*own, out), sizes = labels(node), label_sizes(node)

    def add(summed: Sequence[str], known: dict[str, Node], total: Node) -> Sequence[Node]:
        if summed:
            return build.loop(0, sizes[summed[0]], [total], lambda k, x: add(summed[1:], {**known, summed[0]: k}, x))
        picks = known | {label: build.coordinate(node.shape, k) for k, label in enumerate(out)}
        a, b, a_live, b_live = (gather(x, [picks[k] for k in names], node.rank) for x, names in zip(node.args, own * 2))
        return [total + build.select(a_live & b_live, build.cast(a, node.dtype) * build.cast(b, node.dtype), 0)]

    return add(summed_labels(node), {}, build.full(node.type, 0))[0]


def _by_counting(node: Node) -> Node:
    """Contract the finite parts. Count the live terms that are not finite, and sum the signs of the infinite ones."""

    def contract(a: Node, b: Node) -> Node:
        return build.contract(node.attrs["spec"], a, b, node.dtype)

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
    unbounded = build.select(build.equal(build.apply("abs", signs), count), signs * math.inf, math.nan)
    return build.select(count > 0, unbounded, clean)


def _plain(node: Node) -> Node:
    return build.contract(node.attrs["spec"], node.args[0], node.args[1], node.dtype)


def _is_safe(contractions: Sequence[Node]) -> Node:
    risky = dict.fromkeys(n.args[1 - k] for n in contractions for k in (0, 1) if constant(n.args[2 + k]) is not True)
    tests = (build.reduce(_is_finite(x), "and") for x in risky if x.dtype.is_float)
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
        if not masked or any(node.regions or (node.op == "load" and node.effect) for node in own):
            return super().inline(region, args)
        self.tested.update(masked)
        inner = Region((), region.effects, region.results)
        bodies = [lambda spell=spell: _Spelling(masked, spell).inline(inner, ()) for spell in (_plain, self.careful)]
        safe = _Spelling(masked, _plain)(_is_safe(masked))
        return super().inline(build.region(region.params, lambda *_: build.branch(safe, *bodies, likely=True)), args)

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if not _is_masked(new):
            return new
        return build.branch(_is_safe([new]), lambda: [_plain(new)], lambda: [self.careful(new)], likely=True)[0]


class _Unmasked(Rewriter):
    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        return _plain(new) if _is_masked(new) else new


def strong_zero(program: Program, target: Target, options: Options) -> Program:
    if not any(map(_is_masked, postorder(program.body.roots))):
        return program
    if "strong_zero" in options.disabled:
        return _Unmasked().program(program)
    careful = _in_a_loop if target.small_branches else _term_by_term if target.fuses_reductions else _by_counting
    return _Tests(careful).program(_Selects().program(program))
