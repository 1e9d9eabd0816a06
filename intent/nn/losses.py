# mypy: disable-error-code="name-defined, valid-type"
"""Losses that never hold their logits."""

import math
from typing import Any

import jax
import numpy as np

import intent
import intent.language as I
from intent.nn import softmax
from intent.nn.arguments import as_array, configured, require_floats, require_integers
from lowering.errors import IntentError
from lowering.options import OptionsArgument


def _combine(earlier: Any, later: Any) -> Any:
    return I.record(words=softmax.combine(earlier.words, later.words), label=earlier.label + later.label)


@intent.kernel
def cross_entropy(
    x: I.In["T", ("N", "D")],
    weight: I.In["W", ("V", "D")],
    labels: I.In["L", ("N",)],
    losses: I.Out["A", ("N",)],
    IGNORED: I.Constexpr[int],
    A: I.Constexpr,
) -> None:
    require_floats(x=x, weight=weight)
    require_integers(labels=labels)
    N, V = x.shape[0], weight.shape[0]
    targets = I.cast(labels, I.index)
    counted = targets != IGNORED
    # An ignored token is not read, so whatever it holds stays out of the gradient of the weight.
    tokens = I.gather(x, (I.domain(0, N), ...), valid=counted[:, None])

    def summarize(rows: I.Tensor, words: I.Tensor) -> Any:
        logits = I.matmul(tokens, rows, transpose_rhs=True, acc_dtype=A)
        label = I.reduce.sum(I.select(targets[:, None] == words[None, :], logits, 0.0), axis=1)
        return I.record(words=softmax.summarize(logits), label=label)

    identity = I.record(words=softmax.identity(N, dtype=A), label=I.zeros((N,), A))
    summary = I.region_fold((weight[...], I.indices(I.domain(0, V))), 0, summarize, _combine, identity)
    loss = I.select((targets >= 0) & (targets < V), softmax.logsumexp(summary.words) - summary.label, math.nan)
    losses[:] = I.select(counted, loss, 0.0)


def linear_cross_entropy(
    x: Any, weight: Any, labels: Any, ignore_index: int = -100, *, options: OptionsArgument = None
) -> jax.Array:
    """Each token's cross-entropy under the logits `x @ weight.T`, for `x` [..., D], `weight` [V, D] and `labels` [...].

    The loss is 0 where the label is `ignore_index`, and NaN where it is any other number outside the vocabulary.
    """
    x, weight, labels = as_array("x", x), as_array("weight", weight), as_array("labels", labels)
    if not x.ndim or labels.shape != x.shape[:-1]:
        raise IntentError(f"'labels' has the shape {list(labels.shape)}, but 'x' [..., D] has {list(x.shape)}")
    if not isinstance(ignore_index, int | np.integer):
        raise IntentError(f"'ignore_index' must be a Python integer, but got {ignore_index!r}")
    kernel, wide = configured(cross_entropy, options), I.f64 if np.float64 in (x.dtype, weight.dtype) else I.f32
    if x.ndim == 2:
        return kernel(x, weight, labels, ignore_index, wide)
    return kernel(x.reshape(labels.size, x.shape[-1]), weight, labels.ravel(), ignore_index, wide).reshape(labels.shape)
