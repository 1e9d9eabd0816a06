"""Which sums a function compares with themselves, as `s > diagonal(s)` and `s == s.max()` do.

JAX computes a sum once. One that is computed again, in part or in another kernel, may differ in its last bits.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from jax.extend import core

from intent.importing.graph import Equation, Graph, Value, holds, is_float

_SUMS = frozenset({"dot_general", "reduce_sum", "reduce_prod", "cumsum", "cumprod"})
_JUMPS = frozenset({"sign", "floor", "ceil", "round", "rem", "sort", "top_k", "approx_top_k"})


def _jumps(eqn: core.JaxprEqn) -> bool:
    """Whether the last bit of a float can change its result by much. A test for NaN or infinity does not count."""
    name, operands = eqn.primitive.name, eqn.invars
    if name == "is_finite" or (name in ("eq", "ne") and operands[0] is operands[1]):
        return False
    return any(map(is_float, operands)) and (name in _JUMPS or not all(map(is_float, eqn.outvars)))


def _may_pick(equation: Equation) -> bool:
    """Whether it is a sum whose terms a mask may hide, all but one."""
    if equation.name == "dot_general":
        (summed, _), (batch, _) = equation.params["dimension_numbers"]
        return any(len(x.shape) == len(summed) + len(batch) for x in equation.operands)
    terms = equation.operands[0].maker
    is_masked = terms and terms.name in ("select_n", "mul") and len(set(terms.operands)) > 1
    return equation.name == "reduce_sum" and bool(is_masked)


def _is_log_of_sum(value: Value) -> bool:
    if not value.maker or value.maker.name != "log":
        return False
    while value.maker and value.maker.name in ("log", "abs", "broadcast_in_dim", "convert_element_type"):
        value = value.maker.operands[0]
    return value.maker is not None and value.maker.name == "reduce_sum"


def passed_on(equation: Equation) -> Sequence[Value]:
    """The operands whose last bits its results may keep. A sum rounds anew, and so does `log(sum) + top`."""
    is_logsumexp = equation.name == "add" and any(map(_is_log_of_sum, equation.operands))
    if is_logsumexp and len({x.shape for x in equation.operands}) == 1:
        return ()
    if equation.name in _SUMS and not _may_pick(equation):
        return ()
    return list(filter(is_float, equation.operands))


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


class Ties:
    """A set of sums is an integer with one bit for each. Equal equations are one sum."""

    def __init__(self, graph: Graph) -> None:
        self.bits: dict[Value, int] = {}
        """Of each sum."""
        self.sources: dict[Value, int] = defaultdict(int)
        """The sums that reach a value."""
        self.comparisons: dict[Equation, int] = {}
        """With the sums that reach each in more than one way."""
        twice: dict[Value, int] = defaultdict(int)
        for equation, number in _numbered(graph):
            reached = met = 0
            for x in dict.fromkeys(filter(is_float, equation.operands)):
                met |= twice[x] | (reached & self.sources[x])
                reached |= self.sources[x]
            if met and holds(equation.original, _jumps):
                self.comparisons[equation] = met
            if not passed_on(equation):
                reached = met = 0
            for result in filter(is_float, equation.results):
                if equation.name in _SUMS:
                    self.bits[result] = 1 << number
                self.sources[result], twice[result] = reached | self.bits.get(result, 0), met
        compared = _union(self.comparisons.values())
        self.sums = {value for value, bit in self.bits.items() if bit & compared}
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
