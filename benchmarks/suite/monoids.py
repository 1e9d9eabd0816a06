"""Reductions by a monoid of the author's own. The peers are free to reach the same numbers in a quicker way."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch

import intent
import intent.language as I
from benchmarks.harness import Settings, normal
from benchmarks.peers import in_jax, in_torch
from benchmarks.peers.plain_c import in_c
from benchmarks.peers.runtimes import Graph, in_runtimes
from benchmarks.suite.entry import Entry

F = I.f32


@intent.kernel
def greatest_magnitude(x: I.In[F, ("N",)], out: I.Out[F, ()]) -> None:
    out[...] = I.reduce(x[:], 0, 0.0, lambda a, b: I.select(abs(b) > abs(a), b, a))


_GREATEST_MAGNITUDE = in_c(
    "x[N] -> y",
    """
    static float found[THREADS];
    aligned float low[64] = {0}, high[64] = {0};
    share(i, N / 64) lanes(k, 64) low[k] = fminf(low[k], x[64 * i + k]), high[k] = fmaxf(high[k], x[64 * i + k]);
    float best = 0;
    each(k, 64) if (fmaxf(high[k], -low[k]) > fabsf(best)) best = high[k] > -low[k] ? high[k] : low[k];
    found[me] = best;
    barrier once { each(t, THREADS) if (fabsf(found[t]) > fabsf(best)) best = found[t]; *y = best; }""",
)


def _merged_moments(a: Any, b: Any) -> Any:
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / I.maximum(count, 1.0)
    return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share


@intent.kernel
def welford(x: I.In[F, ("N",)], variance: I.Out[F, ()]) -> None:
    ones = I.full(x.shape, 1.0, F)
    count, _, squares = I.reduce((ones, x[:], ones * 0), 0, (0.0, 0.0, 0.0), _merged_moments)
    variance[...] = squares / count


_WELFORD = in_c(
    "x[N] -> y",
    """
    static double parts[THREADS][3];
    aligned float mean[64] = {0}, squares[64] = {0}, count = 0;
    share(i, N / 64) {
        float weight = 1 / ++count;
        lanes(k, 64) {
            float gap = x[64 * i + k] - mean[k];
            mean[k] += gap * weight, squares[k] += gap * (x[64 * i + k] - mean[k]);
        }
    }
    double *own = memset(parts[me], 0, sizeof parts[me]);
    each(k, 64) own[0] += count * mean[k], own[1] += squares[k] + (double)count * mean[k] * mean[k];
    barrier once {
        double sum = 0, square = 0;
        each(t, THREADS) sum += parts[t][0], square += parts[t][1];
        *y = (square - sum * sum / N) / N;
    }""",
)


@intent.kernel
def welford_by_rows(x: I.In[F, ("N", "D")], mean: I.Out[F, ("N",)], variance: I.Out[F, ("N",)]) -> None:
    ones = I.ones(x.shape, F)
    count, centre, squares = I.reduce((ones, x[:, :], ones * 0), 1, (0.0, 0.0, 0.0), _merged_moments)
    mean[:], variance[:] = centre, squares / count


_MOMENTS = in_c(
    "x[N][D] -> mean[N] variance[N]",
    """
    share(i, N) {
        vec sum = {0}, squares = {0};
        each(d, D / LANES) sum += at(x[i][d * LANES]);
        float centre = mean[i] = across(sum) / D;
        each(d, D / LANES) {
            __builtin_prefetch(&x[least(i + 1, N - 1)][d * LANES]);
            vec gap = at(x[i][d * LANES]) - centre;
            squares += gap * gap;
        }
        variance[i] = across(squares) / D;
    }""",
)


def _merged_weights(a: Any, b: Any) -> Any:
    top = I.maximum(a[0], b[0])
    return top, a[1] * I.exp(a[0] - top) + b[1] * I.exp(b[0] - top)


@intent.kernel
def online_softmax(x: I.In[F, ("N", "D")], y: I.Out[F, ("N", "D")]) -> None:
    top, total = I.reduce((x[:, :], I.ones(x.shape, F)), 1, (-1e30, 0.0), _merged_weights)
    y[:, :] = I.exp(x - top[:, None]) / total[:, None]


SOFTMAX_PEERS = (
    in_runtimes(Graph("x", "y = Softmax(x)"))
    | in_torch(partial(torch.softmax, dim=-1))
    | in_c(
        "x[N][D] -> y[N][D]",
        """
        share(i, N) {
            float top = x[i][0], total = 0;
            each(d, D) top = fmaxf(top, x[i][d]);
            each(d, D) total += y[i][d] = expf(x[i][d] - top);
            float scale = 1 / total;
            lanes(d, D) y[i][d] *= scale;
        }""",
    )
)


def entries(settings: Settings) -> Iterator[Entry]:
    n, entry = settings.size, partial(Entry, is_memory_bound=True)
    long = n(1 << 24)
    vector = partial(normal, (long,))
    yield entry(f"greatest magnitude of {long}", greatest_magnitude, vector, _GREATEST_MAGNITUDE)
    yield entry(f"Welford's variance of {long}", welford, vector, _WELFORD | in_jax(jnp.var))
    yield entry(
        f"Welford's moments by rows, {n(8192)} x 2048", welford_by_rows, partial(normal, (n(8192), 2048)), _MOMENTS
    )
    yield entry(f"online softmax, {n(1024)} x 4096", online_softmax, partial(normal, (n(1024), 4096)), SOFTMAX_PEERS)
