"""Keep a sum out of memory while the loop that adds to it runs.

    sweep keys:                           total = sweep keys, carrying total = 0:
      dq[queries] += f(keys)      ->        total + f(keys)
                                          dq[queries] += total

Nothing else in the loop may read or overwrite the buffer, so only the order of the additions changes. Beside a
matrix unit that rounds its operands anyway, nested loops share one accumulator.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, count_uses, postorder
from lowering.ir.rewrite import Rewriter, Substitution, inline
from lowering.ir.types import Type
from lowering.machine import Machine
from lowering.ops import control
from lowering.ops.access import access_shape, adds
from lowering.rewriting.nests import nodes_with
from lowering.schedule.sites import Scheduler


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


def _is_inner_sum(value: Node, region: Region) -> bool:
    """Whether a value is what a loop in the region adds up from zero, for one use alone."""
    loop = value.args[0] if isinstance(value.op, ops.Result) else value
    if not isinstance(loop.op, ops.Iteration) or loop.effect or loop.free.isdisjoint(region.bound):
        return False
    position, uses = value.op_as(ops.Result).index, count_uses(region)
    (total,), step = control.carried(loop)[position], loop.regions[0].results[position]
    only_adds = step.op is ops.ADD and total in step.args and uses[total] == uses[step] == uses[value] == 1
    return only_adds and constant(control.initial(loop)[position]) == 0


class _Seeder(Substitution):
    """Starts some inner sums from the outer one, so that one accumulator serves both."""

    def __init__(self, seeds: Mapping[Node, Node]) -> None:
        super().__init__()
        self.seeds = seeds

    def control(self, node: Node) -> Sequence[Node]:
        results = build.results(node)
        if self.seeds.keys().isdisjoint(results):
            return super().control(node)
        first = [self.seeds[own] if own in self.seeds else self(x) for own, x in zip(results, control.initial(node))]
        return build.control(node.op, [*self.all(control.head(node)), *first], [self.body(node.regions[0])])


class _Accumulator(Rewriter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.joins_sums = bool(machine.matrix_rows) and machine.rounds_products
        self.stays = control.is_parallel if machine.spreads_ops else control.is_grid

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Iteration) or self.stays(node) or not node.effect:
            return super().control(node)
        built = build.region((), lambda: Rewriter.control(self, node))
        loop = built.effects[0] if len(built.effects) == 1 else None
        if loop is None or not (sums := _steady_sums(loop.regions[0])):
            return inline(built, ())
        (old,), count = loop.regions, len(loop.types)
        rest = tuple(effect for effect in old.effects if effect not in sums)
        changed = Region(old.params, rest, (*old.results, *(store.args[0] for store in sums)))

        may_join = self.joins_sums and has_large_product(old.roots, 1)
        inner = [own for own in sums if may_join and own.args[0].shape == access_shape(own)]
        inner = [own for own in inner if _is_inner_sum(own.args[0], old)]

        def body(*params: Node) -> list[Node]:
            totals = dict(zip(sums, params[len(old.params) :]))
            seeds = {store.args[0]: total for store, total in totals.items() if store in inner}
            results = _Seeder(seeds).inline(changed, params[: len(old.params)])
            return [
                *results[:count],
                *(x if own in inner else totals[own] + x for own, x in zip(sums, results[count:])),
            ]

        zeros = [build.full(Type(store.args[0].dtype, access_shape(store)), 0) for store in sums]
        names = control.fields(loop) + tuple(buffer_of(s).name for s in sums)
        results = build.control(
            dataclasses.replace(loop.op_as(ops.Iteration), parallel=False, fields=names), [*loop.args, *zeros], [body]
        )
        for store, total in zip(sums, results[count:]):
            build.restate(store, [total, *store.args[1:]])
        return results[:count]


def accumulate(program: Program, scheduler: Scheduler) -> Program:
    has_sums = any(map(adds, nodes_with(program, ops.Store)))
    return _Accumulator(scheduler.machine).program(program) if has_sums else program
