"""Which values of a graph are *pairs*: large values that are made from small ones, and so need never be stored."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from intent.importing.custom import is_elementwise
from intent.importing.draws import is_draw
from intent.importing.graph import Equation, Graph, Value, is_float
from intent.importing.primitives import ARG_REDUCTIONS, REDUCTIONS

Landing = Sequence[int | None]
"""For each dimension of an operand, the result's dimension that it becomes."""
_LAYOUTS = ("broadcast_in_dim", "transpose", "squeeze", "iota", "pvary", "copy")
_IN_PLACE = ("slice", "dynamic_slice", "rev", "cumsum", "cumprod", "concatenate")
MOST_STEPS = 500
"""The equations that one kernel takes. The time that compiling takes grows faster than their number."""
_MOST_SMALL_STEPS = 128
"""After so many steps, a value that is not pairs is stored."""
_GROWTH = 8
"""An elementwise or a reduced result is pairs if it is this many times larger than what it grew from."""


def _surviving(old: Sequence[int], new: Sequence[int]) -> Landing:
    places = {(math.prod(new[:k]), length): k for k, length in enumerate(new)}
    return [places.get((math.prod(old[:k]), length)) for k, length in enumerate(old)]


def _of_product(equation: Equation) -> list[Landing]:
    summed, batch = equation.params["dimension_numbers"]
    free = itertools.count(len(batch[0]))

    def landing(axis: int, side: int) -> int | None:
        return list(batch[side]).index(axis) if axis in batch[side] else None if axis in summed[side] else next(free)

    return [[landing(axis, side) for axis in range(len(x.shape))] for side, x in enumerate(equation.operands)]


def _landings(equation: Equation) -> list[Landing] | None:
    """Of each operand that has dimensions. None for a primitive whose results are always stored."""
    if len(equation.results) != 1 or equation.original.effects:
        return None
    name, params, shape = equation.name, equation.params, equation.results[0].shape
    shapes = [operand.shape for operand in equation.operands]
    if not all(isinstance(length, int) and length for own in (shape, *shapes) for length in own):
        return None
    if name in (*REDUCTIONS, *ARG_REDUCTIONS):
        kept = itertools.count()
        return [[None if k in params["axes"] else next(kept) for k in range(len(shapes[0]))]]
    match name:
        case "broadcast_in_dim":
            return [params["broadcast_dimensions"]]
        case "transpose":
            return [[list(params["permutation"]).index(k) for k in range(len(shape))]]
        case "squeeze" | "reshape" if name == "squeeze" or params["dimensions"] is None:
            return [_surviving(shapes[0], shape)]
        case "dot_general":
            return _of_product(equation)
        case "gather":
            return [[None] * len(own) for own in shapes]
    if name == "iota" or name in _IN_PLACE or is_elementwise(equation):
        return [range(len(shape) - len(own), len(shape)) for own in shapes]
    return None


