"""The second set."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I
from benchmarks.harness import Settings, integers, normal
from benchmarks.peers.plain_c import in_c
from benchmarks.suite.entry import Entry

F = I.f32
Rows = I.In[F, ("B", "N")]
_WINDOW = 50


@intent.kernel
def tridiagonal(side: Rows, right: Rows, x: I.Out[F, ("B", "N")]) -> None:
    """Thomas's algorithm, for a diagonal of 8."""
    length = side.shape[1]
    for b in I.parallel(side.shape[0]):
        ratio = I.buffer((length,), F)
        ratio[0], x[b, 0] = side[b, 0] / 8, right[b, 0] / 8
        for i in range(1, length):
            pivot = 8 - side[b, i] * ratio[i - 1]
            ratio[i] = side[b, i] / pivot
            x[b, i] = (right[b, i] - side[b, i] * x[b, i - 1]) / pivot
        for i in range(length - 2, -1, -1):
            x[b, i] -= ratio[i] * x[b, i + 1]


_TRIDIAGONAL = in_c(
    "side[B][N] right[B][N] -> x[B][N]",
    """
    share(block, B / 4) {
        float ratio[4][N], (*s)[N] = side + 4 * block, (*d)[N] = right + 4 * block, (*y)[N] = x + 4 * block;
        unrolled(r, 4) ratio[r][0] = s[r][0] / 8, y[r][0] = d[r][0] / 8;
        for (long i = 1; i < N; i++) unrolled(r, 4) {
            float scale = 1 / (8 - s[r][i] * ratio[r][i - 1]);
            ratio[r][i] = s[r][i] * scale, y[r][i] = (d[r][i] - s[r][i] * y[r][i - 1]) * scale;
        }
        for (long i = N - 2; i >= 0; i--) unrolled(r, 4) y[r][i] -= ratio[r][i] * y[r][i + 1];
    }""",
)


@intent.kernel
def warping(a: Rows, b: Rows, distance: I.Out[F, ("B",)]) -> None:
    length = a.shape[1]
    for pair in I.parallel(a.shape[0]):
        above = I.buffer((length,), F, I.full((length,), 1e30, F))
        for i in range(length):
            left, corner = I.cast(1e30, F), I.select(i == 0, 0.0, 1e30)
            for j in range(length):
                left = abs(a[pair, i] - b[pair, j]) + min(left, corner, above[j])
                corner, above[j] = above[j], left
        distance[pair] = above[length - 1]


_WARPING = in_c(
    "a[B][N] b[B][N] -> y[B]",
    """
    share(block, B / 32) {
        aligned float above[N][32], turned[N][32];
        each(j, N) each(r, 32) above[j][r] = 1e30f, turned[j][r] = b[32 * block + r][j];
        each(i, N) {
            aligned float left[32], corner[32], own[32];
            each(r, 32) left[r] = 1e30f, corner[r] = i ? 1e30f : 0, own[r] = a[32 * block + r][i];
            each(j, N) lanes(r, 32) {
                left[r] = fabsf(own[r] - turned[j][r]) + fminf(left[r], fminf(corner[r], above[j][r]));
                corner[r] = above[j][r], above[j][r] = left[r];
            }
        }
        memcpy(y + 32 * block, above[N - 1], sizeof above[0]);
    }""",
)


@intent.kernel
def first_crossing(x: Rows, steps: I.Out[I.i32, ("B",)]) -> None:
    for b in I.parallel(x.shape[0]):
        level, found = I.cast(0, F), x.shape[1]
        for t in range(x.shape[1]):
            level += x[b, t]
            if abs(level) > 8:
                found = t
                break
        steps[b] = found


_FIRST_CROSSING = in_c(
    "x[B][N] -> steps[B]",
    """
    share(b, B) {
        float level = 0;
        int t = 0;
        while (t < N && fabsf(level += x[b][t]) <= 8) t++;
        steps[b] = t;
    }""",
)


@intent.kernel
def sampled(image: I.In[F, ("H", "W")], places: I.In[F, ("N", 2)], y: I.Out[F, ("N",)]) -> None:
    u, v = places[:, 0], places[:, 1]
    i, j = I.cast(u, I.i32), I.cast(v, I.i32)
    down, across = u - i, v - j
    upper = image[i, j] * (1 - across) + image[i, j + 1] * across
    lower = image[i + 1, j] * (1 - across) + image[i + 1, j + 1] * across
    y[:] = upper * (1 - down) + lower * down


