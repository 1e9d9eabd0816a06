"""The parity table: each row calls operators, and states the same value with JAX or NumPy alone."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import intent.ops


@dataclass(frozen=True)
class Row:
    name: str
    call: Callable
    """`(ops, *arrays)`"""
    formula: Callable
    arrays: tuple

    @property
    def floats(self):
        return [k for k, x in enumerate(self.arrays) if jnp.issubdtype(x.dtype, jnp.floating)]


class Ops:
    """`intent.ops`, with the same options in every call."""

    def __init__(self, backend):
        self.options = {"backend": backend} | (
            {"interpret": True} if backend in {"gpu", "tpu"} - {jax.default_backend()} else {}
        )

    def __getattr__(self, name):
        return functools.partial(getattr(intent.ops, name), options=self.options)


RANDOM = np.random.default_rng(0)
ROWS = {}


def row(name, call, formula, *arrays):
    ROWS[name] = Row(name, call, formula, arrays)


def normal(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int32):
    return RANDOM.integers(low, high, shape).astype(dtype)


def through_f32(formula):
    """The formula on 16-bit floats, rounded once."""
    return lambda *xs: formula(*(x.astype(jnp.float32) for x in xs)).astype(xs[0].dtype)


X, Y, V = normal(3, 5, 19), normal(5, 1), normal(19)
HALF, BRAIN = normal(7, 33, dtype=np.float16), normal(7, 33, dtype=jnp.bfloat16)

for name in ("relu", "sigmoid", "silu", "tanh", "exp"):
    row(name, lambda o, x, name=name: getattr(o, name)(x), getattr(jax.nn, name, jnp.exp), X)
row("gelu, tanh", lambda o, x: o.gelu(x), jax.nn.gelu, X)
row("gelu, erf", lambda o, x: o.gelu(x, approximate=False), lambda x: jax.nn.gelu(x, approximate=False), X)
row("gelu, f16", lambda o, x: o.gelu(x), through_f32(jax.nn.gelu), HALF)
for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum"):
    row(name, lambda o, a, b, name=name: getattr(o, name)(a, b), getattr(jnp, name), X, Y)
row("multiply, by a number", lambda o, x: o.multiply(x, 3), lambda x: x * 3, integers(-128, 128, 40, dtype=np.int8))
row("compare", lambda o, a, b: o.compare(a, b, "<="), jnp.less_equal, integers(0, 3, 4, 9), integers(0, 3, 9))
row("where", lambda o, c, a, b: o.where(c, a, b), jnp.where, X > 0, V, Y)
row("fma", lambda o, a, b, c: o.fma(a, b, c), lambda a, b, c: a * b + c, X, Y, V)
row("clamp", lambda o, x: o.clamp(x, -0.5, 1), lambda x: jnp.clip(x, -0.5, 1), X)
row("cast, to bf16", lambda o, x: o.cast(x, jnp.bfloat16), lambda x: x.astype(jnp.bfloat16), X)
row("cast, to i8", lambda o, x: o.cast(x, np.int8), lambda x: np.clip(np.trunc(x), -128, 127).astype(np.int8), X * 99)
row("full", lambda o, x: o.full((4, 9), x), lambda x: jnp.full((4, 9), x), normal())
row("stop_gradient", lambda o, x: o.stop_gradient(x), lax.stop_gradient, X)


def standardised(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + eps)


def rms_norm(x, weight):
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight


row("softmax", lambda o, x: o.softmax(x), jax.nn.softmax, X * 9)
row("softmax, bf16, first axis", lambda o, x: o.softmax(x, 0), through_f32(lambda x: jax.nn.softmax(x, 0)), BRAIN)
row("log_softmax", lambda o, x: o.log_softmax(x, 1), lambda x: jax.nn.log_softmax(x, 1), X)
row("rms_norm", lambda o, x, w: o.rms_norm(x, w), rms_norm, X, V)
row("layer_norm", lambda o, *xs: o.layer_norm(*xs), lambda x, w, b: standardised(x, -1) * w + b, X + 3, V, normal(19))
row(
    "group_norm",
    lambda o, x, w, b: o.group_norm(x, 3, w, b),
    lambda x, w, b: standardised(x.reshape(2, 20, 3, 4), (1, 3)).reshape(x.shape) * w + b,
    *(normal(2, 4, 5, 12), normal(12), normal(12)),
)

row("sum", lambda o, x: o.sum(x, (0, 2)), lambda x: x.sum((0, 2)), X)
row("sum, i8", lambda o, x: o.sum(x), lambda x: x.sum(dtype=np.int32), integers(-128, 128, 9, 33, dtype=np.int8))
row("max", lambda o, x: o.max(x, 1, keepdims=True), lambda x: x.max(1, keepdims=True), X)
row("min", lambda o, x: o.min(x), jnp.min, X)
row("mean", lambda o, x: o.mean(x, -1), lambda x: x.mean(-1), X)
row("argmax", lambda o, x: o.argmax(x, -1), lambda x: jnp.argmax(x, -1), X.round())
row("argmin", lambda o, x: o.argmin(x), jnp.argmin, integers(0, 9, 5, 7))


def exclusive(running, identity):
    return lambda x: running(jnp.concatenate([jnp.full_like(x[:, :1], identity), x[:, :-1]], 1), 1)


for name, identity in (("cumsum", 0), ("cumprod", 1), ("cummax", -np.inf)):
    running = getattr(lax, name)
    row(name, lambda o, x, name=name: getattr(o, name)(x), functools.partial(running, axis=2), X)
    row(f"{name}, exclusive", lambda o, x, name=name: getattr(o, name)(x, 1, False), exclusive(running, identity), X)
row("cumsum, reversed", lambda o, x: o.cumsum(x, reverse=True), lambda x: lax.cumsum(x, 0, True), integers(0, 9, 37))

row("transpose", lambda o, x: o.transpose(x, (2, 0, 1)), lambda x: x.transpose(2, 0, 1), X)
row("narrow", lambda o, x: o.narrow(x, -1, 3, 11), lambda x: x[..., 3:14], X)
row("reverse", lambda o, x: o.reverse(x, (0, 2)), lambda x: x[::-1, :, ::-1], X)
row("concatenate", lambda o, *xs: o.concatenate(xs, 1), lambda *xs: jnp.concatenate(xs, 1), X, normal(3, 2, 19))
WIDTHS = ((0, 0), (1, 2), (3, 0))
row("pad", lambda o, x: o.pad(x, WIDTHS, -1), lambda x: jnp.pad(x, WIDTHS, constant_values=-1), X)


def rotary(x, positions, channels, interleaved):
    """Each pair is a complex number."""
    half = channels // 2
    real, imaginary = np.s_[0:channels:2, 1:channels:2] if interleaved else np.s_[:half, half:channels]
    angles = positions[..., None] / 1e4 ** (np.arange(half) / half)
    turned = lax.complex(x[..., real], x[..., imaginary]) * jnp.exp(1j * angles)
    return jnp.asarray(x).at[..., real].set(turned.real).at[..., imaginary].set(turned.imag)


for pairing in ("neox", "gptj"):
    formula = functools.partial(rotary, interleaved=pairing == "gptj")
    row(
        f"rotary, {pairing}",
        lambda o, x, pairing=pairing: o.rotary(x, pairing=pairing),
        functools.partial(formula, positions=np.arange(5), channels=16),
        normal(2, 5, 16),
    )
    row(
        f"rotary, {pairing}, first channels",
        lambda o, x, positions, pairing=pairing: o.rotary(x, positions, pairing, channels=6),
        functools.partial(formula, channels=6),
        *(normal(2, 5, 3, 11), integers(0, 20, 2, 5, 1)),
    )

row("matmul", lambda o, a, b: o.matmul(a, b), jnp.matmul, X, normal(19, 21))
row("matmul, f16", lambda o, a, b: o.matmul(a, b), through_f32(jnp.matmul), HALF, normal(2, 33, 5, dtype=np.float16))
row(
    "grouped_matmul",
    lambda o, *xs: o.grouped_matmul(*xs),
    lambda x, w, sizes: jnp.concatenate([x[:7] @ w[0], x[7:8] @ w[2], x[8:21] @ w[3], jnp.zeros((2, 6))]),
    *(normal(23, 9), normal(4, 9, 6), np.array([7, 0, 1, 13], np.int32)),
)


def quantize(x, scale, zero_point):
    return np.clip(np.rint(x / scale) + zero_point, -128, 127).astype(np.int8)


def fake_quantize(x, scale, zero_point):
    fixed, scale = lax.stop_gradient((x, scale))
    levels = jnp.round(fixed / scale) + zero_point
    return (jnp.clip(levels, -128, 127) - zero_point) * scale + (x - fixed) * ((levels >= -128) & (levels <= 127))


SCALES, ZEROS = np.array([0.25, 0.1, 3, 0.007, 1.7], np.float32), integers(-20, 20, 5)
TIES = (np.arange(-150, 150, dtype=np.float32) + 0.5) * SCALES[:, None]
BYTES = integers(-128, 128, 5, 70, dtype=np.int8)
row("quantize, per tensor", lambda o, x: o.quantize(x, 0.1, 3), lambda x: quantize(x, np.float32(0.1), 3), TIES)
row(
    "quantize, per channel",
    lambda o, *xs: o.quantize(*xs, axis=0),
    lambda x, s, z: quantize(x, s[:, None], z[:, None]),
    *(TIES, SCALES, ZEROS),
)
row("dequantize, per tensor", lambda o, q: o.dequantize(q, 0.5, -7), lambda q: (q + np.float32(7)) / 2, BYTES)
row(
    "dequantize, per channel",
    lambda o, *xs: o.dequantize(*xs),
    lambda q, s, z: (q - z) * jnp.asarray(s),
    *(BYTES.T, SCALES, ZEROS),
)
row("fake_quantize, per tensor", lambda o, x: o.fake_quantize(x, 2**-6, 9), lambda x: fake_quantize(x, 2**-6, 9), X)
row("fake_quantize, per channel", lambda o, *xs: o.fake_quantize(*xs), fake_quantize, normal(30, 5) * 40, SCALES, ZEROS)
row("int8_matmul", lambda o, a, b: o.int8_matmul(a, b), lambda a, b: a.astype(np.int32) @ b, BYTES, BYTES.T)

IMAGE = normal(2, 7, 9, 3)


def pooled(x, start, combine, padding):
    return lax.reduce_window(x, start, combine, (1, 3, 2, 1), (1, 2, 2, 1), padding)


def convolution(x, w, strides=(1, 1), padding="VALID", dilation=(1, 1)):
    return lax.conv_general_dilated(x, w, strides, padding, None, dilation, ("NHWC", "HWIO", "NHWC"))


row("max_pool", lambda o, x: o.max_pool(x, (3, 2), 2, "SAME"), lambda x: pooled(x, -np.inf, lax.max, "SAME"), IMAGE)
row("avg_pool", lambda o, x: o.avg_pool(x, (3, 2), 2), lambda x: pooled(x, 0.0, lax.add, "VALID") / 6, IMAGE)
row(
    "avg_pool, padding not counted",
    lambda o, x: o.avg_pool(x, (3, 2), 2, "SAME", count_padding=False),
    lambda x: pooled(x, 0.0, lax.add, "SAME") / pooled(jnp.ones_like(x), 0.0, lax.add, "SAME"),
    IMAGE,
)
row(
    "im2col",
    lambda o, x: o.im2col(x, 2, padding=1),
    lambda x: convolution(x, np.eye(12, dtype=np.float32).reshape(2, 2, 3, 12), padding=((1, 1), (1, 1))),
    IMAGE,
)
row(
    "convolution",
    lambda o, x, w: o.convolution(x, w, (2, 1), ((1, 0), (2, 2)), (1, 2)),
    lambda x, w: convolution(x, w, (2, 1), ((1, 0), (2, 2)), (1, 2)),
    *(IMAGE, normal(3, 3, 3, 5)),
)
row(
    "convolution, 1D",
    lambda o, x, w: o.convolution(x, w, padding="SAME"),
    lambda x, w: convolution(x[:, None], w[None], padding="SAME")[:, 0],
    *(X, normal(4, 19, 2)),
)


def exactly(formula):
    """On Python's unbounded integers, keeping the low 32 bits."""
    low_bits = np.vectorize(lambda a, b: formula(int(a), int(b)) % 2**32, otypes=[np.uint32])
    return lambda a, b: low_bits(a, b).view(np.int32)


