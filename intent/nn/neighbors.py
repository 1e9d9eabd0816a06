# mypy: disable-error-code="name-defined, valid-type"
"""The nearest neighbours of each point, in memory that is linear in the numbers of points.

In many dimensions a contraction gives a lower bound on each distance, and the points with the least bounds are the
candidates. Their distances are then found from differences. No other point is nearer than the last candidate's bound,
so the answer is proved if that bound exceeds the distances that were chosen. If not, the row is searched the plain way.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I
from intent.nn.arguments import as_array, configured, require_floats
from intent.nn.distances import by_differences, centred, suits_a_contraction
from lowering.errors import IntentError
from lowering.ir.types import accumulator
from lowering.options import OptionsArgument

MAX_NEIGHBORS = 32


@intent.kernel
def nearest_indices(
    x: I.In["T", ("N", "D")], y: I.In["T", ("M", "D")], indices: I.Out[I.i32, ("N", "K")], K: I.Constexpr[int]
) -> None:
    """A NaN counts as nearest, so it reaches the result."""
    require_floats(x=x)
    indices[:, :] = I.top_k(-by_differences(x[...], y[...], accumulator(x.dtype)), K)[1]


@intent.kernel
def least_bounds(
    x: I.In["T", ("N", "D")],
    y: I.In["T", ("M", "D")],
    halves: I.In["T", ("M",)],
    indices: I.Out[I.i32, ("N", "K")],
    K: I.Constexpr[int],
) -> None:
    """`halves` is half of what each point of `y` adds to a bound. What a point of `x` adds changes no order."""
    indices[:, :] = I.top_k(x @ y.T - halves[:][None, :], K)[1]


@intent.kernel
def search_again(
    x: I.In["T", ("N", "D")],
    y: I.In["T", ("M", "D")],
    is_proved: I.In[I.bool, ("N",)],
    indices: I.InOut[I.i32, ("N", "K")],
) -> None:
    for i in I.parallel(x.shape[0]):
        if not is_proved[i]:
            # This runs once. Without it the branch would become a mask on the store, and every row would be searched.
            for _ in I.domain(0, I.select(is_proved[i], 0, 1)):
                indices[i] = I.top_k(-by_differences(x[i][None], y[...], accumulator(x.dtype))[0], indices.shape[1])[1]


@intent.kernel
def distances_to(
    x: I.In["T", ("N", "D")],
    y: I.In["T", ("M", "D")],
    indices: I.In[I.i32, ("N", "K")],
    distances: I.Out["A", ("N", "K")],
    A: I.Constexpr,
) -> None:
    distances[:, :] = I.reduce.sum((I.cast(x, A)[:, None, :] - I.cast(y[indices[:, :], :], A)) ** 2, axis=2)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _by_candidates(x: jax.Array, y: jax.Array, k: int, count: int, kernels: tuple[intent.Kernel, ...]) -> jax.Array:
    search, measure, repeat = kernels
    near_x, near_y = centred(x, y)
    x_squares, y_squares = (near_x**2).sum(axis=1, keepdims=True), (near_y**2).sum(axis=1)
    # With its sums in any order, the contraction's distance is off by under this share of |x|^2 + |y|^2.
    limits = jnp.finfo(near_x.dtype)
    share = (x.shape[1] + 8) * float(limits.eps)
    # A point at infinity would make NaN of its product. Its own square makes its bound infinite.
    candidates = search(near_x, jnp.where(jnp.isinf(near_y), 0, near_y), y_squares * ((1 - share) / 2), count)
    distances = measure(x, y, candidates, near_x.dtype)
    size = x_squares + measure(jnp.zeros_like(near_x), near_y, candidates[:, -1:], near_x.dtype)
    # The last candidate's bound is within two such errors of its distance, and two more cover the differences' own.
    least = distances[:, -1:] - 4 * share * size - 8 * x.shape[1] * limits.tiny
    # An element's rank is the number of those that precede it: the nearer ones, and the lower indices of equals.
    own, other = distances[:, :, None], distances[:, None, :]
    ranks = ((other < own) | ((other == own) & (candidates[:, None, :] < candidates[:, :, None]))).sum(axis=2)
    is_proved = ((distances < least) | (ranks >= k)) & (size < limits.max / 16)
    chosen = jnp.where(ranks[:, None, :] == jnp.arange(k)[None, :, None], candidates[:, None, :], 0).max(axis=2)
    return repeat(x, y, is_proved.all(axis=1), chosen)


def nearest_neighbors(x: Any, y: Any, k: int = 1, *, options: OptionsArgument = None) -> tuple[jax.Array, jax.Array]:
    """For each point of `x` [N, D], its `k` nearest in `y` [M, D]: squared distances and indices, both [N, k].

    The nearest comes first, and the lower index of equals. The distances are differentiable.
    """
    x, y = as_array("x", x, 2, "[N, D]"), as_array("y", y, 2, "[M, D]")
    if not isinstance(k, int | np.integer) or not 1 <= k <= min(y.shape[0], MAX_NEIGHBORS):
        raise IntentError(f"'k' must be from 1 to {MAX_NEIGHBORS}, and 'y' has {y.shape[0]} points, but got {k!r}")
    layer = functools.partial(configured, options=options, lengths="N M")
    measure, points, count = layer(distances_to), jax.lax.stop_gradient((x, y)), int(k + 1 + k // 4)
    if suits_a_contraction(x, y) and count < y.shape[0]:
        search = layer(least_bounds).options(precision="highest")
        indices = _by_candidates(*points, int(k), count, (search, measure, layer(search_again)))
    else:
        indices = layer(nearest_indices)(*points, k)
    return measure(x, y, indices, I.f64 if x.dtype == np.float64 else I.f32), indices
