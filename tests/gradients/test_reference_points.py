"""A fold whose sums are relative to two running extremes, against the plain formula in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I
from intent.nn import softmax
from lowering.options import Options
from lowering.transforms.gradients.reverse import Gradient

Rows = I.In[I.f32, ("N", "D")]


@intent.kernel
def two_softmaxes(q: Rows, k: Rows, v: Rows, out: I.Out[I.f32, ("N", "D")], PEAK: I.Constexpr[bool]):
    N, D = q.shape
    i = I.indices(I.domain(0, N))

    def summarize(keys, values, j):
        scores, age = q @ keys.T, i[:, None] - j[None, :]
        return softmax.summarize(scores, values, age >= 0), softmax.summarize(-0.5 * scores, values, age >= 70)

    def combine(earlier, later):
        return softmax.combine(earlier[0], later[0]), softmax.combine(earlier[1], later[1])

    near, far = I.region_fold((k, v, i), 0, summarize, combine, (softmax.identity(N, D),) * 2)
    out[...] = softmax.mean(near) - softmax.mean(far) + (near.maximum[:, None] if PEAK else 0.0)


def formula(q, k, v, peak):
    scores, age = q @ k.T, np.subtract.outer(*[np.arange(len(q))] * 2)
    near, far = jax.nn.softmax(scores, where=age >= 0), jax.nn.softmax(-0.5 * scores, where=age >= 70)
    return (near - far) @ v + peak * jnp.max(scores, axis=1, keepdims=True, where=age >= 0, initial=-jnp.inf)


@pytest.mark.parametrize("peak", [False, True])
@pytest.mark.parametrize("backend", ["reference", "native", "xla"])
@pytest.mark.slow
def test_values_and_gradients(backend, peak):
    *arrays, cotangent = np.random.default_rng(0).standard_normal((4, 150, 8), np.float32)
    kernel = two_softmaxes.options(backend=backend, tile=32, chunk=32)
    found, pull = jax.vjp(lambda *x: kernel(*x, PEAK=peak), *arrays)
    expected, pull_expected = jax.vjp(lambda *x: formula(*x, peak), *arrays)
    for x, y in zip((found, *pull(cotangent)), (expected, *pull_expected(cotangent))):
        np.testing.assert_allclose(x, y, atol=1e-4)


@pytest.mark.parametrize("peak", [False, True])
def test_only_a_point_that_the_results_use_goes_the_general_way(peak):
    plan = two_softmaxes.lower(*[jax.ShapeDtypeStruct((150, 8), np.float32)] * 3, PEAK=peak)
    assert any("re-based on its running '0.maximum' and '1.maximum'" in note for note in plan.notes)
    program = two_softmaxes._trace([*plan._arrays, peak])
    notes = " ".join(Gradient(program, [True] * 3, Options()).backward([True]).notes)
    assert "the fast way" in notes and ("depend on '0.maximum'" in notes) == peak and "'1.maximum'" not in notes
