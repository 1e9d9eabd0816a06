"""The quick tier: a random kernel after every pass, in NumPy. Nothing goes through LLVM or XLA."""

import contextlib
import random
from unittest import mock

import jax
import numpy as np
from fuzz import dynamic, interpreter
from fuzz.kernels import define
from fuzz.oracle import FORWARD, SECOND, VALUES, assert_agrees, assert_close, direction
from passes.accesses import verify_rewrite
from passes.machines import MANY_WORKERS, TINY_UNIT, VECTORS, changed

from intent.language import ordering, reductions, regions
from lowering.analysis.verifier import verify, verify_plan
from lowering.backends import reference
from lowering.backends.gpu.passes import slabs
from lowering.backends.native.passes import carries, skew, steps
from lowering.backends.passes import spills
from lowering.backends.xla import target as xla
from lowering.ir.fingerprint import fingerprint
from lowering.limits import deep_recursion
from lowering.machine import Machine
from lowering.ops.dynamic import lengths_in
from lowering.options import Options
from lowering.passes import pipeline
from lowering.passes.canonical import read_back
from lowering.passes.tiling import ties
from lowering.rewriting import blocks
from lowering.rewriting.dynamic import at_lengths
from lowering.schedule.sites import Scheduler
from lowering.schedule.space import axes, grids, groups, hoisting, sizes, streams
from lowering.transforms.gradients import residuals
from lowering.transforms.gradients.forward import tangent_program
from lowering.transforms.gradients.reverse import Gradient

TARGETS = VECTORS, *xla.targets_of("cpu"), MANY_WORKERS
SCALED = {"LARGE_BLOCK": 16, "SHORT_AXIS": 4, "VECTOR": 2, "WORTH_A_WORKER": 8}
_READERS = axes, blocks, grids, groups, read_back, sizes, carries, skew, steps
THRESHOLDS = (
    *((module, name, value) for module in _READERS for name, value in SCALED.items() if hasattr(module, name)),
    (regions, "LONGEST_CHAIN", 3),
    (regions, "_TYPICAL_CHUNK", 2),
    (ties, "_MOST_STORED", 16),
    (regions, "VECTOR", 4),
    (reductions, "CACHED", 8),
    (ordering, "LONG_AXIS", 8),
    (blocks, "_BLOCK", 4),
    (streams, "_MOST_TERMS", 8),
    (residuals, "ANY_MACHINE", Machine("slow", 1, instructions=0.1, launch_seconds=0)),
    (hoisting, "is_worth_storing", lambda *_, **__: True),
    (slabs, "SLAB_BYTES", 64),
    (spills, "MOST_CARRIED", 2),
)
"""Any threshold is sound. With these, a small program is treated as a large one would be."""


def deciding_at_random(seed):
    """Any schedule is sound. This scheduler often takes another way than the first guess."""

    def record(self, key, site, taken, ways, is_legal):
        rng = random.Random(f"{seed} {site}")
        return rng.choice([*ways, taken]) if rng.random() < 0.5 else taken

    return record


def for_call(program, arrays):
    """The program at the lengths of these arrays, and its inputs. A GPU's plan takes the lengths last."""
    lengths = lengths_in(program.inputs, arrays)
    scalars = [np.int32(lengths[own.name]) for own in program.inputs[len(arrays) :]]
    return at_lengths(program, lengths), [*arrays, *scalars]


def in_reference(program, arrays, *cutter):
    return reference.run(*for_call(program, arrays), *cutter)


class Checker:
    def __init__(self, case):
        rng, longest = random.Random(case.seed), max((max(x.shape, default=1) for x in case.arrays), default=1)
        self.case, self.options, self.target = case, Options(**case.options), rng.choice(TARGETS)
        self.target = TINY_UNIT if case.seed % 4 == 3 else self.target
        self.chunk, self.is_scaled = longest // 2 + 1, rng.random() < 0.4
        if self.is_scaled:
            side = max(longest // 3, 2)
            limits = dict.fromkeys(("rows", "chunk", "square", "scan", "longest_sum", "longest_row"), side)
            self.target = changed(self.target, **limits, alignment=max(side // 2, 1), longest_chain=2, tree=4)

    def run(self, program, arrays):
        """The plan's outputs. The first pass that changes a result, or breaks the program, is named."""
        expected = found = in_reference(program, arrays, reference.every(self.chunk))
        tolerance = 1e-4 if self.case.order == VALUES else 1e-3
        before, known = program, fingerprint(program)
        for name, after in pipeline.stages(program, self.target, self.options):
            if known != (known := fingerprint(after)):
                try:
                    verify(after)
                    verify_rewrite(before, after)
                    found = interpreter.run(*for_call(after, arrays), self.chunk)
                    assert_close("result", found, expected, tolerance)
                except Exception as error:
                    raise AssertionError(f"wrong after {name}: in {program.name}, {error}") from error
            before = after
        verify_plan(before, trusted=True)
        return found

    def tangents(self, program, arrays, directions, run):
        """`directions` has None for an input that stays as it is."""
        moved = [x.astype(array.dtype) for x, array in zip(directions, arrays) if x is not None]
        return run(tangent_program(program, [x is not None for x in directions]), [*arrays, *moved])

    def outcome(self, program):
        case, arrays = self.case, self.case.arrays
        directions = [direction(x) if own else None for x, own in zip(arrays, case.active)]
        if case.order == VALUES:
            return self.run(program, arrays), []
        if case.order == FORWARD:
            return in_reference(program, arrays), self.tangents(program, arrays, directions, self.run)
        gradient, count = Gradient(program, case.active, self.options), len(program.outputs)
        backward = gradient.backward([True] * count)
        run = in_reference if case.order == SECOND else self.run
        results = (in_reference if case.seed % 4 else run)(gradient.forward, arrays)
        arrays = [*arrays, *results[count:], *(direction(x).astype(x.dtype) for x in results[:count])]
        derivatives = run(backward, arrays)
        if case.order == SECOND:
            moving = iter(self.tangents(gradient.forward, case.arrays, directions, run)[count:])
            directions += [next(moving) if x.dtype.kind == "f" else None for x in results[count:]] + [None] * count
            derivatives += self.tangents(backward, arrays, directions, self.run)
        return results[:count], derivatives


def check(case, is_dynamic=False):
    case.expected  # noqa: B018 (an undecided program needs no compiling)
    checker = Checker(case)
    with contextlib.ExitStack() as stack:
        for threshold in THRESHOLDS if checker.is_scaled else ():
            stack.enter_context(mock.patch.object(*threshold))
        if case.seed % 5 == 0:
            stack.enter_context(mock.patch.object(Scheduler, "_record", deciding_at_random(case.seed)))
        stack.enter_context(deep_recursion())
        stack.enter_context(np.errstate(all="ignore"))
        with jax.enable_x64():
            kernel = dynamic.kernel_of(case) if is_dynamic else define(case.text)
            program = kernel._prepare(case.arrays, {})[0].program
        assert_agrees(case, *checker.outcome(program))
