"""Which sums a function compares with themselves, as `s > diagonal(s)` and `s == s.max()` do.

JAX computes a sum once. One that is computed again, in part or in another kernel, may differ in its last bits. That
also shows where a difference that should be 0 comes under a root, a logarithm or a fraction bar.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from jax.extend import core

from intent.importing.graph import Equation, Graph, Value, holds, is_float

_SUMS = frozenset({"dot_general", "reduce_sum", "reduce_prod", "cumsum", "cumprod"})
_JUMPS = frozenset({"sign", "floor", "ceil", "round", "rem", "sort", "top_k", "approx_top_k"})
_NESTING = frozenset({"scan", "while", "cond", "remat2", "checkpoint"})
_EDGES = {"sqrt": 0, "rsqrt": 0, "cbrt": 0, "log": 0, "log1p": 0, "pow": 0, "integer_pow": 0, "div": 1}
"""The operand that a difference can bring to the end of a function's domain, or to a pole."""
_ENDING_AT_ONE = frozenset({"asin", "acos", "acosh", "atanh"})
_HIDING_ZERO = frozenset({"exp", "exp2", "logistic", "cos"})
"""These make a number far from 0 of one that is near."""


def _jumps(eqn: core.JaxprEqn) -> bool:
    """Whether the last bit of a float can change its result by much. A test for NaN or infinity does not count."""
    name, operands = eqn.primitive.name, eqn.invars
    if name == "is_finite" or (name in ("eq", "ne") and operands[0] is operands[1]):
        return False
    return any(map(is_float, operands)) and (name in _JUMPS or not all(map(is_float, eqn.outvars)))


def _bodies(equation: Equation) -> Iterator[Graph]:
    return map(Graph.of, core.jaxprs_in_params(equation.original.params))


def _operands_among(equation: Equation, body: Graph, reached: Collection[Value]) -> Iterator[Value]:
    """A body takes the last of the operands."""
    return (x for x, inner in zip(equation.operands[::-1], body.inputs[::-1]) if inner in reached)


def _delicate_operands(equation: Equation) -> Iterator[Value]:
    """Those that come to an edge, in the equation or in its bodies."""
    exponent = equation.operands[1].number if equation.name == "pow" else equation.params.get("y")
    if equation.name in _EDGES and (exponent is None or exponent < 0 or exponent % 1):
        yield equation.operands[_EDGES[equation.name]]
    for body in _bodies(equation):
        reached: set[Value] = set()
        for own in reversed(body.equations):
            is_passed = own.name not in _HIDING_ZERO and not reached.isdisjoint(own.results)
            reached.update(_delicate_operands(own), passed_on(own) if is_passed else ())
        yield from _operands_among(equation, body, reached)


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


def _passed_through(equation: Equation, is_exact: bool) -> Iterator[Value]:
    """The operands that some body passes on to its results."""
    for body in _bodies(equation):
        reached = set(filter(is_float, body.outputs))
        for own in reversed(body.equations):
            reached.update(() if reached.isdisjoint(own.results) else passed_on(own, is_exact))
        yield from _operands_among(equation, body, reached)


def passed_on(equation: Equation, is_exact: bool = False) -> Sequence[Value]:
    """The operands whose last bits its results may keep. A sum rounds anew.

    So does `log(sum) + top`, where an exact tie is in question. But it is never less than `top`, which a root may need.
    """
    if equation.name in _NESTING:
        return list(_passed_through(equation, is_exact))
    is_logsumexp = equation.name == "add" and any(map(_is_log_of_sum, equation.operands))
    if is_exact and is_logsumexp and len({x.shape for x in equation.operands}) == 1:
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


class _Flow:
    """The sums that reach each value, and those that reach it in more than one way."""

    def __init__(self) -> None:
        self.sources: dict[Value, int] = defaultdict(int)
        self.twice: dict[Value, int] = defaultdict(int)

    def meeting(self, operands: Iterable[Value]) -> int:
        distinct = dict.fromkeys(operands)
        return _met(distinct, self.sources) | _union(self.twice[x] for x in distinct)

    def add(self, results: Sequence[Value], operands: Sequence[Value], bit: int) -> None:
        self.sources.update(dict.fromkeys(results, bit | _union(self.sources[x] for x in operands)))
        self.twice.update(dict.fromkeys(results, self.meeting(operands)))


class Ties:
    """A set of sums is an integer with one bit for each. Equal equations are one sum."""

    def __init__(self, graph: Graph, outputs_meet: bool = False) -> None:
        """`outputs_meet` says whether a step outside the graph compares its outputs with each other."""
        self.bits: dict[Value, int] = {}
        """Of each sum. The results of a loop or a call that holds sums count as one."""
        self.comparisons: dict[Equation, int] = {}
        """With the sums that reach each in more than one way."""
        every, exact, unhidden = _Flow(), _Flow(), _Flow()
        cancelled: dict[Value, int] = defaultdict(int)  # the sums whose copies may cancel in a value
        for equation, number in _numbered(graph):
            name, results = equation.name, list(filter(is_float, equation.results))
            if met := every.meeting(equation.operands):
                jumping = exact.meeting(equation.operands) if holds(equation.original, _jumps) else 0
                gaps = met if name in _ENDING_AT_ONE else _union(cancelled[x] for x in _delicate_operands(equation))
                if jumping | gaps:
                    self.comparisons[equation] = jumping | gaps
            bit = 1 << number if holds(equation.original, lambda eqn: eqn.primitive.name in _SUMS) else 0
            self.bits.update(dict.fromkeys(results if bit else (), bit))
            kept = passed_on(equation)
            shown = () if name in _HIDING_ZERO else kept
            gaps = met if name in ("sub", "neg") else unhidden.meeting(shown) if name in ("add", "add_any") else 0
            cancelled.update(dict.fromkeys(results, gaps | _union(cancelled[x] for x in shown)))
            every.add(results, kept, bit)
            exact.add(results, passed_on(equation, is_exact=True), bit)
            unhidden.add(results, shown, bit)
        self.sources = every.sources
        """The sums that reach a value."""
        self.among_outputs = _met(dict.fromkeys(graph.outputs), exact.sources) if outputs_meet else 0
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
