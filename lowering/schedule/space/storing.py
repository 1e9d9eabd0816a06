"""Store a value, or compute it again? Whoever has that choice asks here.

`is_worth_storing` weighs the time, and `room` bounds the memory. A value is stored for speed only if both allow it.
"""

from __future__ import annotations

from collections.abc import Iterable

from lowering.machine import Machine, MatrixUnit

MOST_GROWTH = 2
ANY_MACHINE = Machine("any", 1, lanes=16, matrix=MatrixUnit(16, rounds=True, terms=256), shared_bytes=0)
"""For what is chosen before the machine is known. This one multiplies faster than a CPU and slower than a GPU, beside
its memory. Nothing stays in its caches from one stage to the next.
"""


def room(sizes: Iterable[int]) -> int:
    """The most elements that may be stored only for speed, beside arrays of these sizes that are there anyway."""
    return MOST_GROWTH * sum(sizes)


def is_worth_storing(
    machine: Machine,
    size: float,
    repeats: float,
    operations: float = 0,
    terms: float = 0,
    read: float = 0,
    is_prefetched: bool = False,
    launches: int = 0,
) -> bool:
    """Whether storing a value of `size` bytes takes less time than computing it `repeats` times in all.

    To compute all of it once takes so many elementwise `operations`, in the units of `Op.cost`, and so many `terms` of
    products of f32, and loads `read` bytes. The stored value is loaded in each of the repeats, which costs nothing
    after the first if it `is_prefetched` behind other work. `launches` are the stages that are there only to store it.
    """
    vectors = machine.lanes * machine.instructions
    multiplying = machine.matrix.terms / 2 if machine.matrix and machine.matrix.rounds else vectors
    computing = operations / vectors + terms / multiplying + read / machine.shared_bandwidth
    loading = 0 if is_prefetched else size / machine.shared_bandwidth
    bandwidth = machine.shared_bandwidth if size <= machine.shared_bytes else machine.memory_bandwidth
    launching = launches * machine.launch_seconds * machine.clock * machine.workers
    return (repeats - 1) * (computing - loading) > 2 * size / bandwidth + launching
