"""Keep a sum out of memory while the loop that adds to it runs.

    sweep keys:                           total = sweep keys, carrying total = 0:
      dq[queries] += f(keys)      ->        total + f(keys)
                                          dq[queries] += total

Nothing else in the loop may read or overwrite the buffer, so only the order of the additions changes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region, buffer_of, postorder
from lowering.ir.rewrite import Rewriter, inline
from lowering.ir.types import Type
from lowering.ops import control
from lowering.ops.access import access_shape, adds


def _steady_sums(region: Region) -> list[Node]:
    touched = [node for node in postorder(region.effects) if isinstance(node.op, ops.Memory) and node.effect]
    unsafe = {buffer_of(node) for node in touched if not adds(node)}

    def is_steady(store: Node) -> bool:
        parts = [*store.args[1:], *(d for d in access_shape(store) if isinstance(d, Node))]
        return all(part.free.isdisjoint(region.bound) for part in parts) and not store.args[0].dtype.is_narrow

    stores = [
        effect for effect in region.effects if isinstance(effect.op, ops.Store) and buffer_of(effect) not in unsafe
    ]
    return list(filter(is_steady, stores))


class _Accumulator(Rewriter):
    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Iteration) or control.is_grid(node) or not node.effect:
            return super().control(node)
        built = build.region((), lambda: Rewriter.control(self, node))
        loop = built.effects[0] if len(built.effects) == 1 else None
        if loop is None or not (sums := _steady_sums(loop.regions[0])):
            return inline(built, ())
        (old,), count = loop.regions, len(loop.types)
        rest = tuple(effect for effect in old.effects if effect not in sums)
        changed = Region(old.params, rest, (*old.results, *(store.args[0] for store in sums)))

        def body(*params: Node) -> list[Node]:
            results = inline(changed, params[: len(old.params)])
            return [*results[:count], *(a + b for a, b in zip(params[len(old.params) :], results[count:]))]

        zeros = [build.full(Type(store.args[0].dtype, access_shape(store)), 0) for store in sums]
        names = control.fields(loop) + tuple(buffer_of(s).name for s in sums)
        results = build.control(
            dataclasses.replace(loop.op_as(ops.Iteration), parallel=False, fields=names), [*loop.args, *zeros], [body]
        )
        for store, total in zip(sums, results[count:]):
            build.restate(store, [total, *store.args[1:]])
        return results[:count]


def accumulate(program: Program, *_: object) -> Program:
    has_sums = any(
        isinstance(node.op, ops.Store) and node.op.combine is ops.ADD for node in postorder(program.body.roots)
    )
    return _Accumulator().program(program) if has_sums else program
