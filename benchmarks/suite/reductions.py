"""Sums and extremes of formulas, along rows, columns and uneven parts."""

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
from benchmarks.peers import in_inductor, in_jax
from benchmarks.peers.plain_c import in_c
from benchmarks.peers.problem import in_numpy
from benchmarks.suite.entry import Entry

F = I.f32
Matrix = I.In[F, ("N", "D")]
_PARTS = 1024


@intent.kernel
def position(x: I.In[F, ("N",)], out: I.Out[I.i32, ()]) -> None:
    out[...] = x.argmax(0)


_POSITION = in_c(
    "x[N] -> y",
    """
    enum { BLOCK = 2048 };
    static float tops[N / BLOCK];
    share(b, N / BLOCK) {
        aligned float top[64];
        lanes(k, 64) top[k] = x[b * BLOCK + k];
        each(i, BLOCK / 64) lanes(k, 64) top[k] = fmaxf(top[k], x[b * BLOCK + 64 * i + k]);
        float best = top[0];
        each(k, 64) best = fmaxf(best, top[k]);
        tops[b] = best;
    }
    once {
        long best = 0;
        each(b, N / BLOCK) if (tops[b] > tops[best]) best = b;
        for (*y = best * BLOCK; x[*y] != tops[best];) ++*y;
    }""",
)


@intent.kernel
def column_energy(x: I.In[F, ("M", "N")], out: I.Out[F, ("N",)]) -> None:
    for column in I.parallel(x.shape[1]):
        out[column] = (x[:, column] ** 2).sum()


_COLUMN_ENERGY = in_c(
    "x[M][N] -> y[N]",
    """
    static aligned float parts[THREADS][N];
    memset(parts[me], 0, sizeof parts[me]);
    share(i, M / 4) lanes(j, N) unrolled(k, 4) parts[me][j] += x[4 * i + k][j] * x[4 * i + k][j];
    share(j, N) { y[j] = 0; unrolled(t, THREADS) y[j] += parts[t][j]; }""",
)


