"""Attention over images, and the losses that train their embeddings."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import optax
import transformers
from equimo.core.layers.attention import AttentionBlock
from flax import linen

from benchmarks.libraries.program import Program, integers, length, normal, random_weights


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def vision_transformer() -> Program:
    """Keras: 2 layers of ViT-tiny on 4 images of 384 x 384, which are 576 patches each."""
    layers, side = keras.layers, length(384, 272)
    images = keras.Input((side, side, 3))
    x = layers.Reshape(((side // 16) ** 2, 192))(layers.Conv2D(192, 16, strides=16)(images))
    for _ in range(2):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(3, 64)(h, h)
        x = x + layers.Dense(192)(layers.Dense(768, activation="gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(images, layers.Dense(1000)(layers.GlobalAveragePooling1D()(x)))

    def loss(weights: Any, state: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits, _ = model.stateless_call(weights, state, images, training=True)
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True).mean()

    weights, state = ([x.value for x in own] for own in (model.trainable_variables, model.non_trainable_variables))
    return Program(loss, (weights, state, normal(0, 4, side, side, 3), integers(1, 1000, 4)))


class _Block(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + linen.Conv(128, (3, 3))(linen.silu(linen.GroupNorm()(x)))
        pixels = linen.GroupNorm()(x).reshape(len(x), -1, 128)
        return x + linen.MultiHeadDotProductAttention(4)(pixels).reshape(x.shape)


def diffusion_block() -> Program:
    """Flax linen: a U-Net's convolution and attention, on 2 maps of 32 x 32 with 128 channels."""
    model, x = _Block(), normal(0, 2, 32, length(32, 9), 128)

    def loss(weights: Any, x: jax.Array, noise: jax.Array) -> jax.Array:
        return optax.l2_loss(model.apply(weights, x + noise), noise).mean()

    return Program(loss, (random_weights(model.init, x), x, normal(1, *x.shape)))


def perceiver() -> Program:
    """Equinox: 256 latents attend to the 9,216 pixels of an image with 4 heads, and a perceptron names its class."""
    keys = jax.random.split(jax.random.key(0))
    attention = eqx.nn.MultiheadAttention(4, 128, key_size=64, value_size=64, key=keys[0])
    model = normal(0, 256, 128), attention, eqx.nn.MLP(128, 10, 256, 1, jax.nn.gelu, key=keys[1])

    def loss(model: Any, pixels: jax.Array, label: jax.Array) -> jax.Array:
        latents, attention, head = model
        logits = head((latents + attention(latents, pixels, pixels)).mean(0))
        return optax.softmax_cross_entropy_with_integer_labels(logits, label)

    return Program(loss, (model, normal(1, length(9216, 1100), 64), integers(2, 10)), eqx.filter_value_and_grad)


def clip() -> Program:
    """optax: cross-entropies along both axes of the similarities of 4,096 images and texts, of width 512."""

    def loss(inputs: Any) -> jax.Array:
        images, texts, log_scale = inputs
        logits, labels = jnp.exp(log_scale) * _unit(images) @ _unit(texts).T, jnp.arange(len(images))
        return sum(optax.softmax_cross_entropy_with_integer_labels(x, labels).mean() for x in (logits, logits.T)) / 2

    return Program(loss, ((*(normal(seed, length(4096, 600), 512) for seed in (0, 1)), jnp.float32(2.66)),))


def simclr() -> Program:
    """optax: two views of 2,048 images, of width 128. `.at[diagonal].set` keeps each from choosing itself."""

    def loss(views: jax.Array) -> jax.Array:
        n, z = len(views), _unit(views)
        logits = (z @ z.T / 0.1).at[jnp.diag_indices(n)].set(-1e9)
        return optax.softmax_cross_entropy_with_integer_labels(logits, (jnp.arange(n) + n // 2) % n).mean()

    return Program(loss, (normal(0, length(4096, 600), 128),))


def ntxent() -> Program:
    """optax: `ntxent` of 4,096 embeddings of width 128, in 100 classes. It sums boolean pairs."""
    return Program(optax.losses.ntxent, (normal(0, length(4096, 600), 128), integers(1, 100, length(4096, 600))))


def beit() -> Program:
    """transformers: 2 layers of BEiT of width 192 on 2 images of 384 x 384, with a table of relative biases."""
    config = transformers.BeitConfig(
        image_size=384,
        hidden_size=192,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=768,
        use_relative_position_bias=True,
        num_labels=1000,
    )
    model = transformers.FlaxBeitForImageClassification(config, _do_init=False)

    def loss(weights: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images, params=weights).logits, labels).mean()

    weights = random_weights(lambda key: model.init_weights(key, (1, 384, 384, 3)))
    return Program(loss, (weights, normal(0, 2, 3, 384, 384), integers(1, 1000, 2)))


def circle_loss() -> Program:
    """Keras: the circle loss of 2,048 embeddings of faces, of width 128, of 256 people."""
    circle = keras.losses.Circle()

    def loss(embeddings: jax.Array, people: jax.Array) -> jax.Array:
        return circle(people, _unit(embeddings))

    return Program(loss, (normal(0, 2048, 128), integers(1, 256, 2048)))


def siglip() -> Program:
    """optax: a sigmoid's cross-entropy on every pair of 4,096 images and texts, of width 256."""

    def loss(inputs: Any) -> jax.Array:
        images, texts, log_scale, bias = inputs
        logits = _unit(images) @ _unit(texts).T * jnp.exp(log_scale) + bias
        return optax.sigmoid_binary_cross_entropy(logits, jnp.eye(len(images))).sum(1).mean()

    return Program(loss, ((normal(0, 4096, 256), normal(1, 4096, 256), jnp.float32(2.3), jnp.float32(-10.0)),))


def masked_patches() -> Program:
    """equimo: a block of ViT-small, with normed queries and keys, restores the hidden among 1,369 patches."""
    block = AttentionBlock(384, 6, qk_norm=True, key=jax.random.key(0))

    def loss(block: AttentionBlock, patches: jax.Array, is_hidden: jax.Array, key: jax.Array) -> jax.Array:
        restored = block(jnp.where(is_hidden, 0.0, patches) + positions, key=key, inference=False)
        return optax.huber_loss(restored, patches).mean(where=is_hidden)

    positions = normal(2, 1369, 384, scale=0.2)
    arguments = block, normal(0, 1369, 384), integers(1, 100, 1369, 1) < 40, jax.random.key(1)
    return Program(loss, arguments, eqx.filter_value_and_grad)


def segmentation() -> Program:
    """Keras: the focal and Dice losses of a linear head over 150 classes, on 2 maps of 128 x 128 x 128."""
    focal, dice = keras.losses.CategoricalFocalCrossentropy(), keras.losses.Dice(axis=(1, 2))

    def loss(inputs: Any, classes: jax.Array) -> jax.Array:
        features, head = inputs
        predicted, true = jax.nn.softmax(features @ head), jax.nn.one_hot(classes, 150)
        return focal(true, predicted) + dice(true, predicted)

    return Program(loss, ((normal(0, 2, 128, 128, 128), normal(1, 128, 150, scale=0.1)), integers(2, 150, 2, 128, 128)))


PROGRAMS = vision_transformer, diffusion_block, perceiver, clip, simclr, ntxent
FRESH = beit, circle_loss, siglip, masked_patches, segmentation
