"""The sixth set."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import intent
import intent.language as I
from benchmarks.harness import Settings, integers, normal
from benchmarks.peers import in_jax, in_torch
from benchmarks.peers.jits import in_numba, numba
from benchmarks.peers.plain_c import in_c
from benchmarks.suite.entry import Entry

F = I.f32
Vector, Rows = I.In[F, ("N",)], I.In[F, ("B", "N")]


def _corners(image: Any) -> Any:
    across, down = image[1:-1, 2:] - image[1:-1, :-2], image[2:, 1:-1] - image[:-2, 1:-1]
    height, width = (n - 2 for n in across.shape)
    xx, xy, yy = (
        sum(x[i : i + height, j : j + width] for i in range(3) for j in range(3))
        for x in (across * across, across * down, down * down)
    )
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


@intent.kernel
def corners(image: Rows, y: I.Out[F, ("P", "Q")]) -> None:
    """Harris's measure."""
    y[:, :] = _corners(image[:, :])


_CORNERS = in_c(
    "x[H][W] -> y[P][Q]",
    """
    share(i, P) {
        aligned float xx[W], xy[W], yy[W];
        lanes(j, W - 2) {
            float p = 0, q = 0, r = 0;
            unrolled(k, 3) {
                float across = x[i + k + 1][j + 2] - x[i + k + 1][j], down = x[i + k + 2][j + 1] - x[i + k][j + 1];
                p += across * across, q += across * down, r += down * down;
            }
            xx[j] = p, xy[j] = q, yy[j] = r;
        }
        #define three(v) (v[j] + v[j + 1] + v[j + 2])
        lanes(j, Q) {
            float p = three(xx), q = three(xy), r = three(yy);
            y[i][j] = p * r - q * q - 0.04f * (p + r) * (p + r);
        }
    }""",
)


@intent.kernel
def recoloured(rgb: I.In[I.u8, ("H", "W", 3)], yuv: I.Out[I.u8, ("H", "W", 3)]) -> None:
    for i in I.parallel(rgb.shape[0]):
        for j in I.parallel(rgb.shape[1]):
            r, g, b = (I.cast(rgb[i, j, c], I.i32) for c in range(3))
            yuv[i, j, 0] = I.cast((66 * r + 129 * g + 25 * b + 128 >> 8) + 16, I.u8)
            yuv[i, j, 1] = I.cast((-38 * r - 74 * g + 112 * b + 128 >> 8) + 128, I.u8)
            yuv[i, j, 2] = I.cast((112 * r - 94 * g - 18 * b + 128 >> 8) + 128, I.u8)


_RECOLOURED = in_c(
    "x[H][W][C] -> y[H][W][C]",
    """
    share(i, H) lanes(j, W) {
        int r = x[i][j][0], g = x[i][j][1], b = x[i][j][2];
        y[i][j][0] = (66 * r + 129 * g + 25 * b + 128 >> 8) + 16;
        y[i][j][1] = (-38 * r - 74 * g + 112 * b + 128 >> 8) + 128;
        y[i][j][2] = (112 * r - 94 * g - 18 * b + 128 >> 8) + 128;
    }""",
)


@intent.kernel
def transformed(x: I.In[F, ("B", 256)], y: I.Out[F, ("B", 256)]) -> None:
    """Walsh and Hadamard's transform."""
    v = x[:, :]
    for level in range(8):
        halves = v.reshape(x.shape[0], -1, 2, 1 << level)
        low, high = halves[:, :, 0], halves[:, :, 1]
        v = I.stack([low + high, low - high], 2).reshape(x.shape)
    y[:, :] = v


_TRANSFORMED = in_c(
    "x[B][N] -> y[B][N]",
    """
    ivec lane;
    unrolled(k, LANES) lane[k] = k;
    share(b, B) {
        vec v[N / LANES];
        unrolled(k, N / LANES) {
            v[k] = at(x[b][k * LANES]);
            unrolled(level, __builtin_ctz(LANES)) {
                vec sign = __builtin_convertvector(1 - 2 * (lane >> (int)level & 1), vec);
                v[k] = __builtin_shuffle(v[k], lane ^ 1 << level) + sign * v[k];
            }
        }
        unrolled(level, __builtin_ctz(N / LANES)) unrolled(k, N / LANES) if (!(k >> level & 1)) {
            vec low = v[k], high = v[k + (1 << level)];
            v[k] = low + high, v[k + (1 << level)] = low - high;
        }
        unrolled(k, N / LANES) at(y[b][k * LANES]) = v[k];
    }""",
)


@intent.kernel
def lorenz(x: I.In[F, ("N", 3)], y: I.Out[F, ("N", 3)]) -> None:
    """Twenty steps of the classical Runge-Kutta method."""

    def slope(p: Any) -> Any:
        a, b, c = p[:, 0], p[:, 1], p[:, 2]
        return I.stack([10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c], 1)

    p = x[:, :]
    for _ in range(20):
        k1 = slope(p)
        k2 = slope(p + 0.005 * k1)
        k3 = slope(p + 0.005 * k2)
        p = p + (k1 + 2 * k2 + 2 * k3 + slope(p + 0.01 * k3)) * (0.01 / 6)
    y[:, :] = p


