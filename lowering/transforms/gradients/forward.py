"""Forward differentiation: every active value gets a tangent beside it, and every active buffer a twin.

A fold's tangents are more fields of the same fold: differentiating a monoid gives a monoid.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import F32, Buffer
from lowering.limits import no_collection
from lowering.ops import control
from lowering.ops.elementwise import or_zeros, widened
from lowering.rewriting.pruning import prune
from lowering.transforms.gradients import extremes
from lowering.transforms.gradients.activity import Activity, scatters_in_order
from lowering.transforms.gradients.custom import with_rules_spent
from lowering.transforms.gradients.loops import CHUNKS
from lowering.transforms.gradients.steps import as_loop


class _Forward(Rewriter):
    def __init__(self, activity: Activity, twins: dict[Buffer, Buffer], unread: set[Buffer]) -> None:
        super().__init__()
        self.activity, self.twins, self.unread = activity, twins, unread
        self.tangents: dict[Node, Node] = {}
        self.fields: dict[Node, dict[int, Node]] = {}

    def tangent(self, node: Node) -> Node:
        new = self(node)
        return or_zeros(self.tangents[node] if node in self.activity else None, new)

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Store):
            twin = self.twins.get(buffer_of(node))
            if twin:
                tangent, (valid, *indices) = self.tangent(node.args[0]), self.all(node.args[1:])
                build.store(twin, indices, build.cast(tangent, twin.dtype), valid, node.op.combine)
            return node if buffer_of(node) in self.unread else super().visit(node)
        new = super().visit(node)
        if node in self.activity:
            self.tangents[node] = build.broadcast(or_zeros(self.derivative(node, new), new), new.shape)
        return new

    def derivative(self, node: Node, new: Node) -> Node | None:
        if isinstance(node.op, ops.Result):
            return self.fields[node.args[0]][node.op.index]
        args = self.all(node.args)
        if isinstance(node.op, ops.Load):
            return widened(build.load(self.twins[node.op.buffer], args[1:], args[0]))
        return node.op.tangent(args, new, [self.tangents[arg] if arg in self.activity else None for arg in node.args])

    def merge_ties(self, extreme: Node, ties: dict[Node, Node]) -> Node:
        """Gives the extreme of two summaries its tangent, and returns its count."""
        counts, tangents = [ties[side] for side in extreme.args], [self.tangent(side) for side in extreme.args]
        sides = self.all(extreme.args)
        count, self.tangents[extreme] = extremes.shared_by_count(self(extreme), sides, counts, tangents)
        return count

    def control(self, node: Node) -> Sequence[Node]:
        active, carried, count = self.activity.fields(node), control.carried(node), len(node.types)
        counted = extremes.running_extremes(node, active)

        def doubled(region: Region) -> build.Body:
            def body(*params: Node) -> list[Node]:
                given, values = iter(params), []
                ties: dict[Node, Node] = {}
                for old in region.params:
                    values.append(next(given))
                    if carried and old in carried[-1]:  # the tangents follow each full set of carried values
                        side = carried[-1].index(old)
                        self.tangents.update((carried[k][side], next(given)) for k in active)
                        ties.update((carried[k][side], next(given)) for k in counted)
                self.memo.update(zip(region.params, values))
                merged = [self.merge_ties(region.results[k], ties) for k in counted if ties]
                self.effects(region)
                changes = [self.tangent(region.results[k]) for k in active] if region in control.yielding(node) else []
                counts = merged or [extremes.count_ties(region.results[k], self) for k in counted]
                return [*self.all(region.results), *changes, *counts]

            return body

        op, names = node.op_as(ops.Control), control.fields(node)
        if op.fields:
            op = op.named([*names, *("d_" + names[k] for k in active), *("ties_" + names[k] for k in counted)])
        initial = [self.tangent(control.initial(node)[k]) for k in active if not isinstance(node.op, ops.If)]
        initial += [build.broadcast(build.const(0, F32), self(control.initial(node)[k]).shape) for k in counted]
        if is_by_chunk := extremes.shares_by_chunk(node, active):
            # Its tangents depend on its chunks. So those are fixed and run in order, and all its copies agree.
            op = dataclasses.replace(node.op_as(ops.Fold), fields=op.fields, step=CHUNKS[0])
        results = build.control(op, [*self.all(node.args), *initial], list(map(doubled, node.regions)))
        if is_by_chunk and isinstance(results[0].op, ops.Result):
            results = build.results(as_loop(results[0].args[0], skips=True))
        self.fields[node] = dict(zip(active, results[count:]))
        return results[:count]


@no_collection()
def tangent_program(program: Program, active: Sequence[bool]) -> Program:
    """From the inputs and the active ones' tangents, to the tangents of the float outputs."""
    chosen = [buffer for buffer, own in zip(program.inputs, active) if own]
    program = scatters_in_order(with_rules_spent(prune(program), chosen), chosen)
    activity = Activity(program, chosen)
    floats = [buffer for buffer in program.outputs if buffer.dtype.is_float]
    twins: dict[Buffer, Buffer] = {}
    for buffer in (*chosen, *floats, *(b for b in program.temporaries if b.home in activity)):
        initial = buffer.initial and twins.get(buffer.initial)
        twins[buffer] = dataclasses.replace(buffer, name="d_" + buffer.name, initial=initial)
    unread = set(program.outputs) - {buffer.home for buffer in buffers(program.body.roots, ops.Load)}
    return _Forward(activity, twins, unread).program(
        program,
        name=program.name + "_tangent",
        inputs=(*program.inputs, *(twins[buffer] for buffer in chosen)),
        outputs=tuple(twins[buffer] for buffer in floats),
    )
