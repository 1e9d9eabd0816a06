"""The statement that adds a finished temporary into a buffer, for passes that run after tiles are chosen."""

from __future__ import annotations

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.types import Buffer
from lowering.options import Options
from lowering.passes.tiling.axes import find_axes
from lowering.passes.tiling.sizes import apply_sizes
from lowering.schedule.sites import Scheduler


def add_whole(buffer: Buffer, parts: Buffer, around: Scheduler) -> tuple[Node, ...]:
    """Tiled effects that add `parts` to the buffer, summed over any leading dimensions that the buffer lacks."""

    def body() -> None:
        terms = build.load(parts.finished(), [build.coordinate(parts.shape, k) for k in range(len(parts.shape))])
        total = build.reduce(build.broadcast(terms, parts.shape), ops.ADD, range(len(parts.shape) - len(buffer.shape)))
        places = [build.coordinate(buffer.shape, k) for k in range(total.rank)]
        build.store(buffer, places, build.cast(total, buffer.dtype), combine=ops.ADD)

    scheduler = Scheduler(around.machine, around.blocking, Options())
    tiled = find_axes(Program("", (), (buffer,), build.region((), body)), scheduler)
    return apply_sizes(tiled, scheduler).body.effects
