"""The first set."""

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
from benchmarks.peers import in_torch
from benchmarks.peers.jits import in_numba, numba
from benchmarks.peers.plain_c import in_c
from benchmarks.suite.entry import Entry

F = I.f32


@intent.kernel
def smoothed(x: I.In[F, ("B", "T")], y: I.Out[F, ("B", "T")]) -> None:
    for b in I.parallel(x.shape[0]):
        level = x[b, 0]
        for t in I.domain(0, x.shape[1]):
            level = 0.9 * level + 0.1 * x[b, t]
            y[b, t] = level


_SMOOTHED = in_c(
    "x[B][T] -> y[B][T]",
    """
    share(block, B / 4) {
        float level[4];
        unrolled(r, 4) level[r] = x[4 * block + r][0];
        each(t, T) unrolled(r, 4) y[4 * block + r][t] = level[r] = 0.9f * level[r] + 0.1f * x[4 * block + r][t];
    }""",
)


@intent.kernel
def page_rank(
    shares: I.In[F, ("N",)], starts: I.In[I.i32, ("R",)], sources: I.In[I.i32, ("Z",)], ranks: I.Out[F, ("N",)]
) -> None:
    for page in I.parallel(shares.shape[0]):
        total = I.cast(0, F)
        for k in range(starts[page], starts[page + 1]):
            total += shares[sources[k]]
        ranks[page] = 0.15 + 0.85 * total


def _page_rank_in_numba(shares: Any, starts: Any, sources: Any, ranks: Any) -> None:
    for page in numba.prange(len(shares)):
        total = np.float32(0)
        for k in range(np.uint64(starts[page]), np.uint64(starts[page + 1])):
            total += shares[np.uint32(sources[k])]
        ranks[page] = 0.15 + 0.85 * total


_PAGE_RANK = in_c(
    "shares[N] starts[R] sources[Z] -> ranks[N]",
    """
    share(page, N) {
        float total = 0;
        for (long k = starts[page]; k < starts[page + 1]; k++) total += shares[sources[k]];
        ranks[page] = 0.15f + 0.85f * total;
    }""",
)


def _links(pages: int) -> list[jax.Array]:
    starts = jnp.asarray(np.concatenate([[0], np.cumsum(integers(20, pages))]), jnp.int32)
    return [*normal((pages,)), starts, integers(pages, int(starts[-1]))]


@intent.kernel
def life(cells: I.In[I.u8, ("H", "W")], after: I.Out[I.u8, ("H", "W")]) -> None:
    height, width = cells.shape
    i, j = I.arange(height)[:, None], I.arange(width)[None, :]
    alive = sum(cells[(i + a) % height, (j + b) % width] for a in (-1, 0, 1) for b in (-1, 0, 1))
    after[:, :] = I.cast((alive == 3) | ((alive == 4) & (cells[:, :] == 1)), I.u8)


_LIFE = in_c(
    "cells[H][W] -> after[H][W]",
    """
    #define step(l, j, r) ({ \\
        uint8_t alive = up[l] + up[j] + up[r] + row[l] + row[j] + row[r] + down[l] + down[j] + down[r]; \\
        after[i][j] = (alive == 3) | (alive == 4) & row[j]; })
    share(i, H) {
        uint8_t *up = cells[(i + H - 1) % H], *row = cells[i], *down = cells[(i + 1) % H];
        step(W - 1, 0, 1);
        lanes(j, W - 2) step(j, j + 1, j + 2);
        step(W - 2, W - 1, 0);
    }""",
)


@intent.kernel
def column_summary(x: I.In[F, ("N", "D")], summary: I.Out[F, (3, "D")]) -> None:
    summary[0], summary[1], summary[2] = x.min(0), x.max(0), x.mean(0)


