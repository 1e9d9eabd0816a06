"""The rules of spec/numbers.md."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import intent
import intent.language as I

NAMES = ["bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64"]
NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def test_promotion_follows_jax(reference):
    found = {}

    def kernel():
        for a, b in itertools.product(NAMES, [*NAMES, True, 1, 0.5]):
            x, y = I.zeros((), getattr(I, a)), I.zeros((), getattr(I, b)) if isinstance(b, str) else b
            found[a, repr(b)] = (x * y).dtype, ((x * y) * I.zeros((), I.f16)).dtype
        for name in NAMES[:9]:
            assert (I.zeros((), I.index) + I.zeros((), getattr(I, name))).dtype is I.index

    reference(kernel)
    with jax.enable_x64():
        for a, b in itertools.product(NAMES, [*NAMES, True, 1, 0.5]):
            x, y = getattr(I, a).numpy, getattr(I, b).numpy if isinstance(b, str) else b
            expected = [jnp.result_type(x, y), jnp.result_type(x, y, np.float16)]
            if b == 0.5 and not getattr(I, a).is_float:
                expected[0] = np.float32
            if (a, repr(b)) == ("bool", "1"):
                expected[0] = np.int32
            if "u64" in (a, b) and expected[0] == np.float64:
                expected[1] = np.float64  # JAX's f64 is weak there
            assert [dtype.numpy for dtype in found[a, repr(b)]] == expected, (a, b)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_every_dtype_passes_through(name, computes):
    x = np.array([0, 1, 5, 100]).astype(getattr(I, name).numpy)
    computes(lambda x: I.maximum(I.flip(x, 0), x), [x], np.maximum(x[::-1], x))


def test_narrow_types_accumulate_wide(computes):
    ones = np.ones(3000, ml_dtypes.bfloat16)
    computes(lambda x, y: I.stack([x.sum(), I.dot(x, x), y.sum()]), [ones, ones.astype(np.float16)], f32(*[3000] * 3))
    computes(lambda x: I.stack([x.sum(), I.dot(x, x)]), [np.full(9, -128, np.int8)], i32(-128 * 9, 128 * 128 * 9))


LEAST, GREATEST = -(2**31), 2**31 - 1
EDGES = {
    "integers_wrap": (lambda a, b: a * b + b, [i32(GREATEST, LEAST), i32(1, -1)], i32(LEAST, GREATEST)),
    "floor_division": (lambda a, b: a // b, [i32(-7, 7, 5, LEAST), i32(2, -2, 0, -1)], i32(-4, -4, 0, LEAST)),
    "remainder": (lambda a, b: a % b, [i32(-7, 7, 5, LEAST), i32(2, -2, 0, -1)], i32(1, -1, 0, 0)),
    "truncation": (I.div_trunc, [i32(-7, 7, -8, 5, LEAST), i32(2, -2, 2, 0, -1)], i32(-3, -3, -4, 0, LEAST)),
    "right_shift": (lambda a, b: a >> b, [i32(-8, -8, 8, 8), i32(1, 40, 32, -1)], i32(-4, -1, 0, 0)),
    "left_shift": (lambda a, b: a << b, [i32(1, 1, 1), i32(31, 32, -1)], i32(LEAST, 0, 0)),
    "negative_power": (lambda a, b: a**b, [i32(2, 0, -1), i32(-1, 0, 2**30 + 1)], i32(0, 1, -1)),
    "ties_to_even": (I.round, [f32(0.5, 1.5, 2.5, -2.5)], f32(0, 2, 2, -2)),
    "casts_saturate": (lambda x: I.cast(x, I.i32), [f32(NAN, INF, -3e9, -1.9)], i32(0, GREATEST, LEAST, -1)),
    "unsigned_casts": (lambda x: I.cast(x, I.u8), [f32(NAN, 300, -4, 1.9)], np.array([0, 255, 0, 1], np.uint8)),
    "nan_propagates": (lambda a, b: I.maximum(a, b), [f32(NAN, 1, 2), f32(1, NAN, 3)], f32(NAN, NAN, 3)),
    "nan_is_dropped": (I.minimum_num, [f32(NAN, 1, NAN), f32(1, NAN, NAN)], f32(1, 1, NAN)),
    "nan_in_reductions": (lambda x: I.stack([x.max(), *I.cummin(x)]), [f32(1, NAN, 2)], f32(NAN, 1, NAN, NAN)),
    "nan_wins_arg_max": (lambda x: I.cast(I.argmax(x), I.i32), [f32(1, NAN, INF, NAN)], np.int32(1)),
    "wide_inside": (lambda a: I.cast(I.cast(a, I.i64) * a >> 32, I.i32), [i32(LEAST, 2**20)], i32(2**30, 256)),
    "exact_indices": (lambda a: I.indices(I.domain(0, 2)) + a + GREATEST > 0, [i32(GREATEST, 1)], np.ones(2, bool)),
}


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.slow
def test_edges(name, computes):
    computes(*EDGES[name])


STRONG = {
    "product": lambda p, v: (v * p).sum(),
    "contraction": lambda p, v: I.dot(p, v),
    "cast": lambda p, v: I.dot(I.cast(p, I.f16), v),
    "shapes": lambda p, v: I.dot(I.flip(I.reshape(p, (2, 2)).T, 0)[::-1].T.reshape(4), v),
    "joined": lambda p, v: I.dot(I.concatenate([p[:3], p[3:]]), v),
    "negation": lambda p, v: -I.dot(-p, v),
    "numerator": lambda p, v: I.dot(p / v * v, v),
    "sums": lambda p, v: I.dot(p + p - I.stack([p, p]).sum(axis=0) / 2, v),
    "fma": lambda p, v: I.fma(p, v, 0.0).sum(),
}


@pytest.mark.parametrize("name", STRONG)
@pytest.mark.slow
def test_a_masked_zero_is_strong(name, computes):
    def formula(keep, v):
        return STRONG[name](I.select(keep, I.ones((4,)), I.zeros((4,))), v)

    computes(formula, [np.array([True, True, False, False]), f32(1, 2, NAN, INF)], np.float32(3))


def test_other_zeros_are_ordinary(computes):
    def formula(zero, v):
        zeros = [0.0, I.zeros((1,)), I.select(zero > 1, 1.0, zero), I.maximum(zero - 1, 0), I.pad(zero, (1, 0))[:1]]
        zeros += [I.gather(zero, (I.indices(1),), valid=zero > 1), I.maximum_num(v, 0.0) * 0]
        return I.concatenate([x * v for x in zeros])

    computes(formula, [f32(0), f32(NAN)], f32(*[NAN] * 7))


def read(x: I.In[I.f32, ("N",)], place: I.i32, out: I.Out[I.f32, ("N",)]):
    out[0] = x[place]


def write(x: I.In[I.f32, ("N",)], place: I.i32, out: I.Out[I.f32, ("N",)]):
    out[place] = x[0]


@pytest.mark.parametrize("place", [-1, 2])
@pytest.mark.parametrize(("kernel", "compiled"), [(read, [NAN, 0]), (write, [0, 0])], ids=["load", "store"])
def test_out_of_bounds(kernel, compiled, place, run, request):
    if request.node.callspec.params["run"] == "reference":
        with pytest.raises(intent.IntentError, match=f"index {place} is out of bounds"):
            run(kernel, f32(1, 2), place)
    else:
        np.testing.assert_array_equal(run(kernel, f32(1, 2), place), compiled)
