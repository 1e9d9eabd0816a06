import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from passes.styles import attend, dense, normal

import intent
import intent.language as I
from intent.runtime.call import Call
from lowering import ops
from lowering.ir.nodes import postorder

F = I.f32


@intent.kernel
def causal(q: I.In[F, ("N", "D")], k: I.In[F, ("N", "D")], v: I.In[F, ("N", "D")], scale: F, out: I.Out[F, ("N", "D")]):
    out[...] = attend(q * scale, k, v)


def formula(q, k, v, scale):
    return dense(q * scale, k, v)


def assert_close(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=3e-5 * float(np.abs(y).max()) + 1e-6)


def loss(f):
    return lambda *arrays: jnp.sin(f(*arrays)).sum()


TRANSFORMS = {
    "jvp": lambda f, *x: jax.jvp(f, x, x),
    "vmap of a scalar": lambda f, *x: jax.vmap(f, (None, None, None, 0))(*x[:3], jnp.arange(3.0)),
    "grad of vmap": lambda f, q, *x: jax.grad(loss(jax.vmap(f, (1, None, None, None))), (0, 1))(
        jnp.stack([q, -q], 1), *x
    ),
    "vmap of grad": lambda f, q, *x: jax.vmap(jax.grad(loss(f), (1, 3)), (0, None, None, None))(jnp.stack([q, -q]), *x),
    "jacfwd": lambda f, *x: jax.jacfwd(f, 3)(*x),
    "checkpoint": lambda f, *x: jax.grad(loss(jax.checkpoint(f)), 2)(*x),
    "scan": lambda f, q, *x: jax.grad(lambda q: jax.lax.scan(lambda q, _: (f(q, *x), None), q, length=2)[0].sum())(q),
    "forward over reverse": lambda f, q, *x: jax.jvp(jax.grad(lambda q: loss(f)(q, *x)), (q,), (q,)),
    "reverse over reverse": lambda f, q, *x: jax.grad(lambda q: jnp.square(jax.grad(loss(f), 1)(q, *x)).sum())(q),
    "reverse over forward": lambda f, q, *x: jax.grad(lambda q: jax.jvp(lambda q: loss(f)(q, *x), (q,), (q,))[1])(q),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow
def test_transforms_agree_with_a_dense_formula(name):
    arguments = (*normal(*[(16, 4)] * 3), jnp.float32(0.7))
    found, expected = (
        jax.jit(TRANSFORMS[name], static_argnums=0)(f, *arguments) for f in (causal.options(tile=8, chunk=8), formula)
    )
    assert_close(found, expected)


def call_of(kernel, *arguments, **options):
    call = kernel._prepare(arguments, {})[0]
    return Call(call.program, dataclasses.replace(call.options, **options))


@pytest.mark.parametrize("backend", ["reference", "xla", "native"])
@pytest.mark.slow
def test_the_fast_way_agrees_with_the_general_way(backend):
    arguments = (*normal(*[(21, 4)] * 3), jnp.float32(0.7))
    gradients = []
    for disabled, way in ((frozenset(), "the fast way"), (frozenset({"rebase"}), "the general way")):
        call = call_of(causal, *arguments, backend=backend, tile=8, chunk=4, disabled=disabled)
        assert way in " ".join(call.gradient()[1].program.notes)
        gradients.append(jax.grad(loss(lambda *x: call(*x)[0]), (0, 1, 2, 3))(*arguments))
    assert_close(*gradients)


def test_the_backward_pass_has_five_contractions_a_block_and_saves_one_summary():
    call = call_of(causal, *normal(*[(256, 16)] * 3), 1.0, tile=64, chunk=64)
    forward, backward = (own.program for own in call.gradient())
    assert sorted(buffer.shape for buffer in forward.outputs[1:]) == [(256,), (256,), (256, 16)]
    assert sum(isinstance(node.op, ops.Contract) for node in postorder(backward.body.roots)) == 5


def test_gradients_are_the_same_bits_on_every_run():
    arguments, gradient = (*normal(*[(700, 16)] * 3), 0.5), jax.jit(jax.grad(loss(causal), (0, 1, 2, 3)))
    first = gradient(*arguments)
    for _ in range(10):
        jax.tree.map(np.testing.assert_array_equal, gradient(*arguments), first)


@pytest.mark.parametrize("backend", ["reference", "xla", "native"])
@pytest.mark.slow
def test_memory_that_is_read_back_and_overwritten(backend):
    @intent.kernel
    def kernel(x: I.InOut[F, (4, 3)], w: I.In[F, (3,)]):
        for row in I.domain(1, 4):
            x[row] = I.tanh(x[row - 1] * w) + x[row]
        x[0, :2] = 0.0

    def expected(x, w):
        for row in range(1, 4):
            x = x.at[row].add(jnp.tanh(x[row - 1] * w))
        return x.at[0, :2].set(0.0)

    arguments = normal((4, 3), (3,))
    assert_close(*(jax.grad(loss(f), (0, 1))(*arguments) for f in (kernel.options(backend=backend), expected)))


@pytest.mark.slow
def test_running_products_through_zeros():
    @intent.kernel
    def kernel(x: I.In[F, (3, 5)], out: I.Out[F, (3, 5)]):
        out[...] = I.cumprod(x, axis=1) + I.cummax(x, axis=1, reverse=True) + I.reduce.prod(x, axis=1, keepdims=True)

    def expected(x):
        return jnp.cumprod(x, 1) + jax.lax.cummax(x, 1, reverse=True) + x.prod(1, keepdims=True)

    x = jnp.array([[1.5, 0, 2, 3, 0.5], [0, 4, 0, 1, 2], [1, 2, 3, 0.5, 0.25]])
    assert_close(*((jax.grad(loss(f))(x), jax.jvp(f, (x,), (x + 1,))) for f in (kernel, expected)))


@pytest.mark.parametrize("combine", ["max", "mul"])
@pytest.mark.slow
def test_scatters_that_do_not_add(combine):
    @intent.kernel
    def kernel(x: I.In[F, (6, 2)], bins: I.In[I.i32, (6,)], out: I.InOut[F, (3, 2)]):
        for row in I.parallel(6):
            I.scatter_reduce(out, (bins[row], slice(None)), x[row], combine)

    def expected(x, bins, out):
        for row in range(6):
            out = out.at[bins[row]].set((jnp.maximum if combine == "max" else jnp.multiply)(out[bins[row]], x[row]))
        return out

    (x, out), bins = normal((6, 2), (3, 2)), jnp.array([2, 0, 2, 2, 1, 0])
    both = (
        (jax.grad(loss(f), (0, 2))(x, bins, out), jax.jvp(lambda x, out: f(x, bins, out), (x, out), (x, out)))
        for f in (kernel, expected)
    )
    assert_close(*both)


def test_what_has_no_derivative_is_an_error_at_its_line():
    @intent.kernel
    def kernel(x: I.InOut[F, (4,)]):
        while x[0] < 10:
            x[0] = x[0] * x[1]

    with pytest.raises(intent.IntentError, match=r"test_transforms.py:\d+: cannot differentiate this read of 'x'"):
        jax.grad(loss(kernel))(jnp.full(4, 2.0))