_COLUMN_SUMMARY = in_c(
    "x[N][D] -> y[K][D]",
    """
    static aligned float parts[THREADS][3][D];
    aligned float low[D], high[D], sum[D];
    each(d, D) low[d] = high[d] = x[0][d], sum[d] = 0;
    share(i, N) lanes(d, D) low[d] = fminf(low[d], x[i][d]), high[d] = fmaxf(high[d], x[i][d]), sum[d] += x[i][d];
    each(d, D) parts[me][0][d] = low[d], parts[me][1][d] = high[d], parts[me][2][d] = sum[d] / N;
    barrier once {
        memcpy(y, parts[0], sizeof parts[0]);
        for (int t = 1; t < THREADS; t++) each(d, D) {
            y[0][d] = fminf(y[0][d], parts[t][0][d]), y[1][d] = fmaxf(y[1][d], parts[t][1][d]);
            y[2][d] += parts[t][2][d];
        }
    }""",
)


@intent.kernel
def soft_spheres(x: I.In[F, ("N", 3)], energy: I.Out[F, ("N",)]) -> None:
    """In a periodic box of side 2, with a cut-off."""
    gap = x[:, None, :] - x[None, :, :]
    gap -= 2 * I.round(gap / 2)
    square = (gap * gap).sum(2)
    sixth = (0.01 / (square + 0.01)) ** 3
    energy[:] = I.select(square < 0.25, sixth * sixth - sixth, 0.0).sum(1)


_SOFT_SPHERES = in_c(
    "x[N][D] -> y[N]",
    """
    aligned float turned[D][N];
    each(j, N) each(d, D) turned[d][j] = x[j][d];
    share(i, N) {
        float total = 0;
        each(j, N) {
            float square = 0;
            unrolled(d, D) { float gap = x[i][d] - turned[d][j]; gap -= 2 * rintf(gap / 2); square += gap * gap; }
            float near = 0.01f / (square + 0.01f), sixth = near * near * near;
            total += square < 0.25f ? sixth * sixth - sixth : 0;
        }
        y[i] = total;
    }""",
)


@intent.kernel
def escape_times(real: I.In[F, ("W",)], imaginary: I.In[F, ("H",)], counts: I.Out[I.i32, ("H", "W")]) -> None:
    for i in I.parallel(imaginary.shape[0]):
        for j in I.parallel(real.shape[0]):
            a, b, count = real[j], imaginary[i], 0
            while count < 30 and a * a + b * b < 4:
                a, b = a * a - b * b + real[j], 2 * a * b + imaginary[i]
                count += 1
            counts[i, j] = count


_ESCAPE_TIMES = in_c(
    "real[W] imaginary[H] -> counts[H][W]",
    """
    _Pragma("omp for schedule(dynamic, 4)") each(i, H) for (long j = 0; j < W; j += LANES) {
        vec a = at(real[j]), b = (vec){0} + imaginary[i];
        ivec count = {0}, live = count - 1;
        each(step, 30) {
            live &= a * a + b * b < 4, count -= live;
            int some = 0;
            each(k, LANES) some |= live[k];
            if (!some) break;
            vec next = a * a - b * b + at(real[j]);
            b = 2 * a * b + imaginary[i], a = next;
        }
        memcpy(&counts[i][j], &count, sizeof count);
    }""",
)


@intent.kernel
def log_softmax(x: I.In[F, ("N", "D")], y: I.Out[F, ("N", "D")]) -> None:
    y[:, :] = x - I.logsumexp(x[:, :], 1, keepdims=True)


_LOG_SOFTMAX_GRADIENTS = in_c(
    "x[N][D] dy[N][D] -> y[N][D] dx[N][D]",
    """
    static float shifts[N];
    share(i, N) {
        float top = x[i][0], total = 0;
        each(d, D) top = fmaxf(top, x[i][d]);
        each(d, D) total += expf(x[i][d] - top);
        shifts[i] = top + logf(total);
        lanes(d, D) y[i][d] = x[i][d] - shifts[i];
    }
    share(i, N) {
        float total = 0;
        each(d, D) total += dy[i][d];
        lanes(d, D) dx[i][d] = dy[i][d] - total * expf(x[i][d] - shifts[i]);
    }""",
)


@intent.kernel
def planes(pixels: I.In[I.u8, ("B", "H", "W", 3)], mean: I.In[F, (3,)], y: I.Out[F, ("B", 3, "H", "W")]) -> None:
    y[...] = I.transpose(I.cast(pixels[...], F) * (1 / 255) - mean[:], (0, 3, 1, 2))


