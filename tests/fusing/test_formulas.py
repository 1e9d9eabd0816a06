"""`intent.fuse(f)` against `f`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import assert_agrees, normal, temporary_bytes
from fuzz import plain

import intent
from benchmarks import formulas


@pytest.mark.slow
@pytest.mark.parametrize("build", formulas.FORMULAS)
def test_formula_agrees(build):
    f, shapes = build(300)
    explanation = assert_agrees(f, *normal(*shapes))
    assert explanation.plans and not explanation.declined


@pytest.mark.slow
@pytest.mark.parametrize("build", formulas.FORMULAS)
def test_no_temporary_has_the_size_of_the_pairs(build):
    n = 16384
    f, shapes = build(n)
    assert temporary_bytes(f, *shapes) < n * n // 2


def test_a_total_of_all_pairs_does_not_store_them():
    def f(q, k):
        weights = 1 / (1 + ((q[:, None, :2] - q[None, :, :2]) ** 2).sum(-1))
        return (weights / weights.sum() * (k @ k.T)).sum()

    assert temporary_bytes(f, (8192, 32), (8192, 32)) < 8192**2 / 4


def test_pairs_that_a_mask_picks_from_a_vector():
    def at_risk(score, time):
        return jax.nn.logsumexp(jnp.where(time >= time[:, None], score, -jnp.inf), 1)

    assert assert_agrees(at_risk, *normal((300,), (300,))).plans


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [4096, 32768])
def test_wide_values_do_not_make_the_pairs_a_temporary(tokens):
    """A cut along the values' own axis would repeat the pairs, which is no reason to store them."""
    fused = intent.fuse(lambda q, k, v: v.T @ jax.nn.sigmoid(k @ q.T))
    shapes = [jax.ShapeDtypeStruct((tokens, 128), np.float32)] * 3
    assert jax.jit(fused).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < tokens * tokens // 2


@pytest.mark.slow
def test_the_search_for_a_faster_gradient_does_not_store_the_pairs():
    fused = intent.fuse(lambda x, y: jnp.exp(-((x[:, None] - y[None]) ** 2).sum(-1)).mean())
    shapes = [jax.ShapeDtypeStruct((8192, 16), np.float32)] * 2
    assert jax.jit(jax.grad(fused, (0, 1))).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 8192 * 8192


def test_a_factor_of_an_einsum_may_be_pairs_too():
    def masked(q, k, v):
        return jnp.einsum("hqk,qk->hqk", jnp.einsum("hqd,hkd->hqk", q, k), jnp.tri(300)) @ v

    (plan,) = assert_agrees(masked, *normal(*[(2, 300, 8)] * 3)).plans
    assert len(plan.program.inputs) == 3


def test_a_mask_that_jax_stretches_is_read_at_its_own_size():
    """`dot_product_attention` joins it with an array of ones, in the shape of the scores."""
    fused = intent.fuse(lambda q, mask: jax.nn.dot_product_attention(q, q, q, mask=mask[:, None, None], is_causal=True))
    shapes = jax.ShapeDtypeStruct((2, 1024, 4, 16), np.float32), jax.ShapeDtypeStruct((2, 1024), bool)
    (plan,) = fused.explain(*shapes).plans
    assert max(buffer.size for buffer in plan.program.inputs) == 2 * 1024 * 4 * 16


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_function(seed):
    plain.check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "gpu", "tpu"])
def test_other_back_ends(backend):
    f, shapes = formulas.additive_mask(256)
    options = {"backend": backend, "interpret": backend != "xla", "precision": "highest"}
    assert assert_agrees(f, *normal(*shapes), options=options).plans[0].backend == backend


def test_forces_under_negative_powers():
    def energy(x):
        r = jnp.sqrt(((x[:, None] - x) ** 2).sum(-1) + jnp.eye(256) * 1e20)
        return (r**-12 - r**-6).sum()

    x = normal((256, 3))[0] * 10
    fused = intent.fuse(energy, options={"backend": "reference"})
    np.testing.assert_allclose(jax.grad(fused)(x), jax.grad(energy)(x), rtol=1e-3, atol=1e-3)


def test_scores_far_from_zero_lose_no_digits():
    def variance(q, k, x):
        weights = jax.nn.softmax(q @ k.T)
        return (weights * (x - (weights * x).sum(1, keepdims=True)) ** 2).sum(1)

    q, k, x = normal((256, 8), (512, 8), (512,))
    with jax.enable_x64(True):
        exact = np.asarray(variance(*(jnp.asarray(own, np.float64) for own in (q, k, x + 1e4))))
    errors = [np.abs(np.asarray(f(q, k, x + 1e4)) - exact).max() for f in (intent.fuse(variance), variance)]
    assert errors[0] < 10 * errors[1]


def test_a_million_keys_lose_no_digits():
    def attend(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    q, k, v = normal((16, 2), (1 << 20, 2), (1 << 20, 1))
    fused, weights = intent.fuse(attend), np.exp(np.float64(q) @ np.float64(k).T)
    assert fused.explain(q, k, v).plans
    np.testing.assert_allclose(fused(q, k, v + 3), weights @ np.float64(v + 3) / weights.sum(1, keepdims=True), 1e-5)
