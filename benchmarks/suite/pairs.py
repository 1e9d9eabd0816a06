"""Work on every pair of points."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

import intent
import intent.language as I
from benchmarks.harness import Settings, normal
from benchmarks.peers import Peers, in_inductor, in_jax, in_torch
from benchmarks.peers.jits import in_numba, numba
from benchmarks.peers.plain_c import in_c
from benchmarks.peers.problem import in_numpy, required
from benchmarks.peers.runtimes import Graph, in_runtimes
from benchmarks.suite.entry import Entry
from intent import nn

faiss = required("faiss")
F = I.f32
_SOFTENING = 0.01
Vector, Matrix = I.In[F, ("N",)], I.In[F, ("N", "D")]


def _squared_distances(x: Any, y: Any) -> Any:
    return (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)


@intent.kernel
def nearest_centre(x: I.In[F, ("N", "D")], centres: I.In[F, ("K", "D")], distance: I.Out[F, ("N",)]) -> None:
    distance[:] = _squared_distances(x[:, :], centres[:, :]).min(1)


def _in_faiss(k: int) -> Peers:
    return in_numpy(lambda x, y: faiss.knn(x, y, k)[0], "faiss")


def _nearest_in_torch(k: int, x: Any, y: Any) -> Any:
    """In bands, whose scores stay in the cache."""
    squares = (y * y).sum(1)
    scores = (torch.addmm(squares, band, y.T, alpha=-2) for band in x.split((1 << 19) // len(y)))
    least = [own.amin(1, keepdim=True) if k == 1 else own.topk(k, largest=False).values for own in scores]
    return torch.cat(least) + (x * x).sum(1, keepdim=True)


@intent.kernel
def gaussian_product(
    x: I.In[F, ("N", "D")], y: I.In[F, ("M", "D")], weights: I.In[F, ("M",)], out: I.Out[F, ("N",)]
) -> None:
    out[:] = _gaussian_product(I.exp, x[:, :], y[:, :], weights[:])


def _gaussian_product(exp: Any, x: Any, y: Any, weights: Any) -> Any:
    return exp(_squared_distances(x, y) / -32) @ weights


_TURNED = """
    aligned float turned[D][64];
    each(i, 64) each(d, D) turned[d][i] = x[least(64 * block + i, N - 1)][d];"""
"""A block of 64 points lies across the lanes."""
_GAUSSIAN_PRODUCT = in_c(
    "x[N][D] z[M][D] weights[M] -> y[N]",
    "share(block, N / 64) {"
    + _TURNED
    + """
        aligned float sums[64] = {0}, halves[64] = {0};
        each(d, D) lanes(i, 64) halves[i] += turned[d][i] * turned[d][i] / 2;
        each(j, M) {
            float half = 0;
            each(d, D) half += z[j][d] * z[j][d] / 2;
            lanes(i, 64) {
                float dot = -half - halves[i];
                unrolled(d, D) dot += turned[d][i] * z[j][d];
                sums[i] += weights[j] * expf(dot / 16);
            }
        }
        memcpy(y + 64 * block, sums, sizeof sums);
    }""",
)


@intent.kernel
def manhattan(x: I.In[F, ("N", "D")], y: I.In[F, ("M", "D")], out: I.Out[F, ("N", "M")]) -> None:
    out[:, :] = abs(x[:, None, :] - y[None, :, :]).sum(2)


_MANHATTAN = """
    #define magnitude(v) ((vec)((ivec)(v) & 0x7fffffff))
    share(block, M / (4 * LANES)) {
        aligned float turned[D][4 * LANES];
        each(j, 4 * LANES) each(d, D) turned[d][j] = z[4 * LANES * block + j][d];
        for (long i = 0; i < N; i += 2) {
            vec sums[2][4] = {0};
            each(d, D) unrolled(r, 2) unrolled(v, 4) sums[r][v] += magnitude(at(turned[d][v * LANES]) - x[i + r][d]);
            unrolled(r, 2) unrolled(v, 4) at(y[i + r][(4 * block + v) * LANES]) = sums[r][v];
        }
    }"""
_MANHATTAN_BACKWARD = """
    static aligned float parts[THREADS][M][D];
    memset(parts[me], 0, sizeof parts[me]);
    share(i, N) {
        vec sums[D / LANES] = {0};
        each(j, M) unrolled(v, D / LANES) {
            ivec sign = (ivec)(at(x[i][v * LANES]) - at(z[j][v * LANES])) & INT32_MIN;
            vec slope = (vec)(sign ^ (ivec)((vec){0} + dy[i][j]));
            sums[v] += slope, at(parts[me][j][v * LANES]) -= slope;
        }
        memcpy(dx[i], sums, sizeof sums);
    }
    share(j, M) lanes(d, D) { dz[j][d] = 0; unrolled(t, THREADS) dz[j][d] += parts[t][j][d]; }"""


@intent.kernel
def contrastive(x: I.In[F, ("N", "D")], y: I.In[F, ("N", "D")], loss: I.Out[F, ("N",)]) -> None:
    loss[:] = _contrastive(I.log, I.exp, x[:, :], y[:, :])


def _contrastive(log: Any, exp: Any, x: Any, y: Any) -> Any:
    return log(exp(x @ y.T / 16).sum(1)) - (x * y).sum(1) / 16


@intent.kernel
def gravity(x: I.In[I.f32, ("N", 3)], mass: I.In[I.f32, ("N",)], pull: I.Out[I.f32, ("N", 3)]) -> None:
    def summarize(others: I.Tensor, masses: I.Tensor) -> I.Tensor:
        gap = others[None, :, :] - x[:, None, :]
        near = I.rsqrt(I.reduce.sum(gap * gap, axis=2) + _SOFTENING)
        return I.reduce.sum(gap * (masses[None, :] * near * near * near)[:, :, None], axis=1)

    pull[...] = I.region_fold((x, mass), 0, summarize, lambda a, b: a + b, 0.0)


def _gravity_in_numba(x: Any, mass: Any, pull: Any) -> None:
    east, north, up = x[:, 0].copy(), x[:, 1].copy(), x[:, 2].copy()
    for i in numba.prange(len(x)):
        a = b = c = np.float32(0)
        for j in range(len(x)):
            p, q, r = east[j] - x[i, 0], north[j] - x[i, 1], up[j] - x[i, 2]
            near = np.float32(1) / np.sqrt(p * p + q * q + r * r + np.float32(_SOFTENING))
            weight = mass[j] * near * near * near
            a, b, c = a + p * weight, b + q * weight, c + r * weight
        pull[i, 0], pull[i, 1], pull[i, 2] = a, b, c


_GRAVITY = in_c(
    "x[N][D] mass[N] -> y[N][D]",
    "share(block, N / 64) {"
    + _TURNED
    + f"const float softening = {_SOFTENING};"
    + """
        aligned float sums[D][64] = {0};
        each(j, N) lanes(i, 64) {
            float square = softening;
            unrolled(d, D) square += (x[j][d] - turned[d][i]) * (x[j][d] - turned[d][i]);
            float near = 1 / sqrtf(square), weight = mass[j] * near * near * near;
            unrolled(d, D) sums[d][i] += (x[j][d] - turned[d][i]) * weight;
        }
        each(i, 64) each(d, D) y[64 * block + i][d] = sums[d][i];
    }""",
)


@intent.kernel
def late_interaction(
    queries: I.In[I.f32, ("Q", "M", "D")], texts: I.In[I.f32, ("T", "N", "D")], scores: I.Out[I.f32, ("Q", "T")]
) -> None:
    """For each query and text, the sum over the query's tokens of their best match."""
    for t in I.parallel(texts.shape[0]):
        matches = I.einsum("qmd,nd->qmn", queries, texts[t])
        scores[:, t] = I.reduce.sum(I.reduce.max(matches, axis=2), axis=1)


