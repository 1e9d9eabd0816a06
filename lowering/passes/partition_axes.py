"""Guessing which dimensions of a program's buffers form one parallel axis.

Dimensions belong together when one loop runs along them, or when one flows into a store along the other. A wrong guess
costs only communication: `partition` proves each split, or refuses it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from lowering.ir.nodes import Node, Program, buffers, constant, postorder
from lowering.ir.shapes import access, varying
from lowering.ir.types import Buffer
from lowering.passes.partition_windows import Windows

Dimension: TypeAlias = tuple[Buffer, int]


def trips(loop: Node) -> int:
    return constant(loop.args[-1])


def divisible_loops(nodes: Sequence[Node]) -> list[Node]:
    """Of nodes in postorder, the loops that run from 0 to a fixed length and carry nothing; outer ones first."""
    plain = (node for node in nodes[::-1] if node.op in ("loop", "sweep") and not node.types)
    return [loop for loop in plain if trips(loop) and (loop.op == "sweep" or constant(loop.args[0]) == 0)]


def loop_along(index: Node, loops: Iterable[Node]) -> Node | None:
    """The first of the loops whose position gives an index, unless the index is gathered."""
    found = next((loop for loop in loops if loop.regions[0].params[0] in index.free), None)
    return None if found is None or buffers([index]) else found


def _dimensions(node: Node, axis: int) -> list[Dimension]:
    """The dimensions of an access's buffer that run along one axis of its value."""
    indices = enumerate(access(node)[1])
    return [(node.attrs["buffer"].home, k) for k, x in indices if varying(x.shape) == [axis] and not buffers([x])]


def parallel_axes(program: Program) -> list[list[Dimension]]:
    nodes = list(postorder(program.body.roots))
    loops, accesses = divisible_loops(nodes), [node for node in nodes if "buffer" in node.attrs]
    along: dict[Node | None, list[Dimension]] = {}
    for node in accesses:
        for k, index in enumerate(access(node)[1]):
            along.setdefault(loop_along(index, loops), []).append((node.attrs["buffer"].home, k))
    links = [dimensions for loop, dimensions in along.items() if loop is not None]
    for store in (node for node in accesses if node.op == "store"):
        for axis in {
            varying(x.shape)[0] for x in access(store)[1] if varying(x.shape) and loop_along(x, loops) is None
        }:
            reached = Windows.reach(program.body, store, axis)
            links.append(
                [own for node, k in reached if "buffer" in node.attrs and k is not None for own in _dimensions(node, k)]
            )

    axes: list[dict[Dimension, None]] = []
    for link in links:
        link = [(own, k) for buffer, k in link if buffer.shape[k] > 1 for own in (buffer, buffer.initial) if own]
        joined = [axis for axis in axes if not axis.keys().isdisjoint(link)]
        axes = [axis for axis in axes if axis not in joined]
        axes.append(dict.fromkeys([*(dimension for axis in joined for dimension in axis), *link]))
    return [list(axis) for axis in axes if axis and len(dict(list(axis))) == len(axis)]
