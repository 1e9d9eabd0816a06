"""A TPU as a machine, the sizes that suit it, and the passes that lead to its kernels."""

from __future__ import annotations

from functools import partial

from lowering.backends.passes.chains import chain_scores
from lowering.backends.passes.fission import isolate, set_apart
from lowering.backends.passes.lengths import lengths_as_inputs
from lowering.backends.passes.orient import orient, squeeze
from lowering.backends.passes.spills import spill_tapes
from lowering.backends.passes.tables import list_runs
from lowering.backends.tpu.windows import LANES
from lowering.devices import TPUS, tpu_machine
from lowering.options import Options
from lowering.passes.pipeline import SHAPING, Passes, Pipeline, Target, listed, unscheduled
from lowering.schedule.blocking import Blocking

_OWN: Passes = {
    "tapes": spill_tapes,
    "chains": partial(chain_scores, step=512, accumulates=False),
    "tables": list_runs,
    "isolate": partial(isolate, loads_anywhere=False),
    "fission": set_apart,
    "squeeze": squeeze,
    "orient": orient,
    "lengths": unscheduled(lengths_as_inputs),
}
_PIPELINE = Pipeline(
    listed("specialize simplify bounds read_back unmerge", _OWN),
    listed(f"{SHAPING} tapes zeroing stream chains sizes headroom distribute", _OWN),
    listed(
        "accumulate zeroing.2 folds project tables pad isolate fission squeeze strong_zero orient lengths simplify.2",
        _OWN,
    ),
)
_BLOCKS = (512, 512, 512, 1 << 19), (256, 256, 256, 1 << 17), (128, 128, 128, 1 << 15), (32, 128, 32, 1 << 11)
"""Rows, chunk, square and elements."""


def targets_of(name: str, options: Options) -> list[Target]:
    """From the fastest blocks to the smallest."""
    blockings = (Blocking(*own, longest_sum=2048, longest_row=1 << 14, alignment=min(own[0], LANES)) for own in _BLOCKS)
    machine = tpu_machine(TPUS[name], name, options.precision != "highest")
    return [Target("tpu", machine, blocking, _PIPELINE) for blocking in blockings]
