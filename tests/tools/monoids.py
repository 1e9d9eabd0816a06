"""Kernels for the tests of the tools. Each is correct, unless MISTAKE names one to plant in it."""

import intent
import intent.language as I


@intent.kernel
def attend(
    q: I.In["T", ("H", "Q", "D")],
    k: I.In["T", ("H", "K", "D")],
    v: I.In["T", ("H", "K", "D")],
    out: I.Out["T", ("H", "Q", "D")],
    scale: I.f32,
    WINDOW: I.Constexpr[int] = 1 << 30,
    STYLE: I.Constexpr[str] = "infinite",
    MISTAKE: I.Constexpr[str] = "",
):
    """Causal. An empty row has an infinite maximum, or a flag beside a maximum that means nothing."""
    H, Q, D = q.shape
    rows, columns = I.indices(I.domain(0, Q)), I.indices(I.domain(0, k.shape[1]))
    flagged = STYLE == "flag"

    def fields(seen, **rest):
        return I.record(seen=seen, **rest) if flagged else I.record(**rest)

    def power(x):
        return I.exp2(x * I.LOG2E) if STYLE == "two bases" else I.exp(x)

    def finite(top):
        return top if MISTAKE == "unguarded" else I.select(top == -I.inf, 0.0, top)

    def summarize(keys, values, columns, queries):
        if MISTAKE == "relative":
            columns = columns - I.reduce.min(columns)
        visible = (columns[None, :] <= rows[:, None]) & (rows[:, None] - columns[None, :] < WINDOW)
        scores = I.select(visible, I.matmul(queries, keys, transpose_rhs=True, acc_dtype=I.f32) * scale, -I.inf)
        top = I.reduce.max(scores, axis=1)
        weights = I.exp(scores - finite(top)[:, None])
        weights = weights if MISTAKE == "unguarded" else I.select(visible, weights, 0.0)
        mix = I.matmul(weights, values, acc_dtype=I.f32)
        return fields(I.reduce.any(visible, axis=1), top=top, total=I.reduce.sum(weights, axis=1), mix=mix)

    def combine(a, b):
        top = I.maximum(a.top, b.top)
        if flagged:
            top = I.select(a.seen & b.seen, top, I.select(a.seen, a.top, b.top))
        left, right = power(a.top - finite(top)), power(b.top - finite(top))
        if flagged:
            left, right = I.select(a.seen, left, 0.0), I.select(b.seen, right, 0.0)
        total = left * a.total + right * b.total
        mix = a.mix + b.mix if MISTAKE == "no rescale" else left[:, None] * a.mix + right[:, None] * b.mix
        return fields(a.seen | b.seen if flagged else None, top=top, total=total, mix=mix)

    for head in I.parallel(I.domain(0, H)):
        empty = fields(
            I.full((Q,), False, I.bool),
            top=I.full((Q,), 0.0 if flagged or MISTAKE == "zero maximum" else -I.inf, I.f32),
            total=I.zeros((Q,), I.f32),
            mix=I.zeros((Q, D), I.f32),
        )
        sources = k[head, :, :], v[head, :, :], columns
        summary = I.region_fold(sources, 0, summarize, combine, empty, (q[head, :, :],))
        out[head, :, :] = I.cast(summary.mix / I.select(summary.total > 0, summary.total, 1.0)[:, None], q.dtype)


@intent.kernel
def moments(
    x: I.In["T", ("M", "N")], mean: I.Out["T", ("M",)], variance: I.Out["T", ("M",)], MISTAKE: I.Constexpr[str] = ""
):
    def summarize(chunk):
        count = I.reduce.sum(I.full(chunk.shape, 1.0, I.f32), axis=1)
        mean = I.reduce.sum(chunk, axis=1, acc_dtype=I.f32) / count
        return I.record(count=count, mean=mean, spread=I.reduce.sum((chunk - mean[:, None]) ** 2, axis=1))

    def combine(a, b):
        count = a.count + b.count
        share, gap = b.count / I.maximum(count, 1.0), b.mean - a.mean
        mean = (a.mean + b.mean) / 2 if MISTAKE == "mean of means" else a.mean + gap * share
        cross = 0.0 if MISTAKE == "no cross term" else gap * gap * a.count * share
        return I.record(count=count, mean=mean, spread=a.spread + b.spread + cross)

    zero = I.zeros((x.shape[0],), I.f32)
    empty = I.record(count=zero + 1 if MISTAKE == "count of one" else zero, mean=zero, spread=zero)
    summary = I.region_fold(x[:, :], 1, summarize, combine, empty)
    mean[:] = I.cast(summary.mean, x.dtype)
    variance[:] = I.cast(summary.spread / summary.count, x.dtype)


