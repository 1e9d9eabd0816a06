"""The answers of the attention example at its edges, and the plans of other ways to write it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I
from tests.examples.programs import load
from tests.nn import dense
from tests.nn.dense import BACKENDS, assert_close, normal

attention = load("attention").attention
on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


@on_each_backend
def test_published_vector(backend):
    q = [0.5, -1, 1.5, 0.25, -0.75, 0.5, 1, -0.5]
    k = [1, 0.25, -0.5, 1.5, 0.75, -1.25, 0.5, 0.5]
    v = [2, -1, 0.5, 1.25, -0.25, 0.75, 1.5, -0.5]
    expected = bytes.fromhex("469b683e 82fcc13e eedaa43f 02f903be 9cb51d3f 90799c3d 33bb8e3f 38c3313e")
    found = attention.options(backend=backend)(*np.float32([q, k, v]).reshape(3, 1, 1, 2, 4), 0.5, False)
    np.testing.assert_allclose(found.ravel(), np.frombuffer(expected, "<f4"), atol=1e-5, rtol=0)


@on_each_backend
def test_one_token_returns_its_value_and_no_keys_give_zero(backend):
    q, k, v = normal(*[(1, 2, 1, 3)] * 3)
    kernel = attention.options(backend=backend)
    np.testing.assert_array_equal(kernel(q, k, v, 1.0, True), v)
    np.testing.assert_array_equal(kernel(q, k[:, :, :0], v[:, :, :0], 1.0, True), np.zeros_like(v))


@on_each_backend
@pytest.mark.parametrize(
    "Q, K, causal, dtype, tolerance",
    [(5, 7, False, np.float32, 2e-5), (131, 67, True, np.float16, 1e-3), (67, 263, True, jnp.bfloat16, 8e-3)],
)
@pytest.mark.slow
def test_any_size(backend, Q, K, causal, dtype, tolerance):
    arrays = normal((2, 1, Q, 9), (2, 1, K, 9), (2, 1, K, 20), dtype=dtype)
    expected, _ = dense.attention(*(x.astype(np.float32) for x in arrays), np.tri(Q, K, dtype=bool) | (not causal))
    found = attention.options(backend=backend)(*arrays, 1 / 3, causal)
    assert found.dtype == dtype
    assert_close(found, expected, tolerance)


@on_each_backend
@pytest.mark.slow
def test_nan_reaches_exactly_the_rows_that_see_it(backend):
    q, k, v = normal(*[(1, 1, 40, 4)] * 3)
    q[0, 0, 3, 1] = v[0, 0, 21, 2] = k[0, 0, 38, 0] = np.nan
    expected = np.zeros((40, 4), bool)
    expected[3] = expected[21:, 2] = expected[38:] = True
    found = attention.options(backend=backend, tile=16, chunk=16)(q, k, v, 0.5, True)
    np.testing.assert_array_equal(np.isnan(found[0, 0]), expected)


def spelled(flag, base_two, hidden, tokens_first):
    """Causal attention with a valid flag or a -inf maximum, in either base, mask polarity and layout."""
    exp = I.exp2 if base_two else I.exp
    shape = ("B", "N", "H", "D") if tokens_first else ("B", "H", "N", "D")

    def anchor(maximum):
        return maximum if flag else I.select(maximum == -I.inf, 0.0, maximum)

    def summarize(keys, values, j, queries, i, scale):
        def masked(x, fill):
            return I.select(j[None] > i[:, None], fill, x) if hidden else I.select(j[None] <= i[:, None], x, fill)

        scores = masked(queries @ keys.T * (scale * I.LOG2E if base_two else scale), -I.inf)
        top = I.reduce.max(scores, axis=1)
        seen = ~I.reduce.all(j[None] > i[:, None], axis=1) if hidden else I.reduce.any(j[None] <= i[:, None], axis=1)
        top = I.select(seen, top, 0.0) if flag else top
        p = masked(exp(scores - anchor(top)[:, None]), 0.0)
        return (top, I.reduce.sum(p, axis=1), p @ values, *[seen] * flag)

    def combine(x, y):
        top = I.maximum(x[0], y[0])
        if flag:
            top = I.select(x[3] & y[3], top, I.select(x[3], x[0], y[0]))
        a, b = (I.select(s[3], exp(s[0] - top), 0.0) if flag else exp(s[0] - anchor(top)) for s in (x, y))
        return (top, a * x[1] + b * y[1], a[:, None] * x[2] + b[:, None] * y[2], *[x[-1] | y[-1] for _ in x[3:]])

    @intent.kernel
    def kernel(
        q: I.In[I.f32, shape], k: I.In[I.f32, shape], v: I.In[I.f32, shape], out: I.Out[I.f32, shape], scale: I.f32
    ):
        N, H = q.shape[1:3] if tokens_first else q.shape[2:0:-1]
        positions = I.indices(I.domain(0, N))
        nothing = (I.full((N,), 0.0 if flag else -I.inf), I.zeros((N,)), I.zeros((N, q.shape[3])))
        identity = (*nothing, *[I.full((N,), False)] * flag)
        for b in I.parallel(I.domain(0, q.shape[0])):
            for h in I.parallel(I.domain(0, H)):
                at = (b, slice(None), h) if tokens_first else (b, h)
                s = I.region_fold((k[at], v[at], positions), 0, summarize, combine, identity, (q[at], positions, scale))
                out[at] = I.select((s[3] if flag else s[0] != -I.inf)[:, None], s[2] / s[1][:, None], 0.0)

    return kernel


SPELLINGS = list(itertools.product((False, True), repeat=4))


def counts(kernel, *arguments):
    blocks = kernel.options(tile=64, chunk=64).lower(*arguments).blocks
    return blocks.skipped, blocks.full, blocks.mixed


def test_causal_blocks():
    assert counts(attention, *[jax.ShapeDtypeStruct((1, 1, 2048, 64), jnp.float16)] * 3, 0.125, True) == (496, 496, 32)


@pytest.mark.parametrize("spelling", SPELLINGS, ids=str)
@pytest.mark.slow
def test_every_spelling_gets_the_same_blocks(spelling):
    array = jax.ShapeDtypeStruct((1, 2048, 1, 64) if spelling[3] else (1, 1, 2048, 64), jnp.float32)
    assert counts(spelled(*spelling), array, array, array, 0.125) == (496, 496, 32)


@pytest.mark.parametrize("spelling", [SPELLINGS[n] for n in (0b0101, 0b0010, 0b1001, 0b1110)], ids=str)
@pytest.mark.slow
def test_spellings_agree(spelling):
    kernel = spelled(*spelling).options(tile=16, chunk=16)

    def own(*arrays):
        return kernel(*(x.swapaxes(1, 2) for x in arrays), 0.5).swapaxes(1, 2) if spelling[3] else kernel(*arrays, 0.5)

    visible = np.tri(45, dtype=bool)
    dense.assert_same_function(own, lambda *arrays: dense.attention(*arrays, visible)[0], *normal(*[(1, 2, 45, 4)] * 3))
