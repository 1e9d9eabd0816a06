"""What JAX's users expect of any function."""

import copy
import pickle

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import intent
import intent.language as I
from intent import nn, ops


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@intent.kernel
def echo(n: I.i32, out: I.Out[I.i32, ()]):
    out[...] = n


@intent.kernel
def doubled(x: I.In["T", ("N",)], out: I.Out["T", ("N",)]):
    out[:] = x + x


def test_transposing_a_linear_kernel():
    matrix = jnp.array([[2.0, 1], [0, 4]])
    transposed = jax.linear_transpose(lambda x: ops.matmul(matrix, x), jnp.zeros(2))
    assert_allclose(transposed(jnp.array([1.0, 2]))[0], [2, 9])


def test_an_iterative_solver_takes_a_kernel():
    matrix, b = jnp.array([[2.0, 1], [0, 4]]), jnp.array([1.0, 2])
    found = jax.grad(lambda b: jax.scipy.sparse.linalg.bicgstab(lambda x: ops.matmul(matrix, x), b)[0].sum())(b)
    assert_allclose(found, np.linalg.solve(matrix.T, np.ones(2)), rtol=1e-4)


def test_a_kernel_that_is_not_linear_is_not_transposed():
    with pytest.raises(intent.IntentError, match=r"cannot be transposed in 'x'.*is not linear"):
        jax.linear_transpose(ops.gelu, jnp.zeros(2))(jnp.ones(2))


@pytest.mark.parametrize(
    "policy",
    [
        jax.checkpoint_policies.save_any_names_but_these(),
        jax.checkpoint_policies.save_only_these_names("context", "intent_residuals"),
    ],
    ids=["any", "named"],
)
def test_a_checkpoint_policy_can_keep_the_residuals(policy):
    def layer(x):
        return jnp.sin(jax.ad_checkpoint.checkpoint_name(nn.attention(x, x, x), "context"))

    def launches(f):
        step = jax.jit(jax.grad(lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=3)[0].sum()))
        return step.lower(normal(1, 1, 8, 4)).compile().as_text().count("custom_call_target")

    assert launches(jax.checkpoint(layer, policy=policy)) == launches(layer)


def test_pickling():
    x, variant = jnp.array([1.0, 10]), doubled.options(backend="xla", tile=8)
    for function in (doubled, variant, variant.lower(x)):
        for twin in (pickle.loads(pickle.dumps(function)), copy.deepcopy(function)):
            assert_allclose(twin(x), [2, 20])
    assert pickle.loads(pickle.dumps(variant)).lower(x).backend == "xla"
    for name in ops.__all__:
        assert pickle.loads(pickle.dumps(getattr(ops, name))) is getattr(ops, name)


def test_a_scalar_that_does_not_fit_is_refused():
    assert echo(jnp.uint32(7)) == jax.jit(echo)(jnp.uint32(7)) == 7
    assert jax.vmap(echo)(jnp.uint32([7, 8])).tolist() == [7, 8]
    with pytest.raises(intent.IntentError, match="'n' must be a scalar i32, and 4294967295 does not fit"):
        echo(jnp.uint32(2**32 - 1))
    with pytest.raises(Exception, match="4294967295 does not fit"):
        jax.jit(echo)(jnp.uint32(2**32 - 1)).block_until_ready()


CALLS = {"kernel": doubled, "operator": ops.gelu, "layer": lambda x: nn.attention(*[x.reshape(1, 1, -1, 1)] * 3)}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [jnp.complex64, jnp.float8_e4m3b11fnuz, jnp.int4])
def test_an_unsupported_dtype_is_named(call, dtype):
    with pytest.raises(intent.IntentError, match=f"has the dtype {np.dtype(dtype)}, which is not supported"):
        jax.eval_shape(CALLS[call], jax.ShapeDtypeStruct((4,), dtype))


