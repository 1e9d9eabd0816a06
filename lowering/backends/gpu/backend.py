"""The GPU back end: tiles on the grid, and folds as loops inside the kernel.

The program is lowered for smaller and smaller blocks, and the cost model picks among the plans that fit the device.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from lowering import ops
from lowering.analysis.matrices import has_large_product
from lowering.backends.accelerator import mapped, stages
from lowering.backends.accelerator.stages import MOSAIC, TRITON, XLA, Launch, device_of, launches
from lowering.backends.gpu import emitters, one_pass, rules
from lowering.backends.gpu.emitters import GpuKernel
from lowering.backends.gpu.hopper.design import Design
from lowering.backends.gpu.hopper.interpreter import interpreted
from lowering.backends.gpu.resources import SHORTEST_SIDE, UNIT
from lowering.backends.gpu.target import (
    BLOCKINGS_OF_LONG_ROWS,
    BLOCKINGS_OF_PAIRS,
    BLOCKS,
    BLOCKS_IN_LONG_SCANS,
    BLOCKS_WITHOUT_PRODUCTS,
    blocking_of,
    target_of,
)
from lowering.backends.gpu.triton import compiler, launchers
from lowering.backends.gpu.triton.arithmetic import TABLE
from lowering.backends.gpu.triton.launch import Kernels, sources
from lowering.backends.ladder import Rung, descend, forced_blocks, with_blocks
from lowering.backends.xla import backend as xla
from lowering.decisions import Choices, Schedule
from lowering.devices import GPUS, MATRIX_ROWS, Gpu, gpu_described
from lowering.errors import Unavailable, Unsupported
from lowering.ir.nodes import Program
from lowering.ir.op import Array
from lowering.options import Options
from lowering.passes.pipeline import Lowerings, Target, lower
from lowering.schedule.cost import CLEAR_GAIN, MOST_ERROR, NEAR_THE_LIMIT, SMALLEST_GAIN, is_surely_faster
from lowering.schedule.cost.estimate import Estimate
from lowering.schedule.search import Candidate
from lowering.thresholds import TOLERATED_SHARE, WORTH_A_SEARCH

supports = TABLE.supports
_XLA_ERROR = 2
"""On an H100, six plans of the XLA back end took 1.5 to 2.7 times their estimates."""


class _Attempt(NamedTuple):
    plan: Program
    kernels: list[GpuKernel]
    choices: Choices
    """Those that the search has forced."""


def _seconds(kernels: Sequence[GpuKernel]) -> float:
    return sum(own.cost.seconds for own in kernels)


def _excess(kernels: Sequence[GpuKernel], options: Options) -> Unsupported | None:
    return next(filter(None, (own.excess(options) for own in kernels)), None)


def _scatters(plan: Program) -> dict[Launch, str]:
    """The launches that only scatter. They are left to XLA, if others have work to do on the arguments."""
    found, every = {}, launches(plan)
    for launch in every:
        stores = [node for node in launch.nodes if isinstance(node.op, ops.Store) and emitters.is_serial(node)]
        if stores and not has_large_product(launch.nodes, SHORTEST_SIDE) and mapped.suits(launch):
            found[launch] = mapped.reason(stores[0])
    return found if any(set(plan.inputs) & set(launch.read) for launch in every if launch not in found) else {}


def _has_long_scans(plan: Program) -> bool:
    return any(decision.kind == "lengthen" for decision in plan.schedule)


def _is_wasteful(kernels: Sequence[GpuKernel], has_products: bool) -> bool:
    """Whether they are far from what their arithmetic, bytes and launches take. Beside products, only spills count."""
    least = sum(max(own.cost.least_seconds, own.cost.work_seconds + own.cost.launch_seconds) for own in kernels)
    spills = CLEAR_GAIN * _seconds(kernels) > sum(own.unspilled.seconds for own in kernels)
    return spills or (not has_products and _seconds(kernels) > NEAR_THE_LIMIT * least)


def _copies_for_idle_workers(plan: Program, kernels: Sequence[GpuKernel]) -> Choices:
    """The private copies that the plan has declined for what its slowest kernel writes, if that leaves most idle."""
    slowest = max(kernels, key=lambda own: own.cost.seconds)
    if slowest.cost.busy > TOLERATED_SHARE * slowest.gpu.cores:
        return ()
    written = {buffer.name for buffer in slowest.launch.written}
    declined = (own.name for own in plan.schedule if own.kind == "copies" and own.choice == "no")
    return tuple((site, "yes") for site in declined if written.intersection(re.split(r"\W", site)[1:]))


def _best_attempt(program: Program, name: str, options: Options) -> tuple[Target, _Attempt]:
    gpu, has_products = GPUS[name], has_large_product(program.body.roots, SHORTEST_SIDE)
    blocks = BLOCKS if has_products else BLOCKS_WITHOUT_PRODUCTS
    usual = [target_of(name, blocking_of(block), options) for block in blocks]
    long = [target_of(name, blocking_of(block, has_long_scans=True), options) for block in BLOCKS_IN_LONG_SCANS]
    short = [target_of(name, blocking, options) for blocking in BLOCKINGS_OF_PAIRS]
    streaming = [target_of(name, blocking, options) for blocking in BLOCKINGS_OF_LONG_ROWS] if has_products else short
    tries_mosaic = has_products and emitters.why_not_tried(options, gpu) is None
    lowerings = Lowerings(program, usual[0], options)

    @functools.cache
    def with_kernels(lowered: Program) -> tuple[Program, list[GpuKernel]]:
        plan = stages.with_options(lowered, options)
        left = _scatters(plan) if options.backend is None else {}
        return plan, [
            GpuKernel(own, gpu, XLA, left[own]) if own in left else emitters.choose(own, gpu, options)
            for own in launches(plan)
        ]

    def judge(target: Target, choices: Choices = ()) -> Candidate[_Attempt]:
        plan, kernels = with_kernels(lowerings.plan(target, choices))
        is_too_large, lacks_mosaic = _excess(kernels, options) is not None, not any(own.design for own in kernels)
        spills_little = SMALLEST_GAIN * _seconds(kernels) <= sum(own.unspilled.seconds for own in kernels)
        may_suit_mosaic = tries_mosaic and lacks_mosaic and target.blocking.rows > MATRIX_ROWS
        flaws = is_too_large, any(own.serial for own in kernels), lacks_mosaic
        fits = spills_little and not is_too_large and not may_suit_mosaic
        return Candidate(_Attempt(plan, kernels, choices), _seconds(kernels), flaws, fits)

    def unstaged(target: Target, choices: Choices) -> Candidate[_Attempt]:
        return judge(target, choices + one_pass.unstaged(lowerings.tiled(target, choices).schedule))

    def challenged(
        best: Candidate[Rung[_Attempt]], targets: Sequence[Target], choices: Choices = (), gain: float = 1
    ) -> Candidate[Rung[_Attempt]]:
        rival = descend(targets, options, functools.partial(judge, choices=choices), WORTH_A_SEARCH)
        return rival if rival.beats(best, gain) else best

    forced = forced_blocks([*usual, *long, *streaming, *short], options)
    best = descend(forced or usual, options, judge, WORTH_A_SEARCH)
    for _ in range(0 if forced else options.too_large):
        best = descend(usual[usual.index(best.found[0]) + 1 :] or usual[-1:], options, judge, WORTH_A_SEARCH)
    if not (forced or options.too_large or options.is_strict):
        if best.seconds > WORTH_A_SEARCH and _has_long_scans(best.found[1].plan):
            best = challenged(best, long, gain=1 / CLEAR_GAIN)  # they store fewer states
        cut = one_pass.cut_of_state(best.found[1].plan.schedule) if best.seconds > WORTH_A_SEARCH else ()
        if cut and (together := one_pass.kept_together(lowerings.tiled(usual[0], cut).schedule)):
            # Every tile repeats a chunk's pairs, so chunks are short.
            targets = [own for own in usual if own.blocking.chunk <= MATRIX_ROWS]
            rival = descend(targets, options, functools.partial(unstaged, choices=cut + together), WORTH_A_SEARCH)
            best = best if best.beats(rival, 1 / MOST_ERROR) else rival  # stored states must be worth their room
        if best.flaws[0] or _is_wasteful(best.found[1].kernels, has_products):
            best = challenged(best, streaming, gain=CLEAR_GAIN)
        # Tiles that are too short for the tensor cores might round a score unlike the plan that repeats it.
        if has_products and not options.repeats_scores and _is_wasteful(best.found[1].kernels, has_products):
            best = challenged(best, short, gain=CLEAR_GAIN)
    if best.seconds > WORTH_A_SEARCH and not (options.schedule or options.is_strict):
        target, (plan, kernels, _) = best.found
        if copies := _copies_for_idle_workers(plan, kernels):
            targets = usual if target in usual and not options.too_large else [target]
            best = challenged(best, targets, copies, CLEAR_GAIN)
    target, (plan, kernels, choices) = best.found
    others = short if target in short or not has_products else streaming if target in streaming else ()
    offered = [*usual, *(long if _has_long_scans(plan) else ()), *others]
    return target, _Attempt(with_blocks(plan, target, offered), kernels, choices)


def _leave_to_xla_if_faster(program: Program, kernels: Sequence[GpuKernel], name: str, options: Options) -> None:
    ours, least = _seconds(kernels), sum(own.cost.least_seconds for own in kernels)
    if ours > WORTH_A_SEARCH and is_surely_faster(least, ours):
        theirs = _XLA_ERROR * sum(own.seconds for own in xla.estimates(xla.plan(program, options, name, None), name))
        if is_surely_faster(theirs, ours):
            times = f"{theirs * 1e6:.0f} us on XLA, and {ours * 1e6:.0f} us as kernels"
            raise Unsupported(f"the cost model expects {times}")


def check_available(gpu: Gpu) -> None:
    if reason := compiler.why_missing():
        raise Unavailable(reason)
    launchers.working(compiler.processor_of(gpu))


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    name = stages.device_name(device, options, gpu_described)
    gpu = GPUS[name]
    if not (options.interpret or options.target):
        check_available(gpu)
    target, (lowered, found, choices) = _best_attempt(program, name, options)
    if after is not None:
        return lower(program, target, dataclasses.replace(options, schedule=choices + options.schedule), after)
    serial = {own.launch: own.serial for own in found}
    left = mapped.left_to_xla(serial, options, MATRIX_ROWS)
    kernels = [GpuKernel(x.launch, gpu, XLA, left[x.launch]) if x.launch in left else x.confirmed() for x in found]
    no_mosaic = emitters.why_not_tried(options, gpu)
    notes = [f"kernel {k + 1}: {own.note(says_why=not no_mosaic)}" for k, own in enumerate(kernels)]
    if no_mosaic and (options.emitter or has_large_product(lowered.body.roots, MATRIX_ROWS)):
        notes.append(f"no kernel is Mosaic GPU's: {no_mosaic}")
    schedule = Schedule((*lowered.schedule, *filter(None, (own.decision for own in kernels))))
    lowered = stages.with_emitters(dataclasses.replace(lowered, schedule=schedule), [own.emitter for own in kernels])
    finished = stages.finished(lowered, options, UNIT, notes, {} if left else serial, _excess(kernels, options))
    is_forced = options.emitter or options.tile or options.chunk or options.schedule or options.is_strict
    if options.backend is None and not is_forced:
        _leave_to_xla_if_faster(program, kernels, name, options)
    return finished


def kernels_of(plan: Program) -> list[GpuKernel]:
    gpu = device_of(plan, GPUS)
    return [
        GpuKernel(own, gpu, own.emitter, design=Design(own, gpu) if own.emitter == MOSAIC else None)
        for own in launches(plan)
    ]


def verify(plan: Program) -> None:
    """Raises `Unsupported` if a kernel would break a rule of the GPU's, as far as that shows before compiling."""
    for launch in launches(plan):
        if launch.emitter != XLA:
            rules.check_blocks(launch)
    kernels_of(plan)  # each design checks its own copies


