"""What a new length costs where its bucket has a plan, and what that plan loses to one for the exact length."""

from __future__ import annotations

import pathlib
import resource
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent
from benchmarks.harness import INTENT, WITH_GRADIENTS, Figure, Race, Rows, Settings, in_child, jitted, normal
from intent import nn

Layer = Callable[..., Any]


def _with_gradients(function: Layer, count: int) -> Layer:
    return jax.grad(lambda *arrays: jnp.square(jax.tree.leaves(function(*arrays))[0]).sum(), range(count))


def _causal(attend: Layer) -> Layer:
    return partial(attend, is_causal=True)


def _new_lengths(layer: Layer, first: int) -> Figure:
    """The median of five first calls, after one at another length of the bucket."""
    seconds: dict[str, list[float]] = {INTENT: [], "jax.nn": []}
    for N in range(first, first + 6):
        arrays = jax.block_until_ready(normal(*[(1, N, 8, 64)] * 3))
        for times, attend in zip(seconds.values(), (layer, _causal(jax.nn.dot_product_attention))):
            start = time.perf_counter()
            jax.block_until_ready(jax.jit(_with_gradients(attend, 3))(*arrays))
            times.append(time.perf_counter() - start)
    medians = {f"{name}, s": statistics.median(times[1:]) for name, times in seconds.items()}
    return Figure(medians[f"{INTENT}, s"] / medians["jax.nn, s"], "x", most=1, details=medians)


def _against_exact(layer: Layer, shapes: list[tuple[int, ...]], has_gradients: bool) -> Race:
    arrays, forms = normal(*shapes), {INTENT: layer, "exact": partial(layer, options={"dynamic": ()})}
    forms = {name: _with_gradients(own, len(arrays)) if has_gradients else own for name, own in forms.items()}
    return Race({name: jitted(own, *arrays) for name, own in forms.items()}, goal=1 / 1.1)


def _loss(x: Any, weight: Any, **options: Any) -> Any:
    return nn.linear_cross_entropy(x, weight / 16, jnp.arange(len(x)) % len(weight), **options)


def _linear(q: Any, k: Any, v: Any, gates: Any, **options: Any) -> Any:
    return nn.gated_linear_attention(q, k, v, -jnp.abs(gates), **options)


def _delta(q: Any, k: Any, v: Any, gates: Any, **options: Any) -> Any:
    return nn.gated_delta_rule(q, k / 8, v, -jnp.abs(gates), jax.nn.sigmoid(gates), **options)


def _resident(count: int) -> list[float]:
    """In MiB, after each length of one bucket. `jnp.asarray` would itself keep an executable for every shape."""
    found = []
    for N in range(2047, 2047 - count, -1):
        arrays = [jax.device_put(np.ones((1, N, 1, 16), np.float32))] * 3
        result, pull_back = jax.vjp(_causal(nn.dot_product_attention), *arrays)
        jax.block_until_ready(pull_back(result))
        found.append(int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20)
    return found


def _memory(count: int) -> Figure:
    found = in_child(_resident, count)
    return Figure(found[-1] - found[0], "MiB", details={"the first half, MiB": found[count // 2] - found[0]})


def rows(settings: Settings) -> Rows:
    size, causal = settings.size, _causal(nn.dot_product_attention)
    yield "a new length of attention with gradients, over jax.nn's", partial(_new_lengths, causal, size(500))
    fused = intent.fuse(_causal(jax.nn.dot_product_attention))
    yield "the same under fuse", partial(_new_lengths, fused, size(500))
    layers: dict[str, tuple[Layer, list[tuple[int, ...]]]] = {
        **{f"causal B={B} N={N}": (causal, [(B, size(N), 8, 64)] * 3) for B, N in ((1, 501), (1, 2100), (12, 77))},
        "dense B=3 N=197": (nn.dot_product_attention, [(3, size(197), 12, 64)] * 3),
        "one query K=4001": (nn.attention, [(1, 32, 1, 64), *[(1, 8, size(4001), 64)] * 2]),
        "cross-entropy N=600 V=8192": (_loss, [(size(600), 256), (size(8192), 256)]),
        "linear attention N=4099": (_linear, [*[(1, 8, size(4099), 64)] * 3, (1, 8, size(4099))]),
        "delta rule N=1100": (_delta, [*[(1, 8, size(1100), 64)] * 3, (1, 8, size(1100))]),
        "log-sum-exp of pairs N=3000": (nn.pairwise_logsumexp, [(size(3000), 3), (size(2500), 3)]),
    }
    for name, (layer, shapes) in layers.items():
        for has_gradients in (False, True):
            yield name + WITH_GRADIENTS * has_gradients, partial(_against_exact, layer, shapes, has_gradients)
    yield f"memory that {size(1000)} lengths add", partial(_memory, size(1000))
