"""Plain JAX functions of pairs, as users write them. Each builder gives a function, and its arguments' shapes."""

import jax
import jax.numpy as jnp
import optax
from flax import linen

WIDTH, HEADS = 32, 2


def _causal(n):
    return jnp.arange(n)[:, None] >= jnp.arange(n)[None, :]


def _scores(q, k):
    return jnp.einsum("hqd,hkd->hqk", q, k) * q.shape[-1] ** -0.5


def dot_product_attention(n, d=WIDTH):
    def f(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    return f, [(1, n, 2 * HEADS, d), (1, n, HEADS, d), (1, n, HEADS, d)]


def flax_attention(n, d=WIDTH):
    def f(q, k, v):
        tokens = jnp.ones((1, n))
        is_real = (jnp.arange(n) < n - 37)[None]
        mask = linen.combine_masks(linen.make_causal_mask(tokens), linen.make_attention_mask(is_real, is_real))
        return linen.dot_product_attention(q, k, v, mask=mask)

    return f, [(1, n, HEADS, d)] * 3


def window(n, d=WIDTH):
    def f(q, k, v):
        age = jnp.arange(n)[:, None] - jnp.arange(n)[None, :]
        return jax.nn.softmax(jnp.where((age >= 0) & (age < n // 8), _scores(q, k), -jnp.inf)) @ v

    return f, [(HEADS, n, d)] * 3


def additive_mask(n, d=WIDTH):
    def f(q, k, v):
        s = _scores(q, k) + (1 - jnp.tril(jnp.ones((n, n)))) * -1e9
        e = jnp.exp(s - s.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True) @ v

    return f, [(HEADS, n, d)] * 3


def attention_sink(n, d=WIDTH):
    def f(q, k, v, sinks):
        s = jnp.where(_causal(n), _scores(q, k), -1e9)
        s = jnp.concatenate([s, jnp.broadcast_to(sinks, (HEADS, n, 1))], -1)
        return jax.nn.softmax(s - s.max(-1, keepdims=True))[..., :-1] @ v

    return f, [(HEADS, n, d)] * 3 + [(HEADS, 1, 1)]


def attention_dropout(n, d=WIDTH):
    def f(q, k, v):
        dropout = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0), "broadcast_dropout": False}
        return linen.dot_product_attention(q, k, v, mask=_causal(n)[None, None], **dropout)

    return f, [(1, n, HEADS, d)] * 3


def cross_entropy(n, d=WIDTH):
    def f(x, w):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w.T, jnp.arange(n) * 7 % n).mean()

    return f, [(n, d)] * 2


def distillation(n, d=WIDTH):
    def f(x, w, y, u):
        student, teacher = jax.nn.log_softmax(x @ w.T / 2), jax.nn.log_softmax(y @ u.T / 2)
        return (jnp.exp(teacher) * (teacher - student)).sum() / n

    return f, [(n, d)] * 4


def contrastive(n, d=WIDTH):
    def f(a, b):
        s = a @ b.T * 0.3
        return (jax.nn.logsumexp(s, 0) + jax.nn.logsumexp(s, 1) - 2 * jnp.diagonal(s)).mean()

    return f, [(n, d)] * 2


def entropy(n, d=WIDTH):
    def f(q, k):
        log_p = jax.nn.log_softmax(jnp.where(_causal(n), _scores(q, k), -1e30))
        return -(jnp.exp(log_p) * log_p).sum(-1)

    return f, [(HEADS, n, d)] * 2


def differential(n, d=WIDTH):
    def f(q, k, p, c, v):
        first, second = (jax.nn.softmax(jnp.where(_causal(n), _scores(*own), -jnp.inf)) for own in ((q, k), (p, c)))
        return (first - 0.4 * second) @ v

    return f, [(HEADS, n, d)] * 5


def gaussian(n, d=WIDTH):
    def f(x, y, b):
        return jnp.exp(-((x[:, None] - y[None]) ** 2).sum(-1)) @ b

    return f, [(n, 3), (n, 3), (n, 4)]


def sinkhorn(n, d=WIDTH):
    def f(x, y, g):
        cost = (x**2).sum(1)[:, None] + (y**2).sum(1)[None] - 2 * x @ y.T
        u = -jax.nn.logsumexp(g[None] - cost / 8, 1)
        return u, -jax.nn.logsumexp(u[:, None] - cost / 8, 0)

    return f, [(n, d), (n, d), (n,)]


FORMULAS = [
    dot_product_attention, flax_attention, window, additive_mask, attention_sink, attention_dropout, cross_entropy,
    distillation, contrastive, entropy, differential, gaussian, sinkhorn,
]  # fmt: skip
