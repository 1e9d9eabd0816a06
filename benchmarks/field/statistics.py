"""Reductions and normalisations."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import intent
import intent.language as I
from benchmarks.field.entry import Entry, integers
from benchmarks.harness import Settings, normal

F = I.f32

_PARTS = 1024


@intent.kernel
def greatest_magnitude(x: I.In[F, ("N",)], out: I.Out[F, ()]) -> None:
    out[...] = I.reduce(x[:], 0, 0.0, lambda a, b: I.select(abs(b) > abs(a), b, a))


def _merged_moments(a: Any, b: Any) -> Any:
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / I.maximum(count, 1.0)
    return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share


@intent.kernel
def welford(x: I.In[F, ("N",)], variance: I.Out[F, ()]) -> None:
    ones = I.full(x.shape, 1.0, F)
    count, _, squares = I.reduce((ones, x[:], ones * 0), 0, (0.0, 0.0, 0.0), _merged_moments)
    variance[...] = squares / count


@intent.kernel
def position(x: I.In[F, ("N",)], out: I.Out[I.i32, ()]) -> None:
    out[...] = x.argmax(0)


@intent.kernel
def column_energy(x: I.In[F, ("M", "N")], out: I.Out[F, ("N",)]) -> None:
    for column in I.parallel(x.shape[1]):
        out[column] = (x[:, column] ** 2).sum()


@intent.kernel
def spread_of_parts(x: I.In[F, ("N",)], out: I.Out[F, (_PARTS,)]) -> None:
    length = x.shape[0]
    for p in I.parallel(_PARTS):
        part = x[p * length // _PARTS : (p + 1) * length // _PARTS]
        out[p] = ((part - part.sum() / part.shape[0]) ** 2).sum()


def _spread_of_parts(xp: Any, x: Any) -> Any:
    """Gathered into padded rows."""
    ends = np.arange(_PARTS + 1) * len(x) // _PARTS
    starts, counts = (xp.asarray(own.astype(np.int32)[:, None]) for own in (ends[:-1], np.diff(ends)))
    offsets = xp.arange(len(x) // _PARTS + 1)
    rows = xp.where(offsets < counts, x[(starts + offsets).clip(max=len(x) - 1)], 0)
    return (xp.where(offsets < counts, rows - rows.sum(1)[:, None] / counts, 0) ** 2).sum(1)


@intent.kernel
def layer_norm(x: I.In[F, ("N", "D")], gain: I.In[F, ("D",)], bias: I.In[F, ("D",)], y: I.Out[F, ("N", "D")]) -> None:
    y[:, :] = _layer_norm(I.rsqrt, x[:, :], gain[:], bias[:])


def _layer_norm(rsqrt: Any, x: Any, gain: Any, bias: Any) -> Any:
    centred = x - x.mean(1, keepdims=True)
    return centred * rsqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * gain + bias


@intent.kernel
def batch_norm(x: I.In[F, ("N", "D")], y: I.Out[F, ("N", "D")]) -> None:
    centred = x - x.mean(0)
    y[:, :] = centred * I.rsqrt((centred * centred).mean(0) + 1e-5)


@intent.kernel
def label_loss(logits: I.In[F, ("N", "V")], labels: I.In[I.i32, ("N",)], loss: I.Out[F, ("N",)]) -> None:
    top = I.stop_gradient(logits.max(1))
    rows = I.indices(I.domain(0, labels.shape[0]))
    loss[:] = top + I.log(I.exp(logits - top[:, None]).sum(1)) - logits[rows, labels[:]]


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    long = n(1 << 24)
    vector = functools.partial(normal, (long,))
    yield Entry(
        f"greatest magnitude of {long}, by a monoid",
        greatest_magnitude,
        vector,
        lambda x: jnp.where(x.max() > -x.min(), x.max(), x.min()),
        lambda x: torch.where(x.max() > -x.min(), x.max(), x.min()),
        is_memory_bound=True,
    )
    yield Entry(
        f"Welford's variance of {long}", welford, vector, jnp.var, lambda x: x.var(correction=0), is_memory_bound=True
    )
    yield Entry(
        f"argmax of {long}",
        position,
        vector,
        jnp.argmax,
        torch.argmax,
        {"NumPy": lambda x: np.array(x).argmax},
        is_memory_bound=True,
    )
    yield Entry(
        f"sums of squares, column by column, {n(4096)} x 4096",
        column_energy,
        lambda: normal((n(4096), 4096)),
        lambda x: (x * x).sum(0),
        lambda x: (x * x).sum(0),
        is_memory_bound=True,
    )
    yield Entry(
        f"spread of {_PARTS} uneven parts of {long + 77}",
        spread_of_parts,
        lambda: normal((long + 77,)),
        functools.partial(_spread_of_parts, jnp),
        functools.partial(_spread_of_parts, torch),
        is_memory_bound=True,
    )
    yield Entry(
        f"layer norm {n(8192)} x 1024",
        layer_norm,
        lambda: normal((n(8192), 1024), (1024,), (1024,)),
        functools.partial(_layer_norm, jax.lax.rsqrt),
        lambda x, gain, bias: functional.layer_norm(x, (1024,), gain, bias),
        gradients=3,
        has_forward_row=False,
        is_memory_bound=True,
    )
    yield Entry(
        f"batch norm {n(16384)} x 512",
        batch_norm,
        lambda: normal((n(16384), 512)),
        lambda x: (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5),
        lambda x: functional.batch_norm(x, None, None, training=True),
        gradients=1,
    )
    yield Entry(
        f"cross-entropy of given logits, {n(1024)} x 8192",
        label_loss,
        lambda: [*normal((n(1024), 8192)), integers(8192, n(1024))],
        lambda x, labels: jax.nn.logsumexp(x, 1) - x[jnp.arange(len(x)), labels],
        lambda x, labels: functional.cross_entropy(x, labels.long(), reduction="none"),
        gradients=1,
        has_forward_row=False,
        is_memory_bound=True,
    )
