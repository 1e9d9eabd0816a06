"""Work on every pair of points."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import torch

import intent
import intent.language as I
from benchmarks.field.entry import Entry
from benchmarks.harness import Settings, normal

F = I.f32


def _squared_distances(x: Any, y: Any) -> Any:
    return (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)


@intent.kernel
def nearest_centre(x: I.In[F, ("N", "D")], centres: I.In[F, ("K", "D")], distance: I.Out[F, ("N",)]) -> None:
    distance[:] = _squared_distances(x[:, :], centres[:, :]).min(1)


@intent.kernel
def gaussian_product(
    x: I.In[F, ("N", "D")], y: I.In[F, ("M", "D")], weights: I.In[F, ("M",)], out: I.Out[F, ("N",)]
) -> None:
    out[:] = _gaussian_product(I.exp, x[:, :], y[:, :], weights[:])


def _gaussian_product(exp: Any, x: Any, y: Any, weights: Any) -> Any:
    return exp(_squared_distances(x, y) / -32) @ weights


@intent.kernel
def manhattan(x: I.In[F, ("N", "D")], y: I.In[F, ("M", "D")], out: I.Out[F, ("N", "M")]) -> None:
    out[:, :] = _manhattan(x[:, :], y[:, :])


def _manhattan(x: Any, y: Any) -> Any:
    return abs(x[:, None, :] - y[None, :, :]).sum(2)


@intent.kernel
def contrastive(x: I.In[F, ("N", "D")], y: I.In[F, ("N", "D")], loss: I.Out[F, ("N",)]) -> None:
    loss[:] = _contrastive(I.log, I.exp, x[:, :], y[:, :])


def _contrastive(log: Any, exp: Any, x: Any, y: Any) -> Any:
    return log(exp(x @ y.T / 16).sum(1)) - (x * y).sum(1) / 16


def entries(settings: Settings) -> Iterator[Entry]:
    n, partial = settings.size, functools.partial
    yield Entry(
        f"nearest of 256 centres, {n(65536)} points",
        nearest_centre,
        lambda: normal((n(65536), 32), (256, 32)),
        lambda x, centres: _squared_distances(x, centres).min(1),
        lambda x, centres: _squared_distances(x, centres).amin(1),
    )
    yield Entry(
        f"Gaussian kernel times vector, {n(4096)} points",
        gaussian_product,
        lambda: normal((n(4096), 16), (n(4096), 16), (n(4096),)),
        partial(_gaussian_product, jnp.exp),
        partial(_gaussian_product, torch.exp),
        gradients=3,
    )
    yield Entry(
        f"Manhattan distances, {n(1024)} points",
        manhattan,
        lambda: normal(*[(n(1024), 64)] * 2),
        _manhattan,
        lambda x, y: torch.cdist(x, y, 1),
        gradients=2,
        compiles=False,
    )
    yield Entry(
        f"contrastive loss, {n(4096)} pairs",
        contrastive,
        lambda: normal(*[(n(4096), 64)] * 2),
        partial(_contrastive, jnp.log, jnp.exp),
        partial(_contrastive, torch.log, torch.exp),
        gradients=2,
        has_forward_row=False,
    )
