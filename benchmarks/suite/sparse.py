"""Sparse products, gathers, scatters and ragged groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import intent
import intent.language as I
from benchmarks.harness import Settings, integers, normal
from benchmarks.peers import in_inductor, in_jax, in_torch, prepared, tensors
from benchmarks.peers.jits import in_numba, numba
from benchmarks.peers.plain_c import in_c
from benchmarks.suite.entry import Entry

F = I.f32


def _starts(groups: int, limit: int) -> jax.Array:
    """Of groups whose lengths run from 1 to just under the `limit`."""
    return jnp.asarray(np.concatenate([[0], np.cumsum(integers(limit, groups, low=1))]), jnp.int32)


def _graph(rows: int, *width: int) -> list[jax.Array]:
    """About 16 entries a row."""
    entries = int((starts := _starts(rows, 32))[-1])
    return [*normal((entries,), (rows, *width)), starts, integers(rows, entries)]


@intent.kernel
def csr_vector(
    values: I.In[F, ("Z",)],
    x: I.In[F, ("N",)],
    starts: I.In[I.i32, ("R",)],
    columns: I.In[I.i32, ("Z",)],
    y: I.Out[F, ("N",)],
) -> None:
    for row in I.parallel(y.shape[0]):
        own = I.domain(starts[row], starts[row + 1])
        y[row] = (values[own] * x[columns[own]]).sum()


def _csr_vector_in_numba(values: Any, x: Any, starts: Any, columns: Any, y: Any) -> None:
    for row in numba.prange(len(y)):
        total = np.float32(0)
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            total += values[k] * x[np.uint32(columns[k])]
        y[row] = total


_CSR_VECTOR = in_c(
    "values[Z] x[N] starts[R] columns[Z] -> y[N]",
    """
    share(row, N) {
        float total = 0;
        for (long k = starts[row]; k < starts[row + 1]; k++) total += values[k] * x[columns[k]];
        y[row] = total;
    }""",
)
_CSR_VECTOR_GRADIENTS = in_c(
    "values[Z] x[N] starts[R] columns[Z] dy[N] -> y[N] dvalues[Z] dx[N]",
    """
    static float parts[THREADS][N];
    memset(parts[me], 0, sizeof parts[me]);
    share(row, N) {
        float total = 0;
        for (long k = starts[row]; k < starts[row + 1]; k++) {
            total += values[k] * x[columns[k]];
            dvalues[k] = dy[row] * x[columns[k]];
            parts[me][columns[k]] += dy[row] * values[k];
        }
        y[row] = total;
    }
    share(i, N) { dx[i] = 0; unrolled(t, THREADS) dx[i] += parts[t][i]; }""",
)


@intent.kernel
def csr_matrix(
    values: I.In[F, ("Z",)],
    x: I.In[F, ("N", "D")],
    starts: I.In[I.i32, ("R",)],
    columns: I.In[I.i32, ("Z",)],
    y: I.Out[F, ("N", "D")],
) -> None:
    for row in I.parallel(y.shape[0]):
        own = I.domain(starts[row], starts[row + 1])
        y[row] = values[own] @ x[columns[own]]


_CSR_MATRIX = in_c(
    "values[Z] x[N][D] starts[R] columns[Z] -> y[N][D]",
    """
    share(row, N) {
        vec total[D / LANES] = {0};
        for (long k = starts[row]; k < starts[row + 1]; k++) {
            fetch(x[columns[least(k + 16, Z - 1)]]);
            unrolled(d, D / LANES) total[d] += values[k] * at(x[columns[k]][d * LANES]);
        }
        unrolled(d, D / LANES) at(y[row][d * LANES]) = total[d];
    }""",
)


def _csr_as_bags(values: Any, x: Any, starts: Any, columns: Any) -> Any:
    return functional.embedding_bag(columns, x, starts, mode="sum", per_sample_weights=values, include_last_offset=True)


def _torch_csr(*arrays: Any) -> Callable[[], Any]:
    values, x, starts, columns = tensors(*arrays)
    matrix = torch.sparse_csr_tensor(starts, columns, values, (len(x), len(x)), check_invariants=False)
    return lambda: matrix @ x


@intent.kernel
def embedding_bag(table: I.In[F, ("V", "D")], words: I.In[I.i32, ("B", "L")], y: I.Out[F, ("B", "D")]) -> None:
    y[:, :] = table[words[:, :]].mean(1)


_BAGS = """
    share(b, B) {
        vec total[D / LANES] = {0};
        each(k, L) {
            fetch(table[words[least(b + 1, B - 1)][k]]);
            unrolled(d, D / LANES) total[d] += at(table[words[b][k]][d * LANES]);
        }
        unrolled(d, D / LANES) at(y[b][d * LANES]) = total[d] / (float)L;
    }"""
_BAGS_BACKWARD = """
    long first = me * V / THREADS, end = (me + 1) * V / THREADS;
    memset(dtable[first], 0, (end - first) * sizeof dtable[0]);
    each(b, B) {
        int own[L], count = 0;
        each(k, L) own[count] = words[b][k], count += (words[b][k] >= first) & (words[b][k] < end);
        each(k, count) fetch(dtable[own[k]]);
        each(k, count) lanes(d, D) dtable[own[k]][d] += dy[b][d] / L;
    }"""


@intent.kernel
def segment_sum(x: I.In[F, ("N", "D")], segments: I.In[I.i32, ("N",)], y: I.Out[F, (512, "D")]) -> None:
    I.scatter_reduce(y, (segments[:], slice(None)), x[:, :], "add")


_SEGMENT_SUM = in_c(
    "x[N][D] segments[N] -> y[S][D]",
    """
    static aligned float parts[THREADS][S][D];
    memset(parts[me], 0, sizeof parts[me]);
    share(i, N) lanes(d, D) parts[me][segments[i]][d] += x[i][d];
    share(s, S) lanes(d, D) { y[s][d] = 0; unrolled(t, THREADS) y[s][d] += parts[t][s][d]; }""",
)


@intent.kernel
def histogram(x: I.In[I.i32, ("N",)], counts: I.Out[I.i32, (256,)]) -> None:
    I.scatter_reduce(counts, x[:], 1, "add")


_HISTOGRAM = in_c(
    "x[N] -> counts[S]",
    """
    static aligned int parts[THREADS][4][S];
    memset(parts[me], 0, sizeof parts[me]);
    share(i, N / 4) unrolled(k, 4) parts[me][k][x[4 * i + k]]++;
    share(s, S) { counts[s] = 0; each(t, THREADS) each(k, 4) counts[s] += parts[t][k][s]; }""",
)


def _triples(entities: Any, relations: Any, triples: Any) -> Any:
    gap = entities[triples[:, 0]] + relations[triples[:, 1] % relations.shape[0]] - entities[triples[:, 2]]
    return abs(gap).sum(1)


@intent.kernel
def triple_scores(
    entities: I.In[F, ("N", "D")],
    relations: I.In[F, ("R", "D")],
    triples: I.In[I.i32, ("E", 3)],
    y: I.Out[F, ("E",)],
) -> None:
    y[:] = _triples(entities, relations, triples)


_TRIPLES = in_c(
    "x[N][D] r[R][D] triples[E][K] -> y[E]",
    """
    share(e, E) {
        int *own = triples[e], *later = triples[least(e + 8, E - 1)];
        fetch(x[later[0]]); fetch(x[later[2]]);
        float total = 0;
        each(d, D) total += fabsf(x[own[0]][d] + r[own[1] % R][d] - x[own[2]][d]);
        y[e] = total;
    }""",
)
_TRIPLES_GRADIENTS = in_c(
    "x[N][D] r[R][D] triples[E][K] dy[E] -> y[E] dx[N][D] dr[R][D]",
    """
    static aligned float parts[THREADS][N + R][D];
    memset(parts[me], 0, sizeof parts[me]);
    share(e, E) {
        int *own = triples[e], *later = triples[least(e + 4, E - 1)], rows[] = {own[0], N + own[1] % R, own[2]};
        unrolled(k, 2) { fetch(x[later[2 * k]]); fetch(parts[me][later[2 * k]]); }
        float total = 0, slope[D], weight = dy[e];
        each(d, D) {
            float gap = x[own[0]][d] + r[own[1] % R][d] - x[own[2]][d];
            total += fabsf(gap), slope[d] = gap < 0 ? -weight : weight;
        }
        y[e] = total;
        unrolled(k, 3) lanes(d, D) parts[me][rows[k]][d] += k < 2 ? slope[d] : -slope[d];
    }
    share(i, N + R) {
        float *row = i < N ? dx[i] : dr[i - N];
        lanes(d, D) { row[d] = 0; unrolled(t, THREADS) row[d] += parts[t][i][d]; }
    }""",
)


@intent.kernel
def nested_sums(
    x: I.In[F, ("Z",)],
    weights: I.In[F, ("S",)],
    sentences: I.In[I.i32, ("P",)],
    documents: I.In[I.i32, ("Q",)],
    y: I.Out[F, ("N",)],
) -> None:
    for d in I.parallel(y.shape[0]):
        total = I.cast(0, F)
        for s in I.domain(documents[d], documents[d + 1]):
            total += weights[s] * x[sentences[s] : sentences[s + 1]].sum()
        y[d] = total


def _nested_sums_in_numba(x: Any, weights: Any, sentences: Any, documents: Any, y: Any) -> None:
    for d in numba.prange(len(y)):
        total = np.float32(0)
        for s in range(np.uint64(documents[d]), np.uint64(documents[d + 1])):
            own = np.float32(0)
            for k in range(np.uint64(sentences[s]), np.uint64(sentences[s + 1])):
                own += x[k]
            total += weights[s] * own
        y[d] = total


_MASKED = """
    ivec lane;
    unrolled(k, LANES) lane[k] = k;
    #define masked(k, end, fill) ({ \\
        int first = least(k, Z - LANES); \\
        ivec live = (lane + first >= k) & (lane + first < end); \\
        (vec)(live & (ivec)at(x[first]) | ~live & (ivec)((vec){0} + fill)); })
