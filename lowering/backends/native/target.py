"""A processor as a machine, the sizes that suit it, and the passes that lead to its vector code."""

from __future__ import annotations

from functools import partial

from lowering.backends.native.passes.carries import store_carries
from lowering.backends.native.passes.checkpoints import checkpoint_tapes
from lowering.backends.native.passes.exits import leave_early
from lowering.backends.native.passes.fields import move_records
from lowering.backends.native.passes.insertions import insert_directly
from lowering.backends.native.passes.narrow import narrow_products
from lowering.backends.native.passes.permutations import invert_permutations
from lowering.backends.native.passes.skew import skew
from lowering.backends.native.passes.sliding import slide_windows
from lowering.backends.native.passes.slots import into_slots
from lowering.backends.native.passes.steps import swap_buffers
from lowering.backends.native.passes.strip_mining import strip_mine
from lowering.backends.passes.late_sums import postpone_lane_sums
from lowering.backends.passes.sorts import fit_sorts, sort_values
from lowering.backends.passes.states import spread_scans
from lowering.backends.passes.trees import combine_in_trees
from lowering.cpus import Cpu
from lowering.devices import cpu_machine
from lowering.passes.blocks.strong_zero import strong_zero, term_by_term
from lowering.passes.canonical.seams import split_at_seams
from lowering.passes.pipeline import SHAPING, Passes, Pipeline, Target, listed, unscheduled
from lowering.passes.tiling.distribute import distribute
from lowering.passes.tiling.widen import widen_sums
from lowering.schedule.blocking import Blocking

_OWN: Passes = {
    "sorts": unscheduled(lambda program: fit_sorts(sort_values(program))),
    "insertions": unscheduled(insert_directly),
    "permutations": unscheduled(invert_permutations),
    "carries": unscheduled(store_carries),
    "steps": unscheduled(swap_buffers),
    "seams": unscheduled(split_at_seams),
    "skew": skew,
    "fields": move_records,
    "strip_mining": strip_mine,
    "exits": unscheduled(leave_early),
    "sliding": unscheduled(slide_windows),
    "checkpoints": checkpoint_tapes,
    "spread": spread_scans,
    "trees": combine_in_trees,
    "widen": partial(widen_sums, counts_rows=True),
    "distribute": partial(distribute, may_repeat=True),
    "strong_zero": partial(strong_zero, careful=term_by_term),
    "narrow": narrow_products,
    "across": postpone_lane_sums,
    "slots": into_slots,
}


def _pipeline(cpu: Cpu) -> Pipeline:
    narrow = "narrow" if cpu.has_bf16_dot else ""
    blocks = "accumulate zeroing.2 trees folds insertions project pad strong_zero"
    loops = "checkpoints fields zeroing strip_mining stream exits sliding"  # `stream` cannot cut what the last two make
    return Pipeline(
        listed("specialize simplify bounds sorts permutations carries steps read_back seams unmerge long_scans", _OWN),
        listed(f"skew {SHAPING} {loops} sizes headroom spread split widen distribute", _OWN),
        listed(f"{blocks} {narrow} across slots simplify.2", _OWN),
    )


def target_of(cpu: Cpu, name: str) -> Target:
    machine = cpu_machine(cpu, name)
    blocking = Blocking(
        rows=64, chunk=64, square=128, elements=cpu.block_elements, longest_sum=1024, longest_row=1 << 15,
        alignment=machine.lanes, product=(512, 64, 2048 if cpu.second_cache >= 1 << 20 else 1024),
        strip=(4, 8, 2048), scan=32,
    )  # fmt: skip
    return Target("native", machine, blocking, _pipeline(cpu))
