"""Attention races: plain, masked, with gradients, and decoding."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks import peers
from benchmarks.harness import INTENT, Race, Rows, Settings, Timing, in_child, jitted, normal, timed
from examples.attention import attention
from intent import nn

DTYPES = {"f32": (jnp.float32, 1e-3), "f16": (jnp.float16, 1e-2), "bf16": (jnp.bfloat16, 4e-2)}
_BATCH_AND_HEADS = {128: (16, 8), 2048: (1, 8), 16384: (1, 2)}
_DENSE_LIMIT = 4096
"""Past this many tokens, a peer that holds every score or a whole mask is left out."""
_WINDOW, _DOCUMENT, _CAP = 256, 200, 30.0


def jax_gradients(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Like `peers.with_gradients`."""

    def run(*arguments: jax.Array) -> Any:
        result, pull_back = jax.vjp(lambda *inputs: function(*inputs, *arguments[count:-1]), *arguments[:count])
        return result, pull_back(arguments[-1])

    return run


def swapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function in the other layout."""
    return lambda *arrays: function(*(x.swapaxes(1, 2) for x in arrays)).swapaxes(1, 2)


def plain(
    shape: tuple[int, ...], causal: bool, dtype: str = "f32", layout: str = "BHND", goal: float = 1.0, **options: Any
) -> Race:
    B, H, N, D = shape
    arrays = normal(*[shape if layout == "BHND" else (B, N, H, D)] * 3, dtype=DTYPES[dtype][0])
    fused, dense = partial(sdpa, is_causal=causal), partial(jax.nn.dot_product_attention, is_causal=causal)
    if layout == "BHND":
        own: Callable[..., Any] = partial(attention.options(**options), scale=D**-0.5, CAUSAL=causal)
    else:
        own = partial(nn.dot_product_attention, is_causal=causal, options=options)
    contestants = {
        INTENT: jitted(own, *arrays),
        "SDPA": peers.eager(fused if layout == "BHND" else swapped(fused), *arrays),
    }
    if N <= _DENSE_LIMIT and dtype == "f32":
        contestants["jax.nn"] = jitted(swapped(dense) if layout == "BHND" else dense, *arrays)
    return Race(contestants, 4 * B * H * D * N * ((N + 1) / 2 if causal else N), tolerance=DTYPES[dtype][1], goal=goal)


def _named(shape: tuple[int, ...], causal: bool, dtype: str = "f32", layout: str = "BHND") -> str:
    return f"{'causal' if causal else 'dense'} {dtype} {layout} " + " ".join(map("{}={}".format, "BHND", shape))


def plain_rows(settings: Settings) -> Rows:
    """At 2,048 tokens, every dtype and head size; at the other lengths, head sizes and layouts take turns."""
    cases = [(2048, D, causal, dtype, "BHND") for D in (64, 128) for causal in (False, True) for dtype in DTYPES]
    cases += [(2048, D, causal, "f32", "BNHD") for D in (64, 128) for causal in (False, True)]
    for N in (128, 16384):
        for turn, (causal, dtype) in enumerate(itertools.product((False, True), DTYPES)):
            cases.append((N, (64, 128)[turn % 2], causal, dtype, ("BHND", "BNHD")[turn // 2 % 2]))
    for N, D, causal, dtype, layout in cases:
        case = (*_BATCH_AND_HEADS[N], settings.size(N), D), causal, dtype, layout
        yield _named(*case), partial(plain, *case, goal=1.5 if N == 2048 else 1.0)


def _document_ids(N: int) -> np.ndarray[Any, Any]:
    lengths = np.random.default_rng(0).integers(_DOCUMENT // 2, _DOCUMENT * 3 // 2, N)
    return np.searchsorted(lengths.cumsum(), np.arange(N), "right").astype(np.int32)


def _by_document(ids: np.ndarray[Any, Any]) -> Callable[..., Any]:
    """One causal call for each document, which does no masked work beyond the diagonal's."""
    lengths = np.bincount(ids).tolist()

    def attend(*arrays: Any) -> Any:
        documents = zip(*(x.split(lengths, dim=2) for x in arrays))
        return torch.cat([sdpa(*document, is_causal=True) for document in documents], dim=2)

    return attend


