"""Sparse products, gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from scipy.sparse import csr_array
from torch.nn import functional

import intent
import intent.language as I
from benchmarks import peers
from benchmarks.field.entry import Entry, integers
from benchmarks.harness import Settings, normal

F = I.f32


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


@intent.kernel
def embedding_bag(table: I.In[F, ("V", "D")], words: I.In[I.i32, ("B", "L")], y: I.Out[F, ("B", "D")]) -> None:
    y[:, :] = table[words[:, :]].mean(1)


@intent.kernel
def segment_sum(x: I.In[F, ("N", "D")], segments: I.In[I.i32, ("N",)], y: I.Out[F, (512, "D")]) -> None:
    I.scatter_reduce(y, (segments[:], slice(None)), x[:, :], "add")


@intent.kernel
def histogram(x: I.In[I.i32, ("N",)], counts: I.Out[I.i32, (256,)]) -> None:
    I.scatter_reduce(counts, x[:], 1, "add")


def _graph(rows: int, *width: int) -> list[jax.Array]:
    """About 16 entries a row."""
    starts = np.concatenate([[0], np.cumsum(integers(32, rows, low=1))]).astype(np.int32)
    return [*normal((starts[-1],), (rows, *width)), jnp.asarray(starts), integers(rows, starts[-1])]


def _csr_in_jax(values: Any, x: Any, starts: Any, columns: Any) -> Any:
    rows = jnp.repeat(jnp.arange(len(x)), jnp.diff(starts), total_repeat_length=len(values))
    return jax.ops.segment_sum((values * x[columns].T).T, rows, len(x), indices_are_sorted=True)


def _csr_in_torch(values: Any, x: Any, starts: Any, columns: Any) -> Any:
    table = x.reshape(len(x), -1)
    bags = functional.embedding_bag(
        columns, table, starts, mode="sum", per_sample_weights=values, include_last_offset=True
    )
    return bags.reshape(x.shape)


def _scipy_csr(values: Any, x: Any, starts: Any, columns: Any) -> Callable[[], Any]:
    matrix, dense = csr_array((np.array(values), np.array(columns), np.array(starts)), (len(x), len(x))), np.array(x)
    return lambda: matrix @ dense


def _torch_csr(*arrays: Any) -> Callable[[], Any]:
    values, x, starts, columns = peers.tensors(*arrays)
    matrix = torch.sparse_csr_tensor(starts, columns, values, (len(x), len(x)), check_invariants=False)
    return lambda: matrix @ x


def entries(settings: Settings) -> Iterator[Entry]:
    n, libraries = settings.size, {"SciPy": _scipy_csr, "torch.sparse": _torch_csr}
    yield Entry(
        f"sparse matrix times vector, {n(200000)} rows",
        csr_vector,
        lambda: _graph(n(200000)),
        _csr_in_jax,
        _csr_in_torch,
        libraries,
        gradients=2,
        compiles=False,
    )
    yield Entry(
        f"sparse matrix times 64 columns, {n(20000)} rows",
        csr_matrix,
        lambda: _graph(n(20000), 64),
        _csr_in_jax,
        _csr_in_torch,
        libraries,
        compiles=False,
    )
    yield Entry(
        f"embedding bag, {n(8192)} bags of 32",
        embedding_bag,
        lambda: [*normal((n(50000), 128)), integers(n(50000), n(8192), 32)],
        lambda table, words: table[words].mean(1),
        lambda table, words: functional.embedding_bag(words, table),
        gradients=1,
        compiles=False,
    )
    yield Entry(
        f"segment sum of {n(200000)} rows",
        segment_sum,
        lambda: [*normal((n(200000), 64)), integers(512, n(200000))],
        lambda x, segments: jax.ops.segment_sum(x, segments, 512),
        lambda x, segments: torch.zeros(512, 64).index_add_(0, segments, x),
        is_memory_bound=True,
    )
    yield Entry(
        f"histogram of {n(1 << 23)} integers",
        histogram,
        lambda: [integers(256, n(1 << 23))],
        lambda x: jnp.bincount(x, length=256),
        lambda x: torch.bincount(x, minlength=256),
        compiles=False,
    )
