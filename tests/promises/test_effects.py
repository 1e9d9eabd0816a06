"""Loads and stores happen once each, in program order, whatever the passes do around them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from passes.accesses import verify_rewrite

import intent
import intent.language as I
from lowering import build
from lowering.ir.nodes import Program

BACKENDS = pytest.mark.parametrize("backend", ["native", "xla"])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@intent.kernel
def saved(x: I.InOut[I.f32, (8,)], y: I.Out[I.f32, (8,)]):
    x[0] = 5.0
    old = x[0]
    x[0] = 9.0
    for i in I.parallel(8):
        y[i] = old


@BACKENDS
def test_a_read_is_not_moved_past_a_store(backend):
    assert_array_equal(saved.options(backend=backend)(np.zeros(8, np.float32))[1], 5)


def test_centring_in_place():
    @intent.kernel
    def centre(x: I.In[I.f32, ("M", "N")], out: I.Out[I.f32, ("M", "N")]):
        out[...] = x
        mean = out.mean(0)
        for i in I.parallel(x.shape[0]):
            out[i] -= mean

    x = normal(2000, 256) + 1
    assert_allclose(centre(x), x - x.mean(0), atol=1e-4)


def test_a_value_kept_across_statements_under_vmap():
    @intent.kernel
    def swap(x: I.In[I.f32, ("N", "N")], out: I.Out[I.f32, ("N", "N")]):
        out[...] = x
        old = out[...]
        out[...] = 0.0
        out[...] += old * I.reduce(I.tanh(x @ x), 0, 0.0, lambda a, b: a + b + a * b * 0)

    def plain(x):
        return x * jax.numpy.tanh(x @ x).sum(0)

    x = normal(2, 160, 160) / 8
    found, expected = (jax.vmap(jax.grad(lambda x, f=f: (f(x) ** 2).sum()))(x) for f in (swap, plain))
    assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@BACKENDS
def test_an_overlapping_update_reads_the_old_elements(backend):
    """XLA fuses the read into the update, if a change of shape hides that they share memory."""

    @intent.kernel
    def shift(out: I.InOut[I.f32, (9, 9)], rows: I.In[I.i32, (3,)]):
        out[1:] += out[:8]
        I.scatter_reduce(out, (rows[:], slice(None)), 1.0, "add")

    x = normal(9, 9)
    expected = x + np.pad(x[:8], ((1, 0), (0, 0))) + (np.arange(9) < 3)[:, None]
    assert_allclose(shift.options(backend=backend)(x, np.arange(3, dtype=np.int32)), expected, atol=1e-6)


def reordered(order):
    """The program of `saved`, and one whose top-level effects are copies of those at these positions."""
    program = saved._trace([np.zeros(8, np.float32)])
    first, load, second, _ = program.body.effects

    def body():
        for effect in ((first, load, second)[k] for k in order):
            build.restate(effect, effect.args)

    with build.setting(simplifying=False):
        before = Program("", program.inputs, program.outputs, type(program.body)((), (first, load, second), ()))
        return before, Program("", program.inputs, program.outputs, build.region((), body))


@pytest.mark.parametrize(
    ("order", "complaint"),
    [
        ((0, 2, 1), "load of 'x' is moved past"),
        ((0, 1, 2, 1), "load of 'x' is repeated"),
        ((0, 1), "store of 'x' is dropped"),
    ],
)
def test_the_verifier_rejects_a_changed_effect(order, complaint):
    verify_rewrite(*reordered((0, 1, 2)))
    with pytest.raises(intent.IntentError, match=complaint):
        verify_rewrite(*reordered(order))


@BACKENDS
def test_a_temporary_is_stored_before_it_is_read(backend):
    """The backward pass stores the distances, between two stores that share the search for `source`."""

    @intent.kernel
    def moved(y: I.InOut[I.f32, (7,)], a: I.In[I.f32, (7,)], points: I.In[I.f32, (7, 3)], shift: I.In[I.f32, ()]):
        y[a.argmin(0)] = y[(points**2).sum(1).argmax(0)] * 0.5 + shift[()]

    def plain(y, a, points, shift):
        return y.at[a.argmin()].set(y[(points**2).sum(1).argmax()] * 0.5 + shift)

    args = jax.numpy.arange(7.0), normal(7), normal(7, 3), np.float32(2)
    found, expected = (jax.grad(lambda *x: (f(*x) ** 2).sum())(*args) for f in (moved.options(backend=backend), plain))
    assert_allclose(found, expected)


@BACKENDS
def test_a_position_that_is_stored_early_reaches_the_backward_pass(backend):
    @intent.kernel
    def binned(x: I.In[I.f32, (300, 40)], values: I.In[I.f32, (300, 200)], bins: I.Out[I.f32, (40, 200)]):
        scale = I.region_fold(values[:, :], 1, lambda chunk: chunk.sum(1), lambda a, b: a + b, 0.0)
        I.scatter_reduce(bins, (x.argmin(1), slice(None)), values * scale[:, None], "add")

    def plain(x, values):
        return jax.numpy.zeros((40, 200)).at[x.argmin(1)].add(values * values.sum(1, keepdims=True))

    args = normal(300, 40), normal(300, 200) / 8
    kernel = binned.options(backend=backend)
    found, expected = (jax.grad(lambda *x: (f(*x) ** 2).sum(), 1)(*args) for f in (kernel, plain))
    assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
