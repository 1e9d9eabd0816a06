"""The tree of slices that `lax.associative_scan` leaves, as a `scan`, which a kernel takes step by step.

The first level of a tree shows its combining function. JAX's own tree for that function must then be found in the
graph, equation for equation, and the function must be a polynomial that is associative.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from intent.fusing.pairs import Pairs
from intent.importing.graph import Equation, Graph, Value, is_float, needed, respell

Polynomial = Mapping[tuple[int, ...], Fraction]
"""The coefficient of each product of numbered variables."""
Fields = dict[int, Any]
_MOST_STEPS, _MOST_TERMS = 32, 256
_LONGEST_RUN = 4096
"""So many equal f32 terms, added one after another, are off by up to 6e-5."""


def _halved_axis(equation: Equation, start: int) -> int | None:
    """That along which it takes every second element from `start` on."""
    strides = equation.params["strides"] if equation.name == "slice" else None
    axes = [axis for axis, stride in enumerate(strides or ()) if stride == 2]
    is_whole = axes and equation.results[0].shape[axes[0]] == equation.operands[0].shape[axes[0]] // 2
    return axes[0] if is_whole and equation.params["start_indices"][axes[0]] == start else None


def _step(name: str, a: Polynomial, b: Polynomial) -> Polynomial:
    terms = [*a.items(), *((x, -c if name == "sub" else c) for x, c in b.items())]
    if name == "mul":
        terms = [(tuple(sorted(x + y)), c * d) for (x, c), (y, d) in itertools.product(a.items(), b.items())]
    total: Any = Counter()
    for variables, coefficient in terms:
        total[variables] += coefficient
    if len(total) > _MOST_TERMS:
        raise OverflowError
    return {variables: coefficient for variables, coefficient in total.items() if coefficient}


def _where(condition: Any, a: Fields, b: Fields) -> Fields:
    return {k: jnp.where(condition, a[k], b[k]) for k in b}


class _Tree:
    def __init__(self, combine: Graph, axis: int, elements: Sequence[Value]) -> None:
        """`combine` takes the earlier elements and then the later ones."""
        self.combine, self.axis, self.elements = combine, axis, elements

    def combined(self, earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.combine.inputs, [*earlier, *later]))
        for own in self.combine.equations:
            values.update(zip(own.results, own.run([values.get(x, x.known) for x in own.operands])))
        return [values[y] for y in self.combine.outputs]

    def expanded(self, earlier: Sequence[Polynomial], later: Sequence[Polynomial]) -> list[Polynomial]:
        values = dict(zip(self.combine.inputs, [*earlier, *later]))
        for own in self.combine.equations:
            values.update((x, {(): Fraction(x.number)}) for x in own.operands if x not in values)
            values[own.results[0]] = _step(own.name, *(values[x] for x in own.operands))
        return [values[y] for y in self.combine.outputs]

    def is_associative(self) -> bool:
        count = len(self.elements)
        variables: list[Polynomial] = [{(k,): Fraction(1)} for k in range(3 * count)]
        a, b, c = (variables[first : first + count] for first in (0, count, 2 * count))
        try:
            return self.expanded(self.expanded(a, b), c) == self.expanded(a, self.expanded(b, c))
        except OverflowError:
            return False

    def prefixes(self, *arrays: Any) -> list[Any]:
        return lax.associative_scan(self.combined, list(arrays), axis=self.axis)

    def carried(self, wanted: int) -> list[int]:
        """The fields that one depends on. A decay's own running product is seldom among them."""
        fields = [wanted]
        for field in fields:
            steps = needed(self.combine.equations, [self.combine.outputs[field]])
            read = {x for own in steps for x in own.operands}
            fields += [k for k in range(len(self.elements)) if self.combine.inputs[k] in read and k not in fields]
        return fields

    def after(self, earlier: Fields, later: Fields, is_first: Any) -> Fields:
        """The fields that `earlier` has, of the two combined; or of `later` alone, if it is the first."""
        found = self.combined([earlier.get(k, x) for k, x in later.items()], list(later.values()))
        return _where(is_first, later, {k: found[k] for k in earlier})

    def in_order(self, wanted: int, *arrays: Any) -> Any:
        """Rounding grows with the steps, as it does not in a tree. So a long scan is cut into runs."""
        xs = {k: jnp.moveaxis(x, self.axis, 0) for k, x in enumerate(arrays)}
        zeros = {k: jnp.zeros(x.shape[1:], x.dtype) for k, x in xs.items()}
        first, places = {k: zeros[k] for k in self.carried(wanted)}, jnp.arange(len(xs[0]))

        def step(state: Fields, own: Any) -> tuple[Fields, Any]:
            is_first, later = own
            return (state := self.after(state, later, is_first)), state[wanted]

        def step_of_run(states: Any, own: Any) -> tuple[Any, Any]:
            """`before` repeats `runs`, so that its cotangents too are summed run by run."""
            (runs, before, run), (starts, in_first, ends_first, later) = states, own
            runs = _where(starts, self.after(runs, run, ends_first), runs)
            before, run = _where(starts, runs, before), self.after(run, later, starts)
            return (runs, before, run), self.after(before, run, in_first)[wanted]

        if len(places) <= _LONGEST_RUN:
            ys = lax.scan(step, first, (places == 0, xs))[1]
        else:
            size = math.isqrt(len(places))
            flags = places % size == 0, places < size, places <= size
            ys = lax.scan(step_of_run, (first, first, zeros), (*flags, xs))[1]
        return jnp.copy(jnp.moveaxis(ys, 0, self.axis))

    def on_xla(self, wanted: int, states: Sequence[Value], operands: Sequence[Any]) -> list[Any]:
        """The results of that scan by the tree, for XLA. Nothing reads its last states."""
        found = self.prefixes(*(jnp.moveaxis(x, 0, self.axis) for x in operands[-len(self.elements) :]))
        return [*(jnp.zeros(x.shape, x.aval.dtype) for x in states), jnp.moveaxis(found[wanted], self.axis, 0)]

    def results(self, equations: Sequence[Equation]) -> Iterator[tuple[Equation, int]]:
        """The equations that give a field's prefixes."""
        with equations[0].original.ctx.manager:
            jaxpr = jax.make_jaxpr(self.prefixes)(*(x.aval for x in self.elements))
        own = Graph.of(jaxpr, dict(enumerate(self.elements)))
        numbers: dict[Value, Hashable] = {x: x for x in self.elements}
        known: dict[Hashable, int] = {}
        names = {equation.name for equation in own.equations}
        for equation in (*own.equations, *equations):
            if equation.name in names and all(x in numbers or x.number is not None for x in equation.operands):
                read = (numbers.get(x, repr(x.number)) for x in equation.operands)
                key = equation.name, *equation.params.items(), *read
                numbers[equation.results[0]] = known.setdefault(key, len(known))
        fields = {numbers[y]: k for k, y in enumerate(own.outputs) if y in numbers}
        yield from ((x, fields[numbers[y]]) for x in equations for y in x.results if numbers.get(y) in fields)


