"""Whether a region is taken: the cost model's seconds for its kernels, against those of the same equations on XLA."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import cast

import jax

from intent.fusing.groups import Group
from intent.fusing.layers import varying_places
from intent.fusing.pairs import Pairs
from intent.fusing.reasons import Advice, Reason
from intent.fusing.regions import Region, program_of
from intent.importing.graph import Equation, Graph, Value, is_float
from intent.importing.nans import Watched
from intent.importing.types import NotImportable
from intent.runtime.call import Call
from intent.runtime.reuse import result_of, reused
from lowering import cpus
from lowering.backends import dispatch
from lowering.backends.circumstances import circumstances
from lowering.backends.xla.target import machine_of
from lowering.devices import PLATFORMS, cpu_machine
from lowering.errors import IntentError, Source
from lowering.ir.nodes import Program
from lowering.machine import Machine
from lowering.options import Options
from lowering.schedule import cost
from lowering.transforms.monoids.derive import derived

MUCH_MEMORY = 512 << 20
"""Pairs of so many bytes are not stored, whatever that costs."""
IS_DIFFERENTIATED = ContextVar("is_differentiated", default=False)
"""Whether JAX will ask for the forward calls of a gradient. It decides only when their code is compiled."""
_FORCED = Reason("the schedule says so", Advice.UNFORCE)


@dataclasses.dataclass(frozen=True)
class Weights:
    fused: float
    plain: float
    has_gradient: bool
    is_bound: bool
    stores_pairs: bool
    """Then it saves little memory, and must clearly save time."""
    on_accelerator: bool
    """There both estimates are rougher, and XLA stores fewer pairs."""

    @property
    def is_loss(self) -> bool:
        if self.on_accelerator:
            return not (cost.is_surely_faster(self.fused, self.plain) if self.stores_pairs else self.is_clear_gain)
        return self.fused > self.plain * (cost.CLEAR_GAIN if self.stores_pairs else 1)

    @property
    def is_clear_gain(self) -> bool:
        return cost.GRADIENT_ERROR * self.fused < self.plain

    def __str__(self) -> str:
        if math.isinf(self.fused):
            return f"its kernels{' or their gradient' * self.has_gradient} cannot be compiled"
        doubt = ", too small a gain to rely on" * (self.is_loss and self.fused <= self.plain)
        times = f"{'under ' * self.is_bound}{self.fused * 1e3:,.2f} ms fused and {self.plain * 1e3:,.2f} ms on XLA"
        return f"the cost model expects {times}{', with the gradient' * self.has_gradient}{doubt}"


def _machine(options: Options) -> Machine:
    device = options.target or dispatch.device_for(jax.default_backend())
    if (platform := PLATFORMS.get(device, "cpu")) != "cpu":
        return machine_of(device, options.on(platform).precision != "highest")
    return cpu_machine(cpus.CPUS.get(device) or cpus.host(), device)


class Sites:
    """Of one function. Regions that share their pairs are one site, named for the user's function that makes those."""

    def __init__(self, function: str, graph: Graph, options: Options, prefer: str, has_gradient: bool) -> None:
        self.function, self.options, self.prefer = function, options.unscheduled(), prefer
        self.forced, self.has_gradient, self.varying = dict(options.schedule), has_gradient, varying_places(graph)
        self.weighings: dict[object, _Weighing] = {}
        """Of each region, and by the kernels of a site, so that equal layers are weighed once."""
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

    def objection(self, group: Group, site: str, pairs: Pairs) -> Reason | None:
        way = self.forced.get(site)
        return _FORCED if way == "xla" else group.why_no_candidate(pairs, "memory" if way else self.prefer)

    def declines(self, site: str, regions: Mapping[Group, Region], pairs: Pairs, hoisted: Collection[Value]) -> bool:
        """It gives each its site and its reason."""
        sizes = [own.saved_bytes for own in regions.values()]
        if _machine(self.options).matrix:  # there XLA stores at most what the sinks take
            taken = [pairs.sinks[sink][0] for group in regions for sink in group.sinks]
            sizes = [min(max(sizes), pairs.size(x) * x.aval.dtype.itemsize) for x in taken] or sizes
        reasons = {
            _FORCED.text: site in self.forced,
            "you prefer memory": self.prefer == "memory",
            "you name its back end": self.options.backend,
            "its pairs take 512 MiB or more": max(sizes) >= MUCH_MEMORY,
        }
        reason, calls = next(filter(reasons.get, reasons), None), tuple(own.call for own in regions.values())
        shapes = tuple(x.shape for own in regions.values() for x in own.operands)
        key = calls, shapes, any(not own.inside.isdisjoint(hoisted) for own in regions)
        weighing = self.weighings.setdefault(key, _Weighing(regions, pairs, hoisted, self.has_gradient))
        for region in regions.values():
            region.site, region.reason, self.weighings[region] = site, reason or str(weighing.decisive), weighing
        is_declined = not reason and weighing.decisive.is_loss
        while weighing.forwards and not is_declined and IS_DIFFERENTIATED.get():
            weighing.forwards.pop().start_compiling()
        return is_declined

    def planned(self, region: Region) -> Weights:
        weighing = self.weighings[region]
        known = vars(weighing).get("decisive")
        return known if known and not known.is_bound else weighing.planned(weighing.calls)


