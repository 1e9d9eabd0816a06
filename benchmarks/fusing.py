"""`intent.fuse` beside `jax.jit` of the same function, and beside the folds that `intent.nn` writes by hand."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import intent
from benchmarks import formulas
from benchmarks.harness import INTENT, WITH_GRADIENTS, Figure, Race, Rows, Settings, jitted, normal, scratch_megabytes
from intent import nn

_WIDTH = 64


def _with_gradients(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    def total(*arrays: Any) -> Any:
        return sum(jnp.sin(result).sum() for result in jax.tree.leaves(function(*arrays)))

    return jax.grad(total, range(count))


def _race(build: Callable[..., Any], n: int, name: str, peer: Callable[..., Any] | None, goal: float) -> Race:
    function, shapes = build(n, _WIDTH)
    contestants = {INTENT: intent.fuse(function), name: peer or function}
    arrays = normal(*shapes)
    return Race({own: jitted(_with_gradients(f, len(arrays)), *arrays) for own, f in contestants.items()}, goal=goal)


def _memory(build: Callable[..., Any], n: int) -> Figure:
    function, shapes = build(n, _WIDTH)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return Figure(
        scratch_megabytes(_with_gradients(intent.fuse(function), len(arrays)), *arrays), "MB", most=n * n / 1e6
    )


def _window(q: Any, k: Any, v: Any) -> Any:
    width = q.shape[1] // 8
    return nn.attention(q[None], k[None], v[None], mask_fn=lambda b, h, i, j: (i >= j) & (i - j < width))[0]


def _causal(q: Any, k: Any, v: Any) -> Any:
    return nn.attention(q[None], k[None], v[None], mask_fn=lambda b, h, i, j: i >= j)[0]


def _cross_entropy(x: Any, w: Any) -> Any:
    return nn.linear_cross_entropy(x, w, jnp.arange(len(x)) * 7 % len(x)).mean()


_BY_HAND: dict[Callable[..., Any], Callable[..., Any]] = {
    formulas.dot_product_attention: partial(nn.dot_product_attention, is_causal=True),
    formulas.window: _window,
    formulas.additive_mask: _causal,
    formulas.cross_entropy: _cross_entropy,
}


def rows(settings: Settings) -> Rows:
    n, long = max(settings.size(4096), 256), max(settings.size(16384), 256)
    for build in formulas.FORMULAS:
        name = build.__name__.replace("_", " ")
        yield f"{name}, {n}{WITH_GRADIENTS}", partial(_race, build, n, "JAX", None, 1.0)
        if build in _BY_HAND:
            yield f"{name}, {n}, beside its fold", partial(_race, build, n, "intent.nn", _BY_HAND[build], 1 / 1.15)
        yield f"{name}, {long}, temporaries", partial(_memory, build, long)
