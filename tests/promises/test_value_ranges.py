"""Softmaxes of huge scores, and means of tiny and of huge values, are as accurate as plain JAX's."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I
from intent import nn
from lowering import cpus

N = 300
Q, K, V, G = np.random.default_rng(0).standard_normal((4, 1, 1, N, 8), np.float32)
RANGES = [(3, 1e-35), (1, 1), (0.1, 1e37)]
"""The sizes of queries and of values. A tiny value needs a large weight, and a huge sum many."""


def softmax(q, k, v):
    return jax.nn.softmax(q @ k.mT, where=np.tri(N, dtype=bool)) @ v


def by_logsumexp(q, k, v):
    scores = jnp.where(np.tri(N, dtype=bool), q @ k.mT, -jnp.inf)
    return jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True)) @ v


def layer(**options):
    return lambda q, k, v: nn.attention(q, k, v, scale=1.0, mask_fn=nn.masks.causal(), options=options)


def with_derivatives(f):
    def run(q, k, v, g):
        y, pull_back = jax.vjp(f, q, k, v)
        return y, *pull_back(g / 8), jax.jvp(f, (q, k, v), (g / 9, g / 9, v))[1]

    return jax.jit(run)


@pytest.mark.parametrize(
    "f",
    [
        pytest.param(intent.fuse(softmax), id="softmax"),
        pytest.param(intent.fuse(by_logsumexp, options={"backend": "xla"}), id="logsumexp"),
        pytest.param(layer(), id="layer"),
    ],
)
@pytest.mark.slow
def test_results_and_derivatives(f):
    ours, plain = with_derivatives(f), with_derivatives(softmax)
    for sharpness, size in RANGES:
        arrays = Q * np.float32(sharpness), K, (V + 2) * np.float32(size), G
        with jax.enable_x64():
            exact = list(map(np.asarray, plain(*map(np.float64, arrays))))
        for *results, right in zip(ours(*arrays), plain(*arrays), exact):
            found, allowed = (np.abs(np.asarray(x) - right).max() / np.abs(right).max() for x in results)
            assert found < 2 * allowed + 1e-5 < 0.2, size


@pytest.mark.parametrize("backend", ["gpu", "tpu"])
@pytest.mark.slow
def test_on_accelerators(backend):
    f = jax.jit(layer(backend=backend, interpret=True, precision="highest"))
    for size in (1e-35, 2e38):
        v = np.full_like(V, size)
        np.testing.assert_allclose(f(Q * (3 if size < 1 else 0), K, v), v, rtol=1e-2 if size < 1 else 1e-5)


@pytest.mark.slow
def test_a_sum_that_overflows_only_when_its_parts_are_joined():
    length, size = 1 << 14, np.float32(3e34)
    cache = np.full((1, 1, length, 64), size)
    found = nn.decode_attention(np.zeros((1, 1, 1, 64), np.float32), np.ones_like(cache), cache, np.array([length]))
    np.testing.assert_allclose(found, size, rtol=1e-5)


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.slow
def test_huge_scores_have_the_same_bits_in_the_backward_pass(backend):
    """Each row picks one value. Many pick the last, which is a chunk by itself."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 257, 48), np.float32)
    k[..., -1, :] *= 3
    ours = functools.partial(nn.attention, scale=1.0, options={"backend": backend})
    ways = ours, lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v
    found, expected = (jax.grad(lambda v, f=f: (f(q * 1e3, k * 1e3, v) * q).sum())(v) for f in ways)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("queries", "keys", "width"), [(300, 3, 64), (3, 300, 64), (40, 9, 64), (130, 700, 1500)])
@pytest.mark.slow
def test_so_they_have_with_few_rows_or_many_terms(queries, keys, width):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, rows, 2, width), np.float32) for rows in (queries, keys, keys))
    ways = nn.dot_product_attention, jax.nn.dot_product_attention
    found, expected = (jax.grad(lambda v, f=f: f(q * 1e7, k, v).sum())(v) for f in ways)
    np.testing.assert_allclose(found, expected, atol=1e-4)


SCORES_WITH_SUMS = {
    "unit keys": (lambda q, k: q @ (k * I.rsqrt((k * k).sum(1))[:, None]).T, (300, 700, 200)),
    "norms": (lambda q, k: 2 * (q @ k.T) - (k * k).sum(1)[None] * 1e7 - I.abs(q).sum(1)[:, None], (300, 700, 200)),
    "distances": (lambda q, k: -((q[:, None] * 1e-4 - k[None] * 1e3) ** 2).sum(2), (40, 300, 1500)),
}


def assert_weights_add_up(score, queries, keys, width, wanted=(0, 1, 2), **options):
    @intent.kernel
    def attend(
        q: I.In[I.f32, ("M", "D")], k: I.In[I.f32, ("N", "D")], v: I.In[I.f32, ("N", 8)], o: I.Out[I.f32, ("M", 8)]
    ):
        o[:, :] = I.softmax(score(q[:, :], k[:, :]), axis=1) @ v[:, :]

    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in ((queries, width), (keys, width), (keys, 8)))
    weights = jax.grad(lambda *args: attend.options(**options)(*args).sum(), wanted)(q * 1e7, k, v)[-1]
    np.testing.assert_allclose(weights.sum(0), queries, rtol=1e-4)  # those of each query add up to 1


@pytest.mark.parametrize("name", SCORES_WITH_SUMS)
@pytest.mark.slow
def test_so_have_scores_that_are_made_from_other_sums(name):
    score, sizes = SCORES_WITH_SUMS[name]
    assert_weights_add_up(score, *sizes, wanted=(2,) if name == "distances" else (0, 1, 2))


