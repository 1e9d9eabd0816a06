"""Programs in the styles that authors use, each beside a dense formula. `n` scales every case."""

import jax
import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I

F = I.f32
STYLES = {}


def style(formula, arguments):
    def register(function):
        STYLES[function.__name__] = intent.kernel(function), formula, arguments
        return STYLES[function.__name__][0]

    return register


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.standard_normal(shape, np.float32) / 2) for shape in shapes]


def weigh(scores, visible, values):
    scores = I.select(visible, scores, -I.inf)
    top = I.reduce.max(scores, axis=-1)
    weights = I.select(visible, I.exp(scores - I.select(top == -I.inf, 0.0, top)[..., None]), 0.0)
    return top, I.reduce.sum(weights, axis=-1), weights @ values


def merge(a, b):
    top = I.maximum(a[0], b[0])
    left, right = (I.exp(x[0] - I.select(top == -I.inf, 0.0, top)) for x in (a, b))
    return top, left * a[1] + right * b[1], left[..., None] * a[2] + right[..., None] * b[2]


def attend(q, k, v, visible=lambda i, j: j <= i):
    i, j = (I.indices(I.domain(0, x.shape[-2])) for x in (q, k))
    _, total, weighted = I.region_fold(
        (k, v, j),
        (-2, -2, 0),
        lambda k, v, j: weigh(I.matmul(q, k, transpose_rhs=True), visible(i[:, None], j[None, :]), v),
        merge,
        (-I.inf, 0.0, 0.0),
    )
    return I.select(total[..., None] > 0, weighted / total[..., None], 0.0)


def dense(q, k, v, visible=None):
    visible = jnp.tri(q.shape[-2], k.shape[-2], dtype=bool) if visible is None else visible
    return jax.nn.softmax(q @ k.mT, where=visible) @ v


@style(dense, lambda n: normal(*[(2, n, 32)] * 3))
def batch_as_a_tensor_axis(
    q: I.In[F, ("H", "N", "D")],
    k: I.In[F, ("H", "N", "D")],
    v: I.In[F, ("H", "N", "D")],
    out: I.Out[F, ("H", "N", "D")],
):
    out[...] = attend(q, k, v)


@style(dense, lambda n: normal(*[(n, 32)] * 3))
def one_query_at_a_time(
    q: I.In[F, ("N", "D")], k: I.In[F, ("N", "D")], v: I.In[F, ("N", "D")], out: I.Out[F, ("N", "D")]
):
    keys = I.domain(0, k.shape[0])
    for i in I.parallel(I.domain(0, q.shape[0])):
        _, total, weighted = I.region_fold(
            (k, v, I.indices(keys)), 0, lambda k, v, j: weigh(I.matvec(k, q[i]), j <= i, v), merge, (-I.inf, 0.0, 0.0)
        )
        out[i] = weighted / total


@style(dense, lambda n: normal(*[(n, 32)] * 3))
def no_fold(q: I.In[F, ("N", "D")], k: I.In[F, ("N", "D")], v: I.In[F, ("N", "D")], out: I.Out[F, ("N", "D")]):
    i = I.indices(I.domain(0, q.shape[0]))
    _, total, weighted = weigh(q @ k.T, i[None, :] <= i[:, None], v)
    out[...] = weighted / total[:, None]


@style(
    lambda x, w: x + dense(x @ w[0], x @ w[1], x @ w[2]) @ w[3],
    lambda n: [x / s for x, s in zip(normal((n, 64), (4, 64, 64)), (1, 4))],
)
def projections_inside(x: I.In[F, ("N", "D")], w: I.In[F, (4, "D", "D")], out: I.Out[F, ("N", "D")]):
    out[...] = x + attend(x @ w[0], x @ w[1], x @ w[2]) @ w[3]