def _in_bands(N: int, rows: int) -> Callable[..., Any]:
    """A window as one call for each band of queries, over only the keys that it can see."""
    bands = []
    for start in range(0, N, rows):
        queries, keys = slice(start, min(start + rows, N)), slice(max(start - _WINDOW + 1, 0), min(start + rows, N))
        age = torch.arange(N)[queries, None] - torch.arange(N)[keys]
        bands.append((queries, keys, torch.zeros(age.shape).masked_fill((age < 0) | (age >= _WINDOW), -torch.inf)))

    def attend(q: Any, k: Any, v: Any) -> Any:
        return torch.cat([sdpa(q[:, :, i], k[:, :, j], v[:, :, j], attn_mask=mask) for i, j, mask in bands], dim=2)

    return attend


def _masked(settings: Settings, kind: str, H: int, N: int) -> Race:
    """Intent finds its blocks within the time; FlexAttention's are found beforehand."""
    arrays, ids, slopes = normal(*[(1, H, N, 64)] * 3), _document_ids(N), nn.scores.alibi_slopes(H)
    their_ids, their_slopes = peers.tensors(ids, slopes)
    places = np.arange(N)
    score, their_score, mask, their_mask, seen = None, None, nn.masks.causal(), lambda b, h, i, j: j <= i, places + 1
    if kind == "window":
        mask, their_mask = nn.masks.window(_WINDOW - 1), lambda b, h, i, j: (j <= i) & (i - j < _WINDOW)
        seen = np.minimum(seen, _WINDOW)
    elif kind == "documents":
        mask, their_mask = mask & nn.masks.documents(ids), lambda b, h, i, j: (j <= i) & (their_ids[i] == their_ids[j])
        seen = seen - np.searchsorted(ids, ids)
    else:
        score = nn.scores.softcap(_CAP) >> nn.scores.alibi(slopes)

        def their_score(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            return _CAP * torch.tanh(s / _CAP) - their_slopes[h] * (i - j)

    def own(q: Any, k: Any, v: Any, mask: Any, score: Any) -> Any:
        return nn.attention(q, k, v, mask_fn=mask, score_fn=score)

    contestants = {INTENT: jitted(own, *arrays, mask, score)}
    if settings.compile_peers:
        blocks = create_block_mask(their_mask, None, None, N, N, device="cpu")
        flex = partial(flex_attention, score_mod=their_score, block_mask=blocks)
        contestants |= peers.compiled("FlexAttention", settings, lambda q, k, v: flex(q, k, v), *arrays)
    if kind == "window":
        contestants |= {f"SDPA in bands of {n}": peers.eager(_in_bands(N, n), *arrays) for n in (64, 256)}
    elif kind == "documents":
        contestants["SDPA by document"] = peers.eager(_by_document(ids), *arrays)
    else:
        i, j = torch.arange(N)[:, None], torch.arange(N)[None]
        visible = their_mask(0, 0, i, j)

        def with_scores(q: Any, k: Any, v: Any) -> Any:
            scores = their_score(q @ k.mT / 8, 0, torch.arange(H)[:, None, None], i, j)  # type: ignore[misc]
            return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v

        contestants["PyTorch"] = peers.eager(with_scores, *arrays)
    return Race(contestants, 4 * H * 64 * float(seen.sum()), goal=1.0 if score is not None else 1.5)


def mask_rows(settings: Settings) -> Rows:
    for kind, N in [*itertools.product(("window", "documents"), (2048, 16384)), ("softcap with ALiBi", 2048)]:
        yield f"{kind} H=8 N={settings.size(N)} D=64", partial(_masked, settings, kind, 8, settings.size(N))


def _training(N: int, documents: bool) -> Race:
    arrays, places = normal(*[(1, 8, N, 64)] * 4), np.arange(N)
    ids = _document_ids(N) if documents else np.zeros(N, np.int32)
    visible = (ids[:, None] == ids) & (places[:, None] >= places)
    mask = nn.masks.causal() & nn.masks.documents(ids) if documents else nn.masks.causal()
    fused = _by_document(ids) if documents else partial(sdpa, is_causal=True)
    dense = partial(jax.nn.dot_product_attention, is_causal=True, mask=visible if documents else None)
    own = jax_gradients(lambda q, k, v, mask: nn.attention(q, k, v, mask_fn=mask), 3)
    contestants = {
        INTENT: jitted(own, *arrays[:3], mask, arrays[3]),
        "SDPA by document" if documents else "SDPA": peers.eager(peers.with_gradients(fused, 3), *arrays),
        "jax.nn": jitted(jax_gradients(swapped(dense), 3), *arrays),
    }
    return Race(contestants, 14 * 8 * 64 * float(visible.sum()), goal=1.5)


def gradient_rows(settings: Settings) -> Rows:
    N = settings.size(2048)
    yield f"causal, forward and backward H=8 N={N} D=64", partial(_training, N, False)
    yield f"documents, forward and backward H=8 N={N} D=64", partial(_training, N, True)


def _decoding(K: int, paged: bool) -> Race:
    (q, k, v), lengths, page = normal((1, 32, 1, 128), *[(1, 8, K, 128)] * 2), jnp.array([K]), 16

    def regrouped(q: Any, k: Any, v: Any) -> Any:
        """The heads of a group as the queries of one head, which is quicker than `enable_gqa`."""
        return sdpa(q.reshape(1, 8, 4, 128), k, v).reshape(q.shape)

    def products(q: Any, k: Any, v: Any) -> Any:
        return ((q.reshape(1, 8, 4, 128) * 128**-0.5 @ k.mT).softmax(-1) @ v).reshape(q.shape)

    # The peers have no paged kernel. Their users would keep the cache contiguous, so that is how they get it.
    contestants = {
        INTENT: jitted(nn.decode_attention, q, k, v, lengths),
        "SDPA, regrouped": peers.eager(regrouped, q, k, v),
        "two products": peers.eager(products, q, k, v),
    }
    if paged:
        order = np.random.default_rng(0).permutation(K // page)
        pools = (x[0].reshape(8, -1, page, 128).swapaxes(0, 1)[order] for x in (k, v))
        table = jnp.asarray(order.argsort()[None], jnp.int32)
        contestants[INTENT] = jitted(nn.paged_attention, q, *pools, table, lengths)
    return Race(contestants, traffic=k.nbytes + v.nbytes)


def decoding_rows(settings: Settings) -> Rows:
    K = settings.size(8192)
    yield f"contiguous, 32 heads over 8, K={K} D=128", partial(_decoding, K, False)
    yield f"pages of 16, 32 heads over 8, K={K} D=128", partial(_decoding, K, True)


def odd_size_rows(settings: Settings) -> Rows:
    N = settings.size(2048)
    for shape in ((1, 8, N - 1, 64), (1, 8, N + 1, 64), (1, 8, N, 80)):
        yield _named(shape, True), partial(plain, shape, True)
    # Successive tokens of a head lie 4,096 bytes apart, and so share a set of the cache.
    yield _named((1, 16, N, 64), True, layout="BNHD"), partial(plain, (1, 16, N, 64), True, layout="BNHD")


def xla_rows(settings: Settings) -> Rows:
    def race(shape: tuple[int, ...]) -> Race:
        whole = plain(shape, True, backend="xla")
        return Race({name: whole.contestants[name] for name in (INTENT, "jax.nn")}, whole.flops, goal=2.5)

    for D in (64, 128):
        yield _named(shape := (1, 8, settings.size(2048), D), True), partial(race, shape)


def _held_to_avx2(settings: Settings, shape: tuple[int, ...], causal: bool) -> Timing:
    whole = plain(shape, causal, target="avx2")
    return timed(Race({name: whole.contestants[name] for name in (INTENT, "SDPA")}), settings)


def avx2_rows(settings: Settings) -> Rows:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return
    limits = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    for D, causal in ((64, True), (128, False)):
        shape = (1, 8, settings.size(2048), D)
        yield _named(shape, causal), partial(in_child, _held_to_avx2, settings, shape, causal, environment=limits)
