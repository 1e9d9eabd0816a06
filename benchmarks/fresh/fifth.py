"""The fifth set."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import intent
import intent.language as I
from benchmarks.harness import Settings, integers, normal
from benchmarks.peers import in_jax, in_torch
from benchmarks.peers.jits import in_numba, numba
from benchmarks.peers.plain_c import in_c
from benchmarks.peers.problem import in_numpy_by_rows
from benchmarks.suite.entry import Entry

F = I.f32
Vector, Rows = I.In[F, ("N",)], I.In[F, ("B", "N")]


@intent.kernel
def reacted(first: Rows, second: Rows, u_out: I.Out[F, ("B", "N")], v_out: I.Out[F, ("B", "N")]) -> None:
    """Eight steps of Gray and Scott's reaction, on a torus."""
    (height, width), u, v = first.shape, abs(first[:, :]) / 8, abs(second[:, :]) / 8
    i, j = I.arange(height), I.arange(width)

    def spread(x: Any) -> Any:
        return x[(i + 1) % height] + x[(i - 1) % height] + x[:, (j + 1) % width] + x[:, (j - 1) % width] - 4 * x

    for _ in range(8):
        rate = u * v * v
        u, v = u + 0.16 * spread(u) - rate + 0.04 * (1 - u), v + 0.08 * spread(v) + rate - 0.1 * v
    u_out[:, :], v_out[:, :] = u, v


_REACTED = in_c(
    "first[B][N] second[B][N] -> a[B][N] b[B][N]",
    """
    static aligned float spare[2][B][N];
    float (*u)[N] = a, (*v)[N] = b, (*p)[N] = spare[0], (*q)[N] = spare[1], (*swap)[N];
    share(i, B) lanes(j, N) u[i][j] = fabsf(first[i][j]) / 8, v[i][j] = fabsf(second[i][j]) / 8;
    #define spread(x, l, j, r) (x[up][j] + x[down][j] + x[i][l] + x[i][r] - 4 * x[i][j])
    #define cell(l, j, r) ({ float rate = u[i][j] * v[i][j] * v[i][j]; \\
        p[i][j] = u[i][j] + 0.16f * spread(u, l, j, r) - rate + 0.04f * (1 - u[i][j]); \\
        q[i][j] = v[i][j] + 0.08f * spread(v, l, j, r) + rate - 0.1f * v[i][j]; })
    each(step, 8) {
        share(i, B) {
            long up = (i + B - 1) % B, down = (i + 1) % B;
            cell(N - 1, 0, 1);
            lanes(j, N - 2) cell(j, j + 1, j + 2);
            cell(N - 2, N - 1, 0);
        }
        swap = u, u = p, p = swap, swap = v, v = q, q = swap;
    }""",
)


@intent.kernel
def complex_products(a: I.In[F, ("N", 2)], b: I.In[F, ("N", 2)], y: I.Out[F, ("N", 2)]) -> None:
    y[:, 0] = a[:, 0] * b[:, 0] - a[:, 1] * b[:, 1]
    y[:, 1] = a[:, 0] * b[:, 1] + a[:, 1] * b[:, 0]


def _complex_in_numpy(a: Any, b: Any, y: Any) -> None:
    np.multiply(a.view(np.complex64), b.view(np.complex64), out=y.view(np.complex64))


_COMPLEX_PRODUCTS = in_c(
    "a[N][K] b[N][K] -> y[N][K]",
    "share(i, N) y[i][0] = a[i][0] * b[i][0] - a[i][1] * b[i][1], y[i][1] = a[i][0] * b[i][1] + a[i][1] * b[i][0];",
)


@intent.kernel
def trimmed_means(x: Rows, y: I.Out[F, ("B",)]) -> None:
    y[:] = I.sort(x[:, :])[:, 20:-20].mean(1)


def _trimmed_in_numpy(x: Any, y: Any) -> None:
    y[:] = np.sort(x)[:, 20:-20].mean(1)


