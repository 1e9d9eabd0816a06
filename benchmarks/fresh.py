"""Ten programs that were written after the last change to the compiler's choices. Most are one formula, which runs in
Intent, in JAX and in PyTorch alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

import intent
import intent.language as I
from benchmarks.field.entry import Entry, integers
from benchmarks.harness import Rows, Settings, normal

F = I.f32
Vector, Matrix = I.In[F, ("N",)], I.In[F, ("N", "D")]


def _haversine(xp: Any, north: Any, east: Any) -> Any:
    across = xp.cos(north)[:, None] * xp.cos(north)[None, :] * xp.sin((east[:, None] - east[None, :]) / 2) ** 2
    return (xp.sin((north[:, None] - north[None, :]) / 2) ** 2 + across).sum(1)


@intent.kernel
def haversine(north: Vector, east: Vector, y: I.Out[F, ("N",)]) -> None:
    y[:] = _haversine(I, north[:], east[:])


def _correlation(xp: Any, a: Any, b: Any) -> Any:
    a, b = a - a.mean(0), b - b.mean(0)
    return (a * b).sum(0) / xp.sqrt((a * a).sum(0) * (b * b).sum(0))


@intent.kernel
def correlation(a: Matrix, b: Matrix, y: I.Out[F, ("D",)]) -> None:
    y[:] = _correlation(I, a[...], b[...])


def _pooled(xp: Any, x: Any, query: Any) -> Any:
    weights = xp.exp(xp.tanh((x * query).sum(2)))
    return (x * weights[:, :, None]).sum(1) / weights.sum(1)[:, None]


@intent.kernel
def pooled(x: I.In[F, ("B", "T", "D")], query: I.In[F, ("D",)], y: I.Out[F, ("B", "D")]) -> None:
    y[...] = _pooled(I, x[...], query[:])


def _dice(xp: Any, logits: Any, truth: Any) -> Any:
    guess = 1 / (1 + xp.exp(-logits))
    return 2 * (guess * abs(truth)).sum(1) / (guess.sum(1) + abs(truth).sum(1))


@intent.kernel
def dice(logits: Matrix, truth: Matrix, y: I.Out[F, ("N",)]) -> None:
    y[:] = _dice(I, logits[...], truth[...])


def _burgers(xp: Any, u: Any) -> Any:
    left, middle, right = u[:, :-2], u[:, 1:-1], u[:, 2:]
    return (abs(middle * (right - left) / 2 - (left - 2 * middle + right) / 10) ** 2).sum(1)


@intent.kernel
def burgers(u: Matrix, y: I.Out[F, ("N",)]) -> None:
    y[:] = _burgers(I, u)


def _triples(xp: Any, entities: Any, relations: Any, triples: Any) -> Any:
    gap = entities[triples[:, 0]] + relations[triples[:, 1] % relations.shape[0]] - entities[triples[:, 2]]
    return abs(gap).sum(1)


@intent.kernel
def triple_scores(
    entities: Matrix, relations: I.In[F, ("R", "D")], triples: I.In[I.i32, ("E", 3)], y: I.Out[F, ("E",)]
) -> None:
    y[:] = _triples(I, entities, relations, triples)


def _features(xp: Any, x: Any, w: Any) -> Any:
    return xp.cos(x @ w).mean(0)


@intent.kernel
def features(x: Matrix, w: I.In[F, ("D", "K")], y: I.Out[F, ("K",)]) -> None:
    y[:] = _features(I, x[...], w[...])


def _kronecker(xp: Any, a: Any, b: Any, x: Any) -> Any:
    return xp.einsum("bik,lk->bil", xp.einsum("ij,bjk->bik", a, x), b)


@intent.kernel
def kronecker(
    a: I.In[F, ("M", "M")], b: I.In[F, ("K", "K")], x: I.In[F, ("B", "M", "K")], y: I.Out[F, ("B", "M", "K")]
) -> None:
    y[...] = _kronecker(I, a[...], b[...], x[...])


def _composited(xp: Any, density: Any, colour: Any) -> Any:
    depth = abs(density) / 50
    return (xp.exp(depth - xp.cumsum(depth, 1)) * (1 - xp.exp(-depth)) * colour).sum(1)


@intent.kernel
def composited(density: Matrix, colour: Matrix, y: I.Out[F, ("N",)]) -> None:
    y[:] = _composited(I, density[...], colour[...])


@intent.kernel
def viterbi(moves: I.In[F, ("S", "S")], scores: I.In[F, ("T", "B", "S")], y: I.Out[F, ("B", "S")]) -> None:
    best = I.zeros(y.shape, F)
    for t in I.domain(0, scores.shape[0]):
        best = (best[:, :, None] + moves[None, :, :]).max(1) + scores[t]
    y[...] = best


def _viterbi_in_jax(moves: Any, scores: Any) -> Any:
    def step(best: Any, own: Any) -> Any:
        return (best[:, :, None] + moves).max(1) + own, None

    return jax.lax.scan(step, jnp.zeros(scores.shape[1:]), scores)[0]


def _viterbi_in_torch(moves: Any, scores: Any) -> Any:
    best = torch.zeros(scores.shape[1:])
    for own in scores:
        best = (best[:, :, None] + moves).amax(1) + own
    return best


def _entry(name: str, kernel: Any, formula: Callable[..., Any], gradients: int, *shapes: tuple[int, ...]) -> Entry:
    peers = partial(formula, jnp), partial(formula, torch)
    return Entry(name, kernel, partial(normal, *shapes), *peers, gradients=gradients)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield _entry(f"haversine sums of {n(2500)} places", haversine, _haversine, 0, *[(n(2500),)] * 2)
    yield _entry(f"correlation of 300 columns of {n(20000)}", correlation, _correlation, 2, *[(n(20000), 300)] * 2)
    yield _entry(f"weighted pooling of {n(128)} texts", pooled, _pooled, 2, (n(128), 300, 160), (160,))
    yield _entry(f"Dice scores of 24 masks of {n(250000)}", dice, _dice, 1, *[(24, n(250000))] * 2)
    yield _entry(f"Burgers residual, {n(1500)} x 4000", burgers, _burgers, 1, (n(1500), 4000))
    yield Entry(
        f"scores of {n(200000)} triples",
        triple_scores,
        lambda: [*normal((n(15000), 100), (200, 100)), integers(n(15000), n(200000), 3)],
        partial(_triples, jnp),
        partial(_triples, torch),
        gradients=2,
        tolerance=1e-2,  # where a gap is exactly 0, JAX and PyTorch take different slopes of abs
    )
    yield _entry(f"random features of {n(20000)} points", features, _features, 2, (n(20000), 40), (40, 500))
    yield _entry(f"Kronecker layer, {n(2000)} rows", kronecker, _kronecker, 3, (40, 40), (56, 56), (n(2000), 40, 56))
    yield _entry(f"compositing {n(30000)} rays", composited, _composited, 2, *[(n(30000), 192)] * 2)
    yield Entry(
        f"Viterbi scores, {n(300)} steps",
        viterbi,
        partial(normal, (45, 45), (n(300), 64, 45)),
        _viterbi_in_jax,
        _viterbi_in_torch,
        compiles=False,
    )


def rows(settings: Settings) -> Rows:
    for entry in entries(settings):
        yield from entry.rows(settings)