def _is_polynomial(equation: Equation, variables: Mapping[Value, None]) -> bool:
    are_known = (x in variables or (x.number is not None and np.isfinite(x.number)) for x in equation.operands)
    return equation.name in ("add", "sub", "mul") and all(are_known)


def _tree_at(equations: Sequence[Equation]) -> _Tree | None:
    """One whose first slices these begin with."""
    axis = _halved_axis(equations[0], 0)
    earlier = list(itertools.takewhile(lambda own: _halved_axis(own, 0) == axis, equations))
    count, elements = len(earlier), [own.operands[0] for own in earlier]
    later = [own for own in equations[count : 2 * count] if _halved_axis(own, 1) == axis]
    if axis is None or [own.operands[0] for own in later] != elements or len({x.shape[axis] for x in elements}) > 1:
        return None
    if not all(is_float(x) and x.aval.dtype.itemsize >= 4 for x in elements):  # 16 bits cannot sum step by step
        return None
    inputs = [own.results[0] for own in (*earlier, *later)]
    variables, steps = dict.fromkeys(inputs), list[Equation]()
    for own in itertools.takewhile(lambda own: _is_polynomial(own, variables), equations[2 * count :][:_MOST_STEPS]):
        variables[own.results[0]] = None
        steps.append(own)
    following = (own for own in equations[2 * count + len(steps) :][: 2 * count] if _halved_axis(own, 1) == axis)
    outputs = [own.operands[0] for own in following if own.operands[0] in variables]
    if [(y.shape, y.aval.dtype) for y in outputs] != [(x.shape, x.aval.dtype) for x in inputs[:count]]:
        return None
    tree = _Tree(Graph(inputs, steps, outputs), axis, elements)
    return tree if tree.is_associative() else None


def with_trees_as_scans(graph: Graph) -> Graph:
    """Of those that take pairs."""
    equations, starts = graph.equations, [own for own in graph.equations if _halved_axis(own, 0) is not None]
    pairs, gone = Pairs(graph if starts else None), set[Equation]()
    for start in (own for own in starts if own.operands[0] in pairs and own not in gone):
        if tree := _tree_at(later := equations[equations.index(start) :]):
            for equation, field in list(tree.results(later)):
                steps = respell(equation, functools.partial(tree.in_order, field), tree.elements)
                for scan in (own for own in steps if own.name == "scan"):
                    scan.on_xla = functools.partial(tree.on_xla, field, scan.results[:-1])
                place = equations.index(equation)
                equations = [*equations[:place], *steps, *equations[place:]]
            equations = needed(equations, graph.outputs)
            gone = set(starts).difference(equations)
    return Graph(graph.inputs, equations, graph.outputs)
