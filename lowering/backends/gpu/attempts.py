"""The choice of a GPU plan's blocks.

The program is lowered for smaller and smaller blocks, and the cost model picks among the plans that fit the device.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from lowering import ops
from lowering.analysis.matrices import has_large_product
from lowering.backends.accelerator import mapped, stages
from lowering.backends.accelerator.memory import value_obstacles
from lowering.backends.accelerator.places import place_of
from lowering.backends.accelerator.stages import MOSAIC, TRITON, XLA, Launch, launches, size
from lowering.backends.gpu import emitters
from lowering.backends.gpu import resources as gpu_resources
from lowering.backends.gpu.resources import SHORTEST_SIDE, Resources
from lowering.backends.gpu.target import BLOCKS, BLOCKS_IN_LONG_SCANS, BLOCKS_WITHOUT_PRODUCTS, target_of
from lowering.backends.ladder import descend, forced_blocks, with_blocks
from lowering.devices import GPUS, MATRIX_ROWS, Gpu, gpu_machine
from lowering.errors import Unsupported
from lowering.ir.nodes import Node, Program
from lowering.ir.types import Buffer
from lowering.options import Options
from lowering.passes.pipeline import Target, lower
from lowering.schedule.cost.accelerators import InRegisters, Scatter
from lowering.schedule.cost.estimate import Estimate
from lowering.schedule.search import Candidate

_MOST_REGISTERS = {"chosen": 420, "named": 1360}
"""Beyond the first, spills make XLA the better default. Beyond the second, compiling takes minutes."""
_SLIGHTLY_SLOWER = 1.1
WORTH_COMPARING = 1e-4
"""Seconds."""


def is_serial(node: Node) -> bool:
    if isinstance(node.op, ops.Store) and node.op.combine not in (None, ops.Overwrite.ORDERED):
        return any(True for _ in place_of(node).colliding())
    return isinstance(node.op, ops.Put) and any(True for _ in value_obstacles(place_of(node)))


def _scatters(plan: Program) -> dict[str, emitters.ChosenEmitter]:
    """The launches that only scatter. They are left to XLA, if others have work to do on the arguments."""
    found, others = {}, set[Buffer]()
    for launch in launches(plan):
        stores = [node for node in launch.nodes if isinstance(node.op, ops.Store) and is_serial(node)]
        if stores and not has_large_product(launch.nodes, SHORTEST_SIDE) and mapped.suits(launch):
            where = stages.source_of(stores[:1]) or "an unknown line"
            found[launch.name] = emitters.ChosenEmitter(XLA, f"XLA, since the store at {where} has no parallel form")
        else:
            others.update(launch.read)
    return {} if others.isdisjoint(plan.inputs) else found


@dataclass(frozen=True)
class GpuKernel:
    launch: Launch
    gpu: Gpu
    choice: emitters.ChosenEmitter

    @functools.cached_property
    def resources(self) -> Resources:
        found, design = gpu_resources.resources(self.launch, self.gpu), self.choice.design
        if design is None:
            return found
        return dataclasses.replace(found, stages=design.depth, shared_memory=design.shared_memory(design.depth))

    @property
    def spilled_share(self) -> float:
        return 0 if self.launch.stage.is_cold else max(1 - self.gpu.registers / max(self.resources.registers, 1), 0)

    def cost_with(self, spilled_share: float) -> Estimate:
        machine = gpu_machine(self.gpu, "gpu", rounds=not self.launch.exact)
        if self.choice.emitter == XLA:
            return Scatter(self.launch.inventory, machine)
        return InRegisters(self.launch.inventory, machine, spilled_share, fetches_ahead=self.resources.stages > 1)

    @functools.cached_property
    def cost(self) -> Estimate:
        return self.cost_with(self.spilled_share)

    def excess(self, options: Options) -> Unsupported | None:
        if self.choice.emitter == XLA:
            return None
        most = _MOST_REGISTERS["named" if options.backend or self.launch.stage.is_cold else "chosen"]
        return gpu_resources.excess(self.launch, self.resources, self.gpu, most)

    def note(self, says_why: bool) -> str:
        own, emitter = self.resources, self.choice.emitter
        how = {
            MOSAIC: f"Mosaic GPU, since it loops over 16-bit products: {own.warps} warps, and 4 that copy",
            TRITON: f"Triton, {own.warps} warps",
        }.get(emitter)
        if how is None:
            return str(self.choice.reason)
        how += f", {own.stages} stages, an estimated {size(own.shared_memory)} of shared memory"
        seconds = self.cost.seconds / self.launch.times
        how += f", {own.registers} registers a thread for values and {seconds * 1e6:.0f} us"
        if self.launch.stage.is_cold:
            return f"{how}; it only repeats spoiled tiles"
        return f"{how}; not Mosaic GPU: {self.choice.reason}" if says_why and self.choice.reason else how


@dataclass(frozen=True)
class Attempt:
    target: Target
    plan: Program
    kernels: list[GpuKernel]
    excess: Unsupported | None

    @staticmethod
    def of(target: Target, plan: Program, kernels: list[GpuKernel], options: Options) -> Attempt:
        return Attempt(target, plan, kernels, next(filter(None, (own.excess(options) for own in kernels)), None))

    @property
    def seconds(self) -> float:
        return sum(own.cost.seconds for own in self.kernels)

    @property
    def has_mosaic(self) -> bool:
        return any(own.choice.emitter == MOSAIC for own in self.kernels)

    @property
    def has_serial(self) -> bool:
        hot = (own.launch for own in self.kernels if own.choice.emitter == TRITON and not own.launch.stage.is_cold)
        return any(is_serial(node) for launch in hot for node in launch.nodes)

    @functools.cached_property
    def fits(self) -> bool:
        """Whether spills, if it has any, cost little."""
        unspilled = sum(own.cost_with(0).seconds for own in self.kernels)
        return self.excess is None and self.seconds <= _SLIGHTLY_SLOWER * unspilled


def _has_long_scans(plan: Program) -> bool:
    return any(decision.kind == "lengthen" for decision in plan.schedule)


def best_attempt(program: Program, name: str, options: Options) -> Attempt:
    gpu, has_products = GPUS[name], has_large_product(program.body.roots, SHORTEST_SIDE)
    usual = [target_of(name, block, options) for block in (BLOCKS if has_products else BLOCKS_WITHOUT_PRODUCTS)]
    long = [target_of(name, block, options, has_long_scans=True) for block in BLOCKS_IN_LONG_SCANS]
    tries_mosaic = has_products and emitters.why_not_tried(options, gpu) is None

    def judge(target: Target) -> Candidate[Attempt]:
        plan = stages.with_options(lower(program, target, options), options)
        left = _scatters(plan) if options.backend is None else {}
        kernels = [GpuKernel(x, gpu, left.get(x.name) or emitters.choose(x, gpu, options)) for x in launches(plan)]
        own = Attempt.of(target, plan, kernels, options)
        may_suit_mosaic = tries_mosaic and target.blocking.rows > MATRIX_ROWS and not own.has_mosaic
        flaws = own.excess is not None, own.has_serial, not own.has_mosaic
        return Candidate(own, own.seconds, flaws, own.fits and not may_suit_mosaic)

    forced = forced_blocks([*usual, *long], options)
    best = descend(forced or usual, options, judge, WORTH_COMPARING)
    for _ in range(0 if forced else options.too_large):
        best = descend(usual[usual.index(best.found[0]) + 1 :] or usual[-1:], options, judge, WORTH_COMPARING)
    is_settled = forced or options.too_large or options.is_strict or best.seconds <= WORTH_COMPARING
    if _has_long_scans(best.found[1].plan) and not is_settled:
        rival = descend(long, options, judge, WORTH_COMPARING)
        best = rival if rival.beats(best) else best
    target, attempt = best.found
    ways = [*usual, *long] if _has_long_scans(attempt.plan) else usual
    return dataclasses.replace(attempt, plan=with_blocks(attempt.plan, target, ways))
