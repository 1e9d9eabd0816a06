"""The gated delta rule, beside its chunked forms in plain JAX."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import INTENT, WITH_GRADIENTS, Race, Rows, Settings, jitted, normal
from intent import nn


def _by_substitution(links: Any) -> Any:
    identity = jnp.broadcast_to(jnp.eye(links.shape[-1]), links.shape)
    return jax.scipy.linalg.solve_triangular(links, identity, lower=True, unit_diagonal=True)


def _by_doubling(links: Any) -> Any:
    length = links.shape[-1]
    i, j = jnp.arange(length)[:, None], jnp.arange(length)
    inverse = jnp.eye(length) - jnp.where(i // 2 == j // 2, links, 0)
    for size in (1 << level for level in range(1, length.bit_length() - 1)):
        corners = jnp.where((i // (2 * size) == j // (2 * size)) & (i // size != j // size), links, 0)
        inverse -= inverse @ corners @ inverse
    return inverse


def _prepared(inverted: Callable[[Any], Any], q: Any, k: Any, v: Any, gates: Any, beta: Any) -> tuple[Any, ...]:
    """All of a chunk's work that needs no state."""
    log = gates.cumsum(-2)
    decays, last = jnp.tril(jnp.exp(jnp.tril(log - log.mT))), log[..., -1:, :]
    inverse = inverted(jnp.tril(beta * (k @ k.mT) * decays, -1))
    values, keys = inverse @ (beta * v), inverse @ (beta * jnp.exp(log) * k)
    return values, keys, q * jnp.exp(log), q @ k.mT * decays, k * jnp.exp(last - log), jnp.exp(last)


def _in_chunks(size: int, inverted: Any, at_once: bool, q: Any, k: Any, v: Any, gates: Any, beta: Any) -> Any:
    """The chunks are prepared all `at_once`, or each within the scan."""
    B, H, N, D = q.shape

    def cut(x: Any) -> Any:
        padded = jnp.pad(x, [(0, 0), (0, 0), (0, -N % size), (0, 0)])
        return jnp.moveaxis(padded.reshape(B, H, -1, size, x.shape[-1]), 2, 0)

    chunks = tuple(map(cut, (q * D**-0.5, k, v, gates[..., None], beta[..., None])))

    def step(state: Any, chunk: Any) -> Any:
        values, keys, queries, scores, faded, kept = chunk if at_once else _prepared(inverted, *chunk)
        corrections = values - keys @ state
        return kept * state + faded.mT @ corrections, queries @ state + scores @ corrections

    start = jnp.zeros((B, H, D, v.shape[-1]))
    state, outputs = jax.lax.scan(step, start, _prepared(inverted, *chunks) if at_once else chunks)
    return jnp.moveaxis(outputs, 0, 2).reshape(B, H, -1, v.shape[-1])[:, :, :N], state


def _race(H: int, N: int, D: int, gradients: bool) -> Race:
    q, k, v, gates, beta, *cotangents = normal(*[(1, H, N, D)] * 3, *[(1, H, N)] * 2, (1, H, N, D), (1, H, D, D))
    arrays = q, k / jnp.linalg.norm(k, axis=-1, keepdims=True), v, jax.nn.log_sigmoid(gates + 3), jax.nn.sigmoid(beta)
    ways: dict[str, Callable[..., Any]] = {INTENT: nn.gated_delta_rule}
    for size in (16, 32, 64):
        ways[f"chunks of {size} at once"] = partial(_in_chunks, size, _by_substitution, True)
        ways[f"chunks of {size} in turn"] = partial(_in_chunks, size, _by_substitution, False)
    ways["chunks of 32, by products"] = partial(_in_chunks, 32, _by_doubling, False)

    def both_ways(function: Callable[..., Any], cotangents: Any, *arrays: Any) -> Any:
        results, pullback = jax.vjp(function, *arrays)
        return results, pullback(tuple(cotangents))

    if gradients:
        return Race({name: jitted(partial(both_ways, f), cotangents, *arrays) for name, f in ways.items()}, goal=3)
    return Race({name: jitted(f, *arrays) for name, f in ways.items()}, goal=3)


def rows(settings: Settings) -> Rows:
    N = settings.size(4096) + 3
    for D in (64, 128):
        for suffix in ("", WITH_GRADIENTS):
            yield f"gated delta rule H=8 N={N} D={D}{suffix}", partial(_race, 8, N, D, bool(suffix))
