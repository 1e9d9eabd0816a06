"""Running sums, scans and recurrent layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import intent
import intent.language as I
from benchmarks.field.entry import Entry
from benchmarks.harness import Settings, normal

F = I.f32


@intent.kernel
def running_sum(x: I.In[F, ("N",)], y: I.Out[F, ("N",)]) -> None:
    y[:] = I.cumsum(x[:], 0)


@intent.kernel
def drawdown(x: I.In[F, ("B", "T")], y: I.Out[F, ("B", "T")]) -> None:
    level = I.cumsum(x[:, :], 1)
    y[:, :] = I.cummax(level, 1) - level


def _composed(first: Any, second: Any) -> Any:
    return first[0] * second[0], first[1] * second[0] + second[1]


@intent.kernel
def linear_recurrence(
    gates: I.In[F, ("B", "T", "D")], x: I.In[F, ("B", "T", "D")], h: I.Out[F, ("B", "T", "D")]
) -> None:
    h[...] = I.scan((I.sigmoid(gates[...]), x[...]), 1, (1.0, 0.0), _composed)[1]


def _scanned_in_jax(step: Callable[..., Any], *inputs: Any) -> Any:
    first, along_time = jnp.zeros_like(inputs[-1][:, 0]), [x.swapaxes(0, 1) for x in inputs]
    return jax.lax.scan(lambda h, own: (step(h, *own),) * 2, first, along_time)[1].swapaxes(0, 1)


def _scanned_in_torch(step: Callable[..., Any], *inputs: Any) -> Any:
    states = [torch.zeros_like(inputs[-1][:, 0])]
    for own in zip(*(x.unbind(1) for x in inputs)):
        states.append(step(states[-1], *own))
    return torch.stack(states[1:], 1)


@intent.kernel
def elman(w: I.In[F, ("D", "D")], x: I.In[F, ("B", "T", "D")], states: I.Out[F, ("B", "T", "D")]) -> None:
    h = I.zeros((x.shape[0], x.shape[2]), F)
    for t in I.domain(0, x.shape[1]):
        h = I.tanh(h @ w / 16 + x[:, t, :])
        states[:, t, :] = h


@intent.kernel
def chunked_state(x: I.In[F, ("N", 64)], y: I.Out[F, ("N", 64)]) -> None:
    length, state = x.shape[0], I.zeros((64, 64), F)
    for start in range(0, length, 64):
        rows = I.domain(start, min(start + 64, length))
        y[rows] = x[rows] @ state
        state = state + x[rows].T @ x[rows] / length


def _chunked_state(xp: Any, x: Any) -> Any:
    chunks = xp.concatenate([x, xp.zeros((-len(x) % 64, 64))]).reshape(-1, 64, 64)
    grams = chunks.mT @ chunks / len(x)
    return (chunks @ (xp.cumsum(grams, 0) - grams)).reshape(-1, 64)[: len(x)]


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(
        f"running sum of {n(1 << 23)}",
        running_sum,
        lambda: normal((n(1 << 23),)),
        jnp.cumsum,
        lambda x: x.cumsum(0),
        {"NumPy": lambda x: np.array(x).cumsum},
        is_memory_bound=True,
    )
    yield Entry(
        f"drawdown of {n(1024)} series of 4096",
        drawdown,
        lambda: normal((n(1024), 4096)),
        lambda x: jax.lax.cummax(x.cumsum(1), 1) - x.cumsum(1),
        lambda x: (level := x.cumsum(1)).cummax(1).values - level,
    )
    yield Entry(
        f"gated linear recurrence, {n(2048)} steps",
        linear_recurrence,
        lambda: normal(*[(4, n(2048), 512)] * 2),
        lambda gates, x: _scanned_in_jax(lambda h, a, b: a * h + b, jax.nn.sigmoid(gates), x),
        lambda gates, x: _scanned_in_torch(lambda h, a, b: a * h + b, gates.sigmoid(), x),
        gradients=2,
        is_memory_bound=True,
        compiles=False,
    )
    yield Entry(
        f"Elman network, {n(256)} steps of 64 x 128",
        elman,
        lambda: normal((128, 128), (64, n(256), 128)),
        lambda w, x: _scanned_in_jax(lambda h, own: jnp.tanh(h @ w / 16 + own), x),
        lambda w, x: _scanned_in_torch(lambda h, own: (h @ w / 16 + own).tanh(), x),
        gradients=2,
        compiles=False,
    )
    yield Entry(
        f"state carried over chunks, {n(20000)} rows",
        chunked_state,
        lambda: normal((n(20000), 64)),
        functools.partial(_chunked_state, jnp),
        functools.partial(_chunked_state, torch),
    )
