"""Turn each fold into a sweep that carries its summary, with one rescale a block where that is proved sound.

    top   = max(scores)                         top   = max(carried.top, max(scores))
    total = sum(exp(scores - top))      ->      total = carried.total * exp(carried.top - top) + sum(exp(scores - top))
    combine(carried, (top, total))

If the fold is additive (see `analysis.frames`), any reference point gives the same summary. At the running one, the
chunk's side of `combine` has the factor 1.

Every sweep also gets a guard, where the simplifier proves that a block in which a predicate is nowhere true changes
nothing. For a fold that means that the chunk's summary is the declared identity.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence

from lowering.analysis.frames import Additive, additive, payload_at
from lowering.analysis.predicates import candidates, guards
from lowering.ir import build, control
from lowering.ir.nodes import Node, Program, Region, constant
from lowering.ir.rewrite import Rewriter, Substitution, inline
from lowering.options import Options
from lowering.targets import Target


def _without(node: Node, zeros: set[Node]) -> Node | None:
    """A sum without its terms in `zeros`; None if no term is left. `additive` has shown that it is linear in them."""
    if node in zeros or constant(node) == 0:
        return None
    if node.free.isdisjoint(zeros):
        return node
    parts = [_without(arg, zeros) for arg in node.args]
    if node.op == "add" and None in parts:
        return parts[0] if parts[1] is None else parts[1]
    if None in parts and (node.op != "select" or parts[1:] == [None, None]):
        return None
    args = [build.const(0, arg.dtype) if part is None else part for arg, part in zip(node.args, parts)]
    return build.broadcast(build.emit(node.op, *args, **node.attrs), node.shape)


def _rebased_step(fold: Node, proof: Additive, carried: Sequence[Node]) -> list[Node]:
    (summarize, combine), sides = fold.regions, control.carried(fold)
    known = {own[0]: value for own, value in zip(sides, carried)} | {
        sides[k][1]: summarize.results[k] for k in proof.frame
    }
    joined = Substitution(known)
    step = {k: joined(combine.results[k]) for k in proof.frame}
    moved = Substitution(payload_at(fold, proof, step))
    for k in proof.payload:
        earlier = _without(combine.results[k], {sides[j][1] for j in proof.payload})
        assert earlier is not None
        step[k] = build.broadcast(joined(earlier) + moved(summarize.results[k]), carried[k].shape)
    return [step[k] for k in range(len(carried))]


def _differing(values: Sequence[Node], expected: Sequence[Node]) -> list[int]:
    return [
        k
        for k, (a, b) in enumerate(zip(values, expected))
        if a is not b and (constant(a) is None or constant(a) != constant(b))
    ]


def fold_guards(fold: Node, notes: list[str]) -> list[Node]:
    """The predicates, in terms of `summarize`'s parameters, without which a chunk's summary is the identity."""
    summarize, obstacles = fold.regions[0], []

    def is_idle(known: Mapping[Node, Node]) -> bool:
        obstacles.append(_differing(Substitution(known).all(summarize.results), control.initial(fold)))
        return not obstacles[-1]

    tried = candidates(summarize)
    found = guards(tried, is_idle)
    if tried and not found and "role" not in fold.attrs:
        name = fold.attrs["fields"][min(obstacles, key=len)[0]]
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
    somewhere = functools.reduce(operator.and_, (build.reduce(predicate, "or") for predicate in predicates))
    return build.branch(build.apply("hint", somewhere), step, lambda: carried)


class _Lowering(Rewriter):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.disabled = options.disabled

    def control(self, node: Node) -> Sequence[Node]:
        if node.op not in ("fold", "sweep") or node.attrs.get("grid"):
            return super().control(node)
        (first, *_), attrs = node.regions, dict(node.attrs)
        if node.op == "sweep":
            # An inner loop has a guard of its own, which sees the same predicates.
            is_innermost = not any(
                own.op in ("sweep", "fold", "loop") and own.attrs.get("role") != "sum" for own in first.nodes
            )
            whole, predicates = (
                first,
                guards(candidates(first) if is_innermost else (), functools.partial(_is_idle, first)),
            )
        else:
            carried = [
                build.param(type, name=name.replace(".", "_")) for type, name in zip(node.types, attrs["fields"])
            ]
            whole = Region((*first.params, *carried), (), tuple(self.step(node, carried)))
            predicates = fold_guards(node, self.notes)
        predicates = [] if "project" in self.disabled else predicates
        attrs.setdefault("role", "chunk")
        inner = Region((), whole.effects, whole.results)
        body = build.region(whole.params, lambda *params: guarded(predicates, lambda: inline(inner, ()), params[2:]))
        return build.control("sweep", self.all(node.args), [self.body(body)], **attrs)

    def step(self, fold: Node, carried: Sequence[Node]) -> list[Node]:
        proof = "re-basing is turned off" if "rebase" in self.disabled else additive(fold)
        if isinstance(proof, Additive) and proof.reference is not None:
            name = fold.attrs["fields"][proof.reference]
            self.notes.append(f"the fold at {fold.source} is re-based on its running '{name}': one rescale a block")
            return _rebased_step(fold, proof, carried)
        if isinstance(proof, str) and "role" not in fold.attrs:
            self.notes.append(f"the fold at {fold.source} runs as written: {proof}")
        return inline(fold.regions[1], [*carried, *fold.regions[0].results])


def _is_idle(body: Region, known: Mapping[Node, Node]) -> bool:
    trial = build.region((), lambda: inline(Region((), body.effects, body.results), (), known))
    return not trial.effects and not _differing(trial.results, body.params[2:])


def lower_folds(program: Program, target: Target, options: Options) -> Program:
    return _Lowering(options).program(program)
