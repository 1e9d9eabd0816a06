"""Stencils and their time steps, convolutions and pooling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.nn import functional

import intent
import intent.language as I
from benchmarks.harness import Settings, normal
from benchmarks.peers import in_torch
from benchmarks.peers.jits import halide, halide_function, in_halide, in_numba, numba
from benchmarks.peers.plain_c import in_c
from benchmarks.peers.problem import empty
from benchmarks.peers.runtimes import Graph, in_runtimes
from benchmarks.suite.entry import Entry

F = I.f32
_STEPS, _FUSED_STEPS = 20, 4


@intent.kernel
def heat(u: I.InOut[F, ("H", "W")], steps: I.i32) -> None:
    for _ in range(steps):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


_HEAT = in_c(
    "u[H][W] -> y[H][W]",
    f"enum {{ STEPS = {_STEPS} }};"
    """
    // Each thread slides all the steps down its strip, and keeps the last four rows of each.
    static aligned float ring[THREADS][STEPS][4][W / 16 * 16 + 112];
    #define ROW(step, i) ((step) == 0 ? u[i] : (step) == STEPS ? y[i] : ring[me][step][(i) & 3] + 15)
    long first = me * H / THREADS, end = (me + 1) * H / THREADS;
    for (long front = first - STEPS; front < end + STEPS; front++) for (long step = 1; step <= STEPS; step++) {
        long i = front - step, margin = STEPS - step;
        if (i < 0 || i >= H || i < first - margin || i >= end + margin) continue;
        float *out = ROW(step, i);
        if (i == 0 || i == H - 1) { memcpy(out, u[i], sizeof u[i]); continue; }
        float *up = ROW(step - 1, i - 1), *row = ROW(step - 1, i), *down = ROW(step - 1, i + 1);
        lanes(j, W - 2) out[j + 1] = (up[j + 1] + down[j + 1] + row[j] + row[j + 2]) / 4;
        out[0] = row[0], out[W - 1] = row[W - 1];
    }""",
)


def _heat_in_halide(shape: tuple[int, int]) -> Callable[..., None]:
    """A few steps slide down each strip together, and two buffers take turns."""
    (H, W), u, (x, y, strip) = shape, halide.ImageParam(halide.Float(32), 2), map(halide.Var, ("x", "y", "strip"))
    steps = [halide.BoundaryConditions.repeat_edge(u, [halide.Range(0, W), halide.Range(0, H)])]
    for _ in range(_FUSED_STEPS):
        old, new = steps[-1], halide.Func()
        mean = (old[x, y - 1] + old[x, y + 1] + old[x - 1, y] + old[x + 1, y]) * 0.25
        new[x, y] = halide.select((x <= 0) | (x >= W - 1) | (y <= 0) | (y >= H - 1), old[x, y], halide.likely(mean))
        steps.append(new)
    last = steps[-1].bound(x, 0, W).bound(y, 0, H).split(y, strip, y, -(-H // 4)).parallel(strip).vectorize(x, 16)
    for step in steps[:-1]:
        step.store_at(last, strip).compute_at(last, y).vectorize(step.args()[0], 16)
    advance = halide_function(last, u)

    def run(u: Any, result: Any) -> None:
        buffers = result, empty(u)
        for left in reversed(range(_STEPS // _FUSED_STEPS)):
            advance(u, u := buffers[left % 2])

    return run


@intent.kernel
def heat_in_space(u: I.InOut[F, ("D", "H", "W")], steps: I.i32) -> None:
    for _ in range(steps):
        around = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
        u[1:-1, 1:-1, 1:-1] = (around + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:]) * 0.125 + u[1:-1, 1:-1, 1:-1] * 0.25


def _heat_in_space_in_numba(u: Any, y: Any) -> None:
    old, new, (D, H, W) = y, u.copy(), u.shape
    y[:] = u
    for _ in range(_STEPS):
        for k in numba.prange(D - 2):
            for i in range(H - 2):
                row, out = old[k + 1, i + 1], new[k + 1, i + 1]
                a, b, c, d = old[k, i + 1], old[k + 2, i + 1], old[k + 1, i], old[k + 1, i + 2]
                for j in range(W - 2):
                    around = a[j + 1] + b[j + 1] + c[j + 1] + d[j + 1] + row[j] + row[j + 2]
                    out[j + 1] = around * numba.float32(0.125) + row[j + 1] * numba.float32(0.25)
        old, new = new, old


_HEAT_IN_SPACE = in_c(
    "u[D][H][W] -> y[D][H][W]",
    f"enum {{ STEPS = {_STEPS} }};"
    """
    static aligned float other[D][H][W];
    share(k, D) memcpy(other[k], u[k], sizeof u[k]), memcpy(y[k], u[k], sizeof u[k]);
    each(step, STEPS) {
        float (*old)[H][W] = (STEPS - step) % 2 ? other : y, (*new)[H][W] = (STEPS - step) % 2 ? y : other;
        share(k, D - 2) each(i, H - 2) for (long start = 1; start < W - 1; start += LANES) {
            long j = least(start, W - 1 - LANES);
            float *row = old[k + 1][i + 1];
            vec around = at(old[k][i + 1][j]) + at(old[k + 2][i + 1][j]) + at(row[j - W]) + at(row[j + W]);
            at(new[k + 1][i + 1][j]) = (around + at(row[j - 1]) + at(row[j + 1])) * 0.125f + at(row[j]) * 0.25f;
        }
    }""",
)


@intent.kernel
def laplacian(u: I.In[F, ("H", "W")], out: I.Out[F, ("P", "Q")]) -> None:
    out[:, :] = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def _laplacian_in_halide(shape: tuple[int, int]) -> Callable[..., None]:
    u, out, x, y = halide.ImageParam(halide.Float(32), 2), halide.Func(), halide.Var(), halide.Var()
    out[x, y] = u[x + 1, y] + u[x + 1, y + 2] + u[x, y + 1] + u[x + 2, y + 1] - 4 * u[x + 1, y + 1]
    return halide_function(out.vectorize(x, 32).parallel(y, shape[0] // 4), u)


_LAPLACIAN = """
    share(i, P) lanes(j, Q)
        y[i][j] = u[i][j + 1] + u[i + 2][j + 1] + u[i + 1][j] + u[i + 1][j + 2] - 4 * u[i + 1][j + 1];"""
_LAPLACIAN_BACKWARD = """
    #define DY(i, j) ((i) >= 0 && (i) < P && (j) >= 0 && (j) < Q ? dy[i][j] : 0)
    share(i, H) each(j, W) {
        if (j == 2 && i >= 2 && i < P) {
            lanes(k, Q - 2)
                du[i][k + 2] = dy[i][k + 1] + dy[i - 2][k + 1] + dy[i - 1][k] + dy[i - 1][k + 2] - 4 * dy[i - 1][k + 1];
            j = Q;
        }
        du[i][j] = DY(i, j - 1) + DY(i - 2, j - 1) + DY(i - 1, j) + DY(i - 1, j - 2) - 4 * DY(i - 1, j - 1);
    }"""


@intent.kernel
def convolution(x: I.In[F, ("B", 34, 34, "C")], w: I.In[F, (3, 3, "C", "O")], y: I.Out[F, ("B", 32, 32, "O")]) -> None:
    y[...] = sum(x[:, i : i + 32, j : j + 32, :] @ w[i, j] for i in range(3) for j in range(3))


def _convolution_in_torch(x: Any, w: Any) -> Any:
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)).permute(0, 2, 3, 1)


_CONVOLUTION = Graph(
    "x w!",
    "planes = Transpose<perm=[0, 3, 1, 2]>(x) out = Conv(planes, w) y = Transpose<perm=[0, 2, 3, 1]>(out)",
    lambda x, w: (x, w.transpose(3, 2, 0, 1)),
)


@intent.kernel
def short_convolution(x: I.In[F, ("B", "T", "C")], w: I.In[F, (4, "C")], y: I.Out[F, ("B", "S", "C")]) -> None:
    mixed = sum(x[:, k : k + x.shape[1] - 3, :] * w[k] for k in range(4))
    y[...] = mixed * I.sigmoid(mixed)


_SHORT_CONVOLUTION = in_c(
    "x[B][T][C] w[K][C] -> y[B][S][C]",
    """
    share(b, B) each(t, S) lanes(c, C) {
        float mixed = 0;
        unrolled(k, K) mixed += x[b][t + k][c] * w[k][c];
        y[b][t][c] = mixed / (1 + expf(-mixed));
    }""",
)
_SHORT_CONVOLUTION_GRADIENTS = in_c(
    "x[B][T][C] w[K][C] dy[B][S][C] -> y[B][S][C] dx[B][T][C] dw[K][C]",
    """
    static aligned float parts[THREADS][K][C];
    memset(parts[me], 0, sizeof parts[me]);
    share(b, B) {
        memset(dx[b], 0, (K - 1) * sizeof dx[b][0]);
        each(t, S) lanes(c, C) {
            float mixed = 0;
            unrolled(k, K) mixed += x[b][t + k][c] * w[k][c];
            float gate = 1 / (1 + expf(-mixed)), slope = dy[b][t][c] * gate * (1 + mixed * (1 - gate));
            y[b][t][c] = mixed * gate;
            unrolled(k, K) parts[me][k][c] += slope * x[b][t + k][c];
            unrolled(k, K) dx[b][t + k][c] = slope * w[k][c] + (k < K - 1 ? dx[b][t + k][c] : 0);
        }
    }
    share(k, K) lanes(c, C) { dw[k][c] = 0; unrolled(t, THREADS) dw[k][c] += parts[t][k][c]; }""",
)


@intent.kernel
def max_pool(x: I.In[F, ("B", 64, 64, "C")], y: I.Out[F, ("B", 32, 32, "C")]) -> None:
    y[...] = x[...].reshape(x.shape[0], 32, 2, 32, 2, x.shape[3]).max((2, 4))


_MAX_POOL = in_c(
    "x[B][H][W][C] -> y[B][P][Q][C]",
    """
    share(b, B) each(i, P) each(j, Q) lanes(c, C) y[b][i][j][c] = fmaxf(
        fmaxf(x[b][2 * i][2 * j][c], x[b][2 * i][2 * j + 1][c]),
        fmaxf(x[b][2 * i + 1][2 * j][c], x[b][2 * i + 1][2 * j + 1][c]));""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    side = max(n(1000, 2), 40)
    yield Entry(
        f"heat equation, {_STEPS} steps of {side} x {side}",
        lambda u: heat(u, _STEPS),
        partial(normal, (side, side)),
        _HEAT | in_halide(_heat_in_halide),
        flops=4 * _STEPS * side**2,
    )
    yield Entry(
        f"heat equation, {_STEPS} steps of {n(120)} x 120 x 120",
        lambda u: heat_in_space(u, _STEPS),
        partial(normal, (n(120), 120, 120)),
        _HEAT_IN_SPACE | in_numba(_heat_in_space_in_numba),
        flops=8 * _STEPS * n(120) * 120**2,
    )
    side = n(3000, 2)
    yield Entry(
        f"Laplacian of {side} x {side}",
        laplacian.options(dims=dict.fromkeys("PQ", side - 2)),
        partial(normal, (side, side)),
        in_c("u[H][W] -> y[P][Q]", _LAPLACIAN) | in_halide(_laplacian_in_halide),
        gradients=1,
        gradient_peers=in_c("u[H][W] dy[P][Q] -> y[P][Q] du[H][W]", _LAPLACIAN + _LAPLACIAN_BACKWARD),
        is_memory_bound=True,
    )
    yield Entry(
        f"3 x 3 convolution, {n(32)} images of 64 channels",
        convolution,
        partial(normal, (n(32), 34, 34, 64), (3, 3, 64, 64)),
        in_runtimes(_CONVOLUTION) | in_torch(_convolution_in_torch),
        gradients=2,
        gradient_peers=in_torch(_convolution_in_torch),
        flops=2 * n(32) * 32 * 32 * 9 * 64 * 64,
    )
    yield Entry(
        f"depthwise convolution and SiLU, {n(2048)} tokens",
        short_convolution.options(dims={"S": n(2048)}),
        partial(normal, (4, n(2048) + 3, 1024), (4, 1024)),
        _SHORT_CONVOLUTION,
        gradients=2,
        gradient_peers=_SHORT_CONVOLUTION_GRADIENTS,
        is_memory_bound=True,
    )
    yield Entry(
        f"2 x 2 max pool, {n(32)} images",
        max_pool,
        partial(normal, (n(32), 64, 64, 64)),
        _MAX_POOL | in_torch(lambda x: functional.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)),
        is_memory_bound=True,
    )
