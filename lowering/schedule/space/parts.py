"""Into how many parts a fold is split, where the loops around it cannot keep the workers busy."""

from __future__ import annotations

from lowering import build, ops
from lowering.analysis.work import Work, estimate
from lowering.ir.nodes import Node
from lowering.rewriting.nests import NestRewriter
from lowering.schedule.sites import Scheduler, Site
from lowering.thresholds import PIECES, WORTH_A_WORKER


def choose_parts(fold: Node, around: NestRewriter, scheduler: Scheduler) -> int:
    workers = scheduler.machine.workers
    if workers == 1 or scheduler.options.chunk or around.items >= workers:
        return 1
    tiles = {level.params[1]: level.step for level in around.nest if isinstance(level.op, ops.Sweep)}
    chunks = -(-estimate(fold.args[0]) // fold.op_as(ops.Fold).step)
    # More parts than workers, since a mask may leave some nothing to do. Each is started, and then joined.
    most = PIECES * workers // around.items
    preferred = min(
        most,
        chunks // PIECES,
        int(Work(build.results(fold), tiles).total) // (2 * WORTH_A_WORKER),
    )
    ways = [count for count in (1, workers, most, 4 * most) if count <= chunks]
    return scheduler.decide(Site.at("parts", "the fold", fold, build.dim(fold.args[0])), max(preferred, 1), ways)
