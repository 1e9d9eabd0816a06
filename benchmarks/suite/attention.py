"""Attention races: plain, masked, with gradients, and decoding."""

from __future__ import annotations

import dataclasses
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
from benchmarks.harness import INTENT, WITH_GRADIENTS, Race, Rows, Run, Settings, jitted, normal
from benchmarks.peers import Problem, in_torch
from benchmarks.peers.problem import jax_gradients
from benchmarks.peers.runtimes import Graph, in_onnx_runtime, openvino, openvino_run
from benchmarks.suite.entry import BANDWIDTH_GOAL, LEAST_RATIO
from examples.attention import attention
from intent import nn
from lowering.cpus import host

DTYPES = {"f32": (jnp.float32, 1e-3), "f16": (jnp.float16, 1e-2), "bf16": (jnp.bfloat16, 4e-2)}
_BATCH_AND_HEADS = {128: (16, 8), 2048: (1, 8), 16384: (1, 2)}
_DENSE_LIMIT = 4096
"""Past this many tokens, a peer that holds every score or a whole mask is left out."""
_WINDOW, _DOCUMENT, _CAP = 256, 200, 30.0


def swapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function in the other layout."""
    return lambda *arrays: function(*(x.swapaxes(1, 2) for x in arrays)).swapaxes(1, 2)


def _in_openvino(causal: bool, layout: str, problem: Problem) -> Run:
    ops, arrays = openvino.opset13, problem.copies()
    element = {"float32": openvino.Type.f32, "float16": openvino.Type.f16, "bfloat16": openvino.Type.bf16}
    inputs = [ops.parameter(x.shape, element[x.dtype.name]) for x in arrays]
    turned = (lambda x: x) if layout == "BHND" else partial(ops.transpose, input_order=np.int32([0, 2, 1, 3]))
    result = turned(ops.scaled_dot_product_attention(*map(turned, inputs), causal=causal))
    return openvino_run(openvino.Model([result], inputs), arrays, problem)


def _onnx_attention(shape: tuple[int, ...], causal: bool, layout: str) -> Graph:
    """Its fused operators take [batch, tokens, heads * width]. In the other layout, each head is a batch."""
    B, H, N, D = shape
    flat, heads = ((B * H, N, D), 1) if layout == "BHND" else ((B, N, H * D), H)
    nodes = f"y = com.microsoft.MultiHeadAttention<num_heads={heads}>(q, k, v)"
    if causal:
        nodes = f"""
            last = Constant<value=int32[{flat[0]}] {{{", ".join([str(N - 1)] * flat[0])}}}>()
            length = Constant<value=int32 {{{N}}}>()
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads={heads}, kv_num_heads={heads}>(
                q, k, v, "", "", last, length)"""
    return Graph("q k v", nodes, lambda *arrays: [x.reshape(flat) for x in arrays], flat)


def plain(
    settings: Settings, shape: tuple[int, ...], causal: bool, dtype: str = "f32", layout: str = "BHND", **options: Any
) -> Race:
    B, H, N, D = shape
    arrays = normal(*[shape if layout == "BHND" else (B, N, H, D)] * 3, dtype=DTYPES[dtype][0])
    fused: Callable[..., Any] = partial(sdpa, is_causal=causal)
    if layout == "BHND":
        own: Callable[..., Any] = partial(attention.options(**options), scale=D**-0.5, CAUSAL=causal)
    else:
        own = partial(nn.dot_product_attention, is_causal=causal, options=options)
    fused = fused if layout == "BHND" else swapped(fused)
    theirs = in_torch(_widened(fused, dtype), "SDPA")
    if dtype == "f16" and N <= _DENSE_LIMIT:
        theirs |= in_torch(fused, "SDPA in f16")
    if N <= _DENSE_LIMIT or not causal:
        theirs["OpenVINO"] = partial(_in_openvino, causal, layout)
        theirs |= in_onnx_runtime(_onnx_attention(shape, causal, layout)) if dtype == "f32" else {}
    is_held_to_the_limit = dtype == "bf16" and not causal and N >= 2048
    return Race(
        {INTENT: jitted(own, *arrays), **Problem(arrays, arrays[:1], settings).runs(theirs)},
        4 * B * H * D * N * ((N + 1) / 2 if causal else N),
        4 * arrays[0].nbytes,
        DTYPES[dtype][1],
        LEAST_RATIO,
        "bf16" if dtype == "bf16" else "f32",
        0.75 if is_held_to_the_limit else None,
    )


def _widened(function: Callable[..., Any], dtype: str) -> Callable[..., Any]:
    """Where the processor has no products of a 16-bit type, PyTorch gets copies in f32, within its time."""
    if dtype == "f32" or host().has({"f16": "avx512fp16", "bf16": "avx512bf16"}[dtype]):
        return function
    return lambda *arrays: function(*(x.float() for x in arrays)).to(arrays[0].dtype)


def _named(shape: tuple[int, ...], causal: bool, dtype: str = "f32", layout: str = "BHND") -> str:
    return f"{'causal' if causal else 'dense'} {dtype} {layout} " + " ".join(map("{}={}".format, "BHND", shape))


def _plain_rows(settings: Settings) -> Rows:
    """At 2,048 tokens, every dtype and head size; at the other lengths, head sizes and layouts take turns."""
    cases = [(2048, D, causal, dtype, "BHND") for D in (64, 128) for causal in (False, True) for dtype in DTYPES]
    cases += [(2048, D, causal, "f32", "BNHD") for D in (64, 128) for causal in (False, True)]
    for N in (128, 16384):
        for turn, (causal, dtype) in enumerate(itertools.product((False, True), DTYPES)):
            cases.append((N, (64, 128)[turn % 2], causal, dtype, ("BHND", "BNHD")[turn // 2 % 2]))
    for N, D, causal, dtype, layout in cases:
        case = (*_BATCH_AND_HEADS[N], settings.size(N, 2), D), causal, dtype, layout
        yield _named(*case), partial(plain, settings, *case)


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
    if settings.with_peers and settings.compile_peers:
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
    return Race(contestants, 4 * H * 64 * float(seen.sum()), goal=LEAST_RATIO)


def _mask_rows(settings: Settings) -> Rows:
    for kind, N in [*itertools.product(("window", "documents"), (2048, 16384)), ("softcap with ALiBi", 2048)]:
        tokens = settings.size(N, 1 if kind in ("window", "documents") else 2)
        yield f"{kind} H=8 N={tokens} D=64", partial(_masked, settings, kind, 8, tokens)


def _training(N: int, mask_name: str, dtype: str) -> Race:
    arrays, places = normal(*[(1, 8, N, 64)] * 4, dtype=DTYPES[dtype][0]), np.arange(N)
    mask, fused, seen = None, sdpa, np.full(N, N)
    if mask_name == "causal":
        mask, fused, seen = nn.masks.causal(), partial(sdpa, is_causal=True), places + 1
    elif mask_name == "documents":
        ids = _document_ids(N)
        mask, fused = nn.masks.causal() & nn.masks.documents(ids), _by_document(ids)
        seen = places + 1 - np.searchsorted(ids, ids)
    own = jax_gradients(lambda q, k, v, mask: nn.attention(q, k, v, mask_fn=mask), 3)
    contestants = {
        INTENT: jitted(own, *arrays[:3], mask, arrays[3]),
        "SDPA": peers.eager(peers.with_gradients(_widened(fused, dtype), 3), *arrays),
    }
    # Two products forward and five backward, one of which finds the scores again.
    flops, share = 14 * 8 * 64 * float(seen.sum()), 0.6 if (mask_name, dtype) == ("dense", "bf16") else None
    return Race(contestants, flops, 0, DTYPES[dtype][1], LEAST_RATIO, dtype, share)


def _gradient_rows(settings: Settings) -> Rows:
    for mask, dtype in (("causal", "f32"), ("documents", "f32"), ("dense", "bf16"), ("causal", "bf16")):
        N = settings.size(2048, 1 if mask == "documents" else 2)
        yield f"{mask} {dtype} H=8 N={N} D=64{WITH_GRADIENTS}", partial(_training, N, mask, dtype)


def _decoding(settings: Settings, K: int, paged: bool) -> Race:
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
    regrouped_problem = Problem([q.reshape(1, 8, 4, 128), k, v], [q], settings)
    nodes = "y = com.microsoft.MultiHeadAttention<num_heads=1>(q, k, v)"
    graph = Graph("q k v", nodes, lambda q, k, v: (q[0], k.swapaxes(0, 1), v.swapaxes(0, 1)), (8, 4, 128))
    contestants |= regrouped_problem.runs(in_onnx_runtime(graph) | {"OpenVINO": partial(_in_openvino, False, "BHND")})
    if paged:
        order = np.random.default_rng(0).permutation(K // page)
        pools = (x[0].reshape(8, -1, page, 128).swapaxes(0, 1)[order] for x in (k, v))
        table = jnp.asarray(order.argsort()[None], jnp.int32)
        contestants[INTENT] = jitted(nn.paged_attention, q, *pools, table, lengths)
    return Race(contestants, traffic=k.nbytes + v.nbytes, goal=LEAST_RATIO, share_goal=BANDWIDTH_GOAL)


def _decoding_rows(settings: Settings) -> Rows:
    K = settings.size(8192)
    yield f"decoding, contiguous, 32 heads over 8, K={K} D=128", partial(_decoding, settings, K, False)
    yield f"decoding, pages of 16, 32 heads over 8, K={K} D=128", partial(_decoding, settings, K, True)


def rows(settings: Settings) -> Rows:
    for some in (_plain_rows, _mask_rows, _gradient_rows, _decoding_rows):
        yield from some(settings)


def odd_size_rows(settings: Settings) -> Rows:
    N = settings.size(2048)
    for shape in ((1, 8, N - 1, 64), (1, 8, N + 1, 64), (1, 8, N, 80)):
        yield _named(shape, True), partial(plain, settings, shape, True)
    # Successive tokens of a head lie 4,096 bytes apart, and so share a set of the cache.
    yield _named((1, 16, N, 64), True, layout="BNHD"), partial(plain, settings, (1, 16, N, 64), True, layout="BNHD")


def xla_rows(settings: Settings) -> Rows:
    def race(shape: tuple[int, ...]) -> Race:
        whole = plain(dataclasses.replace(settings, with_peers=False), shape, True, backend="xla")
        dense = jitted(swapped(partial(jax.nn.dot_product_attention, is_causal=True)), *normal(*[shape] * 3))
        return Race({**whole.contestants, "jax.nn": dense}, whole.flops, goal=2.5)

    for D in (64, 128):
        yield _named(shape := (1, 8, settings.size(2048), D), True), partial(race, shape)
