"""Programs that loop over 16-bit products, in the styles that authors use. All take `q`, `k` and `v` [H, N, D]."""

import numpy as np
from passes.styles import merge

import intent
import intent.language as I


def scores_of(q, k):
    return I.matmul(q, k, transpose_rhs=True)


def softmax(score, fill=-I.inf, visible=lambda i, j: j <= i):
    def mix(q, k, v, i):
        def summarize(k, v, j):
            seen = visible(i[:, None], j[None, :])
            scores = I.select(seen, score(q, k), fill)
            top = scores.max(1)
            weights = I.select(seen, I.exp(scores - I.select(top == -I.inf, 0.0, top)[:, None]), 0.0)
            return top, weights.sum(1), weights @ v

        _, total, weighted = I.region_fold((k, v, i), 0, summarize, merge, (-I.inf, 0.0, 0.0))
        return I.select(total[:, None] > 0, weighted / total[:, None], 0.0)

    return mix


def summed(weight):
    """A fold that is no softmax."""

    def mix(q, k, v, i):
        def summarize(k, v, j):
            gap = i[:, None] - j[None, :]
            return I.select(gap >= 0, weight(scores_of(q, k) * q.shape[1] ** -0.5, gap), 0.0) @ v

        return I.region_fold((k, v, i), 0, summarize, lambda a, b: a + b, 0.0)

    return mix


def scanned(q, k, v, i):
    def summarize(q, k, v, i):
        return I.matmul(k, v, transpose_lhs=True)

    def emit(q, k, v, i, state):
        return q @ state + I.select(i[:, None] >= i[None, :], scores_of(q, k), 0.0) @ v

    zeros = I.zeros((k.shape[1], v.shape[1]))
    return I.region_scan((q, k, v, i), 0, summarize, lambda a, b: a + b, zeros, zeros, lambda a, b: a + b, emit)[0]


MIXES = {
    "softmax": softmax(lambda q, k: scores_of(q, k) * 0.125),
    "divided": softmax(lambda q, k: scores_of(q, k) / 7.0),
    "scaled first": softmax(lambda q, k: scores_of(I.cast(q, I.f32) * 0.1, k)),
    "capped": softmax(lambda q, k: I.tanh(scores_of(q, k) * 0.01) * 20.0),
    "finite fill": softmax(
        lambda q, k: scores_of(q, k) * 0.125, fill=-1e30, visible=lambda i, j: (j < i) & (i < j + 20)
    ),
    "scattered blocks": softmax(lambda q, k: scores_of(q, k) * 0.125, visible=lambda i, j: (i // 16 + j // 16) % 3 < 2),
    "sigmoid": summed(lambda scores, gap: I.sigmoid(scores)),
    "squares": summed(lambda scores, gap: I.maximum(scores, 0.0) * I.maximum(scores, 0.0)),
    "retention": summed(lambda scores, gap: scores * I.exp(I.cast(gap, I.f32) * -0.01)),
    "scan": scanned,
}


@intent.kernel
def mixed(
    q: I.In["T", ("H", "N", "D")],
    k: I.In["T", ("H", "N", "D")],
    v: I.In["T", ("H", "N", "DV")],
    out: I.Out["T", ("H", "N", "DV")],
    MIX: I.Constexpr,
):
    for h in I.parallel(q.shape[0]):
        out[h] = I.cast(MIXES[MIX](q[h], k[h], v[h], I.indices(I.domain(0, q.shape[1]))), out.dtype)


@intent.kernel
def in_documents(x: I.In["T", ("N", "D")], ids: I.In[I.i32, ("N",)], out: I.Out["T", ("N", "D")]):
    mix = softmax(scores_of, visible=lambda own, other: own == other)
    out[...] = I.cast(mix(x[...], x[...], x[...], ids[:]), out.dtype)


def arguments(heads, tokens, width, dtype, value_width=None):
    generator = np.random.default_rng(0)
    return [
        generator.standard_normal((heads, tokens, own)).astype(dtype) for own in (width, width, value_width or width)
    ]
