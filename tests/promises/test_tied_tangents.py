"""The tangents of a fold's fields fit together at a tied maximum, however each field is chunked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz.monoids import clamped, merging, weigh

import intent
import intent.language as I


@intent.kernel
def summary(
    scores: I.In[I.f32, ("M", "N")],
    values: I.In[I.f32, ("N", "D")],
    total: I.Out[I.f32, ("M",)],
    weighted: I.Out[I.f32, ("M", "D")],
):
    rows, columns = (I.indices(I.domain(0, length)) for length in scores.shape)

    def summarize(scores, values, columns):
        return weigh(scores, columns[None, :] <= rows[:, None], values, clamped, -I.inf)

    sources = scores[:, :], values[:, :], columns
    _, total[:], weighted[:, :] = I.region_fold(sources, (1, 0, 0), summarize, merging(clamped), (-I.inf, 0.0, 0.0))


def formula(scores, values):
    scores = jnp.where(np.tri(*scores.shape, dtype=bool), scores, -jnp.inf)
    weights = jnp.exp(scores - scores.max(1, keepdims=True))
    return weights.sum(1), weights @ values


@pytest.mark.parametrize(("backend", "chunk"), [("reference", None), ("native", 16), ("native", 64), ("xla", 32)])
@pytest.mark.slow
def test_equal_maxima_share_evenly(backend, chunk):
    rng = np.random.default_rng(0)
    scores = rng.integers(0, 4, (150, 150)).astype(np.float32)
    values, direction = rng.normal(size=(150, 5)).astype(np.float32), rng.normal(size=(150, 150)).astype(np.float32)
    kernel = summary.options(backend=backend, chunk=chunk)
    found, expected = (jax.jvp(lambda x: tuple(f(x, values)), (scores,), (direction,))[1] for f in (kernel, formula))
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_maximum_alone_shares_evenly_too():
    """A gradient may find the maximum again by such a fold, and its tangent must fit the forward pass's."""

    @intent.kernel
    def greatest(scores: I.In[I.f32, (9, 40)], top: I.Out[I.f32, (9,)]):
        top[:] = I.region_fold(scores[:, :], 1, lambda chunk: chunk.max(1), I.maximum, -I.inf)

    rng = np.random.default_rng(0)
    scores, direction = rng.integers(0, 3, (9, 40)).astype(np.float32), rng.normal(size=(9, 40)).astype(np.float32)
    found, expected = (jax.jvp(f, (scores,), (direction,))[1] for f in (greatest.options(chunk=12), lambda x: x.max(1)))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def by_selecting(a, b):
    top = I.select(a[0] > b[0], a[0], b[0])
    left, right = I.exp(a[0] - clamped(top)), I.exp(b[0] - clamped(top))
    return top, left * a[1] + right * b[1], left[:, None] * a[2] + right[:, None] * b[2]


@pytest.mark.slow
def test_fields_fit_together_where_ties_cannot_be_counted():
    @intent.kernel
    def selected(
        scores: I.In[I.f32, ("M", "N")],
        values: I.In[I.f32, ("N", "D")],
        total: I.Out[I.f32, ("M",)],
        weighted: I.Out[I.f32, ("M", "D")],
    ):
        def summarize(scores, values):
            return weigh(scores, True, values, clamped, None)

        sources = scores[:, :], values[:, :]
        _, total[:], weighted[:, :] = I.region_fold(sources, (1, 0), summarize, by_selecting, (-I.inf, 0.0, 0.0))

    def quotient(x):
        return selected.options(chunk=16)(x, values)[1] / selected.options(chunk=128)(x, values)[0][:, None]

    rng = np.random.default_rng(0)
    scores = rng.integers(0, 4, (20, 300)).astype(np.float32)
    values, direction = rng.normal(size=(300, 5)).astype(np.float32), rng.normal(size=(20, 300)).astype(np.float32)
    found, expected = (jax.jvp(f, (scores,), (direction,))[1] for f in (quotient, lambda x: jax.nn.softmax(x) @ values))
    np.testing.assert_allclose(found, expected, atol=1e-5)
