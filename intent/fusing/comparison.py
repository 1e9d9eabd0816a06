"""A function and its fused form, run side by side."""

from __future__ import annotations

import functools
import math
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from intent.fusing.regions import plain
from lowering.jax_internals import ShapedArray, Tracer

_SECONDS = 1.0
"""The two take turns for so long, but from 3 to 100 times each."""


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest difference over the largest element, of the results or of the gradients."""

    error: float
    plain_seconds: float
    fused_seconds: float
    plain_bytes: int
    fused_bytes: int
    has_gradients: bool

    @property
    def speedup(self) -> float:
        return self.plain_seconds / self.fused_seconds

    def __repr__(self) -> str:
        rows = ("jax.jit", self.plain_seconds, self.plain_bytes), ("intent.fuse", self.fused_seconds, self.fused_bytes)
        lines = (
            f"{'with gradients' if self.has_gradients else 'no gradients':14}{'time':>16}{'temporaries':>16}",
            *(f"{name:14}{seconds * 1e3:13,.2f} ms{size / (1 << 20):12,.1f} MiB" for name, seconds, size in rows),
            f"{'speedup':14}{self.speedup:15.2f}x",
            f"{'error':14}{self.error:16.1e}",
        )
        return "\n".join(lines)


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _measured(function: Callable[..., Any], with_gradients: bool, /, *args: Any, **kwargs: Any) -> list[list[Any]]:
    """The results that are floats, the others, and the gradients."""
    leaves, structure = jax.tree.flatten((args, kwargs))

    def call(moving: Mapping[int, Any]) -> tuple[list[Any], list[Any]]:
        args, kwargs = jax.tree.unflatten(structure, [moving.get(k, x) for k, x in enumerate(leaves)])
        results = [plain(jnp.asarray(y)) for y in jax.tree.leaves(function(*args, **kwargs))]
        return list(filter(_is_float, results)), [y for y in results if not _is_float(y)]

    arrays = {k: x for k, x in enumerate(leaves) if isinstance(x, Tracer) and isinstance(x.aval, ShapedArray)}
    moving = {k: x for k, x in arrays.items() if with_gradients and _is_float(x)}
    floats, backward, others = jax.vjp(call, moving, has_aux=True)
    return [floats, others, jax.tree.leaves(backward(list(map(_cotangent, floats)))) if floats else []]


def _cotangent(y: Any) -> Any:
    """It varies along every axis, since the sum of a softmax has no gradient, and is cheap to make."""
    waves = (jnp.cos(jnp.arange(length)).reshape(-1, *[1] * k) for k, length in enumerate(y.shape[::-1]))
    return jnp.asarray(math.prod(waves), y.dtype)


def _error(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """A NaN or an infinity that only one of them has is infinitely far off."""
    difference = largest = 0.0
    for arrays in zip(found, expected, strict=True):
        a, b = (np.asarray(x, complex if jnp.iscomplexobj(x) else float) for x in arrays)
        differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
        distances = abs(a[differ] - b[differ])
        difference = max(difference, np.where(np.isnan(distances), np.inf, distances).max(initial=0))
        largest = max(largest, abs(b[np.isfinite(b)]).max(initial=0))
    return float(difference / (largest or 1))


def compared(functions: Sequence[Callable[..., Any]], jit: Callable[..., Any], args: Any, kwargs: Any) -> Comparison:
    """Of the plain function and the fused one. `jit` knows which arguments are static."""

    def jitted(function: Callable[..., Any], with_gradients: bool) -> Any:
        return jit(functools.partial(_measured, function, with_gradients))

    try:
        has_gradients = bool(jitted(functions[0], True).eval_shape(*args, **kwargs)[2])
    except Exception:  # as for a while loop or a write to a reference. An error of `f` itself comes again
        has_gradients = False
    both = [jitted(function, has_gradients) for function in functions]
    sizes = [own.lower(*args, **kwargs).compile().memory_analysis().temp_size_in_bytes for own in both]
    error = max(map(_error, both[1](*args, **kwargs), both[0](*args, **kwargs)))
    rounds: list[list[float]] = []
    while len(rounds) < 3 or (len(rounds) < 100 and sum(map(sum, rounds)) < _SECONDS):
        rounds.append([timeit.timeit(lambda: jax.block_until_ready(own(*args, **kwargs)), number=1) for own in both])
    seconds = np.median(rounds, axis=0).tolist()
    return Comparison(error, seconds[0], seconds[1], sizes[0], sizes[1], has_gradients)
