"""Going through an ordered loop backwards needs the values that entered each step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering import build, ops
from lowering.analysis.lengths import longest, most_steps
from lowering.analysis.predicates import candidates
from lowering.analysis.work import elements
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, postorder
from lowering.ir.rewrite import inline
from lowering.ir.types import BOOL, I8, Type
from lowering.ops import control
from lowering.passes.blocks.folds import fold_guards, guarded
from lowering.passes.tiling.distribute import chunk_of
from lowering.transforms.gradients.residuals import PrimalValues

CHUNKS = 64, 128
"""The chunks in which a sweep's derivative may go: the first, or on a GPU whichever the cost model prefers."""
_LONGEST_TAPE = 1 << 24


def as_loop(fold: Node, skips: bool) -> Node:
    """The sweep that a fold stands for, with the blocks that are the identity left out."""
    summarize, combine = fold.regions
    carried = [build.param(type, name=name.replace(".", "_")) for type, name in zip(fold.types, control.fields(fold))]
    predicates = fold_guards(fold, candidates(summarize), []) if skips else []

    def body(*_: Node) -> Sequence[Node] | None:
        return guarded(predicates, lambda: inline(combine, [*carried, *summarize.results]), carried)

    region = build.region([*summarize.params, *carried], body)
    return build.assemble(fold.op_as(ops.Fold).as_sweep(), fold.args, [region])


def _only_collects(loop: Node, field: int) -> bool:
    """Whether each step only puts something into a carried value, as a scan does its outputs. That needs no tape."""
    param, result = control.carried(loop)[field][-1], loop.regions[-1].results[field]
    users = [node for node in postorder(loop.regions[-1].roots) if param in node.args or result in node.args]
    return isinstance(result.op, ops.Put) and users == [result] and param not in result.args[1:]


def states(node: Node, primal: PrimalValues, chunk: int) -> tuple[Node, Callable[[Node], list[Node]]]:
    """The number of steps, and for each the arguments of the loop's body.

    They come from a tape, which a first pass records. With no bound on its length, each step starts again from the
    beginning: time grows with the square of the steps, and memory not at all.
    """
    head, first, region = primal.all(control.head(node)), primal.all(control.initial(node)), node.regions[-1]
    most = _LONGEST_TAPE
    if isinstance(node.op, ops.While):
        bodies = [lambda _, *x: primal.inline(node.regions[0], x), lambda n, *x: [n + 1, *primal.inline(region, x)]]
        count = build.control(ops.While(), [build.index(0), *first], bodies)[0]
    elif isinstance(node.op, ops.Loop):
        count = build.maximum(head[1] - head[0], 0)
        most = min(most_steps(node, count), longest(count))
    else:
        count, most = build.ceil_div(head[0], chunk), -(-min(most_steps(node, head[0]), longest(head[0])) // chunk)

    def position(step: Node) -> list[Node]:
        if isinstance(node.op, ops.Chunked):
            return chunk_of(step, chunk, head[0])
        return [head[0] + step] if head else []

    def advance(step: Node, *carried: Node) -> list[Node]:
        return primal.inline(region, [*position(step), *carried[: len(first)]])

    read = (x for k, x in enumerate(first) if not _only_collects(node, k))
    if most >= _LONGEST_TAPE or most * max((elements(x.shape) for x in read), default=0) > _LONGEST_TAPE**1.5:
        return count, lambda step: [*position(step), *build.loop(0, step, first, advance)]

    def record(step: Node, *carried: Node) -> list[Node]:
        pairs = zip(carried[len(first) :], carried)
        kept = [build.put(tape, [step], _as_number(value), inside=is_inside) for tape, value in pairs]
        return [*advance(step, *carried), *kept]

    is_inside = upper(count) <= most
    empty = [build.full(Type(_as_number(x).dtype, (max(most, 1), *x.shape)), 0) for x in first]
    tapes = build.loop(0, count, [*first, *empty], record)[len(first) :]

    def arguments(step: Node) -> list[Node]:
        taken = (build.cast(build.take(tape, [step], inside=is_inside), x.dtype) for tape, x in zip(tapes, first))
        return [*position(step), *(build.broadcast(value, x.shape) for value, x in zip(taken, first))]

    return count, arguments


def _as_number(x: Node) -> Node:
    """`put` adds, which booleans cannot."""
    return build.cast(x, I8) if x.dtype is BOOL else x
