"""Every pass, in order. Each takes a program, the target and the options, and gives a program with the same meaning."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from lowering.ir.nodes import Program
from lowering.limits import deep_recursion
from lowering.options import Options
from lowering.passes.accumulate import accumulate
from lowering.passes.axes import find_axes
from lowering.passes.distribute import distribute
from lowering.passes.fills import find_fills
from lowering.passes.folds import lower_folds
from lowering.passes.fuse import fuse_chunks, fuse_loads
from lowering.passes.pad import pad
from lowering.passes.project import project
from lowering.passes.prune import prune
from lowering.passes.scans import sink_stores
from lowering.passes.sizes import choose_sizes
from lowering.passes.split import split_folds
from lowering.passes.stream import stream
from lowering.passes.strong_zero import strong_zero
from lowering.passes.vectorize import vectorize
from lowering.targets import Target

SHAPING: dict[str, Callable[..., Program]] = {
    "simplify": prune,
    "fuse_loads": fuse_loads,
    "vectorize": vectorize,
    "axes": find_axes,
    "fuse_chunks": fuse_chunks,
    "scans": sink_stores,
}
"""The passes that know no target. The gradient of a program with folds or loops is derived from their result."""
PASSES: dict[str, Callable[[Program, Target, Options], Program]] = {
    **SHAPING,
    "fills": find_fills,
    "stream": stream,
    "sizes": choose_sizes,
    "split": split_folds,
    "distribute": distribute,
    "accumulate": accumulate,
    "folds": lower_folds,
    "project": project,
    "pad": pad,
    "strong_zero": strong_zero,
    "prune": prune,
}


def lower(program: Program, target: Target, options: Options, after: str | None = None) -> Program:
    """The plan, or the program as it stands `after` one pass."""
    program = dataclasses.replace(program, settings={"backend": target.backend, "target": target.name})
    with deep_recursion():
        for name, run in PASSES.items():
            program = run(program, target, options)
            if name == after:
                break
    return program
