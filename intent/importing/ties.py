"""Which sums a function compares with themselves, as `s > diagonal(s)` and `s == s.max()` do.

JAX computes a sum once. One that is computed again, in part or in another kernel, may differ in its last bits. That
also shows where a difference that should be 0 comes under a root, a logarithm or a fraction bar.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from jax.extend import core

from intent.importing.graph import Equation, Graph, Value, holds, is_float

_SUMS = frozenset({"dot_general", "reduce_sum", "reduce_prod", "cumsum", "cumprod"})
_JUMPS = frozenset({"sign", "floor", "ceil", "round", "rem", "sort", "top_k", "approx_top_k"})
_NESTING = frozenset({"scan", "while", "cond", "remat2", "checkpoint"})
"""Each body with float results takes the last of the operands."""
_EDGES = {"sqrt": 0, "rsqrt": 0, "cbrt": 0, "log": 0, "pow": 0, "integer_pow": 0, "div": 1}
"""The operand at whose 0 a function ends, or has a pole."""
_HIDING_ZERO = frozenset({"exp", "exp2", "logistic", "cos"})
"""These make a number far from 0 of one that is near."""


def _jumps(eqn: core.JaxprEqn) -> bool:
    """Whether the last bit of a float can change its result by much. A test for NaN or infinity does not count."""
    name, operands = eqn.primitive.name, eqn.invars
    if name == "is_finite" or (name in ("eq", "ne") and operands[0] is operands[1]):
        return False
    return any(map(is_float, operands)) and (name in _JUMPS or not all(map(is_float, eqn.outvars)))


def _edge(eqn: core.JaxprEqn) -> int | None:
    is_polynomial = eqn.primitive.name == "integer_pow" and eqn.params["y"] >= 0
    return None if is_polynomial else _EDGES.get(eqn.primitive.name)


def _delicate_operands(equation: Equation) -> Sequence[Value]:
    if (position := _edge(equation.original)) is not None:
        return [equation.operands[position]]
    return equation.operands if holds(equation.original, lambda eqn: _edge(eqn) is not None) else ()


def _may_pick(equation: Equation) -> bool:
    """Whether it is a sum whose terms a mask may hide, all but one, or that has only one."""
    if equation.name == "dot_general":
        (summed, _), (batch, _) = equation.params["dimension_numbers"]
        return any(len(x.shape) == len(summed) + len(batch) for x in equation.operands)
    if math.prod(equation.operands[0].shape) == math.prod(equation.results[0].shape):
        return not equation.name.startswith("cum")
    terms = equation.operands[0].maker
    is_masked = terms and terms.name in ("select_n", "mul") and len(set(terms.operands)) > 1
    return equation.name == "reduce_sum" and bool(is_masked)


def _is_log_of_sum(value: Value) -> bool:
    if not value.maker or value.maker.name != "log":
        return False
    while value.maker and value.maker.name in ("log", "abs", "broadcast_in_dim", "convert_element_type"):
        value = value.maker.operands[0]
    return value.maker is not None and value.maker.name == "reduce_sum"


def _passed_through(equation: Equation) -> Iterator[Value]:
    """The operands that some body passes on to its results."""
    for body in map(Graph.of, core.jaxprs_in_params(equation.original.params)):
        reached = set(filter(is_float, body.outputs))
        for own in reversed(body.equations):
            reached.update(() if reached.isdisjoint(own.results) else passed_on(own))
        yield from (x for x, inner in zip(equation.operands[::-1], body.inputs[::-1]) if inner in reached)


def passed_on(equation: Equation) -> Sequence[Value]:
    """The operands whose last bits its results may keep. A sum rounds anew, and so does `log(sum) + top`."""
    if equation.name in _NESTING:
        return list(_passed_through(equation))
    is_logsumexp = equation.name == "add" and any(map(_is_log_of_sum, equation.operands))
    if is_logsumexp and len({x.shape for x in equation.operands}) == 1:
        return ()
    if equation.name in _SUMS and not _may_pick(equation):
        return ()
    return list(filter(is_float, equation.operands))


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _met(operands: Iterable[Value], sources: Mapping[Value, int]) -> int:
    """The sums that reach more than one of them."""
    reached = met = 0
    for x in operands:
        met |= reached & sources[x]
        reached |= sources[x]
    return met


class Ties:
    """A set of sums is an integer with one bit for each. Equal equations are one sum."""

    def __init__(self, graph: Graph, outputs_meet: bool = False) -> None:
        """`outputs_meet` says whether a step outside the graph compares its outputs with each other."""
        self.bits: dict[Value, int] = {}
        """Of each sum. The results of a loop or a call that holds sums count as one."""
        self.sources: dict[Value, int] = defaultdict(int)
        """The sums that reach a value."""
        self.comparisons: dict[Equation, int] = {}
        """With the sums that reach each in more than one way."""
        twice: dict[Value, int] = defaultdict(int)
        closely: dict[Value, int] = defaultdict(int)  # the sources that no step has hidden
        cancelled: dict[Value, int] = defaultdict(int)  # those that were added to themselves, or subtracted
        for equation, number in _numbered(graph):
            floats = list(dict.fromkeys(filter(is_float, equation.operands)))
            met = _met(floats, self.sources) | _union(twice[x] for x in floats)
            if met and holds(equation.original, _jumps):
                self.comparisons[equation] = met
            elif met and (gaps := _union(cancelled[x] for x in _delicate_operands(equation))):
                self.comparisons[equation] = gaps
            kept = list(dict.fromkeys(passed_on(equation)))
            shown = [] if equation.name in _HIDING_ZERO else kept
            gaps = _met(shown, closely) if equation.name in ("add", "add_any", "sub") else 0
            bit = 1 << number if holds(equation.original, lambda eqn: eqn.primitive.name in _SUMS) else 0
            for result in filter(is_float, equation.results):
                if bit:
                    self.bits[result] = bit
                self.sources[result] = bit | _union(self.sources[x] for x in kept)
                twice[result] = _met(kept, self.sources) | _union(twice[x] for x in kept)
                closely[result] = bit | _union(closely[x] for x in shown)
                cancelled[result] = gaps | _union(cancelled[x] for x in shown)
        self.among_outputs = _met(dict.fromkeys(graph.outputs), self.sources) if outputs_meet else 0
        self.compared = _union(self.comparisons.values()) | self.among_outputs
        self.sums = {value for value, bit in self.bits.items() if bit & self.compared}
        """Those that are compared with themselves."""


def _numbered(graph: Graph) -> Iterator[tuple[Equation, int]]:
    numbers: dict[Hashable, int] = {}
    names: dict[Value, Hashable] = {}
    for equation in graph.equations:
        operands = tuple(names.get(x, x) if x.number is None else repr(x.number) for x in equation.operands)
        params = tuple(own if isinstance(own, Hashable) else id(own) for own in equation.params.values())
        number = numbers.setdefault((equation.name, params, operands), len(numbers))
        names.update((result, (number, k)) for k, result in enumerate(equation.results))
        yield equation, number
