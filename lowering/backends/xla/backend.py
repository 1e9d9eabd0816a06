"""Plans for XLA. On a CPU their grids run in order, and on a GPU or a TPU in batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from lowering.analysis.placement import place
from lowering.analysis.work import elements
from lowering.backends.evaluator import first_contents
from lowering.backends.ladder import descend, with_blocks
from lowering.backends.xla.batches import batched
from lowering.backends.xla.operations import Operations
from lowering.backends.xla.target import machine_of, targets_of
from lowering.backends.xla.widths import choose_widths, is_whole
from lowering.devices import PLATFORMS
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.op import Array
from lowering.ir.types import Buffer
from lowering.options import Options
from lowering.passes.pipeline import Target, lower
from lowering.schedule import cost
from lowering.schedule.search import Candidate


def _is_for_cpu(plan: Program) -> bool:
    return plan.settings.get("target") == "cpu"


def operations(plan: Program) -> Region:
    """The plan's body as XLA gets it."""
    return plan.body if _is_for_cpu(plan) else batched(plan.body.effects)


def _after(body: Region, memory: Mapping[Buffer, Array], exact: bool, is_for_cpu: bool) -> dict[Buffer, Array]:
    evaluator = Operations(body, memory, exact, is_for_cpu)
    evaluator.run(place(body), ())
    return evaluator.state


def run(plan: Program, arrays: Sequence[Array]) -> list[Array]:
    """Call this with 64-bit types enabled."""
    memory = first_contents(plan, arrays)
    memory = _after(operations(plan), memory, plan.settings.get("precision") == "highest", _is_for_cpu(plan))
    return [memory[buffer] for buffer in plan.outputs]


def run_stage(stage: Node, memory: Mapping[Buffer, Array], exact: bool) -> dict[Buffer, Array]:
    """The buffers after one stage of a GPU's or a TPU's own plan."""
    return _after(batched([stage]), memory, exact, is_for_cpu=False)


def scalars(nodes: Sequence[Node], memory: Mapping[Buffer, Array]) -> list[Array]:
    """Some scalars that need no loop, in their full width."""
    return list(map(Operations(Region((), (), ()), memory, exact=False, is_for_cpu=True).passed, nodes))


def _fits(plan: Program) -> bool:
    return all(is_whole(choose_widths(Region((), (stage,), ()), is_rare=False)) for stage in plan.body.effects)


def _lowered(program: Program, targets: Sequence[Target], options: Options, after: str | None) -> Program:
    """The largest blocks with which every parallel loop runs at once, or else the smallest."""

    def judge(target: Target) -> Candidate[Program]:
        plan = lower(program, target, options)
        fits = target is targets[-1] or _fits(plan)
        return Candidate(plan, 0, flaws=(not fits,), fits=fits)

    target, plan = descend(targets, options, judge).found
    return with_blocks(plan, target, targets) if after is None else lower(program, target, options, after)


def supports(node: Node) -> bool:
    """Every op has its own `evaluate`."""
    return True


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    lowered = _lowered(program, targets_of(PLATFORMS.get(device, device)), options, after)
    is_exact = options.precision == "highest" or _is_for_cpu(lowered)
    settings = {**lowered.settings, "precision": "highest" if is_exact else "default"}
    return dataclasses.replace(lowered, settings=settings)


def scratch_bytes(plan: Program) -> int:
    """A bound: every value that a block, or a batch of them, computes in full."""
    kept = [node for node in postorder(operations(plan).roots) if node.op.is_heavy]
    return sum(elements(node.shape) * node.dtype.bytes for node in kept)


def estimates(plan: Program, device: str | None = None) -> list[cost.Estimate]:
    """A plan names only its platform, so it gets that platform's plainest machine, unless a `device` is named."""
    machine = machine_of(device or str(plan.settings["target"]), plan.settings.get("precision") != "highest")
    return cost.estimates(dataclasses.replace(plan, body=operations(plan)), machine)
