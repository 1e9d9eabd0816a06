"""The seventh set."""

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
from benchmarks.peers.problem import in_numpy_by_rows
from benchmarks.suite.entry import Entry

F = I.f32
Vector, Rows = I.In[F, ("N",)], I.In[F, ("B", "N")]


@intent.kernel
def opened(image: Rows, y: I.Out[F, ("B", "N")]) -> None:
    """Two erosions and two dilations by a cross, with zeros around."""
    u = image[:, :]
    for pick in (I.minimum, I.minimum, I.maximum, I.maximum):
        p = I.pad(u, 1)
        u = pick(pick(pick(p[:-2, 1:-1], p[2:, 1:-1]), pick(p[1:-1, :-2], p[1:-1, 2:])), u)
    y[:, :] = u


_OPENED = in_c(
    "x[H][W] -> y[H][W]",
    """
    static float spare[H][W];
    static const float zeros[W];
    #define cell(f, l, r) f(f(f(up[j], down[j]), f(l, r)), row[j])
    #define step(f, from, to) share(i, H) { \\
        const float *up = i ? from[i - 1] : zeros, *row = from[i], *down = i < H - 1 ? from[i + 1] : zeros; \\
        each(j, 1) to[i][j] = cell(f, 0, row[1]); \\
        _Pragma("omp simd") for (long j = 1; j < W - 1; j++) to[i][j] = cell(f, row[j - 1], row[j + 1]); \\
        for (long j = W - 1; j < W; j++) to[i][j] = cell(f, row[j - 1], 0); }
    step(fminf, x, spare) step(fminf, spare, y) step(fmaxf, y, spare) step(fmaxf, spare, y)""",
)


