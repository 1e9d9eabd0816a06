"""Whether a region is taken: the cost model's seconds for its kernels, against those of the same equations on XLA."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping

from intent.fusing.groups import Group
from intent.fusing.pairs import Pairs
from intent.fusing.regions import Region, program_of
from intent.importing.graph import Value, is_float
from intent.importing.nans import Watched
from lowering.backends import dispatch
from lowering.limits import deep_recursion
from lowering.schedule import cost

MUCH_MEMORY = 512 << 20
"""Pairs of so many bytes are not stored, whatever that costs."""
_PASSES = 3
"""A value and its gradient cost so many times the value: a step has a derivative for each of two operands."""
_FRESH_PASSES = 4
"""What a new array of pairs costs XLA, in passes over main memory. It is fitted to timings on a CPU."""


@dataclasses.dataclass(frozen=True)
class Weights:
    fused: float
    plain: float
    has_gradient: bool

    def __str__(self) -> str:
        times = f"{self.fused * 1e3:,.2f} ms fused and {self.plain * 1e3:,.2f} ms on XLA"
        return f"the cost model expects {times}{', with the gradient' * self.has_gradient}"


def weigh(regions: Mapping[Group, Region], pairs: Pairs, hoisted: Collection[Value]) -> Weights:
    """Regions that share their pairs, which XLA would compute once. It would read the `hoisted` ones from memory.

    XLA computes a product whole, and stores the pairs as they are made and as each sink takes them.
    A gradient is not planned for this. XLA's takes the pairs from memory, and a kernel's computes them once more.
    """
    plans = [region.call.plan() for region in regions.values()]
    results = [value for region in regions.values() for value in region.results]
    whole = Group(set(), inside=set().union(*(group.inside for group in regions)).difference(hoisted))
    computed, operands = whole.reach(results)
    has_gradient = any(map(is_float, operands)) and any(map(is_float, results))
    stored = {*pairs.seeds, *(pairs.sinks[sink][0] for group in regions for sink in group.sinks)}.intersection(computed)
    size = sum(pairs.size(value) * value.aval.dtype.itemsize for value in stored)
    with deep_recursion():
        machine = dispatch.backend(str(plans[0].settings["backend"])).estimates(plans[0])[0].machine
        program = program_of(operands, [*results, *filter(pairs.is_product_seed, computed)], Watched())
        plain = cost.seconds(program, dataclasses.replace(machine, spreads_ops=True))
    plain += cost.streaming(_FRESH_PASSES * size, math.inf, machine)
    fused = sum(dispatch.seconds(plan) or 0 for plan in plans)
    return Weights(fused * (_PASSES + 1), plain * _PASSES, True) if has_gradient else Weights(fused, plain, False)
