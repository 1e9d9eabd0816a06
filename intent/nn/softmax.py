"""The softmax monoid, for `I.region_fold` over the last axis of some scores.

A summary holds each row's `maximum`, the `total` of `exp(score - maximum)` and, where there are values, their
`weighted` sum. A row that has seen nothing, or only scores of -inf, has the maximum -inf.
"""

from __future__ import annotations

from typing import Any

import intent
import intent.language as I

__all__ = ["combine", "identity", "logsumexp", "mean", "summarize"]


def _anchor(maximum: I.Tensor) -> I.Tensor:
    """What to subtract before `exp`: -inf - -inf would be NaN."""
    return I.select(maximum == -I.inf, 0.0, maximum)


@intent.fn
def identity(rows: Any, width: Any = None, dtype: Any = I.f32) -> Any:
    """The summary of no scores, for `rows` rows and values of this `width`; with no width, of scores alone."""
    maximum, total = I.full((rows,), -I.inf, dtype), I.zeros((rows,), dtype)
    if width is None:
        return I.record(maximum=maximum, total=total)
    return I.record(maximum=maximum, total=total, weighted=I.zeros((rows, width), dtype))


@intent.fn
def summarize(scores: I.Tensor, values: Any = None, visible: Any = None, keep: Any = None) -> Any:
    """The summary of `scores` [rows, chunk] and `values` [chunk, width].

    Pairs that are not `visible` do not count at all. Pairs outside `keep` count in the total only, as in dropout.
    """
    if visible is not None:
        scores = I.select(visible, scores, -I.inf)
    maximum = I.reduce.max(scores, axis=1)
    weights = I.exp(scores - _anchor(maximum)[:, None])
    if visible is not None:
        weights = I.select(visible, weights, 0.0)
    total = I.reduce.sum(weights, axis=1)
    if values is None:
        return I.record(maximum=maximum, total=total)
    if keep is not None:
        weights = I.select(keep, weights, 0.0)
    return I.record(maximum=maximum, total=total, weighted=I.matmul(weights, values, acc_dtype=scores.dtype))


@intent.fn
def combine(earlier: Any, later: Any) -> Any:
    """The summary of two adjacent chunks. Both sums are rescaled to the greater maximum."""
    maximum = I.maximum(earlier.maximum, later.maximum)
    a, b = I.exp(earlier.maximum - _anchor(maximum)), I.exp(later.maximum - _anchor(maximum))
    total = a * earlier.total + b * later.total
    if "weighted" not in vars(earlier):
        return I.record(maximum=maximum, total=total)
    return I.record(maximum=maximum, total=total, weighted=a[:, None] * earlier.weighted + b[:, None] * later.weighted)


@intent.fn
def mean(summary: Any) -> I.Tensor:
    """The values, averaged with softmax weights; 0 for a row that has seen nothing."""
    return I.select((summary.maximum == -I.inf)[:, None], 0.0, summary.weighted / summary.total[:, None])


@intent.fn
def logsumexp(summary: Any) -> I.Tensor:
    """The natural log of the sum of `exp(score)`; -inf for a row that has seen nothing."""
    return I.select(summary.maximum == -I.inf, -I.inf, summary.maximum + I.log(summary.total))