_LORENZ = in_c(
    "x[N][D] -> y[N][D]",
    """
    #define slope(k, by, from) float k[D]; { \\
        float a = p[0][i] + by * from[0], b = p[1][i] + by * from[1], c = p[2][i] + by * from[2]; \\
        k[0] = 10 * (b - a), k[1] = a * (28 - c) - b, k[2] = a * b - 8 / 3.f * c; }
    share(block, N / 64) {
        aligned float p[D][64];
        const float none[D] = {0};
        lanes(i, 64) unrolled(d, D) p[d][i] = x[64 * block + i][d];
        each(step, 20) each(i, 64) {
            slope(k1, 0, none) slope(k2, 0.005f, k1) slope(k3, 0.005f, k2) slope(k4, 0.01f, k3)
            unrolled(d, D) p[d][i] += (k1[d] + 2 * k2[d] + 2 * k3[d] + k4[d]) * (0.01f / 6);
        }
        lanes(i, 64) unrolled(d, D) y[64 * block + i][d] = p[d][i];
    }""",
)


@intent.kernel
def forest(
    x: Rows,
    features: I.In[I.i32, ("T", 63)],
    limits: I.In[F, ("T", 63)],
    leaves: I.In[F, ("T", 64)],
    y: I.Out[F, ("B",)],
) -> None:
    for b in I.parallel(x.shape[0]):
        total = I.cast(0, F)
        for t in range(features.shape[0]):
            node = 0
            for _ in range(6):
                node = 2 * node + 1 + I.cast(x[b, features[t, node]] > limits[t, node], I.i32)
            total += leaves[t, node - 63]
        y[b] = total


_FOREST = in_c(
    "x[B][N] features[T][K] limits[T][K] leaves[T][L] -> y[B]",
    """
    share(block, B / 8) {
        float total[8] = {0};
        each(t, T) {
            long node[8] = {0};
            unrolled(level, 6) unrolled(r, 8)
                node[r] = 2 * node[r] + 1 + (x[8 * block + r][features[t][node[r]]] > limits[t][node[r]]);
            unrolled(r, 8) total[r] += leaves[t][node[r] - 63];
        }
        memcpy(y + 8 * block, total, sizeof total);
    }""",
)


@intent.kernel
def compacted(x: Rows, y: I.Out[F, ("B", "N")]) -> None:
    """The positive values of each row move to its front."""
    for b in I.parallel(x.shape[0]):
        count = 0
        for k in range(x.shape[1]):
            if x[b, k] > 0:
                y[b, count] = x[b, k]
                count += 1


def _compacted_in_numba(x: Any, y: Any) -> None:
    for b in numba.prange(len(x)):
        count = np.uint64(0)
        for value in x[b]:
            y[b, count] = value
            count += np.uint64(value > 0)
        y[b, count:] = 0


@intent.kernel
def pooled(x: I.In[F, ("B", "H", "W")], y: I.Out[F, ("B", "P", "Q")]) -> None:
    """The greatest of each window of 3 x 3, at every second place."""
    i, j, k = 2 * I.arange(y.shape[1]), 2 * I.arange(y.shape[2]), I.arange(3)
    y[...] = x[:, (i[:, None] + k)[:, None, :, None], (j[:, None] + k)[None, :, None, :]].max((3, 4))


_POOLED = in_c(
    "x[B][H][W] -> y[B][P][Q]",
    """
    share(b, B) each(i, P) {
        aligned float top[W];
        lanes(j, W) top[j] = fmaxf(fmaxf(x[b][2 * i][j], x[b][2 * i + 1][j]), x[b][2 * i + 2][j]);
        lanes(j, Q) y[b][i][j] = fmaxf(fmaxf(top[2 * j], top[2 * j + 1]), top[2 * j + 2]);
    }""",
)


def _mixture(xp: Any, logsumexp: Any, means: Any, scales: Any, x: Any) -> Any:
    gaps = (x[:, None, :] - means[None]) * xp.exp(scales)[None]
    return logsumexp(scales.sum(1) - 0.5 * (gaps * gaps).sum(2), 1)


@intent.kernel
def mixture(
    means: I.In[F, ("K", "D")], scales: I.In[F, ("K", "D")], x: I.In[F, ("N", "D")], y: I.Out[F, ("N",)]
) -> None:
    """Log-likelihoods under Gaussians with diagonal covariances."""
    y[:] = _mixture(I, I.logsumexp, means[:, :], scales[:, :], x[:, :])


def _mixture_by_products(xp: Any, logsumexp: Any, means: Any, scales: Any, x: Any) -> Any:
    weights = xp.exp(2 * scales)
    squares = (x * x) @ weights.T - 2 * x @ (means * weights).T + (means * means * weights).sum(1)
    return logsumexp(scales.sum(1) - 0.5 * squares, 1)