class Pairs:
    def __init__(self, graph: Graph) -> None:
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
        for equation in graph.equations:
            if is_draw(equation):
                self.drawn.update(equation.results)
            elif (landings := _landings(equation)) is not None:
                self.follow(equation, landings)
        for equation in graph.equations[::-1]:
            is_small_reduction = equation.name in REDUCTIONS and equation not in self.sinks
            if is_small_reduction or not self.stretched.keys().isdisjoint(equation.results):
                for x in equation.operands:
                    self.feeds[x] |= self.origins[equation.results[0]] | self.feeds[equation.results[0]]

    def __contains__(self, value: Value) -> bool:
        return value in self.bases

    def varying(self, value: Value) -> list[int]:
        return [k for k, length in enumerate(value.shape) if length != 1 and k not in self.stretched.get(value, ())]

    def size(self, value: Value) -> int:
        """The elements that differ."""
        return math.prod(value.shape[k] for k in self.varying(value))

    def axis(self, value: Value, dimension: int) -> tuple[Value, int]:
        """One name for the dimensions of all the pairs that run along the same axis."""
        own = value, dimension
        while own in self.joined:
            own = self.joined[own]
        return own

    def follow(self, equation: Equation, landings: list[Landing]) -> None:
        (result,), operands, name = equation.results, equation.operands, equation.name
        reached = {landing[k] for x, landing in zip(operands, landings) for k in self.varying(x)}
        is_merged = name == "reshape" and None in reached
        if name in (*_LAYOUTS, "reshape") or is_elementwise(equation):
            moved = {equation.params["dimension"]} if name == "iota" else reached
            merged = set(range(len(result.shape))) - set(landings[0]) if is_merged else set()
            self.stretched[result] = set(range(len(result.shape))) - moved - merged
        only_repeats = is_elementwise(equation) and _GROWTH * self.size(result) <= math.prod(result.shape)
        steps = 1 + max((self.steps.get(x, 0) for x in operands), default=0)
        is_short = steps <= _MOST_SMALL_STEPS or any(x in self for x in operands)
        if is_short and ((name in (*_LAYOUTS, "reshape") and not is_merged) or only_repeats):
            self.laid_out.add(result)
        if is_short and result in self.stretched and self.is_spelt(equation):
            self.spelt.add(result)
        arrays = {x for x in operands if self.size(x) > 1}
        if (result in self.stretched or name == "slice") and arrays and arrays <= self.drawn:
            self.drawn.add(result)
        if (base := self.base(equation)) is not None:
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
        elif name in (*REDUCTIONS, *ARG_REDUCTIONS, "dot_general", "gather"):
            x, landing = max(zip(operands, landings), key=lambda own: (own[0] in self, self.size(own[0])))
            if x in self and self.size(x) >= 2 * self.size(result):
                indexed = equation.params["dimension_numbers"].start_index_map if name == "gather" else None
                self.sinks[equation] = x, list(indexed or (k for k in self.varying(x) if landing[k] is None))
        if any(result in kind for kind in (self, self.laid_out, self.spelt)):
            self.steps[result] = 1 if self.is_product_seed(result) else steps

    def is_too_long(self, equation: Equation) -> bool:
        return any(self.steps.get(x, 0) > MOST_STEPS for x in equation.operands)

    def is_only_stretched(self, operand: Value) -> bool:
        return is_float(operand) and operand not in self and 1 < self.size(operand) < math.prod(operand.shape)

    def is_spelt(self, equation: Equation) -> bool:
        """A vector of integers may also use runtime scalars, as positions after an offset do."""
        (result,) = equation.results
        unspelt = [x for x in equation.operands if x.number is None and x not in self.spelt]
        if self.size(result) == 1:
            return not unspelt
        return not is_float(result) and all(self.size(x) == 1 for x in unspelt)

    def base(self, equation: Equation) -> int | None:
        (result,), operands, name = equation.results, equation.operands, equation.name
        size, largest = self.size(result), max(map(self.size, operands), default=1)
        inherited = max((self.bases[x] for x in operands if x in self), default=None)
        if name == "dot_general" and size > largest:
            self.seeds.add(result)
            return largest
        if result in self.stretched:
            if operands and name not in _LAYOUTS and size >= _GROWTH * largest:
                self.seeds.update([result] if is_float(result) else [])
                return max(self.bases.get(x) or self.size(x) for x in operands)
            return inherited
        if inherited is None:
            return None
        if name in _IN_PLACE:
            return inherited if size > inherited else None
        return inherited if size > _GROWTH * inherited else None

    def is_product_seed(self, value: Value) -> bool:
        return value in self.seeds and value.maker is not None and value.maker.name == "dot_general"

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
        is_product = equation.name == "dot_general" and bool(equation.params["dimension_numbers"][0][0])

        def is_stored(x: Value) -> bool:
            """As the smaller factor of a sum of products is, and a draw that many heads share."""
            if is_product:
                return self.size(x) < largest
            return x in self.drawn and x not in self and _GROWTH * self.size(x) <= self.size(equation.results[0])

        return [(x, with_pairs and not is_stored(x)) for x in equation.operands]

    def cone(self, sink: Equation) -> set[Value]:
        return set().union(*(self.unstored([x], with_pairs) for x, with_pairs in self.operands(sink, True)))
