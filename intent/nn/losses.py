# mypy: disable-error-code="name-defined, valid-type"
"""Losses that never hold their logits."""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent.language as I
from intent.nn import scores, softmax
from intent.nn.arguments import as_array, require_floats, require_integers, variadic
from lowering.errors import IntentError
from lowering.options import OptionsArgument


def _combine(earlier: Any, later: Any) -> Any:
    return I.record(words=softmax.combine(earlier.words, later.words), target=earlier.target + later.target)


@variadic
def cross_entropy(
    x: I.In["T", ("N", "D")],
    weight: I.In["W", ("V", "D")],
    labels: I.In["L", ("N",)],
    losses: I.Out["A", ("N",)],
    IGNORED: I.Constexpr[int],
    A: I.Constexpr,
    CHANGES: I.Constexpr,
    SMOOTHING: I.Constexpr[float],
    Z_LOSS: I.Constexpr[float],
    PADDED: I.Constexpr[bool],
    *arrays: Any,
) -> None:
    require_floats(x=x, weight=weight)
    require_integers(labels=labels)
    N, V = x.shape[0], weight.shape[0]
    bias, cap = CHANGES.unflatten(arrays)
    targets = I.cast(labels, I.index)
    counted = targets != IGNORED
    # An ignored token is not read, so whatever it holds stays out of the gradient of the weight.
    tokens = I.gather(x, (I.domain(0, N), ...), valid=counted[:, None])

    def summarize(rows: I.Tensor, words: I.Tensor, *biases: I.Tensor) -> Any:
        logits = I.matmul(tokens, rows, transpose_rhs=True, acc_dtype=A)
        for own in biases:
            logits = logits + I.cast(own, A)[None, :]
        if cap is not None:
            logits = cap(logits)
        # Where an ignored token sees no word, blocks of them are skipped. That pays only if there are many.
        visible = words[None, :] < I.select(counted, V, 0)[:, None] if PADDED else None
        seen = logits if visible is None else I.select(visible, logits, 0.0)
        target = I.reduce.sum(I.select(targets[:, None] == words[None, :], seen, 0.0), axis=1)
        if SMOOTHING:
            target = (1 - SMOOTHING) * target + SMOOTHING / max(V, 1) * I.reduce.sum(seen, axis=1)
        return I.record(words=softmax.summarize(logits, visible=visible), target=target)

    identity = I.record(words=softmax.identity(N, dtype=A), target=I.zeros((N,), A))
    source = weight[...], I.indices(I.domain(0, V)), *([] if bias is None else [bias[...]])
    summary = I.region_fold(source, 0, summarize, _combine, identity)
    lse = softmax.logsumexp(summary.words)
    loss = lse - summary.target + Z_LOSS * lse * lse if Z_LOSS else lse - summary.target
    losses[:] = I.select(counted, I.select((targets >= 0) & (targets < V), loss, math.nan), 0.0)


def _changes(bias: Any, softcap: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten((bias, None if softcap is None else scores.softcap(softcap)))


def _wide(x: Any, weight: Any) -> Any:
    return I.f64 if np.float64 in (x.dtype, weight.dtype) else I.f32


def padded_cross_entropy(x: Any, weight: Any, labels: Any, bias: Any, softcap: Any, smoothing: float) -> jax.Array:
    """For `x` [N, D] whose last tokens are padding, with the label -100. They cost no work."""
    arrays, changes = _changes(bias, softcap)
    settings = -100, _wide(x, weight), changes, smoothing, 0.0, True, *arrays
    return cross_entropy(arrays, None)(x, weight, labels, *settings)


def _number(name: str, value: Any, most: float, bounds: str) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= float(value) <= most:
        raise IntentError(f"'{name}' must be a Python number {bounds}, but got {value!r}")
    return float(value)


def linear_cross_entropy(
    x: Any,
    weight: Any,
    labels: Any,
    ignore_index: int = -100,
    *,
    bias: Any = None,
    softcap: Any = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    options: OptionsArgument = None,
) -> jax.Array:
    """Each token's cross-entropy under the logits `x @ weight.T`, for `x` [..., D], `weight` [V, D] and `labels` [...].

    `bias` [V] is added to the logits, and then `softcap` bounds them. `label_smoothing` is PyTorch's: that share of the
    target is spread over the whole vocabulary. `z_loss * logsumexp(logits) ** 2` is added to the loss.
    The loss is 0 where the label is `ignore_index`, and NaN where it is any other number outside the vocabulary.
    """
    x, weight, labels = as_array("x", x), as_array("weight", weight), as_array("labels", labels)
    if not x.ndim or labels.shape != x.shape[:-1]:
        raise IntentError(f"'labels' has the shape {list(labels.shape)}, but 'x' [..., D] has {list(x.shape)}")
    if not isinstance(ignore_index, int | np.integer):
        raise IntentError(f"'ignore_index' must be a Python integer, but got {ignore_index!r}")
    if bias is not None:
        bias = as_array("bias", bias)
        if bias.shape != weight.shape[:1] or not jnp.issubdtype(bias.dtype, jnp.floating):
            found = f"{bias.dtype}{list(bias.shape)}"
            raise IntentError(f"'bias' must hold floats in the shape {list(weight.shape[:1])}, but got {found}")
    smoothing = _number("label_smoothing", label_smoothing, 1, "from 0 to 1")
    z_loss = _number("z_loss", z_loss, sys.float_info.max, "that is finite and not negative")
    (arrays, changes), wide = _changes(bias, softcap), _wide(x, weight)
    kernel = cross_entropy(arrays, options, "N")
    settings = ignore_index, wide, changes, smoothing, z_loss, False, *arrays
    if x.ndim == 2:
        return kernel(x, weight, labels, *settings)
    return kernel(x.reshape(labels.size, x.shape[-1]), weight, labels.ravel(), *settings).reshape(labels.shape)
