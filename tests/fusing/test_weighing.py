"""Which regions the cost model takes. The machine is named, so that the answer is the same on every host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import intent
from benchmarks import formulas


def explained(f, shapes, prefer="speed", target="avx512"):
    fused = intent.fuse(f, prefer=prefer, options={"target": target})
    return fused.explain(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


@pytest.mark.parametrize("build", [formulas.cross_entropy, formulas.contrastive, formulas.distillation])
def test_shallow_products_are_taken_and_deep_ones_are_not(build):
    shallow, deep = explained(*build(2048, 64)), explained(*build(4096, 2048))
    assert shallow.plans and not shallow.declined and "taken since the cost model expects" in str(shallow)
    assert not deep.plans and "ms on XLA, with the gradient" in deep.declined[0].reason


def test_memory_is_preferred_on_request_or_where_there_is_much():
    assert "you prefer memory" in str(explained(*formulas.contrastive(4096, 2048), prefer="memory"))
    assert "512 MiB or more" in str(explained(*formulas.contrastive(16384, 2048)))


def test_an_activation_is_fused_only_for_memory():
    layer = (lambda x, up, down: jax.nn.gelu(x @ up) @ down), [(512, 128), (128, 512), (512, 128)]
    assert not explained(*layer).plans and explained(*layer, prefer="memory").plans


def test_what_has_no_gradient_is_weighed_without():
    explanation = explained(lambda x, y: (x @ y.T).argmax(1), [(2048, 64)] * 2)
    assert explanation.plans and "with the gradient" not in str(explanation)


def test_a_diagonal_is_weighed_against_the_whole_product():
    assert explained(lambda x, y: jnp.diagonal(x @ y.T), [(4096, 2048)] * 2).plans


@pytest.mark.parametrize("width, is_taken", [(16, True), (512, False)])
def test_a_loop_would_compute_in_every_step_what_xla_computes_once(width, is_taken):
    def f(x, y):
        costs = x @ y.T
        return lax.fori_loop(0, 50, lambda _, g: -jax.nn.logsumexp(g - costs, 1), y[:, 0])

    assert bool(explained(f, [(2048, width)] * 2).plans) == is_taken


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avx2", "h100"])
@pytest.mark.parametrize("build", formulas.FORMULAS)
def test_every_formula_is_taken(build, target):
    explanation = explained(*build(4096, 64), target=target)
    assert explanation.plans and not explanation.declined


def test_a_bad_preference():
    with pytest.raises(intent.IntentError, match="'prefer' must be"):
        intent.fuse(jnp.sin, prefer="time")


def test_forces_in_a_periodic_box_would_take_each_remainder_again():
    def energy(x):
        squares = ((jnp.mod(x[:, None] - x + 6, 12) - 6) ** 2).sum(-1)
        return jnp.exp(-jnp.sqrt(jnp.where(squares > 0, squares, 1))).sum()

    assert "the cost model expects" in explained(jax.grad(energy), [(1331, 3)]).declined[0].reason
