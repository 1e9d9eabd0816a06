"""The one template for every barrier: slots of shared memory that one warpgroup fills and the others read.

    the warpgroup that copies                    each warpgroup that multiplies
      wait until the slot is free                  wait until the slot is full
      start the copies, which make it full         read it, and finish reading
                                                   say that it is free

Both count the slots that they have had, and take them in turn. No other code touches a barrier.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lowering.backends.gpu.hopper.design import Cell, Design, Ring
from lowering.backends.gpu.rules import TILE_ROWS
from lowering.ir.op import Array


class Slots:
    """A ring, inside the kernel."""

    def __init__(self, ring: Ring, design: Design, allocated: Sequence[Any]) -> None:
        self.ring, self.depth = ring, ring.slots(design.depth)
        self.full, self.free, *cells = allocated
        self.cells = dict(zip(ring.cells, cells))

    @staticmethod
    def needs(ring: Ring, design: Design) -> list[Any]:
        """What the kernel must allocate."""
        depth = ring.slots(design.depth)

        def memory(cell: Cell) -> Any:
            tile = TILE_ROWS, design.swizzle // cell.dtype.bytes
            tiled = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(design.swizzle)
            shape = depth * cell.copies, *cell.room
            return plgpu.SMEM(shape, cell.dtype.numpy, transforms=tiled if len(cell.lengths) == 2 else ())

        full = plgpu.Barrier(num_arrivals=ring.copies, num_barriers=depth)
        free = plgpu.Barrier(num_arrivals=design.groups, num_barriers=depth)
        return [full, free, *map(memory, ring.cells)]

    def slot(self, turn: Array) -> Array:
        return lax.rem(turn, self.depth)

    def cell(self, cell: Cell, slot: Array, group: Any) -> Any:
        found = self.cells[cell].at[slot * cell.copies + group if cell.copies > 1 else slot]
        return found if cell.room == cell.lengths else found.at[: cell.lengths[0]]

    def fill(self, turn: Array, copies: Sequence[tuple[Any, Cell, int]]) -> None:
        """Each copy has a source, a cell and a warpgroup."""
        slot = self.slot(turn)
        pl.when(turn >= self.depth)(lambda: plgpu.barrier_wait(self.free.at[slot]))
        for source, cell, group in copies:
            plgpu.copy_gmem_to_smem(source, self.cell(cell, slot, group), self.full.at[slot])
        for _ in range(self.ring.copies - len(copies)):
            plgpu.barrier_arrive(self.full.at[slot])

    def drain(self, turns: Array) -> None:
        """After the last `fill`, so that every arrival has been waited for."""
        for slot in range(self.depth):
            pl.when(turns > slot)(lambda: plgpu.barrier_wait(self.free.at[slot]))

    @contextmanager
    def reading(self, turn: Array, by_threads: bool) -> Iterator[Array]:
        """Every product that reads the slot must have ended inside. What threads read needs a fence as well."""
        slot = self.slot(turn)
        plgpu.barrier_wait(self.full.at[slot])
        yield slot
        if by_threads:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.free.at[slot])


def attend(meeting: Any) -> None:
    """At this barrier the two warpgroups that multiply wait for each other, and so take turns at the tensor cores."""
    plgpu.barrier_arrive(meeting)
    plgpu.barrier_wait(meeting)
