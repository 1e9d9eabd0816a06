"""Forward differentiation: every active value gets a tangent beside it, and every active buffer a twin.

A fold's tangents are more fields of the same fold: differentiating a monoid gives a monoid.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lowering.ir import build, control, strong
from lowering.ir.nodes import Node, Program, Region, buffers
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Buffer, accumulator
from lowering.passes.prune import prune
from lowering.transforms.gradients import rules
from lowering.transforms.gradients.activity import Activity, partials, scatters_in_order
from lowering.transforms.gradients.rules import added, widened


class _Forward(Rewriter):
    def __init__(self, activity: Activity, twins: dict[Buffer, Buffer], unread: set[Buffer]) -> None:
        super().__init__()
        self.activity, self.twins, self.unread = activity, twins, unread
        self.tangents: dict[Node, Node] = {}
        self.fields: dict[Node, dict[int, Node]] = {}

    def tangent(self, node: Node) -> Node:
        new = self(node)
        return self.tangents[node] if node in self.activity else rules.zeros(new)

    def visit(self, node: Node) -> Node:
        if node.op == "store":
            twin = self.twins.get(node.attrs["buffer"])
            if twin:
                tangent, (valid, *indices) = self.tangent(node.args[0]), self.all(node.args[1:])
                build.store(twin, indices, build.cast(tangent, twin.dtype), valid, node.attrs["combine"])
            return node if node.attrs["buffer"] in self.unread else super().visit(node)
        new = super().visit(node)
        if node in self.activity:
            change = self.derivative(node, new, self.all(node.args) if node.op != "result" else [])
            self.tangents[node] = rules.zeros(new) if change is None else build.broadcast(change, new.shape)
        return new

    def derivative(self, node: Node, new: Node, args: list[Node]) -> Node | None:
        if node.op == "result":
            return self.fields[node.args[0]][node.attrs["index"]]
        if node.op == "load":
            return widened(build.load(self.twins[node.attrs["buffer"]], args[1:], args[0]))
        x, combine = widened(args[0]), node.attrs.get("combine", "add")
        match node.op:
            case "view" | "broadcast" | "reshape" | "take" | "reduce" | "cumulate" if combine == "add":
                return self.remake(node, [self.tangent(node.args[0]), *args[1:]])
            case "put":
                return self.remake(node, [*map(self.tangent, node.args[:2]), *args[2:]])
            case "reduce":
                weighted = strong.multiply(self.tangent(node.args[0]), rules.weights(node, x, widened(new)))
                return build.reduce(weighted, "add", node.attrs["axes"])
            case "cumulate" if combine == "mul":
                return rules.running_product(node, x, self.tangent(node.args[0]), transposed=False)
            case "cumulate":
                moved = build.leading(self.tangent(node.args[0]), node.attrs["axis"])
                return build.take(moved, [rules.leaders(node, x, widened(new))])
            case "contract":
                total = None
                for side in (k for k in (0, 1) if node.args[k] in self.activity):
                    own = list(args)
                    own[side] = self.tangent(node.args[side])
                    if (live := strong.live(own[side])) is not None:
                        own[2 + side] = own[2 + side] & live
                    total = added(total, self.remake(node, own))
                return total
            case "cast":
                return build.cast(self.tangent(node.args[0]), accumulator(node.dtype))
            case "select":
                return build.select(args[0], *map(self.tangent, node.args[1:]))
        total = None
        for arg, partial in zip(node.args, partials(node, widened(new), list(map(widened, args)))):
            total = added(total, rules.scaled(self.tangent(arg), partial) if arg in self.activity else None)
        return total

    def control(self, node: Node) -> Sequence[Node]:
        active, carried, count = self.activity.fields(node), control.carried(node), len(node.types)

        def doubled(region: Region) -> build.Body:
            def body(*params: Node) -> list[Node]:
                given, values = iter(params), []
                for old in region.params:
                    values.append(next(given))
                    if carried and old in carried[-1]:  # the tangents follow each full set of carried values
                        side = carried[-1].index(old)
                        self.tangents.update((carried[k][side], next(given)) for k in active)
                self.memo.update(zip(region.params, values))
                self.effects(region)
                changes = [self.tangent(region.results[k]) for k in active] if region in control.yielding(node) else []
                return [*self.all(region.results), *changes]

            return body

        attrs = dict(node.attrs)
        if "fields" in attrs:
            names = (*attrs["fields"], *[""] * count)[:count]
            attrs["fields"] = (*names, *("d_" + names[k] for k in active))
        initial = [self.tangent(control.initial(node)[k]) for k in active if node.op != "if"]
        results = build.control(node.op, [*self.all(node.args), *initial], list(map(doubled, node.regions)), **attrs)
        self.fields[node] = dict(zip(active, results[count:]))
        return results[:count]


def tangent_program(program: Program, active: Sequence[bool]) -> Program:
    """From the inputs and the active ones' tangents, to the tangents of the float outputs."""
    chosen = [buffer for buffer, own in zip(program.inputs, active) if own]
    program = scatters_in_order(prune(program), chosen)
    activity = Activity(program, chosen)
    floats = [buffer for buffer in program.outputs if buffer.dtype.is_float]
    twins: dict[Buffer, Buffer] = {}
    for buffer in (*chosen, *floats, *(b for b in program.temporaries if b.home in activity)):
        twins[buffer] = dataclasses.replace(
            buffer, name="d_" + buffer.name, initial=buffer.initial and twins.get(buffer.initial)
        )
    unread = set(program.outputs) - {buffer.home for buffer in buffers(program.body.roots, "load")}
    return _Forward(activity, twins, unread).program(
        program,
        name=program.name + "_tangent",
        inputs=(*program.inputs, *(twins[buffer] for buffer in chosen)),
        outputs=tuple(twins[buffer] for buffer in floats),
    )
