# mypy: disable-error-code="name-defined, valid-type"
"""Reductions over all pairs from two sets of points, in memory that is linear in their sizes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I
from intent.nn import softmax
from intent.nn.arguments import Options, as_array, as_scalar, configured, require_floats, zeros
from lowering.errors import IntentError

_FEW_DIMENSIONS = 4
MAX_NEIGHBORS = 32


def _squared_distances(x: I.Tensor, y: I.Tensor, dtype: Any, relative: bool = False) -> I.Tensor:
    """With `relative`, each row may be off by a constant."""
    if 0 < x.shape[1] <= _FEW_DIMENSIONS:
        # Differences cost no more than a contraction here, and keep their digits far from the origin.
        squares = [(I.cast(x[:, d], dtype)[:, None] - I.cast(y[:, d], dtype)[None, :]) ** 2 for d in range(x.shape[1])]
        return sum(squares[1:], squares[0])
    partial = I.reduce.sum(I.cast(y, dtype) ** 2, axis=1)[None, :] - 2 * I.matmul(x, y, dtype, transpose_rhs=True)
    return partial if relative else partial + I.reduce.sum(I.cast(x, dtype) ** 2, axis=1)[:, None]


@jax.jit
def _around_middle(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide = jnp.promote_types(y.dtype, jnp.float32)
    finite = jnp.where(jnp.isfinite(y), jax.lax.stop_gradient(y), 0).astype(wide)
    # In each dimension the middle is a coordinate that some point has, so points on a grid stay on it, and tied.
    nearest = jnp.abs(finite - finite.mean(axis=0, keepdims=True)).argmin(axis=0, keepdims=True)
    middle = jnp.take_along_axis(finite, nearest, axis=0)
    return x.astype(wide) - middle, y.astype(wide) - middle


def _centred(x: Any, y: Any) -> tuple[Any, Any]:
    """The points, moved near the origin if a contraction will find their distances. Far from it, digits cancel."""
    is_sound = x.dtype == y.dtype and jnp.issubdtype(x.dtype, jnp.floating) and x.shape[1] == y.shape[1] and len(y)
    return _around_middle(x, y) if is_sound and x.shape[1] > _FEW_DIMENSIONS else (x, y)


@intent.kernel
def logsumexp_over_pairs(
    x: I.In["T", ("N", "D")],
    y: I.In["T", ("M", "D")],
    bias: I.In["W", ("M",)],
    output: I.Out["A", ("N",)],
    scale: I.In["A", ()],
    METRIC: I.Constexpr[str],
) -> None:
    require_floats(x=x)
    points, wide = x[...], scale.dtype

    def summarize(others: I.Tensor, bias: I.Tensor) -> Any:
        if METRIC == "dot":
            scores = I.matmul(points, others, transpose_rhs=True, acc_dtype=wide) * scale
        else:
            scores = _squared_distances(points, others, wide) * -scale
        return softmax.summarize(scores + I.cast(bias, wide)[None, :])

    summary = I.region_fold(
        (y[...], bias[...]), 0, summarize, softmax.combine, softmax.identity(x.shape[0], dtype=wide)
    )
    output[:] = softmax.logsumexp(summary)


def pairwise_logsumexp(
    x: Any, y: Any, bias: Any = None, *, scale: Any = 1.0, metric: str = "sqeuclidean", options: Options = None
) -> jax.Array:
    """For each point of `x` [N, D], the log-sum-exp over `y` [M, D] of `bias[j] - scale * |x[i] - y[j]|^2`.

    With `metric="dot"`, of `bias[j] + scale * x[i] @ y[j]`.
    """
    if metric not in ("sqeuclidean", "dot"):
        raise IntentError(f"'metric' must be 'sqeuclidean' or 'dot', but got {metric!r}")
    x, y = as_array("x", x, 2, "[N, D]"), as_array("y", y, 2, "[M, D]")
    bias = zeros(y.shape[:1], np.float32) if bias is None else as_array("bias", bias)
    x, y = (x, y) if metric == "dot" else _centred(x, y)
    return configured(logsumexp_over_pairs, options)(x, y, bias, as_scalar("scale", scale, x), metric)


@intent.kernel
def nearest_indices(
    x: I.In["T", ("N", "D")], y: I.In["T", ("M", "D")], indices: I.Out[I.i32, ("N", "K")], K: I.Constexpr[int]
) -> None:
    """A NaN counts as nearest, so it reaches the result."""
    require_floats(x=x)
    distances = _squared_distances(x[...], y[...], I.f64 if x.dtype is I.f64 else I.f32, relative=True)
    indices[:, :] = I.top_k(-distances, K)[1]


@intent.kernel
def distances_to(
    x: I.In["T", ("N", "D")],
    y: I.In["T", ("M", "D")],
    indices: I.In[I.i32, ("N", "K")],
    distances: I.Out["A", ("N", "K")],
    A: I.Constexpr,
) -> None:
    """From differences, so they are exact where the search's contraction is not."""
    distances[:, :] = I.reduce.sum((I.cast(x, A)[:, None, :] - I.cast(y[indices[:, :], :], A)) ** 2, axis=2)


def nearest_neighbors(x: Any, y: Any, k: int = 1, *, options: Options = None) -> tuple[jax.Array, jax.Array]:
    """For each point of `x` [N, D], its `k` nearest in `y` [M, D]: squared distances and indices, both [N, k].

    The nearest comes first, and the lower index of equals. The distances are differentiable.
    """
    x, y = as_array("x", x, 2, "[N, D]"), as_array("y", y, 2, "[M, D]")
    if not isinstance(k, int | np.integer) or not 1 <= k <= min(y.shape[0], MAX_NEIGHBORS):
        raise IntentError(f"'k' must be from 1 to {MAX_NEIGHBORS}, and 'y' has {y.shape[0]} points, but got {k!r}")
    indices = configured(nearest_indices, options)(*_centred(*jax.lax.stop_gradient((x, y))), k)
    return configured(distances_to, options)(x, y, indices, I.f64 if x.dtype == np.float64 else I.f32), indices
