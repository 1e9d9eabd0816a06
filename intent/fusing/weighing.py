"""Whether a region is taken: the cost model's seconds for its kernels, against those of the same equations on XLA."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping

import jax

from intent.fusing.groups import Group
from intent.fusing.pairs import Pairs
from intent.fusing.regions import Region, program_of
from intent.importing.graph import Value, is_float
from intent.importing.nans import Watched
from lowering import cpus
from lowering.backends import dispatch
from lowering.backends.xla.target import machine_of
from lowering.devices import PLATFORMS, cpu_machine
from lowering.limits import deep_recursion
from lowering.machine import Machine
from lowering.options import Options
from lowering.schedule import cost
from lowering.transforms.monoids.derive import derived

MUCH_MEMORY = 512 << 20
"""Pairs of so many bytes are not stored, whatever that costs."""
_PASSES = 3
"""A value and its gradient cost so many times the value: a step has a derivative for each of two operands."""


@dataclasses.dataclass(frozen=True)
class Weights:
    fused: float
    plain: float
    has_gradient: bool
    is_bound: bool

    def __str__(self) -> str:
        times = f"{'under ' * self.is_bound}{self.fused * 1e3:,.2f} ms fused and {self.plain * 1e3:,.2f} ms on XLA"
        return f"the cost model expects {times}{', with the gradient' * self.has_gradient}"


def _machine(options: Options) -> Machine:
    device = options.target or dispatch.device_for(jax.default_backend())
    if (platform := PLATFORMS.get(device, "cpu")) != "cpu":
        return machine_of(device, options.on(platform).precision != "highest")
    return cpu_machine(cpus.CPUS.get(device) or cpus.host(), device)


def weigh(regions: Mapping[Group, Region], pairs: Pairs, hoisted: Collection[Value]) -> Weights:
    """Regions that share their pairs, which XLA would compute once. It would read the `hoisted` ones from memory.

    XLA computes a product whole, and stores the pairs as they are made and as each sink takes them. No gradient is
    planned for this: XLA's takes the pairs from memory, and a kernel's computes them once more.
    """
    calls = [region.call for region in regions.values()]
    results = [value for region in regions.values() for value in region.results]
    whole = Group(set(), inside=set().union(*(group.inside for group in regions)).difference(hoisted))
    computed, operands = whole.reach(results)
    program = program_of(operands, [*results, *filter(pairs.is_product_seed, computed)], Watched())
    stored = {*pairs.seeds, *(pairs.sinks[sink][0] for group in regions for sink in group.sinks)}.intersection(computed)
    size = sum(pairs.size(value) * value.aval.dtype.itemsize for value in stored)
    has_gradient = any(map(is_float, operands)) and any(map(is_float, results))

    def against_xla(fused: float, machine: Machine, is_bound: bool) -> Weights:
        plain = cost.seconds(program, dataclasses.replace(machine, spreads_ops=True)) + cost.storing(size, machine)
        fused, plain = (fused * (_PASSES + 1), plain * _PASSES) if has_gradient else (fused, plain)
        return Weights(fused, plain, has_gradient, is_bound)

    with deep_recursion():
        machine = _machine(calls[0].options)
        # A region that wins even at so many times its limit is taken unplanned.
        least = sum(cost.least_seconds(derived(call.program, call.options), machine) for call in calls)
        if (weights := against_xla(cost.NEAR_THE_LIMIT * least, machine, True)).fused < weights.plain:
            return weights
        plans = [call.plan_for(jax.default_backend()) for call in calls]
        if None in (seconds := list(map(dispatch.seconds, plans))):  # only the reference can run it
            return against_xla(math.inf, machine, False)
        stages = dispatch.backend(str(plans[0].settings["backend"])).estimates(plans[0])
        return against_xla(sum(filter(None, seconds)), stages[0].machine if stages else machine, False)
