"""One head of attention: the fold that every attention layer shares."""

from __future__ import annotations

import math
from typing import Any

import intent.language as I
from intent.nn import softmax
from intent.nn.arguments import as_scalar, require_floats
from intent.tracing.scalars import over_pairs
from lowering.errors import IntentError
from lowering.ir.types import BOOL


def scale_for(scale: Any, queries: Any) -> Any:
    return as_scalar("scale", 1 / math.sqrt(max(queries.shape[-1], 1)) if scale is None else scale, queries)


def group_size(heads_axis: int, **tensors: I.Tensor) -> int:
    """How many query heads share each key head, given the queries and then the keys."""
    require_floats(**tensors)
    (query_name, queries), (key_name, keys) = tensors.items()
    heads, shared = queries.shape[heads_axis], keys.shape[heads_axis]
    if queries.shape[-1] == 0:
        raise IntentError(f"'{query_name}' has the shape {list(queries.shape)}, whose head size is 0")
    if shared == 0 or heads % shared:
        raise IntentError(f"'{query_name}' has {heads} heads, which is no multiple of the {shared} of '{key_name}'")
    return max(heads // shared, 1)


def attend(
    b: I.Tensor,
    h: I.Tensor,
    rows: I.Tensor,
    queries: I.Tensor,
    keys: I.Tensor,
    values: I.Tensor,
    scale: I.Tensor,
    mask: Any,
    score: Any,
    operands: tuple[Any, ...],
    keep: Any = None,
) -> tuple[I.Tensor, I.Tensor]:
    """The result and the log-sum-exp of the queries, at the positions `rows`. `keep(i, j)` is dropout's mask."""

    def summarize(keys: I.Tensor, values: I.Tensor, columns: I.Tensor) -> Any:
        i, j = rows[:, None], columns[None, :]
        scores = I.matmul(queries, keys, transpose_rhs=True, acc_dtype=scale.dtype) * scale
        visible = None if mask is None else over_pairs("mask_fn", mask, (b, h, i, j), operands)
        if visible is not None and visible.dtype is not BOOL:
            raise IntentError(f"mask_fn must return a bool, but it returns {visible.dtype}")
        if score is not None:
            changed = over_pairs("score_fn", score, (scores, b, h, i, j), operands, visible)
            scores = I.broadcast_to(I.cast(changed, scale.dtype), scores.shape)
        return softmax.summarize(scores, values, visible, None if keep is None else keep(i, j))

    summary = I.region_fold(
        source=(keys, values, I.indices(I.domain(0, keys.shape[0]))),
        axis=0,
        summarize=summarize,
        combine=softmax.combine,
        identity=softmax.identity(queries.shape[0], values.shape[1], scale.dtype),
    )
    return softmax.mean(summary), softmax.logsumexp(summary)


def with_sink(mean: I.Tensor, lse: I.Tensor, sink: I.Tensor) -> tuple[I.Tensor, I.Tensor]:
    """One more key, whose score is `sink` and whose value is 0."""
    top = I.stop_gradient(I.maximum(lse, sink))
    empty = top == -I.inf
    own = I.exp(lse - top)
    total = own + I.exp(sink - top)
    return mean * I.select(empty, 0.0, own / total)[:, None], I.select(empty, -I.inf, top + I.log(total))
