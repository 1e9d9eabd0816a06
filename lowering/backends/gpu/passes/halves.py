"""Scale a computed f32 operand into the range of f16, so that its product with an f16 operand runs at the full rate.

    contract(x: f32, k: f16)      ->      contract(f16(x / unit), k) * unit

Each row of `x` has a `unit`: the power of two that brings the sum of its magnitudes to between 2^14 and 2^15.
Nothing overflows, and an element keeps 11 bits, as it would in TF32, unless it is under 2^-28 of that sum.

A loop that only adds such products up keeps its sum in the largest unit so far, so the matrix unit still adds in place.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import Stage
from lowering.analysis.rounding import narrowest, operand_type
from lowering.ir.nodes import Node, Program, Region, buffer_of, count_uses, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import F16, F32, I32
from lowering.ops import control
from lowering.ops.contraction import labels, relabelled, summed_labels
from lowering.rewriting.stages import Known, StageRewriter
from lowering.schedule.sites import Scheduler

_BINADE, _BIAS = 1 << 23, 127
"""What doubling adds to the bits of an f32, and the exponent of 1."""
_HEADROOM = 14
_LEAST = (_HEADROOM + 1) * _BINADE
"""Its unit is the least that is no denormal."""
_ROOM_OF_A_SUM = 50 * _BINADE
"""A sum that enters a loop stays in f32. Its unit may be far smaller, as long as the sum does not overflow."""


def _is_argument(x: Node) -> bool:
    """The caller's own f32 numbers keep their whole range."""
    return isinstance(x.op, ops.Load) and buffer_of(x).home is buffer_of(x)


def _wide_side(node: Node) -> int | None:
    """Of a contraction that would take TF32 for the sake of one operand: that operand."""
    if not isinstance(node.op, ops.Contract) or node.dtype is not F32:
        return None
    kinds = [narrowest(x) for x in node.args[:2]]
    needs_scaling = set(kinds) == {F16, F32} and operand_type(node, [F16], exact=False) == (F32, False)
    return kinds.index(F32) if needs_scaling and not _is_argument(node.args[kinds.index(F32)]) else None


def _rows(product: Node, side: int) -> str:
    return "".join(label for label in labels(product)[side] if label not in summed_labels(product))


def _exponents(x: Node, names: str, rows: str) -> Node:
    """Of the sum of each row's magnitudes, as those bits of an f32."""
    total = build.reduce(ops.ABS(x), ops.ADD, [axis for axis, label in enumerate(names) if label not in rows])
    total = relabelled(total, "".join(label for label in names if label in rows), rows)
    return build.bitcast(total, I32) & 0xFF * _BINADE


def _unit(exponents: Node) -> Node:
    return build.bitcast(exponents - _HEADROOM * _BINADE, F32)


def _inverse_unit(exponents: Node) -> Node:
    return build.bitcast(2 * _BIAS * _BINADE - (exponents - _HEADROOM * _BINADE), F32)


def _steady_sums(loop: Node) -> dict[int, Node]:
    """The carried values to which each step only adds one such product, with that product."""
    (body,) = loop.regions
    uses = count_uses(body)
    found = {}
    for position, ((total,), result) in enumerate(zip(control.carried(loop), body.results)):
        if result.op is ops.ADD and total in result.args and uses[total] == uses[result] == 1:
            product = result.args[result.args[0] is total]
            if _wide_side(product) is not None and product.shape == total.shape:
                found[position] = product
    return found


class _Scaler(Rewriter):
    def scaled(self, product: Node, least: build.NodeLike) -> tuple[Node, Node]:
        """The product in some units, and the exponents that give those."""
        side = _wide_side(product)
        assert side is not None
        args, names, rows = self.all(product.args), labels(product)[side], _rows(product, side)
        exponents = build.maximum(_exponents(args[side], names, rows), least)
        args[side] = build.cast(args[side] * relabelled(_inverse_unit(exponents), rows, names), F16)
        self.notes.append(f"the contraction at {product.source} scales its f32 operand by powers of two, to fit f16")
        return self.remake(product, args), exponents

    def along_result(self, unit: Node, product: Node) -> Node:
        return relabelled(unit, _rows(product, _wide_side(product) or 0), labels(product)[2])

    def visit(self, node: Node) -> Node:
        if _wide_side(node) is None:
            return super().visit(node)
        scaled, exponents = self.scaled(node, _LEAST)
        return scaled * self.along_result(_unit(exponents), node)

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Loop) or not (sums := _steady_sums(node)):
            return super().control(node)
        (old,), count, first = node.regions, len(node.types), self.all(control.initial(node))
        for position, product in sums.items():
            rows = _rows(product, _wide_side(product) or 0)
            first.append(build.maximum(_exponents(first[position], labels(product)[2], rows) - _ROOM_OF_A_SUM, _LEAST))
            first[position] = first[position] * self.along_result(_inverse_unit(first[-1]), product)

        def step(counter: Node, *carried: Node) -> list[Node]:
            inner = _Scaler({own: self.memo[own] for own in old.free if own in self.memo})
            others = tuple(own if k not in sums else old.params[1 + k] for k, own in enumerate(old.results))
            operands = tuple(x for product in sums.values() for x in product.args)
            found = inner.inline(Region(old.params, old.effects, others + operands), [counter, *carried[:count]])
            inner.memo.update(zip(operands, found[count:]))
            results, greatest = found[:count], []
            for (position, product), before in zip(sums.items(), carried[count:]):
                scaled, exponents = inner.scaled(product, before)
                change = _unit(before) * _inverse_unit(exponents)
                results[position] = carried[position] * self.along_result(change, product) + scaled
                greatest.append(exponents)
            self.notes += inner.notes
            return [*results, *greatest]

        op = dataclasses.replace(node.op, fields=(*control.fields(node), *["exponents"] * len(sums)))
        results = list(build.control(op, [*self.all(control.head(node)), *first], [step]))
        for (position, product), exponents in zip(sums.items(), results[count:]):
            results[position] = results[position] * self.along_result(_unit(exponents), product)
        return results[:count]


class _Halves(StageRewriter):
    def rewrite(self, stage: Stage) -> None:
        roots = stage.body.roots
        is_wanted = any(_wide_side(node) is not None for node in postorder(roots))
        if stage.is_cold or not is_wanted or not has_large_product(roots, self.side):
            return self.keep(stage)

        def body(known: Known) -> None:
            scaler = _Scaler(known)
            scaler.effects(stage.body)
            self.notes += scaler.notes

        self.launch(stage.coordinates, body)


def scale_to_halves(program: Program, scheduler: Scheduler) -> Program:
    machine = scheduler.machine
    may_scale = machine.multiplies_f16 and machine.rounds_products
    return _Halves(program, machine.matrix_rows).run() if may_scale else program
