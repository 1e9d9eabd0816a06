"""An author's monoid over elements is regrouped as a tree, or as plain reductions. It gives what the formula does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I

F = I.f32


def moments(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / I.maximum(count, 1.0)
    return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share


def rescaled(a, b):
    top = I.maximum(a[0], b[0])
    point = I.select(top > -I.inf, top, 0.0)
    return top, a[1] * I.exp(a[0] - point) + b[1] * I.exp(b[0] - point)


def composed(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]


def at_the_top(a, b):
    """It has a maximum and a sum, but does not rescale."""
    top = I.maximum(a[0], b[0])
    return top, I.select(a[0] == top, a[1], 0.0) + I.select(b[0] == top, b[1], 0.0)


def decayed(a, b):
    """It rescales the earlier side by the later one's sum."""
    return a[0] + b[0], a[1] * I.exp(b[0]) + b[1]


def variance(x, axis):
    count, _, squares = I.reduce((x * 0 + 1, x, x * 0), axis, (0.0, 0.0, 0.0), moments)
    return squares / count


def log_sum(x, axis):
    top, total = I.reduce((x, I.full(x.shape, 1.0, F)), axis, (-I.inf, 0.0), rescaled)
    return top + I.log(total)


def spread(x, axis):
    low, high = I.reduce((x, x), axis, (I.inf, -I.inf), lambda a, b: (I.minimum(a[0], b[0]), I.maximum(a[1], b[1])))
    return high - low


def later_sums(x, axis):
    return x.sum(axis, keepdims=True) - x.cumsum(axis)


CASES = {
    "variance": (variance, jnp.var),
    "log-sum-exp": (log_sum, jax.nn.logsumexp),
    "spread": (spread, jnp.ptp),
    "affine maps": (
        lambda x, axis: I.reduce((I.exp(x / 64), x), axis, (1.0, 0.0), composed)[1],
        lambda x, axis: (x * jnp.exp(later_sums(x / 64, axis))).sum(axis),
    ),
    "decay": (
        lambda x, axis: I.reduce((x / 64, x), axis, (0.0, 0.0), decayed)[1],
        lambda x, axis: (x * jnp.exp(later_sums(x / 64, axis))).sum(axis),
    ),
    "at the top": (
        lambda x, axis: I.reduce((I.floor(x), x), axis, (-I.inf, 0.0), at_the_top)[1],
        lambda x, axis: (x * (jnp.floor(x) == jnp.floor(x).max(axis, keepdims=True))).sum(axis),
    ),
}


def kernel_of(function, axis):
    @intent.kernel
    def reduced(x: I.In[F, ("M", "N")], y: I.Out[F, ("N" if axis == 0 else "M",)]):
        y[:] = function(x[...], axis)

    return reduced


@pytest.mark.parametrize(
    "backend, shape, axis",
    [
        ("native", (5, 2500), 1),
        pytest.param("native", (300, 37), 1, marks=pytest.mark.slow),
        pytest.param("native", (300, 37), 0, marks=pytest.mark.slow),
        *(pytest.param(backend, (5, 300), 1, marks=pytest.mark.slow) for backend in ("xla", "gpu", "tpu")),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, backend, shape, axis):
    ours, formula = CASES[name]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    kernel = kernel_of(ours, axis).options(backend=backend, interpret=backend in ("gpu", "tpu"))
    found, pull_back = jax.vjp(kernel, x)
    expected, expected_pull_back = jax.vjp(lambda x: formula(x, axis), x)
    for own, other in zip((found, *pull_back(expected)), (expected, *expected_pull_back(expected))):
        np.testing.assert_allclose(own, other, rtol=0, atol=2e-5 * np.abs(other).max())


def test_hidden_elements_and_rows():
    x = np.random.default_rng(0).standard_normal((4, 9000), np.float32) * 100
    x[0], x[1, :8500], x[2, 7] = -np.inf, -np.inf, np.nan
    np.testing.assert_allclose(kernel_of(log_sum, 1)(x), jax.nn.logsumexp(x, 1), rtol=1e-6)


def test_a_long_chunk_keeps_its_order():
    @intent.kernel
    def hashed(x: I.In[I.u32, ("N",)], y: I.Out[I.u32, ()]):
        y[...] = I.reduce((I.full(x.shape, 31, I.u32), x[:]), 0, (1, 0), composed)[1]

    x, expected = np.random.default_rng(0).integers(0, 1000, 9001, np.uint32), 0
    for entry in x.tolist():
        expected = (expected * 31 + entry) % 2**32
    assert hashed(x).item() == expected


def test_integers_joined_bit_by_bit():
    @intent.kernel
    def bits(x: I.In[I.i32, (100,)], y: I.Out[I.i32, (2,)]):
        y[0], y[1] = I.reduce((x[:], x[:]), 0, (0, -1), lambda a, b: (a[0] | b[0], a[1] & b[1]))

    np.testing.assert_array_equal(bits(np.arange(100, dtype=np.int32) * 2 + 256), [510, 256])


def test_a_combine_that_branches():
    def of_the_greater(a, b):
        kept = a[1]
        if b[0] > a[0]:
            kept = b[1]
        return I.maximum(a[0], b[0]), kept

    @intent.kernel
    def picked(x: I.In[F, (2, 100)], y: I.Out[F, (1,)]):
        y[0] = I.reduce((x[0], x[1]), 0, (-I.inf, 0.0), of_the_greater)[1]

    x = np.random.default_rng(0).standard_normal((2, 100), np.float32)
    assert picked(x)[0] == x[1, x[0].argmax()]


def test_rows_are_read_along_their_length():
    x = jax.ShapeDtypeStruct((512, 4096), np.float32)
    for function in (variance, log_sum):
        assert not any(note.startswith("slow:") for note in kernel_of(function, 1).lower(x).notes)
    assert str(kernel_of(log_sum, 1).lower(x)).count("exp(") <= 2  # one for the elements, and one for the summary