@intent.kernel
def volatility_fit(x: Rows, y: I.Out[F, ("B",)]) -> None:
    """The likelihood of each series under GARCH(1, 1)."""
    for b in I.parallel(x.shape[0]):
        variance, total = I.cast(1, F), I.cast(0, F)
        for t in range(x.shape[1]):
            total += I.log(variance) + x[b, t] ** 2 / variance
            variance = 0.05 + 0.1 * x[b, t] ** 2 + 0.85 * variance
        y[b] = total


_VOLATILITY_GRADIENTS = in_c(
    "x[B][N] dy[B] -> y[B] dx[B][N]",
    """
    #define variances(x, v) unrolled(r, 4) v[r][0] = 1; \\
        each(t, N) unrolled(r, 4) v[r][t + 1] = 0.05f + 0.1f * x[r][t] * x[r][t] + 0.85f * v[r][t];
    share(block, B / 4) {
        float v[4][N + 1], slope[4][N], later[4] = {0}, (*own)[N] = x + 4 * block, (*d)[N] = dx + 4 * block;
        variances(own, v);
        each(r, 4) {
            float total = 0;
            each(t, N) total += logf(v[r][t]) + own[r][t] * own[r][t] / v[r][t];
            lanes(t, N) slope[r][t] = (1 - own[r][t] * own[r][t] / v[r][t]) / v[r][t];
            y[4 * block + r] = total;
        }
        for (long t = N - 1; t >= 0; t--) unrolled(r, 4) d[r][t] = later[r], later[r] = 0.85f * later[r] + slope[r][t];
        each(r, 4) lanes(t, N) d[r][t] = dy[4 * block + r] * own[r][t] * (2 / v[r][t] + 0.2f * d[r][t]);
    }""",
)


@intent.kernel
def graph_means(x: I.In[F, ("Z", "D")], starts: I.In[I.i32, ("R",)], y: I.Out[F, ("N", "D")]) -> None:
    for g in I.parallel(y.shape[0]):
        y[g] = I.maximum(x[starts[g] : starts[g + 1]], 0.0).mean(0)


_GRAPH_MEANS_GRADIENTS = in_c(
    "x[Z][D] starts[R] dy[N][D] -> y[N][D] dx[Z][D]",
    """
    share(g, N) {
        aligned float total[D] = {0};
        for (long k = starts[g]; k < starts[g + 1]; k++) lanes(d, D) total[d] += fmaxf(x[k][d], 0);
        lanes(d, D) y[g][d] = total[d] / (starts[g + 1] - starts[g]);
    }
    share(g, N) {
        aligned float slope[D];
        lanes(d, D) slope[d] = dy[g][d] / (starts[g + 1] - starts[g]);
        for (long k = starts[g]; k < starts[g + 1]; k++) lanes(d, D) dx[k][d] = x[k][d] > 0 ? slope[d] : 0;
    }""",
)


def _graphs(count: int) -> list[jax.Array]:
    starts = jnp.asarray(np.concatenate([[0], np.cumsum(integers(40, count, low=1))]), jnp.int32)
    return [*normal((int(starts[-1]), 48)), starts]


@intent.kernel
def factored(a: I.In[F, ("B", 6, 6)], lower: I.Out[F, ("B", 6, 6)]) -> None:
    """Cholesky's factors, with 12 added to each diagonal."""
    for b in I.parallel(a.shape[0]):
        for i in range(6):
            for j in range(i + 1):
                rest = a[b, i, j]
                for k in range(j):
                    rest -= lower[b, i, k] * lower[b, j, k]
                lower[b, i, j] = I.sqrt(rest + 12) if i == j else rest / lower[b, j, j]


def _factored_in_numba(a: Any, lower: Any) -> None:
    for b in numba.prange(len(a)):
        for i in range(6):
            for j in range(6):
                rest = a[b, i, j]
                for k in range(j if j <= i else 0):
                    rest -= lower[b, i, k] * lower[b, j, k]
                lower[b, i, j] = 0 if j > i else np.sqrt(rest + np.float32(12)) if i == j else rest / lower[b, j, j]


