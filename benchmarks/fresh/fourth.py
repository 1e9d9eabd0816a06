"""The fourth set."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I
from benchmarks.harness import Settings, integers, normal
from benchmarks.peers.jits import in_numba, numba
from benchmarks.peers.plain_c import in_c
from benchmarks.suite.entry import Entry

F = I.f32
Vector, Rows, Points = I.In[F, ("N",)], I.In[F, ("B", "N")], I.In[F, ("N", 3)]


@intent.kernel
def orbits(x: Points, v: Points, y: I.Out[F, ("N", 3)]) -> None:
    """Leapfrog steps around a softened mass."""
    place, speed = x[:, :], v[:, :]
    for _ in range(50):
        near = I.rsqrt((place * place).sum(1, keepdims=True) + 1)
        speed -= 0.01 * place * near**3
        place += 0.01 * speed
    y[:, :] = place


_ORBITS = in_c(
    "x[N][D] v[N][D] -> y[N][D]",
    """
    share(block, N / 64) {
        aligned float place[D][64], speed[D][64];
        lanes(i, 64) unrolled(d, D) place[d][i] = x[64 * block + i][d], speed[d][i] = v[64 * block + i][d];
        each(step, 50) lanes(i, 64) {
            float square = 1;
            unrolled(d, D) square += place[d][i] * place[d][i];
            float near = 1 / sqrtf(square), pull = 0.01f * near * near * near;
            unrolled(d, D) place[d][i] += 0.01f * (speed[d][i] -= place[d][i] * pull);
        }
        lanes(i, 64) unrolled(d, D) y[64 * block + i][d] = place[d][i];
    }""",
)


@intent.kernel
def edit_distances(a: I.In[I.i32, ("B", "N")], b: I.In[I.i32, ("B", "N")], y: I.Out[I.i32, ("B",)]) -> None:
    length = a.shape[1]
    for pair in I.parallel(a.shape[0]):
        row = I.buffer((length + 1,), I.i32, I.cast(I.arange(length + 1), I.i32))
        for i in range(length):
            corner, row[0] = row[0], i + 1
            for j in range(length):
                best = min(row[j] + 1, row[j + 1] + 1, corner + I.cast(a[pair, i] != b[pair, j], I.i32))
                corner, row[j + 1] = row[j + 1], best
        y[pair] = row[length]


def _edit_distances_in_numba(a: Any, b: Any, y: Any) -> None:
    length = a.shape[1]
    for pair in numba.prange(len(a)):
        row = np.arange(length + 1, dtype=np.int32)
        for i in range(length):
            corner, row[0] = row[0], i + 1
            for j in range(length):
                corner, row[j + 1] = row[j + 1], min(row[j] + 1, row[j + 1] + 1, corner + (a[pair, i] != b[pair, j]))
        y[pair] = row[length]


_EDIT_DISTANCES = in_c(
    "a[B][N] b[B][N] -> y[B]",
    """
    share(block, B / 32) {
        aligned int row[N + 1][32], turned[N][32], corner[32], own[32];
        each(j, N + 1) lanes(r, 32) row[j][r] = j;
        each(j, N) each(r, 32) turned[j][r] = b[32 * block + r][j];
        each(i, N) {
            each(r, 32) corner[r] = row[0][r], row[0][r] = i + 1, own[r] = a[32 * block + r][i];
            each(j, N) lanes(r, 32) {
                int moved = least(row[j][r], row[j + 1][r]) + 1, changed = corner[r] + (own[r] != turned[j][r]);
                corner[r] = row[j + 1][r], row[j + 1][r] = least(moved, changed);
            }
        }
        memcpy(y + 32 * block, row[N], sizeof row[N]);
    }""",
)


@intent.kernel
def bands(x: Rows, y: I.Out[F, ("B", "M")]) -> None:
    """How many deviations each value lies from the mean of the last twenty."""
    windows = x[:, I.arange(y.shape[1])[:, None] + I.arange(20)]
    mean = windows.mean(2)
    y[:, :] = (x[:, 19:] - mean) * I.rsqrt((windows * windows).mean(2) - mean * mean)


_BANDS = in_c(
    "x[B][N] -> y[B][M]",
    """
    share(b, B) lanes(t, M) {
        float sum = 0, squares = 0;
        unrolled(k, 20) sum += x[b][t + k], squares += x[b][t + k] * x[b][t + k];
        y[b][t] = (x[b][t + 19] - sum / 20) / sqrtf(squares / 20 - sum * sum / 400);
    }""",
)


@intent.kernel
def edge_scores(
    x: I.In[F, ("N", "D")], starts: I.In[I.i32, ("R",)], columns: I.In[I.i32, ("Z",)], y: I.Out[F, ("Z",)]
) -> None:
    for row in I.parallel(x.shape[0]):
        for k in range(starts[row], starts[row + 1]):
            y[k] = (x[row] * x[columns[k]]).sum()


_EDGE_SCORES = in_c(
    "x[N][D] starts[R] columns[Z] -> y[Z]",
    """
    share(row, N) for (long k = starts[row]; k < starts[row + 1]; k++) {
        float total = 0;
        each(d, D) total += x[row][d] * x[columns[k]][d];
        y[k] = total;
    }""",
)


def _graph(rows: int) -> list[jax.Array]:
    starts = jnp.asarray(np.concatenate([[0], np.cumsum(integers(30, rows))]), jnp.int32)
    return [*normal((rows, 64)), starts, integers(rows, int(starts[-1]))]


@intent.kernel
def best_overlaps(a: I.In[F, ("N", 4)], b: I.In[F, ("M", 4)], y: I.Out[F, ("N",)]) -> None:
    """Intersection over union, of boxes that are given by a corner and their sides."""
    low = I.maximum(a[:, None, :2], b[None, :, :2])
    high = I.minimum((a[:, :2] + abs(a[:, 2:]))[:, None], (b[:, :2] + abs(b[:, 2:]))[None])
    common = I.maximum(high - low, 0.0).prod(2)
    y[:] = (common / (abs(a[:, 2] * a[:, 3])[:, None] + abs(b[:, 2] * b[:, 3]) - common)).max(1)


_BEST_OVERLAPS = in_c(
    "a[N][K] b[M][K] -> y[N]",
    """
    aligned float own[5][M];
    each(j, M) {
        unrolled(k, 2) own[k][j] = b[j][k], own[2 + k][j] = b[j][k] + fabsf(b[j][2 + k]);
        own[4][j] = fabsf(b[j][2] * b[j][3]);
    }
    share(i, N) {
        float best = 0, *p = a[i];
        each(j, M) {
            float common = 1;
            unrolled(k, 2) common *= fmaxf(fminf(p[k] + fabsf(p[2 + k]), own[2 + k][j]) - fmaxf(p[k], own[k][j]), 0);
            best = fmaxf(best, common / (fabsf(p[2] * p[3]) + own[4][j] - common));
        }
        y[i] = best;
    }""",
)


@intent.kernel
def gated_norm(x: Rows, gate: Rows, y: I.Out[F, ("B", "N")]) -> None:
    mixed = x * gate * I.sigmoid(gate[:, :])
    y[:, :] = mixed * I.rsqrt((mixed * mixed).mean(1, keepdims=True) + 1e-6)


_GATED_NORM_GRADIENTS = in_c(
    "x[B][N] gate[B][N] dy[B][N] -> y[B][N] dx[B][N] dgate[B][N]",
    """
    static float scales[B];
    share(b, B) {
        float squares = 0;
        each(k, N) y[b][k] = x[b][k] * gate[b][k] / (1 + expf(-gate[b][k])), squares += y[b][k] * y[b][k];
        scales[b] = 1 / sqrtf(squares / N + 1e-6f);
        lanes(k, N) y[b][k] *= scales[b];
    }
    share(b, B) {
        float overlap = 0;
        each(k, N) overlap += dy[b][k] * y[b][k] / N;
        lanes(k, N) {
            float open = 1 / (1 + expf(-gate[b][k])), slope = scales[b] * (dy[b][k] - y[b][k] * overlap) * open;
            dx[b][k] = slope * gate[b][k], dgate[b][k] = slope * x[b][k] * (1 + gate[b][k] * (1 - open));
        }
    }""",
)


@intent.kernel
def summed_areas(x: I.In[F, ("B", "H", "W")], y: I.Out[F, ("B", "H", "W")]) -> None:
    y[...] = I.cumsum(I.cumsum(x[...], 2), 1)


_SUMMED_AREAS = in_c(
    "x[B][H][W] -> y[B][H][W]",
    """
    share(b, B) each(i, H) {
        float total = 0, *row = y[b][i];
        _Pragma("omp simd reduction(inscan, +: total)") each(j, W) {
            total += x[b][i][j];
            _Pragma("omp scan inclusive(total)")
            row[j] = total;
        }
        if (i) lanes(j, W) row[j] += y[b][i - 1][j];
    }""",
)


@intent.kernel
def waves(
    before: I.In[F, ("H", "W")], now: I.In[F, ("H", "W")], speed: I.In[F, ("H", "W")], after: I.Out[F, ("H", "W")]
) -> None:
    """One step, of the fourth order in space, with zeros around."""
    u, (height, width) = I.pad(now[:, :], ((2, 2), (2, 2))), now.shape
    near = u[1 : height + 1, 2:-2] + u[3 : height + 3, 2:-2] + u[2:-2, 1 : width + 1] + u[2:-2, 3 : width + 3]
    far = u[:height, 2:-2] + u[4:, 2:-2] + u[2:-2, :width] + u[2:-2, 4:]
    after[:, :] = 2 * now - before + speed * (near * (4 / 3) - far * (1 / 12) - 5 * now)


_WAVES = in_c(
    "before[H][W] now[H][W] speed[H][W] -> after[H][W]",
    """
    static const float zeros[W];
    #define row(i) ((i) >= 0 && (i) < H ? now[i] : zeros)
    share(i, H) {
        aligned float own[W + 4];
        own[0] = own[1] = own[W + 2] = own[W + 3] = 0;
        memcpy(own + 2, now[i], sizeof now[i]);
        const float *a = row(i - 2), *b = row(i - 1), *c = row(i + 1), *d = row(i + 2);
        lanes(j, W) {
            float near = b[j] + c[j] + own[j + 1] + own[j + 3], far = a[j] + d[j] + own[j] + own[j + 4];
            after[i][j] = 2 * now[i][j] - before[i][j] + speed[i][j] * (near * 4 / 3 - far / 12 - 5 * now[i][j]);
        }
    }""",
)


@intent.kernel
def interpolated(knots: I.In[F, ("K",)], x: Vector, y: I.Out[F, ("N",)]) -> None:
    place = I.clamp((x[:] + 4) * 32, 0.0, knots.shape[0] - 1.5)
    low = I.cast(place, I.i32)
    y[:] = knots[low] + (place - low) * (knots[low + 1] - knots[low])


_INTERPOLATED_GRADIENTS = in_c(
    "knots[K] x[N] dy[N] -> y[N] dknots[K] dx[N]",
    """
    static double parts[THREADS][K];
    memset(parts[me], 0, sizeof parts[me]);
    share(i, N) {
        float raw = (x[i] + 4) * 32, place = fminf(fmaxf(raw, 0), K - 1.5f);
        int low = place;
        float rise = knots[low + 1] - knots[low], part = place - low;
        y[i] = knots[low] + part * rise, dx[i] = raw == place ? 32 * dy[i] * rise : 0;
        parts[me][low] += dy[i] * (1 - part), parts[me][low + 1] += dy[i] * part;
    }
    share(k, K) { double total = 0; unrolled(t, THREADS) total += parts[t][k]; dknots[k] = total; }""",
)


@intent.kernel
def medians(x: I.In[F, ("B", 9)], y: I.Out[F, ("B",)]) -> None:
    y[:] = I.sort(x[:, :])[:, 4]


_MEDIANS = in_c(
    "x[B][N] -> y[B]",
    """
    share(block, B / 64) {
        aligned float own[N][64];
        each(r, 64) unrolled(k, N) own[k][r] = x[64 * block + r][k];
        unrolled(round, N) unrolled(pair, N / 2) lanes(r, 64) {
            float *a = &own[2 * pair + round % 2][r], *b = a + 64, low = fminf(*a, *b);
            *b = fmaxf(*a, *b), *a = low;
        }
        memcpy(y + 64 * block, own[N / 2], sizeof own[0]);
    }""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(f"50 steps of {n(102400)} orbits", orbits, partial(normal, *[(n(102400), 3)] * 2), _ORBITS)
    yield Entry(
        f"edit distances of {n(8192)} pairs of 40",
        edit_distances,
        lambda: list(integers(4, 2, n(8192), 40)),
        _EDIT_DISTANCES | in_numba(_edit_distances_in_numba),
        tolerance=0,
    )
    yield Entry(
        f"moving bands of {n(512)} series", bands.options(dims={"M": 3981}), partial(normal, (n(512), 4000)), _BANDS
    )
    yield Entry(f"scores of the edges of {n(20000)} nodes", edge_scores, partial(_graph, n(20000)), _EDGE_SCORES)
    yield Entry(
        f"best overlaps of {n(8000)} boxes", best_overlaps, partial(normal, (n(8000), 4), (1000, 4)), _BEST_OVERLAPS
    )
    yield Entry(
        f"gated norm {n(1024)} x 1536",
        gated_norm,
        partial(normal, *[(n(1024), 1536)] * 2),
        gradients=2,
        gradient_peers=_GATED_NORM_GRADIENTS,
    )
    yield Entry(f"summed areas of {n(32)} images", summed_areas, partial(normal, (n(32), 240, 320)), _SUMMED_AREAS)
    yield Entry(f"a step of a wave, {n(1200)} x 1200", waves, partial(normal, *[(n(1200), 1200)] * 3), _WAVES)
    yield Entry(
        f"interpolation at {n(1000000)} places",
        interpolated,
        partial(normal, (257,), (n(1000000),)),
        gradients=2,
        gradient_peers=_INTERPOLATED_GRADIENTS,
    )
    yield Entry(f"medians of {n(256000)} nines", medians, partial(normal, (n(256000), 9)), _MEDIANS, tolerance=0)
