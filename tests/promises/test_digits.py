"""An operand is rounded to 16 bits only where what comes of the product is rounded to 16 bits anyway."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I
from intent import nn
from intent.doctor.workloads import workloads
from lowering.text.printer import show

N = 128
TARGETS = [{"target": "avx512-bf16"}, {"target": "h100", "backend": "gpu"}]


def rounds(plan):
    return any(note.endswith(("to bf16", "to f16", "to fit f16")) for note in plan.notes)


def in_a_loop(product):
    total = I.zeros((N, N))
    for _ in I.domain(0, 9):
        total = total * 0.5 + product
    return total


def through_memory(product):
    kept = I.buffer((N, N), I.f32)
    kept[...] = product
    return kept[...].T


USES = {
    "stored": (lambda product, scores: product, False),
    "in a loop": (lambda product, scores: in_a_loop(product), False),
    "through memory": (lambda product, scores: through_memory(product), False),
    "compared": (lambda product, scores: I.select(product > 0, 1.0, 2.0), False),
    "rounded first": (lambda product, scores: I.cast(I.cast(product, I.bf16), I.f32) * 3, True),
    "not at all": (lambda product, scores: scores, True),
}


@pytest.mark.parametrize("options", TARGETS, ids=["cpu", "gpu"])
@pytest.mark.parametrize("use", USES)
def test_weights_are_rounded_only_if_no_wide_result_shows_it(use, options):
    result, is_rounded = USES[use]

    @intent.kernel
    def weighted(x: I.In[I.bf16, (N, N)], narrow: I.Out[I.bf16, (N, N)], wide: I.Out[I.f32, (N, N)]):
        scores = x @ x.T
        product = I.exp(scores - scores.max(1, keepdims=True)) @ x
        wide[...] = result(product, scores)
        narrow[...] = I.cast(scores if use == "rounded first" else product, I.bf16)

    assert rounds(weighted.options(**options).lower(jax.ShapeDtypeStruct((N, N), jnp.bfloat16))) == is_rounded


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("operand", [lambda x: I.cast(x, I.f32) * 3, lambda x: I.exp(x @ x)], ids=["scaled", "weights"])
def test_a_gpu_keeps_the_digits_of_tf32_for_an_f32_result(operand, dtype):
    @intent.kernel
    def product(x: I.In["T", (N, N)], y: I.Out[I.f32, (N, N)]):
        y[...] = operand(x[...]) @ x

    plan = product.options(**TARGETS[1]).lower(jax.ShapeDtypeStruct((N, N), dtype))
    assert not rounds(plan) and any(note.endswith("to tf32") for note in plan.notes)


@pytest.mark.slow
def test_training_in_bf16_keeps_the_bf16_instruction():
    plans = workloads(256, 64, 2, jnp.bfloat16)["nn/causal"].plans(TARGETS[0], gradients=True)
    assert len(plans) == 2 and rounds(plans[0]) and "dot(" in show(plans[1])


@pytest.mark.slow
def test_a_scan_keeps_the_digits_of_its_f32_state_on_a_gpu():
    (plan,) = workloads(256, 64, 2, jnp.bfloat16)["nn/gated scan"].plans(TARGETS[1], gradients=False)
    assert {note.split()[-1] for note in plan.notes if "rounds its operands" in note} == {"bf16", "tf32"}


@pytest.mark.slow
def test_an_f32_result_over_a_bf16_cache():
    q, k, v = (np.random.default_rng(n).standard_normal((1, 1, n, 64), np.float32) for n in (64, 256, 257))
    k, v = jnp.asarray(k, jnp.bfloat16), jnp.asarray(v[:, :, 1:], jnp.bfloat16)

    def formula(q):
        return jax.nn.softmax(jnp.where(np.tri(64, 256, 192, dtype=bool), q @ k.astype(np.float32).mT / 8, -np.inf)) @ v

    found, expected = (jax.vjp(f, q) for f in (lambda q: nn.decode_attention(q, k, v, np.array([256])), formula))
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
    np.testing.assert_allclose(found[1](q), expected[1](q), atol=1e-4)


@pytest.mark.parametrize("offset", [0, 8])
def test_the_gradient_of_bf16_attention_is_about_as_accurate_as_jaxs(offset):
    """Keys and values that share an offset make its terms cancel."""
    q, k, v, cotangent = jnp.asarray(np.random.default_rng(0).standard_normal((4, 1, 300, 2, 64)), jnp.bfloat16)

    def gradients(attention, dtype):
        pull_back = jax.vjp(attention, *(x.astype(dtype) for x in (q, k + offset, v + offset)))[1]
        return np.float32(pull_back(cotangent.astype(dtype))).reshape(3, -1)

    exact = gradients(jax.nn.dot_product_attention, jnp.float32)
    ours, theirs = (gradients(own.dot_product_attention, jnp.bfloat16) - exact for own in (nn, jax.nn))
    np.testing.assert_array_less(np.linalg.norm(ours, axis=1), 1.5 * np.linalg.norm(theirs, axis=1))
