"""A sum in which a one-hot label leaves one term, as a pick of that term.

    (one_hot(labels) * log_p).sum(-1)   ->   take_along_axis(one_hot(labels) * log_p, labels)

The sum would wait for each row's maximum and total, and so compute the scores again. The pick needs no second pass.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax

from intent.fusing.pairs import Pairs
from intent.importing.graph import Equation, Graph, Value, is_float, respell
from intent.importing.nans import Watched


def _source(value: Value, *steps: str) -> Value:
    while value.maker and value.maker.name in ("broadcast_in_dim", "reshape", *steps):
        value = value.maker.operands[0]
    return value


def _tests(term: Value) -> Iterator[Equation]:
    """Equalities of its shape, outside which it is zero or else NaN."""
    seen, pending = set(), [term]
    while pending:
        if (value := pending.pop()) in seen or not (maker := value.maker) or value.shape != term.shape:
            continue
        seen.add(value)
        if maker.name == "eq":
            yield maker
        elif maker.name == "convert_element_type" and (is_float(value) or not is_float(maker.operands[0])):
            pending += maker.operands
        elif maker.name in ("mul", "neg", "div") and is_float(value):
            pending += maker.operands[: 1 if maker.name == "div" else 2]
        elif maker.name == "select_n" and _source(maker.operands[1], "convert_element_type").number == 0:
            pending.append(maker.operands[0])


def _labels(term: Value, axes: tuple[int, ...], pairs: Pairs) -> Iterator[tuple[Value, int]]:
    """Integers that say where along one of the axes it may differ from zero."""
    for test in _tests(term):
        for places, labels in (test.operands, test.operands[::-1]):
            iota, along = _source(places).maker, pairs.varying(places)
            if iota and iota.name == "iota" and places.aval.dtype in (jnp.int32, jnp.int64) and len(along) == 1:
                is_whole = iota.params["shape"][iota.params["dimension"]] == term.shape[along[0]]
                if is_whole and labels.shape and along[0] in axes and along[0] not in pairs.varying(labels):
                    yield labels, along[0]


def _picked(axis: int, axes: tuple[int, ...], term: Any, labels: Any) -> Any:
    """A label out of range picks a zero."""
    rows = *term.shape[:axis], 1, *term.shape[axis + 1 :]
    places = jnp.broadcast_to(lax.slice_in_dim(labels, 0, 1, axis=axis), rows)
    return lax.reduce_sum(jnp.take_along_axis(term, places.clip(0, term.shape[axis] - 1), axis, mode="clip"), axes)


def with_one_hots_picked(graph: Graph, is_watched: bool) -> Graph:
    """The other terms may be NaN, so no later step may be able to see that."""
    sums = [own for own in graph.equations if own.name == "reduce_sum" and is_float(own.results[0])]
    if not (sums := [own for own in sums if any(_tests(own.operands[0]))]):
        return graph
    pairs, seen, equations = Pairs(graph), Watched.of(graph, graph.outputs if is_watched else ()).anywhere, []
    maxima = (pairs.sinks[own] for own in pairs.sinks if own.name == "reduce_max")
    searched = {pairs.axis(x, k) for x, removed in maxima for k in removed}
    for equation in graph.equations:
        if equation in sums and (term := equation.operands[0]) in pairs and term not in seen:
            axes = equation.params["axes"]
            for labels, axis in _labels(term, axes, pairs):
                if pairs.axis(term, axis) in searched:
                    equations += respell(equation, functools.partial(_picked, axis, axes), [term, labels])
                    break
        equations.append(equation)
    return Graph(graph.inputs, equations, graph.outputs)
