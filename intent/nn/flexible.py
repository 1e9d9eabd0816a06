# mypy: disable-error-code="name-defined, valid-type"
"""Attention with any mask and any score."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import intent
import intent.language as I
from intent.nn import dropout
from intent.nn.arguments import as_array, variadic
from intent.nn.heads import attend, group_size, scale_for
from intent.nn.rules import pack
from lowering.errors import IntentError
from lowering.options import OptionsArgument


@variadic
def _attention(
    q: I.In["T", ("B", "H", "Q", "D")],
    k: I.In["T", ("B", "HK", "K", "D")],
    v: I.In["T", ("B", "HK", "K", "DV")],
    output: I.Out["T", ("B", "H", "Q", "DV")],
    lse: I.Out["A", ("B", "H", "Q")],
    scale: I.In["A", ()],
    RULES: I.Constexpr,
    DROPOUT: I.Constexpr[float],
    *arrays: Any,
) -> None:
    B, H, Q, _ = q.shape
    group = group_size(1, q=q, k=k)
    mask, score, operands, seed = RULES.unflatten(arrays)
    rows = I.indices(I.domain(0, Q))
    for b in I.parallel(I.domain(0, B)):
        for h in I.parallel(I.domain(0, H)):
            keep = dropout.keep(DROPOUT, seed, b * H + h)
            queries, keys, values = q[b, h], k[b, h // group], v[b, h // group]
            mean, lse[b, h] = attend(b, h, rows, queries, keys, values, scale, mask, score, operands, keep)
            output[b, h] = I.cast(dropout.rescaled(DROPOUT, mean), output.dtype)


def _prepared(
    q: Any, k: Any, v: Any, mask_fn: Any, score_fn: Any, operands: Any, scale: Any, options: OptionsArgument,
    dropout_rate: float = 0.0, dropout_rng: Any = None,
) -> tuple[intent.Kernel, tuple[Any, ...]]:  # fmt: skip
    q, k, v = as_array("q", q, 4, "[B, H, Q, D]"), as_array("k", k), as_array("v", v)
    arrays, rules = pack(q, mask_fn, score_fn, operands, dropout.seed_for(dropout_rate, dropout_rng))
    return _attention(arrays, options, "B Q K"), (q, k, v, scale_for(scale, q), rules, float(dropout_rate), *arrays)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask_fn: Callable[..., Any] | None = None,
    score_fn: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    scale: Any = None,
    return_lse: bool = False,
    dropout_rate: float = 0.0,
    dropout_rng: Any = None,
    options: OptionsArgument = None,
) -> Any:
    """Softmax attention of `q` [B, H, Q, D] over `k` [B, HK, K, D] and `v` [B, HK, K, DV], where HK divides H.

    `mask_fn(b, h, i, j, *operands)` says whether query i sees key j, and `score_fn(score, b, h, i, j, *operands)`
    changes the scaled score. Both are written on scalars, and may index the operands, which receive gradients.
    With `return_lse`, also returns each row's natural log-sum-exp [B, H, Q]. A row that sees nothing gives 0 and -inf.
    Dropout is that of `dot_product_attention`, and does not change the log-sum-exp.
    """
    kernel, arguments = _prepared(q, k, v, mask_fn, score_fn, operands, scale, options, dropout_rate, dropout_rng)
    output, lse = kernel(*arguments)
    return (output, lse) if return_lse else output


def attention_plan(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask_fn: Callable[..., Any] | None = None,
    score_fn: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    options: OptionsArgument = None,
) -> Any:
    """The plan that `attention` would run, to read: `.blocks` counts what the mask lets it skip."""
    kernel, arguments = _prepared(q, k, v, mask_fn, score_fn, operands, None, options)
    return kernel.lower(*arguments)


@jax.jit
def _merged(outputs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    stacked = jnp.stack(lses)
    top = jax.lax.stop_gradient(stacked.max(axis=0))
    empty = top == -jnp.inf
    weights = jnp.exp(stacked - jnp.where(empty, 0, top)[None])
    total = jnp.where(empty, 1, weights.sum(axis=0))
    output = ((weights / total[None])[..., None] * jnp.stack(outputs)).sum(axis=0)
    return output.astype(outputs[0].dtype), top + jnp.log(total)


def merge_attention(*parts: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    """Joins `(output, lse)` pairs over disjoint sets of keys into the pair over all of them."""
    if not parts or not all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
        raise IntentError("merge_attention takes one or more (output, lse) pairs, as return_lse=True gives")
    outputs, lses = [as_array("output", part[0]) for part in parts], [as_array("lse", part[1]) for part in parts]
    for n, (output, lse) in enumerate(zip(outputs, lses)):
        if output.shape != outputs[0].shape or lse.shape != output.shape[:-1]:
            expected = f"{list(outputs[0].shape)} and {list(outputs[0].shape[:-1])}"
            raise IntentError(f"part {n} has the shapes {list(output.shape)} and {list(lse.shape)}, not {expected}")
    return _merged(outputs, lses)