@intent.kernel
def forward_scores(emitted: I.In[F, ("B", "T", "S")], moves: I.In[F, ("S", "S")], y: I.Out[F, ("B",)]) -> None:
    """The forward algorithm of a hidden Markov model, in logarithms."""
    alpha = emitted[:, 0]
    for t in range(1, emitted.shape[1]):
        alpha = I.logsumexp(alpha[:, :, None] + moves[None], 1) + emitted[:, t]
    y[:] = I.logsumexp(alpha, 1)


_FORWARD_SCORES = in_c(
    "emitted[B][T][S] moves[S][S] -> y[B]",
    """
    share(b, B) {
        aligned float alpha[S], top[S], total[S];
        memcpy(alpha, emitted[b][0], sizeof alpha);
        for (long t = 1; t < T; t++) {
            lanes(j, S) top[j] = -1e30f, total[j] = 0;
            each(i, S) lanes(j, S) top[j] = fmaxf(top[j], alpha[i] + moves[i][j]);
            each(i, S) lanes(j, S) total[j] += expf(alpha[i] + moves[i][j] - top[j]);
            lanes(j, S) alpha[j] = top[j] + logf(total[j]) + emitted[b][t][j];
        }
        float most = alpha[0], sum = 0;
        each(j, S) most = fmaxf(most, alpha[j]);
        each(j, S) sum += expf(alpha[j] - most);
        y[b] = most + logf(sum);
    }""",
)


@intent.kernel
def group_moments(x: Vector, groups: I.In[I.i32, ("N",)], y: I.Out[F, ("N",)]) -> None:
    """Each value as a standard score within its group."""
    counts, sums, squares = (I.buffer((1000,), F) for _ in range(3))
    for table, terms in ((counts, 1.0), (sums, x[:]), (squares, x * x)):
        I.scatter_reduce(table, groups[:], terms, "add")
    mean = sums[:] / counts[:]
    y[:] = (x - mean[groups[:]]) * I.rsqrt(squares[:] / counts[:] - mean * mean)[groups[:]]


_GROUP_MOMENTS = in_c(
    "x[N] groups[N] -> y[N]",
    """
    static float parts[THREADS][1000][4], mean[1000], scale[1000];
    memset(parts[me], 0, sizeof parts[me]);
    share(i, N) { float *own = parts[me][groups[i]]; own[0]++, own[1] += x[i], own[2] += x[i] * x[i]; }
    share(g, 1000) {
        float sums[3] = {0};
        each(t, THREADS) each(k, 3) sums[k] += parts[t][g][k];
        mean[g] = sums[1] / sums[0], scale[g] = 1 / sqrtf(sums[2] / sums[0] - mean[g] * mean[g]);
    }
    share(i, N) y[i] = (x[i] - mean[groups[i]]) * scale[groups[i]];""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(
        f"corners of {n(1024)} x 1536",
        corners.options(dims={"P": n(1024), "Q": 1536}),
        partial(normal, (n(1024) + 4, 1540)),
        _CORNERS | in_jax(_corners),
    )
    yield Entry(
        f"RGB to YUV, {n(1080)} x 1920",
        recoloured,
        lambda: [integers(256, n(1080), 1920, 3, dtype=np.uint8)],
        _RECOLOURED,
        tolerance=0,
    )
    yield Entry(f"Hadamard transforms of {n(8192)} rows", transformed, partial(normal, (n(8192), 256)), _TRANSFORMED)
    yield Entry(f"Lorenz's equations for {n(102400)} points", lorenz, partial(normal, (n(102400), 3)), _LORENZ)
    yield Entry(
        f"a forest of 50 trees on {n(16384)} rows",
        forest,
        lambda: [*normal((n(16384), 20)), integers(20, 50, 63), *normal((50, 63), (50, 64), seed=1)],
        _FOREST,
    )
    yield Entry(
        f"compacting {n(2048)} rows of 1000", compacted, partial(normal, (n(2048), 1000)), in_numba(_compacted_in_numba)
    )
    yield Entry(
        f"3 x 3 max pool of {n(256)} planes",
        pooled.options(dims={"P": 56, "Q": 56}),
        partial(normal, (n(256), 113, 113)),
        _POOLED | in_torch(lambda x: functional.max_pool2d(x, 3, 2)),
    )
    yield Entry(
        f"a mixture of 32 Gaussians at {n(32768)} points",
        mixture,
        lambda: [*(x / 4 for x in normal((32, 16), (32, 16))), *normal((n(32768), 16), seed=1)],
        gradients=2,
        gradient_peers=in_jax(partial(_mixture_by_products, jnp, jax.nn.logsumexp))
        | in_torch(partial(_mixture_by_products, torch, torch.logsumexp)),
    )
    yield Entry(
        f"forward scores of {n(128)} chains",
        forward_scores,
        partial(normal, (n(128), 100, 32), (32, 32)),
        _FORWARD_SCORES,
    )
    yield Entry(
        f"standard scores of {n(2000000)} values in groups",
        group_moments,
        lambda: [*normal((n(2000000),)), integers(1000, n(2000000))],
        _GROUP_MOMENTS,
    )