_SAMPLED = in_c(
    "image[H][W] places[N][K] -> y[N]",
    """
    share(n, N) {
        int i = places[n][0], j = places[n][1];
        float down = places[n][0] - i, across = places[n][1] - j;
        float upper = image[i][j] * (1 - across) + image[i][j + 1] * across;
        y[n] = upper * (1 - down) + (image[i + 1][j] * (1 - across) + image[i + 1][j + 1] * across) * down;
    }""",
)


def _places(count: int) -> list[jax.Array]:
    return [*normal((400, 400)), jnp.asarray(np.random.default_rng(0).uniform(0, 398, (count, 2)), jnp.float32)]


@intent.kernel
def edges(image: I.In[F, ("H", "W")], y: I.Out[F, ("H", "W")]) -> None:
    """Sobel's filter, pixel by pixel, with the border repeated."""
    height, width = image.shape
    for i in I.parallel(height):
        for j in I.parallel(width):
            rows, columns = (max(i - 1, 0), i, min(i + 1, height - 1)), (max(j - 1, 0), j, min(j + 1, width - 1))
            across = sum(k * (image[r, columns[2]] - image[r, columns[0]]) for k, r in zip((1, 2, 1), rows))
            down = sum(k * (image[rows[2], c] - image[rows[0], c]) for k, c in zip((1, 2, 1), columns))
            y[i, j] = I.sqrt(across * across + down * down)


_EDGES = in_c(
    "image[H][W] -> y[H][W]",
    """
    #define pixel(l, j, r) ({ \\
        float across = up[r] - up[l] + 2 * (row[r] - row[l]) + below[r] - below[l]; \\
        float down = below[l] - up[l] + 2 * (below[j] - up[j]) + below[r] - up[r]; \\
        y[i][j] = sqrtf(across * across + down * down); })
    share(i, H) {
        float *up = image[i ? i - 1 : 0], *row = image[i], *below = image[least(i + 1, H - 1)];
        pixel(0, 0, 1);
        lanes(j, W - 2) pixel(j, j + 1, j + 2);
        pixel(W - 2, W - 1, W - 1);
    }""",
)


@intent.kernel
def rolling_top(x: Rows, y: I.Out[F, ("B", "M")]) -> None:
    y[:, :] = x[:, I.arange(y.shape[1])[:, None] + I.arange(_WINDOW)].max(2)


_ROLLING_TOP = in_c(
    "x[B][N] -> y[B][M]",
    """
    share(b, B) lanes(t, M) {
        float top = x[b][t];
        unrolled(k, N - M + 1) top = fmaxf(top, x[b][t + k]);
        y[b][t] = top;
    }""",
)


@intent.kernel
def cluster_sums(x: I.In[F, ("N", "D")], centres: I.In[F, ("K", "D")], sums: I.Out[F, ("K", "D")]) -> None:
    nearest = ((x[:, None, :] - centres[None, :, :]) ** 2).sum(2).argmin(1)
    I.scatter_reduce(sums, (nearest, slice(None)), x[:, :], "add")


_CLUSTER_SUMS = in_c(
    "x[N][D] centres[K][D] -> sums[K][D]",
    """
    static float parts[THREADS][K][D];
    memset(parts[me], 0, sizeof parts[me]);
    share(block, N / 64) {
        aligned float turned[D][64], best[64];
        aligned int nearest[64];
        lanes(i, 64) { best[i] = 1e30f; unrolled(d, D) turned[d][i] = x[64 * block + i][d]; }
        each(k, K) lanes(i, 64) {
            float square = 0;
            unrolled(d, D) square += (turned[d][i] - centres[k][d]) * (turned[d][i] - centres[k][d]);
            nearest[i] = square < best[i] ? k : nearest[i], best[i] = fminf(best[i], square);
        }
        each(i, 64) each(d, D) parts[me][nearest[i]][d] += x[64 * block + i][d];
    }
    share(k, K) each(d, D) { sums[k][d] = 0; unrolled(t, THREADS) sums[k][d] += parts[t][k][d]; }""",
)