@intent.kernel
def quartile_ranges(x: Rows, y: I.Out[F, ("B",)]) -> None:
    ranked = I.sort(x[:, :])
    y[:] = ranked[:, 3 * x.shape[1] // 4] - ranked[:, x.shape[1] // 4]


def _quartiles_in_numpy(x: Any, y: Any) -> None:
    ranked = np.sort(x)
    y[:] = ranked[:, 3 * x.shape[1] // 4] - ranked[:, x.shape[1] // 4]


@intent.kernel
def tracked(z: Rows, y: I.Out[F, ("B", "N")]) -> None:
    """A Kalman filter of place and speed."""
    for b in I.parallel(z.shape[0]):
        place, speed, pp, pv, vv = (I.cast(own, F) for own in (0, 0, 1, 0, 1))
        for t in range(z.shape[1]):
            place, pp, pv, vv = place + speed, pp + 2 * pv + vv + 0.01, pv + vv, vv + 0.01
            share, gap = 1 / (pp + 1), z[b, t] - place
            place, speed = place + pp * share * gap, speed + pv * share * gap
            pp, pv, vv = pp * share, pv * share, vv - pv * pv * share
            y[b, t] = place


_TRACKED = in_c(
    "z[B][N] -> y[B][N]",
    """
    float first[N], second[N], pp = 1, pv = 0, vv = 1;
    each(t, N) {
        pp += 2 * pv + vv + 0.01f, pv += vv, vv += 0.01f;
        float share = 1 / (pp + 1);
        vv -= pv * pv * share, first[t] = pp *= share, second[t] = pv *= share;
    }
    share(block, B / 4) {
        float place[4] = {0}, speed[4] = {0};
        each(t, N) unrolled(r, 4) {
            float gap = z[4 * block + r][t] - (place[r] += speed[r]);
            y[4 * block + r][t] = place[r] += first[t] * gap, speed[r] += second[t] * gap;
        }
    }""",
)


@intent.kernel
def code_distances(tables: I.In[F, ("Q", "M", 16)], codes: I.In[I.u8, ("M", "N")], y: I.Out[F, ("Q", "N")]) -> None:
    """To vectors that are stored as codes of four bits."""
    for q in I.parallel(tables.shape[0]):
        y[q] = tables[q, I.arange(codes.shape[0])[:, None], codes[:, :] & 15].sum(0)


_CODE_DISTANCES = in_c(
    "tables[Q][M][K] codes[M][N] -> y[Q][N]",
    """
    share(block, N / 256) {
        ivec own[M][256 / LANES];
        each(m, M) lanes(k, 256) ((int *)own[m])[k] = codes[m][256 * block + k] & 15;
        each(q, Q) each(v, 256 / LANES) {
            vec total = {0};
            unrolled(m, M) total += __builtin_shuffle(at(tables[q][m][0]), at(tables[q][m][K - LANES]), own[m][v]);
            at(y[q][256 * block + v * LANES]) = total;
        }
    }""",
)


@intent.kernel
def normals(corners: I.In[F, ("V", 3)], faces: I.In[I.i32, ("N", 3)], y: I.Out[F, ("N", 3)]) -> None:
    first = corners[faces[:, 0]]
    a, b = corners[faces[:, 1]] - first, corners[faces[:, 2]] - first
    across = I.stack([a[:, i] * b[:, j] - a[:, j] * b[:, i] for i, j in ((1, 2), (2, 0), (0, 1))], 1)
    y[:, :] = across * I.rsqrt((across * across).sum(1, keepdims=True) + 1e-3)


_NORMALS = in_c(
    "x[V][D] faces[N][D] -> y[N][D]",
    """
    share(n, N) {
        float a[D], b[D], c[D], square = 1e-3f;
        unrolled(d, D) a[d] = x[faces[n][1]][d] - x[faces[n][0]][d], b[d] = x[faces[n][2]][d] - x[faces[n][0]][d];
        unrolled(d, D) c[d] = a[(d + 1) % D] * b[(d + 2) % D] - a[(d + 2) % D] * b[(d + 1) % D], square += c[d] * c[d];
        unrolled(d, D) y[n][d] = c[d] / sqrtf(square);
    }""",
)


@intent.kernel
def focal_loss(logits: Rows, labels: I.In[I.i32, ("B",)], y: I.Out[F, ("B",)]) -> None:
    signed = I.select(labels[:][:, None] == I.arange(logits.shape[1]), -logits[:, :], logits[:, :])
    y[:] = (I.sigmoid(signed) ** 2 * I.softplus(signed)).sum(1)


def _focal_loss_in_jax(logits: Any, labels: Any) -> Any:
    signed = jnp.where(labels[:, None] == jnp.arange(logits.shape[1]), -logits, logits)
    return (jax.nn.sigmoid(signed) ** 2 * jax.nn.softplus(signed)).sum(1)


_FOCAL_GRADIENTS = in_c(
    "x[B][N] labels[B] dy[B] -> y[B] dx[B][N]",
    """
    #define terms float s = k == labels[b] ? -x[b][k] : x[b][k], e = expf(-fabsf(s)), \\
        p = (s > 0 ? 1 : e) / (1 + e), soft = fmaxf(s, 0) + logf(1 + e)
    share(b, B) {
        float total = 0;
        for (int k = 0; k < N; k++) { terms; total += p * p * soft; }
        y[b] = total;
    }
    share(b, B) for (int k = 0; k < N; k++) {
        terms;
        dx[b][k] = (k == labels[b] ? -dy[b] : dy[b]) * p * p * (2 * (1 - p) * soft + p);
    }""",
)


@intent.kernel
def longest_rises(x: Rows, y: I.Out[I.i32, ("B",)]) -> None:
    """The longest run of rising values in each row."""
    for b in I.parallel(x.shape[0]):
        run, best = 0, 0
        for t in range(1, x.shape[1]):
            run = run + 1 if x[b, t] > x[b, t - 1] else 0
            best = max(best, run)
        y[b] = best


def _rises_in_numba(x: Any, y: Any) -> None:
    for b in numba.prange(len(x)):
        run = best = 0
        for t in range(1, x.shape[1]):
            run = (run + 1) * (x[b, t] > x[b, t - 1])
            best = max(best, run)
        y[b] = best


_RISES = in_c(
    "x[B][N] -> y[B]",
    """
    share(block, B / 4) {
        int run[4] = {0}, best[4] = {0};
        for (long t = 1; t < N; t++) unrolled(r, 4) {
            run[r] = run[r] + 1 & -(x[4 * block + r][t] > x[4 * block + r][t - 1]);
            best[r] = run[r] > best[r] ? run[r] : best[r];
        }
        memcpy(y + 4 * block, best, sizeof best);
    }""",
)


@intent.kernel
def correlations(x: Rows, y: I.Out[F, ("B", 32)]) -> None:
    """Of each series with itself, at 32 lags."""
    centred, count = x - x.mean(1, keepdims=True), x.shape[1] - 31
    y[:, :] = (centred[:, None, :count] * centred[:, I.arange(32)[:, None] + I.arange(count)]).mean(2)


_CORRELATIONS = in_c(
    "x[B][N] -> y[B][K]",
    """
    share(b, B) {
        aligned float own[N];
        float mean = 0;
        each(t, N) mean += x[b][t] / N;
        lanes(t, N) own[t] = x[b][t] - mean;
        for (long lag = 0; lag < K; lag += 8) {
            float totals[8] = {0};
            each(t, N - 31) unrolled(k, 8) totals[k] += own[t] * own[t + lag + k];
            each(k, 8) y[b][lag + k] = totals[k] / (N - 31);
        }
    }""",
)


@intent.kernel
def grouped_products(
    x: I.In[F, ("N", "D")], w: I.In[F, ("E", "D", "H")], starts: I.In[I.i32, ("R",)], y: I.Out[F, ("N", "H")]
) -> None:
    for e in I.parallel(w.shape[0]):
        rows = I.domain(starts[e], starts[e + 1])
        y[rows] = I.maximum(x[rows] @ w[e], 0.0)


def _grouped_in_torch(x: Any, w: Any, starts: Any) -> Any:
    y, ends = x.new_empty(len(x), w.shape[2]), starts.tolist()
    for own, begin, end in zip(w, ends, ends[1:]):
        torch.mm(x[begin:end], own, out=y[begin:end]).relu_()
    return y


def _experts(tokens: int) -> list[jax.Array]:
    starts = np.concatenate([[0], np.sort(integers(tokens, 15)), [tokens]])
    return [*normal((tokens, 256), (16, 256, 256)), jnp.asarray(starts, jnp.int32)]


@intent.kernel
def enlarged(x: I.In[F, ("B", "H", "W")], y: I.Out[F, ("B", "P", "Q")]) -> None:
    """Bilinear, with the corners aligned."""
    v = x[...]
    for axis in (1, 2):
        place = I.cast(I.arange(y.shape[axis]), F) * ((x.shape[axis] - 1) / (y.shape[axis] - 1))
        low = I.minimum(I.cast(place, I.i32), x.shape[axis] - 2)
        a, b = (v[:, own] if axis == 1 else v[:, :, own] for own in (low, low + 1))
        v = a + (b - a) * (place - low).reshape(-1, *[1] * (2 - axis))
    y[...] = v


_ENLARGED = in_c(
    "x[B][H][W] -> y[B][P][Q]",
    """
    share(b, B) {
        aligned float wide[H][Q];
        each(i, H) _Pragma("omp simd") for (int j = 0; j < Q; j++) {
            float place = j * ((W - 1.f) / (Q - 1));
            int low = least((int)place, W - 2);
            wide[i][j] = x[b][i][low] + (x[b][i][low + 1] - x[b][i][low]) * (place - low);
        }
        each(i, P) {
            float place = i * ((H - 1.f) / (P - 1));
            int low = least((int)place, H - 2);
            lanes(j, Q) y[b][i][j] = wide[low][j] + (wide[low + 1][j] - wide[low][j]) * (place - low);
        }
    }""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(f"opening of {n(1024)} x 1024", opened, partial(normal, (n(1024), 1024)), _OPENED, tolerance=0)
    yield Entry(
        f"quartile ranges of {n(2048)} rows of 1000",
        quartile_ranges,
        partial(normal, (n(2048), 1000)),
        in_numpy_by_rows(_quartiles_in_numpy),
    )
    yield Entry(f"tracking {n(2048)} series of 1000", tracked, partial(normal, (n(2048), 1000)), _TRACKED)
    yield Entry(
        f"distances to {n(65536)} coded vectors",
        code_distances,
        lambda: [*normal((32, 16, 16)), integers(16, 16, n(65536), dtype=np.uint8)],
        _CODE_DISTANCES,
    )
    yield Entry(
        f"normals of {n(400000)} triangles",
        normals,
        lambda: [*normal((n(50000), 3)), integers(n(50000), n(400000), 3)],
        _NORMALS,
    )
    yield Entry(
        f"focal loss of {n(32768)} x 80",
        focal_loss,
        lambda: [*normal((n(32768), 80)), integers(80, n(32768))],
        gradients=1,
        gradient_peers=_FOCAL_GRADIENTS | in_jax(_focal_loss_in_jax),
    )
    yield Entry(
        f"longest rises of {n(2048)} series",
        longest_rises,
        partial(normal, (n(2048), 2000)),
        _RISES | in_numba(_rises_in_numba),
    )
    yield Entry(f"autocorrelations of {n(1024)} series", correlations, partial(normal, (n(1024), 2047)), _CORRELATIONS)
    yield Entry(
        f"16 experts on {n(8192)} tokens", grouped_products, partial(_experts, n(8192)), in_torch(_grouped_in_torch)
    )
    resized = partial(functional.interpolate, size=(160, 160), mode="bilinear", align_corners=True)
    yield Entry(
        f"enlarging {n(128)} planes",
        enlarged.options(dims={"P": 160, "Q": 160}),
        partial(normal, (n(128), 72, 72)),
        _ENLARGED | in_torch(lambda x: resized(x[None])[0]),
    )
