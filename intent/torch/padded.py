# mypy: disable-error-code="name-defined, valid-type"
"""Attention on arrays that may be padded. The true lengths are inputs, and mask all that lies past them."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import numpy as np

import intent.language as I
from intent.nn import dropout, masks, scores
from intent.nn.arguments import variadic
from intent.nn.heads import attend, with_sink
from intent.nn.rules import pack
from intent.runtime.call import Call
from intent.runtime.keys import matmul_precision
from intent.torch.direct import Bucket
from intent.torch.exchange import TensorSpec, jax_dtype
from intent.torch.families import Forms
from intent.torch.programs import MOST_KEPT
from intent.tracing.tracebacks import user_frames
from lowering.buckets import bucket
from lowering.errors import IntentError
from lowering.jax_internals import register_backend_cache

LENGTHS = jax.ShapeDtypeStruct((3,), np.int32)
_SHORTEST = 64
"""Shorter sequences share its bucket, since each fills about one block anyway."""
_AXES = {
    "query": "B.Q.", "key": "B.K.", "value": "B.K.", "bounds": ".", "factors": ".", "key_valid": "B..K",
    "query_ids": "BQ", "key_ids": "BK", "mask": "B.Qk", "sinks": ".", "seed": "",
}  # fmt: skip
"""Those of each input that hold sequences, queries or keys. A length of 1 stretches, or is one query, but for `K`."""


class Variant(NamedTuple):
    """What selects a kernel, beside shapes and types."""

    inputs: tuple[str, ...]
    """The query, the key and the value; `bounds`, which holds the least and the greatest `j - i` that is seen;
    `factors`, which holds the scale, the soft cap and the rate of dropout; and any others of `_AXES`."""
    transposed: tuple[bool, ...]
    """Which of the first three are [B, N, H, D]. The result is laid out as the query is."""
    has_least: bool
    has_greatest: bool
    has_softcap: bool


def _head(array: Any, is_transposed: bool, b: Any, h: Any, heads: int) -> tuple[Any, ...]:
    """The index of the matrix [N, D] that a query head reads."""
    b, h = 0 if array.shape[0] == 1 else b, h // (heads // array.shape[1 + is_transposed])
    return (b, slice(None), h) if is_transposed else (b, h)


@variadic
def _attention(
    lengths: I.In[I.i32, (3,)],
    query: I.In["T", ("B", "Q1", "Q2", "D")],
    key: I.In["T", ("K0", "K1", "K2", "D")],
    value: I.In["T", ("V0", "V1", "V2", "DV")],
    bounds: I.In[I.i32, (2,)],
    factors: I.In["A", (3,)],
    output: I.Out["T", ("B", "Q1", "Q2", "DV")],
    VARIANT: I.Constexpr,
    RULES: I.Constexpr,
    *arrays: Any,
) -> None:
    H, Q = query.shape[2:0:-1] if VARIANT.transposed[0] else query.shape[1:3]
    mask, bias, _, sinks, seed = RULES.unflatten(arrays)
    sequences, queries, keys = (I.cast(lengths[n], I.index) for n in range(3))
    least, greatest = (I.cast(bounds[n], I.index) for n in range(2))
    scale, cap, rate = (factors[n] for n in range(3))

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        conditions = [j < keys, i < queries, b < sequences]
        conditions += [i + least <= j] if VARIANT.has_least else []
        conditions += [j <= i + greatest] if VARIANT.has_greatest else []
        return functools.reduce(operator.and_, conditions if mask is None else [*conditions, mask(b, h, i, j)])

    def changed(score: Any, *place: Any) -> Any:
        score = cap * I.tanh(score * (1 / cap)) if VARIANT.has_softcap else score
        return score if bias is None else bias(score, *place)

    rows = I.indices(I.domain(0, Q))
    for b in I.parallel(I.domain(0, query.shape[0])):
        for h in I.parallel(I.domain(0, H)):
            keep = dropout.keep(rate, seed, b * H + h)
            q, k, v = (x[_head(x, own, b, h, H)] for x, own in zip((query, key, value), VARIANT.transposed))
            mean, lse = attend(b, h, rows, q, k, v, scale, visible, changed, (), keep)
            if sinks is not None:
                mean, lse = with_sink(mean, lse, I.cast(sinks[h], scale.dtype))
            if seed is not None:
                mean = mean * I.select(rate < 1, 1 / (1 - rate), 0.0)
            output[_head(output, VARIANT.transposed[0], b, h, H)] = I.cast(mean, output.dtype)


def prepared(variant: Variant, lengths: Any, *arrays: Any) -> tuple[Any, tuple[Any, ...]]:
    """The kernel, and its arguments. `lengths` holds the true B, Q and K."""
    named = dict(zip(variant.inputs, arrays))
    visible, bias = [], None
    if "key_valid" in named:
        visible.append(masks.dense(named["key_valid"]))
    if "query_ids" in named:
        visible.append(masks.documents(named["query_ids"], named["key_ids"]))
    if "mask" in named and named["mask"].dtype == bool:
        visible.append(masks.dense(named["mask"]))
    elif "mask" in named:
        bias = scores.bias(named["mask"])
    mask = functools.reduce(operator.and_, visible) if visible else None
    others, rules = pack(arrays[0], mask, bias, (), named.get("sinks"), named.get("seed"))
    return _attention(others, None), (lengths, *arrays[:5], variant, rules, *others)


def _axes(variant: Variant) -> list[str]:
    axes = [_AXES[name] for name in variant.inputs]
    axes[:3] = [
        own[0] + own[2] + ".." if is_transposed else own for own, is_transposed in zip(axes, variant.transposed)
    ]
    return axes


@functools.lru_cache(MOST_KEPT)
def _call(variant: Variant, forms: Forms, symbols: tuple[tuple[str, ...], ...], _precision: object) -> Call:
    """`symbols` has a name for each axis whose length is dynamic."""
    types = [jax.ShapeDtypeStruct(shape, jax_dtype(name, dtype)) for name, (shape, dtype) in zip(variant.inputs, forms)]
    with user_frames, jax.enable_x64(_is_wide(forms)):
        kernel, arguments = prepared(variant, LENGTHS, *types)
        declared = [spec.shape for spec in kernel._signature.arrays.values() if spec.reads][1:]
        pairs = (pair for own in zip(declared, symbols, strict=True) for pair in zip(*own, strict=True))
        return kernel._for_bucket(kernel._bind(arguments), {own: symbol for own, symbol in pairs if symbol})


register_backend_cache(_call, "attention programs of intent.torch")


def _is_wide(forms: Forms) -> bool:
    return any(form.dtype.itemsize == 8 for form in forms)


def bucket_of(variant: Variant, is_dynamic: bool, forms: Forms) -> Bucket:
    """Unless lengths are dynamic, the inputs are padded to the bucket's end. Short ones always are."""
    numbers = [forms[0].shape[0], *(form.shape[2 - own] for form, own in zip(forms[:2], variant.transposed))]
    true, ends, symbols = dict(zip("BQKk", [*numbers, numbers[2]])), [], []
    for name, axes, (shape, dtype) in zip(variant.inputs, _axes(variant), forms, strict=True):
        own_ends, own_symbols = [], []
        for axis, length in zip(axes, shape, strict=True):
            if axis == "." or (length == 1 and axis != "K"):
                end, symbol = max(length, 1), ""
            elif length != true[axis]:
                raise IntentError(f"'{name}' has the shape {list(shape)}, but {axis.upper()} is {true[axis]}")
            else:
                shortest = 2 if axis == "B" else _SHORTEST
                end, symbol = max(bucket(length), shortest), axis.upper() * (is_dynamic and length > shortest)
            own_ends.append(end)
            own_symbols.append(symbol)
        ends.append(TensorSpec(tuple(own_ends), dtype))
        symbols.append(tuple(own_symbols))
    return Bucket(_call(variant, tuple(ends), tuple(symbols), matmul_precision()), _is_wide(forms), true, numbers)