def _has_mosaic(plan: Program) -> bool:
    return any(launch.emitter == MOSAIC for launch in launches(plan))


def run(plan: Program, arrays: Sequence[Array]) -> list[Array]:
    if plan.settings.get("interpret") and _has_mosaic(plan):
        return interpreted(run_here, plan, arrays)
    return run_here(plan, arrays)


def run_here(plan: Program, arrays: Sequence[Array]) -> list[Array]:
    verify(plan)
    by_mosaic = functools.partial(emitters.by_mosaic, gpu=device_of(plan, GPUS))
    return stages.run(plan, arrays, {TRITON: Kernels(plan).call, MOSAIC: by_mosaic, XLA: mapped.call})


def check(plan: Program) -> None:
    if _has_mosaic(plan):
        stages.check_compiles(plan, run)


def compile_kernels(plan: Program) -> None:
    """Triton's, which are kept for when the plan runs. Raises `Unavailable` if one is of no use."""
    check_available(device_of(plan, GPUS))
    verify(plan)
    launchers.check_lowers(Kernels(plan).binaries.values())


def source(plan: Program) -> str:
    """A Python module with each of its Triton kernels."""
    written, parts = sources(plan), [compiler.IMPORTS]
    for launch in launches(plan):
        if own := written.get(launch.name):
            parts.append(f"# {own.name}: {own.programs} programs, {own.warps} warps, {own.stages} stages\n{own.text}")
        else:
            parts.append(f"# {launch.name} has no such source, since its emitter is '{launch.emitter}'\n")
    return "\n\n".join(parts)


def estimates(plan: Program) -> list[Estimate]:
    return [own.cost for own in kernels_of(plan)]


def seconds(plan: Program) -> float:
    """The cost model's estimate. Infinite for a plan that only the interpreter can run."""
    kernels = kernels_of(plan)
    return math.inf if _excess(kernels, Options(backend="gpu")) else _seconds(kernels)


def scratch_bytes(plan: Program) -> int:
    return max((own.resources.shared_memory for own in kernels_of(plan)), default=0)
