"""Whether a parallel loop becomes a tensor axis. It pays where the iterations are tiny, or read the same memory."""

from __future__ import annotations

from lowering import build, ops
from lowering.analysis.work import elements, estimate
from lowering.ir.nodes import Node, Region
from lowering.ops.access import access
from lowering.ops.dynamic import is_fixed
from lowering.schedule.cost import MOVED_ELEMENT
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler, Site
from lowering.simplify.linear import linear
from lowering.thresholds import SHORT_AXIS


def _is_column(load: Node, counter: Node) -> bool:
    last = access(load)[1][-1]
    return not last.rank and linear(last).terms.get(counter) == 1


def _pays(body: Region) -> bool:
    work = Work(body.effects)
    loads = [node for node in work.nodes if isinstance(node.op, ops.Load) and node.rank and node.dtype.is_float]
    read = {node: elements(node.shape) * work.runs[node] for node in loads}
    shared = sum(count for node, count in read.items() if body.params[0] not in node.free)
    arithmetic = sum(work.of(node) for node in work.nodes if isinstance(node.op, ops.Combining))
    largest = max((elements(node.shape) for node in work.nodes if node.types and not node.regions), default=1)
    # An iteration that walks down a column uses one element of each cache line.
    strided = sum(count for node, count in read.items() if _is_column(node, body.params[0]))
    return (
        largest < SHORT_AXIS
        or 2 * strided > sum(read.values())
        or (2 * shared >= sum(read.values()) and 0 < arithmetic < MOVED_ELEMENT * shared)
    )


def choose_vectors(loop: Node, length: Node, body: Region, scheduler: Scheduler) -> bool:
    varying = [node for node in body.nodes if body.params[0] in node.free]
    is_ragged = any(body.params[0] in length.free for node in varying for length in node.lengths)
    if estimate(length) <= 1 or is_ragged:
        return False
    # A loop of a runtime length stays off the grid, so a target of many slow workers would run it step by step.
    is_serial = not scheduler.machine.caches_stores and not is_fixed(build.dim(length))
    pays = _pays(body) or (is_serial and not any(isinstance(node.op, ops.Combining) for node in body.nodes))
    return scheduler.agrees(Site.at("vectorize", "the parallel loop", loop, build.dim(length)), pays)
