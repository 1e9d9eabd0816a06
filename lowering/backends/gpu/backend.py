"""The GPU back end: tiles on the grid, and folds as loops inside the kernel."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from lowering.analysis.matrices import has_large_product
from lowering.backends.accelerator import mapped, stages
from lowering.backends.accelerator.stages import MOSAIC, TRITON, XLA, Launch, launches
from lowering.backends.gpu import emitters
from lowering.backends.gpu.attempts import WORTH_COMPARING, Attempt, GpuKernel, best_attempt, is_serial
from lowering.backends.gpu.hopper.design import Design
from lowering.backends.gpu.hopper.interpreter import interpreted
from lowering.backends.gpu.processors import processor
from lowering.backends.gpu.resources import UNIT, Resources
from lowering.backends.gpu.triton import compiler, launchers
from lowering.backends.gpu.triton.arithmetic import TABLE
from lowering.backends.gpu.triton.source import IMPORTS
from lowering.backends.xla import backend as xla
from lowering.decisions import Schedule
from lowering.devices import GPUS, MATRIX_ROWS, Gpu, gpu_described
from lowering.errors import IntentError, Unavailable, Unsupported
from lowering.ir.nodes import Program
from lowering.ir.op import Array
from lowering.options import Options
from lowering.passes.pipeline import lower
from lowering.schedule.cost.estimate import Estimate

supports = TABLE.supports
_MUCH_FASTER = 4
"""XLA's estimate is near a lower bound, since it has no waits, spills or idle cores. And XLA needs more memory."""


def _device(plan: Program) -> Gpu:
    name = str(plan.settings.get("target", "gpu"))
    if name not in GPUS:
        raise IntentError(f"the gpu back end has no target '{name}'; there are: {', '.join(GPUS)}")
    return GPUS[name]


def _leave_to_xla_if_faster(program: Program, best: Attempt, options: Options) -> None:
    least = sum(own.cost.least_seconds for own in best.kernels)
    if best.seconds > max(_MUCH_FASTER * least, WORTH_COMPARING):
        name = best.target.machine.name
        seconds = sum(own.seconds for own in xla.estimates(xla.plan(program, options, name, None), name))
        if best.seconds > _MUCH_FASTER * seconds:
            times = f"{seconds * 1e6:.0f} us on XLA, and {best.seconds * 1e6:.0f} us as kernels"
            raise Unsupported(f"the cost model expects {times}")


def check_available(gpu: Gpu) -> None:
    if reason := compiler.why_missing():
        raise Unavailable(reason)
    launchers.working(processor(gpu))


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    name = stages.device_name(device, options, gpu_described)
    gpu = GPUS[name]
    if not options.interpret:
        check_available(gpu)
    no_mosaic = emitters.why_not_tried(options, gpu)
    best = best_attempt(program, name, options)
    if after is not None:
        return lower(program, best.target, options, after)
    found = [own.launch for own in best.kernels]
    on_triton = (own.launch.nodes if own.choice.emitter == TRITON else () for own in best.kernels)
    serial = mapped.Serial(found, [list(filter(is_serial, nodes)) for nodes in on_triton], options, MATRIX_ROWS)

    def settled(own: GpuKernel) -> GpuKernel:
        why = serial.why(own.launch)
        choice = emitters.ChosenEmitter(XLA, why) if why else emitters.confirmed(own.choice, own.launch, gpu)
        return GpuKernel(own.launch, gpu, choice)

    best = Attempt.of(best.target, best.plan, list(map(settled, best.kernels)), options)
    chosen = [own.choice.emitter for own in best.kernels]
    notes = [f"kernel {k + 1}: {own.note(says_why=not no_mosaic)}" for k, own in enumerate(best.kernels)]
    if no_mosaic and (options.emitter or has_large_product(best.plan.body.roots, MATRIX_ROWS)):
        notes.append(f"no kernel is Mosaic GPU's: {no_mosaic}")
    schedule = Schedule((*best.plan.schedule, *filter(None, (own.choice.decision for own in best.kernels))))
    lowered = stages.with_emitters(dataclasses.replace(best.plan, schedule=schedule), chosen, TRITON)
    finished = stages.finished(lowered, options, UNIT, notes, serial.remaining, best.excess)
    is_forced = options.emitter or options.tile or options.chunk or options.schedule or options.is_strict
    if options.backend is None and not is_forced:
        _leave_to_xla_if_faster(program, best, options)
    return finished


def run(plan: Program, arrays: Sequence[Array]) -> list[Array]:
    if plan.settings.get("interpret") and MOSAIC in emitters.of_plan(plan).values():
        return interpreted(run_here, plan, arrays)
    return run_here(plan, arrays)


def run_here(plan: Program, arrays: Sequence[Array]) -> list[Array]:
    return stages.run(plan, arrays, emitters.Kernels(plan, _device(plan)).call)


def check(plan: Program) -> None:
    if MOSAIC in emitters.of_plan(plan).values():
        stages.check_compiles(plan, run)


def verify(plan: Program) -> None:
    emitters.verify(plan, _device(plan))


def compile_kernels(plan: Program) -> None:
    """Triton's, which are kept for when the plan runs. Raises `Unavailable` if one is of no use."""
    launchers.check_lowers(list(emitters.Kernels(plan, _device(plan)).binaries.values()))


def source(plan: Program) -> str:
    """A Python module with each of its Triton kernels."""
    sources, parts = emitters.sources(plan, _device(plan)), [IMPORTS]
    for name, emitter in emitters.of_plan(plan).items():
        if own := sources.get(name):
            parts.append(f"# {name}: {own.programs} programs, {own.warps} warps, {own.stages} stages\n{own.text}")
        else:
            parts.append(f"# {name} has no such source, since its emitter is '{emitter}'\n")
    return "\n\n".join(parts)


def _kernels(plan: Program) -> list[GpuKernel]:
    gpu, found = _device(plan), launches(plan)

    def kernel(launch: Launch, emitter: str) -> GpuKernel:
        design = Design(launch, gpu) if emitter == MOSAIC else None
        return GpuKernel(launch, gpu, emitters.ChosenEmitter(emitter, design=design))

    return list(map(kernel, found, emitters.of_plan(plan).values()))


def resources(plan: Program) -> list[Resources]:
    """For each launch."""
    return [own.resources for own in _kernels(plan)]


def estimates(plan: Program) -> list[Estimate]:
    return [own.cost for own in _kernels(plan)]


def seconds(plan: Program) -> float:
    """The cost model's estimate. Infinite for a plan that only the interpreter can run."""
    kernels = _kernels(plan)
    fits = not any(own.excess(Options(backend="gpu")) for own in kernels)
    return sum(own.cost.seconds for own in kernels) if fits else math.inf


def scratch_bytes(plan: Program) -> int:
    return max((own.shared_memory for own in resources(plan)), default=0)
