"""Guessing which dimensions of a program's buffers form one parallel axis.

Dimensions belong together when one loop runs along them, or when they meet in a store or in a stored sum. A wrong guess
costs only communication: `partition` proves each split, or refuses it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from lowering import ops
from lowering.ir.nodes import Node, Program, buffer_of, buffers, constant
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer
from lowering.ops.access import access
from lowering.ops.reductions import reduced_axes, reduces_by
from lowering.transforms.sharding.windows import Demand, WindowAxis, Windows

Dimension: TypeAlias = tuple[Buffer, int]


def trips(loop: Node) -> int:
    return constant(loop.args[-1])


def divisible_loops(nodes: Sequence[Node]) -> list[Node]:
    """Of nodes in postorder, the loops that run from 0 to a fixed length and carry nothing; outer ones first."""
    plain = (node for node in nodes[::-1] if isinstance(node.op, ops.Iteration) and not node.types)
    return [loop for loop in plain if trips(loop) and (isinstance(loop.op, ops.Sweep) or constant(loop.args[0]) == 0)]


def loop_along(index: Node, loops: Iterable[Node]) -> Node | None:
    """The first of the loops whose position gives an index, unless the index is gathered."""
    found = next((loop for loop in loops if loop.regions[0].params[0] in index.free), None)
    return None if found is None or buffers([index]) else found


def _reached(demands: Iterable[Demand]) -> list[Dimension]:
    """The dimensions of buffers that run along these axes of some values."""
    accesses = ((node, axis) for node, axis in Windows.reach(demands) if isinstance(node.op, ops.Memory))
    return [
        (buffer_of(node).home, k)
        for node, axis in accesses
        for k, index in enumerate(access(node)[1])
        if varying(index.shape) == [axis] and not buffers([index])
    ]


def stored_sums(store: Node) -> Iterator[tuple[Node, int, Sequence[WindowAxis], list[Dimension]]]:
    """Each axis over which a store's value is a sum: the node that sums, the length, its arguments' axes, and the
    dimensions of buffers that run along it."""
    node = store.args[0]
    while node.dtype.is_float and store.op_as(ops.Store).combine in (None, ops.ADD):
        sums = isinstance(node.op, ops.Contract) or reduces_by(node, ops.ADD)
        for length, axes in reduced_axes(node) if sums else ():
            if isinstance(length, int) and length > 1:
                yield node, length, axes, _reached(zip(node.args, axes))
        if not (isinstance(node.op, ops.Movement | ops.Cast) or node.op is ops.NEG or reduces_by(node, ops.ADD)):
            return
        node = node.args[0]


def parallel_axes(program: Program) -> list[list[Dimension]]:
    nodes = list(program.body.reached)
    loops, accesses = divisible_loops(nodes), [node for node in nodes if isinstance(node.op, ops.Memory)]
    along: dict[Node | None, list[Dimension]] = {}
    for node in accesses:
        for k, index in enumerate(access(node)[1]):
            along.setdefault(loop_along(index, loops), []).append((buffer_of(node).home, k))
    links = [dimensions for loop, dimensions in along.items() if loop is not None]
    for store in (node for node in accesses if isinstance(node.op, ops.Store)):
        whole = [index for index in access(store)[1] if varying(index.shape) and loop_along(index, loops) is None]
        links += [_reached([(store, varying(index.shape)[0])]) for index in whole]
        links += [dimensions for *_, dimensions in stored_sums(store)]

    axes: list[dict[Dimension, None]] = []
    for link in links:
        link = [(own, k) for buffer, k in link if buffer.shape[k] > 1 for own in (buffer, buffer.initial) if own]
        joined = [axis for axis in axes if not axis.keys().isdisjoint(link)]
        axes = [axis for axis in axes if axis not in joined]
        axes.append(dict.fromkeys([*(dimension for axis in joined for dimension in axis), *link]))
    return [list(axis) for axis in axes if axis and len(dict(list(axis))) == len(axis)]