_FACTORED = in_c(
    "a[B][N][N] -> y[B][N][N]",
    """
    share(block, B / 16) {
        aligned float own[N][N][16];
        unrolled(i, N) unrolled(j, i + 1) lanes(r, 16) {
            float rest = a[16 * block + r][i][j];
            unrolled(k, j) rest -= own[i][k][r] * own[j][k][r];
            own[i][j][r] = i == j ? sqrtf(rest + 12) : rest / own[j][j][r];
        }
        each(r, 16) unrolled(i, N) unrolled(j, N) y[16 * block + r][i][j] = j > i ? 0 : own[i][j][r];
    }""",
)


@intent.kernel
def chamfer(a: I.In[F, ("B", "N", 3)], b: I.In[F, ("B", "N", 3)], y: I.Out[F, ("B",)]) -> None:
    squares = ((a[:, :, None, :] - b[:, None, :, :]) ** 2).sum(3)
    y[:] = squares.min(1).mean(1) + squares.min(2).mean(1)


_CHAMFER = in_c(
    "a[B][N][D] b[B][N][D] -> y[B]",
    """
    share(n, B) {
        aligned float turned[D][N], nearest[N];
        float total = 0;
        each(j, N) { nearest[j] = 1e30f; unrolled(d, D) turned[d][j] = b[n][j][d]; }
        each(i, N) {
            float best = 1e30f;
            _Pragma("omp simd reduction(min: best)") each(j, N) {
                float square = 0;
                unrolled(d, D) square += (a[n][i][d] - turned[d][j]) * (a[n][i][d] - turned[d][j]);
                best = fminf(best, square), nearest[j] = fminf(nearest[j], square);
            }
            total += best;
        }
        each(j, N) total += nearest[j];
        y[n] = total / N;
    }""",
)


@intent.kernel
def clipped_step(w: Vector, slope: Vector, mean: Vector, new_w: I.Out[F, ("N",)], new_mean: I.Out[F, ("N",)]) -> None:
    """A step of the Lion optimiser, after the gradient is clipped to a norm of 1."""
    clipped = slope * I.minimum(I.rsqrt((slope * slope).sum()), 1.0)
    new_w[:] = 0.999 * w - 0.01 * I.sign(0.9 * mean + 0.1 * clipped)
    new_mean[:] = 0.99 * mean + 0.01 * clipped


def _clipped_step_in_jax(w: Any, slope: Any, mean: Any) -> Any:
    clipped = slope * jnp.minimum(jax.lax.rsqrt(slope @ slope), 1)
    return 0.999 * w - 0.01 * jnp.sign(0.9 * mean + 0.1 * clipped), 0.99 * mean + 0.01 * clipped


_CLIPPED_STEP = in_c(
    "w[N] slope[N] mean[N] -> new_w[N] new_mean[N]",
    """
    static float parts[THREADS];
    float squares = 0, total = 0;
    share(i, N) squares += slope[i] * slope[i];
    parts[me] = squares;
    barrier
    each(t, THREADS) total += parts[t];
    float scale = fminf(1 / sqrtf(total), 1);
    share(i, N) {
        float mixed = 0.9f * mean[i] + 0.1f * scale * slope[i];
        new_w[i] = 0.999f * w[i] - (mixed > 0 ? 0.01f : mixed < 0 ? -0.01f : 0);
        new_mean[i] = 0.99f * mean[i] + 0.01f * scale * slope[i];
    }""",
)


@intent.kernel
def decimated(x: Rows, taps: I.In[F, ("K",)], y: I.Out[F, ("B", "M")]) -> None:
    """A filter, of which every second output is kept."""
    y[:, :] = (x[:, 2 * I.arange(y.shape[1])[:, None] + I.arange(taps.shape[0])] * taps[:]).sum(2)


