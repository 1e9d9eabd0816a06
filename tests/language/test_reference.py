"""What only the reference back end does: it prints, finds races, and traces a NaN to its line."""

import jax
import numpy as np
import pytest

import intent
import intent.language as I

Vector, Result = I.In[I.f32, ("N",)], I.Out[I.f32, ("N",)]
X = np.array([1, -1, 4], np.float32)


def test_print(reference, capsys):
    def kernel(x: Vector, out: Result):
        for i in I.domain(0, 3):
            if x[i] > 0:
                I.print("{at}", i, I.record(value=x[i]), head=x[:2])

    reference(kernel, X)
    assert capsys.readouterr().out == "{at} 0 value=1.0 head=[ 1. -1.]\n{at} 2 value=4.0 head=[ 1. -1.]\n"


def same_place(x: Vector, out: Result):
    for i in I.parallel(3):
        out[i // 2] = x[i]  # here


def outer_loop(x: Vector, out: Result):
    for i in I.parallel(3):
        for j in I.parallel(3):
            out[j] = x[i]  # here


def one_store(x: Vector, out: Result):
    I.scatter_unique(out, (I.indices(3) // 2,), x)  # here


def read_after_write(x: Vector, out: Result):
    for i in I.parallel(3):
        out[i] = x[i]
        out[i] += out[0]  # here


def write_after_read(x: Vector, out: Result):
    for i in I.parallel(2):
        out[i] = out[i + 1] + x[i]  # here


@pytest.mark.parametrize("kernel", [same_place, outer_loop, one_store, read_after_write, write_after_read])
def test_races(kernel, refused):
    refused(kernel, X, match=r"conflicting .* out\[[01]\]")


def test_one_iteration_may_overwrite_its_own_elements(reference):
    def kernel(x: Vector, out: Result):
        out[...] = 5.0
        for _ in I.domain(0, 2):
            for i in I.parallel(3):
                out[i] += x[i]
                out[i] *= 2
        for i in I.parallel(3):
            out[2 - i] += 1

    np.testing.assert_array_equal(reference(kernel, X), 21 + 6 * X)


def roots(x: Vector, out: Result):
    harmless = I.select(x > 0, I.log(x), 0.0)
    total = 0.0
    for i in I.domain(0, 3):
        root = I.sqrt(x[i] + 2)  # here
        total += root
    out[...] = harmless + total


def test_stopping_at_a_nan(reference, refused):
    with jax.debug_nans():
        assert np.isfinite(reference(roots, X)).all()
        refused(roots, X - 2, match=r"makes a NaN \(sqrt\), which reaches 'out'")
        with pytest.raises(intent.IntentError, match="reads a NaN from 'x'"):
            reference(roots, X * np.float32("nan"))
    assert np.isnan(reference(roots, X - 2)).all()


def test_64_bits_pass_a_callback_on_any_thread():
    """A large call runs on a thread of XLA's, which is not in this thread's x64 mode."""

    @intent.kernel
    def doubled(x: I.In[I.f64, ("N",)], y: I.Out[I.f64, ("N",)]):
        y[:] = x[:] * 2

    x = 1 + np.arange(1 << 18) * 2.0**-45
    with jax.enable_x64():
        found = jax.jit(lambda x: doubled.options(backend="reference")(x + 0 * x.sum()))(x)
    np.testing.assert_array_equal(found, x * 2)
