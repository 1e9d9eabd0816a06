"""Races beyond softmax attention: other layers, and single operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

from benchmarks import peers
from benchmarks.attention import jax_gradients, swapped
from benchmarks.harness import INTENT, Race, Rows, Settings, jitted, normal
from examples.cross_entropy import with_logits
from examples.linear_attention import linear_attention, token_by_token
from intent import nn, ops

_CHUNK, _HEAD = 64, 64


def _cross_entropy(N: int, D: int, V: int) -> Race:
    x, weight, cotangent = normal((N, D), (V, D), (N,))
    arrays = x, weight * D**-0.5, jnp.asarray(np.random.default_rng(0).integers(0, V, N), jnp.int32), cotangent

    def theirs(x: Any, weight: Any, labels: Any) -> Any:
        return functional.cross_entropy(x @ weight.T, labels.long(), reduction="none")

    contestants = {
        INTENT: jitted(jax_gradients(nn.linear_cross_entropy, 2), *arrays),
        "JAX": jitted(jax_gradients(with_logits, 2), *arrays),
        "PyTorch": peers.eager(peers.with_gradients(theirs, 2), *arrays),
    }
    return Race(contestants, 6 * N * D * V, goal=0.85)


def _in_chunks(xp: Any, q: Any, k: Any, v: Any, state: Any) -> Any:
    """Linear attention as an expert would write it with whole-array operations."""
    shape = v.shape
    q, k, v = (x.reshape(len(x), -1, min(_CHUNK, x.shape[1]), x.shape[2]) for x in (q, k, v))
    updates = k.mT @ v
    states = state[:, None] + updates.cumsum(1)
    return (q @ (states - updates) + xp.tril(q @ k.mT) @ v).reshape(shape), states[:, -1]


def _linear_attention(H: int, N: int) -> Race:
    arrays = [x / 8 for x in normal(*[(H, N, _HEAD)] * 3, (H, _HEAD, _HEAD))]
    contestants = {
        INTENT: jitted(linear_attention, *arrays),
        "lax.scan over tokens": jitted(token_by_token, *arrays),
        "JAX in chunks": jitted(partial(_in_chunks, jnp), *arrays),
        "PyTorch in chunks": peers.eager(partial(_in_chunks, torch), *arrays),
    }
    return Race(contestants, 4 * H * N * _HEAD**2)


def _nearest(settings: Settings, N: int, D: int) -> Race:
    def theirs(x: Any, y: Any) -> Any:
        return ((x - y[((y * y).sum(1) - 2 * x @ y.T).argmin(1)]) ** 2).sum(1)

    arrays = normal((N, D), (N, D))
    contestants = {
        INTENT: jitted(lambda x, y: nn.nearest_neighbors(x, y)[0][:, 0], *arrays),
        "JAX": jitted(theirs, *arrays),
        "PyTorch": peers.eager(lambda x, y: torch.cdist(x, y).min(1).values ** 2, *arrays),
        **peers.compiled("torch.compile", settings, theirs, *arrays),
    }
    return Race(contestants, 2 * N * N * D)


def _decoder_layer(norm: Any, matmul: Any, attend: Any, silu: Any) -> Callable[..., Any]:
    def layer(x: Any, gain: Any, wq: Any, wk: Any, wv: Any, wo: Any, gate: Any, up: Any, down: Any) -> Any:
        normed = norm(x, gain)
        heads = (matmul(normed, weight).reshape(1, len(x), -1, _HEAD) for weight in (wq, wk, wv))
        x = x + matmul(attend(*heads).reshape(x.shape), wo)
        normed = norm(x, gain)
        return x + matmul(silu(matmul(normed, gate)) * matmul(normed, up), down)

    return layer


def _jax_rms_norm(x: Any, gain: Any) -> Any:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-6) * gain


def _torch_rms_norm(x: Any, gain: Any) -> Any:
    return functional.rms_norm(x, gain.shape, gain, 1e-6)


def _decoder(settings: Settings, N: int, width: int, hidden: int) -> Race:
    fused = swapped(partial(functional.scaled_dot_product_attention, is_causal=True))
    x, gain, *weights = normal((N, width), (width,), *[(width, width)] * 4, *[(width, hidden)] * 2, (hidden, width))
    arrays = x, gain, *(weight * len(weight) ** -0.5 for weight in weights)
    own = _decoder_layer(ops.rms_norm, ops.matmul, partial(nn.dot_product_attention, is_causal=True), jax.nn.silu)
    plain = _decoder_layer(
        _jax_rms_norm, jnp.matmul, partial(jax.nn.dot_product_attention, is_causal=True), jax.nn.silu
    )
    theirs = _decoder_layer(_torch_rms_norm, torch.matmul, fused, functional.silu)
    contestants = {
        INTENT: jitted(own, *arrays),
        "JAX": jitted(plain, *arrays),
        "PyTorch": peers.eager(theirs, *arrays),
        **peers.compiled("torch.compile", settings, theirs, *arrays),
    }
    return Race(contestants, 2 * N * sum(weight.size for weight in weights) + 2 * N * N * width)


def layer_rows(settings: Settings) -> Rows:
    size = settings.size
    N, D, V = size(4096), size(768), size(50257)
    yield f"cross-entropy, forward and backward N={N} D={D} V={V}", partial(_cross_entropy, N, D, V)
    yield f"linear attention H=8 N={size(16384)} D={_HEAD}", partial(_linear_attention, 8, size(16384))
    yield f"nearest neighbours N={size(8192)} D=64", partial(_nearest, settings, size(8192), 64)
    yield f"decoder layer N={size(2048)}, width 512", partial(_decoder, settings, size(2048), 512, size(1408))


def _rowwise(N: int, own: Any, plain: Any, theirs: Any, vectors: int) -> Race:
    arrays = normal((N, N), *[(N,)] * vectors)
    contestants = {INTENT: jitted(own, *arrays), "JAX": jitted(plain, *arrays), "PyTorch": peers.eager(theirs, *arrays)}
    return Race(contestants, traffic=2 * arrays[0].nbytes)


def _matmul(N: int, dtype: Any) -> Race:
    arrays = normal((N, N), (N, N), dtype=dtype)
    contestants = {
        INTENT: jitted(ops.matmul, *arrays),
        "JAX": jitted(jnp.matmul, *arrays),
    }
    # Without AVX-512, PyTorch takes minutes over a bf16 product.
    if dtype == jnp.float32 or torch.backends.cpu.get_cpu_capability() == "AVX512":
        contestants["PyTorch"] = peers.eager(torch.matmul, *arrays)
    return Race(contestants, 2 * N**3, tolerance=1e-3 if dtype == jnp.float32 else 2e-2, goal=0.9)


def _int8_matmul(N: int) -> Race:
    arrays = [(x * 30).astype(jnp.int8) for x in normal((N, N), (N, N))]
    contestants = {
        INTENT: jitted(ops.int8_matmul, *arrays),
        "JAX": jitted(partial(jnp.matmul, preferred_element_type=jnp.int32), *arrays),
    }
    return Race(contestants, 2 * N**3, tolerance=0)


def operator_rows(settings: Settings) -> Rows:
    N, M = settings.size(4096), settings.size(2048)
    rowwise = {
        "softmax": (ops.softmax, jax.nn.softmax, partial(torch.softmax, dim=-1), 0),
        "RMS norm": (ops.rms_norm, _jax_rms_norm, _torch_rms_norm, 1),
        "layer norm": (
            ops.layer_norm,
            lambda x, gain, bias: jax.nn.standardize(x) * gain + bias,
            lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
            2,
        ),
        "group norm": (
            lambda x: ops.group_norm(x, 8),
            lambda x: jax.nn.standardize(x.reshape(N, 8, -1)).reshape(x.shape),
            lambda x: functional.group_norm(x, 8),
            0,
        ),
    }
    for name, ways in rowwise.items():
        yield f"{name} {N} x {N}", partial(_rowwise, N, *ways)
    yield f"matmul f32 {M} cubed", partial(_matmul, M, jnp.float32)
    yield f"matmul bf16 {M} cubed", partial(_matmul, M, jnp.bfloat16)
    yield f"matmul int8 {M} cubed", partial(_int8_matmul, M)
