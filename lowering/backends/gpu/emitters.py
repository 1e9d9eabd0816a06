"""Which *emitter* turns a stage of a GPU's plan into code (Mosaic GPU, Triton or XLA), and what the kernel costs."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax

from lowering import ops
from lowering.backends.accelerator.memory import value_obstacles
from lowering.backends.accelerator.places import place_of
from lowering.backends.accelerator.stages import MOSAIC, TRITON, XLA, Launch, failure_of, size, struct
from lowering.backends.gpu.cost import InWarps
from lowering.backends.gpu.hopper.design import Design
from lowering.backends.gpu.hopper.trust import has_passed_here
from lowering.backends.gpu.resources import Resources, excess, resources
from lowering.decisions import Decision
from lowering.devices import HOPPER, Gpu, gpu_machine
from lowering.errors import Unavailable, Unsupported
from lowering.ir.nodes import Node
from lowering.ir.op import Array
from lowering.ir.types import Buffer
from lowering.limits import deep_recursion
from lowering.options import Options
from lowering.schedule.cost import is_surely_faster
from lowering.schedule.cost.accelerators import Scatter
from lowering.schedule.cost.estimate import Estimate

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


def is_serial(node: Node) -> bool:
    """Whether Triton's kernel would make the access in a loop."""
    if isinstance(node.op, ops.Store) and node.op.combine not in (None, ops.Overwrite.ORDERED):
        return any(True for _ in place_of(node).colliding())
    return isinstance(node.op, ops.Put) and any(True for _ in value_obstacles(place_of(node)))


def by_mosaic(launch: Launch, contents: Mapping[Buffer, Array], gpu: Gpu) -> Sequence[Array]:
    if reason := why_no_mosaic(gpu):
        raise Unavailable(f"{launch.name} is planned for the emitter '{MOSAIC}', but {reason}")
    return importlib.import_module("lowering.backends.gpu.hopper.launch").call(launch, contents, gpu)


@dataclass(frozen=True)
class GpuKernel:
    launch: Launch
    gpu: Gpu
    emitter: str
    reason: str | None = None
    """Why it is XLA's, or else why it is not Mosaic GPU's."""
    design: Design | None = None
    decision: Decision | None = None
    """If both Mosaic GPU and Triton could take it."""

    @functools.cached_property
    def resources(self) -> Resources:
        found, design = resources(self.launch, self.gpu), self.design
        if design is None:
            return found
        return dataclasses.replace(found, stages=design.depth, shared_memory=design.shared_memory(design.depth))

    def cost_with(self, spilled_share: float) -> Estimate:
        machine = gpu_machine(self.gpu, "gpu", rounds=not self.launch.exact)
        if self.emitter == XLA:
            return Scatter(self.launch.inventory, machine)
        return InWarps(self.launch, self.resources, machine, spilled_share)

    @functools.cached_property
    def unspilled(self) -> Estimate:
        return self.cost_with(0)

    @functools.cached_property
    def cost(self) -> Estimate:
        share = 1 - self.gpu.registers / max(self.resources.registers, 1)
        return self.cost_with(share) if share > 0 and not self.launch.stage.is_cold else self.unspilled

    @property
    def serial(self) -> list[Node]:
        """The accesses that it makes in a loop. A second attempt is rare, and may be slow."""
        is_hot = self.emitter == TRITON and not self.launch.stage.is_cold
        return list(filter(is_serial, self.launch.nodes)) if is_hot else []

    def excess(self, options: Options) -> Unsupported | None:
        """With no back end named, spills that cost very much also make XLA the better default."""
        spills_too_much = options.backend is None and is_surely_faster(self.unspilled.seconds, self.cost.seconds)
        return None if self.emitter == XLA else excess(self.launch, self.resources, self.gpu, spills_too_much)

    def note(self, says_why: bool) -> str:
        if self.emitter == XLA:
            return str(self.reason)
        own, seconds = self.resources, self.cost.seconds / self.launch.times
        how = f"Triton, {own.warps} warps"
        if self.emitter == MOSAIC:
            how = f"Mosaic GPU, since it loops over 16-bit products: {own.warps} warps, and 4 that copy"
        how += f", {own.stages} stages, an estimated {size(own.shared_memory)} of shared memory"
        how += f", {own.registers} registers a thread for values and {seconds * 1e6:.0f} us"
        if self.launch.stage.is_cold:
            return f"{how}; it only repeats spoiled tiles"
        return f"{how}; not Mosaic GPU: {self.reason}" if says_why and self.reason else how

    def confirmed(self) -> GpuKernel:
        """Mosaic GPU infers the layouts of values, and only trying shows whether it can."""
        launch, buffers = self.launch, self.launch.needed

        def attempt() -> None:
            function = jax.jit(lambda *arrays: by_mosaic(launch, dict(zip(buffers, arrays)), self.gpu))
            with deep_recursion(), jax.enable_x64(True):
                function.trace(*map(struct, buffers)).lower(lowering_platforms=("cuda",))

        if self.emitter == MOSAIC and not launch.interpret and (failure := failure_of(attempt)):
            return GpuKernel(launch, self.gpu, TRITON, f"it rejects the kernel: {failure}")
        return self


def choose(launch: Launch, gpu: Gpu, options: Options) -> GpuKernel:
    """Between Mosaic GPU and Triton."""
    if reason := why_not_tried(options, gpu):
        return GpuKernel(launch, gpu, TRITON, reason)
    try:
        design = Design(launch, gpu)
    except Unsupported as refusal:
        return GpuKernel(launch, gpu, TRITON, refusal.message + (f" ({refusal.source})" if refusal.source else ""))
    site = f"emitter:{launch.name}"
    if (site, TRITON) in options.schedule:
        decision = Decision(site, "a kernel", TRITON, (MOSAIC,))
        return GpuKernel(launch, gpu, TRITON, "the schedule prefers Triton", decision=decision)
    return GpuKernel(launch, gpu, MOSAIC, design=design, decision=Decision(site, "a kernel", MOSAIC, (TRITON,)))
