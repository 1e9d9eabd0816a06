# mypy: disable-error-code="name-defined, valid-type"
"""Replacements for `jax.nn.dot_product_attention` and for Flax's `attention_fn`."""

import functools
import inspect
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent.language as I
from intent.nn import dropout, masks, scores
from intent.nn.arguments import as_array, variadic
from intent.nn.heads import attend, group_size, scale_for, with_sink
from intent.nn.rules import pack
from intent.runtime.keys import precision_for
from intent.runtime.signature import nearest
from lowering.errors import IntentError
from lowering.jax_internals import Tracer
from lowering.options import OptionsArgument


@variadic
def _dot_product_attention(
    query: I.In["T", ("B", "Q", "H", "D")],
    key: I.In["T", ("B", "K", "HK", "D")],
    value: I.In["T", ("B", "K", "HK", "DV")],
    output: I.Out["T", ("B", "Q", "H", "DV")],
    residual: I.Out["T", ("B", "Q", "H")],
    scale: I.In["A", ()],
    RULES: I.Constexpr,
    DROPOUT: I.Constexpr[float],
    SHARED_DROPOUT: I.Constexpr[bool],
    *arrays: Any,
) -> None:
    B, Q, H, _ = query.shape
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if 0 in (tensor.shape[1], tensor.shape[3]):
            raise IntentError(f"'{name}' has the shape {list(tensor.shape)}: no sequence length or head size may be 0")
    group = group_size(2, query=query, key=key)
    mask, score, _, sinks, seed = RULES.unflatten(arrays)
    rows = I.indices(I.domain(0, Q))
    for b in I.parallel(I.domain(0, B)):
        for h in I.parallel(I.domain(0, H)):
            keep = dropout.keep(DROPOUT, seed, None if SHARED_DROPOUT else b * H + h)
            head = query[b, :, h], key[b, :, h // group], value[b, :, h // group]
            mean, lse = attend(b, h, rows, *head, scale, mask, score, (), keep)
            if sinks is not None:
                mean, lse = with_sink(mean, lse, I.cast(sinks[h], scale.dtype))
            output[b, :, h] = I.cast(dropout.rescaled(DROPOUT, mean), output.dtype)
            residual[b, :, h] = I.cast(I.stop_gradient(lse), residual.dtype)


def _four_axes(name: str, value: Any) -> Any:
    array = as_array(name, value)
    if array.ndim > 4:
        raise IntentError(f"'{name}' must have the shape [B, N, H, D] or [N, H, D], but got {list(array.shape)}")
    return array if array.ndim == 4 else array.reshape((1,) * (4 - array.ndim) + array.shape)


def _stretching(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    array = as_array(name, value)
    if array.ndim > len(shape) or any(own not in (1, full) for own, full in zip(array.shape[::-1], shape[::-1])):
        raise IntentError(f"'{name}' has the shape {list(array.shape)}, which does not broadcast to {list(shape)}")
    return array


def _integers(name: str, value: Any, *shapes: tuple[int, ...]) -> Any:
    if value is None:
        return None
    array = as_array(name, value)
    if array.shape not in shapes or array.dtype.kind not in "iu":
        found = f"{array.dtype}{list(array.shape)}"
        raise IntentError(f"'{name}' must hold integers in the shape {list(shapes[0])}, but got {found}")
    return array


def _window(size: Any) -> masks.Mask:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or any(np.shape(side) or as_array("local_window_size", side).dtype.kind != "i" for side in sides
                              if not isinstance(side, int)):  # fmt: skip
        raise IntentError(f"'local_window_size' must be an integer or a (left, right) pair, but got {size!r}")
    return masks.window(*sides)


def _segments(ids: Any, B: int, Q: int, K: int) -> masks.Mask:
    if isinstance(ids, tuple) and len(ids) == 2 and np.ndim(ids[0]):
        pair = (_integers(f"segment_ids[{n}]", ids[n], (B, length), (length,)) for n, length in enumerate((Q, K)))
        return masks.documents(*pair)
    if Q != K:
        raise IntentError(f"with {Q} queries and {K} keys, 'segment_ids' must be a pair (query ids, key ids)")
    return masks.documents(_integers("segment_ids", ids, (B, Q), (Q,)))


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    segment_ids: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    dropout_rate: float = 0.0,
    dropout_rng: Any = None,
    broadcast_dropout: bool = False,
    options: OptionsArgument = None,
) -> Any:
    """`jax.nn.dot_product_attention`, on `query` [B, Q, H, D], `key` [B, K, HK, D] and `value` [B, K, HK, DV].

    Beyond JAX's arguments: `segment_ids` [B, Q], or a pair for queries and keys, keeps attention within a segment.
    `softcap` bounds the scaled scores, before the bias. `sinks` [H] are scores of one more key whose value is 0.
    Dropout depends only on `dropout_rng` and on positions; `broadcast_dropout` shares it between sequences and heads.
    `docs/nn.md` lists where the results differ from JAX's.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise IntentError(f"'implementation' must be None, 'xla' or 'cudnn', but got {implementation!r}")
    if isinstance(is_causal, Tracer):
        raise IntentError("'is_causal' must be a Python bool: mark it static in jax.jit")
    query = as_array("query", query)
    q, k, v = _four_axes("query", query), _four_axes("key", key), _four_axes("value", value)
    (B, Q, H, _), K = q.shape, k.shape[1]

    visible = [masks.causal()] if is_causal else []
    if local_window_size is not None:
        visible.append(_window(local_window_size))
    if query_seq_lengths is not None or key_value_seq_lengths is not None:
        key_lengths = _integers("key_value_seq_lengths", key_value_seq_lengths, (B,))
        visible.append(masks.padding(key_lengths, _integers("query_seq_lengths", query_seq_lengths, (B,))))
    if segment_ids is not None:
        visible.append(_segments(segment_ids, B, Q, K))
    if mask is not None:
        visible.append(masks.dense(_stretching("mask", mask, (B, H, Q, K))))
    changes = [] if softcap is None else [scores.softcap(softcap)]
    if bias is not None:
        changes.append(scores.bias(_stretching("bias", bias, (B, H, Q, K))))
    if sinks is not None and (sinks := as_array("sinks", sinks)).shape != (H,):
        raise IntentError(f"'sinks' must have the shape [{H}], one score a head, but got {list(sinks.shape)}")

    mask_fn = functools.reduce(operator.and_, visible) if visible else None
    score_fn = functools.reduce(operator.rshift, changes) if changes else None
    arrays, rules = pack(q, mask_fn, score_fn, (), sinks, dropout.seed_for(dropout_rate, dropout_rng))
    dropped = float(dropout_rate), bool(broadcast_dropout and dropout_rate)
    output, residual = _dot_product_attention(arrays, options, "B Q K")(
        q, k, v, scale_for(scale, q), rules, *dropped, *arrays
    )
    if query.ndim < 4:
        output, residual = output.reshape(*query.shape[:-1], -1), residual.reshape(query.shape[:-1])
    return (output, residual) if return_residual else output


def flax_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    is_causal: bool = False,
    *,
    force_fp32_for_softmax: bool = False,
    promote_dtype: Any = None,
    einsum_dot_general: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **keywords: Any,
) -> jax.Array:
    """The `attention_fn` of Flax's attention layers, in nnx and in linen, on arrays [..., N, H, D].

    Linen drops the keywords that a function does not name, so all of Flax's are named. The softmax is always in at
    least f32. Further keywords, bound with `functools.partial`, go to `dot_product_attention`.
    """
    if module is not None:
        raise IntentError("sow_weights needs the matrix of attention weights, which Intent never builds")
    products = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, override in products.items():
        if override is not None:
            raise IntentError(f"flax_attention cannot honour '{name}', since its products are inside a kernel")
    known = inspect.signature(dot_product_attention).parameters
    if unknown := [name for name in keywords if name not in known]:
        raise IntentError(f"flax_attention has no keyword '{unknown[0]}'; {nearest(unknown[0], known)}")
    arrays = [as_array(name, x) for name, x in (("query", query), ("key", key), ("value", value))]
    if promote_dtype is not None:
        arrays, dtype = promote_dtype(tuple(arrays), dtype=dtype), None
    query, key, value = (x.astype(dtype or jnp.result_type(*arrays)) for x in arrays)
    batch = query.shape[:-3]

    def flattened(name: str, x: Any) -> Any:
        if x is None or len(batch) < 2 or (x := as_array(name, x)).ndim < 4:
            return x
        if name in ("mask", "bias") and math.prod(x.shape[:-3]) == 1:
            return x.reshape(x.shape[-3:])
        shape = (*batch, *x.shape[-3:])
        return jnp.broadcast_to(_stretching(name, x, shape), shape).reshape(math.prod(batch), *x.shape[-3:])

    if wanted := precision_for(precision):
        keywords["options"] = {"precision": wanted, **(keywords.get("options") or {})}
    # Flax's own masks are floats.
    mask = None if mask is None else as_array("mask", mask).astype(bool)
    named = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    output = dot_product_attention(
        *(flattened(name, x) for name, x in named.items()),
        is_causal=is_causal,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        **keywords,
    )
    return output.reshape(*query.shape[:-1], value.shape[-1])
