"""Regions that store some pairs, and sums that share a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import assert_agrees, assert_same, normal
from fusing.test_weighing import explained
from jax.custom_derivatives import SymbolicZero

import intent
from benchmarks import formulas
from intent.doctor.workloads import equations
from intent.runtime.primitives import kernel_p
from lowering import ops
from lowering.ir.nodes import postorder

KEPT = {"schedule": {"region:f[300,300]": "kept"}}


def calls_of(f, *arrays):
    found = equations(jax.make_jaxpr(f)(*arrays).jaxpr)
    return list(dict.fromkeys(own.params["call"] for own in found if own.primitive is kernel_p))


def masked(n, d):
    def f(q, k):
        s = jnp.where(jnp.tri(n, dtype=bool), q @ k.T, -jnp.inf)
        return jax.nn.softmax(s, 1) @ k + jax.nn.logsumexp(s, 0)[:, None]

    return f, [(n, d)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("build", [formulas.contrastive, formulas.distillation, masked])
def test_kept_products_give_the_same_numbers(build):
    f, shapes = build(300, 8)
    assert assert_agrees(f, *normal(*shapes), options=KEPT).schedule == KEPT["schedule"]


@pytest.mark.slow
def test_kept_products_under_other_transforms():
    f, shapes = formulas.contrastive(300, 8)

    def transformed(g):
        return lambda a, b: (jax.grad(g)(a, b), jax.jvp(g, (a, b), (b, a))[1], jax.vmap(g, (0, None))(a[None], b))

    assert_same(transformed(intent.fuse(f, options=KEPT)), transformed(f), *normal(*shapes))


@pytest.mark.slow
def test_a_deep_product_under_two_softmaxes_is_computed_once_and_has_two_derivatives():
    f, shapes = formulas.contrastive(4096, 512)
    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    calls = calls_of(jax.grad(intent.fuse(f, options={"target": "avx512"}), (0, 1)), *arrays)
    nodes = [x for call in calls for x in postorder(call.plan().body.roots)]
    assert sum(isinstance(x.op, ops.Contract) and x.rank == 2 for x in nodes) == 3
    assert [*explained(f, shapes).schedule.values()] == ["kept"]


def gram(x, scale):
    return jnp.exp(-scale * ((x[:, None] - x) ** 2).sum(-1))


def factored(x, scale):
    return jnp.diagonal(jnp.linalg.cholesky(gram(x, scale**2) + jnp.eye(len(x))))


def returned_twice(x, scale):
    return (k := gram(x, scale**2)), jnp.sort(k * 2 + jnp.arange(len(x)))[:, 0], k.sum(1)


@pytest.mark.slow
@pytest.mark.parametrize("f", [factored, returned_twice])
def test_a_kernel_stores_the_distances_that_xla_needs_and_not_their_differences(f):
    explanation = assert_agrees(f, *normal((300, 3), ()))
    (plan,) = explanation.plans
    assert [x.shape for x in plan.program.outputs] == [(300, 300)]
    assert {own.shape for own in explanation.declined} == {(300, 300)}


def test_differences_that_xla_needs_too_get_no_kernel():
    def f(x):
        return (d := x[:, None] - x), jnp.sort((d * d).sum(-1))

    assert not explained(f, [(512, 3)]).plans


def test_a_stopped_result_has_no_tangent():
    @jax.custom_jvp
    def scaled(x, fixed):
        return x * fixed

    def rule(primals, tangents):
        assert isinstance(tangents[1], SymbolicZero)
        return scaled(*primals), tangents[0] * primals[1]

    def f(x):
        return scaled(x[:, :1], jax.lax.stop_gradient(gram(x, 1.0).sum(1))[:, None] * np.ones(2, np.float32)).sum()

    scaled.defjvp(rule, symbolic_zeros=True)
    assert len(calls_of(jax.grad(intent.fuse(f)), *normal((512, 3)))) == 1


@pytest.mark.slow
def test_sums_along_rows_and_columns_share_their_gradient():
    def f(x, scale, shift):
        k = gram(x, scale**2) * jnp.cos(x[:, None, 0] + shift)
        return k.sum(0), k.sum(1)

    assert len(assert_agrees(f, *normal((300, 3), (), ())).plans) == 1


def test_the_gradients_of_several_scalars_take_one_pass():
    def f(x, scale, shift):
        return jnp.cos(gram(x, scale) + shift).sum(1)

    *_, backward = calls_of(jax.grad(lambda *x: intent.fuse(f)(*x).sum(), (1, 2)), *normal((512, 3), (), ()))
    assert sum(x.op is ops.EXP for x in postorder(backward.plan().body.roots)) == 1
