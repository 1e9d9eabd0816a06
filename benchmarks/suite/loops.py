"""Small sequential loops, for each member of a batch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import intent
import intent.language as I
from benchmarks.harness import Settings, normal
from benchmarks.peers.jits import in_numba, numba
from benchmarks.peers.plain_c import in_c
from benchmarks.suite.entry import Entry

F = I.f32
_ROWS, _COLUMNS, _KEYS = 16, 8, 16


@intent.kernel
def gram_schmidt(a: I.In[F, ("B", "M", "N")], q: I.Out[F, ("B", "M", "N")], r: I.Out[F, ("B", "N", "N")]) -> None:
    for b in I.parallel(a.shape[0]):
        rest = I.buffer(a.shape[1:], F, a[b])
        for j in I.domain(0, a.shape[2]):
            norm = I.sqrt((rest[:, j] ** 2).sum())
            unit = rest[:, j] / norm
            q[b, :, j], r[b, j, j] = unit, norm
            for k in I.domain(j + 1, a.shape[2]):
                overlap = (unit * rest[:, k]).sum()
                r[b, j, k] = overlap
                rest[:, k] -= overlap * unit


def _gram_schmidt_in_numba(a: Any, q: Any, r: Any) -> None:
    for b in numba.prange(len(a)):
        for i in range(_ROWS):
            for j in range(_COLUMNS):
                q[b, i, j] = a[b, i, j]
        for j in range(_COLUMNS):
            square = np.float32(0)
            for i in range(_ROWS):
                square += q[b, i, j] * q[b, i, j]
            r[b, j, j] = np.sqrt(square)
            scale = np.float32(1) / r[b, j, j]
            for i in range(_ROWS):
                q[b, i, j] *= scale
            for k in range(j + 1, _COLUMNS):
                overlap = np.float32(0)
                for i in range(_ROWS):
                    overlap += q[b, i, j] * q[b, i, k]
                r[b, j, k], r[b, k, j] = overlap, 0
                for i in range(_ROWS):
                    q[b, i, k] -= overlap * q[b, i, j]


_GRAM_SCHMIDT = in_c(
    "a[B][M][N] -> q[B][M][N] r[B][N][N]",
    """
    share(b, B) {
        aligned float rest[N][M];
        each(i, M) each(j, N) rest[j][i] = a[b][i][j];
        memset(r[b], 0, sizeof r[b]);
        unrolled(j, N) {
            float square = 0;
            _Pragma("omp simd reduction(+: square)") each(i, M) square += rest[j][i] * rest[j][i];
            float scale = 1 / (r[b][j][j] = sqrtf(square));
            lanes(i, M) rest[j][i] *= scale;
            for (long k = j + 1; k < N; k++) {
                float overlap = 0;
                _Pragma("omp simd reduction(+: overlap)") each(i, M) overlap += rest[j][i] * rest[k][i];
                r[b][j][k] = overlap;
                lanes(i, M) rest[k][i] -= overlap * rest[j][i];
            }
        }
        each(i, M) each(j, N) q[b][i][j] = rest[j][i];
    }""",
)


@intent.kernel
def insertion_sort(x: I.In[F, ("B", "N")], y: I.Out[F, ("B", "N")]) -> None:
    for b in I.parallel(x.shape[0]):
        row = I.buffer((x.shape[1],), F, x[b])
        for i in I.domain(1, x.shape[1]):
            key, j = row[i], i
            while j > 0 and row[j - 1] > key:
                row[j] = row[j - 1]
                j -= 1
            row[j] = key
        y[b] = row[:]


def _insertion_in_numba(x: Any, y: Any) -> None:
    for b in numba.prange(len(x)):
        for i in range(_KEYS):
            key, j = x[b, i], i
            while j > 0 and y[b, j - 1] > key:
                y[b, j] = y[b, j - 1]
                j -= 1
            y[b, j] = key


_INSERTION = in_c(
    "x[B][N] -> y[B][N]",
    """
    share(b, B) each(i, N) {
        float key = x[b][i];
        long j = i;
        for (; j > 0 && y[b][j - 1] > key; j--) y[b][j] = y[b][j - 1];
        y[b][j] = key;
    }""",
)


@intent.kernel
def viterbi(moves: I.In[F, ("S", "S")], scores: I.In[F, ("T", "B", "S")], y: I.Out[F, ("B", "S")]) -> None:
    best = I.zeros(y.shape, F)
    for t in I.domain(0, scores.shape[0]):
        best = (best[:, :, None] + moves[None, :, :]).max(1) + scores[t]
    y[...] = best


_VITERBI = in_c(
    "moves[S][S] scores[T][B][S] -> y[B][S]",
    """
    enum { WIDE = (S + LANES - 1) / LANES * LANES };
    aligned float padded[S][WIDE] = {0};
    each(i, S) each(j, S) padded[i][j] = moves[i][j];
    share(pair, B / 2) {
        aligned float best[2][WIDE] = {0}, next[2][WIDE];
        each(t, T) {
            lanes(j, WIDE) {
                float first = -1e30f, second = -1e30f;
                unrolled(i, S) {
                    first = fmaxf(first, best[0][i] + padded[i][j]);
                    second = fmaxf(second, best[1][i] + padded[i][j]);
                }
                next[0][j] = first, next[1][j] = second;
            }
            each(k, 2) lanes(j, S) best[k][j] = next[k][j] + scores[t][2 * pair + k][j];
        }
        each(k, 2) each(j, S) y[2 * pair + k][j] = best[k][j];
    }""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(
        f"QR of {n(20000)} matrices of {_ROWS} x {_COLUMNS}",
        gram_schmidt,
        partial(normal, (n(20000), _ROWS, _COLUMNS)),
        _GRAM_SCHMIDT | in_numba(_gram_schmidt_in_numba),
        flops=n(20000) * 2 * _ROWS * _COLUMNS**2,
    )
    yield Entry(
        f"insertion sort of {n(50000)} rows of {_KEYS}",
        insertion_sort,
        partial(normal, (n(50000), _KEYS)),
        _INSERTION | in_numba(_insertion_in_numba),
        tolerance=0,
    )
    yield Entry(
        f"Viterbi scores, {n(300)} steps",
        viterbi,
        partial(normal, (45, 45), (n(300), 64, 45)),
        _VITERBI,
        flops=n(300) * 64 * 45 * 45 * 2,
    )
