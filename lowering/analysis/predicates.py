"""Which booleans of a block decide whether the block matters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from lowering import build, ops
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, Region, buffer_of, cached, constant, postorder
from lowering.ir.rewrite import inline
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL
from lowering.ops import control
from lowering.thresholds import PIECES

_MOST_CANDIDATES = 24


@cached
def is_cheap(node: Node) -> bool:
    """Whether it can be had without a contraction or a loop."""
    if isinstance(node.op, ops.Contract | ops.Put | ops.Cumulate | ops.Ordering) or node.effect:
        return False
    return isinstance(node.op, ops.Param | ops.Result) or all([is_cheap(arg) for arg in node.args])


def conjuncts(mask: Node) -> list[Node]:
    """The masks that are all true wherever this one is."""
    return [part for arg in mask.args for part in conjuncts(arg)] if mask.op is ops.AND else [mask]


def conditions(mask: Node) -> frozenset[Node]:
    """Its conjuncts, whatever shape they are stretched to. A mask that is always true has none."""
    if mask.op is ops.AND or isinstance(mask.op, ops.Broadcast):
        return frozenset().union(*map(conditions, mask.args))
    return frozenset() if constant(mask) is True else frozenset((mask,))


def assuming(predicate: Node, value: bool) -> dict[Node, Node]:
    """The substitution for a predicate that has one value everywhere, and for what follows from that."""
    known = {predicate: build.full(predicate.type, value)}
    if isinstance(predicate.op, ops.View | ops.Broadcast) or predicate.op is ops.NOT:
        known |= assuming(predicate.args[0], value != (predicate.op is ops.NOT))
    elif predicate.op is (ops.AND if value else ops.OR):
        for part in predicate.args:
            known |= assuming(part, value)
    return known


def candidates(region: Region) -> list[Node]:
    """The cheap booleans that change from chunk to chunk, largest first."""
    start, size = region.params[:2]
    moving = region.bound - {start, size}

    def is_candidate(node: Node) -> bool:
        if not _is_mask(node) or isinstance(node.op, ops.View | ops.Broadcast) or size not in node.shape:
            return False
        results = (part for part in postorder([node]) if isinstance(part.op, ops.Result))
        is_of_chunk = start in node.free and node.free.isdisjoint(moving)
        return is_of_chunk and is_cheap(node) and all(part.free.isdisjoint(region.bound) for part in results)

    return list(filter(is_candidate, reversed(region.nodes)))[:_MOST_CANDIDATES]


def _is_mask(node: Node) -> bool:
    return len(node.types) == 1 and not node.regions and node.dtype is BOOL


def is_worth_a_branch(predicate: Node, region: Region) -> bool:
    """Between products on a matrix unit, a branch costs more than two kinds of test can save.

    One guards the arithmetic on a vector, as a test for an empty row does, and nearly always holds. The other reads a
    whole operand of the products.
    """
    parts = list(postorder([predicate]))
    operands = {arg for node in region.nodes if isinstance(node.op, ops.Contract) for arg in node.args[:2]}
    loads = (node for node in parts if isinstance(node.op, ops.Load) and node.dtype.is_float)
    tested = {buffer_of(load) for load in loads if len(varying(load.shape)) == 1}
    arithmetic = postorder(region.roots, within=lambda node: not _is_mask(node))
    is_a_guard = any(isinstance(node.op, ops.Load) and buffer_of(node) in tested for node in arithmetic)
    return not operands or (not is_a_guard and operands.isdisjoint(parts))


def saves_work(predicate: Node, region: Region) -> bool:
    """A test of a block's floats reads them once more. That pays only where the block takes far longer."""

    def cost(roots: Sequence[Node]) -> float:
        moving = postorder(roots, within=lambda node: not node.free.isdisjoint(region.params))
        own = (node for node in moving if not node.regions and not isinstance(node.op, ops.Param))
        return sum(max(x.op.cost, isinstance(x.op, ops.Memory)) * elements(x.op.domain(x)) for x in own)

    reads_floats = any(isinstance(x.op, ops.Load) and x.rank and x.dtype.is_float for x in postorder([predicate]))
    return (
        not reads_floats
        or any(node.regions for node in region.nodes)
        or PIECES * cost([predicate]) < cost(region.roots)
    )


def guards(nodes: Iterable[Node], is_idle: Callable[[Mapping[Node, Node]], bool]) -> list[Node]:
    """Predicates of which each must hold somewhere in a block, or the block does nothing."""
    found: list[Node] = []
    covered: set[Node] = set()
    for node in nodes:
        for value in (False, True) if node not in covered else ():
            if is_idle(assuming(node, value)):
                found.append(~node if value else node)
                covered.update(assuming(node, not value))
                break
    return found


def has_masks(roots: Iterable[Node]) -> bool:
    """Whether some fold or sweep may skip blocks."""
    loops = (node for node in postorder(roots) if isinstance(node.op, ops.Chunked))
    masks = (mask for loop in loops if control.role(loop) is not ops.Role.SUM for mask in candidates(loop.regions[0]))
    tests = (mask for mask in masks if mask.op in (ops.LT, ops.LE, ops.EQ, ops.HINT) or not mask.op.cost)
    return any(not mask.args[0].dtype.is_float for mask in tests)


@cached
def skipping_masks(loop: Node) -> list[Node]:
    """Of a fold or a sweep: the masks of integers that must each hold somewhere in a chunk, or it is skipped."""
    body = loop.regions[0]
    inner = (own for own in body.nodes if isinstance(own.op, ops.Counted) and control.role(own) is not ops.Role.SUM)
    if not isinstance(loop.op, ops.Fold) and (control.is_grid(loop) or any(True for _ in inner)):
        return []
    unchanged = control.initial(loop) if isinstance(loop.op, ops.Fold) else body.params[2:]
    is_idle = functools.partial(does_nothing, body, unchanged)
    return guards((mask for mask in candidates(body) if not (mask.args and mask.args[0].dtype.is_float)), is_idle)


def given(body: Region, known: Mapping[Node, Node]) -> Region:
    """A loop's body where some of its values are known."""
    return build.region(body.params, lambda *_: inline(Region((), body.effects, body.results), (), known))


def does_nothing(body: Region, unchanged: Sequence[Node], known: Mapping[Node, Node]) -> bool:
    """Whether it then has no effect, and gives the `unchanged` values."""
    trial = given(body, known)
    return not trial.effects and not differing(trial.results, unchanged)


def differing(values: Sequence[Node], expected: Sequence[Node]) -> list[int]:
    pairs = enumerate(zip(values, expected))
    return [k for k, (a, b) in pairs if a is not b and (constant(a) is None or constant(a) != constant(b))]
