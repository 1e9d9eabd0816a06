# mypy: disable-error-code="name-defined, valid-type"
"""A log-sum-exp over all pairs from two sets of points, in memory that is linear in their sizes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I
from intent.nn import softmax
from intent.nn.arguments import as_array, as_scalar, configured, require_floats, zeros
from intent.nn.distances import by_contraction, by_differences, centred, suits_a_contraction
from lowering.errors import IntentError
from lowering.options import OptionsArgument

_SLACK = 8
"""How many times larger than a log-sum-exp, or than 4, the terms that cancel in a contraction may be."""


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
        elif METRIC == "contraction":
            scores = by_contraction(points, others) * -scale
        else:
            scores = by_differences(points, others, wide) * -scale
        return softmax.summarize(scores + I.cast(bias, wide)[None, :])

    summary = I.region_fold(
        (y[...], bias[...]), 0, summarize, softmax.combine, softmax.identity(x.shape[0], dtype=wide)
    )
    output[:] = softmax.logsumexp(summary)


@jax.custom_batching.custom_vmap
def _all(flags: jax.Array) -> jax.Array:
    """Under `vmap`, of the whole batch, so that a branch on it does not run both ways."""
    return flags.all()


_all.def_vmap(lambda size, is_mapped, flags: (_all(flags), False))


def _quickly(kernel: intent.Kernel, x: Any, y: Any, bias: Any, scale: Any) -> tuple[jax.Array, jax.Array]:
    """By a contraction, and whether its rounding is of the order of the plain formula's.

    `|y|^2` is at most `2 |x|^2 + 2 |x - y|^2`. So beyond a share of the distance, which differences lose too, a score
    is off by a share of `scale * |x|^2`.
    """
    x, y = centred(x, y)
    found = kernel.options(precision="highest")(x, y, bias, scale, "contraction")
    is_accurate = jnp.isfinite(found) & (jnp.abs(scale) * (x**2).sum(axis=1) <= _SLACK * (4 + jnp.abs(found)))
    return found, _all(is_accurate)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _checked(kernel: intent.Kernel, *arrays: Any) -> jax.Array:
    found, is_accurate = _quickly(kernel, *arrays)
    return jax.lax.cond(is_accurate, lambda: found, lambda: kernel(*arrays, "sqeuclidean"))


@functools.partial(_checked.defjvp, symbolic_zeros=True)
def _checked_tangent(kernel: intent.Kernel, arrays: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """A result that is thrown away must not be differentiated: its cotangent of 0 could meet an infinity."""
    moving = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)]
    points, changes = [arrays[k] for k in moving], [tangents[k] for k in moving]

    def beside(moved: tuple[Any, ...]) -> list[Any]:
        return [dict(zip(moving, moved)).get(k, x) for k, x in enumerate(arrays)]

    found, slope, is_accurate = jax.linearize(lambda *moved: _quickly(kernel, *beside(moved)), *points, has_aux=True)
    return jax.lax.cond(
        is_accurate,
        lambda: (found, slope(*changes)),
        lambda: jax.jvp(lambda *moved: kernel(*beside(moved), "sqeuclidean"), points, changes),
    )


_checked_and_compiled = jax.jit(_checked, static_argnums=0)


def pairwise_logsumexp(
    x: Any, y: Any, bias: Any = None, *, scale: Any = 1.0, metric: str = "sqeuclidean", options: OptionsArgument = None
) -> jax.Array:
    """For each point of `x` [N, D], the log-sum-exp over `y` [M, D] of `bias[j] - scale * |x[i] - y[j]|^2`.

    With `metric="dot"`, of `bias[j] + scale * x[i] @ y[j]`.
    """
    if metric not in ("sqeuclidean", "dot"):
        raise IntentError(f"'metric' must be 'sqeuclidean' or 'dot', but got {metric!r}")
    x, y = as_array("x", x, 2, "[N, D]"), as_array("y", y, 2, "[M, D]")
    bias = zeros(y.shape[:1], np.float32) if bias is None else as_array("bias", bias)
    kernel, arrays = configured(logsumexp_over_pairs, options, "N M"), (x, y, bias, as_scalar("scale", scale, x))
    if metric == "sqeuclidean" and suits_a_contraction(x, y):
        return _checked_and_compiled(kernel, *arrays)
    return kernel(*arrays, metric)
