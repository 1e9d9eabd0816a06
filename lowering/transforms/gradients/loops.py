"""Going through an ordered loop backwards needs the values that entered each step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering import build, ops
from lowering.analysis.lengths import longest, most_steps
from lowering.analysis.work import elements
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, constant, postorder
from lowering.ir.rewrite import inline
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, I8, Type
from lowering.ops import control
from lowering.passes.tiling.distribute import chunk_of
from lowering.rewriting.slicing import Slicer
from lowering.thresholds import ENOUGH_ITEMS, MOST_CARRIED, VECTOR
from lowering.transforms.gradients.residuals import PrimalValues

CHUNKS = 64, 128
"""The chunks in which a sweep's derivative may go: the first, or on a GPU whichever the cost model prefers."""
_LONGEST_TAPE = 1 << 24


def chunk_for(loop: Node) -> int:
    """A long axis of small elements goes in longer chunks, so that each step has work. Ties are shared by chunk."""
    if not isinstance(loop.op, ops.Sweep) or loop.op.step or constant(loop.args[0]) is None:
        return CHUNKS[0]
    (body,), size = loop.regions, loop.regions[0].params[1]
    shapes = [node.shape for node in body.nodes if not node.regions and node.types and size in node.shape]
    sums = (node.op for node in body.nodes if isinstance(node.op, ops.Contract | ops.Reduce))
    is_plain = all(isinstance(op, ops.Reduce) and op.combine not in (ops.MAXIMUM, ops.MINIMUM) for op in sums)
    if not shapes or not is_plain or any(shape.count(size) > 1 for shape in shapes):
        return CHUNKS[0]
    lengths = {d: min(upper(d), VECTOR) for shape in shapes for d in shape if isinstance(d, Node)} | {size: 1}
    widest = max(elements(shape, lengths) for shape in shapes)
    most = min(MOST_CARRIED // max(widest, 1), constant(loop.args[0]) // ENOUGH_ITEMS)
    return max(CHUNKS[0], 1 << max(most, 1).bit_length() - 1)


def _has_scattered_rows(x: Node) -> bool:
    """Whether one row alone would be read element by element, or be a slice of a product."""
    slicer = Slicer(build.span(0, 1), [(x, 0)], shallow=True)
    loads = ((node.args[-1], axis) for node, axis in slicer.reached if isinstance(node.op, ops.Load))
    return bool(slicer.blocked) or any(axis in varying(last.shape) for last, axis in loads)


def lean_loop(count: Node, first: Sequence[Node], body: build.Body) -> list[Node]:
    """A loop that does not carry what its steps leave as it is, such as the cotangent of a sum.

    An array whose rows they pick is still carried, and so made whole, where single rows would be slow to get.
    """
    (params,) = ops.Loop().params([build.index(0), count, *first])
    whole = build.region(params, body)
    picked = {node.args[0] for node in whole.nodes if isinstance(node.op, ops.Take) and not node.args[-1].rank}
    held = {param for param, x in zip(params[1:], first) if param in picked and _has_scattered_rows(x)}
    moving = [k for k, param in enumerate(params[1:]) if param is not whole.results[k] or param in held]

    def merged(values: Sequence[Node]) -> list[Node]:
        return list((dict(enumerate(first)) | dict(zip(moving, values))).values())

    def step(counter: Node, *carried: Node) -> list[Node]:
        results = inline(whole, [counter, *merged(carried)])
        return [results[k] for k in moving]

    return merged(build.loop(0, count, [first[k] for k in moving], step))


def _only_collects(loop: Node, field: int) -> bool:
    """Whether each step only puts something into a carried value, as a scan does its outputs. That needs no tape."""
    param, result = control.carried(loop)[field][-1], loop.regions[-1].results[field]
    users = [node for node in postorder(loop.regions[-1].roots) if param in node.args or result in node.args]
    return isinstance(result.op, ops.Put) and users == [result] and param not in result.args[1:]


def states(node: Node, primal: PrimalValues, chunk: int, last_first: bool) -> tuple[Node, Callable[[Node], list[Node]]]:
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
            return chunk_of(count - 1 - step if last_first else step, chunk, head[0])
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
