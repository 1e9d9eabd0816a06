"""Which *emitter* turns a stage of a GPU's plan into code: Mosaic GPU, Triton, or XLA."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax

from lowering.backends.accelerator import mapped
from lowering.backends.accelerator.stages import MOSAIC, TRITON, XLA, Launch, emitters_of, in_a_thread, launches
from lowering.backends.gpu import rules
from lowering.backends.gpu.hopper.design import Design
from lowering.backends.gpu.hopper.trust import has_passed_here
from lowering.backends.gpu.processors import processor
from lowering.backends.gpu.triton import launch as triton
from lowering.backends.gpu.triton.source import TritonSource
from lowering.backends.gpu.triton.writer import written
from lowering.decisions import Decision
from lowering.devices import HOPPER, Gpu
from lowering.errors import Unavailable, Unsupported
from lowering.ir.nodes import Program
from lowering.ir.op import Array
from lowering.ir.types import Buffer
from lowering.limits import deep_recursion
from lowering.options import Options

_FIRST_JAX = (0, 11)


def why_no_mosaic(gpu: Gpu) -> str | None:
    if gpu.capability != HOPPER:
        return "its products need compute capability 9.0"
    return "it needs JAX 0.11 or later" if jax.__version_info__ < _FIRST_JAX else None


def why_not_tried(options: Options, gpu: Gpu) -> str | None:
    """Why no stage of a plan goes to Mosaic GPU."""
    if (reason := why_no_mosaic(gpu)) or options.emitter == MOSAIC:
        return reason
    if options.emitter == TRITON:
        return "the options prefer Triton"
    return None if has_passed_here() else "`intent doctor` has not passed it on this machine"


@dataclass(frozen=True)
class ChosenEmitter:
    emitter: str
    reason: str | None = None
    """Why it is XLA, or else why it is not Mosaic GPU."""
    design: Design | None = None
    decision: Decision | None = None
    """If both Mosaic GPU and Triton could take it."""


def choose(launch: Launch, gpu: Gpu, options: Options) -> ChosenEmitter:
    if reason := why_not_tried(options, gpu):
        return ChosenEmitter(TRITON, reason)
    try:
        design = Design(launch, gpu)
    except Unsupported as refusal:
        return ChosenEmitter(TRITON, refusal.message + (f" ({refusal.source})" if refusal.source else ""))
    site = f"emitter:{launch.name}"
    if dict(options.schedule).get(site) == TRITON:
        return ChosenEmitter(
            TRITON, "the schedule prefers Triton", decision=Decision(site, "a kernel", TRITON, (MOSAIC,))
        )
    return ChosenEmitter(MOSAIC, design=design, decision=Decision(site, "a kernel", MOSAIC, (TRITON,)))


def _by_mosaic(launch: Launch, contents: Mapping[Buffer, Array], gpu: Gpu) -> Sequence[Array]:
    if reason := why_no_mosaic(gpu):
        raise Unavailable(f"{launch.name} is planned for the emitter '{MOSAIC}', but {reason}")
    return importlib.import_module("lowering.backends.gpu.hopper.launch").call(launch, contents, gpu)


def confirmed(choice: ChosenEmitter, launch: Launch, gpu: Gpu) -> ChosenEmitter:
    """Mosaic GPU infers the layouts of values, and only trying shows whether it can."""
    if choice.emitter != MOSAIC or launch.interpret:
        return choice
    buffers = launch.needed

    def function(*arrays: Array) -> Sequence[Array]:
        return _by_mosaic(launch, dict(zip(buffers, arrays)), gpu)

    def attempt() -> None:
        shapes = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy) for buffer in buffers]
        with deep_recursion(), jax.enable_x64(True):
            jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",))

    error = in_a_thread(attempt).exception()
    return ChosenEmitter(TRITON, f"it rejects the kernel: {' '.join(str(error).split())[:200]}") if error else choice


def of_plan(plan: Program) -> dict[str, str]:
    return emitters_of(plan, (TRITON, MOSAIC, XLA))


def verify(plan: Program, gpu: Gpu) -> None:
    """Raises `Unsupported` if a kernel would break a rule of the GPU's, as far as that shows before compiling."""
    for launch, emitter in zip(launches(plan), of_plan(plan).values()):
        if emitter != XLA:
            rules.check_blocks(launch)
        if emitter == MOSAIC:
            Design(launch, gpu)


def sources(plan: Program, gpu: Gpu) -> dict[str, TritonSource]:
    """Of the launches that are Triton's, by name."""
    chosen = of_plan(plan)
    return {launch.name: written(launch, gpu) for launch in launches(plan) if chosen[launch.name] == TRITON}


class Kernels:
    """Those of one plan. Triton's are all compiled at once, unless they are interpreted."""

    def __init__(self, plan: Program, gpu: Gpu) -> None:
        verify(plan, gpu)
        self.gpu, self.emitters, self.sources = gpu, of_plan(plan), sources(plan, gpu)
        if not plan.settings.get("interpret"):
            self.processor = processor(gpu)
            self.binaries = dict(zip(self.sources, triton.binaries(list(self.sources.values()), self.processor)))

    def call(self, launch: Launch, contents: Mapping[Buffer, Array]) -> Sequence[Array]:
        """Run one stage, and give the buffers that it writes."""
        name = launch.name
        if self.emitters[name] == XLA:
            return mapped.call(launch, contents)
        if self.emitters[name] == MOSAIC:
            return _by_mosaic(launch, contents, self.gpu)
        if launch.interpret:
            return triton.interpreted(launch, self.sources[name], contents)
        return triton.on_a_gpu(launch, self.sources[name], self.binaries[name], self.processor, contents)
