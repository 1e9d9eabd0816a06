"""The third set."""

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
Vector, Rows = I.In[F, ("N",)], I.In[F, ("B", "N")]


@intent.kernel
def filtered(x: Rows, y: I.Out[F, ("B", "N")]) -> None:
    """A recursive filter of the second order."""
    for b in I.parallel(x.shape[0]):
        y[b, 0], y[b, 1] = x[b, 0], x[b, 1]
        for t in range(2, x.shape[1]):
            y[b, t] = 0.2 * x[b, t] + 0.3 * x[b, t - 1] + 0.1 * x[b, t - 2] + 0.6 * y[b, t - 1] - 0.2 * y[b, t - 2]


_FILTERED = in_c(
    "x[B][N] -> y[B][N]",
    """
    share(block, B / 4) {
        float (*in)[N] = x + 4 * block, (*out)[N] = y + 4 * block, last[4], older[4];
        unrolled(r, 4) older[r] = out[r][0] = in[r][0], last[r] = out[r][1] = in[r][1];
        for (long t = 2; t < N; t++) unrolled(r, 4) {
            out[r][t] = 0.2f * in[r][t] + 0.3f * in[r][t - 1] + 0.1f * in[r][t - 2] + 0.6f * last[r] - 0.2f * older[r];
            older[r] = last[r], last[r] = out[r][t];
        }
    }""",
)


@intent.kernel
def anomalies(mean: Vector, eccentricity: Vector, y: I.Out[F, ("N",)]) -> None:
    """Kepler's equation, by Newton's method."""
    for i in I.parallel(mean.shape[0]):
        angle = mean[i]
        for _ in range(100):
            step = (angle - eccentricity[i] * I.sin(angle) - mean[i]) / (1 - eccentricity[i] * I.cos(angle))
            angle -= step
            if abs(step) < 1e-5:
                break
        y[i] = angle


_ANOMALIES = in_c(
    "mean[N] e[N] -> y[N]",
    """
    share(block, N / 64) {
        float *m = mean + 64 * block, *own = e + 64 * block, *angle = memcpy(y + 64 * block, m, 256), worst = 1;
        for (int k = 0; k < 100 && worst >= 1e-5f; k++) {
            aligned float sines[64];
            worst = 0;
            lanes(i, 64) sines[i] = sinf(angle[i]);
            each(i, 64) {
                float step = (angle[i] - own[i] * sines[i] - m[i]) / (1 - own[i] * cosf(angle[i]));
                angle[i] -= step, worst = fmaxf(worst, fabsf(step));
            }
        }
    }""",
)


@intent.kernel
def box_blur(image: I.In[F, ("H", "W")], y: I.Out[F, ("P", "Q")]) -> None:
    i, j, k = I.arange(y.shape[0]), I.arange(y.shape[1]), I.arange(15)
    y[:, :] = image[(i[:, None] + k)[:, None, :, None], (j[:, None] + k)[None, :, None, :]].mean((2, 3))


_BOX_BLUR = in_c(
    "image[H][W] -> y[P][Q]",
    """
    share(i, P) {
        aligned float columns[W];
        lanes(j, W) { float sum = 0; unrolled(k, 15) sum += image[i + k][j]; columns[j] = sum; }
        lanes(j, Q) { float sum = 0; unrolled(k, 15) sum += columns[j + k]; y[i][j] = sum / 225; }
    }""",
)


@intent.kernel
def differing_bits(a: I.In[I.u8, ("N", "D")], b: I.In[I.u8, ("M", "D")], least: I.Out[I.i32, ("N",)]) -> None:
    bits = a[:, None, :] ^ b[None, :, :]
    bits = (bits & 0x55) + (bits >> 1 & 0x55)
    bits = (bits & 0x33) + (bits >> 2 & 0x33)
    least[:] = ((bits & 15) + (bits >> 4)).sum(2).min(1)