def _late_interaction_in_torch(queries: Any, texts: Any) -> Any:
    """A few texts at a time, whose matches stay in the cache."""
    tokens = queries.flatten(0, 1).T.contiguous()
    best = torch.cat([(own @ tokens).amax(1) for own in texts.split(4)])
    return best.reshape(len(texts), len(queries), -1).sum(2).T


def _haversine(xp: Any, north: Any, east: Any) -> Any:
    across = xp.cos(north)[:, None] * xp.cos(north)[None, :] * xp.sin((east[:, None] - east[None, :]) / 2) ** 2
    return (xp.sin((north[:, None] - north[None, :]) / 2) ** 2 + across).sum(1)


@intent.kernel
def haversine(north: Vector, east: Vector, y: I.Out[F, ("N",)]) -> None:
    y[:] = _haversine(I, north[:], east[:])


_HAVERSINE = in_c(
    "north[N] east[N] -> y[N]",
    """
    aligned float cosines[N];
    lanes(j, N) cosines[j] = cosf(north[j]);
    share(i, N) {
        float total = 0;
        each(j, N) {
            float up = sinf((north[i] - north[j]) / 2), along = sinf((east[i] - east[j]) / 2);
            total += up * up + cosines[i] * cosines[j] * along * along;
        }
        y[i] = total;
    }""",
)


def _features(xp: Any, x: Any, w: Any) -> Any:
    return xp.cos(x @ w).mean(0)


