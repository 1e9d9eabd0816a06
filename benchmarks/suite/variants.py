"""Attention whose weights are no softmax."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import intent
import intent.language as I
from benchmarks.harness import Figure, Rows, Settings, jitted, normal, warm_times
from benchmarks.peers import in_jax, in_torch
from benchmarks.peers.problem import jax_gradients
from benchmarks.suite.entry import Entry
from examples.linear_attention import linear_attention, token_by_token

Heads = I.In[I.f32, ("H", "N", "D")]
_DECAY, _BAND, _CHUNK = -0.01, 64, 64


@intent.kernel
def decayed_sigmoid(
    q: I.In[I.f32, ("H", "N", "D")],
    k: I.In[I.f32, ("H", "N", "D")],
    v: I.In[I.f32, ("H", "N", "D")],
    out: I.Out[I.f32, ("H", "N", "D")],
) -> None:
    places = I.indices(I.domain(0, q.shape[1]))

    def summarize(keys: I.Tensor, values: I.Tensor, columns: I.Tensor, queries: I.Tensor) -> I.Tensor:
        age = places[:, None] - columns[None, :]
        weights = I.sigmoid(queries @ keys.T / 8) * I.exp(I.cast(age, I.f32) * _DECAY)
        return I.select(age < 0, 0.0, weights) @ values

    for h in I.parallel(q.shape[0]):
        out[h] = I.region_fold((k[h], v[h], places), 0, summarize, lambda a, b: a + b, 0.0, (q[h],))


def _decayed_weights(scores: Any, age: Any) -> Any:
    return scores.sigmoid_().mul_((age * _DECAY).exp_().masked_fill_(age < 0, 0))


@intent.kernel
def stick_breaking(q: Heads, k: Heads, v: Heads, out: I.Out[I.f32, ("H", "N", "D")]) -> None:
    """From the nearest back, each earlier token takes a share of the weight that is left."""
    places = I.indices(I.domain(0, q.shape[1]))

    def summarize(keys: I.Tensor, values: I.Tensor, columns: I.Tensor, queries: I.Tensor) -> Any:
        scores, visible = queries @ keys.T / 8, columns[None, :] < places[:, None]
        left = I.select(visible, -I.softplus(scores), 0.0)
        weights = I.select(visible, I.exp(scores + I.cumsum(left, 1, reverse=True)), 0.0)
        return weights @ values, left.sum(1)

    def combine(earlier: Any, later: Any) -> Any:
        return earlier[0] * I.exp(later[1])[:, None] + later[0], earlier[1] + later[1]

    for h in I.parallel(q.shape[0]):
        out[h] = I.region_fold((k[h], v[h], places), 0, summarize, combine, (0.0, 0.0), (q[h],))[0]


def _stick_weights(scores: Any, age: Any) -> Any:
    """Exponents are kept above those of denormals, where `exp` is slow."""
    left = functional.logsigmoid(-scores) * (age > 0)
    return (scores + left.flip(-1).cumsum(-1).flip(-1)).clamp(min=-80).exp() * (age > 0)


def _in_bands(weights: Callable[..., Any], q: Any, k: Any, v: Any) -> Any:
    """Each band of queries meets only the keys that it can see."""
    places, bands = torch.arange(q.shape[1]), []
    for own, rows in zip((q / 8).split(_BAND, 1), places.split(_BAND)):
        seen = slice(int(rows[-1]) + 1)
        bands.append(weights(own @ k[:, seen].mT, rows[:, None] - places[seen]) @ v[:, seen])
    return torch.cat(bands, 1)


def _chunk_by_chunk(q: Any, k: Any, v: Any, state: Any) -> Any:
    outputs = []
    for queries, keys, values in zip(*(x.split(_CHUNK, 1) for x in (q, k, v))):
        outputs.append((queries @ state).baddbmm_((queries @ keys.mT).tril_(), values))
        state = state.baddbmm(keys.mT, values)
    return torch.cat(outputs, 1), state


def entries(settings: Settings) -> Iterator[Entry]:
    N, M, long = settings.size(2048, 2), settings.size(1024, 2), settings.size(16384)
    yield Entry(
        f"causal sigmoid weights with decay H=8 N={N}",
        decayed_sigmoid,
        partial(normal, *[(8, N, 64)] * 3),
        in_torch(partial(_in_bands, _decayed_weights)),
        flops=2 * 8 * 64 * N * N,
    )
    theirs = in_torch(partial(_in_bands, _stick_weights))
    yield Entry(
        f"stick-breaking H=8 N={M}",
        stick_breaking,
        partial(normal, *[(8, M, 64)] * 3),
        theirs,
        gradients=3,
        gradient_peers=theirs,
        flops=2 * 8 * 64 * M * M,
    )
    yield Entry(
        f"linear attention H=8 N={long} D=64",
        linear_attention,
        lambda: [x / 8 for x in normal(*[(8, long, 64)] * 3, (8, 64, 64))],
        in_torch(_chunk_by_chunk) | in_jax(token_by_token),
        flops=4 * 8 * long * 64**2,
    )


def _cost_of_gradients(settings: Settings, N: int) -> Figure:
    arrays = normal(*[(8, N, 64)] * 4)
    runs = {"both": jitted(jax_gradients(stick_breaking, 3), *arrays), "forward": jitted(stick_breaking, *arrays[:3])}
    seconds = warm_times(runs, settings)
    details = {f"{name}, ms": own * 1e3 for name, own in seconds.items()}
    return Figure(seconds["both"] / seconds["forward"], "x", most=4, details=details)


def cost_rows(settings: Settings) -> Rows:
    N = settings.size(1024, 2)
    yield f"stick-breaking with gradients, in forward passes N={N}", partial(_cost_of_gradients, settings, N)