class _Weighing:
    """Of regions that share their pairs, which XLA would compute once. It would read the `hoisted` ones from memory."""

    def __init__(
        self, regions: Mapping[Group, Region], pairs: Pairs, hoisted: Collection[Value], has_gradient: bool
    ) -> None:
        self.regions, self.pairs, self.calls = regions, pairs, [region.call for region in regions.values()]
        self.share = max(region.share for region in regions.values())
        self.results = [value for region in regions.values() for value in region.results]
        whole = Group(set(), inside=set().union(*(group.inside for group in regions)).difference(hoisted))
        self.computed, self.operands = whole.reach(self.results)
        self.has_gradient = has_gradient and any(map(is_float, self.operands)) and any(map(is_float, self.results))
        self.forwards: list[Call] = []
        """Those of the gradient, once they have been planned."""

    @functools.cached_property
    def machine(self) -> Machine:
        return _machine(self.calls[0].options)

    @functools.cached_property
    def on_xla(self) -> tuple[list[Program], int]:
        """XLA computes a product whole. On a CPU it stores the pairs as they are made and as each sink takes them."""
        pairs, sinks = self.pairs, (sink for group in self.regions for sink in group.sinks)
        results = [*self.results, *filter(pairs.is_product_seed, self.computed)]
        try:
            programs = [program_of(self.operands, results, Watched())]
        except NotImportable:  # no one program holds them all, as when each has a scan
            programs = [call.program for call in self.calls]
        stored = {*pairs.seeds, *(pairs.sinks[sink][0] for sink in sinks)}.intersection(self.computed)
        return programs, sum(pairs.size(value) * value.aval.dtype.itemsize for value in stored)

    def against_xla(self, fused: float, machine: Machine, is_bound: bool = False) -> Weights:
        """XLA's gradient takes the pairs from memory, and a kernel's computes them once more unless they are kept."""
        programs, size = self.on_xla
        plain = sum(result_of(cost.seconds, own, dataclasses.replace(machine, spreads_ops=True)) for own in programs)
        plain += 0 if machine.matrix else cost.storing(size, machine)
        fused *= self.share
        passes = cost.GRADIENT_PASSES + (not any(own.keeps_products for own in self.regions))
        fused, plain = (fused * passes, plain * cost.GRADIENT_PASSES) if self.has_gradient else (fused, plain)
        stores_pairs = any(own.keeps_products or not own.sinks for own in self.regions)
        return Weights(fused, plain, self.has_gradient, is_bound, stores_pairs, bool(machine.matrix))

    def planned(self, calls: Sequence[Call]) -> Weights:
        if math.isinf(seconds := sum(map(_seconds, calls))):
            return self.against_xla(seconds, self.machine)
        return self.against_xla(seconds, _expected(calls[0])[1] or self.machine)

    @functools.cached_property
    def decisive(self) -> Weights:
        """Planning takes time, so each step is taken only if the last leaves a doubt: a guess, values, gradients.

        On an accelerator only the last can show a gain, since a kernel may take fifty times the guess.
        """
        if not self.has_gradient:
            return self.planned(self.calls)
        if may_stop := not self.machine.matrix:
            least = sum(result_of(_least_seconds, call.program, call.options, self.machine) for call in self.calls)
            if (weights := self.against_xla(cost.NEAR_THE_LIMIT * least, self.machine, True)).is_clear_gain:
                return weights
        try:
            forwards, backwards = zip(*map(_gradient, self.regions.values()))
            weights, self.forwards = self.planned(forwards), list(forwards)
            if (weights.is_clear_gain and may_stop) or weights.is_loss:
                return weights
            seconds = sum(map(_seconds, [*forwards, *(backward() for backward in backwards if backward)]))
        except IntentError:  # only XLA could differentiate them
            return self.against_xla(math.inf, self.machine)
        return dataclasses.replace(weights, fused=max(weights.fused, seconds * self.share))


def _least_seconds(program: Program, options: Options, machine: Machine) -> float:
    return cost.least_seconds(derived(program, options), machine)


def _expected(call: Call) -> tuple[float | None, Machine | None]:
    plan = call.plan_for(jax.default_backend())
    basis = "expected", plan, circumstances(call.options, jax.default_backend())
    return reused(basis, functools.partial(dispatch.expected, plan))


def _seconds(call: Call) -> float:
    seconds = _expected(call)[0]
    return math.inf if seconds is None else seconds  # only the reference can run it


def _gradient(region: Region) -> tuple[Call, Callable[[], Call] | None]:
    """The calls that JAX will ask for, if it differentiates every operand that is no constant."""
    active = tuple(is_float(x) and x.known is None for x in region.operands)
    if not any(active) or not any(given := tuple(map(is_float, region.results))):
        return region.call, None
    derivative = region.call.derivative(active)
    return derivative.forward, functools.partial(derivative.backward, given)
