"""Running sums, scans and recurrent layers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

import intent
import intent.language as I
from benchmarks.harness import Settings, normal
from benchmarks.peers import in_jax, in_torch
from benchmarks.peers.jits import in_numba, numba
from benchmarks.peers.plain_c import in_c
from benchmarks.suite.entry import Entry

F = I.f32
Matrix = I.In[F, ("N", "D")]

_IN_REGISTERS = """
    ivec lane;
    unrolled(k, LANES) lane[k] = k;
    #define rounds(by) _Pragma("GCC unroll 4") for (int by = 1; by < LANES; by *= 2)
    #define shifted(v, by, fill) ({ vec edge = (vec){0} + fill; __builtin_shuffle(edge, v, lane + (LANES - by)); })
    #define last(v) __builtin_shuffle(v, (ivec){0} + (LANES - 1))
    #define summed(v) ({ vec own = v; rounds(by) own += shifted(own, by, 0); own; })
    #define greater(a, b) ({ vec p = a, q = b; lanes(k, LANES) p[k] = fmaxf(p[k], q[k]); p; })
"""
"""A scan of one vector, in as many rounds as its lanes have bits."""


@intent.kernel
def running_sum(x: I.In[F, ("N",)], y: I.Out[F, ("N",)]) -> None:
    y[:] = I.cumsum(x[:], 0)


_RUNNING_SUM = in_c(
    "x[N] -> y[N]",
    _IN_REGISTERS
    + """
    static float totals[THREADS];
    long first = me * (N / LANES) / THREADS * LANES, end = (me + 1) * (N / LANES) / THREADS * LANES;
    vec carry = {0};
    if (me < THREADS - 1) {
        for (long i = first; i < end; i += LANES) carry += at(x[i]);
        totals[me] = across(carry), carry = (vec){0};
    }
    barrier
    each(t, me) carry += totals[t];
    for (long i = first; i < end; i += LANES) {
        vec sums = summed(at(x[i]));
        at(y[i]) = carry + sums, carry += last(sums);
    }""",
)


def _composed(first: Any, second: Any) -> Any:
    return first[0] * second[0], first[1] * second[0] + second[1]


@intent.kernel
def long_recurrence(keep: I.In[F, ("N",)], x: I.In[F, ("N",)], h: I.Out[F, ("N",)]) -> None:
    h[:] = I.scan((keep[:], x[:]), 0, (1.0, 0.0), _composed)[1]


_LONG_RECURRENCE = in_c(
    "keep[N] x[N] -> h[N]",
    _IN_REGISTERS
    + """
    // The threads take neighbouring blocks, scan them from 0, and add what enters while they are in the cache.
    enum { BLOCK = 16384 };
    static float ends[2][THREADS][2];
    aligned float kept[BLOCK];
    float state = 0;
    each(turn, (N + BLOCK * THREADS - 1) / (BLOCK * THREADS)) {
        long first = (turn * THREADS + me) * BLOCK, count = least(BLOCK, N - first);
        vec scale = (vec){0} + 1, carry = {0};
        for (long i = 0; i < count; i += LANES) {
            vec a = at(keep[first + i]), b = at(x[first + i]);
            rounds(by) b += a * shifted(b, by, 0), a *= shifted(a, by, 1);
            at(h[first + i]) = a * carry + b, at(kept[i]) = a * scale;
            carry = last(a) * carry + last(b), scale *= last(a);
        }
        ends[turn % 2][me][0] = scale[0], ends[turn % 2][me][1] = carry[0];
        barrier
        each(t, THREADS) {
            if (t == me) lanes(i, count) h[first + i] += kept[i] * state;
            state = state * ends[turn % 2][t][0] + ends[turn % 2][t][1];
        }
    }""",
)


def _decays(length: int) -> list[jax.Array]:
    gates, x = normal((length,), (length,))
    return [jax.nn.sigmoid(gates + 3), x]


@intent.kernel
def drawdown(x: I.In[F, ("B", "T")], y: I.Out[F, ("B", "T")]) -> None:
    level = I.cumsum(x[:, :], 1)
    y[:, :] = I.cummax(level, 1) - level


def _drawdown_in_numba(x: Any, y: Any) -> None:
    for b in numba.prange(len(x)):
        level, peak = numba.float32(0), x[b, 0]
        for t in range(x.shape[1]):
            level += x[b, t]
            peak = max(peak, level)
            y[b, t] = peak - level


_DRAWDOWN = in_c(
    "x[B][T] -> y[B][T]",
    _IN_REGISTERS
    + """
    share(b, B) {
        vec carry = {0}, peak = (vec){0} + x[b][0];
        for (long t = 0; t < T; t += LANES) {
            vec sums = summed(at(x[b][t])), level = carry + sums, high = level;
            rounds(by) high = greater(high, shifted(high, by, -1e30f));
            at(y[b][t]) = greater(peak, high) - level;
            carry += last(sums), peak = greater(peak, last(high));
        }
    }""",
)


@intent.kernel
def linear_recurrence(
    gates: I.In[F, ("B", "T", "D")], x: I.In[F, ("B", "T", "D")], h: I.Out[F, ("B", "T", "D")]
) -> None:
    h[...] = I.scan((I.sigmoid(gates[...]), x[...]), 1, (1.0, 0.0), _composed)[1]


_LINEAR_RECURRENCE = """
    static const float zeros[D];
    share(b, B) each(t, T) {
        const float *before = t ? h[b][t - 1] : zeros;
        lanes(d, D) h[b][t][d] = before[d] / (1 + expf(-gates[b][t][d])) + x[b][t][d];
    }"""
_LINEAR_RECURRENCE_BACKWARD = """
    share(b, B) {
        aligned float later[D] = {0};
        for (long t = T - 1; t >= 0; t--) {
            const float *before = t ? h[b][t - 1] : zeros;
            lanes(d, D) {
                float gate = 1 / (1 + expf(-gates[b][t][d])), slope = dx[b][t][d] = later[d] + dh[b][t][d];
                later[d] = slope * gate, dgates[b][t][d] = slope * gate * (1 - gate) * before[d];
            }
        }
    }"""


@intent.kernel
def elman(w: I.In[F, ("D", "D")], x: I.In[F, ("B", "T", "D")], states: I.Out[F, ("B", "T", "D")]) -> None:
    h = I.zeros((x.shape[0], x.shape[2]), F)
    for t in I.domain(0, x.shape[1]):
        h = I.tanh(h @ w / 16 + x[:, t, :])
        states[:, t, :] = h


def _elman_in_jax(w: Any, x: Any) -> Any:
    def step(h: Any, own: Any) -> Any:
        return (jnp.tanh(h @ w / 16 + own),) * 2

    return jax.lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def _elman_in_torch(w: Any, x: Any) -> Any:
    states = [torch.zeros_like(x[:, 0])]
    for own in x.unbind(1):
        states.append(torch.addmm(own, states[-1], w, alpha=1 / 16).tanh())
    return torch.stack(states[1:], 1)


_ELMAN = in_c(
    "w[D][D] x[B][T][D] -> h[B][T][D]",
    """
    enum { ROWS = 4, WIDE = LANES == 16 ? 4 : 2 };
    share(block, B / ROWS) {
        aligned float state[ROWS][D] = {0}, mixed[ROWS][D];
        each(t, T) {
            for (long j = 0; j < D; j += WIDE * LANES) {
                vec sums[ROWS][WIDE] = {0};
                each(k, D) unrolled(r, ROWS) unrolled(v, WIDE) sums[r][v] += state[r][k] * at(w[k][j + v * LANES]);
                unrolled(r, ROWS) unrolled(v, WIDE) at(mixed[r][j + v * LANES]) = sums[r][v];
            }
            each(r, ROWS) lanes(d, D) h[block * ROWS + r][t][d] = state[r][d] =
                tanhf(mixed[r][d] / 16 + x[block * ROWS + r][t][d]);
        }
    }""",
)


@intent.kernel
def chunked_state(x: I.In[F, ("N", 64)], y: I.Out[F, ("N", 64)]) -> None:
    length, state = x.shape[0], I.zeros((64, 64), F)
    for start in range(0, length, 64):
        rows = I.domain(start, min(start + 64, length))
        y[rows] = x[rows] @ state
        state = state + x[rows].T @ x[rows] / length


def _chunked_state(xp: Any, x: Any) -> Any:
    chunks = xp.concatenate([x, xp.zeros((-len(x) % 64, 64))]).reshape(-1, 64, 64)
    grams = chunks.mT @ chunks / len(x)
    return (chunks @ (xp.cumsum(grams, 0) - grams)).reshape(-1, 64)[: len(x)]


_CHUNKED_STATE = in_c(
    "x[N][D] -> y[N][D]",
    """
    // Each thread owns some columns of the state.
    enum { ROWS = LANES / 2 };
    share(part, 2) for (long j = part * D / 2; j < (part + 1) * D / 2; j += 2 * LANES) {
        vec state[D][2] = {0};
        for (long first = 0; first < N; first += 64) {
            long end = least(first + 64, N);
            for (long i = first; i < end; i += ROWS) {
                vec sums[ROWS][2] = {0};
                each(k, D) unrolled(r, ROWS) unrolled(v, 2) sums[r][v] += x[i + r][k] * state[k][v];
                unrolled(r, ROWS) unrolled(v, 2) at(y[i + r][j + v * LANES]) = sums[r][v];
            }
            for (long k = 0; k < D; k += ROWS) {
                vec sums[ROWS][2] = {0};
                for (long i = first; i < end; i++)
                    unrolled(r, ROWS) unrolled(v, 2) sums[r][v] += x[i][k + r] * at(x[i][j + v * LANES]);
                unrolled(r, ROWS) unrolled(v, 2) state[k + r][v] += sums[r][v] / (float)N;
            }
        }
    }""",
)


@intent.kernel
def composited(density: Matrix, colour: Matrix, y: I.Out[F, ("N",)]) -> None:
    depth = abs(density[...]) / 50
    y[:] = (I.exp(depth - I.cumsum(depth, 1)) * (1 - I.exp(-depth)) * colour).sum(1)


_RAY = """
    aligned float padded[16 + D];
    float *light = padded + 15;
    vec carry = {0};
    for (long d = 0; d < D; d += LANES) {
        vec sums = summed(greater(at(density[i][d]), -at(density[i][d])) * -0.02f);
        at(light[d + 1]) = carry + sums, carry += last(sums);
    }
    light[0] = 1;
    lanes(d, D) light[d + 1] = expf(light[d + 1]);
    float total = 0;
    each(d, D) total += (light[d] - light[d + 1]) * colour[i][d];
    y[i] = total;"""
_RAY_BACKWARD = """
    aligned float hidden[D];
    carry = (vec){0} + total;
    for (long d = 0; d < D; d += LANES) {
        vec weights = at(light[d]) - at(light[d + 1]), sums = summed(weights * at(colour[i][d]));
        at(dcolour[i][d]) = dy[i] * weights, at(hidden[d]) = carry - sums, carry -= last(sums);
    }
    lanes(d, D) ddensity[i][d] = copysignf(0.02f, density[i][d]) * dy[i] * (light[d + 1] * colour[i][d] - hidden[d]);"""


def entries(settings: Settings) -> Iterator[Entry]:
    n, bound = settings.size, partial(Entry, is_memory_bound=True)
    long = n(1 << 23)
    yield bound(
        f"running sum of {long}", running_sum, partial(normal, (long,)), _RUNNING_SUM | in_torch(lambda x: x.cumsum(0))
    )
    yield bound(f"linear recurrence of {long} steps", long_recurrence, partial(_decays, long), _LONG_RECURRENCE)
    yield Entry(
        f"drawdown of {n(1024)} series of 4096",
        drawdown,
        partial(normal, (n(1024), 4096)),
        _DRAWDOWN | in_numba(_drawdown_in_numba),
    )
    yield bound(
        f"gated linear recurrence, {n(2048)} steps",
        linear_recurrence,
        partial(normal, *[(4, n(2048), 512)] * 2),
        in_c("gates[B][T][D] x[B][T][D] -> h[B][T][D]", _LINEAR_RECURRENCE),
        gradients=2,
        gradient_peers=in_c(
            "gates[B][T][D] x[B][T][D] dh[B][T][D] -> h[B][T][D] dgates[B][T][D] dx[B][T][D]",
            _LINEAR_RECURRENCE + _LINEAR_RECURRENCE_BACKWARD,
        ),
    )
    theirs = in_jax(_elman_in_jax) | in_torch(_elman_in_torch)
    yield Entry(
        f"Elman network, {n(256)} steps of 64 x 128",
        elman,
        partial(normal, (128, 128), (64, n(256), 128)),
        _ELMAN | theirs,
        gradients=2,
        gradient_peers=theirs,
        flops=2 * n(256) * 64 * 128**2,
    )
    yield Entry(
        f"state carried over chunks, {n(20000)} rows",
        chunked_state,
        partial(normal, (n(20000), 64)),
        _CHUNKED_STATE | in_torch(partial(_chunked_state, torch)),
        flops=4 * n(20000) * 64**2,
    )
    yield Entry(
        f"compositing {n(30000)} rays",
        composited,
        partial(normal, *[(n(30000), 192)] * 2),
        in_c("density[N][D] colour[N][D] -> y[N]", f"{_IN_REGISTERS} share(i, N) {{ {_RAY} }}"),
        gradients=2,
        gradient_peers=in_c(
            "density[N][D] colour[N][D] dy[N] -> y[N] ddensity[N][D] dcolour[N][D]",
            f"{_IN_REGISTERS} share(i, N) {{ {_RAY} {_RAY_BACKWARD} }}",
        ),
    )