@pytest.mark.parametrize("call", CALLS)
def test_a_symbolic_shape_is_named(call):
    with pytest.raises(intent.IntentError, match="has the symbolic shape"):
        jax.export.export(jax.jit(CALLS[call]))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32))


def test_a_bad_argument_is_a_value_error():
    with pytest.raises(ValueError, match="'q' must have the shape"):
        nn.attention(*[jnp.ones(3)] * 3)


def layers():
    """Each a function and its arrays."""
    heads, points, lengths, table = normal(2, 2, 8, 4), normal(8, 6), np.int32([8, 5]), np.int32([[0], [1]])
    alibi = nn.scores.alibi(jax.device_put(nn.scores.alibi_slopes(2)))
    return {
        "attention": (lambda x: nn.attention(x, x, x, mask_fn=nn.masks.causal(), score_fn=alibi), heads),
        "dot product": (
            lambda x, n: nn.dot_product_attention(x, x, x, key_value_seq_lengths=n, scale=0.3),
            heads,
            lengths,
        ),
        "dropout": (
            lambda x, key: nn.flax_attention(x, x, x, dropout_rate=0.5, dropout_rng=key),
            heads,
            jax.random.key(0),
        ),
        "decoding": (lambda x, n: nn.decode_attention(x, x, x, n), heads, lengths),
        "pages": (lambda x, table, n: nn.paged_attention(x, x, x, table, n), heads, table, lengths),
        "merging": (lambda x, lse: nn.merge_attention((x, lse), (x, lse)), heads, heads[..., 0]),
        "gated": (lambda x: nn.gated_linear_attention(x, x, x), heads),
        "loss": (lambda x, labels: nn.linear_cross_entropy(x, x, labels), points, np.arange(8, dtype=np.int32)),
        "neighbours": (lambda x: nn.nearest_neighbors(x, x, 2), points),
        "pairwise": (lambda x: nn.pairwise_logsumexp(x, x, options={"backend": "xla"}), points),
        "operators": (lambda x: ops.layer_norm(ops.add(x, 1.0)), points),
    }


@pytest.mark.parametrize("name", layers())
@pytest.mark.slow
def test_layers_work_under_jaxs_strict_settings(name):
    function, *arrays = layers()[name]
    arrays = jax.device_put(arrays)
    with jax.numpy_rank_promotion("raise"), jax.transfer_guard("disallow"):
        found = function(*arrays)
    jax.tree.map(np.testing.assert_array_equal, found, function(*arrays))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jit,
        jax.vmap,
        lambda f: jax.grad(lambda x, y: f(x, y).sum()),
        lambda f: lambda x, y: jax.jit(lambda: f(x, y))(),
    ],
    ids=["eager", "jit", "vmap", "grad", "constants"],
)
@pytest.mark.parametrize(("debug", "numerator"), [(jax.debug_nans, 0), (jax.debug_infs, 1)], ids=["nan", "inf"])
def test_jaxs_debugging_stops_at_a_kernel(transform, debug, numerator):
    divide, x = transform(lambda x, y: ops.divide(x, y)), np.full(4, numerator, np.float32)
    with debug(True):
        assert np.isfinite(divide(x, x + 1)).all()
        with pytest.raises(FloatingPointError, match="of divide"):
            divide(x, x * 0)


def test_a_result_that_no_moving_input_reaches_has_no_tangent():
    @intent.kernel
    def both(x: I.In[I.f32, (5,)], y: I.In[I.f32, (5,)], a: I.Out[I.f32, (5,)], b: I.Out[I.f32, (5,)]):
        a[:], b[:] = x[:] * y[:], y[:] * 2

    def rule(primals, tangents):
        assert isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
        return primals[0] * primals[1], tangents[0] * primals[1]

    product = jax.custom_jvp(lambda a, b: a * b)
    product.defjvp(rule, symbolic_zeros=True)
    y = jnp.arange(5.0)
    assert (jax.grad(lambda x: product(*both(x, y)).sum())(y) == 2 * y * y).all()