@intent.kernel
def instance_norm(x: I.In[F, ("B", "C", "H", "W")], gain: I.In[F, ("C",)], y: I.Out[F, ("B", "C", "H", "W")]) -> None:
    centred = x - x.mean((2, 3), keepdims=True)
    y[...] = centred * I.rsqrt((centred**2).mean((2, 3), keepdims=True) + 1e-5) * gain[:, None, None]


_INSTANCE_NORM = in_c(
    "x[B][C][H][W] gain[C] -> y[B][C][H][W]",
    """
    share(plane, B * C) {
        float *own = (float *)x + plane * H * W, *out = (float *)y + plane * H * W, mean = 0, squares = 0;
        each(k, H * W) mean += own[k] / (H * W);
        each(k, H * W) squares += (own[k] - mean) * (own[k] - mean);
        float scale = gain[plane % C] / sqrtf(squares / (H * W) + 1e-5f);
        lanes(k, H * W) out[k] = (own[k] - mean) * scale;
    }""",
)


@intent.kernel
def message_sums(
    x: I.In[F, ("N", "D")], senders: I.In[I.i32, ("E",)], receivers: I.In[I.i32, ("E",)], y: I.Out[F, ("N", "D")]
) -> None:
    I.scatter_reduce(y, (receivers[:], slice(None)), I.tanh(x[senders[:]] - x[receivers[:]]), "add")


_MESSAGE_SUMS = in_c(
    "x[N][D] senders[E] receivers[E] -> y[N][D]",
    """
    static aligned float parts[THREADS][N][D];
    memset(parts[me], 0, sizeof parts[me]);
    share(e, E) lanes(d, D) parts[me][receivers[e]][d] += tanhf(x[senders[e]][d] - x[receivers[e]][d]);
    share(i, N) lanes(d, D) { y[i][d] = 0; unrolled(t, THREADS) y[i][d] += parts[t][i][d]; }""",
)


@intent.kernel
def moved_points(frames: I.In[F, ("N", 3, 3)], x: I.In[F, ("N", 3)], y: I.Out[F, ("N", 3)]) -> None:
    turned = (frames * x[:, None, :]).sum(2)
    y[:, :] = turned * I.rsqrt((turned * turned).sum(1, keepdims=True))


_MOVED_POINTS = in_c(
    "frames[N][D][D] x[N][D] -> y[N][D]",
    """
    share(n, N) {
        float turned[D] = {0}, square = 0;
        unrolled(i, D) { unrolled(j, D) turned[i] += frames[n][i][j] * x[n][j]; square += turned[i] * turned[i]; }
        unrolled(i, D) y[n][i] = turned[i] / sqrtf(square);
    }""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(
        f"{n(4096)} tridiagonal systems of 500", tridiagonal, partial(normal, *[(n(4096), 500)] * 2), _TRIDIAGONAL
    )
    yield Entry(f"time warping, {n(2048)} pairs of 100", warping, partial(normal, *[(n(2048), 100)] * 2), _WARPING)
    yield Entry(
        f"first crossings of {n(8192)} walks",
        first_crossing,
        lambda: [integers(2, n(8192), 1000, dtype=np.float32, low=-1)],
        _FIRST_CROSSING,
    )
    yield Entry(f"bilinear samples at {n(500000)} places", sampled, partial(_places, n(500000)), _SAMPLED)
    yield Entry(f"Sobel's filter, {n(1080)} x 1920", edges, partial(normal, (n(1080), 1920)), _EDGES)
    yield Entry(
        f"rolling maximum of {n(256)} series",
        rolling_top.options(dims={"M": 4001 - _WINDOW}),
        partial(normal, (n(256), 4000)),
        _ROLLING_TOP,
    )
    yield Entry(
        f"a step of k-means, {n(204800)} points",
        cluster_sums,
        partial(normal, (n(204800), 8), (20, 8)),
        _CLUSTER_SUMS,
    )
    yield Entry(
        f"instance norm, {n(32)} images of 28 x 28",
        instance_norm,
        partial(normal, (n(32), 128, 28, 28), (128,)),
        _INSTANCE_NORM,
    )
    yield Entry(
        f"messages along {n(200000)} edges",
        message_sums,
        lambda: [*normal((n(10000), 32)), *integers(n(10000), 2, n(200000))],
        _MESSAGE_SUMS,
    )
    yield Entry(
        f"{n(400000)} points turned and scaled",
        moved_points,
        partial(normal, (n(400000), 3, 3), (n(400000), 3)),
        _MOVED_POINTS,
    )