_DECIMATED = in_c(
    "x[B][N] taps[K] -> y[B][M]",
    """
    share(b, B) {
        aligned float phases[2][N / 2];
        lanes(t, N / 2) phases[0][t] = x[b][2 * t], phases[1][t] = x[b][2 * t + 1];
        lanes(t, M) { float sum = 0; unrolled(k, K) sum += phases[k % 2][t + k / 2] * taps[k]; y[b][t] = sum; }
    }""",
)


@intent.kernel
def routed(logits: Rows, gates: I.Out[F, ("B", 2)], experts: I.Out[I.i32, ("B", 2)]) -> None:
    best, experts[:, :] = I.top_k(logits[:, :], 2)
    gates[:, :] = I.softmax(best, 1)


def _routed_in_torch(logits: Any) -> Any:
    best, experts = logits.topk(2)
    return best.softmax(1), experts


_ROUTED = in_c(
    "x[B][N] -> gates[B][K] experts[B][K]",
    """
    share(b, B) {
        float first = -1e30f, second = -1e30f;
        int i = N, j = N;
        each(k, N) first = fmaxf(first, x[b][k]);
        for (int k = 0; k < N; k++) i = least(i, x[b][k] == first ? k : N);
        for (int k = 0; k < N; k++) second = fmaxf(second, k == i ? -1e30f : x[b][k]);
        for (int k = 0; k < N; k++) j = least(j, (x[b][k] == second) & (k != i) ? k : N);
        gates[b][0] = 1 / (1 + expf(second - first)), gates[b][1] = 1 - gates[b][0];
        experts[b][0] = i, experts[b][1] = j;
    }""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(f"a reaction on {n(512)} x 512", reacted, partial(normal, *[(n(512), 512)] * 2), _REACTED)
    yield Entry(
        f"{n(1000000)} complex products",
        complex_products,
        partial(normal, *[(n(1000000), 2)] * 2),
        _COMPLEX_PRODUCTS | in_numpy_by_rows(_complex_in_numpy),
    )
    yield Entry(
        f"trimmed means of {n(8192)} rows of 200",
        trimmed_means,
        partial(normal, (n(8192), 200)),
        in_numpy_by_rows(_trimmed_in_numpy),
    )
    yield Entry(
        f"volatility of {n(2048)} series of 500",
        volatility_fit,
        partial(normal, (n(2048), 500)),
        gradients=1,
        gradient_peers=_VOLATILITY_GRADIENTS,
    )
    yield Entry(
        f"means of {n(4096)} graphs",
        graph_means.options(dims={"N": n(4096)}),
        partial(_graphs, n(4096)),
        gradients=1,
        gradient_peers=_GRAPH_MEANS_GRADIENTS,
    )
    yield Entry(
        f"Cholesky factors of {n(51200)} matrices of 6 x 6",
        factored,
        partial(normal, (n(51200), 6, 6)),
        _FACTORED | in_numba(_factored_in_numba),
    )
    yield Entry(f"Chamfer distances of {n(32)} clouds", chamfer, partial(normal, *[(n(32), 1024, 3)] * 2), _CHAMFER)
    yield Entry(
        f"a clipped step on {n(2000000)} weights",
        clipped_step,
        partial(normal, *[(n(2000000),)] * 3),
        _CLIPPED_STEP | in_jax(_clipped_step_in_jax),
        tolerance=0.01,  # next to 0, rounding decides the sign
    )
    yield Entry(
        f"decimating {n(128)} signals with 31 taps",
        decimated.options(dims={"M": 7985}),
        partial(normal, (n(128), 16000), (31,)),
        _DECIMATED | in_torch(lambda x, taps: torch.conv1d(x[:, None], taps[None, None], stride=2)[:, 0]),
    )
    yield Entry(
        f"routing {n(32768)} tokens to 2 of 64 experts",
        routed,
        partial(normal, (n(32768), 64)),
        _ROUTED | in_torch(_routed_in_torch),
    )