def quotient(a, b):
    return b and (abs(a << 16) // abs(b)) * (1 if (a < 0) == (b < 0) else -1)


FIXED = np.concatenate([[0, 1, -1, 3, -3 << 16, 2**31 - 1, -(2**31)], integers(-(2**24), 2**24, 6)]).astype(np.int32)
row("fixed_multiply", lambda o, a, b: o.fixed_multiply(a, b), exactly(lambda a, b: a * b >> 16), FIXED[:, None], FIXED)
row("fixed_divide", lambda o, a, b: o.fixed_divide(a, b), exactly(quotient), FIXED[:, None], FIXED)


class Plain:
    """The operators that the compositions use, in JAX."""

    add, multiply, tanh, matmul, where, transpose = map(
        staticmethod, (jnp.add, jnp.multiply, jnp.tanh, jnp.matmul, jnp.where, jnp.transpose)
    )
    relu, silu, gelu, softmax = map(staticmethod, (jax.nn.relu, jax.nn.silu, jax.nn.gelu, jax.nn.softmax))
    rms_norm = staticmethod(rms_norm)
    rotary = staticmethod(lambda x: rotary(x, np.arange(x.shape[-2]), x.shape[-1], False))


def chain(o, x, v):
    return o.tanh(o.add(o.relu(o.multiply(x, v)), 0.25))


def mlp(o, x, up, down):
    return o.matmul(o.gelu(o.matmul(x, up)), down)


def attention(o, x, weights, position=lambda heads: heads):
    q, k, v = (o.transpose(o.matmul(x, w).reshape(len(x), 2, -1), (1, 0, 2)) for w in weights[:3])
    scores = o.multiply(o.matmul(position(q), o.transpose(position(k), (0, 2, 1))), 1 / math.sqrt(q.shape[-1]))
    mixed = o.matmul(o.softmax(o.where(np.tri(len(x), dtype=bool), scores, -np.inf)), v)
    return o.matmul(o.transpose(mixed, (1, 0, 2)).reshape(x.shape), weights[3])


def residual_attention(o, x, weights):
    return o.add(x, attention(o, x, weights))


def decoder_layer(o, x, weights, gains):
    x = o.add(x, attention(o, o.rms_norm(x, gains[0]), weights, o.rotary))
    y = o.rms_norm(x, gains[1])
    return o.add(x, o.matmul(o.multiply(o.silu(o.matmul(y, weights[4])), o.matmul(y, weights[5])), weights[6]))


TOKENS, WEIGHTS = normal(9, 16), normal(7, 16, 16) / 4
row("an elementwise chain", chain, functools.partial(chain, Plain), X, V)
row("an MLP block", mlp, functools.partial(mlp, Plain), TOKENS, *WEIGHTS[:2])
row("attention with a residual", residual_attention, functools.partial(residual_attention, Plain), TOKENS, WEIGHTS)
row("a decoder layer", decoder_layer, functools.partial(decoder_layer, Plain), TOKENS, WEIGHTS, normal(2, 16))
