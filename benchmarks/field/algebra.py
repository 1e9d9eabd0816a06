"""Dense products, from one row to square, and with narrow weights."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import intent
import intent.language as I
from benchmarks import peers
from benchmarks.field.entry import Entry, integers
from benchmarks.harness import Settings, normal

F = I.f32


@intent.kernel
def mlp(x: I.In[F, ("N", "D")], up: I.In[F, ("D", "H")], down: I.In[F, ("H", "D")], y: I.Out[F, ("N", "D")]) -> None:
    hidden = x @ up / 16
    y[:, :] = (hidden * I.sigmoid(hidden)) @ down


@intent.kernel
def vector_matrix(x: I.In[F, ("K",)], a: I.In[F, ("K", "N")], y: I.Out[F, ("N",)]) -> None:
    y[:] = x @ a


@intent.kernel
def matrix_vector(a: I.In[F, ("N", "K")], x: I.In[F, ("K",)], y: I.Out[F, ("N",)]) -> None:
    y[:] = a @ x


@intent.kernel
def squared_and_shifted(a: I.In[F, ("N", "N")], y: I.Out[F, ("N", "N")]) -> None:
    y[...] = a @ a
    y += 1


@intent.kernel
def gram(x: I.In[F, ("N", "D")], y: I.Out[F, ("D", "D")]) -> None:
    y[:, :] = x.T @ x


@intent.kernel
def small_products(a: I.In[F, ("B", 16, 16)], b: I.In[F, ("B", 16, 16)], y: I.Out[F, ("B", 16, 16)]) -> None:
    y[...] = a @ b


@intent.kernel
def narrow_product(a: I.In[I.bf16, ("M", "K")], b: I.In[I.bf16, ("K", "N")], y: I.Out[I.bf16, ("M", "N")]) -> None:
    y[:, :] = I.cast(a @ b, I.bf16)


@intent.kernel
def bf16_linear(x: I.In[I.bf16, ("M", "K")], w: I.In[I.bf16, ("N", "K")], y: I.Out[I.bf16, ("M", "N")]) -> None:
    y[:, :] = I.cast(x @ w.T, I.bf16)


@intent.kernel
def int8_linear(
    x: I.In[F, ("M", "K")], w: I.In[I.i8, ("N", "K")], scales: I.In[F, ("N",)], y: I.Out[F, ("M", "N")]
) -> None:
    y[:, :] = x @ I.cast(w.T, F) * scales


@intent.kernel
def int4_linear(
    x: I.In[F, ("M", "K")], w: I.In[I.u8, ("N", "G", 16)], scales: I.In[F, ("N", "G")], y: I.Out[F, ("M", "N")]
) -> None:
    """A byte holds elements k and k + 16 of a group of 32."""
    levels = I.cast(I.concatenate([w & 15, w >> 4], 2), F) - 8
    y[:, :] = x @ (levels * scales[:, :, None]).reshape(w.shape[0], -1).T


def _int4_linear(as_float: Any, x: Any, w: Any, scales: Any) -> Any:
    """For one row, as sums of products that a compiler can fuse."""
    halves = x.reshape(-1, 2, 16)
    terms = (as_float(w & 15) - 8) * halves[:, 0] + (as_float(w >> 4) - 8) * halves[:, 1]
    return (terms * scales[:, :, None]).sum((1, 2))[None]


def _in_numpy(a: Any, b: Any) -> Callable[[], Any]:
    return functools.partial(np.matmul, np.array(a), np.array(b))


def _torch_int8(x: Any, w: Any, scales: Any) -> Callable[[], Any]:
    return peers.eager(torch._weight_int8pack_mm, x, w, scales)


def entries(settings: Settings) -> Iterator[Entry]:
    n, product = settings.size, operator.matmul
    yield Entry(
        f"MLP {n(2048)} x 256 x 1024",
        mlp,
        lambda: normal((n(2048), 256), (256, 1024), (1024, 256)),
        lambda x, up, down: jax.nn.silu(x @ up / 16) @ down,
        lambda x, up, down: functional.silu(x @ up / 16) @ down,
        gradients=3,
    )
    yield Entry(
        f"vector times {n(8192)} x 4096",
        vector_matrix,
        lambda: normal((n(8192),), (n(8192), 4096)),
        product,
        product,
        {"NumPy": _in_numpy},
        is_memory_bound=True,
        compiles=False,
    )
    yield Entry(
        f"{n(8192)} x 4096 times vector",
        matrix_vector,
        lambda: normal((n(8192), 4096), (4096,)),
        product,
        product,
        {"NumPy": _in_numpy},
        is_memory_bound=True,
        compiles=False,
    )
    yield Entry(
        f"a product that is read back, {n(1024)} cubed",
        squared_and_shifted,
        lambda: normal((n(1024),) * 2),
        lambda a: a @ a + 1,
        lambda a: a @ a + 1,
        compiles=False,
    )
    yield Entry(
        f"Gram matrix of {n(65536)} x 128",
        gram,
        lambda: normal((n(65536), 128)),
        lambda x: x.T @ x,
        lambda x: x.T @ x,
        compiles=False,
    )
    yield Entry(
        f"{n(16384)} products of 16 x 16",
        small_products,
        lambda: normal(*[(n(16384), 16, 16)] * 2),
        product,
        product,
        gradients=2,
        is_memory_bound=True,
        compiles=False,
    )
    yield Entry(
        f"bf16 product, {n(1024)} cubed",
        narrow_product,
        lambda: normal(*[(n(1024),) * 2] * 2, dtype=jnp.bfloat16),
        product,
        product,
        gradients=2,
        has_forward_row=False,
        compiles=False,
        tolerance=0.02,
    )
    yield Entry(
        f"bf16 weights {n(8192)} x 4096, 4 rows",
        bf16_linear,
        lambda: normal((4, 4096), (n(8192), 4096), dtype=jnp.bfloat16),
        lambda x, w: x @ w.T,
        functional.linear,
        is_memory_bound=True,
        compiles=False,
        tolerance=0.02,
    )
    yield Entry(
        f"int8 weights {n(16384)} x 4096, one row",
        int8_linear,
        lambda: [*normal((1, 4096)), integers(128, n(16384), 4096, dtype=np.int8, low=-127), *normal((n(16384),))],
        lambda x, w, scales: (x * w).sum(1)[None] * scales,
        lambda x, w, scales: (x * w).sum(1)[None] * scales,
        {"PyTorch's int8 kernel": _torch_int8},
        is_memory_bound=True,
    )
    yield Entry(
        f"int4 weights {n(16384)} x 4096, one row",
        int4_linear,
        lambda: [*normal((1, 4096)), integers(256, n(16384), 128, 16, dtype=np.uint8), *normal((n(16384), 128))],
        functools.partial(_int4_linear, jnp.float32),
        functools.partial(_int4_linear, torch.Tensor.float),
    )
