"""Kernels that reach the corners of the GPU and TPU back ends."""

import numpy as np

import intent
import intent.language as I


@intent.kernel
def flagged(q: I.In["T", ("Q", "D")], k: I.In["T", ("K", "D")], v: I.In["T", ("K", "D")], out: I.Out["T", ("Q", "D")]):
    """Causal attention whose summary has a boolean field."""
    (Q, D), K = q.shape, k.shape[0]
    rows = I.indices(I.domain(0, Q))

    def summarize(keys, values, columns):
        visible = rows[:, None] >= columns[None, :]
        scores = I.select(visible, I.matmul(q[:, :], keys, transpose_rhs=True) * D**-0.5, -I.inf)
        seen = I.reduce.any(visible, axis=1)
        top = I.select(seen, I.reduce.max(scores, axis=1), 0.0)
        weights = I.select(visible, I.exp2(scores - top[:, None]), 0.0)
        return I.record(seen=seen, top=top, total=I.reduce.sum(weights, axis=1), sum=I.matmul(weights, values))

    def combine(a, b):
        top = I.select(b.seen, I.maximum(I.select(a.seen, a.top, b.top), b.top), I.select(a.seen, a.top, b.top))
        x, y = (I.select(own.seen, I.exp2(I.select(own.seen, own.top, top) - top), 0.0) for own in (a, b))
        return I.record(
            seen=a.seen | b.seen, top=top, total=x * a.total + y * b.total, sum=x[:, None] * a.sum + y[:, None] * b.sum
        )

    nothing = I.record(seen=I.full((Q,), False, I.bool), top=I.zeros((Q,)), total=I.zeros((Q,)), sum=I.zeros((Q, D)))
    found = I.region_fold((k[:, :], v[:, :], I.indices(I.domain(0, K))), 0, summarize, combine, nothing)
    out[:, :] = I.cast(found.sum / found.total[:, None], out.dtype)


@intent.kernel
def mapped(a: I.In["A", ("N",)], b: I.In["A", ("N",)], out: I.Out["R", ("M", "N")], R: I.Constexpr, F: I.Constexpr):
    """A row for each result of a function."""
    for row, value in enumerate(F(a[:], b[:])):
        out[row, :] = I.cast(value, out.dtype)


@intent.kernel
def product(a: I.In["A", ("M", "K")], b: I.In["B", ("K", "N")], out: I.Out[I.f32, ("M", "N")]):
    out[:, :] = I.cast(a[:, :] @ b[:, :], I.f32)


@intent.kernel
def moves(
    x: I.In[I.f32, ("N", "D")],
    rows: I.In[I.i32, ("N",)],
    start: I.i32,
    gathered: I.Out[I.f32, ("N", "D")],
    shifted: I.Out[I.f32, ("N", "D")],
    summed: I.Out[I.f32, ("N", "D")],
    running: I.Out[I.f32, ("N", "D")],
    counts: I.InOut[I.i32, (3,)],
):
    N, D = x.shape
    gathered[:, :] = x[rows[:], :]
    columns = I.indices(I.domain(0, D)) + start
    shifted[:, :] = I.gather(
        x, (I.indices(I.domain(0, N))[:, None], columns[None, :]), ((columns >= 0) & (columns < D))[None, :]
    )
    I.scatter_reduce(summed, (rows[:], slice(None)), x[:, :], lambda a, b: a + b)
    running[:, :] = I.flip(I.cummax(x[:, :], axis=1, reverse=True), 1) + I.reshape(
        I.transpose(I.cumsum(x[:, :], axis=0)), (N, D)
    )
    I.scatter_reduce(counts, (rows[:] % 3,), I.full((N,), 1, I.i32), lambda a, b: a + b)


@intent.kernel
def collatz(seeds: I.In[I.i32, ("N",)], steps: I.Out[I.i32, ("N",)]):
    """Some trajectories pass 32 bits."""
    for i in I.parallel(I.domain(0, seeds.shape[0])):
        value, count = I.cast(seeds[i], I.index), I.cast(0, I.i32)
        while value > 1:
            value = 3 * value + 1 if value % 2 == 1 else value // 2
            count += 1
        steps[i] = count


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def _pairs(values, dtype):
    a, b = np.meshgrid(*[np.array(values).astype(dtype)] * 2)
    return a.ravel(), b.ravel()


def _mapped(function, values, dtype, result, rows):
    return mapped.options(dims={"M": rows}), (*_pairs(values, dtype), result, function)


def _integers(a, b):
    return [
        a + b,
        a * b,
        a // b,
        a % b,
        a >> b,
        a << b,
        I.maximum(a, b),
        a < b,
        I.abs(a),
        I.cast(a, I.f32) * 3,
        I.cummax(a),
    ]


def _indices(a, b):
    x, y = I.cast(a, I.index) * 70001 + 5, I.cast(b, I.index)
    found = [
        x * (y % 999),
        x // y,
        x % y,
        x >> (y & 63),
        I.minimum(x, y),
        I.cumsum(x),
        x - I.reduce.sum(x) + I.reduce.max(x),
    ]
    return [part for value in found for part in (value, value >> 32)]


def _floats(a, b):
    c = I.cast(a, I.f32)
    return [
        a + b,
        a * b,
        a % b,
        I.maximum(a, b),
        I.round(a),
        I.erf(a),
        I.expm1(a),
        I.cast(c, I.i8),
        I.cast(c, I.u32),
        I.cast(c * 1.001, I.f16),
        I.cast(I.bitcast(I.cast(I.select(c == c, c, 0.0), I.f16), I.u16), I.f32),
    ]


_WORDS = [0, 1, -1, 3, -7, 31, 100, 2**31 - 1, -(2**31)]
_REALS = [0, 1e-6, 0.3, -1.5, 2.5, 7, -300, 65500, np.inf, np.nan]
_ROWS = np.array([3, 0, 3, 9, 1, 3, 0, 7, 2, 2, 5], np.int32)
CORNERS = {
    "i8": _mapped(_integers, _WORDS, np.int8, I.i8, 11),
    "u32": _mapped(_integers, _WORDS, np.uint32, I.u32, 11),
    "index": _mapped(_indices, _WORDS, np.int32, I.i32, 14),
    "f32": _mapped(_floats, _REALS, np.float32, I.f32, 11),
    "f16": _mapped(_floats, _REALS, np.float16, I.f32, 11),
    "bytes": (product, ((normal(9, 70) * 40).astype(np.int8), (normal(70, 20) * 40).astype(np.int8))),
    "moves": (moves, (normal(11, 6), _ROWS, -2, np.arange(3, dtype=np.int32))),
    "while": (collatz, (np.array([1, 27, 159487], np.int32),)),
    "empty": (product, (normal(3, 0), normal(0, 4))),
}
"""Kernels and arguments."""
