"""Turn each fold into a sweep that carries its summary, with one rescale a block where that is proved sound.

    top   = max(scores)                         top   = max(carried.top, max(scores))
    total = sum(exp(scores - top))      ->      total = carried.total * exp(carried.top - top) + sum(exp(scores - top))
    combine(carried, (top, total))

If the fold is additive (see `analysis.frames`), any reference point gives the same summary. At the running one, the
chunk's side of `combine` has the factor 1.

Every sweep also gets a guard, where the simplifier proves that a block in which a predicate is nowhere true changes
nothing. For a fold that means that the chunk's summary is the declared identity.

A fold of very many chunks is kept in levels (`rewriting.cascade`), so that its rounding does not grow with its length.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.analysis.frames import Additive, additive, only_picks, payload_at, without_terms
from lowering.analysis.lengths import longest
from lowering.analysis.predicates import candidates, differing, does_nothing, guards, is_worth_a_branch, saves_work
from lowering.analysis.work import estimate, share_of_partition
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.rewrite import Rewriter, Substitution, inline
from lowering.ops import control
from lowering.rewriting.cascade import Cascade
from lowering.schedule.sites import Scheduler


def _rebased_step(fold: Node, proof: Additive, carried: Sequence[Node]) -> list[Node]:
    (summarize, combine), sides = fold.regions, control.carried(fold)
    known = {own[0]: value for own, value in zip(sides, carried)} | {
        sides[k][1]: summarize.results[k] for k in proof.frame
    }
    joined = Substitution(known)
    step = {k: joined(combine.results[k]) for k in proof.frame}
    moved = Substitution(payload_at(fold, proof, step))
    for k in proof.payload:
        earlier = without_terms(combine.results[k], {sides[j][1] for j in proof.payload})
        assert earlier is not None
        step[k] = build.broadcast(joined(earlier) + moved(summarize.results[k]), carried[k].shape)
    return [step[k] for k in range(len(carried))]


def fold_guards(fold: Node, tried: Sequence[Node], notes: list[str]) -> list[Node]:
    """Of some predicates in `summarize`, those without which a chunk's summary is the identity."""
    summarize, obstacles = fold.regions[0], []

    def is_idle(known: Mapping[Node, Node]) -> bool:
        obstacles.append(differing(Substitution(known).all(summarize.results), control.initial(fold)))
        return not obstacles[-1]

    found = guards(tried, is_idle)
    if tried and not found and control.role(fold) is ops.Role.WRITTEN:
        name = control.fields(fold)[min(obstacles, key=len)[0]]
        what = f"field '{name}'" if name else "the summary"
        notes.append(
            f"{describe(tried[0])}: no block is skipped, since a masked block does not leave {what} at the identity"
        )
    return found


def describe(predicate: Node) -> str:
    source = predicate.source or next((arg.source for arg in predicate.args if arg.source), None)
    return f"the predicate at {source} ({source.text})" if source else "a predicate"


def guarded(predicates: Sequence[Node], step: build.Body, carried: Sequence[Node]) -> Sequence[Node] | None:
    if not predicates:
        return step()
    somewhere = functools.reduce(operator.and_, (build.reduce(predicate, ops.OR) for predicate in predicates))
    return build.branch(ops.HINT(somewhere), step, lambda: carried)


def _only_if_picked(field: Node) -> Node:
    """A reduction that a condition takes or leaves, as the place of a new maximum, is computed only when taken."""
    if field.op is not ops.SELECT or field.rank:
        return field
    condition, taken, otherwise = field.args
    if not isinstance(taken.op, ops.Reduce) or taken in postorder([condition]):
        return field
    return build.branch(condition, lambda: [taken], lambda: [otherwise])[0]


