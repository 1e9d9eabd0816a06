# mypy: disable-error-code="name-defined, valid-type"
"""Attention of a few new tokens over a cache, contiguous or paged."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import intent.language as I
from intent.nn.arguments import as_array, require_integers, variadic
from intent.nn.heads import attend, group_size, scale_for
from intent.nn.rules import pack
from intent.tracing.indexing import Reference
from lowering.errors import IntentError
from lowering.options import OptionsArgument


def _decode_head(
    b: I.Tensor, h: I.Tensor, queries: I.Tensor, keys: I.Tensor, values: I.Tensor, length: Any, scale: Any, rules: Any
) -> Any:
    mask, score, operands = rules
    count = queries.shape[0]
    rows = I.indices(I.domain(0, count)) + (I.cast(length, I.index) - count)

    def visible(b: Any, h: Any, i: Any, j: Any, *operands: Any) -> Any:
        return j <= i if mask is None else (j <= i) & mask(b, h, i, j, *operands)

    # A length past the capacity asks for keys that are out of bounds, and those read as NaN.
    scale = I.select(rows[count - 1] < keys.shape[0], scale, math.nan) if count else scale
    return attend(b, h, rows, queries, keys, values, scale, visible, score, operands)


@variadic
def _decode_attention(
    q: I.In["T", ("B", "H", "Q", "D")],
    k_cache: I.In["C", ("B", "HK", "K", "D")],
    v_cache: I.In["C", ("B", "HK", "K", "DV")],
    lengths: I.In["L", ("B",)],
    output: I.Out["T", ("B", "H", "Q", "DV")],
    lse: I.Out["A", ("B", "H", "Q")],
    scale: I.In["A", ()],
    RULES: I.Constexpr,
    *arrays: Any,
) -> None:
    group, rules = group_size(1, q=q, k_cache=k_cache), RULES.unflatten(arrays)
    require_integers(lengths=lengths)
    for b in I.parallel(I.domain(0, q.shape[0])):
        for h in I.parallel(I.domain(0, q.shape[1])):
            head = b, h // group
            mean, lse[b, h] = _decode_head(b, h, q[b, h], k_cache[head], v_cache[head], lengths[b], scale, rules)
            output[b, h] = I.cast(mean, output.dtype)


@variadic
def _paged_attention(
    q: I.In["T", ("B", "H", "Q", "D")],
    k_pages: I.In["C", ("P", "HK", "S", "D")],
    v_pages: I.In["C", ("P", "HK", "S", "DV")],
    page_table: I.In["N", ("B", "SLOTS")],
    lengths: I.In["L", ("B",)],
    output: I.Out["T", ("B", "H", "Q", "DV")],
    lse: I.Out["A", ("B", "H", "Q")],
    scale: I.In["A", ()],
    RULES: I.Constexpr,
    *arrays: Any,
) -> None:
    group, rules = group_size(1, q=q, k_pages=k_pages), RULES.unflatten(arrays)
    require_integers(page_table=page_table, lengths=lengths)
    size = k_pages.shape[2]
    positions = I.indices(I.domain(0, page_table.shape[1] * size))
    for b in I.parallel(I.domain(0, q.shape[0])):
        for h in I.parallel(I.domain(0, q.shape[1])):
            places = page_table[b, positions // size], h // group, positions % size
            used = (positions < lengths[b])[:, None]
            keys, values = I.gather(k_pages, places, valid=used), I.gather(v_pages, places, valid=used)
            mean, lse[b, h] = _decode_head(b, h, q[b, h], keys, values, lengths[b], scale, rules)
            output[b, h] = I.cast(mean, output.dtype)


@functools.cache
def _in_layer(plain: Any) -> Any:
    """The same kernel for caches that have a leading axis of layers. The index of one follows them."""
    function = plain.__wrapped__

    def kernel(q: Any, k: Reference, v: Reference, layer: I.Tensor, *others: Any) -> None:
        function(q, *[Reference(x.buffer, x.dtype, (layer.node,)) for x in (k, v)], *others)

    q, k, v, *others = inspect.signature(function).parameters.values()
    caches = [x.replace(annotation=I.In[x.annotation.dtype, ("LAYERS", *x.annotation.shape)]) for x in (k, v)]
    layer = inspect.Parameter("layer", q.kind, annotation=I.index)
    kernel.__signature__ = inspect.Signature([q, *caches, layer, *others])  # type: ignore[attr-defined]
    kernel.__name__ = f"{function.__name__}_in_layer"
    return variadic(kernel)


def _caches(layer: Any, **given: Any) -> tuple[Any, ...]:
    """The keys and the values, and then the layer if there is one."""
    keys, values = (as_array(name, x) for name, x in given.items())
    if layer is None:
        return keys, values
    if keys.ndim != 5:
        name = next(iter(given))
        raise IntentError(f"with 'layer', '{name}' needs a leading axis of layers, but its shape is {list(keys.shape)}")
    if isinstance(layer, int | np.integer) and not 0 <= layer < keys.shape[0]:
        raise IntentError(f"'layer' is {layer}, but the caches have {keys.shape[0]} layers, numbered from 0")
    return keys, values, layer


def decode_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any,
    *,
    layer: Any = None,
    mask_fn: Callable[..., Any] | None = None,
    score_fn: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    scale: Any = None,
    return_lse: bool = False,
    options: OptionsArgument = None,
) -> Any:
    """Causal attention of each sequence's last Q tokens, `q` [B, H, Q, D], over caches [B, HK, capacity, D].

    `lengths` [B] counts the tokens in the cache, those Q among them. Time follows the lengths, and what lies past them
    is never seen. The keywords are those of `attention`, with i the query's position in its sequence.
    With `layer`, the caches have a leading axis of layers, and that runtime index picks one in place.
    """
    q = as_array("q", q, 4, "[B, H, Q, D]")
    cache = *_caches(layer, k_cache=k_cache, v_cache=v_cache), as_array("lengths", lengths)
    arrays, rules = pack(q, mask_fn, score_fn, operands)
    kernel = _decode_attention if layer is None else _in_layer(_decode_attention)
    output, lse = kernel(arrays, options, "B Q")(q, *cache, scale_for(scale, q), rules, *arrays)
    return (output, lse) if return_lse else output


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    lengths: Any,
    *,
    layer: Any = None,
    mask_fn: Callable[..., Any] | None = None,
    score_fn: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    scale: Any = None,
    return_lse: bool = False,
    options: OptionsArgument = None,
) -> Any:
    """`decode_attention` over pools of pages [pages, HK, page size, D], read in place.

    Token j of sequence b lies in page `page_table[b, j // page size]`. Unused slots may hold anything.
    """
    q = as_array("q", q, 4, "[B, H, Q, D]")
    pools = _caches(layer, k_pages=k_pages, v_pages=v_pages)
    tables = as_array("page_table", page_table), as_array("lengths", lengths)
    arrays, rules = pack(q, mask_fn, score_fn, operands)
    kernel = _paged_attention if layer is None else _in_layer(_paged_attention)
    output, lse = kernel(arrays, options, "B Q")(q, *pools, *tables, scale_for(scale, q), rules, *arrays)
    return (output, lse) if return_lse else output
