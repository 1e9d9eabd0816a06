"""XLA as a machine. It spreads each op over the device, so its blocks are large. Off a CPU, only memory limits them."""

from __future__ import annotations

import dataclasses
import math
from functools import partial

from lowering.backends.passes.sorts import fit_sorts
from lowering.backends.passes.spills import spill_loads, spill_tapes
from lowering.backends.passes.states import stage_states
from lowering.backends.passes.trees import combine_in_trees
from lowering.backends.xla.scores import order_scores
from lowering.cpus import CPUS, cores
from lowering.devices import GPUS, TPUS, cpu_machine, gpu_machine, tpu_machine
from lowering.machine import Machine
from lowering.passes.pipeline import SHAPING, Passes, Pipeline, Target, listed, unscheduled
from lowering.passes.tiling.zeroing import find_fills
from lowering.schedule.blocking import Blocking

ELEMENTS_ON_XLA = 1 << 26
"""The most that one value should hold where XLA runs a plan on a GPU or a TPU."""
_OWN: Passes = {
    "sorts": unscheduled(fit_sorts),
    "trees": combine_in_trees,
    "snapshots": partial(spill_loads, shaping=listed(f"{SHAPING} stream")),
    "states": stage_states,
    "tapes": spill_tapes,
    "scores": order_scores,
    "zeroing": unscheduled(partial(find_fills, in_parts=False)),
}
_CANONICAL = listed("specialize simplify bounds sorts read_back unmerge long_scans", _OWN)
_ON_A_CPU = Pipeline(
    _CANONICAL,
    listed(f"{SHAPING} zeroing stream sizes headroom widen distribute", _OWN),
    listed("accumulate zeroing.2 folds project scores pad strong_zero simplify.2", _OWN),
)
_IN_BATCHES = Pipeline(
    _CANONICAL,
    listed(f"snapshots {SHAPING} states tapes zeroing stream sizes headroom widen distribute", _OWN),
    listed("accumulate zeroing.2 trees folds project scores pad strong_zero simplify.2", _OWN),
)


def targets_of(platform: str) -> list[Target]:
    """The largest blocks first. Where memory must be bounded, smaller blocks of pairs let a mask skip more of them."""
    if platform == "cpu":
        blocking = Blocking(
            rows=512, chunk=512, square=4096, elements=1 << 22, longest_sum=1 << 14, longest_row=1 << 20
        )
        return [Target("xla", Machine(platform, 1), blocking, _ON_A_CPU)]
    is_gpu, most = platform != "tpu", ELEMENTS_ON_XLA
    machine = Machine(platform, 1, has_f64=is_gpu, keeps_denormals=is_gpu, spreads_ops=True)
    blockings = (Blocking(side, side, most, most, most, most, alignment=16) for side in (math.isqrt(most), 2048))
    return [Target("xla", machine, blocking, _IN_BATCHES) for blocking in blockings]


def machine_of(device: str, rounds: bool) -> Machine:
    """For the cost of a plan. On a CPU, XLA has vectors of 256 bits, quick launches, and slow ways through memory."""
    if device in GPUS:
        machine = gpu_machine(GPUS[device], device, rounds)
    elif device in TPUS:
        machine = tpu_machine(TPUS[device], device, rounds)
    else:
        machine = cpu_machine(dataclasses.replace(CPUS["avx2"], cores=cores()), device)
        machine = dataclasses.replace(machine, launch_seconds=1e-8, memory_bandwidth=1.2)
    return dataclasses.replace(machine, spreads_ops=True)