_DIFFERING_BITS = in_c(
    "a[N][D] b[M][D] -> y[N]",
    """
    share(i, N) {
        int best = 1 << 30;
        each(j, M) {
            int count = 0;
            unrolled(d, D / 8) count += __builtin_popcountl(((uint64_t *)a[i])[d] ^ ((uint64_t *)b[j])[d]);
            best = least(best, count);
        }
        y[i] = best;
    }""",
)


@intent.kernel
def segment_softmax(x: I.In[F, ("Z",)], starts: I.In[I.i32, ("R",)], y: I.Out[F, ("Z",)]) -> None:
    for s in I.parallel(starts.shape[0] - 1):
        own = I.domain(starts[s], starts[s + 1])
        weights = I.exp(x[own] - x[own].max())
        y[own] = weights / weights.sum()


_SEGMENT_SOFTMAX = in_c(
    "x[Z] starts[R] -> y[Z]",
    """
    share(s, R - 1) {
        long first = starts[s], count = starts[s + 1] - first;
        float top = x[first], total = 0;
        each(k, count) top = fmaxf(top, x[first + k]);
        each(k, count) total += y[first + k] = expf(x[first + k] - top);
        lanes(k, count) y[first + k] /= total;
    }""",
)


def _segments(count: int) -> list[jax.Array]:
    starts = jnp.asarray(np.concatenate([[0], np.cumsum(integers(120, count, low=1))]), jnp.int32)
    return [*normal((int(starts[-1]),)), starts]


@intent.kernel
def counts_of_pairs(x: Vector, y: Vector, counts: I.Out[I.i32, (64, 64)]) -> None:
    i, j = (I.clamp(I.cast(I.floor(own[:] * 8 + 32), I.i32), 0, 63) for own in (x, y))
    I.scatter_reduce(counts, (i, j), 1, "add")


_COUNTS_OF_PAIRS = in_c(
    "x[N] y[N] -> counts[K][K]",
    """
    static int parts[THREADS][K * K];
    memset(parts[me], 0, sizeof parts[me]);
    #define bin(v) (int)fminf(fmaxf(floorf((v) * 8 + 32), 0), 63)
    share(block, N / 256) {
        aligned int places[256];
        lanes(k, 256) places[k] = bin(x[256 * block + k]) * K + bin(y[256 * block + k]);
        each(k, 256) parts[me][places[k]]++;
    }
    share(i, K) each(j, K) { counts[i][j] = 0; unrolled(t, THREADS) counts[i][j] += parts[t][i * K + j]; }""",
)


@intent.kernel
def shortest_two_steps(lengths: I.In[F, ("N", "N")], y: I.Out[F, ("N", "N")]) -> None:
    y[:, :] = (lengths[:, :, None] + lengths[None, :, :]).min(1)


_SHORTEST_TWO_STEPS = in_c(
    "x[N][N] -> y[N][N]",
    """
    share(block, N / 4) for (long j = 0; j < N; j += 2 * LANES) {
        aligned float best[4][2 * LANES];
        unrolled(r, 4) lanes(c, 2 * LANES) best[r][c] = 1e30f;
        each(k, N) unrolled(r, 4) lanes(c, 2 * LANES) best[r][c] = fminf(best[r][c], x[4 * block + r][k] + x[k][j + c]);
        unrolled(r, 4) memcpy(&y[4 * block + r][j], best[r], sizeof best[r]);
    }""",
)


@intent.kernel
def quantised(x: Rows, levels: I.Out[I.i8, ("B", "N")], scales: I.Out[F, ("B",)]) -> None:
    scale = abs(x[:, :]).max(1) / 127
    levels[:, :], scales[:] = I.cast(I.round(x / scale[:, None]), I.i8), scale


_QUANTISED = in_c(
    "x[B][N] -> levels[B][N] scales[B]",
    """
    share(b, B) {
        float top = 0;
        each(k, N) top = fmaxf(top, fabsf(x[b][k]));
        float scale = scales[b] = top / 127;
        lanes(k, N) levels[b][k] = (int)rintf(x[b][k] / scale);
    }""",
)


