"""The first call in a new process, with an empty cache and with one that an earlier process has filled."""

from __future__ import annotations

import itertools
import pathlib
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import intent
from benchmarks.harness import Figure, Rows, Settings, in_child, normal
from examples import llama

_REPEATS = 3


def _attention(q: Any, k: Any, v: Any) -> Any:
    visible = jnp.arange(q.shape[-2])[:, None] >= jnp.arange(k.shape[-2])
    return jax.nn.softmax(jnp.where(visible, q @ k.swapaxes(-1, -2) / 8, -jnp.inf)) @ v


def _first_gradient(N: int, is_fused: bool) -> float:
    function = intent.fuse(_attention) if is_fused else _attention
    arrays = jax.block_until_ready(normal(*[(1, 8, N, 64)] * 3))
    start = time.perf_counter()
    jax.block_until_ready(jax.jit(jax.grad(lambda *own: jnp.square(function(*own)).sum(), (0, 1, 2)))(*arrays))
    return time.perf_counter() - start


def _first_tokens(folder: pathlib.Path) -> float:
    """The prompt and the first burst, so that all the example's programs have run."""
    llama.keep_executables()
    model = jax.block_until_ready(llama.load_model(folder, "bf16"))
    start = time.perf_counter()
    list(itertools.islice(llama.generate(model, range(1, 37), 2048), 1 + llama.BURST))
    return time.perf_counter() - start


def _starts(processes: int, function: Callable[..., float], *args: Any) -> list[float]:
    """In one new process after another, which share caches that start empty."""
    with tempfile.TemporaryDirectory() as cache:
        shared = {"INTENT_CACHE": cache, "XDG_CACHE_HOME": cache}
        return [in_child(function, *args, environment=shared) for _ in range(processes)]


def _cold(N: int, repeats: int) -> Figure:
    return Figure(min(_starts(1, _first_gradient, N, True)[0] for _ in range(repeats)), "s", most=1.5)


def _warm(N: int, repeats: int) -> Figure:
    fused = min(_starts(1 + repeats, _first_gradient, N, True)[1:])
    plain = min(_starts(repeats, _first_gradient, N, False))
    return Figure(fused / plain, "x", most=1, details={"fused, s": fused, "jax.jit, s": plain})


def _llama(repeats: int) -> Figure:
    cold, *warm = _starts(1 + repeats, _first_tokens, llama.folder_of(llama.DEFAULT))
    return Figure(min(warm), "s", most=2, details={"with empty caches, s": cold})


def rows(settings: Settings) -> Rows:
    N, repeats = settings.size(2048), 1 if settings.quick else _REPEATS
    yield f"fused attention with gradients, empty cache N={N}", partial(_cold, N, repeats)
    yield f"the same in a second process, over jax.jit's N={N}", partial(_warm, N, repeats)
    yield "the Llama example's first tokens in a second process", partial(_llama, repeats)