@intent.kernel
def features(x: Matrix, w: I.In[F, ("D", "K")], y: I.Out[F, ("K",)]) -> None:
    y[:] = _features(I, x[...], w[...])


def _features_in_bands(x: Any, w: Any) -> Any:
    return sum((band @ w).cos().sum(0) for band in x.split(500)) / len(x)


def _gaussian_product_in_bands(x: Any, y: Any, weights: Any) -> Any:
    halves, scaled = (y * y).sum(1) / -32, y.T / 16
    sums = torch.cat([torch.addmm(halves, band, scaled).exp() @ weights for band in x.split(128)])
    return sums * ((x * x).sum(1) / -32).exp()


def _contrastive_in_bands(x: Any, y: Any) -> Any:
    scaled = y.T / 16
    return torch.cat([(band @ scaled).exp().sum(1) for band in x.split(128)]).log() - (x * y).sum(1) / 16


def _searches(settings: Settings) -> Iterator[Entry]:
    N, M = settings.size(65536), settings.size(8192, 2)
    nodes = """
        axes = Constant<value_ints=[1]>() scores = Gemm<transB=1>(x, centres, squares)
        least = ReduceMin(scores, axes) own = ReduceSumSquare(x, axes) y = Add(least, own)"""
    yield Entry(
        f"nearest of 256 centres, {N} points",
        lambda x, centres: nearest_centre(x, centres)[:, None],
        partial(normal, (N, 32), (256, 32)),
        _in_faiss(1)
        | in_runtimes(Graph("x centres! squares!", nodes, lambda x, own: (x, -2 * own, (own * own).sum(1))))
        | in_torch(partial(_nearest_in_torch, 1))
        | in_jax(lambda x, centres: _squared_distances(x, centres).min(1, keepdims=True)),
        flops=2 * N * 256 * 32,
    )
    for k, name in ((1, "nearest neighbour"), (10, "ten nearest neighbours")):
        yield Entry(
            f"{name} N={M} D=64",
            partial(lambda k, x, y: nn.nearest_neighbors(x, y, k)[0], k),
            partial(normal, (M, 64), (M, 64)),
            _in_faiss(k) | in_torch(partial(_nearest_in_torch, k)),
            flops=2 * M * M * 64,
        )


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    N, M, places = n(4096, 2), max(n(1024, 2), 64), n(2500, 2)
    yield from _searches(settings)
    yield Entry(
        f"Gaussian kernel times vector, {N} points",
        gaussian_product,
        partial(normal, (N, 16), (N, 16), (N,)),
        _GAUSSIAN_PRODUCT | in_torch(_gaussian_product_in_bands),
        gradients=3,
        gradient_peers=in_torch(_gaussian_product_in_bands) | in_inductor(partial(_gaussian_product, torch.exp)),
        flops=2 * N * N * 17,
    )
    yield Entry(
        f"Manhattan distances, {M} points",
        manhattan,
        partial(normal, (M, 64), (M, 64)),
        in_c("x[N][D] z[M][D] -> y[N][M]", _MANHATTAN),
        gradients=2,
        gradient_peers=in_c("x[N][D] z[M][D] dy[N][M] -> y[N][M] dx[N][D] dz[M][D]", _MANHATTAN + _MANHATTAN_BACKWARD),
        flops=2 * M * M * 64,
    )
    yield Entry(
        f"contrastive loss, {N} pairs",
        contrastive,
        partial(normal, (N, 64), (N, 64)),
        gradients=2,
        gradient_peers=in_torch(_contrastive_in_bands) | in_jax(partial(_contrastive, jnp.log, jnp.exp)),
        flops=2 * N * N * 64,
    )
    yield Entry(
        f"gravity between {N} bodies",
        gravity,
        partial(normal, (N, 3), (N,)),
        _GRAVITY | in_numba(_gravity_in_numba),
        flops=19 * N * N,
    )
    yield Entry(
        f"late interaction, 32 queries and {n(256)} texts",
        late_interaction,
        partial(normal, (32, 32, 128), (n(256), 180, 128)),
        in_torch(_late_interaction_in_torch),
        flops=2 * 32 * 32 * 128 * n(256) * 180,
    )
    yield Entry(
        f"haversine sums of {places} places",
        haversine,
        partial(normal, (places,), (places,)),
        _HAVERSINE | in_inductor(partial(_haversine, torch)),
        flops=8 * places**2,
    )
    yield Entry(
        f"random features of {n(20000)} points",
        features,
        partial(normal, (n(20000), 40), (40, 500)),
        in_torch(_features_in_bands) | in_inductor(partial(_features, torch)),
        gradients=2,
        gradient_peers=in_torch(_features_in_bands),
        flops=2 * n(20000) * 40 * 500,
    )
