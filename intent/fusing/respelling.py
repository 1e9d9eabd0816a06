"""Equations on pairs, spelt in the steps from which the best kernels come. XLA may yet run them, and no slower."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from intent.fusing.foreign import entered
from intent.fusing.pairs import Pairs
from intent.fusing.picks import rows_of
from intent.fusing.rules import with_calls_grown
from intent.importing.graph import Equation, Graph, is_float, respell
from lowering.thresholds import GROWTH, MOST_COUNTED

Spelling = Callable[..., Any] | None


def _laid(x: Any, axes: list[int], shape: tuple[int, ...]) -> Any:
    """`x` with each dimension along one of these axes."""
    return lax.broadcast_in_dim(lax.transpose(x, [axes.index(k) for k in sorted(axes)]), shape, sorted(axes))


def _sum(equation: Equation, pairs: Pairs, graph: Graph) -> Spelling:
    """A sum along several axes leaves the rows to XLA, so that a kernel has them to cut into tiles."""
    (x,), axes = equation.operands, equation.params["axes"]
    if x not in pairs or len(removed := [k for k in pairs.varying(x) if k in axes]) < 2:
        return None
    if pairs.size(equation.results[0]) > GROWTH * pairs.bases[x]:
        return None
    last = max(removed[::-1], key=lambda axis: min(x.shape[axis], 128))
    others = tuple(axis - (axis > last) for axis in axes if axis != last)
    return lambda own: lax.reduce_sum(lax.reduce_sum(own, (last,)), others)


def _product(equation: Equation, pairs: Pairs, graph: Graph) -> Spelling:
    """One that sums nothing only scales."""
    (result,), ((summed, _), batch) = equation.results, equation.params["dimension_numbers"]
    has_algorithm = not isinstance(equation.params["precision"], tuple | None)
    floats, dtype = filter(is_float, equation.operands), result.aval.dtype
    is_as_typed = is_float(result) and all(jnp.can_cast(x.aval.dtype, dtype) for x in floats)
    grows = pairs.size(result) >= GROWTH * max(map(pairs.size, equation.operands))
    if summed or has_algorithm or not is_as_typed or not (grows or any(x in pairs for x in equation.operands)):
        return None

    def scaled(*operands: Any) -> Any:
        free = iter(range(len(batch[0]), len(result.shape)))
        axes = [[own.index(k) if k in own else next(free) for k in range(x.ndim)] for x, own in zip(operands, batch)]
        return lax.mul(*(_laid(x.astype(dtype), own, result.shape) for x, own in zip(operands, axes)))

    return scaled


def _scatter(equation: Equation, pairs: Pairs, graph: Graph) -> Spelling:
    """One that gives each row one update, as `s.at[arange(n), labels].set(y)` does, is a choice by position."""
    (x, indices, updates), numbers = equation.operands, equation.params["dimension_numbers"]
    indexed, inserted = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
    if x not in pairs or not is_float(x) or not {*indexed} <= {*inserted} or indices.aval.dtype != jnp.int32:
        return None
    rows = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    counted = dict(rows_of(graph, x, indices, indexed, tuple(rows)))
    rows |= {k: axis for axis, k in counted.items()}
    windows = [k for k in range(len(x.shape)) if k not in (*inserted, *numbers.operand_batching_dims)]
    is_whole = [x.shape[k] for k in windows] == [updates.shape[k] for k in numbers.update_window_dims]
    if len(rows) != len(indices.shape) - 1 or not is_whole or len(indexed) != len(inserted):
        return None
    along = [rows[k] for k in sorted(rows)]
    sources = iter(along), iter(windows)
    axes = [next(sources[k in numbers.update_window_dims]) for k in range(len(updates.shape))]

    def chosen(old: Any, places: Any, new: Any) -> Any:
        is_hit = jnp.ones(x.shape, bool)
        for position, axis in ((k, axis) for k, axis in enumerate(indexed) if axis not in along):
            if axis in counted:
                place = lax.broadcasted_iota(jnp.int32, x.shape, rows[counted[axis]])
            else:
                place = places[..., position]
                is_clipped = equation.params["mode"] == lax.GatherScatterMode.CLIP
                place = _laid(place.clip(0, x.shape[axis] - 1) if is_clipped else place, along, x.shape)
            is_hit &= lax.broadcasted_iota(jnp.int32, x.shape, axis) == place
        if equation.name == "scatter":
            return lax.select(is_hit, _laid(new, axes, x.shape), old)
        return old + jnp.where(is_hit, _laid(new, axes, x.shape), -0.0)

    return chosen


def _first_places(equation: Equation, pairs: Pairs, graph: Graph) -> Spelling:
    """Those of an `argsort` are a `top_k`, of integers in which the zeros are equal and every NaN comes last."""
    sort = equation.operands[0].maker
    if not sort or sort.name != "sort" or sort.results[1:] != equation.operands or sort.params["num_keys"] > 1:
        return None
    (x, places), axis = sort.operands, sort.params["dimension"]
    count, counter = equation.params["limit_indices"][axis], places.maker
    is_argsort = counter and counter.name == "iota" and counter.params["dimension"] == axis
    read = [*graph.outputs, *(y for own in graph.equations if own is not equation for y in own.operands)]
    are_few = x in pairs and x.aval.dtype == jnp.float32 and count <= MOST_COUNTED
    if not is_argsort or not are_few or {*read} & {*sort.results}:
        return None

    def first(own: Any) -> Any:
        size = lax.bitcast_convert_type(abs(lax.stop_gradient(own)), jnp.int32)
        keys = jnp.where(own < 0, size, jnp.where(own > 0, -size, jnp.where(own == 0, 0, jnp.int32(-(2**31)))))
        return equation.run([lax.top_k(keys, count, axis=axis)[1].astype(places.aval.dtype)])[0]

    return first


_RULES = {
    "reduce_sum": _sum, "dot_general": _product, "scatter": _scatter, "scatter-add": _scatter, "slice": _first_places,
}  # fmt: skip


def respelt(graph: Graph) -> Graph:
    pairs, equations = Pairs(), []
    for equation in graph.equations:
        steps = [entered(equation, pairs)]
        if equation.name in _RULES and (spelling := _RULES[equation.name](equation, pairs, graph)):
            sort = equation.operands[0].maker if equation.name == "slice" else None
            steps[:0] = respell(equation, spelling, sort.operands[:1] if sort else equation.operands)
        for step in steps:
            pairs.add(step)
        equations += steps
    return with_calls_grown(Graph(graph.inputs, equations, graph.outputs))
