"""Whether a region is taken: the cost model's seconds for its kernels, against those of the same equations on XLA."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import jax

from intent.fusing.groups import Group
from intent.fusing.pairs import Pairs
from intent.fusing.regions import Region, program_of
from intent.importing.graph import Equation, Value, is_float
from intent.importing.nans import Watched
from lowering import cpus
from lowering.backends import dispatch
from lowering.backends.xla.target import machine_of
from lowering.devices import PLATFORMS, cpu_machine
from lowering.errors import Source
from lowering.limits import deep_recursion
from lowering.machine import Machine
from lowering.options import Options
from lowering.schedule import cost
from lowering.transforms.monoids.derive import derived

MUCH_MEMORY = 512 << 20
"""Pairs of so many bytes are not stored, whatever that costs."""
_FORCED = "the schedule says so"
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


class Sites:
    """Of one function. Regions that share their pairs are one site, named for the user's function that makes those."""

    def __init__(self, function: str, options: Options, prefer: str) -> None:
        self.function, self.options, self.prefer = function, options.unscheduled(), prefer
        self.forced, self.weights = dict(options.schedule), dict[object, Weights]()
        self.numbers: dict[str, dict[object, int]] = {}

    def name(self, seed: Value) -> str:
        maker = cast(Equation, seed.maker)
        frames = getattr(maker.written_as.source_info.traceback, "frames", ())
        inside = itertools.takewhile(lambda own: os.path.dirname(own.file_name) != os.path.dirname(__file__), frames)
        users = (own.function_name for own in inside if Source(own.file_name, own.line_num) == maker.source)
        lengths = ",".join(str(length) for length in seed.shape if length != 1)
        name = f"region:{next(users, self.function).split('<locals>.')[-1]}[{lengths}]"
        alike = self.numbers.setdefault(name, {})
        number = alike.setdefault(tuple(own.original for own in (*maker.calls, maker)), len(alike) + 1)
        return name + f"#{number}" * (number > 1)

    def of(self, groups: Sequence[Group], pairs: Pairs) -> dict[Value, str]:
        """For each of their largest seeds."""
        firsts: dict[Value, Value] = {}
        for seeds in (group.largest_seeds(pairs) for group in groups):
            known = [firsts[x] for x in seeds if x in firsts] or seeds[:1]
            firsts |= dict.fromkeys([*seeds, *(x for x in firsts if firsts[x] in known)], known[0])
        return {seed: self.name(first) for seed, first in firsts.items()}

    def objection(self, group: Group, site: str, pairs: Pairs) -> str | None:
        way = self.forced.get(site)
        return _FORCED if way == "xla" else group.why_no_candidate(pairs, "memory" if way else self.prefer)

    def declines(self, site: str, regions: Mapping[Group, Region], pairs: Pairs, hoisted: Collection[Value]) -> bool:
        """It gives each its site and its reason. Equal layers are weighed once."""
        reasons = {
            _FORCED: site in self.forced,
            "you prefer memory": self.prefer == "memory",
            "you name its back end": self.options.backend,
            "its pairs take 512 MiB or more": any(own.saved_bytes >= MUCH_MEMORY for own in regions.values()),
        }
        reason, calls = next(filter(reasons.get, reasons), None), tuple(own.call for own in regions.values())
        if not reason and calls not in self.weights:
            self.weights[calls] = weigh(regions, pairs, hoisted)
        for region in regions.values():
            region.site, region.reason = site, reason or str(self.weights[calls])
        return not reason and self.weights[calls].fused > self.weights[calls].plain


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