def _offsets(n):
    return jnp.array([0, n // 5, n // 5, n // 2 + 1, n], jnp.int32)


def _packed(q, k, v, offsets):
    ids = jnp.searchsorted(offsets, jnp.arange(len(q)), "right")
    return dense(q, k, v, (ids[:, None] == ids) & jnp.tri(len(q), dtype=bool))


@style(_packed, lambda n: [*normal(*[(n, 32)] * 3), _offsets(n)])
def ragged(
    q: I.In[F, ("N", "D")],
    k: I.In[F, ("N", "D")],
    v: I.In[F, ("N", "D")],
    offsets: I.In[I.i32, ("B",)],
    out: I.Out[F, ("N", "D")],
):
    for b in I.parallel(I.domain(0, offsets.shape[0] - 1)):
        own = I.domain(offsets[b], offsets[b + 1])
        out[own] = attend(q[own], k[own], v[own])


@style(lambda q, k, v: dense(q, k.repeat(4, 0), v.repeat(4, 0)), lambda n: normal((8, n, 16), (2, n, 16), (2, n, 16)))
def shared_heads(
    q: I.In[F, ("H", "N", "D")],
    k: I.In[F, ("G", "N", "D")],
    v: I.In[F, ("G", "N", "D")],
    out: I.Out[F, ("H", "N", "D")],
):
    for h in I.parallel(q.shape[0]):
        out[h] = attend(q[h], k[h // 4], v[h // 4])


@style(lambda q, k, v: dense(q, k, v, True), lambda n: normal((1, 32), (40 * n, 32), (40 * n, 32)))
def one_long_fold(q: I.In[F, (1, "D")], k: I.In[F, ("N", "D")], v: I.In[F, ("N", "D")], out: I.Out[F, (1, "D")]):
    out[...] = attend(q, k, v, lambda i, j: j >= 0)


@style(lambda x, a, b: jax.nn.relu(x @ a) @ b, lambda n: [x / 4 for x in normal((n, 128), (128, n), (n, 128))])
def two_layers(x: I.In[F, ("N", "D")], a: I.In[F, ("D", "H")], b: I.In[F, ("H", "D")], out: I.Out[F, ("N", "D")]):
    out[...] = I.maximum(x @ a, 0.0) @ b


@style(jnp.matmul, lambda n: normal((n, n // 2), (n // 2, n // 2)))
def one_element_at_a_time(a: I.In[F, ("M", "K")], b: I.In[F, ("K", "N")], out: I.Out[F, ("M", "N")]):
    for i in I.parallel(a.shape[0]):
        for j in I.parallel(b.shape[1]):
            out[i, j] = I.dot(a[i, :], b[:, j])


@style(jnp.matmul, lambda n: normal((32, 4 * n), (4 * n, 32)))
def split_sum(a: I.In[F, ("M", "K")], b: I.In[F, ("K", "N")], out: I.Out[F, ("M", "N")]):
    each = a.shape[1] // 4
    for part in I.parallel(4):
        own = I.domain(part * each, (part + 1) * each)
        I.scatter_reduce(out, (slice(None), slice(None)), a[:, own] @ b[own, :], "add")


@style(lambda x: (jnp.square(x).mean(), x.sum(0)), lambda n: normal((n, n)))
def whole_reductions(x: I.In[F, ("M", "N")], power: I.Out[F, ()], columns: I.Out[F, ("N",)]):
    power[()] = I.reduce.sum(x * x) / (x.shape[0] * x.shape[1])
    columns[:] = I.reduce.sum(x, axis=0)


@style(jax.nn.softmax, lambda n: normal((n * n,)))
def one_long_row(x: I.In[F, ("N",)], out: I.Out[F, ("N",)]):
    weights = I.exp(x - I.reduce.max(x))
    out[:] = weights / I.reduce.sum(weights)


@style(lambda x, y: jnp.exp(-jnp.square(x[:, None] - y).sum(2)).sum(1), lambda n: normal((n, 3), (n, 3)))
def pairs(x: I.In[F, ("M", 3)], y: I.In[F, ("N", 3)], out: I.Out[F, ("M",)]):
    def summarize(y):
        gap = x[:, None, :] - y[None, :, :]
        return I.reduce.sum(I.exp(-I.reduce.sum(gap * gap, axis=2)), axis=1)

    out[:] = I.region_fold(y, 0, summarize, lambda a, b: a + b, 0.0)


def _recurrence(gates, x):
    return jax.lax.scan(lambda h, step: (h := jax.nn.sigmoid(step[0]) * h + step[1], h), x[0] * 0, (gates, x))[1]


@style(_recurrence, lambda n: normal((n, n // 2), (n, n // 2)))
def loop_over_time(gates: I.In[F, ("T", "C")], x: I.In[F, ("T", "C")], out: I.Out[F, ("T", "C")]):
    h = I.zeros((x.shape[1],), F)
    for t in I.domain(0, x.shape[0]):
        h = I.sigmoid(gates[t]) * h + x[t]
        out[t] = h


@style(_recurrence, lambda n: normal((n, n // 2), (n, n // 2)))
def scan_of_pairs(gates: I.In[F, ("T", "C")], x: I.In[F, ("T", "C")], out: I.Out[F, ("T", "C")]):
    out[...] = I.scan((I.sigmoid(gates), x), 0, (1.0, 0.0), lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]))[1]


@style(lambda x, ids: jnp.zeros_like(x).at[ids].add(x), lambda n: [*normal((4 * n, 64)), jnp.arange(4 * n) * 7 % 30])
def rows_into_bins(x: I.In[F, ("N", "D")], ids: I.In[I.i32, ("N",)], out: I.Out[F, ("N", "D")]):
    for i in I.parallel(x.shape[0]):
        I.scatter_reduce(out, (ids[i], slice(None)), x[i], lambda a, b: a + b)


@style(lambda x: jnp.stack([-x[:, 1::2], x[:, ::2]], 2).reshape(x.shape) + x.T, lambda n: normal((2 * (n // 2),) * 2))
def strides(x: I.In[F, ("N", "N")], out: I.Out[F, ("N", "N")]):
    out[:, ::2] = x.T[:, ::2] - x[:, 1::2]
    out[:, 1::2] = x.T[:, 1::2] + x[:, ::2]


@style(lambda x: jnp.where(x > 0, x, 0.1 * x), lambda n: normal((n, n)))
def scalar_branches(x: I.In[F, ("M", "N")], out: I.Out[F, ("M", "N")]):
    for i in I.parallel(x.shape[0]):
        for j in I.parallel(x.shape[1]):
            if x[i, j] > 0:
                out[i, j] = x[i, j]
            else:
                out[i, j] = 0.1 * x[i, j]
