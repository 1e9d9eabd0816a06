"""Keep a fold's weighted sum of huge values from overflowing before it is divided.

    total, weighted = fold                  mean = if all(abs(weighted) < inf): weighted / total
    mean = weighted / total         ->             else: the same, of a fold whose weights are 1 / n as large, times n

A sum of n weighted values can be n times their mean. The factor is a power of two, and `combine` is linear in the sums,
so it changes no digit. But it would take tiny values into the denormals, so a target that flushes those uses it only in
a second attempt. Any other target makes no first one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from lowering import build, ops
from lowering.analysis.exponents import relatives
from lowering.analysis.lengths import longest
from lowering.analysis.rounding import may_be_huge
from lowering.ir.nodes import Node, Program, Region, cached, constant, inputs, postorder
from lowering.ir.rewrite import Rewriter, inline
from lowering.ir.types import BF16, F32, F64
from lowering.ops import control, strong
from lowering.ops.movement import unviewed
from lowering.rewriting.cascade import Cascade
from lowering.schedule.sites import Scheduler


def _has_range(node: Node) -> bool:
    """Whether it is a float in which small weights lose no digit. In f16 they would."""
    return node.dtype in (BF16, F32, F64)


def _multiples(roots: Iterable[Node], seeds: Collection[Node]) -> dict[Node, list[bool]]:
    """The nodes that scale as the seeds do, operands first. With each, the arguments that it scales with."""
    found: dict[Node, list[bool]] = {seed: [] for seed in seeds}
    for node in postorder(roots, inputs, lambda node: node not in found):
        moving = [arg in found for arg in node.args]
        if node.regions or not any(moving) or not _has_range(node) or not node.op.is_linear(moving):
            continue
        if not all(arg in found or arg.free.isdisjoint(seeds) for arg in node.args):
            continue  # a test of a carried sum, or a bound on it, would see the factor
        floats = [arg.dtype.is_float for arg in node.args]
        others = (arg for arg in node.args if arg.dtype.is_float and arg not in found)
        if not node.op.is_linear(floats) or all(map(strong.is_zero, others)):
            found[node] = moving
    return found


@cached
def _sums(fold: Node) -> dict[Node, list[bool]]:
    """What scales with the weights in `summarize`."""
    summarize = fold.regions[0]
    return _multiples(
        summarize.results, [node for node in summarize.nodes if any(relatives(node)) and _has_range(node)]
    )


@cached
def _fields(fold: Node) -> list[int]:
    """The sums of weights, if `combine` scales them together and the other fields not at all."""
    (summarize, combine), sides = fold.regions, control.carried(fold)
    fields = [k for k, total in enumerate(summarize.results) if total in _sums(fold) and total.dtype.bits >= 32]
    params = [param for k in fields for param in sides[k]]
    multiples = _multiples(combine.results, params)
    is_linear = all(
        result in multiples and constant(first) == 0 if k in fields else result.free.isdisjoint(params)
        for k, (result, first) in enumerate(zip(combine.results, control.initial(fold)))
    )
    return fields if is_linear and not fold.effect else []


def _may_overflow(x: Node) -> bool:
    if not isinstance(x.op, ops.Result) or not isinstance((fold := x.args[0]).op, ops.Fold):
        return False
    sums, total = _sums(fold), fold.regions[0].results[x.op.index]
    steps = postorder([total], lambda node: node.args, lambda node: node in sums)
    factors = (arg for node in steps for arg, moves in zip(node.args, sums[node]) if not moves)
    return x.op.index in _fields(fold) and any(may_be_huge(arg) and not strong.is_zero(arg) for arg in factors)


def _sum_under(mean: Node) -> Node | None:
    """The result of a fold that this product or quotient may bring back into range."""
    args = mean.args[: 2 if mean.op is ops.MUL else 1 if mean.op is ops.DIV else 0]
    return next(filter(_may_overflow, map(unviewed, args)), None)


def _restored(mean: Node, total: Node, shrunk: Node, new: Callable[[Node], Node]) -> Node:
    """A mean, from its sum with small weights. `new` gives its other argument."""
    side = [unviewed(arg) for arg in mean.args].index(total)
    args = [new(arg) for arg in mean.args]
    args[side] = shrunk if mean.args[side] is total else build.emit(mean.args[side].op, shrunk)
    return build.emit(mean.op, *args) * (1 / _unit(total.args[0]))


def _unit(fold: Node) -> float:
    return 0.5 ** (longest(build.dim(fold.args[0])) - 1).bit_length()


@cached
def _shrunk(fold: Node) -> Region:
    """Its `summarize`, with small weights."""
    summarize, shrunk = fold.regions[0], dict[Node, Node]()
    for node, moving in _sums(fold).items():
        args = [shrunk[arg] if moves else arg for arg, moves in zip(node.args, moving)]
        shrunk[node] = build.broadcast(build.emit(node.op, *args), node.shape) if args else node * _unit(fold)
    results = (shrunk[total] if k in _fields(fold) else total for k, total in enumerate(summarize.results))
    return Region(summarize.params, (), tuple(results))


class _AtOnce(Rewriter):
    def __init__(self, totals: Mapping[Node, Node]) -> None:
        super().__init__()
        self.totals, self.folds = totals, {total.args[0] for total in totals.values()}
        self.shrunk: dict[Node, Sequence[Node]] = {}

    def control(self, node: Node) -> Sequence[Node]:
        if node not in self.folds:
            return super().control(node)
        bodies = [self.body(_shrunk(node)), self.body(node.regions[1])]
        self.shrunk[node] = results = build.control(node.op, self.all(node.args), bodies)
        return [x * (1 / _unit(node)) if k in _fields(node) else x for k, x in enumerate(results)]

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if (total := self.totals.get(node)) is None:
            return new
        fold = total.args[0]
        shrunk = self.shrunk[fold][total.op_as(ops.Result).index]
        return _restored(node, total, shrunk, self)


class _OnOverflow(Rewriter):
    """The second attempt is a sweep, which is neither split nor projected, and so stays small."""

    def __init__(self, longest_chain: int) -> None:
        super().__init__()
        self.longest_chain = longest_chain

    def visit(self, node: Node) -> Node:
        mean = super().visit(node)
        if (total := _sum_under(mean)) is None or mean.op is not node.op:
            return mean
        fold, field = total.args[0], total.op_as(ops.Result).index

        def again() -> list[Node]:
            second = _restored(mean, total, self.sweep(fold)[field], lambda x: x)
            return [build.select(ops.ABS(mean) < math.inf, mean, second)]

        is_finite = build.reduce(ops.ABS(total) < math.inf, ops.AND)
        return build.branch(is_finite, lambda: [mean], again, ops.If(likely=True))[0]

    def sweep(self, fold: Node) -> Sequence[Node]:
        count, step = len(fold.types), fold.op_as(ops.Fold).step

        def combine(earlier: Sequence[Node], later: Sequence[Node]) -> list[Node]:
            return inline(fold.regions[1], [*earlier, *later])

        def advance(start: Node, size: Node, *carried: Node) -> list[Node]:
            running = combine(carried[:count], inline(_shrunk(fold), [start, size]))
            return cascade.advanced([*running, *carried[count:]])

        chunks = -(-longest(build.dim(fold.args[0])) // step)
        cascade = Cascade(chunks, control.initial(fold), combine, self.longest_chain)
        op = ops.Sweep(role=ops.Role.SUM, step=step)
        return cascade.total(build.control(op, [*fold.args, *cascade.initial], [advance]))


def add_headroom(program: Program, scheduler: Scheduler) -> Program:
    totals = {node: total for node in program.body.reached if (total := _sum_under(node)) is not None}
    if not totals:
        return program
    longest_chain = scheduler.blocking.longest_chain
    return (_AtOnce(totals) if scheduler.machine.keeps_denormals else _OnOverflow(longest_chain)).program(program)
