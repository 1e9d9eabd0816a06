"""Attention as a PyTorch user gets it, through `intent.torch`, and what the bridge itself costs."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

from benchmarks import peers
from benchmarks.harness import INTENT, Figure, Race, Rows, Settings, normal, warm_times
from intent import nn
from intent.torch import scaled_dot_product_attention, wrap

_HEADS, _WIDTH = 8, 64
_causal_sdpa = partial(functional.scaled_dot_product_attention, is_causal=True)
_SDPAS: dict[str, Any] = {INTENT: scaled_dot_product_attention, "SDPA": functional.scaled_dot_product_attention}


def _causal(q: Any, k: Any, v: Any) -> Any:
    return nn.attention(q, k, v, mask_fn=nn.masks.causal())


def _packed(q: Any, k: Any, v: Any, documents: Any) -> Any:
    return nn.attention(q, k, v, mask_fn=nn.masks.causal() & nn.masks.documents(documents))


def _race(N: int, own: Any, theirs: Any) -> Race:
    arrays = normal(*[(1, _HEADS, N, _WIDTH)] * 4)
    ways = {INTENT: own, "SDPA": theirs}
    return Race({name: peers.eager(peers.with_gradients(way, 3), *arrays) for name, way in ways.items()}, goal=1.4)


def _documents(N: int) -> Race:
    lengths = np.diff([0, *np.sort(np.random.default_rng(0).choice(np.arange(1, N), 7, replace=False)), N]).tolist()
    documents, wrapped = torch.repeat_interleave(torch.tensor(lengths)), wrap(_packed)

    def by_document(*tensors: torch.Tensor) -> torch.Tensor:
        return torch.cat([_causal_sdpa(*parts) for parts in zip(*(x.split(lengths, 2) for x in tensors))], 2)

    return _race(N, lambda *tensors: wrapped(*tensors, documents), by_document)


def _generating(first: int, heads: int, shared: int) -> Race:
    """200 tokens. The cache is copied for each, as it is when it grows by `torch.cat`."""
    arrays = normal((1, heads, 1, _WIDTH), *[(1, shared, first + 200, _WIDTH)] * 2)

    def generate(attention: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        caches = ([x[:, :, :length].contiguous() for x in (k, v)] for length in range(first, first + 200))
        return torch.cat([attention(q, *cache, enable_gqa=True) for cache in caches])

    return Race({name: peers.eager(partial(generate, way), *arrays) for name, way in _SDPAS.items()}, goal=1)


def _bridge(settings: Settings, requires_grad: bool) -> Figure:
    arrays = normal(*[(1, 1, 16, 16)] * 3)
    tensors = [x.requires_grad_(requires_grad) for x in peers.tensors(*arrays)]
    runs = {INTENT: partial(wrap(_causal), *tensors), "JAX": partial(jax.jit(_causal), *arrays)}
    seconds = warm_times(runs, settings)
    return Figure((seconds[INTENT] - seconds["JAX"]) * 1e6, "us")


def rows(settings: Settings) -> Rows:
    N = settings.size(2048)
    yield f"causal, forward and backward H={_HEADS} N={N}", partial(_race, N, wrap(_causal), _causal_sdpa)
    yield f"8 documents, forward and backward H={_HEADS} N={N}", partial(_documents, N)
    bucketed = partial(scaled_dot_product_attention, is_causal=True)
    for length in (N, N // 2 + 1):
        name = f"scaled_dot_product_attention, causal, forward and backward H={_HEADS} N={length}"
        yield name, partial(_race, length, bucketed, _causal_sdpa)
    yield "generating 200 tokens after 20, H=9 HK=3", partial(_generating, 20, 9, 3)
    yield f"generating 200 tokens after {N}, H={_HEADS}", partial(_generating, N, _HEADS, _HEADS)
    yield "the bridge adds, to a call of three tensors", partial(_bridge, settings, False)
    yield "the bridge adds, with autograd", partial(_bridge, settings, True)
