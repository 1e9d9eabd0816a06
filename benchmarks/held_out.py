"""Twenty programs that the cost model was not fitted to. They test `plan.seconds`, and have no peers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import intent
import intent.language as I
from benchmarks.harness import Settings, integers, normal
from intent import nn

F = I.f32
Vector, Matrix = I.In[F, ("N",)], I.In[F, ("N", "D")]
Column, Rows = I.Out[F, ("N",)], I.Out[F, ("N", "D")]


@intent.kernel
def option_prices(spot: Vector, years: Vector, y: Column) -> None:
    price, spread = abs(spot[:]) + 1, 0.3 * I.sqrt(abs(years[:]) + 0.1)
    high = I.log(price) / spread + spread / 2
    y[:] = price * (1 + I.erf(high / 2**0.5)) / 2 - (1 + I.erf((high - spread) / 2**0.5)) / 2


@intent.kernel
def logistic_map(rate: Vector, y: Column) -> None:
    state = I.full(rate.shape, 0.5, F)
    for _ in I.domain(0, 200):
        state = (3.5 + I.tanh(rate[:]) / 3) * state * (1 - state)
    y[:] = state


@intent.kernel
def adam(x: Vector, slope: Vector, mean: Vector, square: Vector, y: Column, means: Column, squares: Column) -> None:
    m, s = 0.9 * mean[:] + 0.1 * slope[:], 0.99 * abs(square[:]) + 0.01 * slope[:] ** 2
    y[:], means[:], squares[:] = x[:] - 0.001 * m / (I.sqrt(s) + 1e-8), m, s


@intent.kernel
def covariance(x: Matrix, y: I.Out[F, ("D", "D")]) -> None:
    centred = x[...] - x[...].mean(0)
    y[...] = centred.T @ centred / x.shape[0]


@intent.kernel
def shortest_paths(a: I.In[F, ("N", "N")], y: I.Out[F, ("N", "N")]) -> None:
    y[...] = (a[...][:, :, None] + a[...][None, :, :]).min(1)


@intent.kernel
def chamfer(a: I.In[F, ("N", 8)], b: I.In[F, ("M", 8)], y: Column) -> None:
    y[:] = ((a[:, None, :] - b[None, :, :]) ** 2).sum(2).min(1)


@intent.kernel
def sobel(u: I.In[F, ("B", 514, 514)], y: I.Out[F, ("B", 512, 512)]) -> None:
    def at(i: int, j: int) -> Any:
        return u[:, i : i + 512, j : j + 512]

    down = at(2, 0) + 2 * at(2, 1) + at(2, 2) - at(0, 0) - 2 * at(0, 1) - at(0, 2)
    across = at(0, 2) + 2 * at(1, 2) + at(2, 2) - at(0, 0) - 2 * at(1, 0) - at(2, 0)
    y[...] = I.sqrt(down * down + across * across)


@intent.kernel
def filtered(x: I.In[F, ("B", 8223)], taps: I.In[F, (32,)], y: I.Out[F, ("B", 8192)]) -> None:
    y[...] = sum(x[:, k : k + 8192] * taps[k] for k in range(32))


@intent.kernel
def divergence(p: Matrix, q: Matrix, y: Column) -> None:
    logs = [own[...] - I.logsumexp(own[...], 1)[:, None] for own in (p, q)]
    y[:] = (I.exp(logs[0]) * (logs[0] - logs[1])).sum(1)


@intent.kernel
def gated_layer(x: Matrix, gate: I.In[F, ("D", "D")], up: I.In[F, ("D", "D")], y: Rows) -> None:
    y[...] = I.sigmoid(x @ gate) * (x @ up)


@intent.kernel
def low_rank(x: Matrix, down: I.In[F, ("D", 8)], up: I.In[F, (8, "D")], y: Rows) -> None:
    y[...] = x[...] + (x @ down) @ up


@intent.kernel
def edge_scores(x: Matrix, ends: I.In[I.i32, ("E", 2)], y: I.Out[F, ("E",)]) -> None:
    y[:] = (x[ends[:, 0]] * x[ends[:, 1]]).sum(1)


@intent.kernel
def weighted_bins(x: Vector, bins: I.In[I.i32, ("N",)], y: I.Out[F, (4096,)]) -> None:
    I.scatter_reduce(y, bins[:], x[:] * x[:], "add")


@intent.kernel
def returns(reward: Matrix, y: Rows) -> None:
    total = I.zeros((reward.shape[1],), F)
    for t in I.domain(0, reward.shape[0]):
        total = reward[t] + 0.99 * total
        y[t] = total


@intent.kernel
def horner(x: Vector, y: I.Out[F, ()]) -> None:
    total = I.cast(0, F)
    for i in I.domain(0, x.shape[0]):
        total = I.tanh(total / 2 + x[i])
    y[...] = total


@intent.kernel
def symmetrised(a: I.In[F, ("N", "N")], y: I.Out[F, ("N", "N")]) -> None:
    y[...] = (a[...] + a[...].T) / 2


def _slopes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: jax.value_and_grad(lambda own: function(*own).astype(jnp.float32).sum())(arrays)


def _attention(mask: Any) -> Callable[..., Any]:
    return lambda q, k, v: nn.attention(q, k, v, mask_fn=mask)


def programs(settings: Settings) -> Iterator[tuple[str, Callable[..., Any], Sequence[jax.Array]]]:
    n = settings.size
    yield "option prices", option_prices, normal(*[(n(3_000_000),)] * 2)
    yield "logistic map", logistic_map, normal((n(200_000),))
    yield "Adam step", adam, normal(*[(n(5_000_000),)] * 4)
    yield "covariance", covariance, normal((n(30_000), 200))
    yield "min-plus product", shortest_paths, normal((n(700), n(700)))
    yield "Chamfer distances", chamfer, normal((n(5000), 8), (n(3000), 8))
    yield "Sobel edges", sobel, normal((n(24), 514, 514))
    yield "filter of 32 taps", filtered, normal((n(200), 8223), (32,))
    yield "KL divergence, with gradients", _slopes(divergence), normal(*[(n(600), 5000)] * 2)
    yield "gated layer, with gradients", _slopes(gated_layer), normal((n(3000), 384), (384, 384), (384, 384))
    yield "low-rank update", low_rank, normal((n(10_000), 768), (768, 8), (8, 768))
    yield "edge scores", edge_scores, [*normal((n(40_000), 48)), integers(n(40_000), n(500_000), 2)]
    yield "weighted bins", weighted_bins, [*normal((n(4_000_000),)), integers(4096, n(4_000_000))]
    yield "discounted returns", returns, normal((n(5000), 1000))
    yield "serial recurrence", horner, normal((n(300_000),))
    yield "symmetric part", symmetrised, normal((n(2500), n(2500)))
    yield (
        "blocks of 512, attention",
        _attention(lambda b, h, i, j: i // 512 == j // 512),
        normal(*[(1, 6, n(4096), 96)] * 3),
    )
    yield "prefix attention", _attention(lambda b, h, i, j: (j <= i) | (j < 700)), normal(*[(2, 4, n(1500), 48)] * 3)
    arrays = normal(*[(1, 4, n(3000), 80)] * 3, dtype=jnp.bfloat16)
    yield "bf16 window attention, with gradients", _slopes(_attention(nn.masks.window(400))), arrays
    yield "Chamfer distances, with gradients", _slopes(chamfer), normal((n(2000), 8), (n(1500), 8))
