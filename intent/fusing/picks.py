"""A pick of one score from each row, beside the rows' maximum, as a pick along that axis alone.

    s[arange(n), labels]   ->   take_along_axis(s, labels)

It then joins the maximum's kernel, and has the very bits that the maximum saw. By itself it would be summed again in
another order, and `exp(pick - max)` would not be 1 where the pick is the greatest. Beside a mask such a pick takes a
pass of its own over the scores, so there it is made only for a comparison, which one last bit can turn.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

from intent.fusing.pairs import Pairs
from intent.importing.flows import flow_of
from intent.importing.graph import Equation, Graph, Value, needed, respell
from lowering.jax_internals import Tracer


def _fixed(graph: Graph, value: Value) -> Any:
    """The array, if it is known while tracing. Otherwise None."""
    steps = needed([own for own in graph.equations if not own.original.effects], [value])
    made = {result for own in steps for result in own.results}
    arrays = {x: x.known for x in (value, *(x for own in steps for x in own.operands)) if x not in made}
    if any(x is None or isinstance(x, Tracer) for x in arrays.values()) or not all(map(flow_of, steps)):
        return None
    with jax.ensure_compile_time_eval():
        for own in steps:
            operands = [arrays[x] for x in own.operands]
            arrays.update(zip(own.results, operands if own.name == "pvary" else own.run(operands)))
    return np.asarray(arrays[value])


def rows_of(graph: Graph, x: Value, indices: Value, axes: Any, batch: Any) -> Iterator[tuple[int, int]]:
    """Those of the indexed axes that are run along in order, each with the dimension of the indices that does so."""
    maker = indices.maker
    is_stacked = maker and maker.name == "concatenate" and maker.params["dimension"] == len(indices.shape) - 1
    columns = maker.operands if maker and is_stacked and len(maker.operands) == len(axes) else [indices] * len(axes)
    for position, (axis, column) in enumerate(zip(axes, columns)):
        if (array := _fixed(graph, column)) is None:
            continue
        places = array[..., position if column is indices else 0]
        for dimension, counts in enumerate(np.indices(places.shape, sparse=True)):
            if dimension not in batch and counts.size == x.shape[axis] and (places == counts).all():
                yield axis, dimension
                break


def _along(gather: Equation, axis: int, rows: dict[int, int], x: Any, indices: Any) -> Any:
    numbers = gather.params["dimension_numbers"]
    batch = dict(sorted([*zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims), *rows.items()]))
    collapsed = tuple(k for k in numbers.collapsed_slice_dims if k not in rows)
    along = lax.GatherDimensionNumbers(numbers.offset_dims, collapsed, (axis,), tuple(batch), tuple(batch.values()))
    places = lax.index_in_dim(indices, list(numbers.start_index_map).index(axis), indices.ndim - 1)
    return gather.run([x, places], dimension_numbers=along, unique_indices=False, indices_are_sorted=False)[0]


def _is_boolean(value: Value) -> bool:
    return bool(getattr(value.aval, "dtype", None) == np.dtype(bool))


def _pays(graph: Graph, gather: Equation, scores: Value, pairs: Pairs) -> bool:
    later = set(gather.results)
    for own in graph.equations:
        later.update(own.results if not later.isdisjoint(own.operands) else ())
    is_masked = any(_is_boolean(x) and pairs.size(x) > 1 for x in pairs.unstored([scores]))
    return not is_masked or any(map(_is_boolean, later))


def with_picks_along_rows(graph: Graph) -> Graph:
    gathers = [own for own in graph.equations if own.name == "gather" and own.operands[1].shape[-1] > 1]
    if not gathers:
        return graph
    pairs, equations = Pairs(graph), []
    extremes = (pairs.sinks[own] for own in pairs.sinks if own.name in ("reduce_max", "reduce_min"))
    searched = {pairs.axis(x, removed[-1]): x for x, removed in extremes if removed}
    for equation in graph.equations:
        is_pick = equation in gathers and equation in pairs.sinks
        indexed = equation.params["dimension_numbers"].start_index_map if is_pick else ()
        found = {k: searched[own] for k in indexed if (own := pairs.axis(equation.operands[0], k)) in searched}
        for axis in sorted((k for k in found if _pays(graph, equation, found[k], pairs)), reverse=True):
            (x, indices), numbers = equation.operands, equation.params["dimension_numbers"]
            counted = rows_of(graph, x, indices, indexed, numbers.start_indices_batching_dims)
            rows = {k: dimension for k, dimension in counted if k != axis and k in numbers.collapsed_slice_dims}
            if len({*rows.values()}) == len(indexed) - 1:
                equations += respell(equation, functools.partial(_along, equation, axis, rows), equation.operands)
                break
        equations.append(equation)
    return Graph(graph.inputs, equations, graph.outputs)
