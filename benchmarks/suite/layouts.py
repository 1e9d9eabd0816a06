"""Transposes, and indices that wrap around."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import intent
import intent.language as I
from benchmarks.harness import Settings, normal
from benchmarks.peers import in_jax, in_torch
from benchmarks.peers.plain_c import in_c
from benchmarks.peers.runtimes import Graph, in_runtimes
from benchmarks.suite.entry import Entry

F = I.f32


@intent.kernel
def rotary(
    x: I.In[F, ("N", "H", 128)], cos: I.In[F, ("N", 128)], sin: I.In[F, ("N", 128)], y: I.Out[F, ("N", "H", 128)]
) -> None:
    d = I.arange(128)
    partner = x[:, :, (d + 64) % 128] * I.select(d < 64, -1.0, 1.0)
    y[...] = x * cos[:, None, :] + partner * sin[:, None, :]


_ROTARY = in_c(
    "x[N][H][D] c[N][D] s[N][D] -> y[N][H][D]",
    """
    share(n, N) each(h, H) lanes(d, 64) {
        y[n][h][d] = x[n][h][d] * c[n][d] - x[n][h][d + 64] * s[n][d];
        y[n][h][d + 64] = x[n][h][d + 64] * c[n][d + 64] + x[n][h][d] * s[n][d + 64];
    }""",
)


@intent.kernel
def periodic_difference(u: I.In[F, ("B", "N")], y: I.Out[F, ("B", "N")]) -> None:
    length = u.shape[1]
    i = I.arange(length)
    y[:, :] = u[:, (i + 1) % length] - u[:, (i - 1) % length]


_PERIODIC_DIFFERENCE = in_c(
    "u[B][N] -> y[B][N]",
    """
    share(b, B) {
        y[b][0] = u[b][1] - u[b][N - 1];
        lanes(i, N - 2) y[b][i + 1] = u[b][i + 2] - u[b][i];
        y[b][N - 1] = u[b][0] - u[b][N - 2];
    }""",
)


@intent.kernel
def transposed(x: I.In[F, ("B", "M", "N")], y: I.Out[F, ("B", "N", "M")]) -> None:
    y[...] = x[...].mT


_TRANSPOSED = in_c(
    "x[B][M][N] -> y[B][N][M]",
    """
    ivec low;
    unrolled(k, LANES) low[k] = k / 2 + k % 2 * LANES;
    enum { BAND = 32, BANDS = (N + BAND - 1) / BAND };
    share(item, B * BANDS) {
        long b = item / BANDS, first = item % BANDS * BAND;
        for (long m = 0; m < M; m += LANES) for (long n = first; n < least(first + BAND, N); n += LANES) {
            long i = least(m, M - LANES), j = least(n, N - LANES);
            vec rows[LANES], next[LANES];
            unrolled(k, LANES) rows[k] = at(x[b][i + k][j]);
            unrolled(round, __builtin_ctz(LANES)) {
                unrolled(k, LANES)
                    next[k] = __builtin_shuffle(rows[k / 2], rows[(k + LANES) / 2], low + (int)(k % 2 * LANES / 2));
                unrolled(k, LANES) rows[k] = next[k];
            }
            unrolled(k, LANES) at(y[b][j + k][i]) = rows[k];
        }
    }""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield Entry(
        f"rotary embedding, {n(2048)} tokens of 16 heads",
        rotary,
        partial(normal, (n(2048), 16, 128), *[(n(2048), 128)] * 2),
        _ROTARY,
        is_memory_bound=True,
    )
    yield Entry(
        f"periodic differences, {n(2048)} x 2000",
        periodic_difference,
        partial(normal, (n(2048), 2000)),
        _PERIODIC_DIFFERENCE,
        is_memory_bound=True,
    )
    peers = _TRANSPOSED | in_runtimes(Graph("x", "y = Transpose<perm=[0, 2, 1]>(x)"))
    peers |= in_torch(lambda x: x.mT.contiguous()) | in_jax(lambda x: x.mT)
    side = n(3000, 2)
    for name, shape in (
        (f"transpose of {side} x {side}", (1, side, side)),
        (f"transpose to channels last, {n(32)} images", (n(32), 64, 56 * 56)),
    ):
        yield Entry(name, transposed, partial(normal, shape), peers, is_memory_bound=True, tolerance=0)