"""
"""The vector from `x[k]`, with `fill` from the `end` on."""
_NESTED_SUMS = in_c(
    "x[Z] weights[S] sentences[P] documents[Q] -> y[N]",
    _MASKED
    + """
    share(d, N) {
        vec total = {0};
        for (long s = documents[d]; s < documents[d + 1]; s++)
            for (int k = sentences[s]; k < sentences[s + 1]; k += LANES)
                total += weights[s] * masked(k, sentences[s + 1], 0);
        y[d] = across(total);
    }""",
)


def _corpus(count: int) -> list[jax.Array]:
    documents = _starts(count, 20)
    sentences = _starts(int(documents[-1]), 40)
    return [*normal((int(sentences[-1]),), (len(sentences) - 1,)), sentences, documents]


@intent.kernel
def segment_extremes(
    x: I.In[F, ("Z",)], starts: I.In[I.i32, ("R",)], low: I.Out[F, ("N",)], high: I.Out[F, ("N",)]
) -> None:
    for s in I.parallel(low.shape[0]):
        own = x[starts[s] : starts[s + 1]]
        low[s], high[s] = own.min(), own.max()


def _extremes_in_numba(x: Any, starts: Any, low: Any, high: Any) -> None:
    for s in numba.prange(len(low)):
        least = most = x[starts[s]]
        for k in range(np.uint64(starts[s]), np.uint64(starts[s + 1])):
            least, most = min(least, x[k]), max(most, x[k])
        low[s], high[s] = least, most


_EXTREMES = in_c(
    "x[Z] starts[R] -> low[N] high[N]",
    _MASKED
    + """
    share(s, N) {
        float lowest = x[starts[s]], highest = lowest;
        vec lows = (vec){0} + lowest, highs = lows;
        for (int k = starts[s]; k < starts[s + 1]; k += LANES) {
            vec own = masked(k, starts[s + 1], lowest);
            lanes(j, LANES) lows[j] = fminf(lows[j], own[j]), highs[j] = fmaxf(highs[j], own[j]);
        }
        _Pragma("omp simd reduction(min: lowest) reduction(max: highest)")
        each(j, LANES) lowest = fminf(lowest, lows[j]), highest = fmaxf(highest, highs[j]);
        low[s] = lowest, high[s] = highest;
    }""",
)


def _segments(count: int) -> list[jax.Array]:
    starts = _starts(count, 100)
    return [*normal((int(starts[-1]),)), starts]


def entries(settings: Settings) -> Iterator[Entry]:
    n, sparse = settings.size, prepared("torch.sparse", _torch_csr)
    yield Entry(
        f"sparse matrix times vector, {n(200000)} rows",
        csr_vector,
        lambda: _graph(n(200000)),
        _CSR_VECTOR | in_numba(_csr_vector_in_numba) | sparse,
        gradients=2,
        gradient_peers=_CSR_VECTOR_GRADIENTS,
    )
    yield Entry(
        f"sparse matrix times 64 columns, {n(20000)} rows",
        csr_matrix,
        lambda: _graph(n(20000), 64),
        _CSR_MATRIX | in_torch(_csr_as_bags) | sparse,
    )
    bags = in_torch(lambda table, words: functional.embedding_bag(words, table))
    yield Entry(
        f"embedding bag, {n(8192)} bags of 32",
        embedding_bag,
        lambda: [*normal((n(50000), 128)), integers(n(50000), n(8192), 32)],
        in_c("table[V][D] words[B][L] -> y[B][D]", _BAGS) | bags,
        gradients=1,
        gradient_peers=in_c("table[V][D] words[B][L] dy[B][D] -> y[B][D] dtable[V][D]", _BAGS + _BAGS_BACKWARD) | bags,
    )
    yield Entry(
        f"segment sum of {n(200000)} rows",
        segment_sum,
        lambda: [*normal((n(200000), 64)), integers(512, n(200000))],
        _SEGMENT_SUM | in_jax(lambda x, segments: jax.ops.segment_sum(x, segments, 512)),
        is_memory_bound=True,
    )
    yield Entry(
        f"histogram of {n(1 << 23)} integers", histogram, lambda: [integers(256, n(1 << 23))], _HISTOGRAM, tolerance=0
    )
    yield Entry(
        f"scores of {n(200000)} triples",
        triple_scores,
        lambda: [*normal((n(15000), 100), (200, 100)), integers(n(15000), n(200000), 3)],
        _TRIPLES | in_inductor(_triples),
        gradients=2,
        gradient_peers=_TRIPLES_GRADIENTS,
        tolerance=1e-2,  # where a gap is next to 0, rounding decides the slope of abs
    )
    yield Entry(
        f"nested ragged sums, {n(20000)} documents",
        nested_sums.options(dims={"N": n(20000)}),
        lambda: _corpus(n(20000)),
        _NESTED_SUMS | in_numba(_nested_sums_in_numba),
    )
    yield Entry(
        f"extremes of {n(100000)} segments",
        segment_extremes.options(dims={"N": n(100000)}),
        lambda: _segments(n(100000)),
        _EXTREMES | in_numba(_extremes_in_numba),
        tolerance=0,
    )
