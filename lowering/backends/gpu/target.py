"""A GPU as a machine, the sizes that suit it, and the passes that lead to its kernels."""

from __future__ import annotations

from functools import partial

from lowering.backends.accelerator.stages import MOSAIC
from lowering.backends.gpu.passes.bins import sum_into_bins
from lowering.backends.gpu.passes.crossings import part_crossings
from lowering.backends.gpu.passes.halves import scale_to_halves
from lowering.backends.gpu.passes.operands import hoist_operands
from lowering.backends.gpu.passes.owners import find_owners
from lowering.backends.gpu.passes.partials import store_partials
from lowering.backends.gpu.passes.promote import promote, promote_scaled
from lowering.backends.gpu.passes.scatters import stage_scatters
from lowering.backends.gpu.passes.slabs import stage_slabs
from lowering.backends.gpu.passes.speculate import speculate
from lowering.backends.gpu.passes.unorder import unorder
from lowering.backends.gpu.passes.windows import add_in_windows
from lowering.backends.gpu.resources import SCORE_PART, SHORTEST_SIDE
from lowering.backends.passes.chains import chain_scores
from lowering.backends.passes.fission import isolate, set_apart
from lowering.backends.passes.late_sums import postpone_sums
from lowering.backends.passes.lengths import lengths_as_inputs
from lowering.backends.passes.orient import orient, orient_reductions, squeeze
from lowering.backends.passes.spills import spill_loads, spill_tapes
from lowering.backends.passes.states import stage_states
from lowering.backends.passes.tables import list_runs
from lowering.devices import GPUS, gpu_machine
from lowering.options import Options
from lowering.passes.blocks.pad import pad
from lowering.passes.blocks.strong_zero import in_a_loop, strong_zero
from lowering.passes.pipeline import Passes, Pipeline, Target, listed, unscheduled
from lowering.schedule.blocking import Blocking

_OWN: Passes = {
    "promote": unscheduled(promote),
    "slabs": stage_slabs,
    "partials": store_partials,
    "unorder": unscheduled(unorder),
    "windows": unscheduled(add_in_windows),
    "owners": find_owners,
    "scatters": unscheduled(stage_scatters),
    "crossings": part_crossings,
    "states": stage_states,
    "tapes": spill_tapes,
    "chains": partial(chain_scores, step=SCORE_PART, accumulates=True),
    "tables": list_runs,
    "pad": unscheduled(partial(pad, to_powers_of_two=True)),
    "bins": sum_into_bins,
    "isolate": isolate,
    "fission": set_apart,
    "squeeze": squeeze,
    "promote_scaled": unscheduled(promote_scaled),
    "strong_zero": partial(strong_zero, careful=in_a_loop),
    "orient": orient,
    "late_sums": postpone_sums,
    "columns": orient_reductions,
    "halves": scale_to_halves,
    "hoisting": hoist_operands,
    "lengths": unscheduled(lengths_as_inputs),
}
_SHAPING = "fuse_loads unorder vectorize windows owners scatters axes fuse_chunks scans"


def pipeline(speculates_from: int) -> Pipeline:
    own: Passes = {
        **_OWN,
        "snapshots": partial(spill_loads, shaping=listed(f"{_SHAPING} stream", _OWN)),
        "speculate": partial(speculate, least_work=speculates_from),
    }
    return Pipeline(
        listed("specialize simplify promote bounds read_back unmerge", own),
        listed(
            f"snapshots slabs partials {_SHAPING} states tapes crossings zeroing stream chains sizes headroom split "
            "widen distribute",
            own,
        ),
        listed(
            "accumulate zeroing.2 folds project tables pad bins isolate fission squeeze speculate promote_scaled "
            "strong_zero orient late_sums columns halves hoisting lengths simplify.2",
            own,
        ),
    )


BlockSizes = tuple[int, int, int, int]
"""Rows, columns, the depth of one step of a long product, and the most elements in a value."""
BLOCKS: tuple[BlockSizes, ...] = (
    (128, 256, 64, 1 << 15),
    (128, 128, 64, 1 << 15),
    (128, 64, 64, 1 << 15),
    (64, 64, 64, 1 << 14),
    (64, 32, 32, 1 << 14),
    (32, 32, 32, 1 << 13),
    (32, 16, 32, 1 << 11),
    (16, 16, 16, 1 << 10),
)
BLOCKS_WITHOUT_PRODUCTS = (128, 64, 128, 1 << 14), (64, 64, 64, 1 << 13), (64, 32, 64, 1 << 12), *BLOCKS[-2:]
BLOCKS_IN_LONG_SCANS = (64, 64, 64, 1 << 13), (64, 32, 32, 1 << 13), (32, 32, 32, 1 << 13)
"""For a scan whose lengthened chunks are cut into tiles. No value holds a whole chunk."""
BLOCKINGS_OF_PAIRS = tuple(
    Blocking(rows, chunk, chunk, elements, longest_sum=64, longest_row=64)
    for rows, chunk, elements in ((16, 256, 1 << 14), (16, 128, 1 << 13), (8, 128, 1 << 12), (4, 128, 1 << 11))
)
"""For values that are much larger than memory's, and that no matrix unit takes. No row of them is held whole, and a
tile may be as short as the registers and the number of workers ask."""
BLOCKINGS_OF_LONG_ROWS = tuple(
    Blocking(rows, 128, 64, 1 << 14, longest_sum=256, longest_row=256, alignment=SHORTEST_SIDE) for rows in (128, 64)
)
"""For large products, beside rows of pairs that would spill if they were held whole."""


def blocking_of(block: BlockSizes, has_long_scans: bool = False) -> Blocking:
    return Blocking(*block, 256, 1 << 12, alignment=SHORTEST_SIDE, has_long_scans=has_long_scans)


def target_of(name: str, blocking: Blocking, options: Options) -> Target:
    machine = gpu_machine(GPUS[name], name, options.precision != "highest")
    # Shortcuts cannot save the launch of a second attempt in a stage with fewer operations than that launch displaces.
    displaced = int(machine.launch_seconds * machine.clock * machine.workers * machine.lanes)
    return Target("gpu", machine, blocking, pipeline(0 if options.emitter == MOSAIC else displaced))