_PLANES = in_c(
    "pixels[B][H][W][C] mean[C] -> y[B][C][H][W]",
    "share(b, B) each(i, H) lanes(j, W) unrolled(c, C) y[b][c][i][j] = pixels[b][i][j][c] * (1.f / 255) - mean[c];",
)


@intent.kernel
def bisected(edges: I.In[F, ("K",)], x: I.In[F, ("N",)], places: I.Out[I.i32, ("N",)]) -> None:
    for i in I.parallel(x.shape[0]):
        low, high = 0, edges.shape[0]
        while low < high:
            middle = (low + high) // 2
            if edges[middle] < x[i]:
                low = middle + 1
            else:
                high = middle
        places[i] = low


_BISECTED = in_c(
    "edges[K] x[N] -> places[N]",
    """
    share(i, N) {
        long low = 0;
        for (long count = K; count > 1; count -= count / 2) low += (edges[low + count / 2 - 1] < x[i]) * (count / 2);
        places[i] = low + (edges[low] < x[i]);
    }""",
)


def _joined_runs(a: Any, b: Any) -> Any:
    """The total, and the best sum of a prefix, of a suffix and of any run."""
    best = I.maximum(I.maximum(a[3], b[3]), a[2] + b[1])
    return a[0] + b[0], I.maximum(a[1], a[0] + b[1]), I.maximum(b[2], a[2] + b[0]), best


@intent.kernel
def best_run(x: I.In[F, ("B", "N")], y: I.Out[F, ("B",)]) -> None:
    gain = I.maximum(x[:, :], 0.0)
    y[:] = I.reduce((x[:, :], gain, gain, gain), 1, (0.0, 0.0, 0.0, 0.0), _joined_runs)[3]


_BEST_RUN = in_c(
    "x[B][N] -> y[B]",
    """
    share(block, B / 4) {
        float run[4] = {0}, best[4] = {0};
        each(i, N) unrolled(r, 4) best[r] = fmaxf(best[r], run[r] = fmaxf(run[r] + x[4 * block + r][i], 0));
        memcpy(y + 4 * block, best, sizeof best);
    }""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(f"smoothing {n(2048)} series of 2000", smoothed, partial(normal, (n(2048), 2000)), _SMOOTHED)
    yield Entry(
        f"a step of PageRank, {n(200000)} pages",
        page_rank,
        partial(_links, n(200000)),
        _PAGE_RANK | in_numba(_page_rank_in_numba),
    )
    yield Entry(f"a step of Life, {n(4096)} x 2000", life, lambda: [integers(2, n(4096), 2000, dtype=np.uint8)], _LIFE)
    yield Entry(
        f"summary of 48 columns of {n(200000)}", column_summary, partial(normal, (n(200000), 48)), _COLUMN_SUMMARY
    )
    yield Entry(f"energies of {n(4096, 2)} spheres", soft_spheres, partial(normal, (n(4096, 2), 3)), _SOFT_SPHERES)
    yield Entry(
        f"escape times, {n(1024)} x 1024",
        escape_times,
        lambda: [jnp.linspace(-2, 1, 1024), jnp.linspace(-1.2, 1.2, n(1024))],
        _ESCAPE_TIMES,
        tolerance=0.2,  # at the edge of the set, rounding decides
    )
    yield Entry(
        f"log-softmax {n(4096)} x 1000",
        log_softmax,
        partial(normal, (n(4096), 1000)),
        gradients=1,
        gradient_peers=_LOG_SOFTMAX_GRADIENTS | in_torch(partial(torch.log_softmax, dim=1)),
    )
    yield Entry(
        f"pixels to planes, {n(32)} images",
        planes,
        lambda: [integers(256, n(32), 224, 224, 3, dtype=np.uint8), *normal((3,))],
        _PLANES,
    )
    yield Entry(
        f"bisection of {n(500000)} numbers",
        bisected,
        lambda: [jnp.linspace(-4, 4, 1000), *normal((n(500000),))],
        _BISECTED,
        tolerance=0,
    )
    yield Entry(f"best run in {n(512)} series of 8000", best_run, partial(normal, (n(512), 8000)), _BEST_RUN)