@intent.kernel
def spread_of_parts(x: I.In[F, ("N",)], out: I.Out[F, (_PARTS,)]) -> None:
    length = x.shape[0]
    for p in I.parallel(_PARTS):
        part = x[p * length // _PARTS : (p + 1) * length // _PARTS]
        out[p] = ((part - part.sum() / part.shape[0]) ** 2).sum()


_SPREAD_OF_PARTS = in_c(
    "x[N] -> y[P]",
    """
    share(p, P) {
        long first = p * N / P, count = (p + 1) * N / P - first;
        float sum = 0, squares = 0;
        each(k, count) sum += x[first + k];
        float mean = sum / count;
        each(k, count) squares += (x[first + k] - mean) * (x[first + k] - mean);
        y[p] = squares;
    }""",
)


def _correlation(xp: Any, a: Any, b: Any) -> Any:
    a, b = a - a.mean(0), b - b.mean(0)
    return (a * b).sum(0) / xp.sqrt((a * a).sum(0) * (b * b).sum(0))


@intent.kernel
def correlation(a: Matrix, b: Matrix, y: I.Out[F, ("D",)]) -> None:
    y[:] = _correlation(I, a[...], b[...])


_CORRELATION = """
    static aligned float parts[THREADS][5][(D + 15) / 16 * 16];
    aligned float mean[2][D] = {0}, sums[3][D] = {0};
    memset(parts[me], 0, sizeof parts[me]);
    share(i, N) lanes(d, D) parts[me][3][d] += a[i][d], parts[me][4][d] += b[i][d];
    each(t, THREADS) each(k, 2) lanes(d, D) mean[k][d] += parts[t][3 + k][d] / N;
    share(i, N) lanes(d, D) {
        float p = a[i][d] - mean[0][d], q = b[i][d] - mean[1][d];
        parts[me][0][d] += p * p, parts[me][1][d] += q * q, parts[me][2][d] += p * q;
    }
    each(t, THREADS) each(k, 3) lanes(d, D) sums[k][d] += parts[t][k][d];
    once each(d, D) y[d] = sums[2][d] / sqrtf(sums[0][d] * sums[1][d]);"""
_CORRELATION_BACKWARD = """
    each(d, D) {
        sums[2][d] = dy[d] / sqrtf(sums[0][d] * sums[1][d]);
        each(k, 2) sums[k][d] = dy[d] * y[d] / sums[k][d];
    }
    share(i, N) lanes(d, D) {
        float p = a[i][d] - mean[0][d], q = b[i][d] - mean[1][d];
        da[i][d] = q * sums[2][d] - p * sums[0][d], db[i][d] = p * sums[2][d] - q * sums[1][d];
    }"""


def _pooled(xp: Any, x: Any, query: Any) -> Any:
    weights = xp.exp(xp.tanh((x * query).sum(2)))
    return (x * weights[:, :, None]).sum(1) / weights.sum(1)[:, None]


@intent.kernel
def pooled(x: I.In[F, ("B", "T", "D")], query: I.In[F, ("D",)], y: I.Out[F, ("B", "D")]) -> None:
    y[...] = _pooled(I, x[...], query[:])


_POOLED = """
    static float scores[B][T], totals[B];
    share(b, B) {
        aligned float weights[T], sum[D] = {0};
        float total = 0;
        each(t, T) {
            vec dot = {0};
            unrolled(d, D / LANES) dot += at(x[b][t][d * LANES]) * at(query[d * LANES]);
            scores[b][t] = across(dot);
        }
        each(t, T) total += weights[t] = expf(scores[b][t] = tanhf(scores[b][t]));
        each(t, T) lanes(d, D) sum[d] += weights[t] * x[b][t][d];
        lanes(d, D) y[b][d] = sum[d] / total;
        totals[b] = total;
    }"""
_POOLED_BACKWARD = """
    static aligned float parts[THREADS][D];
    memset(parts[me], 0, sizeof parts[me]);
    share(b, B) {
        aligned float weights[T];
        lanes(t, T) weights[t] = expf(scores[b][t]) / totals[b];
        each(t, T) {
            vec dot = {0};
            for (long d = 0; d < D; d += LANES) dot += (at(x[b][t][d]) - at(y[b][d])) * at(dy[b][d]);
            float slope = across(dot) * weights[t] * (1 - scores[b][t] * scores[b][t]);
            lanes(d, D) dx[b][t][d] = weights[t] * dy[b][d] + slope * query[d], parts[me][d] += slope * x[b][t][d];
        }
    }
    share(d, D) { dquery[d] = 0; unrolled(t, THREADS) dquery[d] += parts[t][d]; }"""


def _dice(xp: Any, logits: Any, truth: Any) -> Any:
    guess = 1 / (1 + xp.exp(-logits))
    return 2 * (guess * abs(truth)).sum(1) / (guess.sum(1) + abs(truth).sum(1))


@intent.kernel
def dice(logits: Matrix, truth: Matrix, y: I.Out[F, ("N",)]) -> None:
    y[:] = _dice(I, logits[...], truth[...])


_DICE_ROW = """
    float both = 0, total = 0;
    each(d, D) {
        float guess = 1 / (1 + expf(-x[i][d]));
        both += guess * fabsf(truth[i][d]), total += guess + fabsf(truth[i][d]);
    }
    y[i] = 2 * both / total;"""
_DICE_ROW_BACKWARD = """
    float scale = dy[i] / total;
    lanes(d, D) {
        float guess = 1 / (1 + expf(-x[i][d]));
        dx[i][d] = scale * (2 * fabsf(truth[i][d]) - y[i]) * guess * (1 - guess);
    }"""


def _burgers(xp: Any, u: Any) -> Any:
    left, middle, right = u[:, :-2], u[:, 1:-1], u[:, 2:]
    return (abs(middle * (right - left) / 2 - (left - 2 * middle + right) / 10) ** 2).sum(1)


@intent.kernel
def burgers(u: Matrix, y: I.Out[F, ("N",)]) -> None:
    y[:] = _burgers(I, u)


_BURGERS_ROW = """
    aligned float residual[D + 2];
    float total = 0, *row = u[i];
    each(d, D - 2) {
        float own = row[d + 1] * (row[d + 2] - row[d]) * 0.5f - (row[d] - 2 * row[d + 1] + row[d + 2]) * 0.1f;
        residual[d + 2] = own, total += own * own;
    }
    y[i] = total;"""
_BURGERS_ROW_BACKWARD = """
    aligned float padded[D + 2];
    residual[0] = residual[1] = residual[D] = residual[D + 1] = padded[0] = padded[D + 1] = 0;
    memcpy(padded + 1, row, sizeof u[i]);
    lanes(d, D) du[i][d] = dy[i] * (residual[d] * (padded[d] - 0.2f) - residual[d + 2] * (padded[d + 2] + 0.2f)
        + residual[d + 1] * (padded[d + 2] - padded[d] + 0.4f));"""


def _by_rows(*parts: str) -> str:
    return f"share(i, N) {{ {''.join(parts)} }}"


def entries(settings: Settings) -> Iterator[Entry]:
    n, bound = settings.size, partial(Entry, is_memory_bound=True)
    long = n(1 << 24)
    yield bound(f"argmax of {long}", position, partial(normal, (long,)), _POSITION | in_numpy(np.argmax), tolerance=0)
    yield bound(
        f"sums of squares, column by column, {n(4096)} x 4096",
        column_energy,
        partial(normal, (n(4096), 4096)),
        _COLUMN_ENERGY | in_jax(lambda x: (x * x).sum(0)),
    )
    yield bound(
        f"spread of {_PARTS} uneven parts of {long + 77}",
        spread_of_parts,
        partial(normal, (long + 77,)),
        _SPREAD_OF_PARTS,
    )
    yield Entry(
        f"correlation of 300 columns of {n(20000)}",
        correlation,
        partial(normal, *[(n(20000), 300)] * 2),
        in_c("a[N][D] b[N][D] -> y[D]", _CORRELATION),
        gradients=2,
        gradient_peers=in_c("a[N][D] b[N][D] dy[D] -> y[D] da[N][D] db[N][D]", _CORRELATION + _CORRELATION_BACKWARD)
        | in_jax(partial(_correlation, jnp)),
    )
    yield Entry(
        f"weighted pooling of {n(128)} texts",
        pooled,
        partial(normal, (n(128), 300, 160), (160,)),
        in_c("x[B][T][D] query[D] -> y[B][D]", _POOLED),
        gradients=2,
        gradient_peers=in_c(
            "x[B][T][D] query[D] dy[B][D] -> y[B][D] dx[B][T][D] dquery[D]", _POOLED + _POOLED_BACKWARD
        ),
    )
    yield Entry(
        f"Dice scores of 24 masks of {n(250000)}",
        dice,
        partial(normal, *[(24, n(250000))] * 2),
        in_c("x[N][D] truth[N][D] -> y[N]", _by_rows(_DICE_ROW)) | in_inductor(partial(_dice, torch)),
        gradients=1,
        gradient_peers=in_c("x[N][D] truth[N][D] dy[N] -> y[N] dx[N][D]", _by_rows(_DICE_ROW, _DICE_ROW_BACKWARD))
        | in_inductor(partial(_dice, torch)),
    )
    yield Entry(
        f"Burgers residual, {n(1500)} x 4000",
        burgers,
        partial(normal, (n(1500), 4000)),
        in_c("u[N][D] -> y[N]", _by_rows(_BURGERS_ROW)) | in_inductor(partial(_burgers, torch)),
        gradients=1,
        gradient_peers=in_c("u[N][D] dy[N] -> y[N] du[N][D]", _by_rows(_BURGERS_ROW, _BURGERS_ROW_BACKWARD)),
    )
