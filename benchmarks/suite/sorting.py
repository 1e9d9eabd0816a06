"""Sorting, and sampling from sorted probabilities."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import intent
import intent.language as I
from benchmarks.harness import Settings, normal
from benchmarks.peers import in_torch
from benchmarks.peers.problem import in_numpy_by_rows
from benchmarks.peers.runtimes import Graph, in_onnx_runtime
from benchmarks.suite.entry import Entry

F = I.f32
_MASS, _BEST = 0.9, 50


@intent.kernel
def sorted_rows(x: I.In[F, ("B", "N")], y: I.Out[F, ("B", "N")]) -> None:
    y[:, :] = I.sort(x[:, :])


def _sorted_in_numpy(x: Any, y: Any) -> None:
    y[...] = x
    y.sort()


@intent.kernel
def order_of_rows(x: I.In[F, ("B", "N")], order: I.Out[I.i32, ("B", "N")]) -> None:
    order[:, :] = I.argsort(x[:, :])


def _order_in_numpy(x: Any, order: Any) -> None:
    order[...] = x.argsort()


def _order_by_packed_keys(x: Any, order: Any) -> None:
    """Each key's bits lie above its place in one integer, which also makes the order stable."""
    bits, packed = x.view(np.int32), np.empty((*x.shape, 2), np.int32)
    packed[..., 0], packed[..., 1] = np.arange(x.shape[1], dtype=np.int32), bits ^ (bits >> 31 & 0x7FFFFFFF)
    packed.view(np.int64)[..., 0].sort()
    order[...] = packed[..., 0]


@intent.kernel
def top_p(logits: I.In[F, ("B", "V")], draws: I.In[F, ("B",)], tokens: I.Out[I.i32, ("B",)]) -> None:
    """Draws from the fewest likeliest tokens that hold `_MASS` of the probability."""
    for b in I.parallel(logits.shape[0]):
        order = I.argsort(logits[b], descending=True)
        chances = I.softmax(logits[b])[order]
        running = I.cumsum(chances)
        kept = I.select(running - chances < _MASS, chances, 0.0).sum()
        tokens[b] = order[(running < draws[b] * kept).sum()]


def _top_p_in_numpy(logits: Any, draws: Any, tokens: Any) -> None:
    """It sorts only the values, which is far quicker, and then looks for the one that was drawn."""
    for b, row in enumerate(logits):
        ranked = np.sort(row)
        weights = np.exp(ranked - ranked[-1])
        running = weights[::-1].cumsum()
        kept = running[running.searchsorted(_MASS * weights.sum())]
        tokens[b] = (row == ranked[-1 - running.searchsorted(draws[b] * kept)]).argmax()


@intent.kernel
def best_of_rows(x: I.In[F, ("B", "N")], y: I.Out[F, ("B", _BEST)]) -> None:
    y[:, :] = I.top_k(x[:, :], _BEST)[0]


def _best_in_numpy(x: Any, y: Any) -> None:
    for row, best in zip(x, y):
        best[:] = np.sort(np.partition(row, -_BEST)[-_BEST:])[::-1]


def _distinct(rows: int, length: int) -> list[jax.Array]:
    """NumPy's fast `argsort` is not stable, so no two keys of a row are equal."""
    keys = np.tile(np.linspace(-4, 4, length, dtype=np.float32), (rows, 1))
    return [jnp.asarray(np.random.default_rng(0).permuted(keys, axis=1))]


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    for rows, length in ((1024, n(1024)), (16, n(32000))):
        steps, keys = rows * length * math.log2(length), partial(_distinct, rows, length)
        peers = in_numpy_by_rows(_order_in_numpy) | in_numpy_by_rows(_order_by_packed_keys, "NumPy, packed keys")
        yield Entry(f"argsort of {rows} x {length}", order_of_rows, keys, peers, steps=steps, tolerance=0)
    V = n(32000)
    steps = 16 * V * math.log2(V)
    peers = in_numpy_by_rows(_sorted_in_numpy)
    yield Entry(f"sort of 16 x {V}", sorted_rows, partial(normal, (16, V)), peers, steps=steps, tolerance=0)
    yield Entry(
        f"top-p sampling, 16 x {V}",
        top_p,
        lambda: [normal((16, V))[0] * 4, jnp.linspace(0.03, 0.97, 16)],
        in_numpy_by_rows(_top_p_in_numpy),
        steps=steps,
        tolerance=0,
    )
    yield Entry(
        f"top {_BEST} of 64 x {V}",
        best_of_rows,
        partial(normal, (64, V)),
        in_numpy_by_rows(_best_in_numpy)
        | in_torch(lambda x: torch.topk(x, _BEST).values)
        | in_onnx_runtime(Graph("x", f"k = Constant<value_ints=[{_BEST}]>() y, places = TopK(x, k)")),
        tolerance=0,
    )
