"""Small machines with the real back ends' passes, on which short programs already need tiles, chunks and stages."""

import dataclasses
from functools import partial

from lowering.backends.gpu import target as gpu
from lowering.backends.native import target as native
from lowering.backends.passes.fission import isolate
from lowering.cpus import CPUS
from lowering.machine import Machine, MatrixUnit
from lowering.passes.pipeline import Pipeline, Target
from lowering.schedule.blocking import Blocking

FOR_MATRIX_UNITS = (
    "promote snapshots slabs states tapes tables isolate fission squeeze speculate promote_scaled orient halves "
    "hoisting"
)


def changed(target, **fields):
    """Each field is its machine's or its blocking's."""

    def own(part):
        return dataclasses.replace(part, **{name: value for name, value in fields.items() if name in vars(part)})

    assert fields.keys() <= {*vars(target.machine), *vars(target.blocking)}
    return dataclasses.replace(target, machine=own(target.machine), blocking=own(target.blocking))


def with_passes(target, pipeline, without="", **replaced):
    phases = (vars(pipeline)[phase].items() for phase in ("canonical", "tiling", "blocks"))
    kept = ({name: replaced.get(name, run) for name, run in own if name not in without.split()} for own in phases)
    return dataclasses.replace(target, pipeline=Pipeline(*kept))


def processor(name):
    return native.target_of(CPUS[name], name)


GPU_PASSES = gpu.pipeline(speculates_from=0)
VECTORS = changed(processor("avx2"), workers=4)
MANY_WORKERS = with_passes(changed(VECTORS, caches_stores=False, product=None), GPU_PASSES, without=FOR_MATRIX_UNITS)
TINY_UNIT = with_passes(
    changed(MANY_WORKERS, near_bytes=0, blocks_in_registers=True, alignment=2, matrix=MatrixUnit(2, True, 2)),
    GPU_PASSES,
    isolate=partial(isolate, loads_anywhere=False),
)
"""A GPU on which every product is large."""
SMALL_UNIT = Target(
    "gpu",
    Machine(
        "h100", 4, 1, MatrixUnit(8, True, 16, True), keeps_denormals=True, blocks_in_registers=True, caches_stores=False
    ),
    Blocking(rows=16, chunk=8, square=8, elements=1 << 12, longest_sum=32, longest_row=256, alignment=8),
    GPU_PASSES,
)
