"""Each workload of the doctor's as a user would write it in plain JAX. They share nothing with the kernels."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from intent.doctor.peers import in_jax


def attend(q, k, v, visible=True, bias=0):
    """On [B, H, N, D]."""
    scores = jnp.einsum("bhid,bhjd->bhij", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5 + bias
    return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(v.dtype) @ v


def documents(q, k, v, ids):
    return jax.nn.dot_product_attention(q, k, v, mask=(ids[:, :, None] == ids[:, None])[:, None], is_causal=True)


def relative_bias(q, k, v, table):
    reach, places = table.shape[1] // 2, jnp.arange(q.shape[2])
    return attend(q, k, v, bias=table[:, reach + (places - places[:, None]).clip(-reach, reach)])


def decoding(q, k, v, lengths):
    return attend(q, k, v, jnp.arange(k.shape[2]) < lengths[:, None, None, None])


def pages(q, k, v, table, lengths):
    return decoding(q, *(x[table].swapaxes(1, 2).reshape(*q.shape[:2], -1, q.shape[3]) for x in (k, v)), lengths)


def token_by_token(update, state, q, *others):
    """The arrays are [H, N, ...], and the state [H, D, DV]."""

    def step(state, token):
        state = update(state, *token[1:])
        return state, jnp.einsum("hd,hde->he", token[0], state)

    return jax.lax.scan(step, state, [x.swapaxes(0, 1).astype(jnp.float32) for x in (q, *others)])[1].swapaxes(0, 1)


def outer(k, v):
    return k[:, :, None] * v[:, None, :]


def gated(update, q, k, v, *gates):
    state = jnp.zeros((q.shape[1], q.shape[3], v.shape[3]))
    found = token_by_token(update, state, *(x[0] for x in (q, k, v, *gates)))
    return (found[None] * q.shape[3] ** -0.5).astype(q.dtype)


def decayed(state, k, v, log_decay):
    return jnp.exp(log_decay)[:, None, None] * state + outer(k, v)


def corrected(state, k, v, log_decay, beta):
    state = jnp.exp(log_decay)[:, None, None] * state
    return state + outer(k, beta[:, None] * (v - jnp.einsum("hd,hde->he", k, state)))


def squared_distances(x, y):
    return ((x[:, None] - y) ** 2).sum(2)


FORMULAS = {
    "examples/attention": lambda q, k, v: attend(q, k, v, jnp.tri(q.shape[2], dtype=bool)),
    "examples/cross_entropy": lambda x, w, labels: -jax.nn.log_softmax(x @ w.T)[jnp.arange(len(x)), labels],
    "examples/drawdown": lambda prices: (jax.lax.cummax(prices, 1) - prices).max(1),
    "examples/kernel_density": lambda x, y: jnp.exp(-2 * squared_distances(x, y)).mean(1) * 2 / math.pi,
    "examples/linear_attention": lambda q, k, v, state: token_by_token(lambda s, k, v: s + outer(k, v), state, q, k, v),
    "nn/causal, f32": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True),
    "nn/documents": documents,
    "nn/relative bias": relative_bias,
    "nn/decoding": decoding,
    "nn/pages": pages,
    "nn/gated scan": lambda *arrays: gated(decayed, *arrays),
    "nn/delta rule": lambda q, k, *others: gated(corrected, q, k * q.shape[3] ** -0.5, *others),
    "nn/pairwise": lambda x, y, bias: jax.nn.logsumexp(bias - squared_distances(x, y), 1),
    "nn/neighbours": lambda x, y: -jax.lax.top_k(-squared_distances(x, y), 2)[0],
}


def plain(workload):
    if workload.name not in FORMULAS:
        return in_jax(workload, "cpu")["plain XLA"]
    return dataclasses.replace(workload, call=lambda _, *arrays: FORMULAS[workload.name](*arrays))
