"""Common masks, for `mask_fn`. Compose them with `&`, `|` and `~`.

Query i sees key j where the mask is true. A Python number becomes part of the program. An array is an input, so new
values compile nothing; it may lack the leading axes of the shape that is given for it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import intent.language as I
from intent.nn.rules import Mask, broadcast_read
from lowering.errors import IntentError

__all__ = [
    "Mask", "block_causal", "causal", "chunked", "dense", "dilated", "documents", "neighborhood", "padding", "prefix",
    "spans", "window",
]  # fmt: skip


def _integer(name: str, array: Any, *place: Any) -> Any:
    value = broadcast_read(name, array, *place)
    if not (isinstance(value, int) or (isinstance(value, I.Tensor) and value.dtype.is_integer)):
        raise IntentError(f"'{name}' must hold integers, not {getattr(value, 'dtype', type(value).__name__)}")
    return value


def _count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise IntentError(f"'{name}' must be a Python integer of at least {least}, but got {value!r}")
    return int(value)


def _causal(b: Any, h: Any, i: Any, j: Any, *_: Any, offset: Any) -> Any:
    return j <= i + _integer("offset", offset, b)


def causal(offset: Any = 0) -> Mask:
    """`j <= i + offset`, with `offset` [B]. An offset of K - Q lines the last query up with the last key."""
    return Mask.bound(_causal, offset=offset)


def _window(b: Any, h: Any, i: Any, j: Any, *_: Any, before: Any, after: Any) -> Any:
    return (i - _integer("before", before, h) <= j) & (j <= i + _integer("after", after, h))


def window(before: Any, after: Any = 0) -> Mask:
    """`i - before <= j <= i + after`, each [H]. So `window(255)` is causal, and a query sees 256 keys."""
    return Mask.bound(_window, before=before, after=after)


def _prefix(b: Any, h: Any, i: Any, j: Any, *_: Any, length: Any) -> Any:
    return j < _integer("length", length, b)


def prefix(length: Any) -> Mask:
    """`j < length`, with `length` [B]. `prefix(n) | causal()` is a prefix language model."""
    return Mask.bound(_prefix, length=length)


def _padding(b: Any, h: Any, i: Any, j: Any, *_: Any, key_lengths: Any, query_lengths: Any) -> Any:
    keys = True if key_lengths is None else j < _integer("key_lengths", key_lengths, b)
    return keys if query_lengths is None else keys & (i < _integer("query_lengths", query_lengths, b))


def padding(key_lengths: Any = None, query_lengths: Any = None) -> Mask:
    """Hides the keys, and empties the rows, that lie past each sequence's length [B]."""
    return Mask.bound(_padding, key_lengths=key_lengths, query_lengths=query_lengths)


def _dilated(b: Any, h: Any, i: Any, j: Any, *_: Any, step: int) -> Any:
    return (i - j) % step == 0


def dilated(step: int) -> Mask:
    """Every `step`-th key, counted from the query."""
    return Mask.bound(_dilated, step=_count("step", step))


def _block_causal(b: Any, h: Any, i: Any, j: Any, *_: Any, size: int) -> Any:
    return j // size <= i // size


def block_causal(size: int) -> Mask:
    """The query's own block of `size` tokens, and all the blocks before it."""
    return Mask.bound(_block_causal, size=_count("size", size))


def _chunked(b: Any, h: Any, i: Any, j: Any, *_: Any, size: int) -> Any:
    return j // size == i // size


def chunked(size: int) -> Mask:
    """The query's own block of `size` tokens."""
    return Mask.bound(_chunked, size=_count("size", size))


def _documents(b: Any, h: Any, i: Any, j: Any, *_: Any, ids: Any, key_ids: Any) -> Any:
    return _integer("ids", ids, b, i) == _integer("key_ids", ids if key_ids is None else key_ids, b, j)


def documents(ids: Any, key_ids: Any = None) -> Mask:
    """The keys with the query's own id, from `ids` [B, Q] and `key_ids` [B, K]. The ids need not be sorted."""
    return Mask.bound(_documents, ids=ids, key_ids=key_ids)


def _spans(b: Any, h: Any, i: Any, j: Any, *_: Any, start: Any, end: Any) -> Any:
    return (_integer("start", start, b, i) <= j) & (j < _integer("end", end, b, i))


def spans(start: Any, end: Any) -> Mask:
    """`start[i] <= j < end[i]`, each [B, Q]."""
    return Mask.bound(_spans, start=start, end=end)


def _neighborhood(b: Any, h: Any, i: Any, j: Any, *_: Any, height: int, width: int, radius: int) -> Any:
    def near(query: Any, key: Any, length: int) -> Any:
        centre = I.clamp(query, radius, length - 1 - radius) if length > 2 * radius else length // 2
        return I.abs(centre - key) <= radius

    return near(i // width, j // width, height) & near(i % width, j % width, width)


def neighborhood(height: int, width: int, radius: int) -> Mask:
    """For the tokens of a row-major image: a square around the query, moved inwards at the edges."""
    sizes = {"height": _count("height", height), "width": _count("width", width), "radius": _count("radius", radius, 0)}
    return Mask.bound(_neighborhood, **sizes)


def _dense(b: Any, h: Any, i: Any, j: Any, *_: Any, mask: Any) -> Any:
    if getattr(mask, "dtype", None) is not I.bool:
        raise IntentError(f"'mask' must be an array of bool, not of {getattr(mask, 'dtype', type(mask).__name__)}")
    return broadcast_read("mask", mask, b, h, i, j)


def dense(mask: Any) -> Mask:
    """A boolean array that broadcasts to [B, H, Q, K]. Its empty blocks are skipped too."""
    return Mask.bound(_dense, mask=mask)