@intent.kernel
def first_peak(
    x: I.In["T", ("M", "N")], peak: I.Out["T", ("M",)], place: I.Out[I.i32, ("M",)], MISTAKE: I.Constexpr[str] = ""
):
    """It does not commute: the first of equals wins."""
    M, N = x.shape

    def summarize(chunk, columns):
        top, offset = I.arg_reduce.max(chunk, axis=1)
        return I.record(top=top, place=I.cast(offset + (0 if MISTAKE == "relative" else I.reduce.min(columns)), I.i32))

    def combine(a, b):
        later = (b.top >= a.top if MISTAKE == "last of equals" else b.top > a.top) | (a.place < 0)
        later = later & (b.place >= 0) if MISTAKE != "zero maximum" else b.top > a.top
        return I.record(top=I.select(later, b.top, a.top), place=I.select(later, b.place, a.place))

    empty = I.record(top=I.zeros((M,), x.dtype), place=I.full((M,), -1, I.i32))
    summary = I.region_fold((x[:, :], I.indices(I.domain(0, N))), (1, 0), summarize, combine, empty)
    peak[:], place[:] = summary.top, summary.place


@intent.kernel
def recurrence(
    decay: I.In["T", ("N", "D")],
    x: I.In["T", ("N", "D")],
    start: I.In[I.f32, ("D",)],
    states: I.Out["T", ("N", "D")],
    last: I.Out[I.f32, ("D",)],
    MISTAKE: I.Constexpr[str] = "",
):
    """state = exp(-|decay|) * state + x, as a scan over affine maps."""

    def logs(decay):
        return -I.abs(I.cast(decay, I.f32)) / 16

    def summarize(decay, x):
        after = I.cumsum(logs(decay), axis=0, inclusive=False, reverse=True)
        return I.record(gain=I.exp(I.reduce.sum(logs(decay), axis=0)), shift=I.reduce.sum(I.exp(after) * x, axis=0))

    def combine(a, b):
        a, b = (b, a) if MISTAKE == "swapped" else (a, b)
        return I.record(gain=a.gain * b.gain, shift=a.shift * b.gain + b.shift)

    def apply(prefix, state):
        return state + prefix.shift if MISTAKE == "no decay of the state" else state * prefix.gain + prefix.shift

    def emit(decay, x, state):
        gain = I.exp(I.cumsum(logs(decay), axis=0))
        own = gain * I.cumsum(x / gain, axis=0)
        return own if MISTAKE == "state ignored" else own + gain * state[None, :]

    D = x.shape[1]
    empty = I.record(gain=I.full((D,), 0.0 if MISTAKE == "zero gain" else 1.0, I.f32), shift=I.zeros((D,), I.f32))
    every, final = I.region_scan((decay[:, :], x[:, :]), 0, summarize, combine, empty, start[:], apply, emit)
    states[:, :], last[:] = I.cast(every, x.dtype), final


@intent.kernel
def running(x: I.In["T", ("N",)], y: I.Out["T", ("N",)], MISTAKE: I.Constexpr[str] = ""):
    """The latest value that is not zero."""
    y[:] = I.scan(x[:], 0, 0, lambda a, b: a - b if MISTAKE == "difference" else I.select(b != 0, b, a))


@intent.kernel
def by_document(
    x: I.In[I.f32, ("N", "D")], document: I.In[I.i32, ("N",)], length: I.index, out: I.Out[I.f32, ("N", "D")]
):
    """A mask that depends on data: each row mixes the rows of its own document, up to a length."""
    N, D = x.shape

    def summarize(rows, theirs, columns):
        visible = (document[:][:, None] == theirs[None, :]) & (columns[None, :] < length)
        return I.matmul(I.select(visible, I.matmul(x[:, :], rows, transpose_rhs=True), 0.0), rows)

    sources = x[:, :], document[:], I.indices(I.domain(0, N))
    out[:, :] = I.region_fold(sources, 0, summarize, lambda a, b: a + b, I.zeros((N, D), I.f32))
