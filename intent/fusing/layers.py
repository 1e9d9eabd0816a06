"""Layers that differ only in a number, such as a window's width, share a kernel that takes it as an argument."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from types import SimpleNamespace

from intent.importing.graph import Equation, Graph, Value, is_float
from intent.importing.zeros import FILL
from lowering.jax_internals import jaxprs_in_params

_STEPS = "lt", "le", "gt", "ge", "add", "sub"
_FEWEST_KINDS = 3
"""Sharing saves only compiling. Fewer layers keep a kernel each, whose tiles suit it."""


def _numbers(equations: Iterable[Equation]) -> dict[Hashable, list[Value]]:
    """By their places in the user's code. A plan needs to know an integer divisor, a zero and a mask's fill."""
    found: dict[Hashable, list[Value]] = defaultdict(list)
    for own in equations:
        for position, x in enumerate(own.operands if own.name in (*_STEPS, "mul", "div") else ()):
            if x.number is not None and (0 < abs(x.number) < FILL if is_float(x) else own.name in _STEPS):
                found[own.source, own.name, position, own.results[0].shape].append(x)
    return found


def inner_graphs(equation: Equation) -> Iterator[Graph]:
    """Of the functions that any primitive holds, to be read and not run."""
    for body in jaxprs_in_params(equation.params):
        yield Graph.of(SimpleNamespace(jaxpr=body, consts=[None] * len(body.constvars)))


def _all_equations(graph: Graph) -> Iterator[Equation]:
    for equation in graph.equations:
        yield equation
        yield from (own for inner in inner_graphs(equation) for own in _all_equations(inner))


def varying_places(graph: Graph) -> set[Hashable]:
    numbers = _numbers(_all_equations(graph))
    return {place for place, own in numbers.items() if len({x.number for x in own}) >= _FEWEST_KINDS}


@contextlib.contextmanager
def passed_in(computed: Iterable[Value], places: Collection[Hashable]) -> Iterator[None]:
    """Meanwhile the numbers at these places are unknown, except a polynomial's and those that are written twice."""
    numbers = _numbers(x.maker for x in computed if x.maker and places)
    uses = Counter(x.number for own in numbers.values() for x in own)
    alone = (own[0] for place, own in numbers.items() if place in places and len(own) == uses[own[0].number] == 1)
    known = {x: x.known for x in alone}
    for x in known:
        x.known = None
    try:
        yield
    finally:
        for x in known:
            x.known = known[x]