@intent.kernel
def returns(rewards: Rows, ends: I.In[I.u8, ("B", "N")], y: I.Out[F, ("B", "N")]) -> None:
    """Discounted, from the end of each episode back."""
    later = I.zeros((rewards.shape[0],), F)
    for t in range(rewards.shape[1] - 1, -1, -1):
        later = rewards[:, t] + I.select(ends[:, t] > 0, 0.0, 0.99 * later)
        y[:, t] = later


_RETURNS = in_c(
    "rewards[B][N] ends[B][N] -> y[B][N]",
    """
    share(block, B / 4) {
        float later[4] = {0};
        for (long t = N - 1; t >= 0; t--) unrolled(r, 4) {
            long b = 4 * block + r;
            y[b][t] = later[r] = rewards[b][t] + (ends[b][t] ? 0 : 0.99f) * later[r];
        }
    }""",
)


@intent.kernel
def upsampled(x: I.In[F, ("B", "H", "W", "C")], y: I.Out[F, ("B", "P", "Q", "D")]) -> None:
    """A pixel shuffle: channels become blocks of two by two."""
    batch, height, width, _ = x.shape
    y[...] = I.transpose(x[...].reshape(batch, height, width, 2, 2, -1), (0, 1, 3, 2, 4, 5)).reshape(y.shape)


_UPSAMPLED = in_c(
    "x[B][H][W][C] -> y[B][P][Q][D]",
    "share(b, B) each(i, P) each(j, W) lanes(c, 2 * D) (&y[b][i][2 * j][0])[c] = x[b][i / 2][j][i % 2 * 2 * D + c];",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(f"filtering {n(512)} signals of 8000", filtered, partial(normal, (n(512), 8000)), _FILTERED)
    yield Entry(
        f"Kepler's equation for {n(1 << 20)} orbits",
        anomalies,
        lambda: [*normal((n(1 << 20),)), integers(80, n(1 << 20)).astype(jnp.float32) / 100],
        _ANOMALIES,
    )
    yield Entry(
        f"box blur of 15 x 15, {n(1024)} x 1024",
        box_blur.options(dims={"P": n(1024), "Q": 1024}),
        partial(normal, (n(1024) + 14, 1038)),
        _BOX_BLUR,
    )
    yield Entry(
        f"nearest of {n(2048, 2)} codes of 256 bits",
        differing_bits,
        lambda: list(integers(256, 2, n(2048, 2), 32, dtype=np.uint8)),
        _DIFFERING_BITS,
        tolerance=0,
    )
    yield Entry(f"softmax of {n(50000)} segments", segment_softmax, partial(_segments, n(50000)), _SEGMENT_SOFTMAX)
    yield Entry(
        f"histogram of {n(1 << 22)} pairs", counts_of_pairs, partial(normal, *[(n(1 << 22),)] * 2), _COUNTS_OF_PAIRS
    )
    side = max(n(512, 3), 32)
    yield Entry(
        f"shortest paths of two steps, {side} places",
        shortest_two_steps,
        partial(normal, (side, side)),
        _SHORTEST_TWO_STEPS,
    )
    yield Entry(
        f"quantising {n(2048)} rows of 2048", quantised, partial(normal, (n(2048), 2048)), _QUANTISED, tolerance=0.01
    )
    yield Entry(
        f"returns of {n(4096)} runs of 512 steps",
        returns,
        lambda: [*normal((n(4096), 512)), (integers(50, n(4096), 512) == 0).astype(jnp.uint8)],
        _RETURNS,
    )
    yield Entry(
        f"pixel shuffle, {n(16)} images",
        upsampled.options(dims={"P": 128, "Q": 128, "D": 12}),
        partial(normal, (n(16), 64, 64, 48)),
        _UPSAMPLED,
    )
