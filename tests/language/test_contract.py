"""The arguments of a call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I

X, Y = np.ones((2, 3), np.float32), np.arange(3, dtype=np.float32)


@intent.kernel
def update(
    x: I.In["T", ("M", "N")],
    total: I.Out["T", ("M",)],
    y: I.InOut["T", ("N",)],
    scale: I.f32,
    SHIFT: I.Constexpr[int] = 0,
):
    total[...] = I.cast(x.sum(axis=1) + SHIFT, x.dtype)
    y[...] = I.cast(y * scale, y.dtype)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_writable_parameters_come_back_in_order(dtype):
    total, y = update.options(backend="reference")(jnp.asarray(X, dtype), scale=2, y=Y.astype(dtype), SHIFT=1)
    assert isinstance(total, jax.Array) and total.dtype == y.dtype == dtype
    assert (total.tolist(), y.tolist()) == ([4, 4], [0, 2, 4])


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((X, Y), {}, "'scale' is missing"),
        ((X, Y, Y, 1.0, 0), {}, r"takes 4 arguments .* got 5; the Out parameters \(total\)"),
        ((X, Y, Y, 1.0), {}, "'scale' must be a scalar f32, but got an array"),
        ((X, Y, 1.0), {"total": Y}, "'total' is an Out"),
        ((X, Y), {"scal": 1.0}, "did you mean 'scale'"),
        ((X, Y, 1.0), {"scale": 1.0}, "'scale' is given twice"),
        ((Y, Y, 1.0), {}, r"'x' must be T\[M, N\], but got f32\[3\]"),
        ((X, Y[:2], 1.0), {}, "'y' has N = 2, but 'x' has N = 3"),
        ((X, Y.astype(np.float16), 1.0), {}, "'y' has T = f16, but 'x' has T = f32"),
        ((X.astype(np.complex64), Y, 1.0), {}, "'x' has the dtype complex64, which is not supported"),
        ((X.astype(np.float64), Y.astype(np.float64), 1.0), {}, "'x' is f64, which needs JAX's x64 mode"),
        ((X.tolist(), Y, 1.0), {}, "'x' must be a JAX or NumPy array"),
        ((X, Y, "1"), {}, "'scale' must be a scalar f32"),
        ((X, Y, 1.0, 0.5), {}, "'SHIFT' must be a compile-time int"),
        ((X, Y, 1.0, [1]), {}, "'SHIFT' must be hashable"),
        ((jax.ShapeDtypeStruct((2**61, 3), np.float32), Y, 1.0), {}, "'x' .* overflows"),
    ],
)
def test_wrong_arguments(args, kwargs, words):
    with pytest.raises(intent.IntentError, match=words):
        update(*args, **kwargs)


def test_only_shapes_dtypes_and_constants_retrace(reference):
    traces = []

    @intent.kernel
    def kernel(x: I.In[I.f32, ("N",)], scale: I.f32, out: I.Out[I.f32, ("N",)], F: I.Constexpr = I.exp):
        traces.append(F)
        out[...] = F(x) * scale

    for scale in (1, 2.5, np.float64(3), jnp.float32(4)):
        np.testing.assert_allclose(reference(kernel, Y, scale), np.exp(Y) * scale, 1e-6)
    reference(kernel, Y[:2], 1.0)
    reference(kernel, Y, 1.0, I.sin)
    assert traces == [I.exp, I.exp, I.sin]


def test_sizes_and_dtypes_of_outputs(reference):
    def kernel(out: I.Out["U", ("P", "Q")], Q: I.Constexpr[int], U: I.Constexpr):
        out[...] = 1

    found = reference(kernel, 2, I.i8, options={"dims": {"P": 3}})
    assert (found.shape, found.dtype) == ((3, 2), np.int8)
    with pytest.raises(intent.IntentError, match=r"'P' of 'out': use options\(dims"):
        reference(kernel, 2, I.i8)


def test_integer_scalars(reference):
    def kernel(n: I.i8, out: I.Out[I.i8, ()]):
        out[()] = n

    assert reference(kernel, -128) == -128
    for wrong, words in ((128, "128 does not fit i8"), (1.5, "must be a scalar i8")):
        with pytest.raises(intent.IntentError, match=words):
            reference(kernel, wrong)


def bare(x): ...
def starred(*xs: I.f32): ...
def builtin(x: float): ...
def generator(x: I.f32):
    yield x


@pytest.mark.parametrize(
    ("function", "words"),
    [(bare, "'x' has no annotation"), (starred, r"\*xs"), (builtin, "such as I.f32"), (generator, "cannot yield")],
)
def test_wrong_declarations(function, words):
    with pytest.raises(intent.IntentError, match=words):
        intent.kernel(function)