def scaled_product(q, k):
    return q @ k.T * 0.37


ON_XLA, ON_A_GPU = {"backend": "xla", "target": "h100"}, {"backend": "gpu", "interpret": True}
ELSEWHERE = {
    "XLA": (ON_XLA, scaled_product, (130, 200, 48)),
    "XLA, scaled late": (ON_XLA, lambda q, k: (q * 1e-7) @ k.T * 3.7e6, (3, 300, 64)),
    "XLA, with norms": (ON_XLA, SCORES_WITH_SUMS["norms"][0], (70, 90, 50)),
    "Triton": (ON_A_GPU, scaled_product, (130, 200, 48)),
    "Triton, a sum that could be split": (ON_A_GPU, scaled_product, (140, 150, 600)),
    "Triton, no matrix unit": (ON_A_GPU, scaled_product, (140, 150, 3)),
    "Triton, with norms": (ON_A_GPU, SCORES_WITH_SUMS["norms"][0], (70, 90, 50)),
    "TPU, a sum in parts": ({"backend": "tpu", "interpret": True}, scaled_product, (3, 140, 3000)),
}


@pytest.mark.parametrize("name", ELSEWHERE)
@pytest.mark.slow
def test_so_they_have_on_every_back_end(name):
    options, score, sizes = ELSEWHERE[name]
    assert_weights_add_up(score, *sizes, **options)


def test_a_sum_behind_a_score_is_not_split_among_workers_where_a_gradient_repeats_it():
    @intent.kernel
    def nearness(q: I.In[I.f32, ("D",)], k: I.In[I.f32, ("N", "D")], y: I.Out[I.f32, ("N",)]):
        y[:] = I.softmax(-I.abs(q[:][None] - k[:, :]).sum(1)[None], axis=1)[0]

    with mock.patch.object(cpus, "host", return_value=dataclasses.replace(cpus.host(), cores=2)):
        plan = nearness.lower(np.ones(40_000, np.float32), np.ones((16, 40_000), np.float32))
        assert plan.schedule["parts:k+q[40000]"] > 1
        assert "chunk:k+q[40000]" in plan.backward().schedule and "parts:k+q[40000]" not in plan.backward().schedule


def doubled_if_certain(p):
    return jnp.where(p == 1, 2 * p, p)


PICKS = {
    "diagonal": lambda s, labels: jnp.diagonal(jax.nn.softmax(s)),
    "compared": lambda s, labels: jnp.where(jnp.diagonal(s) >= (lse := jax.nn.logsumexp(s, 1)), 2 * lse, lse),
    "labels": lambda s, labels: jax.nn.logsumexp(s, 1) - s[np.arange(N), labels],
    "columns": lambda s, labels: s.max(0) - s[labels, jnp.arange(N)],
    "no rows": lambda s, labels: (s.max(1) - s[labels[::-1], labels]) / s.max(),
    "masked": lambda s, labels: doubled_if_certain(jnp.diagonal(jax.nn.softmax(s, where=jnp.tri(N, dtype=bool)))),
}


@pytest.mark.parametrize("name", PICKS)
@pytest.mark.slow
def test_a_picked_score_has_the_bits_that_the_maximum_saw(name):
    def f(x, labels):
        return jax.vmap(lambda x: PICKS[name](x @ x.T, labels))(x)

    x = np.random.default_rng(0).standard_normal((2, N, 48), np.float32) * 300
    labels = np.where(np.arange(N) % 7, np.arange(N), -1)
    assert intent.fuse(f).explain(x, labels).plans
    np.testing.assert_allclose(intent.fuse(f)(x, labels), f(x, labels), rtol=1e-4, atol=1e-5)
    found, expected = (jax.grad(lambda x, g=g: g(x, labels).sum())(x / 900) for g in (intent.fuse(f), f))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def counted(a, b):
    """A lawful `combine` that tells an empty summary by its total."""
    top = I.maximum(a.maximum, b.maximum)
    x, y = (I.select(own.total >= 1, I.exp(own.maximum - top), 0.0) for own in (a, b))
    weighted = x[:, None] * a.weighted + y[:, None] * b.weighted
    return I.record(maximum=top, total=x * a.total + y * b.total, weighted=weighted)


def in_halves(scores, values):
    top = scores.max(1)
    weights = I.exp(scores - top[:, None])
    weighted = I.cast(I.cast(weights / 1024, I.f16), I.f32) @ values * 1024
    return I.record(maximum=top, total=weights.sum(1), weighted=weighted)


@pytest.mark.parametrize(("summarize", "combine"), [(nn.softmax.summarize, counted), (in_halves, nn.softmax.combine)])
@pytest.mark.slow
def test_weights_are_not_made_smaller_where_a_fold_would_see_it(summarize, combine):
    @intent.kernel
    def mean(s: I.In[I.f32, (16, 4096)], v: I.In[I.f32, (4096, 16)], y: I.Out[I.f32, (16, 16)]):
        total = I.region_fold((s[...], v[...]), (1, 0), summarize, combine, nn.softmax.identity(16, 16))
        y[...] = total.weighted / total.total[:, None]

    rng = np.random.default_rng(0)
    s, v = rng.standard_normal((16, 4096), np.float32), rng.standard_normal((4096, 16), np.float32) + 1
    found = mean.options(backend="gpu", interpret=True, precision="highest")(s, v)
    np.testing.assert_allclose(found, jax.nn.softmax(s) @ v, rtol=1e-3)
