"""Whether a program's derivative needs an extreme's own. Mostly the extreme cancels, and only keeps numbers small."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lowering import ops
from lowering.analysis.motion import AT_REST, motions, shifted
from lowering.ir.nodes import Node, Program, inputs, postorder
from lowering.transforms.monoids.peaks import Peak, outside_folds


def _cancels(nodes: Sequence[Node], value: Node) -> bool:
    """Whether nothing that is stored or carried has a derivative by the value, in any of its elements."""
    exits = [x for node in nodes if node.effect or node.regions for x in _exits(node)]
    return all(motion == AT_REST for motion in motions(exits, {value: shifted(value)}, slightly=True))


def _exits(node: Node) -> Sequence[Node]:
    if isinstance(node.op, ops.Chunked):
        return inputs(node)
    return (*node.args, *(result for region in node.regions for result in region.results))


def _has_derivative(program: Program, value: Node, frozen: Collection[Node]) -> bool:
    def passes(node: Node) -> bool:
        is_flat = node.op is ops.STOP_GRADIENT or (node.types and not any(own.dtype.is_float for own in node.types))
        return node not in frozen and (node.effect or not is_flat)

    return value in postorder(program.body.roots, within=passes)


def cancelling(program: Program, peak: Peak) -> list[Node] | None:
    """Values to take as constants, after which no derivative passes through the extreme. None if one must."""
    if peak.extreme.args[0].op is ops.STOP_GRADIENT or not _has_derivative(program, peak.extreme, ()):
        return []
    nodes, tops = outside_folds(program), [peak.extreme]
    for node in nodes:
        is_guard = node.op in (peak.function, ops.SELECT) or isinstance(node.op, ops.View | ops.Cast | ops.CustomJVP)
        if is_guard and node.dtype.is_float and not set(tops).isdisjoint(node.args):
            tops.append(node)
    for top in tops:
        if not _has_derivative(program, peak.extreme, [top]) and _cancels(nodes, top):
            return [top]
    return None