class _Lowering(Rewriter):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.machine, self.blocking, self.disabled = scheduler.machine, scheduler.blocking, scheduler.options.disabled

    def control(self, node: Node) -> Sequence[Node]:
        if isinstance(node.op, ops.Fold):
            return self.fold(node)
        if not isinstance(node.op, ops.Sweep) or control.is_grid(node):
            return super().control(node)
        (body,) = node.regions
        # An inner loop has a guard of its own, which sees the same predicates.
        is_innermost = not any(
            isinstance(own.op, ops.Counted) and control.role(own) is not ops.Role.SUM for own in body.nodes
        )
        is_idle = functools.partial(does_nothing, body, body.params[2:])
        predicates = guards(self.candidates(body) if is_innermost else (), is_idle)
        return self.sweep(node.args, body, predicates, node.op)

    def candidates(self, body: Region) -> list[Node]:
        pays = is_worth_a_branch if self.machine.matrix_rows else saves_work
        return [node for node in candidates(body) if pays(node, body)]

    def sweep(self, args: Sequence[Node], whole: Region, predicates: Sequence[Node], op: ops.Sweep) -> Sequence[Node]:
        predicates = [] if "project" in self.disabled else predicates
        inner = Region((), whole.effects, whole.results)
        body = build.region(whole.params, lambda *params: guarded(predicates, lambda: inline(inner, ()), params[2:]))
        role = ops.Role.CHUNK if op.role is ops.Role.WRITTEN else op.role
        return build.control(dataclasses.replace(op, role=role), self.all(args), [self.body(body)])

    def fold(self, node: Node) -> Sequence[Node]:
        length, step = node.args[0], node.op_as(ops.Fold).step
        has_products = any(isinstance(own.op, ops.Contract) for own in node.regions[0].nodes)
        if only_picks(node) or (self.machine.rounds_products and has_products):
            return self.in_levels(node, 1)
        chunks, one_chain = -(-longest(length) // step), self.blocking.longest_chain * step
        if share_of_partition(length) is None or not estimate(length) < one_chain < longest(length):
            return self.in_levels(node, chunks)
        # Nearly every row is short, and does not pay for the levels that a long one needs.
        ways = lambda: self.in_levels(node, 1), lambda: self.in_levels(node, chunks)
        return build.branch(self(length) <= one_chain, *ways, ops.If(likely=True))

    def in_levels(self, node: Node, chunks: int) -> Sequence[Node]:
        (summarize, combine), fields = node.regions, control.fields(node)
        cascade = Cascade(
            chunks, control.initial(node), lambda a, b: inline(combine, [*a, *b]), self.blocking.longest_chain
        )
        first, names = [*control.initial(node), *cascade.initial], (*fields, *cascade.names(fields))
        carried = [build.param(value.type, name=name.replace(".", "_")) for value, name in zip(first, names)]

        def step(*_: Node) -> list[Node]:
            effects = Region((), summarize.effects, tuple(self.step(node, carried[: len(fields)])))
            return cascade.advanced([*inline(effects, ()), *carried[len(fields) :]])

        whole = build.region([*summarize.params, *carried], step)
        predicates = fold_guards(node, self.candidates(summarize), self.notes)
        results = self.sweep([node.args[0], *first], whole, predicates, node.op_as(ops.Fold).as_sweep().named(names))
        return self.inline(build.region(carried, lambda *_: cascade.total(carried)), results)

    def step(self, fold: Node, carried: Sequence[Node]) -> list[Node]:
        proof = "re-basing is turned off" if "rebase" in self.disabled else additive(fold)
        if isinstance(proof, Additive) and proof.references:
            names = " and ".join(f"'{control.fields(fold)[reference.field]}'" for reference in proof.references)
            self.notes.append(f"the fold at {fold.source} is re-based on its running {names}: one rescale a block")
            return _rebased_step(fold, proof, carried)
        if isinstance(proof, str) and control.role(fold) is ops.Role.WRITTEN:
            self.notes.append(f"the fold at {fold.source} runs as written: {proof}")
        joined = inline(fold.regions[1], [*carried, *fold.regions[0].results])
        return [_only_if_picked(field) for field in joined] if self.machine.near_bytes else joined


def lower_folds(program: Program, scheduler: Scheduler) -> Program:
    return _Lowering(scheduler).program(program)
