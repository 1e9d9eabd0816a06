"""Keep a sum out of memory while the loop that adds to it runs.

    sweep keys:                           total = sweep keys, carrying total = 0:
      dq[queries] += f(keys)      ->        total + f(keys)
                                          dq[queries] += total

Nothing else in the loop may read or overwrite the buffer, so only the order of the additions changes.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering.ir import build
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.rewrite import Rewriter, inline
from lowering.ir.shapes import access_shape
from lowering.ir.types import Type


def _steady_sums(region: Region) -> list[Node]:
    touched = [node for node in postorder(region.effects) if node.op in ("load", "store") and node.effect]
    unsafe = {node.attrs["buffer"] for node in touched if node.attrs.get("combine") != "add"}

    def is_steady(store: Node) -> bool:
        parts = [*store.args[1:], *(d for d in access_shape(store) if isinstance(d, Node))]
        return all(part.free.isdisjoint(region.bound) for part in parts) and store.args[0].dtype.bits >= 32

    stores = [effect for effect in region.effects if effect.op == "store" and effect.attrs["buffer"] not in unsafe]
    return list(filter(is_steady, stores))


class _Accumulator(Rewriter):
    def control(self, node: Node) -> Sequence[Node]:
        if node.op not in ("loop", "sweep") or node.attrs.get("grid") or not node.effect:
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
        names = (*loop.attrs.get("fields", ()), *[""] * count)[:count] + tuple(s.attrs["buffer"].name for s in sums)
        results = build.control(
            loop.op, [*loop.args, *zeros], [body], **{**loop.attrs, "parallel": False, "fields": names}
        )
        for store, total in zip(sums, results[count:]):
            build.restate(store, [total, *store.args[1:]])
        return results[:count]


def accumulate(program: Program, *_: object) -> Program:
    has_sums = any(node.op == "store" and node.attrs["combine"] == "add" for node in postorder(program.body.roots))
    return _Accumulator().program(program) if has_sums else program
