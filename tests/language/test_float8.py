"""The 8-bit floats, against `ml_dtypes`."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from backends.everywhere import BACKENDS, on
from numpy.testing import assert_allclose, assert_array_equal

import intent
import intent.language as I

pytestmark = [
    pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]),
    pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning"),
]


@intent.kernel
def converted(x: I.In["S", ("N",)], y: I.Out["T", ("N",)], T: I.Constexpr):
    y[:] = I.cast(x, T)


@intent.kernel
def product(a: I.In["S", ("M", "K")], b: I.In["T", ("K", "N")], c: I.Out[I.f32, ("M", "N")]):
    c[:, :] = a @ b


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def normal(dtype, *shape):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    found, expected = (np.asarray(x).astype(np.float32) for x in (found, expected))
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found)[found == 0], np.signbit(expected)[found == 0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_conversions(backend, dtype):
    values = every_value(dtype).astype(np.float32)
    assert_same(on(backend, converted)(every_value(dtype), I.f32), values)
    steps = np.unique(np.abs(values[np.isfinite(values)]))
    steps = np.append(steps, 2 * steps[-1] - steps[-2])  # the first that overflows
    ties = (steps[1:] + steps[:-1]) / 2
    sizes = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e30, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    assert_same(on(backend, converted)(x, dtype), x.astype(dtype))


@pytest.mark.parametrize("backend", ["xla", "native"])
def test_an_f64_is_rounded_only_once(backend, dtype):
    step = float(ml_dtypes.finfo(dtype).eps)
    with jax.enable_x64():
        found = on(backend, converted)(1 + np.array([step / 2 + 1e-12, step / 2, 1.5 * step - 1e-12, np.nan]), dtype)
    assert_same(found, np.array([1 + step, 1, 1 + step, np.nan], dtype))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_each_op_rounds_once(backend, dtype):
    @intent.kernel
    def mixed(x: I.In["T", (256,)], y: I.Out["T", (256,)], finite: I.Out[I.bool, (256,)], bits: I.Out[I.i8, (256,)]):
        y[:] = I.select(x > 1, x * I.flip(x) + 0.5, -x)
        finite[:] = I.isfinite(x)
        bits[:] = I.bitcast(x, I.i8)

    x = every_value(dtype)
    y, finite, bits = on(backend, mixed)(x)
    assert_same(y, np.where(x > 1, x * x[::-1] + dtype(0.5), -x))
    assert_array_equal(finite, np.isfinite(x))
    assert_array_equal(bits, x.view(np.int8))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("other", [None, np.float32, jnp.bfloat16])
@pytest.mark.slow
def test_a_product_accumulates_in_f32(backend, dtype, other):
    a, b = normal(dtype, 70, 300), normal(other or dtype, 300, 33)
    assert_allclose(on(backend, product)(a, b), a.astype(np.float64) @ b.astype(np.float64), atol=2e-4)


def test_reductions_scatters_and_reads_out_of_bounds(dtype):
    @intent.kernel
    def several(
        x: I.In["T", ("N",)],
        at: I.In[I.i32, ("N",)],
        total: I.Out[I.f32, ()],
        top: I.InOut["T", (3,)],
        y: I.Out["T", (2,)],
    ):
        total[...] = x.sum()
        I.scatter_reduce(top, at[:], x, "max")
        y[0], y[1] = I.sort(x)[-1], x[at[0] + 1000]

    x, at = normal(dtype, 300), np.arange(300, dtype=np.int32) % 3
    total, top, y = several(x, at, np.zeros(3, dtype))
    assert_allclose(total, x.astype(np.float64).sum(), atol=1e-5)
    assert_same(top, x.reshape(-1, 3).max(0))
    assert_same(y, np.array([x.max(), np.nan], dtype))


def test_gradients_under_vmap(dtype):
    a, b = normal(np.float32, 2, 5, 40), normal(dtype, 40, 3)
    da, db = jax.vmap(jax.grad(lambda a, b: product(a, b).sum(), (0, 1)), (0, None))(a, b)
    assert_allclose(da, np.broadcast_to(b.astype(np.float32).sum(1), a.shape), atol=1e-5)
    assert_same(db, np.broadcast_to(a.sum(1)[..., None], db.shape).astype(dtype))


def test_a_plan_keeps_the_types_in_its_text(dtype):
    x = normal(dtype, 40)
    text = str(converted.lower(x, ml_dtypes.float8_e5m2))
    plan = intent.parse_plan(text)
    assert_same(plan(x), x.astype(np.float32).astype(ml_dtypes.float8_e5m2))
    assert plan.flops == 0
    with pytest.raises(intent.IntentError, match="must be f8"):
        plan(x.view(np.uint8))
    with pytest.raises(intent.IntentError, match="the setting float8"):
        intent.parse_plan(text.replace("y:f8e5m2", "y:f16"))
