"""Softmax and the normalisations. Channels come last."""

from __future__ import annotations

from collections.abc import Sequence

import intent.language as I
from intent.ops.factory import Operator, require, rounded, widened


def _shifted(x: I.Tensor, axis: int | Sequence[int]) -> I.Tensor:
    y = widened(x)
    return y - I.stop_gradient(y.max(axis, keepdims=True))


@Operator
def softmax(x: I.Tensor, axis: int | Sequence[int] = -1) -> I.Tensor:
    """`exp(x) / sum(exp(x))` along the given axes, which does not overflow."""
    weights = I.exp(_shifted(x, axis))
    return rounded(weights * (1 / weights.sum(axis, keepdims=True)), x)


@Operator
def log_softmax(x: I.Tensor, axis: int | Sequence[int] = -1) -> I.Tensor:
    """`x - log(sum(exp(x)))` along the given axes, which does not overflow."""
    shifted = _shifted(x, axis)
    return rounded(shifted - I.log(I.exp(shifted).sum(axis, keepdims=True)), x)


def _standardised(y: I.Tensor, axes: int | Sequence[int], eps: float) -> I.Tensor:
    """Two passes: the mean of squares less the squared mean would cancel on data far from 0."""
    centred = y - y.mean(axes, keepdims=True)
    return centred * I.rsqrt((centred * centred).mean(axes, keepdims=True) + eps)


def _affine(y: I.Tensor, x: I.Tensor, weight: I.Tensor | None, bias: I.Tensor | None) -> I.Tensor:
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            require(vector.shape == x.shape[-1:], f"'{name}' must have shape {x.shape[-1:]}, but got {vector.shape}")
    y = y if weight is None else y * weight
    return rounded(y if bias is None else y + bias, x)


@Operator
def rms_norm(x: I.Tensor, weight: I.Tensor | None = None, eps: float = 1e-6) -> I.Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axis."""
    y = widened(x)
    return _affine(y * I.rsqrt((y * y).mean(-1, keepdims=True) + eps), x, weight, None)


@Operator
def layer_norm(
    x: I.Tensor, weight: I.Tensor | None = None, bias: I.Tensor | None = None, eps: float = 1e-5
) -> I.Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last axis."""
    return _affine(_standardised(widened(x), -1, eps), x, weight, bias)


@Operator
def group_norm(
    x: I.Tensor, groups: int, weight: I.Tensor | None = None, bias: I.Tensor | None = None, eps: float = 1e-5
) -> I.Tensor:
    """`x` is [batch, ..., channels]. Each group of adjacent channels is normalised over all but the batch."""
    require(x.ndim >= 2, f"'x' must be [batch, ..., channels], but has shape {x.shape}")
    *outer, channels = x.shape
    divides = type(groups) is int and groups > 0 and channels % groups == 0
    require(divides, f"'groups' must divide the {channels} channels, but got {groups!r}")
    grouped = I.reshape(widened(x), (*outer, groups, channels // groups))
    normal = _standardised(grouped, (*range(1, len(outer)), -1), eps)
    return _affine(I.reshape(normal, x.shape), x, weight, bias)
