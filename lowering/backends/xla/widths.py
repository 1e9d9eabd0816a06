"""Which loops of a plan run as batches, and the *width* of each: how many of its iterations run at once.

Loops take what room there is in turn, the inner ones first. Those whose iterations may diverge, as the data say, come
later. Those that surely do come later still, and get less room, since lockstep repeats the longest path for all. A loop
of runtime length comes last, since its batch may be empty for the most part.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from lowering import ops
from lowering.analysis.placement import holds_stages
from lowering.analysis.work import elements, trips
from lowering.backends.xla.target import ELEMENTS_ON_XLA
from lowering.ir.nodes import Node, Region, buffer_of, buffers, children, constant, postorder
from lowering.ops import control
from lowering.ops.access import access, access_shape, is_ordered
from lowering.rewriting.conflicts import separates
from lowering.rewriting.nests import Level, statements
from lowering.thresholds import TOLERATED_SHARE


def has_no_order(loop: Node) -> bool:
    """Whether its iterations may run side by side, where stores that combine may collide."""
    if not isinstance(loop.op, ops.Loop) or loop.types or holds_stages(loop):
        return False
    accesses = [effect for effect, _ in statements(loop.regions[0]) if not effect.regions]
    if loop.op.grid or (loop.op.parallel and not any(map(is_ordered, accesses))):
        return True
    if not all(isinstance(own.op, ops.Store) for own in accesses):
        return False
    inner = frozenset(x for own in postorder([loop]) for region in own.regions for x in region.bound)

    def is_free(store: Node) -> bool:
        alike = [own.op_as(ops.Store) for own in accesses if buffer_of(own) is buffer_of(store)]
        if alike[0].function is not None and all(op.function is alike[0].function for op in alike):
            return True
        return len(alike) == 1 and any(separates(Level.of(loop), index, inner) for index in access(store)[1])

    return all(map(is_free, accesses))


def _varying(loop: Node) -> list[Node]:
    """The nodes that a batch of its iterations gives another axis."""
    moving, nodes = {loop.regions[0].params[0]}, list(postorder(loop.regions[0].roots))
    for node in reversed(nodes):
        if node.regions and not node.free.isdisjoint(moving):
            moving.update(param for params in control.carried(node) for param in params)
            if isinstance(node.op, ops.Loop) and not node.args[0].free.isdisjoint(moving):
                moving.add(node.regions[0].params[0])
    return [node for node in nodes if not node.free.isdisjoint(moving)]


def _deciding(nodes: list[Node]) -> Iterator[Node]:
    """The values on which the path through some nodes depends."""
    for node in nodes:
        if isinstance(node.op, ops.Loop):
            yield control.length(node)
        elif isinstance(node.op, ops.While):
            yield node
        elif isinstance(node.op, ops.If) and not node.op.likely:
            yield node.args[0]


def _elements(node: Node) -> int:
    shape = access_shape(node) if isinstance(node.op, ops.Store) else () if node.regions else node.shape
    return max(elements(shape), 1)


def _even(count: int, most: int) -> int:
    """The width that needs the fewest batches, or a few more if that leaves none partly empty."""
    fewest = -(-count // most)
    return -(-count // next((own for own in range(fewest, 2 * fewest) if count % own == 0), fewest))


def _widths(nodes: Sequence[Node], room: int) -> dict[Node, int]:
    widths = {}
    varying = {node: _varying(node) for node in nodes if node.effect and has_no_order(node) and trips(node) > 1}
    sizes = {node: _elements(node) for own in varying.values() for node in own}

    def diverges(loop: Node, edges: Callable[[Node], Iterable[Node]]) -> bool:
        moving = {loop.regions[0].params[0], *(x for x in varying[loop] if isinstance(x.op, ops.Param))}
        return not moving.isdisjoint(postorder(_deciding(varying[loop]), edges))

    def surely_diverges(loop: Node) -> bool:
        return diverges(loop, lambda node: () if isinstance(node.op, ops.Load) else children(node))

    def is_ragged(loop: Node) -> bool:
        return constant(control.length(loop)) is None

    for loop in sorted(varying, key=lambda loop: (is_ragged(loop), surely_diverges(loop), diverges(loop, children))):
        own = int(TOLERATED_SHARE * room) if is_ragged(loop) or surely_diverges(loop) else room
        most = max(own // max((sizes[node] for node in varying[loop]), default=1), 1)
        width = min(trips(loop), most) if is_ragged(loop) else _even(trips(loop), most)
        for node in varying[loop]:
            sizes[node] *= width
        widths[loop] = width
    return widths


def is_whole(widths: Mapping[Node, int]) -> bool:
    """Whether no loop is left that is there only to bound memory."""
    return all(width >= trips(loop) for loop, width in widths.items())


def largest_array(stage: Region) -> int:
    return max((buffer.size for buffer in buffers(stage.roots)), default=0)


def choose_widths(stage: Region, is_rare: bool) -> dict[Node, int]:
    """A stage is also left whole if none of its values is then larger than its arrays are anyway.

    On a rare path the iterations diverge at the likely branches too, so it should not be what needs the most memory.
    """
    nodes = list(postorder(stage.roots))
    widths = _widths(nodes, largest_array(stage))
    return widths if is_whole(widths) else _widths(nodes, int(ELEMENTS_ON_XLA * (TOLERATED_SHARE if is_rare else 1)))
