"""Programs that the compiler was not tuned on. Each peer runs one whole-array formula."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch

import intent
import intent.language as I
from benchmarks import peers
from benchmarks.harness import INTENT, Race, Rows, Settings, jitted, normal

_DECAY, _SOFTENING = -0.01, 0.01


@intent.kernel
def decayed_sigmoid(
    q: I.In[I.f32, ("H", "N", "D")],
    k: I.In[I.f32, ("H", "N", "D")],
    v: I.In[I.f32, ("H", "N", "D")],
    out: I.Out[I.f32, ("H", "N", "D")],
) -> None:
    places = I.indices(I.domain(0, q.shape[1]))

    def summarize(keys: I.Tensor, values: I.Tensor, columns: I.Tensor, queries: I.Tensor) -> I.Tensor:
        age = places[:, None] - columns[None, :]
        weights = I.sigmoid(queries @ keys.T / 8) * I.exp(I.cast(age, I.f32) * _DECAY)
        return I.select(age < 0, 0.0, weights) @ values

    for h in I.parallel(q.shape[0]):
        out[h] = I.region_fold((k[h], v[h], places), 0, summarize, lambda a, b: a + b, 0.0, (q[h],))


def _decayed_sigmoid(xp: Any, q: Any, k: Any, v: Any) -> Any:
    age = xp.arange(q.shape[1])[:, None] - xp.arange(q.shape[1])
    return xp.where(age < 0, 0.0, xp.exp(age * _DECAY) / (1 + xp.exp(-q @ k.mT / 8))) @ v


@intent.kernel
def gravity(x: I.In[I.f32, ("N", 3)], mass: I.In[I.f32, ("N",)], pull: I.Out[I.f32, ("N", 3)]) -> None:
    def summarize(others: I.Tensor, masses: I.Tensor) -> I.Tensor:
        gap = others[None, :, :] - x[:, None, :]
        near = I.rsqrt(I.reduce.sum(gap * gap, axis=2) + _SOFTENING)
        return I.reduce.sum(gap * (masses[None, :] * near * near * near)[:, :, None], axis=1)

    pull[...] = I.region_fold((x, mass), 0, summarize, lambda a, b: a + b, 0.0)


def _gravity(xp: Any, x: Any, mass: Any) -> Any:
    gap = x[None] - x[:, None]
    near = 1 / xp.sqrt((gap * gap).sum(2) + _SOFTENING)
    return (gap * (mass * near * near * near)[:, :, None]).sum(1)


@intent.kernel
def late_interaction(
    queries: I.In[I.f32, ("Q", "M", "D")], texts: I.In[I.f32, ("T", "N", "D")], scores: I.Out[I.f32, ("Q", "T")]
) -> None:
    """For each query and text, the sum over the query's tokens of their best match."""
    for t in I.parallel(texts.shape[0]):
        matches = I.einsum("qmd,nd->qmn", queries, texts[t])
        scores[:, t] = I.reduce.sum(I.reduce.max(matches, axis=2), axis=1)


def _late_interaction(xp: Any, queries: Any, texts: Any) -> Any:
    return xp.amax(xp.einsum("qmd,tnd->qtmn", queries, texts), 3).sum(2)


def _race(settings: Settings, kernel: Any, formula: Callable[..., Any], *shapes: tuple[int, ...]) -> Race:
    arrays, theirs = normal(*shapes), partial(formula, torch)
    return Race(
        {
            INTENT: jitted(kernel, *arrays),
            "JAX": jitted(partial(formula, jnp), *arrays),
            "PyTorch": peers.eager(theirs, *arrays),
            **peers.compiled("torch.compile", settings, theirs, *arrays),
        }
    )


def rows(settings: Settings) -> Rows:
    race, N, M, T = partial(_race, settings), settings.size(2048), settings.size(4096), settings.size(256)
    yield (
        f"causal sigmoid weights with decay H=8 N={N}",
        partial(race, decayed_sigmoid, _decayed_sigmoid, *[(8, N, 64)] * 3),
    )
    yield f"gravity between {M} bodies", partial(race, gravity, _gravity, (M, 3), (M,))
    yield (
        f"late interaction, 32 queries and {T} texts",
        partial(race, late_interaction, _late_interaction, (32, 32, 128), (T, 180, 128)),
    )
