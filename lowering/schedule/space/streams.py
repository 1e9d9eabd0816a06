"""Which axis of a reduction or a contraction is walked in chunks, as a fold."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from lowering import build, ops
from lowering.analysis.exponents import sums_in_exponents
from lowering.analysis.matrices import product_axes, sides
from lowering.analysis.work import elements, estimate, is_light
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import Dim
from lowering.ops import control
from lowering.ops.access import access
from lowering.ops.dynamic import is_fixed
from lowering.ops.reductions import Reduced, reduced_axes
from lowering.rewriting.slicing import Slicer
from lowering.schedule.sites import Scheduler, Site
from lowering.thresholds import GROWTH, SHORT_SUM

_MOST_TERMS = 1 << 13
"""Of a sum over several short axes. One chain of more additions would lose digits."""


def is_matrix_product(node: Node) -> bool:
    return isinstance(node.op, ops.Contract) and min(sides(node)) > 1


def _is_deep_product(node: Node) -> bool:
    """Whether it has more than a few rows, columns and terms, unlike one over the coordinates of points."""
    if not isinstance(node.op, ops.Contract):
        return False
    return min(*sides(node), math.prod(estimate(own.length) for own in reduced_axes(node))) > SHORT_SUM


def repeated_sums(program: Program, scheduler: Scheduler) -> set[Node]:
    """Those that another plan computes too, and that both must add in the same parts."""
    can_agree = scheduler.options.repeats_scores and not scheduler.machine.matrix_rows
    return sums_in_exponents(program) if can_agree else set()


def adds_up(loop: Node, terms: set[Node]) -> bool:
    return control.role(loop) is ops.Role.SUM and not terms.isdisjoint(loop.regions[0].results)


class Streams:
    def __init__(self, program: Program, scheduler: Scheduler) -> None:
        self.scheduler, self.machine, self.blocking = scheduler, scheduler.machine, scheduler.blocking
        self.nodes = list(program.body.reached)
        self.loops = [node for node in self.nodes if isinstance(node.op, ops.Chunked)]
        self.chunks = {loop.regions[0].params[1] for loop in self.loops}
        folds = (loop for loop in self.loops if control.role(loop) not in (ops.Role.TILE, ops.Role.SUM))
        self.starts = {loop.regions[0].params[0] for loop in folds}
        self.repeated = repeated_sums(program, scheduler)
        products = filter(is_matrix_product, self.nodes)
        self.sides = self.chunks.intersection(length for product in products for length in product.shape)

    def operand_widths(self, node: Node, axes: Sequence[int | None]) -> Iterator[int]:
        """The elements, for one step of the axis, of each operand of a matrix product that it runs through.

        A reduction of rows that a product also takes counts as one, since it must take as many rows at once.
        """
        reached = Slicer(build.span(0, 1), zip(node.args, axes)).reached
        operands = {x for own in (node, *(x for x, _ in reached)) if is_matrix_product(own) for x in own.args[:2]}
        if isinstance(node.op, ops.Reduce) and not self.sides.isdisjoint(node.shape):
            operands.add(node.args[0])
        # An axis that a later sum is about to cut into chunks will not be wide for long.
        later = {length for length, terms in self.long_sums if node in terms}
        for x, axis in (slot for slot in reached if slot[0] in operands):
            yield math.prod(estimate(d) for k, d in enumerate(x.shape) if k != axis and is_fixed(d) and d not in later)

    @functools.cached_property
    def long_sums(self) -> list[tuple[Dim, set[Node]]]:
        """Each long axis that is reduced, with all that its terms are computed from."""
        axes = ((own.length, x) for x in self.nodes if isinstance(x.op, ops.Reduction) for own in reduced_axes(x))
        return [(length, set(postorder(x.args))) for length, x in axes if estimate(length) > self.blocking.longest_sum]

    def is_row(self, terms: Node, axis: int | None) -> bool:
        """Whether it is their last axis, and does not come from the columns of arrays, which a cache reads slowly."""
        if axis != terms.rank - 1 or not self.machine.near_bytes:
            return axis == terms.rank - 1
        loads = (x for x in postorder([terms]) if isinstance(x.op, ops.Load) and x.shape == terms.shape)
        return not any(len(along := varying(access(x)[1][-1].shape)) > 0 and axis not in along for x in loads)

    def longest(self, node: Node, axes: Sequence[int | None]) -> int:
        """The longest axis that is reduced without a fold."""
        machine, blocking = self.machine, self.blocking
        if node in self.repeated:
            return blocking.longest_sum
        if machine.widest_sum and (widths := list(self.operand_widths(node, axes))):
            return min(blocking.longest_sum, max(blocking.elements // max(widths), blocking.square))
        if not isinstance(node.op, ops.Contract):
            # Rows are summed as they lie in memory; a long column is no row.
            return blocking.longest_row if self.is_row(node.args[0], axes[0]) else blocking.longest_sum
        if machine.matrix_rows:
            return blocking.longest_sum
        if blocking.product and product_axes(node, self.loops):
            return blocking.product[2]
        # Within a fold, one operand is packed once for all chunks, and a long sum costs nothing more.
        is_in_a_fold = not node.free.isdisjoint(self.starts)
        return blocking.longest_sum if is_in_a_fold else min(blocking.longest_sum, 2 * blocking.square)

    def outgrows_the_cache(self, node: Node, axes: Sequence[int | None]) -> bool:
        """Whether the axis runs through pairs that are too many for a core's own cache, even in the shortest tiles."""
        terms = list(postorder([node]))
        if not self.machine.near_bytes or any(map(_is_deep_product, terms)):
            return False
        loads = [x.shape for x in terms if isinstance(x.op, ops.Load) and x.rank]
        sides = {d for d in self.chunks if any(d not in shape for shape in loads)}
        least = {d: min(estimate(d), self.blocking.alignment) if d in sides else 1 for d in self.chunks}
        most = max([self.machine.near_bytes // 4, *(GROWTH * elements(shape, least) for shape in loads)])
        if all(elements(x.shape, least) <= most for x in terms):
            return False
        return any(elements(x.shape, least) > most for x, _ in Slicer(build.span(0, 1), zip(node.args, axes)).reached)

    def pays(self, node: Node, length: int, axes: Sequence[int | None]) -> bool:
        if length <= self.longest(node, axes):
            if length > self.blocking.chunk and node not in self.repeated and self.outgrows_the_cache(node, axes):
                return True
            # With the later axes that it removes, it may still have too many terms.
            later = itertools.dropwhile(lambda own: own.axes != axes, reduced_axes(node))
            terms = math.prod(estimate(own.length) for own in later if is_fixed(own.length))
            return length > 1 and terms > max(self.longest(node, axes), _MOST_TERMS)
        if node in self.repeated:
            return True
        if self.machine.widest_sum and any(self.operand_widths(node, axes)):
            return True  # the operands would not fit
        # If another reduction needs this axis whole, cutting it here would only compute the operand twice.
        others = (own for own in postorder(node.args) if isinstance(own.op, ops.Reduce | ops.Cumulate))
        is_needed_whole = any(length in own.args[0].shape and length not in own.shape for own in others)
        return length > self.blocking.longest_row or not is_needed_whole or all(map(is_light, node.args))

    def streams(self, node: Node, length: Dim, axes: Sequence[int | None]) -> bool:
        if isinstance(length, Node) and isinstance(length.op, ops.Extent) and self.blocking.has_long_scans:
            return self.pays(node, length.op.capacity, axes)
        if isinstance(length, Node) and is_fixed(length):  # the time of a fold follows the true length
            return estimate(length) > self.blocking.chunk or self.pays(node, estimate(length), axes)
        if isinstance(length, Node):  # a value of unknown length has no room, unless it is a chunk already
            return not isinstance(length.op, ops.Extent) and length not in self.chunks
        pays = self.pays(node, length, axes)
        # There is no choice if the axis fills no chunk, or is so long that one chain of additions would lose digits.
        terms = math.prod(estimate(own.length) for own in reduced_axes(node) if is_fixed(own.length))
        if (length < self.blocking.chunk and not pays) or (terms > self.blocking.longest_row and pays):
            return pays
        return self.scheduler.agrees(Site.at("stream", f"the {node.op}", node, length), pays)

    def choose(self, node: Node) -> Reduced | None:
        return next((axis for axis in reduced_axes(node) if self.streams(node, *axis)), None)
