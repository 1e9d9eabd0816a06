"""Attention in plain JAX, in the layouts that `jnp.einsum` and `jax.nn` give it. All take arrays [B, N, H, D]."""

import jax
import jax.numpy as jnp
import numpy as np


def causal(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def grouped(q, k, v):
    return causal(q, k[:, :, ::4], v[:, :, ::4])


def window(q, k, v):
    """JAX spells its positions as arrays."""
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(70, 0))


def padded(q, k, v):
    """The first rows see nothing, and so give the mean of all values."""
    is_token = np.arange(k.shape[1]) >= 5
    return jax.nn.dot_product_attention(q, k, v, mask=is_token[None, None, None], is_causal=True)


def swapped(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = jnp.matmul(q, k.swapaxes(2, 3), preferred_element_type=jnp.float32) / jnp.sqrt(q.shape[3])
    weights = jax.nn.softmax(scores + jnp.where(jnp.tri(q.shape[2], dtype=bool), 0, -1e9))
    return (weights.astype(v.dtype) @ v).swapaxes(1, 2)


def sigmoid(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) / 8
    weights = jnp.where(jnp.tri(q.shape[1], dtype=bool), jax.nn.sigmoid(scores), 0)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


SPELLINGS = [causal, grouped, window, padded, swapped, sigmoid]
