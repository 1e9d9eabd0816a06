"""The helpers that random kernels call."""

import intent.language as I


def compose(first, second):
    """Affine maps (gain, shift), which do not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def finite(top):
    return I.select(top > -I.inf, top, 0.0)


def clamped(top):
    return I.maximum(top, -1e30)


def log_add(a, b):
    top = finite(I.maximum(a, b))
    return top + I.log(I.exp(a - top) + I.exp(b - top))


def rescaled(a, b):
    """Of (top, total), as an online softmax joins them."""
    top = I.maximum(a[0], b[0])
    return top, a[1] * I.exp(a[0] - finite(top)) + b[1] * I.exp(b[0] - finite(top))


def log_sum(x, axis):
    top, total = I.reduce((x, x * 0 + 1), axis, (-I.inf, 0.0), rescaled)
    return top + I.log(total)


def weigh(scores, visible, values, guard, fill):
    """With no `fill`, the maximum counts hidden scores too, so the total can be tiny."""
    scores = scores if fill is None else I.select(visible, scores, fill)
    top = scores.max(1)
    weights = I.select(visible, I.exp(scores - guard(top)[:, None]), 0.0)
    return top, weights.sum(1), weights @ values


def merging(guard):
    def merge(a, b):
        top = I.maximum(a[0], b[0])
        left, right = I.exp(a[0] - guard(top)), I.exp(b[0] - guard(top))
        return top, left * a[1] + right * b[1], left[:, None] * a[2] + right[:, None] * b[2]

    return merge


def average(summary):
    return summary[2] / I.select(summary[1] > 0, summary[1], 1.0)[:, None]


def floored(summary, floor):
    return summary[2] / I.maximum(summary[1], floor)[:, None]


def damped(summary):
    return summary[2] / (summary[1] + 1e-3)[:, None]


def running(gates, shifts, axis):
    """h = sigmoid(gate) * h + shift, from h = 0.5."""

    def summarize(gains, shifts):
        return I.reduce((gains, shifts), axis, (1.0, 0.0), compose)

    def emit(gains, shifts, state):
        gain, shift = I.scan((gains, shifts), axis, (1.0, 0.0), compose)
        return gain * state[(slice(None),) * axis + (None,)] + shift

    def apply(prefix, state):
        return prefix[0] * state + prefix[1]

    return I.region_scan((I.sigmoid(gates), shifts), axis, summarize, compose, (1.0, 0.0), 0.5, apply, emit)[0]
