"""Which values of a graph are *pairs*: large values that are made from small ones, and so need never be stored."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from intent.fusing.reasons import Advice, Reason
from intent.importing.draws import is_draw
from intent.importing.flows import Flow, flow_of
from intent.importing.graph import Equation, Graph, Value, is_float
from intent.importing.primitives import REDUCTIONS
from lowering.jax_internals import ShapedArray, scan_counts
from lowering.thresholds import GROWTH

MOST_STEPS = 500
"""The equations that one kernel takes. The time that compiling takes grows faster than their number."""
TOO_LONG = Reason(f"its chain has more than the {MOST_STEPS:,} steps that a kernel takes", Advice.SHORTEN)
_MOST_SMALL_STEPS = 128
"""After so many steps, a value that is not pairs is stored."""


def _mixed_outputs(scan: Equation) -> list[bool] | None:
    """For a scan whose every carried element goes its own way: which results come from sums, or other such steps."""
    body, (constants, carried) = Graph.of(scan.params["jaxpr"]), scan_counts(scan.params)
    moving, mixed = set(body.inputs[constants : constants + carried]), set[Value]()
    for own in body.equations:
        if (flow := flow_of(own)) is None or len(own.results) > 1:
            return None
        moving.update(own.results if not moving.isdisjoint(own.operands) else ())
        is_mixing = flow.may_sink and not (flow.is_product and not flow.reduces)
        keeps_places = flow.is_elementwise or moving.isdisjoint(own.operands)
        mixed.update(own.results if is_mixing or not keeps_places or not mixed.isdisjoint(own.operands) else ())
    is_fixed = all(isinstance(n, int) and n for x in (*scan.operands, *scan.results) for n in x.shape)
    takes_steps = carried and len(scan.operands) > constants + carried and is_fixed and scan.params["length"] > 1
    return [y in mixed for y in body.outputs] if takes_steps and mixed.isdisjoint(body.outputs[:carried]) else None


class Pairs:
    def __init__(self, graph: Graph | None = None) -> None:
        self.stretched: dict[Value, set[int]] = {}
        """The dimensions along which a value only repeats."""
        self.bases: dict[Value, int] = {}
        """For each value of pairs, the elements of the largest array that it grew from."""
        self.seeds: set[Value] = set()
        """The pairs of floats that grew in one step, or that a mask picked from a smaller array."""
        self.origins: dict[Value, set[Value]] = defaultdict(set)
        """For each value of pairs, the seeds that it comes from."""
        self.feeds: dict[Value, set[Value]] = defaultdict(set)
        """For a smaller value, the seeds of the pairs that it enters with no sink or product on the way."""
        self.laid_out: set[Value] = set()
        """The values that only lay another out, or that mostly repeat themselves. XLA would store every repeat."""
        self.spelt: set[Value] = set()
        """The constants and coordinates, which a kernel states for itself."""
        self.drawn: set[Value] = set()
        """Random bits, and the values that come from them alone. A kernel draws those of its pairs' size itself."""
        self.sinks: dict[Equation, tuple[Value, list[int]]] = {}
        """The equations that make something small of pairs; with each, those pairs and the dimensions that go."""
        self.steps: dict[Value, int] = {}
        """For the values that a kernel may compute, the longest chain of such values that leads to each."""
        self.joined: dict[tuple[Value, int], tuple[Value, int]] = {}
        self.flows: dict[Equation, Flow] = {}
        """Of the equations that a kernel may compute."""
        for equation in graph.equations if graph else ():
            self.add(equation)
        for equation in reversed(self.flows):
            if equation.results[0] in self.stretched or (self.is_step(equation) and equation not in self.sinks):
                for x in equation.operands:
                    self.feeds[x] |= self.origins[equation.results[0]] | self.feeds[equation.results[0]]

    def add(self, equation: Equation) -> None:
        if is_draw(equation):
            self.drawn.update(equation.results)
        elif (flow := flow_of(equation)) is not None:
            self.flows[equation] = flow
            self.follow(equation, flow)
        elif equation.name == "scan" and (mixed := _mixed_outputs(equation)) is not None:
            self.follow_scan(equation, mixed)

    def __contains__(self, value: Value) -> bool:
        return value in self.bases

    def varying(self, value: Value) -> list[int]:
        return [k for k, length in enumerate(value.shape) if length != 1 and k not in self.stretched.get(value, ())]

    def size(self, value: Value) -> int:
        """The elements that differ."""
        return math.prod(value.shape[k] for k in self.varying(value)) if self.stretched.get(value) else value.size

    def axis(self, value: Value, dimension: int) -> tuple[Value, int]:
        """One name for the dimensions of all the pairs that run along the same axis."""
        own = value, dimension
        while own in self.joined:
            own = self.joined[own]
        return own

    def is_step(self, equation: Equation) -> bool:
        """Whether it is elementwise or a plain reduction, and so may follow a sink in its kernel."""
        return equation in self.flows and (self.flows[equation].is_elementwise or equation.name in REDUCTIONS)

    def follow(self, equation: Equation, flow: Flow) -> None:
        (result, *_), operands, landings = equation.results, equation.operands, flow.landings
        reached = {landing[k] for x, landing in zip(operands, landings) for k in self.varying(x)}
        is_merged = None in reached
        if flow.is_layout or flow.is_elementwise:
            made = flow.made if is_merged or not operands else ()
            self.stretched[result] = set(range(len(result.shape))).difference(reached, made)
        only_repeats = flow.is_elementwise and GROWTH * self.size(result) <= math.prod(result.shape)
        steps = 1 + max((self.steps.get(x, 0) for x in operands), default=0)
        is_short = steps <= _MOST_SMALL_STEPS or any(x in self for x in operands)
        if is_short and ((flow.is_layout and not is_merged) or only_repeats):
            self.laid_out.add(result)
        if is_short and result in self.stretched and self.is_spelt(equation):
            self.spelt.add(result)
        arrays = {x for x in operands if self.size(x) > 1}
        if (result in self.stretched or equation.name == "slice") and arrays and arrays <= self.drawn:
            self.drawn.add(result)
        if (base := self.base(equation, flow)) is not None:
            self.bases[result] = base
            earlier = set().union(*(self.origins[x] for x in operands))
            if not earlier and is_float(result) and (picked := list(filter(self.is_only_stretched, operands))):
                self.seeds.add(result)
                self.bases[result] = max(base, *map(self.size, picked))
            self.origins[result] = {result} if self.is_product_seed(result) else earlier | ({result} & self.seeds)
            for x, landing in zip(operands, landings):
                for k in self.varying(x) if x in self and not self.is_product_seed(result) else ():
                    if (place := landing[k]) is not None and self.axis(x, k) != self.axis(result, place):
                        self.joined[self.axis(result, place)] = self.axis(x, k)
        elif flow.may_sink:
            x, landing = max(zip(operands, landings), key=lambda own: (own[0] in self, self.size(own[0])))
            if x in self and self.size(x) >= 2 * self.size(result):
                self.sinks[equation] = x, [k for k in self.varying(x) if landing[k] is None]
        if any(result in kind for kind in (self, self.laid_out, self.spelt)):
            self.steps[result] = 1 if self.is_product_seed(result) else steps

    def follow_scan(self, scan: Equation, mixed: Sequence[bool]) -> None:
        """The states of all its steps are pairs, which its gradient would store even if no result holds them."""
        carried, length = scan_counts(scan.params)[1], scan.params["length"]
        state = max(scan.results[:carried], key=self.size)
        states = Value(ShapedArray((length, *state.shape), state.aval.dtype), scan)
        stored = (self.bases.get(x) or self.size(x) for x in scan.operands)
        if GROWTH * (base := max(stored)) <= self.size(states):
            large = [y for y, own in zip(scan.results, mixed) if not own and self.size(y) >= GROWTH * base]
            states = next(iter(large), states)
            self.seeds.update([states, *large])
            self.bases.update(dict.fromkeys([states, *large], base))
            self.flows[scan], self.sinks[scan] = Flow((), reduces=True), (states, [])

    def is_too_long(self, equation: Equation) -> bool:
        return any(self.steps.get(x, 0) > MOST_STEPS for x in equation.operands)

    def is_only_stretched(self, operand: Value) -> bool:
        return is_float(operand) and operand not in self and 1 < self.size(operand) < operand.size

    def is_spelt(self, equation: Equation) -> bool:
        """A vector of integers may also use runtime scalars, as positions after an offset do."""
        (result,) = equation.results
        unspelt = [x for x in equation.operands if x.number is None and x not in self.spelt]
        if self.size(result) == 1:
            return not unspelt
        return not is_float(result) and all(self.size(x) == 1 for x in unspelt)

    def base(self, equation: Equation, flow: Flow) -> int | None:
        """The definition of pairs. For a result that is such, the elements of the largest array that it grew from."""
        (result, *_), operands = equation.results, equation.operands
        size, largest = self.size(result), max(map(self.size, operands), default=1)
        inherited = max((self.bases[x] for x in operands if x in self), default=None)
        if flow.is_product and size > largest:
            self.seeds.add(result)
            return largest
        if result in self.stretched:
            if operands and size >= GROWTH * largest:
                self.seeds.update([result] if is_float(result) else [])
                return max(self.bases.get(x) or self.size(x) for x in operands)
            return inherited
        if inherited is None or equation.name == "top_k":
            return None
        return inherited if size > inherited * (GROWTH if flow.may_sink else 1) else None

    def is_product_seed(self, value: Value) -> bool:
        return value in self.seeds and value.maker is not None and self.flows[value.maker].is_product

    def unstored(self, values: Iterable[Value], with_pairs: bool = True) -> set[Value]:
        """The values on the way to these that a kernel computes. What a product grows from is always stored."""
        found: set[Value] = set()
        seen, pending = set(), [(value, with_pairs) for value in values]
        while pending:
            value, takes_pairs = own = pending.pop()
            is_large = takes_pairs and (value in self or value in self.drawn)
            if own not in seen and (is_large or value in self.laid_out or value in self.spelt):
                assert value.maker is not None
                seen.add(own)
                found.add(value)
                if not is_draw(value.maker):
                    pending += self.operands(value.maker, is_large and not self.is_product_seed(value))
        return found

    def operands(self, equation: Equation, with_pairs: bool) -> list[tuple[Value, bool]]:
        """Each operand, and whether it is computed if it is pairs or a draw."""
        largest = max(map(self.size, equation.operands), default=0)
        flow = self.flows[equation]

        def is_stored(x: Value) -> bool:
            """As the smaller factor of a sum of products is, and a draw that many heads share."""
            if flow.is_product and flow.reduces:
                return self.size(x) < largest
            return x in self.drawn and x not in self and GROWTH * self.size(x) <= self.size(equation.results[0])

        return [(x, with_pairs and not is_stored(x)) for x in equation.operands]

    def cone(self, sink: Equation) -> set[Value]:
        return set().union(*(self.unstored([x], with_pairs) for x, with_pairs in self.operands(sink, True)))
