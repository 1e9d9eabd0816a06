"""Stencils, convolutions and pooling."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
from torch.nn import functional

import intent
import intent.language as I
from benchmarks.field.entry import Entry
from benchmarks.harness import Settings, normal

F = I.f32

_STEPS = 20


@intent.kernel
def heat(u: I.InOut[F, ("H", "W")], steps: I.i32) -> None:
    for _ in range(steps):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


def _neighbours(u: Any) -> Any:
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def _heat_in_jax(u: Any) -> Any:
    return jax.lax.fori_loop(0, _STEPS, lambda _, u: u.at[1:-1, 1:-1].set(_neighbours(u) / 4), u)


def _heat_in_torch(u: Any) -> Any:
    u = u.clone()
    for _ in range(_STEPS):
        u[1:-1, 1:-1] = _neighbours(u) / 4
    return u


@intent.kernel
def laplacian(u: I.In[F, ("H", "W")], out: I.Out[F, ("P", "Q")]) -> None:
    out[:, :] = _laplacian(u)


def _laplacian(u: Any) -> Any:
    return _neighbours(u) - 4 * u[1:-1, 1:-1]


@intent.kernel
def convolution(x: I.In[F, ("B", 34, 34, "C")], w: I.In[F, (3, 3, "C", "O")], y: I.Out[F, ("B", 32, 32, "O")]) -> None:
    y[...] = sum(x[:, i : i + 32, j : j + 32, :] @ w[i, j] for i in range(3) for j in range(3))


def _convolution_in_jax(x: Any, w: Any) -> Any:
    return jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _convolution_in_torch(x: Any, w: Any) -> Any:
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)).permute(0, 2, 3, 1)


@intent.kernel
def short_convolution(x: I.In[F, ("B", "T", "C")], w: I.In[F, (4, "C")], y: I.Out[F, ("B", "S", "C")]) -> None:
    mixed = _taps(x, w)
    y[...] = mixed * I.sigmoid(mixed)


def _taps(x: Any, w: Any) -> Any:
    return sum(x[:, k : k + x.shape[1] - 3, :] * w[k] for k in range(4))


@intent.kernel
def max_pool(x: I.In[F, ("B", 64, 64, "C")], y: I.Out[F, ("B", 32, 32, "C")]) -> None:
    y[...] = _windows(x[...]).max((2, 4))


def _windows(x: Any) -> Any:
    return x.reshape(x.shape[0], 32, 2, 32, 2, x.shape[3])


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(
        f"heat equation, {_STEPS} steps of {n(1000)} x {n(1000)}",
        lambda u: heat(u, _STEPS),
        lambda: normal((n(1000),) * 2),
        _heat_in_jax,
        _heat_in_torch,
        compiles=False,
    )
    yield Entry(
        f"Laplacian of {n(3000)} x {n(3000)}",
        laplacian.options(dims=dict.fromkeys("PQ", n(3000) - 2)),
        lambda: normal((n(3000),) * 2),
        _laplacian,
        _laplacian,
        gradients=1,
        is_memory_bound=True,
    )
    yield Entry(
        f"3 x 3 convolution, {n(32)} images of 64 channels",
        convolution,
        lambda: normal((n(32), 34, 34, 64), (3, 3, 64, 64)),
        _convolution_in_jax,
        _convolution_in_torch,
        gradients=2,
        compiles=False,
    )
    yield Entry(
        f"depthwise convolution and SiLU, {n(2048)} tokens",
        short_convolution.options(dims={"S": n(2048)}),
        lambda: normal((4, n(2048) + 3, 1024), (4, 1024)),
        lambda x, w: jax.nn.silu(_taps(x, w)),
        lambda x, w: functional.silu(_taps(x, w)),
        gradients=2,
        is_memory_bound=True,
    )
    yield Entry(
        f"2 x 2 max pool, {n(32)} images",
        max_pool,
        lambda: normal((n(32), 64, 64, 64)),
        lambda x: _windows(x).max((2, 4)),
        lambda x: functional.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1),
        is_memory_bound=True,
    )
